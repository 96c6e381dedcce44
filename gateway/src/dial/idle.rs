//! The pool of idle HTTP/1.1 connections.
//!
//! Pingora's pool starts a task and a timer each time that a connection comes back, and stops them
//! when it is taken. This pool costs less for each call: it checks a connection when it is taken,
//! and one task sweeps all of them every second.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use futures_util::FutureExt;
use parking_lot::Mutex;
use pingora::protocols::Stream;
use tokio::io::AsyncReadExt;
use tokio::task::unconstrained;
use tokio::time::Instant;

/// The most idle HTTP/1.1 connections, and also the most h2 connections that calls share.
pub const POOL_SIZE: usize = 1024;
/// How long a connection with no call on it is kept. HTTP/1.1 has no ping, so this also bounds how
/// long one that has died unnoticed can be given to a call.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// The address, and a hash of all else that must match for a connection to be reused, such as the
/// name for TLS.
pub type PoolKey = (Option<SocketAddr>, u64);

pub struct IdleConnections {
    capacity: usize,
    lists: Mutex<IdleLists>,
}

#[derive(Default)]
struct IdleLists {
    /// Oldest first.
    by_key: HashMap<PoolKey, VecDeque<Idle>, RandomState>,
    count: usize,
}

struct Idle {
    stream: Stream,
    since: Instant,
    until: Instant,
}

impl IdleConnections {
    pub fn start(capacity: usize) -> Arc<IdleConnections> {
        let idle = Arc::new(IdleConnections { capacity, lists: Mutex::default() });
        let weak = Arc::downgrade(&idle);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
                let Some(idle) = weak.upgrade() else { return };
                idle.sweep(Instant::now());
            }
        });
        idle
    }

    /// Takes the connection that came back last, so that those which are not needed grow old and
    /// close. Also returns when it came back.
    pub fn take(&self, key: &PoolKey, now: Instant) -> Option<(Stream, Instant)> {
        loop {
            let mut lists = self.lists.lock();
            let mut idle = lists.by_key.get_mut(key)?.pop_back()?;
            lists.count -= 1;
            drop(lists);
            if idle.is_usable(now) {
                return Some((idle.stream, idle.since));
            }
        }
    }

    pub fn put(&self, key: PoolKey, stream: Stream, now: Instant, lifetime: Duration) {
        let mut lists = self.lists.lock();
        let list = lists.by_key.entry(key).or_default();
        // Another thread may have read the clock later and got the lock first.
        let since = list.back().map_or(now, |last| last.since.max(now));
        list.push_back(Idle { stream, since, until: now + lifetime });
        lists.count += 1;
        if lists.count > self.capacity {
            let nonempty = lists.by_key.values_mut().filter(|list| !list.is_empty());
            let oldest = nonempty.min_by_key(|list| list.front().map(|idle| idle.since));
            let _closed = oldest.and_then(VecDeque::pop_front);
            lists.count -= 1;
            drop(lists);
        }
    }

    /// Closes the connections under `key` that came back at `time` or before.
    pub fn discard_older(&self, key: &PoolKey, time: Instant) {
        let lists = &mut *self.lists.lock();
        let Some(list) = lists.by_key.get_mut(key) else { return };
        let older = list.iter().take_while(|idle| idle.since <= time).count();
        list.drain(..older);
        lists.count -= older;
    }

    /// Closes the connections that are too old or no longer quiet.
    fn sweep(&self, now: Instant) {
        let mut lists = self.lists.lock();
        lists.by_key.retain(|_, list| {
            list.retain_mut(|idle| idle.is_usable(now));
            !list.is_empty()
        });
        lists.count = lists.by_key.values().map(VecDeque::len).sum();
    }
}

impl Idle {
    /// A connection that has closed, or on which the provider sent something without a request, must
    /// not carry a call. Either gives it something to read.
    fn is_usable(&mut self, now: Instant) -> bool {
        now < self.until && unconstrained(self.stream.read(&mut [0])).now_or_never().is_none()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const LIFETIME: Duration = Duration::from_secs(30);

    /// Returns the provider's end.
    fn put(idle: &IdleConnections, key: u64, now: Instant) -> DuplexStream {
        let (ours, theirs) = duplex(8);
        idle.put((None, key), Box::new(ours), now, LIFETIME);
        theirs
    }

    fn is_closed(theirs: &mut DuplexStream) -> bool {
        theirs.read(&mut [0]).now_or_never().is_some()
    }

    #[tokio::test]
    async fn only_a_quiet_connection_of_the_same_kind_is_taken() {
        let idle = IdleConnections::start(8);
        let [_quiet, ended, mut talking] = [1; 3].map(|key| put(&idle, key, Instant::now()));
        drop(ended);
        talking.write_all(b"x").await.unwrap();

        let taken = [2, 1, 1].map(|key| idle.take(&(None, key), Instant::now()).is_some());
        assert_eq!(taken, [false, true, false]);
    }

    #[tokio::test]
    async fn the_oldest_goes_when_there_are_too_many_and_the_rest_in_time() {
        let idle = IdleConnections::start(2);
        let (mut theirs, mut now) = (Vec::new(), Instant::now());
        for key in [1, 2, 2] {
            theirs.push(put(&idle, key, now));
            now += 2 * SWEEP_EVERY;
            idle.sweep(now);
        }
        assert!(theirs.iter_mut().map(is_closed).eq([true, false, false]));

        idle.sweep(now + LIFETIME);
        assert!(theirs.iter_mut().all(is_closed));
    }

    #[tokio::test]
    async fn all_that_came_back_before_a_lost_one_are_discarded_whatever_their_threads_read() {
        let (idle, now) = (IdleConnections::start(8), Instant::now());
        let mut theirs = [now + SWEEP_EVERY, now].map(|read| put(&idle, 1, read));

        let (_lost, since) = idle.take(&(None, 1), now).unwrap();
        idle.discard_older(&(None, 1), since);

        assert!(is_closed(&mut theirs[0]));
    }

    #[tokio::test]
    async fn the_sweep_runs_by_itself() {
        let idle = IdleConnections::start(2);
        let (ours, mut theirs) = duplex(8);
        idle.put((None, 1), Box::new(ours), Instant::now(), Duration::ZERO);
        let read = tokio::time::timeout(LIFETIME, theirs.read(&mut [0])).await;
        assert_eq!(read.unwrap().unwrap(), 0);
    }
}
