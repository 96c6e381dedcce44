//! A policy that has been loaded, and how to look up a provider, a limit or a caller in it.

use std::collections::HashSet;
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
    /// The policy file and every `${file:...}` it reads.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub(super) callers: Callers,
    /// If the policy has no `callers`, the names of callers that it mentions elsewhere, such as in
    /// a `reserve`.
    pub(super) caller_labels: HashSet<Name>,
    pub(super) hosts: HostTable,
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
        for provider in &self.providers {
            summary.providers.push(provider.partition.clone());
            for limit in provider.every_limit() {
                let (partition, name) = (&provider.partition, &limit.name);
                summary.shapes.insert((partition.clone(), name.clone(), limit.shape()));
                if let Kind::Bucket { refill, per } = limit.kind {
                    summary.refills.insert((partition.clone(), name.clone(), (refill, per)));
                }
            }
        }
        summary
    }

    /// Where a provider's spend and pauses are stored. They can outlast the provider, so a name that
    /// the policy no longer has gives the partition that it had.
    pub fn partition_of(&self, provider: &str) -> Partition {
        self.provider(provider).map_or_else(|| Partition::new(provider), |it| it.partition.clone())
    }

    /// The provider whose spend and pauses are stored under `partition`.
    pub fn provider_in(&self, partition: &Partition) -> Option<&Arc<Provider>> {
        self.provider(partition.as_str())
    }

    /// The limit that applies to a stored budget, unless the policy no longer has it.
    pub fn limit_of(&self, key: &BudgetKey) -> Option<&Arc<Limit>> {
        self.provider_in(&key.partition)?.limit_for(&key.limit, &key.scope)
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

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}
