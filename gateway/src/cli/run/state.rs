//! What the gateway keeps in `state_dir`. With a shared store, only a disk cache is kept there.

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

use super::names::Names;
use crate::cli::files::{PRIVATE, PUBLIC, write_atomically};
use crate::deferred::{CallStore, FileCallStore, RedisCallStore};
use crate::entry::Authority;

pub struct StoredState {
    pub store: Arc<dyn Store>,
    pub call_store: Arc<dyn CallStore>,
    pub keys: SecretKeys,
    pub authority: Option<Authority>,
    pub names: Names,
    /// Redis could not be reached, so the policy may not have its stored names yet.
    pub lacks_names: bool,
}

impl StoredState {
    /// Also gives `policy` its stored names.
    pub async fn open(policy: &mut Policy, clock: Clock) -> anyhow::Result<StoredState> {
        let server = policy.server.clone();
        let (folder, mut names) = (&server.state_dir, Names::new(&server)?);
        let read = names.read().await;
        names.apply_to(policy);
        if let Some(settings) = &server.store {
            let keys = keys(&server, &names)?;
            let authority = server.ca.as_ref().map(|ca| Authority::load(&ca.cert, &ca.key));
            let authority = authority.transpose()?;
            let store = Redis::open(settings, policy.summary(), keys.id(), clock).await?;
            let call_store = Arc::new(RedisCallStore::new(store.clone())?);
            let lacks_names = read.is_err()
                || names.adopt_hashes(policy, None, &*store, &keys).await.is_err()
                || names.write(&keys).await.is_err();
            return Ok(StoredState { store, call_store, keys, authority, names, lacks_names });
        }
        outpace_store::files::make_folder(folder)
            .with_context(|| format!("cannot make state_dir {}", folder.display()))?;
        read?;
        // Nothing is written before the store is open, since it takes the lock on the folder.
        let store = Embedded::open(folder, clock, |key| policy.limit_of(key).cloned())?;
        let state = async {
            let keys = keys(&server, &names)?;
            let call_store = Arc::new(FileCallStore::open(folder, keys.id(), store.now())?);
            let authority = Some(authority(&server)?);
            note_hash_keys(folder, &keys)?;
            names.adopt_hashes(policy, None, &*store, &keys).await?;
            names.write(&keys).await?;
            Ok(StoredState {
                store: store.clone(),
                call_store,
                keys,
                authority,
                names,
                lacks_names: false,
            })
        };
        let state = state.await;
        if state.is_err() {
            // Close the store cleanly, or the next start would take this failure for a crash.
            let _ = store.close().await;
        }
        state
    }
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
