use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

/// The most of a body that is kept for another attempt once it has been sent. A longer body is also not
/// read ahead once its call is admitted.
pub const MAX_REPLAYED: usize = 1 << 20;
/// The most that is read of a body before its call is admitted.
pub const MAX_BUFFERED: usize = 32 << 20;
/// The most that all calls together may hold.
const MAX_BUFFERED_IN_ALL: usize = 256 << 20;
/// What holding a piece costs beside its bytes, so that a body of tiny chunks is bounded too.
const PIECE_OVERHEAD: usize = 64;

/// Counts the bytes that all request bodies hold, and the stored replies that callers are reading.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<AtomicUsize>);

/// The part of a request's body that has been read from the caller and is still held.
#[derive(Default)]
pub struct RequestBody {
    pieces: VecDeque<Bytes>,
    held: usize,
    /// How many of `pieces` the present attempt has been given.
    sent: usize,
    sent_bytes: usize,
    /// Pieces stay after they are sent.
    keeping: bool,
    has_dropped_pieces: bool,
    pool: BufferPool,
}

/// Bytes that count in the pool until this is dropped.
pub struct BufferShare<'a>(&'a BufferPool, usize);

impl BufferPool {
    /// Takes `bytes` unless the pool would then be over half full. See [`RequestBody::pool_has_spare`].
    pub fn try_take(&self, bytes: usize) -> Option<BufferShare<'_>> {
        let add = |held: usize| Some(held + bytes).filter(|all| *all <= MAX_BUFFERED_IN_ALL / 2);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        Some(BufferShare(self, bytes))
    }
}

impl Drop for BufferShare<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl RequestBody {
    pub fn new(pool: BufferPool) -> RequestBody {
        let mut body = RequestBody::default();
        body.pool = pool;
        body
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Bytes> {
        self.pieces.iter()
    }

    pub fn pool_has_room(&self) -> bool {
        self.pool.0.load(Ordering::Relaxed) < MAX_BUFFERED_IN_ALL
    }

    /// Whether the pool is under half full. Bodies are read ahead or kept for a retry only then, which
    /// leaves the other half to the bodies that the policy has to read.
    pub fn pool_has_spare(&self) -> bool {
        self.pool.0.load(Ordering::Relaxed) < MAX_BUFFERED_IN_ALL / 2
    }

    pub fn push(&mut self, piece: Bytes) {
        self.held += piece.len();
        self.pool.0.fetch_add(piece.len() + PIECE_OVERHEAD, Ordering::Relaxed);
        self.pieces.push_back(piece);
    }

    /// Starts an attempt. With `keep`, the start of the body stays for the next.
    pub fn rewind(&mut self, keep: bool) {
        (self.sent, self.sent_bytes, self.keeping) = (0, 0, keep);
    }

    /// No other attempt will follow, so what has been sent is dropped.
    pub fn stop_keeping(&mut self) {
        self.keeping = false;
        if self.sent > 0 {
            let freed: usize = self.pieces.drain(..self.sent).map(|piece| piece.len()).sum();
            self.held -= freed;
            self.pool.0.fetch_sub(freed + self.sent * PIECE_OVERHEAD, Ordering::Relaxed);
            (self.sent, self.has_dropped_pieces) = (0, true);
        }
    }

    /// Whether all that has been read from the caller is still held.
    pub fn is_intact(&self) -> bool {
        !self.has_dropped_pieces
    }

    pub fn is_all_sent(&self) -> bool {
        self.sent == self.pieces.len()
    }

    pub fn next_to_send(&mut self) -> Option<Bytes> {
        let piece = self.pieces.get(self.sent)?.clone();
        self.sent += 1;
        // This piece is not counted yet. An h2 provider that refuses a request takes no more of it than its
        // first window, which is often 1 MiB, and the piece after that is then waiting to be sent.
        if !(self.keeping && self.sent_bytes <= MAX_REPLAYED && self.pool_has_spare()) {
            self.stop_keeping();
        }
        self.sent_bytes += piece.len();
        Some(piece)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if !self.pieces.is_empty() {
            let bytes = self.held + self.pieces.len() * PIECE_OVERHEAD;
            self.pool.0.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}
