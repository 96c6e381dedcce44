//! What the gateway keeps in `state_dir`. With a shared store it keeps nothing there.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::rand::{SystemRandom, generate};

use crate::deferred::{FileShelf, RedisShelf, Shelf};
use crate::entry::Authority;
use outpace_clock::Clock;
use outpace_core::model::Keys;
use outpace_core::policy::{Policy, Server};
use outpace_store::{Embedded, Redis, Store};

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

pub struct State {
    pub store: Arc<dyn Store>,
    pub shelf: Arc<dyn Shelf>,
    pub keys: Keys,
    pub authority: Option<Authority>,
}

impl State {
    pub async fn open(policy: &Policy, clock: Clock) -> anyhow::Result<State> {
        let (server, folder) = (&policy.server, &policy.server.state_dir);
        if let (Some(settings), Some(secret)) = (&server.store, &server.secret) {
            let keys = Keys::new(secret.as_bytes());
            let authority = server.ca.as_ref().map(|ca| Authority::load(&ca.cert, &ca.key));
            let authority = authority.transpose()?;
            let store = Redis::open(settings, policy.summary(), keys.id(), clock).await?;
            let shelf = shelf(store.clone(), server, &keys)?;
            return Ok(State { store, shelf, keys, authority });
        }
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make state_dir {}", folder.display()))?;
        // First, since it takes the folder's lock.
        let store = Embedded::open(folder, clock, |key| policy.limit_of(key).cloned())?;
        let rest = keys(server).and_then(|keys| {
            let shelf = shelf(store.clone(), server, &keys)?;
            Ok((keys, shelf, authority(server)?))
        });
        match rest {
            Ok((keys, shelf, authority)) => {
                Ok(State { store, shelf, keys, authority: Some(authority) })
            }
            Err(error) => {
                // Or the next start would take this one for a crash.
                let _ = store.close().await;
                Err(error)
            }
        }
    }
}

/// Deferred calls are kept where spend is.
fn shelf(store: Arc<dyn Store>, server: &Server, keys: &Keys) -> anyhow::Result<Arc<dyn Shelf>> {
    Ok(match store.clone().shared() {
        Some(redis) => Arc::new(RedisShelf::new(redis, keys.id())?),
        None => Arc::new(FileShelf::open(&server.state_dir, keys.id(), store.now())?),
    })
}

fn keys(server: &Server) -> anyhow::Result<Keys> {
    let secret = match &server.secret {
        Some(secret) => secret.clone(),
        None => own_secret(&server.state_dir.join("secret"))?,
    };
    let keys = Keys::new(secret.as_bytes());
    let (path, id) = (server.state_dir.join("secret.id"), keys.id());
    let known = fs::read_to_string(&path).ok();
    if known.as_deref() != Some(&id) {
        if known.is_some() {
            tracing::warn!(
                "server.secret has changed: accounts that the policy does not name start afresh"
            );
        }
        write_whole(&path, &id, PRIVATE)?;
    }
    Ok(keys)
}

fn own_secret(path: &Path) -> anyhow::Result<String> {
    if !path.exists() {
        let random = generate::<[u8; 32]>(&SystemRandom::new());
        let random = random.map_err(|_| anyhow!("the system gives no random numbers"))?;
        write_whole(path, &STANDARD.encode(random.expose()), PRIVATE)?;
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

/// The certificate comes last, so that it is never there without its key.
pub fn make_ca(cert: &Path, key: &Path) -> anyhow::Result<()> {
    let (cert_pem, key_pem) = Authority::generate()?;
    write_whole(key, &key_pem, PRIVATE)?;
    write_whole(cert, &cert_pem, PUBLIC)
}

/// After a crash, the file is either as it was or whole.
fn write_whole(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.persist(path)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
