//! HTTP/1.1 connections between calls.
//!
//! Pingora's pool starts a task and a timer each time that a connection comes back, and stops them
//! when it is taken. Here a connection is looked at when it is taken, and by one sweep for all.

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

/// The address, and a hash of all else that makes connections alike, such as the name for TLS.
pub type Key = (Option<SocketAddr>, u64);

pub struct IdleConnections {
    most: usize,
    lifetime: Duration,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// Oldest first, each with when it came back.
    alike: HashMap<Key, VecDeque<(Stream, Instant)>, RandomState>,
    count: usize,
}

impl IdleConnections {
    pub fn start(most: usize, lifetime: Duration) -> Arc<IdleConnections> {
        let idle = Arc::new(IdleConnections { most, lifetime, kept: Mutex::default() });
        let weak = Arc::downgrade(&idle);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
                let Some(idle) = weak.upgrade() else { return };
                idle.sweep();
            }
        });
        idle
    }

    /// The one that came back last, so that those which are not needed age out.
    pub fn take(&self, key: &Key) -> Option<Stream> {
        loop {
            let mut kept = self.kept.lock();
            let (mut stream, _) = kept.alike.get_mut(key)?.pop_back()?;
            kept.count -= 1;
            drop(kept);
            if is_quiet(&mut stream) {
                return Some(stream);
            }
        }
    }

    pub fn put(&self, key: Key, stream: Stream) {
        let now = Instant::now();
        let mut kept = self.kept.lock();
        kept.alike.entry(key).or_default().push_back((stream, now));
        kept.count += 1;
        if kept.count > self.most {
            let lists = kept.alike.values_mut().filter(|list| !list.is_empty());
            let oldest = lists.min_by_key(|list| list.front().map(|(_, since)| *since));
            let _closed = oldest.and_then(VecDeque::pop_front);
            kept.count -= 1;
            drop(kept);
        }
    }

    fn sweep(&self) {
        let now = Instant::now();
        let mut kept = self.kept.lock();
        kept.alike.retain(|_, list| {
            list.retain_mut(|(stream, since)| now - *since < self.lifetime && is_quiet(stream));
            !list.is_empty()
        });
        kept.count = kept.alike.values().map(VecDeque::len).sum();
    }
}

/// A connection that has ended, or on which something came unasked, must not carry a call.
fn is_quiet(stream: &mut Stream) -> bool {
    unconstrained(stream.read(&mut [0])).now_or_never().is_none()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const LIFETIME: Duration = Duration::from_secs(30);

    /// Returns the provider's end.
    fn put(idle: &IdleConnections, key: u64) -> DuplexStream {
        let (ours, theirs) = duplex(8);
        idle.put((None, key), Box::new(ours));
        theirs
    }

    fn is_closed(theirs: &mut DuplexStream) -> bool {
        theirs.read(&mut [0]).now_or_never().is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_quiet_connection_of_the_same_kind_is_taken() {
        let idle = IdleConnections::start(8, LIFETIME);
        let (_quiet, ended, mut talking) = (put(&idle, 1), put(&idle, 1), put(&idle, 1));
        drop(ended);
        talking.write_all(b"x").await.unwrap();

        let taken = [2, 1, 1].map(|key| idle.take(&(None, key)).is_some());
        assert_eq!(taken, [false, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_goes_when_there_are_too_many_and_the_rest_in_time() {
        let idle = IdleConnections::start(2, LIFETIME);
        let mut theirs = Vec::new();
        for key in [1, 2, 2] {
            theirs.push(put(&idle, key));
            tokio::time::sleep(2 * SWEEP_EVERY).await;
        }
        assert!(theirs.iter_mut().map(is_closed).eq([true, false, false]));

        tokio::time::sleep(LIFETIME).await;
        assert!(theirs.iter_mut().all(is_closed));
    }
}
