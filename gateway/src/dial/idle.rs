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

const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// The address, and a hash of all else that must match for a connection to be reused, such as the
/// name for TLS.
pub type PoolKey = (Option<SocketAddr>, u64);

pub struct IdleConnections {
    capacity: usize,
    lifetime: Duration,
    lists: Mutex<IdleLists>,
}

#[derive(Default)]
struct IdleLists {
    /// Oldest first, each with when it came back.
    by_key: HashMap<PoolKey, VecDeque<(Stream, Instant)>, RandomState>,
    count: usize,
}

impl IdleConnections {
    pub fn start(capacity: usize, lifetime: Duration) -> Arc<IdleConnections> {
        let idle = Arc::new(IdleConnections { capacity, lifetime, lists: Mutex::default() });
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
    /// close.
    pub fn take(&self, key: &PoolKey) -> Option<Stream> {
        loop {
            let mut lists = self.lists.lock();
            let (mut stream, _) = lists.by_key.get_mut(key)?.pop_back()?;
            lists.count -= 1;
            drop(lists);
            if is_quiet(&mut stream) {
                return Some(stream);
            }
        }
    }

    pub fn put(&self, key: PoolKey, stream: Stream, now: Instant) {
        let mut lists = self.lists.lock();
        lists.by_key.entry(key).or_default().push_back((stream, now));
        lists.count += 1;
        if lists.count > self.capacity {
            let nonempty = lists.by_key.values_mut().filter(|list| !list.is_empty());
            let oldest = nonempty.min_by_key(|list| list.front().map(|(_, since)| *since));
            let _closed = oldest.and_then(VecDeque::pop_front);
            lists.count -= 1;
            drop(lists);
        }
    }

    /// Closes the connections that are too old or no longer quiet.
    fn sweep(&self, now: Instant) {
        let mut lists = self.lists.lock();
        lists.by_key.retain(|_, list| {
            list.retain_mut(|(stream, since)| now - *since < self.lifetime && is_quiet(stream));
            !list.is_empty()
        });
        lists.count = lists.by_key.values().map(VecDeque::len).sum();
    }
}

/// Whether there is nothing to read. A connection that has closed, or on which the provider sent
/// something without a request, must not carry a call.
fn is_quiet(stream: &mut Stream) -> bool {
    unconstrained(stream.read(&mut [0])).now_or_never().is_none()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const LIFETIME: Duration = Duration::from_secs(30);

    /// Returns the provider's end.
    fn put(idle: &IdleConnections, key: u64, now: Instant) -> DuplexStream {
        let (ours, theirs) = duplex(8);
        idle.put((None, key), Box::new(ours), now);
        theirs
    }

    fn is_closed(theirs: &mut DuplexStream) -> bool {
        theirs.read(&mut [0]).now_or_never().is_some()
    }

    #[tokio::test]
    async fn only_a_quiet_connection_of_the_same_kind_is_taken() {
        let idle = IdleConnections::start(8, LIFETIME);
        let [_quiet, ended, mut talking] = [1; 3].map(|key| put(&idle, key, Instant::now()));
        drop(ended);
        talking.write_all(b"x").await.unwrap();

        let taken = [2, 1, 1].map(|key| idle.take(&(None, key)).is_some());
        assert_eq!(taken, [false, true, false]);
    }

    #[tokio::test]
    async fn the_oldest_goes_when_there_are_too_many_and_the_rest_in_time() {
        let idle = IdleConnections::start(2, LIFETIME);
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
    async fn the_sweep_runs_by_itself() {
        let idle = IdleConnections::start(2, Duration::ZERO);
        let mut theirs = put(&idle, 1, Instant::now());
        let read = tokio::time::timeout(LIFETIME, theirs.read(&mut [0])).await;
        assert_eq!(read.unwrap().unwrap(), 0);
    }
}
