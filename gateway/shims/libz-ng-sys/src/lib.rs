//! Plain zlib under zlib-ng's crate name: the same interface, built by a C compiler alone.

pub use libz_sys::*;
