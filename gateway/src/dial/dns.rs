use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use crate::model::{Name, Origin};

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// The system's resolver does not tell a record's own lifetime.
const KEEP_ADDRESSES: Duration = Duration::from_secs(30);
const KEEP_FAILURE: Duration = Duration::from_secs(1);

/// The system's resolver, run off the proxy's threads, with one look-up a name at a time.
pub struct Resolver {
    names: Mutex<LruCache<Name, Arc<SetOnce<Answer>>>>,
}

#[derive(Default)]
pub struct Addresses {
    all: Vec<IpAddr>,
    /// The last to answer, whose connections are in the pool.
    preferred: AtomicUsize,
}

struct Answer {
    addresses: Result<Arc<Addresses>, String>,
    until: Instant,
}

impl Default for Resolver {
    fn default() -> Resolver {
        Resolver { names: Mutex::new(LruCache::sparse(MAX_NAMES)) }
    }
}

impl Resolver {
    pub async fn resolve(&self, origin: &Origin) -> Result<Arc<Addresses>, String> {
        if let Some(ip) = origin.ip() {
            return Ok(Arc::new(Addresses { all: vec![ip], ..Addresses::default() }));
        }
        self.look_up(&origin.host).wait().await.addresses.clone()
    }

    fn look_up(&self, host: &Name) -> Arc<SetOnce<Answer>> {
        let mut names = self.names.lock();
        if let Some(known) = names.get(host)
            && known.get().is_none_or(|answer| Instant::now() < answer.until)
        {
            return known.clone();
        }
        let answer = Arc::new(SetOnce::new());
        names.put(host.clone(), answer.clone());
        let (host, pending) = (host.clone(), answer.clone());
        // A task of its own, so that it outlives a caller that leaves.
        tokio::spawn(async move {
            let found = tokio::net::lookup_host((host.as_str(), 0)).await;
            let until = Instant::now() + if found.is_ok() { KEEP_ADDRESSES } else { KEEP_FAILURE };
            let addresses = found.map_err(|error| error.to_string()).map(|found| {
                let all = found.map(|address| address.ip().to_canonical()).collect();
                Arc::new(Addresses { all, ..Addresses::default() })
            });
            let _ = pending.set(Answer { addresses, until });
        });
        answer
    }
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
