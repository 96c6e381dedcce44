//! Takes each write and each purge to the caches of the other nodes.
//!
//! A node appends a notice to a log in Redis and then publishes it. A node that misses what is
//! published, because it was cut off or not running, reads the log from where it was. If the log no
//! longer reaches back that far, the node empties its cache.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outpace_cache::{Purge, UrlHash};
use outpace_core::model::{Name, SecretKeys, hex};
use outpace_store::redis::{Link, Redis, Script, Signal, cmd, decode, encode};
use outpace_store::{Store, StoreResult};
use parking_lot::Mutex;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, SetOnce, broadcast, oneshot};
use tokio::time::{Instant, interval, sleep, timeout};

use super::local::LocalCache;
use crate::cipher::{self, Cipher, Part};

/// The hash tag of the keys, and the topic of the signals. No provider can have this name.
const TAG: &str = "*cache";
/// How long notices that no call waits for are gathered, so that they cost Redis little.
const GATHER_FOR: Duration = Duration::from_millis(50);
/// The longest that a call, a start or a stop waits for Redis.
const TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const POLL_EVERY: Duration = Duration::from_secs(1);
/// Reading the log keeps it from expiring.
const READ_EVERY: Duration = Duration::from_hours(1);
const NOTICES_IN_ONE_STEP: usize = 500;
/// While Redis is down, more than this many become one notice to drop everything.
const MAX_UNSENT: usize = 100_000;
/// A notice has its node's name, a space, and this, `u` and a URL's hash, or `p` and a sealed purge.
const EVERYTHING: &str = "*";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("log.lua")));

pub struct Nodes {
    redis: Arc<Redis>,
    local: Arc<LocalCache>,
    cipher: Cipher,
    /// New on each start.
    name: Name,
    unsent: Mutex<Unsent>,
    has_unsent: Notify,
    is_urgent: Notify,
    /// The last try failed, so no call waits for the next.
    is_failing: AtomicBool,
    has_caught_up: SetOnce<()>,
}

#[derive(Default)]
struct Unsent {
    notices: HashSet<String>,
    waiting: Vec<oneshot::Sender<()>>,
}

/// Tells when notices have reached Redis.
pub struct Told(oneshot::Receiver<()>);

impl Told {
    /// False if they have not yet. They are then sent when Redis is back.
    pub async fn wait(self) -> bool {
        matches!(timeout(TIMEOUT, self.0).await, Ok(Ok(())))
    }
}

impl Nodes {
    pub async fn join(
        redis: Arc<Redis>,
        local: Arc<LocalCache>,
        keys: &SecretKeys,
    ) -> StoreResult<Arc<Nodes>> {
        local.disk.iter().for_each(|disk| disk.set_current(false));
        let (signals, is_up) = (redis.subscribe(), redis.trouble().is_none());
        let nodes = Arc::new(Nodes {
            redis,
            local,
            cipher: Cipher::for_cache(keys),
            name: hex(&cipher::random::<6>()?),
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            is_urgent: Notify::new(),
            is_failing: AtomicBool::new(false),
            has_caught_up: SetOnce::new(),
        });
        tokio::spawn(nodes.clone().send());
        tokio::spawn(nodes.clone().follow(signals));
        if is_up {
            let _ = timeout(4 * TIMEOUT, nodes.has_caught_up.wait()).await;
        }
        Ok(nodes)
    }

    pub fn invalidate(&self, urls: &[UrlHash], is_urgent: bool) -> Option<Told> {
        self.queue(urls.iter().map(|url| format!("u{:x}", url.0)));
        is_urgent.then(|| self.hurry())
    }

    pub fn purge(&self, purge: &Purge) -> Told {
        let sealed = self.cipher.seal(Part::Url, "purge", &[&encode(purge)]);
        self.queue([sealed.map_or(EVERYTHING.into(), |it| format!("p{}", STANDARD.encode(it)))]);
        self.hurry()
    }

    pub async fn flush(&self) {
        self.hurry().wait().await;
    }

    fn queue(&self, notices: impl IntoIterator<Item = String>) {
        let mut unsent = self.unsent.lock();
        unsent.notices.extend(notices);
        if unsent.notices.len() > MAX_UNSENT {
            unsent.notices = HashSet::from([EVERYTHING.into()]);
        }
        self.has_unsent.notify_one();
    }

    fn hurry(&self) -> Told {
        let (done, told) = oneshot::channel();
        if self.redis.link().is_ok() && !self.is_failing.load(Ordering::Relaxed) {
            self.unsent.lock().waiting.push(done);
            self.has_unsent.notify_one();
            self.is_urgent.notify_one();
        }
        Told(told)
    }

