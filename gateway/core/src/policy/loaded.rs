//! A policy that has been loaded, and how to look up a provider, a limit or a caller in it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use subtle::ConstantTimeEq;

use super::callers::{Callers, password_digest};
use super::hosts::HostTable;
use super::names::{ANONYMOUS, showable};
use super::{Caller, Provider, Server};
use crate::model::{BudgetKey, Kind, Label, Limit, Name, Partition, PolicySummary};

pub struct Policy {
    /// A short hash of the policy's text, before variables are filled in.
    pub revision: Name,
    pub server: Server,
    pub deny_unmatched: bool,
    /// In order of name.
    pub providers: Vec<Arc<Provider>>,
    /// The owner of the top-level limits, if there are any. It serves no call.
    pub shared: Option<Arc<Provider>>,
    /// The policy file and every `${file:...}` it reads.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub(super) callers: Callers,
    /// If the policy has no `callers`, the names of callers that it mentions elsewhere, such as in
    /// a `reserve`.
    pub(super) caller_labels: HashSet<Name>,
    pub(super) hosts: HostTable,
    /// The index of each provider that is stored under another name than its own.
    pub(super) renamed: HashMap<Partition, usize>,
    /// The partition of each name that a renamed provider has had.
    pub(super) former_names: HashMap<Name, Partition>,
    /// As it is written, before variables are filled in.
    pub(super) text: String,
    /// What the variables were filled in with, so that it can be kept out of what is printed.
    pub(super) variable_values: Vec<String>,
}

pub struct HostMatch<'a> {
    pub provider: &'a Arc<Provider>,
    /// The policy names this very host and port, so it may be a private address.
    pub exact: bool,
}

impl Policy {
    /// `host` is normalised, as in an `Origin`.
    pub fn provider_for(&self, host: &str, port: u16, caller: &Caller) -> Option<HostMatch<'_>> {
        let (index, exact) = self.hosts.find(host, port, &caller.name.text)?;
        Some(HostMatch { provider: self.providers.get(index)?, exact })
    }

    /// Whether some provider lists this very host, on any port. `host` is normalised.
    pub fn names_host(&self, host: &str) -> bool {
        self.hosts.names(host)
    }

    pub fn summary(&self) -> PolicySummary {
        let mut summary = PolicySummary { revision: self.revision.clone(), ..Default::default() };
        for provider in self.limit_owners() {
            summary.providers.push(provider.partition.clone());
            for limit in provider.every_limit() {
                let (partition, name) = (&provider.partition, provider.stored_limit(&limit.name));
                summary.shapes.insert((partition.clone(), name.clone(), limit.shape()));
                if let Kind::Bucket { refill, per } = limit.kind {
                    summary.refills.insert((partition.clone(), name.clone(), (refill, per)));
                }
            }
        }
        summary
    }

    /// The limit that applies to a stored budget, unless the policy no longer has it.
    pub fn limit_of(&self, key: &BudgetKey) -> Option<&Arc<Limit>> {
        let provider = self.provider_in(&key.partition)?;
        let unrenamed = provider.scoped_limit(&key.limit).filter(|it| it.stored_name == key.limit);
        let limit = unrenamed
            .or_else(|| provider.own_limits().iter().find(|it| it.stored_name == key.limit))?;
        provider.limit_for(&limit.declared.limit.name, &provider.shown_scope(&key.scope))
    }

    /// Takes over what `old` has learned from requests.
    pub fn succeed(&mut self, old: &Policy) {
        for provider in self.providers.iter_mut().filter_map(Arc::get_mut) {
            let before =
                old.provider_in(&provider.partition).and_then(|it| it.requested_plans.as_ref());
            if let Some((plans, before)) = provider.requested_plans.as_mut().zip(before) {
                plans.last = before.last.clone();
            }
        }
    }

    /// The owner of the top-level limits, and then the providers.
    pub fn limit_owners(&self) -> impl Iterator<Item = &Arc<Provider>> + Clone {
        self.shared.iter().chain(&self.providers)
    }

    pub fn limit_owner(&self, name: &str) -> Option<&Arc<Provider>> {
        self.shared.as_ref().filter(|it| it.name == name).or_else(|| self.provider(name))
    }

    pub fn provider(&self, name: &str) -> Option<&Arc<Provider>> {
        let found = self.providers.binary_search_by(|provider| provider.name.as_str().cmp(name));
        self.providers.get(found.ok()?)
    }

    /// Authenticates a name and a password. `None` means that the call gets a 407.
    pub fn caller(&self, credentials: Option<(&str, &str)>) -> Option<Caller> {
        if !self.has_callers() {
            return self.caller_named(credentials.map_or("", |(name, _)| name));
        }
        let (name, password) = credentials?;
        let offered = password_digest(password);
        let (caller, password) = self.callers.get(name)?;
        bool::from(password.as_ref().ct_eq(offered.as_ref())).then(|| caller.clone())
    }

    /// Looks up a caller that was authenticated earlier, perhaps under another policy.
    pub fn caller_named(&self, name: &str) -> Option<Caller> {
        if self.has_callers() {
            return self.callers.get(name).map(|(caller, _)| caller.clone());
        }
        let text = if name.is_empty() { ANONYMOUS } else { showable(name) };
        Some(Caller::labelled(Label { listed: self.caller_labels.contains(&text), text }))
    }

    /// The names of the values that the history tells apart.
    pub fn shown_value_names(&self) -> impl Iterator<Item = &str> {
        self.providers.iter().flat_map(|provider| {
            let shown = provider
                .dimensions
                .iter()
                .filter(|it| it.declared().is_some_and(|it| it.is_shown()));
            shown.map(|it| it.name.as_str()).chain(provider.usage.as_ref().map(|_| "model"))
        })
    }

    pub fn has_credentials(&self) -> bool {
        self.providers.iter().any(|provider| provider.credentials.is_some())
    }

    /// The callers that it declares.
    pub fn callers(&self) -> impl Iterator<Item = &Caller> {
        self.callers.values().map(|(caller, _)| caller)
    }

    /// The group of a caller that it declares.
    pub fn group_of(&self, caller: &str) -> Option<&Name> {
        self.callers.get(caller)?.0.group.as_ref()
    }

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}
