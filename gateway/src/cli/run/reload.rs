//! Following the policy's files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use tokio::signal::unix::Signal;

use super::pauses;
use crate::proxy::Gateway;
use outpace_core::policy::{self, Policy};

/// Files are looked at rather than watched: that follows a rename, a swapped symlink and a network
/// disk alike. A change counts once two looks agree, so that half a file is not read.
const LOOK_EVERY: Duration = Duration::from_millis(300);

pub struct Reloader {
    path: PathBuf,
    /// The policy file from before it was last read.
    read_as: Option<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    length: u64,
    modified: SystemTime,
    changed: (i64, i64),
}

impl Reloader {
    /// Must come before the policy is first read.
    pub fn new(path: &Path) -> Reloader {
        Reloader { path: path.into(), read_as: stamp(path) }
    }

    pub async fn watch(self, gateway: Arc<Gateway>, mut hangup: Signal) {
        let mut files = self.files(&gateway.policy());
        let mut loaded = stamps(&files);
        loaded[0] = self.read_as;
        let (mut seen, mut failure) = (loaded.clone(), None);
        loop {
            let asked = tokio::time::timeout(LOOK_EVERY, hangup.recv()).await.is_ok();
            let before = std::mem::replace(&mut seen, stamps(&files));
            let changed = seen != loaded;
            // A failure may come of a file that is not yet known to be the policy's.
            if !asked && (seen != before || !(changed || failure.is_some())) {
                continue;
            }
            loaded.clone_from(&seen);
            match self.load(&gateway).await {
                Ok(policy) => {
                    if self.files(&policy) != files {
                        files = self.files(&policy);
                        loaded = [&seen[..1], &stamps(&files[1..])].concat();
                    }
                    failure = None;
                    put_in_force(&gateway, policy);
                    pauses::warn_of_lifted(&gateway).await;
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if asked || changed || failure.as_ref() != Some(&error) {
                        gateway.metrics.reloaded(false);
                        tracing::error!(
                            error,
                            "the policy was not reloaded; the last good one stays in force"
                        );
                    }
                    failure = Some(error);
                }
            }
        }
    }

    /// The policy file comes first.
    fn files(&self, policy: &Policy) -> Vec<PathBuf> {
        [self.path.clone()].into_iter().chain(policy.files.iter().cloned()).collect()
    }

    async fn load(&self, gateway: &Gateway) -> anyhow::Result<Policy> {
        let path = self.path.clone();
        let mut policy = tokio::task::spawn_blocking(move || policy::load(&path)).await??;
        keep_fixed_settings(&mut policy, &gateway.policy())?;
        pauses::ensure_none_is_lifted(gateway, &policy).await?;
        Ok(policy)
    }
}

fn put_in_force(gateway: &Gateway, policy: Policy) {
    let old = gateway.policy();
    policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    for provider in &policy.providers {
        let known = old.provider(&provider.name).map_or(&[][..], |old| &old.limits);
        for limit in
            provider.limits.iter().filter(|new| known.iter().all(|old| old.name != new.name))
        {
            tracing::warn!(provider = %provider.name, limit = %limit.name, "a limit with a new name starts afresh");
        }
        for scope in
            old.provider(&provider.name).into_iter().flat_map(|old| provider.renamed_since(old))
        {
            tracing::warn!(provider = %provider.name, %scope, "an account or a value that is named anew starts afresh");
        }
    }
    let revision = policy.revision.clone();
    gateway.set_policy(policy);
    gateway.metrics.reloaded(true);
    tracing::info!(%revision, "reloaded the policy");
}

/// Puts back the settings that only a restart can change.
fn keep_fixed_settings(policy: &mut Policy, running: &Policy) -> anyhow::Result<()> {
    let (has_callers, new, old) = (policy.has_callers(), &mut policy.server, &running.server);
    macro_rules! keep {
        ($($key:ident),*) => {$(
            if new.$key != old.$key {
                new.$key = old.$key.clone();
                policy.warnings.push(format!("server.{} changes only on a restart", stringify!($key)));
            }
        )*};
    }
    keep!(listen, admin, state_dir, secret, ca, upstream_ca, threads, store);
    let is_local = |address: std::net::SocketAddr| address.ip().to_canonical().is_loopback();
    ensure!(
        is_local(new.listen) || has_callers || !new.allow_from.is_empty(),
        "the gateway listens on {} until a restart, and needs callers or allow_from there",
        new.listen
    );
    ensure!(
        is_local(new.admin) || new.admin_token.is_some(),
        "the admin port is on {} until a restart, and needs admin_token there",
        new.admin
    );
    Ok(())
}

fn stamps(files: &[PathBuf]) -> Vec<Option<Stamp>> {
    files.iter().map(|file| stamp(file)).collect()
}

fn stamp(file: &Path) -> Option<Stamp> {
    let found = file.metadata().ok()?;
    let changed = (found.ctime(), found.ctime_nsec());
    Some(Stamp {
        inode: found.ino(),
        length: found.len(),
        modified: found.modified().ok()?,
        changed,
    })
}
