//! Reloads the policy on SIGHUP, and when one of its files changes. SIGHUP also reopens the access
//! log.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::ensure;
use outpace_core::model::Scope;
use outpace_store::Redis;

use outpace_core::policy::{self, Policy};
use tokio::signal::unix::Signal;

use super::names::Names;
use super::pauses;
use crate::admin::counts;
use crate::entry::PortTls;
use crate::proxy::Gateway;

/// Files are polled, not watched, since polling also notices a rename, a swapped symlink and a
/// change on a network disk. A change is loaded only when two polls in a row agree, so that a
/// half-written file is not read.
const POLL_EVERY: Duration = Duration::from_millis(300);

/// How often a node compares its stored names with those in Redis.
const CHECK_NAMES_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Reloader {
    path: PathBuf,
    /// The version of the policy file just before the gateway first read it.
    first_version: Option<FileVersion>,
}

/// A file's inode, length, time of modification and time of last change. An edit changes at least
/// one of them.
type FileVersion = (u64, u64, SystemTime, (i64, i64));

impl Reloader {
    /// Call this before the policy is first read, so that no change after that read is missed.
    pub fn new(path: &Path) -> Reloader {
        Reloader { path: path.into(), first_version: version_of(path) }
    }

    /// With `lacks_names`, the policy is loaded again as soon as the stored names can be read.
    pub async fn watch(
        self,
        gateway: Arc<Gateway>,
        (mut names, mut lacks_names): (Names, bool),
        mut hangup: Signal,
    ) {
        let (store, mut names_checked) = (gateway.admission.store(), Instant::now());
        let mut files = self.files(&gateway.policy());
        let mut loaded = versions_of(&files);
        loaded[0] = self.first_version;
        let (mut seen, mut failure) = (loaded.clone(), None);
        loop {
            let signalled = tokio::time::timeout(POLL_EVERY, hangup.recv()).await.is_ok();
            if signalled && let Some(access_log) = &gateway.access_log {
                access_log.reopen();
            }
            let is_up = store
                .peers()
                .is_some_and(|peers| peers.has_wrong_secret || store.trouble().is_none());
            let mut has_new_names = false;
            if is_up && (lacks_names || names_checked.elapsed() > CHECK_NAMES_EVERY) {
                names_checked = Instant::now();
                if let Ok(is_new) = share_names(&gateway, &mut names).await {
                    has_new_names =
                        is_new || (lacks_names && gateway.policy().has_named_accounts());
                    if std::mem::take(&mut lacks_names) {
                        tracing::info!("read the stored names");
                    }
                }
            }
            let signalled = signalled || has_new_names;
            let before = std::mem::replace(&mut seen, versions_of(&files));
            let changed = seen != loaded;
            // After a failure, try again at each poll. The cause may be in a file that only the new
            // policy names, which is not polled yet.
            if !signalled && (seen != before || !(changed || failure.is_some())) {
                continue;
            }
            loaded.clone_from(&seen);
            match self.load(&gateway, &mut names, has_new_names).await {
                Ok(policy) => {
                    if self.files(&policy) != files {
                        files = self.files(&policy);
                        loaded = [&seen[..1], &versions_of(&files[1..])].concat();
                    }
                    failure = None;
                    apply(&gateway, policy).await;
                    pauses::warn_of_ineffective(&gateway).await;
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if signalled || changed || failure.as_ref() != Some(&error) {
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

    /// The files to poll, with the policy file first.
    fn files(&self, policy: &Policy) -> Vec<PathBuf> {
        [self.path.clone()].into_iter().chain(policy.files.iter().cloned()).collect()
    }

    async fn load(
        &self,
        gateway: &Gateway,
        names: &mut Names,
        checks_all_accounts: bool,
    ) -> anyhow::Result<Policy> {
        let path = self.path.clone();
        let mut policy = tokio::task::spawn_blocking(move || policy::load(&path)).await??;
        keep_restart_only_settings(&mut policy, &gateway.policy())?;
        let (old, store, keys) = (gateway.policy(), gateway.admission.store(), &gateway.keys);
        // The names that a refused policy would have added must not stay.
        let mut new_names = names.clone();
        // An unreachable store must not hold up the reload.
        let is_up = store.trouble().is_none() && new_names.read().await.is_ok();
        new_names.apply_to(&mut policy);
        if is_up {
            let old = Some(&*old).filter(|_| !checks_all_accounts);
            new_names.adopt_hashes(&mut policy, old, &**store, keys).await?;
        }
        pauses::ensure_none_is_lifted(gateway, &policy).await?;
        *names = new_names;
        if is_up && let Err(error) = names.write(keys).await {
            tracing::warn!(%error, "the stored names were not written; keep each `was` in the policy");
        }
        Ok(policy)
    }
}

/// Takes what other nodes have stored, and puts back what Redis has lost. Returns whether the policy
/// must be given its stored names again.
async fn share_names(gateway: &Gateway, names: &mut Names) -> anyhow::Result<bool> {
    names.read().await?;
    names.restore(&gateway.keys);
    if let Some(redis) = Redis::downcast(gateway.admission.store().clone()) {
        redis.set_secret(gateway.keys.id());
    }
    names.write(&gateway.keys).await?;
    Ok(names.differ_from(&gateway.policy()))
}

/// Reads the ports' certificate again whenever its files change.
pub async fn watch_certificate(tls: Option<PortTls>) {
    let Some(tls) = tls else { return };
    let files = [tls.files.cert.clone(), tls.files.key.clone()];
    // The first poll reads them again, in case they changed while the gateway started.
    let (mut loaded, mut seen) = (Vec::new(), versions_of(&files));
    loop {
        tokio::time::sleep(POLL_EVERY).await;
        let before = std::mem::replace(&mut seen, versions_of(&files));
        if seen != before || seen == loaded {
            continue;
        }
        loaded.clone_from(&seen);
        match tls.reload() {
            Ok(true) => tracing::info!("reloaded the certificate"),
            Ok(false) => {}
            Err(error) => tracing::error!(
                error = format!("{error:#}"),
                "the certificate was not reloaded; the last good one stays in use"
            ),
        }
    }
}

async fn apply(gateway: &Gateway, policy: Policy) {
    let old = gateway.policy();
    policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    for provider in policy.limit_owners() {
        let before = old.provider_in(&provider.partition);
        let is_new = |name| old.limit_of(&provider.budget_key(name, &Scope::PROVIDER)).is_none();
        // The limits that learning adds have no spend to lose.
        let declared = provider.limits.iter().filter(|limit| !limit.is_added_and_open());
        for limit in declared.filter(|limit| is_new(limit.name.as_str())) {
            tracing::warn!(provider = %provider.name, limit = %limit.name, "a new limit starts at zero; if it was only renamed, give it `was: OLD_NAME`");
        }
        for scope in before.into_iter().flat_map(|before| provider.renamed_since(before)) {
            tracing::warn!(provider = %provider.name, %scope, "an account or a value has a new name, so its spend starts at zero");
        }
    }
    let revision = policy.revision.clone();
    gateway.set_policy(policy);
    if let Err(error) = counts::clear_where_raised(gateway, &old).await {
        tracing::warn!(%error, "the provider's counts of limits with a higher amount were not cleared");
    }
    gateway.metrics.reloaded(true);
    tracing::info!(%revision, "reloaded the policy");
}

/// Puts back the settings that only a restart can change.
fn keep_restart_only_settings(policy: &mut Policy, running: &Policy) -> anyhow::Result<()> {
    let (has_callers, has_credentials) = (policy.has_callers(), policy.has_credentials());
    let (new, old) = (&mut policy.server, &running.server);
    macro_rules! keep {
        ($($key:ident),*) => {$(
            if new.$key != old.$key {
                new.$key = old.$key.clone();
                policy.warnings.push(format!("server.{} changes only on a restart", stringify!($key)));
            }
        )*};
    }
    keep!(
        listen,
        admin,
        state_dir,
        secret,
        tls,
        ca,
        upstream_ca,
        threads,
        cache_disk,
        history,
        store
    );
    let is_local = |address: std::net::SocketAddr| address.ip().to_canonical().is_loopback();
    ensure!(
        is_local(new.listen) || has_callers || !new.allow_from.is_empty(),
        "the gateway listens on {} until a restart, and needs callers or allow_from there",
        new.listen
    );
    ensure!(
        is_local(new.listen) || has_callers || !has_credentials,
        "the gateway listens on {} until a restart, and a credential needs callers there",
        new.listen
    );
    ensure!(
        is_local(new.admin) || new.admin_token.is_some(),
        "the admin port is on {} until a restart, and needs admin_token there",
        new.admin
    );
    Ok(())
}

fn versions_of(files: &[PathBuf]) -> Vec<Option<FileVersion>> {
    files.iter().map(|file| version_of(file)).collect()
}

fn version_of(file: &Path) -> Option<FileVersion> {
    let found = file.metadata().ok()?;
    Some((found.ino(), found.len(), found.modified().ok()?, (found.ctime(), found.ctime_nsec())))
}
