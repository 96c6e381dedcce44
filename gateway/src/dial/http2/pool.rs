//! The pool of h2 connections, and the destinations at which h2 does not work.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use h2::Reason;
use lru::LruCache;
use parking_lot::Mutex;
use pingora::protocols::Stream;
use pingora::protocols::http::v2::client::Http2Session;
use pingora::{ErrorType, OkOrErr};
use tokio::time::Instant;

use super::connection::Http2Connection;
use super::stream::Http2Stream;
use super::window::SpareWindow;
use crate::dial::idle::{POOL_SIZE, PoolKey};

/// How long a destination gets HTTP/1.1 after h2 has failed there.
const AVOID_FOR: Duration = Duration::from_secs(3600);
const MAX_AVOIDED: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub struct Http2Pool {
    lists: Mutex<Lists>,
    spare: Arc<SpareWindow>,
}

struct Lists {
    /// Oldest first. Calls take the first that has room, so that the others fall idle and close.
    by_key: HashMap<PoolKey, Vec<Arc<Http2Connection>>, RandomState>,
    count: usize,
    /// With when h2 last failed there.
    avoided: LruCache<PoolKey, Instant>,
}

impl Default for Http2Pool {
    fn default() -> Http2Pool {
        let (by_key, avoided) = (HashMap::default(), LruCache::sparse(MAX_AVOIDED));
        Http2Pool { lists: Mutex::new(Lists { by_key, count: 0, avoided }), spare: Arc::default() }
    }
}

impl Http2Pool {
    pub fn take(&self, key: &PoolKey) -> Option<(Http2Session, Http2Stream)> {
        self.lists.lock().by_key.get(key)?.iter().find_map(Http2Stream::open)
    }

    /// Starts h2 on a connection that is to carry one stream, and then to close.
    pub async fn single_use(&self, stream: Stream) -> pingora::Result<(Http2Session, Http2Stream)> {
        let (connection, running) = Http2Connection::handshake(stream, self.spare.clone()).await?;
        let only = Http2Stream::open(&connection).or_err(ErrorType::H2Error, "no first stream")?;
        connection.retire();
        tokio::spawn(running);
        Ok(only)
    }

    /// Starts h2 on a new connection, and returns its first stream.
    pub async fn add(
        self: &Arc<Self>,
        key: PoolKey,
        stream: Stream,
    ) -> pingora::Result<(Http2Session, Http2Stream)> {
        let (connection, running) = Http2Connection::handshake(stream, self.spare.clone()).await?;
        let first = Http2Stream::open(&connection).or_err(ErrorType::H2Error, "no first stream")?;
        self.insert(key, connection.clone());
        let pool = self.clone();
        tokio::spawn(async move {
            if running.await.is_some_and(Http2Pool::asks_for_http1) {
                pool.avoid(key);
            }
            pool.remove(&key, &connection);
        });
        Ok(first)
    }

    /// Whether a provider that gives this error code may still work over HTTP/1.1 (RFC 9113,
    /// section 7).
    pub fn asks_for_http1(code: Reason) -> bool {
        matches!(code, Reason::HTTP_1_1_REQUIRED | Reason::INADEQUATE_SECURITY)
    }

    pub fn avoid(&self, key: PoolKey) {
        self.lists.lock().avoided.put(key, Instant::now());
    }

    pub fn is_avoided(&self, key: &PoolKey) -> bool {
        self.lists.lock().avoided.peek(key).is_some_and(|since| since.elapsed() < AVOID_FOR)
    }

    fn insert(&self, key: PoolKey, connection: Arc<Http2Connection>) {
        let mut lists = self.lists.lock();
        // A full pool keeps the new connection only for its first call.
        if lists.count >= POOL_SIZE {
            return connection.retire();
        }
        lists.by_key.entry(key).or_default().push(connection);
        lists.count += 1;
    }

    fn remove(&self, key: &PoolKey, connection: &Arc<Http2Connection>) {
        let lists = &mut *self.lists.lock();
        let Some(list) = lists.by_key.get_mut(key) else { return };
        lists.count -= list.extract_if(.., |listed| Arc::ptr_eq(listed, connection)).count();
        if list.is_empty() {
            lists.by_key.remove(key);
        }
    }
}
