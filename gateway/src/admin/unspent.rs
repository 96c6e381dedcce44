//! The budgets of named accounts that have spent nothing, for `/v1/budgets`.
//!
//! There are as many as accounts times limits, so they are counted by arithmetic, and only those
//! that may be on the page are made.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use outpace_core::model::Scope;
use outpace_core::policy::ANY;

use super::filter::{Filter, Matched};
use super::inventory::{Inventory, LimitScopes};
use super::paging::SortKey;

pub struct Unspent<'a> {
    /// Each with its rank. Among them are the first `wanted` after the cursor.
    pub rows: Vec<(&'a LimitScopes, Scope, i64)>,
    /// How many match the filter, on all pages.
    pub total: usize,
}

/// What budgets are sorted by. An unspent one has only the rank that the filter gives it.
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

        // A row matches if each term is in its scope or in the name of its limit or provider.
        let in_scope = accounts.iter().map(|account| match filter.has_terms() {
            true => filter.scope(&first.unspent_scope(account)),
            false => Matched::default(),
        });
        let in_scope: Vec<_> = in_scope.collect();
        let rank_of = |limit: &LimitScopes, in_scope| {
            filter.rank(provider, filter.text(&limit.declared.name) | in_scope)
        };

        // For each set of terms: how many scopes have it, and by rank the limits that have the other terms.
        let mut by_terms = HashMap::<_, (usize, BTreeMap<i64, Vec<_>>)>::new();
        for terms in &in_scope {
            let (scopes, by_rank) = by_terms.entry(*terms).or_default();
            for limit in limits.iter().filter(|_| *scopes == 0) {
                rank_of(limit, *terms)
                    .into_iter()
                    .for_each(|rank| by_rank.entry(rank).or_default().push(*limit));
            }
            *scopes += 1;
        }
        self.total += by_terms
            .values()
            .map(|(scopes, by_rank)| scopes * by_rank.values().flatten().count())
            .sum::<usize>();
        for limit in limits {
            self.total -= limit
                .spent_accounts
                .iter()
                .filter(|at| rank_of(limit, in_scope[**at]).is_some())
                .count();
        }

        let ranks: BTreeSet<_> =
            by_terms.values().flat_map(|(_, by_rank)| by_rank.keys().copied()).collect();
        let rows = ranks.into_iter().flat_map(|rank| {
            // Accounts are in order of name, and so are their scopes.
            let start = accounts.partition_point(|account| {
                let scope = first.unspent_scope(account);
                after.is_some_and(|(last, key)| {
                    (rank, provider, scope.as_str()) < (last, key[0], key[1])
                })
            });
            let (by_terms, in_scope) = (&by_terms, &in_scope);
            (start..accounts.len()).flat_map(move |at| {
                let limits = by_terms[&in_scope[at]].1.get(&rank).into_iter().flatten();
                let limits = limits.filter(move |limit| !limit.spent_accounts.contains(&at));
                limits.map(move |limit| (*limit, limit.unspent_scope(&accounts[at]), rank))
            })
        });
        let rows = rows.filter(|(limit, scope, rank)| {
            after.is_none_or(|after| sort_key(*rank, limit, scope) > after)
        });
        self.rows.extend(rows.take(wanted));
    }
}
