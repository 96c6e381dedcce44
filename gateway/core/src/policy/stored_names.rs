//! The names under which providers, limits and accounts are stored.
//!
//! A renamed thing goes on using its first name in the store, so nodes with the old and the new
//! policy share its budget. [`StoredNames`] remembers which name that is, so `was` can be taken out
//! again, and a second rename need name only the one before.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use compact_str::format_compact;

use super::names::DEFAULT;
use super::{Policy, Provider};
use crate::model::{BudgetKey, Label, Name, Partition, Scope, SecretKeys};

const PROVIDERS: &str = "provider";

/// The stored name of each thing that has another than its own. A key is `provider NAME`,
/// `limit PARTITION NAME` or `account PARTITION NAME`.
#[derive(Clone, Default, PartialEq)]
pub struct StoredNames(pub BTreeMap<String, String>);

impl StoredNames {
    /// The stored name of each of `things`, which are names with their `was`. No two get the same.
    fn assign(&mut self, kind: &str, things: &[(Name, Option<Name>)]) -> Vec<Name> {
        let key = |name: &str| format!("{kind} {name}");
        let known = |name: &Name| self.0.get(&key(name)).map(Name::from);
        let wanted = things.iter().map(|(name, was)| match was {
            Some(was) => (0, known(was).unwrap_or(was.clone())),
            None => known(name).map_or((2, name.clone()), |stored| (1, stored)),
        });
        // If a name that was given up is used for something new, the renamed thing keeps its budget.
        let mut wanted: Vec<_> = wanted.enumerate().collect();
        wanted.sort_by_key(|(_, (rank, _))| *rank);
        let (mut taken, mut stored) = (HashSet::new(), vec![Name::default(); things.len()]);
        for (index, (_, mut choice)) in wanted {
            let name = &things[index].0;
            let mut number = 1;
            while !taken.insert(choice.clone()) {
                number += 1;
                choice = format_compact!("{name}~{number}");
            }
            if choice != name || self.0.contains_key(&key(name)) {
                self.0.insert(key(name), choice.to_string());
            }
            stored[index] = choice;
        }
        stored
    }

    /// Has an account go on under `hash`, by which its key was known before the policy named it.
    pub fn adopt(&mut self, provider: &Provider, account: &str, hash: &str) {
        self.0.insert(format!("{} {account}", accounts_of(&provider.partition)), hash.into());
    }

    fn all_of<'a>(&'a self, kind: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(move |(key, stored)| {
            Some((key.strip_prefix(kind)?.strip_prefix(' ')?, stored.as_str()))
        })
    }
}

fn limits_of(partition: &Partition) -> String {
    format!("limit {partition}")
}

fn accounts_of(partition: &Partition) -> String {
    format!("account {partition}")
}

impl Policy {
    /// Gives everything its stored name, and adds to `names` what the policy renames. Call it before any
    /// provider is shared. Without it, everything is stored under its own name.
    pub fn use_stored_names(&mut self, names: &mut StoredNames) {
        let providers: Vec<_> =
            self.providers.iter().map(|it| (it.name.clone(), it.was.clone())).collect();
        let stored = names.assign(PROVIDERS, &providers);
        let mut shared = self.shared.as_mut().and_then(Arc::get_mut);
        shared.iter_mut().for_each(|shared| shared.use_stored_names(names));
        for (provider, stored) in self.providers.iter_mut().filter_map(Arc::get_mut).zip(stored) {
            provider.partition = Partition::new(&stored);
            provider.use_stored_names(names);
            shared.iter_mut().for_each(|shared| provider.share_names_with(shared));
        }
        let indexes = self.providers.iter().enumerate();
        self.renamed = indexes
            .filter(|(_, it)| it.partition.as_str() != it.name)
            .map(|(index, it)| (it.partition.clone(), index))
            .collect();
        self.former_names = names
            .all_of(PROVIDERS)
            .map(|(name, stored)| (name.into(), Partition::new(stored)))
            .collect();
    }

    /// Whether each provider, limit and account has the stored name that `names` gives it, if any.
    pub fn has_stored_names(&self, names: &StoredNames) -> bool {
        let agrees =
            |key: String, stored: &str| names.0.get(&key).is_none_or(|known| known == stored);
        self.limit_owners().all(|provider| {
            let partition = &provider.partition;
            agrees(format!("{PROVIDERS} {}", provider.name), partition.as_str())
                && provider.own_limits().iter().all(|it| {
                    agrees(format!("{} {}", limits_of(partition), it.own_name), &it.stored_name)
                })
                && provider.named_accounts.iter().all(|name| {
                    agrees(
                        format!("{} {name}", accounts_of(partition)),
                        provider.stored_account(name),
                    )
                })
        })
    }

    pub fn has_named_accounts(&self) -> bool {
        self.providers
            .iter()
            .any(|provider| provider.named_accounts.iter().any(|name| *name != DEFAULT))
    }

    /// Where a provider's spend, pauses and deferred calls are stored. They can outlast the provider, so
    /// a name that the policy no longer has gives the partition that it had.
    pub fn partition_of(&self, provider: &str) -> Partition {
        let known =
            self.provider(provider).map(|it| &it.partition).or(self.former_names.get(provider));
        known.cloned().unwrap_or_else(|| Partition::new(provider))
    }

    pub fn provider_in(&self, partition: &Partition) -> Option<&Arc<Provider>> {
        match self.renamed.get(partition) {
            Some(index) => self.providers.get(*index),
            None if *partition == Partition::SHARED => self.shared.as_ref(),
            None => self.provider(partition.as_str()).filter(|it| it.partition == *partition),
        }
    }

