use std::io;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::{Instant, timeout, timeout_at};

use outpace_core::model::{Name, Origin};

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// The system's resolver does not tell a record's own lifetime.
const KEEP_ADDRESSES: Duration = Duration::from_secs(30);
const KEEP_FAILURE: Duration = Duration::from_secs(1);
/// While a name does not resolve, its last addresses serve for this long after they were found.
/// Only for TLS: an address may have changed hands, and only a certificate would tell.
const KEEP_FALLBACK: Duration = Duration::from_secs(3600);
/// How long calls wait for a look-up when there are such addresses.
const FALLBACK_AFTER: Duration = Duration::from_secs(1);
/// Each takes one of Tokio's 512 threads for blocking work, which reloads need too.
const MAX_LOOK_UPS: usize = 256;
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

/// The system's resolver, run off the proxy's threads, with one look-up a name at a time.
pub struct Resolver {
    names: Mutex<LruCache<Name, Arc<LookUp>>>,
    turns: Arc<Semaphore>,
}

#[derive(Default)]
pub struct Addresses {
    all: Vec<IpAddr>,
    /// The last to answer, whose connections are in the pool.
    preferred: AtomicUsize,
}

struct LookUp {
    began: Instant,
    answer: SetOnce<Answer>,
    /// From the last look-up that succeeded before this one, with when that began.
    earlier: Option<(Arc<Addresses>, Instant)>,
}

struct Answer {
    addresses: Result<Arc<Addresses>, Arc<io::Error>>,
    until: Instant,
}

impl Default for Resolver {
    fn default() -> Resolver {
        let turns = Arc::new(Semaphore::new(MAX_LOOK_UPS));
        Resolver { names: Mutex::new(LruCache::sparse(MAX_NAMES)), turns }
    }
}

impl Resolver {
    pub async fn resolve(&self, origin: &Origin) -> Result<Arc<Addresses>, Arc<io::Error>> {
        if let Some(ip) = origin.ip() {
            return Ok(Arc::new(Addresses { all: vec![ip], ..Addresses::default() }));
        }
        let look_up = self.look_up(&origin.host);
        if let Some(Answer { addresses: Ok(addresses), .. }) = look_up.answer.get() {
            return Ok(addresses.clone());
        }
        let usable = |(_, found): &&(_, Instant)| origin.tls && found.elapsed() < KEEP_FALLBACK;
        let Some((earlier, _)) = look_up.earlier.as_ref().filter(usable) else {
            return look_up.answer.wait().await.addresses.clone();
        };
        let answer = Box::pin(timeout_at(look_up.began + FALLBACK_AFTER, look_up.answer.wait()));
        let fresh = answer.await.ok().and_then(|answer| answer.addresses.as_ref().ok());
        Ok(fresh.unwrap_or(earlier).clone())
    }

    /// The address to try first, if that is known without waiting.
    pub fn preferred(&self, origin: &Origin) -> Option<IpAddr> {
        origin.ip().or_else(|| {
            self.look_up(&origin.host).answer.get()?.addresses.as_ref().ok()?.in_order().next()
        })
    }

    fn look_up(&self, host: &Name) -> Arc<LookUp> {
        let mut names = self.names.lock();
        let earlier = match names.get(host).map(|known| (known, known.answer.get())) {
            Some((known, Some(answer))) if answer.until <= Instant::now() => {
                let found = answer.addresses.clone().ok().map(|found| (found, known.began));
                found.or_else(|| known.earlier.clone())
            }
            Some((known, _)) => return known.clone(),
            None => None,
        };
        let look_up = Arc::new(LookUp { began: Instant::now(), answer: SetOnce::new(), earlier });
        names.put(host.clone(), look_up.clone());
        let (host, pending, turns) = (host.clone(), look_up.clone(), self.turns.clone());
        // A task of its own, so that it outlives a caller that leaves.
        tokio::spawn(async move {
            let found = ask_the_system(&host, &turns).await;
            let until = Instant::now() + if found.is_ok() { KEEP_ADDRESSES } else { KEEP_FAILURE };
            let addresses = found.map(Arc::new).map_err(Arc::new);
            let _ = pending.answer.set(Answer { addresses, until });
        });
        look_up
    }
}

async fn ask_the_system(host: &str, turns: &Semaphore) -> io::Result<Addresses> {
    let turn = timeout(TURN_TIMEOUT, turns.acquire()).await;
    let _turn =
        turn.map_err(|_| io::Error::other("too many names are waiting for the resolver"))?;
    let found = tokio::net::lookup_host((host, 0)).await?;
    let all = found.map(|address| address.ip().to_canonical()).collect();
    Ok(Addresses { all, ..Addresses::default() })
}

impl Addresses {
    pub fn in_order(&self) -> impl Iterator<Item = IpAddr> {
        let first = self.preferred.load(Ordering::Relaxed);
        self.all.iter().copied().cycle().skip(first).take(self.all.len())
    }

    pub fn prefer(&self, ip: IpAddr) {
        if let Some(at) = self.all.iter().position(|known| *known == ip) {
            self.preferred.store(at, Ordering::Relaxed);
        }
    }
}