    async fn send(self: Arc<Self>) {
        loop {
            self.has_unsent.notified().await;
            let _ = timeout(GATHER_FOR, self.is_urgent.notified()).await;
            let Ok(link) = self.redis.link() else {
                self.unsent.lock().waiting.clear();
                self.retry([]).await;
                continue;
            };
            let Unsent { notices, waiting } = std::mem::take(&mut *self.unsent.lock());
            let notices = Vec::from_iter(notices);
            let appended = self.append(&link, &notices).await;
            self.is_failing.store(appended.is_err(), Ordering::Relaxed);
            match appended {
                Ok(()) => waiting.into_iter().for_each(|done| done.send(()).unwrap_or(())),
                Err(_) => {
                    drop(waiting);
                    self.retry(notices).await;
                }
            }
        }
    }

    async fn retry(&self, notices: impl IntoIterator<Item = String>) {
        self.queue(notices);
        sleep(RETRY_AFTER).await;
    }

    async fn append(&self, link: &Link, notices: &[String]) -> StoreResult<()> {
        for notices in notices.chunks(NOTICES_IN_ONE_STEP) {
            let notices: Vec<_> = notices.iter().map(|it| format!("{} {it}", self.name)).collect();
            let arguments = ["append"].into_iter().chain(notices.iter().map(String::as_str));
            let arguments: Vec<_> = arguments.map(Vec::from).collect();
            let (before, after): (i64, i64) = link.run(&SCRIPT, &keys(link), &arguments).await?;
            // If this is lost, the others find the notices at their next poll.
            let _ = self
                .redis
                .publish(TAG, &format!("{before}\n{after}\n{}", notices.join("\n")))
                .await;
        }
        Ok(())
    }

    async fn follow(self: Arc<Self>, mut signals: broadcast::Receiver<Signal>) {
        let mut position = 0;
        if let Some(disk) = &self.local.disk {
            position = disk.position().await.unwrap_or(0);
        }
        let (mut polls, mut read_at) = (interval(POLL_EVERY), None::<Instant>);
        polls.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_behind = tokio::select! {
                signal = signals.recv() => match signal {
                    Ok(Signal::Published { topic, text }) => topic == TAG && self.take_published(&text, &mut position).is_none(),
                    Ok(Signal::Connected) | Err(RecvError::Lagged(_)) => true,
                    Err(RecvError::Closed) => return,
                },
                _ = polls.tick() => {
                    read_at.is_none_or(|at| at.elapsed() > READ_EVERY) || self.last().await.is_ok_and(|last| last != Some(position))
                }
            };
            if is_behind && self.catch_up(&mut position).await.is_ok() {
                read_at = Some(Instant::now());
            }
        }
    }

    /// `None` if the log has earlier notices that this node has not seen.
    fn take_published(&self, text: &str, position: &mut i64) -> Option<()> {
        let mut lines = text.lines();
        let (before, after): (i64, i64) =
            (lines.next()?.parse().ok()?, lines.next()?.parse().ok()?);
        if before == *position {
            self.apply(lines, after, position);
        }
        (after <= *position).then_some(())
    }

    async fn last(&self) -> StoreResult<Option<i64>> {
        let link = self.redis.link()?;
        link.query(cmd("HGET").arg(link.key(TAG)).arg("last")).await
    }

    async fn catch_up(&self, position: &mut i64) -> StoreResult<()> {
        let link = self.redis.link()?;
        loop {
            let arguments = [b"read".to_vec(), position.to_string().into_bytes()];
            let (whole_after, last, mut reached, mut notices): (i64, i64, i64, Vec<String>) =
                link.run(&SCRIPT, &keys(&link), &arguments).await?;
            if *position < whole_after {
                if *position > 0 {
                    tracing::warn!(
                        "the cache was emptied, since this node may have missed writes on others"
                    );
                }
                self.local.clear();
                (reached, notices) = (last, Vec::new());
            }
            self.apply(notices.iter().map(String::as_str), reached, position);
            if reached == last {
                self.local.disk.iter().for_each(|disk| disk.set_current(true));
                self.has_caught_up.set(()).ok();
                return Ok(());
            }
        }
    }

    fn apply<'a>(&self, notices: impl Iterator<Item = &'a str>, reached: i64, position: &mut i64) {
        for (node, notice) in notices.filter_map(|notice| notice.split_once(' ')) {
            if node != self.name && self.apply_one(notice).is_none() {
                self.local.clear();
            }
        }
        *position = reached;
        self.local.disk.iter().for_each(|disk| disk.set_position(reached));
    }

    /// `None` for [`EVERYTHING`], and for a notice that cannot be read, which may be about anything.
    fn apply_one(&self, notice: &str) -> Option<()> {
        if let Some(hash) = notice.strip_prefix('u') {
            self.local.memory.invalidate(UrlHash(u64::from_str_radix(hash, 16).ok()?));
            return Some(());
        }
        let mut sealed = STANDARD.decode(notice.strip_prefix('p')?).ok()?;
        let [purge] = self.cipher.open(Part::Url, "purge", &mut sealed)?;
        drop(self.local.purge(&decode(purge).ok()?));
        Some(())
    }
}

fn keys(link: &Link) -> [String; 2] {
    let head = link.key(TAG);
    [head.clone(), format!("{head}:log")]
}
