//! Keeps what ties stored state to the policy: the stored names of renamed things, and the hash keys.
//! They are in `state_dir`, or in Redis if nodes share it.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use outpace_core::budget::Meter;
use outpace_core::model::{Name, Scope, SecretKeys};
use outpace_core::policy::{Policy, Provider, Server, StoredNames};
use outpace_store::redis::Address;
use outpace_store::{Store, StoreResult};
use serde::{Deserialize, Serialize};

use crate::cli::files::{PRIVATE, write_atomically};

const FORMAT_VERSION: u32 = 1;

type Entries = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Names {
    place: Place,
    /// As it was last read or written.
    stored: Entries,
    /// `stored`, and what this node has yet to write.
    known: StoredNames,
}

#[derive(Clone)]
enum Place {
    File(PathBuf),
    Redis(Arc<Address>),
}

#[derive(Serialize, Deserialize)]
struct NamesFile {
    version: u32,
    names: Entries,
}

impl Names {
    pub fn new(server: &Server) -> anyhow::Result<Names> {
        let place = match &server.store {
            Some(settings) => Place::Redis(Arc::new(Address::new(settings)?)),
            None => Place::File(file_of(server)),
        };
        Ok(Names { place, stored: Entries::new(), known: StoredNames::default() })
    }

    pub async fn read(&mut self) -> anyhow::Result<()> {
        let read = match &self.place {
            Place::File(path) => read_file(path)?,
            Place::Redis(address) => address.read_names().await?,
        };

        let changed = read.iter().filter(|(key, value)| self.stored.get(*key) != Some(value));
        self.known.0.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
        self.stored = read;
        Ok(())
    }

    pub fn restore(&self, keys: &SecretKeys) {
        keys.restore(&self.known.0);
    }

    /// Whether `policy` was given other names than it would be now.
    pub fn differ_from(&self, policy: &Policy) -> bool {
        !policy.has_stored_names(&self.known)
    }

    pub fn apply_to(&mut self, policy: &mut Policy) {
        policy.use_stored_names(&mut self.known);
    }

    /// Has each account that `policy` names for the first time go on under the hash of its key, if the
    /// store has anything under that. `old` is the policy in force, if there is one.
    pub async fn adopt_hashes(
        &mut self,
        policy: &mut Policy,
        old: Option<&Policy>,
        store: &dyn Store,
        keys: &SecretKeys,
    ) -> StoreResult<()> {
        for provider in &policy.providers {
            let before = old.and_then(|old| old.provider_in(&provider.partition));
            let mut forms = provider.unnamed_forms(keys);
            forms.retain(|name, _| {
                before.is_none_or(|it| it.named_accounts.binary_search(name).is_err())
            });
            if forms.is_empty() {
                continue;
            }
            let in_use = accounts_in(store, provider).await?;
            for (name, forms) in forms.iter().filter(|(name, _)| !in_use.contains(*name)) {
                if let Some(form) = forms.iter().find(|form| in_use.contains(*form)) {
                    self.known.adopt(provider, name, form);
                }
            }
        }
        self.apply_to(policy);
        Ok(())
    }

    /// Stores what is missing.
    pub async fn write(&mut self, keys: &SecretKeys) -> anyhow::Result<()> {
        self.known.0.extend(keys.to_store());
        let mut new = self.known.0.clone();
        new.retain(|key, value| self.stored.get(key) != Some(value));
        match &self.place {
            _ if new.is_empty() => {}
            Place::Redis(address) => address.write_names(&new).await?,
            Place::File(path) => {
                let text = serde_json::to_vec_pretty(&NamesFile {
                    version: FORMAT_VERSION,
                    names: self.known.0.clone(),
                })?;
                write_atomically(path, &text, PRIVATE)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        self.stored = self.known.0.clone();
        Ok(())
    }
}

/// Gives `keys` the hash keys that are in the `state_dir` of `server`, if it can be read.
pub fn restore_from_state_dir(server: &Server, keys: &SecretKeys) {
    keys.restore(&read_file(&file_of(server)).unwrap_or_default());
}

fn file_of(server: &Server) -> PathBuf {
    server.state_dir.join("names.json")
}

fn read_file(path: &std::path::Path) -> anyhow::Result<Entries> {
    if !path.exists() {
        return Ok(Entries::new());
    }
    let read = || anyhow::Ok(serde_json::from_slice::<NamesFile>(&std::fs::read(path)?)?);
    let file = read()
        .with_context(|| format!("cannot read {}; restore it from a backup", path.display()))?;
    ensure!(file.version == FORMAT_VERSION, "{} is from a later release", path.display());
    Ok(file.names)
}

/// The stored names of the accounts that have spend, a pause or a learned amount.
async fn accounts_in(store: &dyn Store, provider: &Provider) -> StoreResult<HashSet<Name>> {
    let mut found = HashSet::new();
    let mut note = |scope: &Scope| found.extend(scope.account().map(Name::from));
    for limit in &provider.limits {
        let name = provider.stored_limit(&limit.name);
        store
            .estimate_meters(&provider.partition, (&name, limit), &mut |scope, _: &Meter| {
                note(scope)
            })
            .await?;
        store
            .learners()
            .scopes(&provider.partition, &name)
            .iter()
            .for_each(|(scope, _)| note(scope));
    }
    let pauses = store.pauses().await?;
    pauses
        .iter()
        .filter(|(key, _)| key.partition == provider.partition)
        .for_each(|(key, _)| note(&key.scope));
    Ok(found)
}
