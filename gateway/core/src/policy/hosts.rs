//! Which provider a host belongs to.

use std::collections::{BTreeSet, HashMap};

use crate::model::{Name, Origin};

const ANY_PORT: u16 = 0;

/// One entry of `hosts`.
#[derive(Clone, PartialEq)]
pub struct HostPattern {
    /// `api.example`; or `.example` for `*.example`; or empty for `*`.
    key: Name,
    ports: Vec<u16>,
}

/// Finds a provider's index in the policy, by host pattern and then by port.
#[derive(Default)]
pub(super) struct HostTable(HashMap<Name, HashMap<u16, Owners>>);

#[derive(Default)]
struct Owners {
    for_everyone: Option<usize>,
    for_caller: HashMap<Name, usize>,
}

impl HostPattern {
    pub fn parse(text: &str) -> Option<HostPattern> {
        if text == "*" {
            return Some(HostPattern { key: Name::default(), ports: vec![ANY_PORT] });
        }
        let wild = text.starts_with("*.") || text.starts_with("*:");
        // With a letter in place of the star, a wildcard is checked like any other host.
        let authority = if wild { text.replacen('*', "x", 1) } else { text.to_owned() };
        let (plain, tls) = (Origin::parse(&authority, false)?, Origin::parse(&authority, true)?);
        let key = plain.host.get(usize::from(wild)..)?.into();
        Some(HostPattern { key, ports: vec![plain.port, tls.port] })
    }

    /// Makes a pattern that names no port match every port, and not only 80 and 443.
    pub fn on_any_port_by_default(mut self) -> HostPattern {
        if self.ports == [80, 443] {
            self.ports = vec![ANY_PORT];
        }
        self
    }

    pub fn covers(&self, origin: &Origin) -> bool {
        let host = match self.exact_host() {
            Some(host) => origin.host == host,
            None => origin.host.ends_with(self.key.as_str()),
        };
        host && self.ports.iter().any(|port| [ANY_PORT, origin.port].contains(port))
    }

    /// Whether it covers every host of `other`, on some port.
    pub fn includes(&self, other: &HostPattern) -> bool {
        let hosts = match self.exact_host() {
            Some(host) => other.key == host,
            None => other.key.ends_with(self.key.as_str()),
        };
        hosts && self.ports.iter().any(|port| *port == ANY_PORT || other.ports.contains(port))
    }

    pub fn exact_host(&self) -> Option<&Name> {
        Some(&self.key).filter(|key| !key.is_empty() && !key.starts_with('.'))
    }

    pub fn is_every_host(&self) -> bool {
        self.key.is_empty()
    }
}

impl HostTable {
    /// If another provider has the same host, port and caller, the error is its index.
    pub fn insert(
        &mut self,
        pattern: &HostPattern,
        callers: Option<&BTreeSet<Name>>,
        provider: usize,
    ) -> Result<(), usize> {
        let claim = |owner: usize| if owner == provider { Ok(()) } else { Err(owner) };
        for port in &pattern.ports {
            let owners = self.0.entry(pattern.key.clone()).or_default().entry(*port).or_default();
            let Some(callers) = callers else {
                claim(*owners.for_everyone.get_or_insert(provider))?;
                continue;
            };
            for caller in callers {
                claim(*owners.for_caller.entry(caller.clone()).or_insert(provider))?;
            }
        }
        Ok(())
    }

    pub fn names(&self, host: &str) -> bool {
        !host.starts_with('.') && self.0.contains_key(host)
    }

    /// Returns the provider's index, and whether it names this host exactly and not by a wildcard.
    /// `host` must be normalised.
    pub fn find(&self, host: &str, port: u16, caller: &str) -> Option<(usize, bool)> {
        let owner = |key: &str, port: u16| {
            let owners = self.0.get(key)?.get(&port)?;
            owners.for_caller.get(caller).copied().or(owners.for_everyone)
        };
        if let Some(provider) = owner(host, port) {
            return Some((provider, true));
        }
        let mut domains = host.match_indices('.').map(|(dot, _)| &host[dot..]).chain([""]);
        let provider = domains.find_map(|domain| owner(domain, port));
        provider.or_else(|| owner("", ANY_PORT)).map(|provider| (provider, false))
    }
}
