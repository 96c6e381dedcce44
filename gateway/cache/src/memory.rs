//! The bound on the cache's memory. Whatever holds bytes also holds a [`CountedBytes`], which
//! counts them against the capacity until it is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

const MAX_BODY_BYTES: usize = 8 << 20;
/// What [`Bytes::from_owner`] allocates beside the bytes.
const OWNER_BYTES: usize = 64;

#[derive(Default)]
pub struct CacheMemory {
    capacity: AtomicUsize,
    used: AtomicUsize,
}

pub struct CountedBytes {
    memory: Arc<CacheMemory>,
    bytes: usize,
}

/// A buffer of a fixed size that is counted against the capacity.
pub struct CountedBuffer {
    bytes: Vec<u8>,
    _allocation: CountedBytes,
}

impl CacheMemory {
    pub fn set_capacity(&self, capacity: u64) {
        self.capacity.store(usize::try_from(capacity).unwrap_or(usize::MAX), Relaxed);
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The largest body that is stored, so that one reply cannot evict most of the others.
    pub fn max_body(&self) -> usize {
        (self.capacity() / 8).min(MAX_BODY_BYTES)
    }

    pub fn allocate(self: &Arc<CacheMemory>, bytes: usize) -> Option<CountedBytes> {
        let add = |used: usize| used.checked_add(bytes).filter(|sum| *sum <= self.capacity());
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(CountedBytes { memory: self.clone(), bytes })
    }
}

impl CountedBytes {
    pub fn add(&mut self, mut more: CountedBytes) {
        self.bytes += std::mem::take(&mut more.bytes);
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl CountedBuffer {
    pub fn new(
        capacity: usize,
        allocate: impl FnOnce(usize) -> Option<CountedBytes>,
    ) -> Option<CountedBuffer> {
        let allocation = allocate(allocated_size(capacity) + OWNER_BYTES)?;
        Some(CountedBuffer { bytes: Vec::with_capacity(capacity), _allocation: allocation })
    }

    pub fn spare(&self) -> usize {
        self.bytes.capacity() - self.bytes.len()
    }

    /// Takes as much of `chunk` as fits, and returns the rest.
    pub fn fill<'a>(&mut self, chunk: &'a [u8]) -> &'a [u8] {
        let (fits, rest) = chunk.split_at(self.spare().min(chunk.len()));
        self.bytes.extend_from_slice(fits);
        rest
    }

    /// The memory stays counted for as long as any slice of the result exists.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for CountedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// How much the allocator really sets aside for `bytes`. It has four size classes for each power of
/// two, so 1,100 bytes take 1,280.
pub fn allocated_size(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16))
}
