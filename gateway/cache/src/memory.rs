//! The bound on memory. Whatever holds bytes holds a [`Charge`] for them, until it is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

const MAX_BODY_BYTES: usize = 8 << 20;
/// What [`Bytes::from_owner`] allocates beside the bytes.
const OWNER_BYTES: usize = 64;

pub struct Memory {
    capacity: AtomicUsize,
    used: AtomicUsize,
}

pub struct Charge {
    memory: Arc<Memory>,
    bytes: usize,
}

/// A buffer that is paid for, and never grows.
pub struct Buffer {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl Memory {
    pub fn new(capacity: u64) -> Arc<Memory> {
        let memory = Memory { capacity: AtomicUsize::new(0), used: AtomicUsize::new(0) };
        memory.set_capacity(capacity);
        Arc::new(memory)
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.capacity.store(usize::try_from(capacity).unwrap_or(usize::MAX), Relaxed);
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// One reply may not push out most of the others.
    pub fn max_body(&self) -> usize {
        (self.capacity() / 8).min(MAX_BODY_BYTES)
    }

    pub fn charge(self: &Arc<Memory>, bytes: usize) -> Option<Charge> {
        let add = |used: usize| used.checked_add(bytes).filter(|sum| *sum <= self.capacity());
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Charge { memory: self.clone(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl Buffer {
    pub fn new(capacity: usize, pay: impl FnOnce(usize) -> Option<Charge>) -> Option<Buffer> {
        let charge = pay(allocated(capacity) + OWNER_BYTES)?;
        Some(Buffer { bytes: Vec::with_capacity(capacity), _charge: charge })
    }

    pub fn room(&self) -> usize {
        self.bytes.capacity() - self.bytes.len()
    }

    /// Takes as much of `chunk` as fits, and returns the rest.
    pub fn fill<'a>(&mut self, chunk: &'a [u8]) -> &'a [u8] {
        let (fits, rest) = chunk.split_at(self.room().min(chunk.len()));
        self.bytes.extend_from_slice(fits);
        rest
    }

    /// The charge lasts as long as any slice of the result.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// What an allocator sets aside for `bytes`: it has four sizes to each power of two.
pub fn allocated(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16))
}
