//! Resolving names, with a cache.

use std::io;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lru::LruCache;
use outpace_core::model::{Name, Origin};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::{Instant, timeout, timeout_at};

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// How long addresses are cached. The system's resolver does not report a record's TTL.
const KEEP_ADDRESSES: Duration = Duration::from_secs(30);
const KEEP_FAILURE: Duration = Duration::from_secs(1);
/// If a name stops resolving, its last addresses are used until this long after they were found.
/// This applies only to TLS: an address may have a new owner, and only a certificate would show
/// that.
const KEEP_FALLBACK: Duration = Duration::from_secs(3600);
/// How long calls wait for a look-up before they use those last addresses.
const FALLBACK_AFTER: Duration = Duration::from_secs(1);
/// The most look-ups at a time. Each takes one of Tokio's 512 threads for blocking work, and
/// reloads need those threads too.
const MAX_LOOK_UPS: usize = 256;
/// How long a look-up may wait to become one of those.
const SLOT_TIMEOUT: Duration = Duration::from_secs(10);

/// For this long after an address did not answer, it is tried after a name's other addresses.
const KEEP_UNREACHABLE: Duration = Duration::from_secs(600);

/// When each address last did not answer.
type Unreachable = Mutex<LruCache<IpAddr, Instant>>;

/// The system's resolver, run off the proxy's threads. Calls for one name share one look-up.
pub struct Resolver {
    names: Mutex<LruCache<Name, Arc<LookUp>>>,
    unreachable: Arc<Unreachable>,
    slots: Arc<Semaphore>,
}

#[derive(Default)]
pub struct Addresses {
    all: Vec<IpAddr>,
    /// The index of the address that last accepted a connection. The pooled connections go to it.
    preferred: AtomicUsize,
}

struct LookUp {
    began: Instant,
    result: SetOnce<LookUpResult>,
    /// The addresses from the last look-up that succeeded before this one, and when that one began.
    earlier: Option<(Arc<Addresses>, Instant)>,
}

struct LookUpResult {
    addresses: Result<Arc<Addresses>, Arc<io::Error>>,
    until: Instant,
}

impl Default for Resolver {
    fn default() -> Resolver {
        let slots = Arc::new(Semaphore::new(MAX_LOOK_UPS));
        let unreachable = Arc::new(Mutex::new(LruCache::sparse(MAX_NAMES)));
        Resolver { names: Mutex::new(LruCache::sparse(MAX_NAMES)), unreachable, slots }
    }
}

impl Resolver {
    pub async fn resolve(&self, origin: &Origin) -> Result<Arc<Addresses>, Arc<io::Error>> {
        if let Some(ip) = origin.ip() {
            return Ok(Arc::new(Addresses { all: vec![ip], ..Addresses::default() }));
        }
        let look_up = self.look_up(&origin.host);
        if let Some(LookUpResult { addresses: Ok(addresses), .. }) = look_up.result.get() {
            return Ok(addresses.clone());
        }
        let usable = |(_, found): &&(_, Instant)| origin.tls && found.elapsed() < KEEP_FALLBACK;
        let Some((earlier, _)) = look_up.earlier.as_ref().filter(usable) else {
            return look_up.result.wait().await.addresses.clone();
        };
        let result = Box::pin(timeout_at(look_up.began + FALLBACK_AFTER, look_up.result.wait()));
        let fresh = result.await.ok().and_then(|result| result.addresses.as_ref().ok());
        Ok(fresh.unwrap_or(earlier).clone())
    }

    /// The address to try first, if that is known without waiting.
    pub fn preferred(&self, origin: &Origin) -> Option<IpAddr> {
        origin.ip().or_else(|| {
            self.look_up(&origin.host).result.get()?.addresses.as_ref().ok()?.in_order().next()
        })
    }

    /// `ip`, one of `addresses`, did not accept a connection.
    pub fn note_failure(&self, addresses: &Addresses, ip: IpAddr) {
        self.unreachable.lock().put(ip, Instant::now());
        let mut in_order = addresses.in_order();
        if let (Some(first), Some(second)) = (in_order.next(), in_order.next())
            && first == ip
        {
            addresses.prefer(second);
        }
    }

