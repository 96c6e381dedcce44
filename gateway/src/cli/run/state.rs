//! What the gateway keeps in `state_dir`. With a shared store it keeps nothing there.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outpace_clock::Clock;
use outpace_core::model::SecretKeys;
use outpace_core::policy::{Policy, Server};
use outpace_store::{Embedded, Redis, Store};
use ring::rand::{SystemRandom, generate};

use crate::cli::files::{PRIVATE, PUBLIC, write_atomically};
use crate::deferred::{CallStore, FileCallStore, RedisCallStore};
use crate::entry::Authority;

pub struct StoredState {
    pub store: Arc<dyn Store>,
    pub call_store: Arc<dyn CallStore>,
    pub keys: SecretKeys,
    pub authority: Option<Authority>,
}

impl StoredState {
    pub async fn open(policy: &Policy, clock: Clock) -> anyhow::Result<StoredState> {
        let (server, folder) = (&policy.server, &policy.server.state_dir);
        if let (Some(settings), Some(secret)) = (&server.store, &server.secret) {
            let keys = SecretKeys::new(secret.as_bytes());
            let authority = server.ca.as_ref().map(|ca| Authority::load(&ca.cert, &ca.key));
            let authority = authority.transpose()?;
            let store = Redis::open(settings, policy.summary(), keys.id(), clock).await?;
            let call_store = call_store(store.clone(), server, &keys)?;
            return Ok(StoredState { store, call_store, keys, authority });
        }
        outpace_store::files::make_folder(folder)
            .with_context(|| format!("cannot make state_dir {}", folder.display()))?;
        // The store is opened first, since it takes the lock on the folder.
        let store = Embedded::open(folder, clock, |key| policy.limit_of(key).cloned())?;
        let state = keys(server).and_then(|keys| {
            let call_store = call_store(store.clone(), server, &keys)?;
            let authority = Some(authority(server)?);
            Ok(StoredState { store: store.clone(), call_store, keys, authority })
        });
        if state.is_err() {
            // Close the store cleanly, or the next start would take this failure for a crash.
            let _ = store.close().await;
        }
        state
    }
}

/// Deferred calls are kept with the budgets: in Redis, or else in `state_dir`.
fn call_store(
    store: Arc<dyn Store>,
    server: &Server,
    keys: &SecretKeys,
) -> anyhow::Result<Arc<dyn CallStore>> {
    Ok(match Redis::downcast(store.clone()) {
        Some(redis) => Arc::new(RedisCallStore::new(redis, keys.id())?),
        None => Arc::new(FileCallStore::open(&server.state_dir, keys.id(), store.now())?),
    })
}

fn keys(server: &Server) -> anyhow::Result<SecretKeys> {
    let secret = match &server.secret {
        Some(secret) => secret.clone(),
        None => stored_secret(&server.state_dir.join("secret"))?,
    };
    let keys = SecretKeys::new(secret.as_bytes());
    let (path, id) = (server.state_dir.join("secret.id"), keys.id());
    let known = fs::read_to_string(&path).ok();
    if known.as_deref() != Some(&id) {
        if known.is_some() {
            tracing::warn!(
                "server.secret has changed: accounts that the policy does not name start afresh"
            );
        }
        write(&path, &id, PRIVATE)?;
    }
    Ok(keys)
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
