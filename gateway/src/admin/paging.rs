//! What all lists share: filters, and pages that go on from a key rather than a count.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::api::Rest;
use outpace_core::policy::Policy;

const PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
const MAX_WORDS: usize = 16;

#[derive(Deserialize, JsonSchema)]
pub struct Listing {
    /// Only this provider's.
    pub provider: Option<String>,
    /// Words that must each be part of some name in the row, in any letter case.
    q: Option<String>,
    /// Rows to a page: 100 unless given, and at most 1,000.
    limit: Option<usize>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

/// A row's place in a list: a rank, then the names that tell it from all others.
pub type Key<'a> = (i64, [&'a str; 4]);

pub struct Filter {
    provider: Option<String>,
    words: Vec<String>,
}

impl Listing {
    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(PAGE).clamp(1, MAX_PAGE)
    }

    pub fn filter(&self, policy: &Policy) -> Result<Filter, Problem> {
        if let Some(name) = &self.provider {
            super::provider(policy, name)?;
        }
        let words = self.q.iter().flat_map(|text| text.split_whitespace());
        let words: Vec<_> = words.map(str::to_lowercase).collect();
        if words.len() > MAX_WORDS {
            return Err(Problem::bad(format!("a filter takes at most {MAX_WORDS} words")));
        }
        Ok(Filter { provider: self.provider.clone(), words })
    }

    /// The page's rows, in order of `key`. It never holds many more than a page of them.
    pub fn page<T>(
        &self,
        rows: impl Iterator<Item = T>,
        key: impl for<'a> Fn(&'a T) -> Key<'a>,
    ) -> Result<(Vec<T>, Rest), Problem> {
        let after: Option<(i64, [String; 4])> = self.cursor.as_deref().map(decode).transpose()?;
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
        let next = page.last().filter(|_| later > limit).map(|last| encode(&key(last)));
        Ok((page, Rest { total, next }))
    }
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.provider.is_none() && self.words.is_empty()
    }

    pub fn passes(&self, provider: &str, others: &[&str]) -> bool {
        if self.provider.as_ref().is_some_and(|wanted| wanted != provider) {
            return false;
        }
        if self.words.is_empty() {
            return true;
        }
        let text = format!("{provider} {}", others.join(" "));
        // A scope is shown with its values decoded.
        let text = percent_encoding::percent_decode_str(&text).decode_utf8_lossy().to_lowercase();
        self.words.iter().all(|word| text.contains(word))
    }
}

/// Puts the greatest fraction first.
pub fn descending(fraction: f64) -> i64 {
    (fraction * -1e9) as i64
}

fn encode(key: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(serde_json::json!(key).to_string())
}

fn decode<T: DeserializeOwned>(cursor: &str) -> Result<T, Problem> {
    let json = URL_SAFE_NO_PAD.decode(cursor).ok();
    let key = json.and_then(|json| serde_json::from_slice(&json).ok());
    key.ok_or_else(|| Problem::bad("`cursor` must be the `next` of an earlier page"))
}
