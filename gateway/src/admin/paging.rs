//! What all lists share: their query and their pages. A cursor is the key of the last row, not a count, so
//! rows that come and go do not shift the next page.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use outpace_core::policy::Policy;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::api::PageInfo;
use super::filter::Filter;
use super::problem::{Problem, Result, find_provider};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
/// Under a filter, one request looks through this many stored rows.
const MAX_SEARCHED: usize = 1000;
const MAX_WORDS: usize = 16;

#[derive(Deserialize, JsonSchema)]
pub struct ListQuery {
    /// Only this provider's.
    pub provider: Option<String>,
    /// Only the rows about this account, and the provider's own that apply to it.
    account: Option<String>,
    /// Only the rows about this caller: its own, its group's, and the budgets that it spends.
    caller: Option<String>,
    /// The same for a group and its callers.
    group: Option<String>,
    /// Words that must each be part of some name in the row, in any letter case. Exact matches come first. A word
    /// that names an account, a caller or a group also finds the rows that apply to it.
    q: Option<String>,
    /// Rows to a page: 100 unless given, and at most 1,000.
    limit: Option<usize>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

/// What a list is sorted by: a rank, and then names that no other row has.
pub type SortKey<'a> = (i64, [&'a str; 4]);

/// The further parameters of a list that has none.
#[derive(Deserialize, JsonSchema)]
pub struct NoOptions {}

impl ListQuery {
    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE)
    }

    pub fn filter(&self, policy: &Arc<Policy>) -> Result<Filter> {
        if let Some(name) = self.provider.as_ref().filter(|name| policy.limit_owner(name).is_none())
        {
            find_provider(policy, name)?;
        }
        let words: Vec<_> = self.q.iter().flat_map(|text| text.split_whitespace()).collect();
        if words.len() > MAX_WORDS {
            return Err(Problem::bad(format!("a filter takes at most {MAX_WORDS} words")));
        }
        let named = [("account", &self.account), ("caller", &self.caller), ("group", &self.group)];
        let named = named.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)));
        Ok(Filter::new(policy, self.provider.as_deref(), &words, named))
    }

    /// The [`SortKey`] of the last row of the page before.
    pub fn after(&self) -> Result<Option<(i64, [String; 4])>> {
        self.cursor.as_deref().map(decode_cursor).transpose()
    }

    /// Sorts `rows` by `key`, and returns the page after the cursor. At most four pages of rows are
    /// held in memory, however long the list is.
    pub fn page<T>(
        &self,
        rows: impl Iterator<Item = T>,
        key: impl for<'a> Fn(&'a T) -> SortKey<'a>,
    ) -> Result<(Vec<T>, PageInfo)> {
        let after = self.after()?;
        let after = after.as_ref().map(|(rank, names)| (*rank, names.each_ref().map(|n| &**n)));
        let (limit, mut total, mut later, mut page) = (self.limit(), 0, 0, Vec::new());
        for row in rows {
            total += 1;
            if after.is_none_or(|after| key(&row) > after) {
                later += 1;
                page.push(row);
            }
            if page.len() == 4 * limit {
                page.select_nth_unstable_by(limit, |a, b| key(a).cmp(&key(b)));
                page.truncate(limit);
            }
        }
        page.sort_unstable_by(|a, b| key(a).cmp(&key(b)));
        page.truncate(limit);
        let next = page.last().filter(|_| later > limit).map(|last| json!(key(last)).to_string());
        let next = next.map(|json| URL_SAFE_NO_PAD.encode(json));
        Ok((page, PageInfo { total, next }))
    }

    /// How many rows to read from a store for one page. A filter may drop most of them.
    pub fn rows_to_search(&self, is_filtered: bool) -> usize {
        if is_filtered { MAX_SEARCHED } else { self.limit() }
    }

    /// Makes a page from rows that a store gave in order, of which `searched` are looked at. The
    /// caller reads one more than that, which shows whether there is a next page. Returns the rows
    /// that match, and the cursor of the last row that was looked at.
    pub fn search<T>(
        &self,
        rows: Vec<T>,
        searched: usize,
        cursor: impl Fn(&T) -> String,
        matches: impl Fn(&T) -> bool,
    ) -> (Vec<T>, Option<String>) {
        let (mut rows, mut last) = (rows.into_iter(), None);
        let looked_at = rows.by_ref().take(searched).inspect(|row| last = Some(cursor(row)));
        let page = looked_at.filter(matches).take(self.limit()).collect();
        (page, rows.next().and(last))
    }
}

/// A rank that sorts the greatest fraction first.
pub fn descending(fraction: f64) -> i64 {
    (fraction * -1e9) as i64
}

pub fn bad_cursor() -> Problem {
    Problem::bad("`cursor` must be the `next` of an earlier page")
}

fn decode_cursor<T: DeserializeOwned>(cursor: &str) -> Result<T> {
    let json = URL_SAFE_NO_PAD.decode(cursor).ok();
    let key = json.and_then(|json| serde_json::from_slice(&json).ok());
    key.ok_or_else(bad_cursor)
}