    fn look_up(&self, host: &Name) -> Arc<LookUp> {
        let mut names = self.names.lock();
        let earlier = match names.get(host).map(|known| (known, known.result.get())) {
            Some((known, Some(result))) if result.until <= Instant::now() => {
                let found = result.addresses.clone().ok().map(|found| (found, known.began));
                found.or_else(|| known.earlier.clone())
            }
            Some((known, _)) => return known.clone(),
            None => None,
        };
        let look_up = Arc::new(LookUp { began: Instant::now(), result: SetOnce::new(), earlier });
        names.put(host.clone(), look_up.clone());
        let (host, pending, slots) = (host.clone(), look_up.clone(), self.slots.clone());
        let unreachable = self.unreachable.clone();
        // A task of its own, so that it outlives a caller that leaves.
        tokio::spawn(async move {
            let found = resolve_with_system(&host, &slots).await;
            let earlier = pending.earlier.as_ref().map(|(addresses, _)| &**addresses);
            let found =
                found.map(|all| Addresses::ranked(all, earlier, &unreachable, Instant::now()));
            let until = Instant::now() + if found.is_ok() { KEEP_ADDRESSES } else { KEEP_FAILURE };
            let addresses = found.map(Arc::new).map_err(Arc::new);
            let _ = pending.result.set(LookUpResult { addresses, until });
        });
        look_up
    }
}

async fn resolve_with_system(host: &str, slots: &Semaphore) -> io::Result<Vec<IpAddr>> {
    let slot = timeout(SLOT_TIMEOUT, slots.acquire()).await;
    let _slot =
        slot.map_err(|_| io::Error::other("too many names are waiting for the resolver"))?;
    let found = tokio::net::lookup_host((host, 0)).await?;
    Ok(found.map(|address| address.ip().to_canonical()).collect())
}

impl Addresses {
    /// The address that was in use before this look-up comes first, which also keeps its pooled
    /// connections in use. Those that did not answer of late come last.
    fn ranked(
        mut all: Vec<IpAddr>,
        earlier: Option<&Addresses>,
        unreachable: &Unreachable,
        now: Instant,
    ) -> Addresses {
        let in_use = earlier.and_then(|earlier| earlier.in_order().next());
        let unreachable = unreachable.lock();
        all.sort_by_key(|ip| {
            let failed = unreachable.peek(ip).filter(|at| now - **at < KEEP_UNREACHABLE);
            (Some(*ip) != in_use, failed.copied())
        });
        Addresses { all, ..Addresses::default() }
    }

    pub fn in_order(&self) -> impl Iterator<Item = IpAddr> {
        let first = self.preferred.load(Ordering::Relaxed);
        self.all.iter().copied().cycle().skip(first).take(self.all.len())
    }

    pub fn prefer(&self, ip: IpAddr) {
        if let Some(index) = self.all.iter().position(|known| *known == ip) {
            self.preferred.store(index, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_did_not_answer_stays_last_through_later_look_ups() {
        let resolver = Resolver::default();
        let [dead, good, other] = [1, 2, 3].map(|last| IpAddr::from([192, 0, 2, last]));
        let look_up = |all: &[IpAddr], earlier: Option<&Addresses>, after: Duration| {
            Addresses::ranked(all.to_vec(), earlier, &resolver.unreachable, Instant::now() + after)
        };
        let first = look_up(&[dead, good], None, Duration::ZERO);
        resolver.note_failure(&first, dead);
        assert!(first.in_order().eq([good, dead]));

        let later = |all: &[IpAddr], after| look_up(all, Some(&first), after).all;
        assert_eq!(later(&[dead, other, good], KEEP_ADDRESSES), [good, other, dead]);
        assert_eq!(later(&[dead, other], KEEP_ADDRESSES), [other, dead]);
        assert_eq!(later(&[dead, good], KEEP_UNREACHABLE), [good, dead]);
        assert_eq!(later(&[dead, other], KEEP_UNREACHABLE), [dead, other]);
    }
}
