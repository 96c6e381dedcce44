//! What the gateway keeps in `state_dir`. With a shared store, only a disk cache is kept there.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outpace_clock::Clock;
use outpace_core::model::SecretKeys;
use outpace_core::policy::{Policy, Server};
use outpace_store::{Embedded, Opening, Redis, Store};
use ring::rand::{SystemRandom, generate};

use super::names::Names;
use crate::cache::Caches;
use crate::cli::files::{PRIVATE, PUBLIC, write_atomically};
use crate::deferred::{CallStore, FileCallStore, RedisCallStore};
use crate::entry::Authority;

/// A process that has failed may hold the locks for a moment longer than its link.
const REOPEN_TRIES: u32 = 50;
const REOPEN_EVERY: Duration = Duration::from_millis(100);

pub struct StoredState {
    pub store: Arc<dyn Store>,
    pub call_store: Arc<dyn CallStore>,
    /// The same two, unless they are shared.
    pub local: Option<LocalStores>,
    pub cache: Caches,
    pub keys: SecretKeys,
    pub authority: Option<Authority>,
    pub names: Names,
    /// Redis could not be reached, so the policy may not have its stored names yet.
    pub lacks_names: bool,
}

#[derive(Clone)]
pub struct LocalStores {
    pub budgets: Arc<Embedded>,
    pub calls: Arc<FileCallStore>,
}

impl StoredState {
    /// Also gives `policy` its stored names.
    pub async fn open(
        policy: &mut Policy,
        opening: Opening,
        clock: Clock,
    ) -> anyhow::Result<StoredState> {
        let (server, mut names) = (policy.server.clone(), Names::new(&policy.server)?);
        let read = names.read().await;
        names.apply_to(policy);
        if let Some(settings) = &server.store {
            let keys = keys(&server, &names)?;
            let authority = server.ca.as_ref().map(|ca| Authority::load(&ca.cert, &ca.key));
            let authority = authority.transpose()?;
            let redis = Redis::open(settings, policy.summary(), keys.id(), clock).await?;
            let call_store = Arc::new(RedisCallStore::new(redis.clone())?);
            let store: Arc<dyn Store> = redis;
            let lacks_names = read.is_err()
                || names.adopt_hashes(policy, None, &*store, &keys).await.is_err()
                || names.write(&keys).await.is_err();
            let cache = or_close(&*store, Caches::open(&server, &keys, &store).await).await?;
            return Ok(StoredState {
                store,
                call_store,
                local: None,
                cache,
                keys,
                authority,
                names,
                lacks_names,
            });
        }
        outpace_store::files::make_folder(&server.state_dir)
            .with_context(|| format!("cannot make state_dir {}", server.state_dir.display()))?;
        read?;
        let mut state = StoredState::open_local(policy, names, opening, clock).await?;
        let StoredState { store, keys, names, .. } = &mut state;
        let named = async {
            names.adopt_hashes(policy, None, &**store, keys).await?;
            names.write(keys).await
        };
        or_close(&**store, named.await).await?;
        Ok(state)
    }

    /// Finds what would keep [`StoredState::open`] from succeeding, while another process has the state.
    /// It runs no migration.
    pub async fn check(server: &Server) -> anyhow::Result<()> {
        let mut names = Names::new(server)?;
        names.read().await?;
        authority(server)?;
        Embedded::check(&server.state_dir)?;
        Ok(FileCallStore::check(&server.state_dir, &keys(server, &names)?.id())?)
    }

    /// Takes back the state that this process has handed over.
    pub async fn reopen(policy: &Policy, clock: Clock) -> anyhow::Result<StoredState> {
        let open = async || {
            let mut names = Names::new(&policy.server)?;
            names.read().await?;
            StoredState::open_local(policy, names, Opening::TakeOver, clock.clone()).await
        };
        for _ in 1..REOPEN_TRIES {
            if let Ok(state) = open().await {
                return Ok(state);
            }
            tokio::time::sleep(REOPEN_EVERY).await;
        }
        open().await
    }

    async fn open_local(
        policy: &Policy,
        names: Names,
        opening: Opening,
        clock: Clock,
    ) -> anyhow::Result<StoredState> {
        let (server, folder) = (&policy.server, &policy.server.state_dir);
        // Nothing is written before the store is open, since it takes the lock on the folder.
        let budgets = Embedded::open(folder, opening, clock, |key| policy.limit_of(key).cloned())?;
        let state = async {
            let (store, keys) = (budgets.clone() as Arc<dyn Store>, keys(server, &names)?);
            let calls = Arc::new(FileCallStore::open(folder, opening, keys.id(), store.now())?);
            let authority = Some(authority(server)?);
            note_hash_keys(folder, &keys)?;
            let cache = Caches::open(server, &keys, &store).await?;
            let local = Some(LocalStores { budgets: budgets.clone(), calls: calls.clone() });
            Ok(StoredState {
                store,
                call_store: calls,
                local,
                cache,
                keys,
                authority,
                names,
                lacks_names: false,
            })
        };
        or_close(&*budgets, state.await).await
    }
}

/// Closes the store after an error, or the next start would take this failure for a crash.
async fn or_close<T>(store: &dyn Store, result: anyhow::Result<T>) -> anyhow::Result<T> {
    if result.is_err() {
        let _ = store.close().await;
    }
    result
}

fn keys(server: &Server, names: &Names) -> anyhow::Result<SecretKeys> {
    let keys = match server.secret.split_first() {
        Some((first, others)) => SecretKeys::of_list(first.as_bytes(), others),
        None => SecretKeys::new(stored_secret(&server.state_dir.join("secret"))?.as_bytes()),
    };
    names.restore(&keys);
    Ok(keys)
}

/// Warns if the hash keys are not those of the last run.
fn note_hash_keys(folder: &Path, keys: &SecretKeys) -> anyhow::Result<()> {
    let (path, id) = (folder.join("secret.id"), keys.id());
    match fs::read_to_string(&path) {
        Ok(known) if known == id => return Ok(()),
        Ok(_) => tracing::warn!(
            "server.secret has changed: accounts that the policy does not name start afresh. \
             To keep their spend, list the old secret after the new one"
        ),
        Err(_) => {}
    }
    write(&path, &id, PRIVATE)
}

fn stored_secret(path: &Path) -> anyhow::Result<String> {
    if !path.exists() {
        let random = generate::<[u8; 32]>(&SystemRandom::new());
        let random = random.map_err(|_| anyhow!("the system gives no random numbers"))?;
        write(path, &STANDARD.encode(random.expose()), PRIVATE)?;
    }
    let secret =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!secret.trim().is_empty(), "{} is empty; restore it from a backup", path.display());
    Ok(secret.trim().to_owned())
}

fn authority(server: &Server) -> anyhow::Result<Authority> {
    if let Some(files) = &server.ca {
        return Authority::load(&files.cert, &files.key);
    }
    let (cert, key) = (server.state_dir.join("ca.pem"), server.state_dir.join("ca.key"));
    if !cert.exists() {
        make_ca(&cert, &key)?;
        tracing::info!(certificate = %cert.display(), "made a CA for callers to trust");
    }
    Authority::load(&cert, &key)
}

/// The certificate is written last, so that it never exists without its key.
pub fn make_ca(cert: &Path, key: &Path) -> anyhow::Result<()> {
    let (cert_pem, key_pem) = Authority::generate()?;
    write(key, &key_pem, PRIVATE)?;
    write(cert, &cert_pem, PUBLIC)
}

fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    write_atomically(path, text.as_bytes(), mode)
        .with_context(|| format!("cannot write {}", path.display()))
}