    /// The provider that has this name, or had it before it was renamed.
    pub fn provider_once_named(&self, name: &str) -> Option<&Arc<Provider>> {
        self.provider(name).or_else(|| self.provider_in(&self.partition_of(name)))
    }

    /// The name to show for the provider that is stored as `stored`.
    pub fn shown_provider(&self, stored: &str) -> Name {
        self.provider_in(&Partition::new(stored))
            .map_or_else(|| stored.into(), |it| it.name.clone())
    }

    /// The name to show for an account, given its stored name and its provider's.
    pub fn shown_account(&self, provider: &str, account: &str) -> Name {
        self.provider_in(&Partition::new(provider))
            .map_or(account, |it| it.shown_account(account))
            .into()
    }
}

impl Provider {
    fn use_stored_names(&mut self, names: &mut StoredNames) {
        let limits: Vec<_> =
            self.own_limits().iter().map(|it| (it.own_name.clone(), it.was.clone())).collect();
        let stored = names.assign(&limits_of(&self.partition), &limits);
        self.scoped_limits
            .iter_mut()
            .zip(stored)
            .for_each(|(limit, stored)| limit.stored_name = stored);

        let (kind, own) = (accounts_of(&self.partition), &mut self.account_names);
        let accounts: Vec<_> = self
            .named_accounts
            .iter()
            .map(|name| (name.clone(), own.was.get(name).cloned()))
            .collect();
        let stored = names.assign(&kind, &accounts);
        let pairs =
            self.named_accounts.iter().cloned().zip(stored).filter(|(name, stored)| name != stored);
        own.stored = pairs.collect();
        own.shown =
            own.stored.iter().map(|(name, stored)| (stored.clone(), name.clone())).collect();
        // An account keeps its stored name when the policy stops listing it, or a request uses a name
        // that it had in between.
        for (name, stored) in names.all_of(&kind) {
            own.stored.entry(name.into()).or_insert_with(|| stored.into());
            if self.named_accounts.binary_search_by(|it| it.as_str().cmp(stored)).is_err()
                && !SecretKeys::is_keyed_hash(stored)
            {
                own.shown.entry(stored.into()).or_insert_with(|| name.into());
            }
        }
    }

    /// Takes the stored names of the top-level limits from their owner, and gives it those of the accounts.
    fn share_names_with(&mut self, shared: &mut Provider) {
        for limit in self.scoped_limits.iter_mut().filter(|it| it.is_shared) {
            limit.stored_name = shared.stored_limit(&limit.declared.limit.name);
        }
        shared.account_names.stored.extend(self.account_names.stored.clone());
        shared.account_names.shown.extend(self.account_names.shown.clone());
    }

    /// The accounts that could have been counted under a hash before the policy named them, each with
    /// those hashes. An account that has a stored name already is left out.
    pub fn unnamed_forms(&self, keys: &SecretKeys) -> BTreeMap<Name, Vec<Name>> {
        let (mut forms, own) = (BTreeMap::<_, Vec<_>>::new(), &self.account_names);
        let Some(accounts) = self.dimensions.first().and_then(|it| it.accounts()) else {
            return forms;
        };
        let by_key = accounts.by_key.iter().map(|(key, name)| (name, key.as_str()));
        let by_name =
            self.named_accounts.iter().filter(|_| accounts.show).map(|name| (name, name.as_str()));
        let default = DEFAULT;
        let by_credential = own.default_key.iter().map(|key| (&default, key.as_str()));
        for (name, key) in by_key
            .chain(by_name)
            .chain(by_credential)
            .filter(|(name, _)| !own.stored.contains_key(*name))
        {
            // A host, or a value that is shown, was stored as it is.
            let others = [keys.keyed_hash(key.as_bytes()), key.into()].into_iter();
            let is_free = |it: &Name| {
                self.named_accounts.binary_search(it).is_err() && !own.shown.contains_key(it)
            };
            forms.entry(name.clone()).or_default().extend(others.filter(is_free));
        }
        forms.values_mut().for_each(|all| all.sort());
        forms
    }

    /// The key of a budget, given the names that people see.
    pub fn budget_key(&self, limit: &str, scope: &Scope) -> BudgetKey {
        self.partition.budget(&self.stored_limit(limit), self.stored_scope(scope))
    }

    pub fn stored_limit(&self, name: &str) -> Name {
        self.scoped_limit(name).map_or_else(|| name.into(), |it| it.stored_name.clone())
    }

    pub fn stored_scope(&self, shown: &Scope) -> Scope {
        renamed(shown, &self.account_names.stored)
    }

    pub fn shown_scope(&self, stored: &Scope) -> Scope {
        renamed(stored, &self.account_names.shown)
    }

    pub fn stored_account<'a>(&'a self, shown: &'a str) -> &'a str {
        self.account_names.stored.get(shown).map_or(shown, Name::as_str)
    }

    pub fn shown_account<'a>(&'a self, stored: &'a str) -> &'a str {
        self.account_names.shown.get(stored).map_or(stored, Name::as_str)
    }

    /// A call's `values`, with its account's stored name.
    pub(super) fn stored_values<'a>(&self, values: &'a [Label]) -> Cow<'a, [Label]> {
        let mut values = Cow::from(values);
        if let Some(stored) = self.account_names.stored.get(&values[0].text) {
            values.to_mut()[0].text = stored.clone();
        }
        values
    }
}

fn renamed(scope: &Scope, accounts: &HashMap<Name, Name>) -> Scope {
    let account = (!accounts.is_empty()).then(|| accounts.get(&*scope.account()?)).flatten();
    account.map_or_else(|| scope.clone(), |name| scope.with("account", Some(name)))
}
