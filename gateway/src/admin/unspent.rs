//! The budgets of named accounts that have spent nothing, for `/v1/budgets`.
//!
//! There are as many as accounts times limits, so they are counted by arithmetic, and only those
//! that may be on the page are made.

use std::collections::{BTreeMap, HashMap};

use outpace_core::model::Scope;
use outpace_core::policy::ANY;

use super::inventory::{Inventory, LimitScopes};
use super::paging::{Filter, SortKey};

pub struct Unspent<'a> {
    /// Among them are the first `wanted` after the cursor.
    pub rows: Vec<(&'a LimitScopes, Scope)>,
    /// How many match the filter, on all pages.
    pub total: usize,
}

/// What budgets are sorted by. An unspent one has the rank 0.
pub fn sort_key<'a>(rank: i64, limit: &'a LimitScopes, scope: &'a Scope) -> SortKey<'a> {
    (rank, [&limit.provider.name, scope.as_str(), &limit.declared.name, ""])
}

pub fn find<'a>(
    inventory: &'a Inventory,
    filter: &Filter,
    after: Option<SortKey<'_>>,
    wanted: usize,
) -> Unspent<'a> {
    // A provider's limits that have the same `by` give an account the same scope.
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for limit in &inventory.limits {
        if limit.unspent_count() > 0 && filter.allows(&limit.provider.name) {
            alike.entry((&limit.provider.name, limit.unspent_scope(ANY))).or_default().push(limit);
        }
    }
    let mut unspent = Unspent { rows: Vec::new(), total: 0 };
    alike.values().for_each(|limits| unspent.add(limits, filter, after, wanted));
    unspent
}

impl<'a> Unspent<'a> {
    /// `limits` are alike, and in order of name.
    fn add(
        &mut self,
        limits: &[&'a LimitScopes],
        filter: &Filter,
        after: Option<SortKey<'_>>,
        wanted: usize,
    ) {
        let Some(first) = limits.first() else { return };
        let (provider, accounts) = (first.provider.name.as_str(), &first.provider.named_accounts);

        // A row matches if each word is in its scope or in the name of its limit or provider.
        let in_scope = accounts.iter().map(|account| match filter.has_words() {
            true => filter.words_in(&[first.unspent_scope(account).as_str()]),
            false => 0,
        });
        let in_scope: Vec<_> = in_scope.collect();
        let in_name = |limit: &LimitScopes| filter.words_in(&[provider, &limit.declared.name]);
        let limits: Vec<_> = limits.iter().map(|limit| (*limit, in_name(limit))).collect();

        // For each set of words: how many scopes have it, and the limits that have the other words.
        let mut by_words = HashMap::new();
        for words in &in_scope {
            let matching = || limits.iter().filter(|(_, own)| filter.is_all(own | words));
            by_words.entry(*words).or_insert_with(|| (0, Vec::from_iter(matching()))).0 += 1;
        }
        self.total += by_words.values().map(|(count, limits)| count * limits.len()).sum::<usize>();
        for (limit, own) in &limits {
            let spent = limit.spent_accounts.iter();
            self.total -= spent.filter(|at| filter.is_all(own | in_scope[**at])).count();
        }

        // Accounts are in order of name, and so are their scopes.
        let start = accounts.partition_point(|account| {
            let scope = first.unspent_scope(account);
            after.is_some_and(|(rank, key)| (0, provider, scope.as_str()) < (rank, key[0], key[1]))
        });
        let rows = (start..accounts.len()).flat_map(|at| {
            let limits = by_words[&in_scope[at]].1.iter().map(|(limit, _)| *limit);
            let limits = limits.filter(move |limit| !limit.spent_accounts.contains(&at));
            limits.map(move |limit| (limit, limit.unspent_scope(&accounts[at])))
        });
        let rows = rows
            .filter(|(limit, scope)| after.is_none_or(|after| sort_key(0, limit, scope) > after));
        self.rows.extend(rows.take(wanted));
    }
}
