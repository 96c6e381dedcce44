//! h2 connections to providers. Calls use Pingora's h2 session, but the connections are opened and
//! pooled here, since Pingora's pool cannot limit its pings or change a window.

mod connection;
mod health;
mod pool;
mod stream;
mod window;

pub use pool::Http2Pool;
pub use stream::Http2Stream;
