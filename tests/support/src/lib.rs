//! What the end-to-end tests and the benchmarks share: a mock provider, the real gateway as a
//! child process, and a client for each way in. It shares no code with the gateway.
//!
//! ```ignore
//! let mock = Mock::ok(Wire::Tls).await;
//! let gateway = Gateway::before(&mock, "limits: { minute: { rate: 1, per: 1m } }").await;
//! gateway.client(Way::TunnelH2, &mock).get("/a").await.assert_ok();
//! gateway.api().get("/b").await.assert_refused(429, "limit");
//! assert_eq!(mock.targets(), ["/a"]);
//! ```

// A helper that fails is a test that fails.
#![allow(clippy::unwrap_used)]

mod body;
mod client;
pub mod daemon;
mod faulty;
mod faulty_h2;
mod gateway;
mod hidden;
mod incidents;
mod issuer;
mod machine;
mod metrics;
mod mock;
mod mock_reply;
mod nodes;
mod policy;
mod program;
mod raw;
mod redis;
mod relay;
mod reply;
mod strict;
pub mod tls;
mod wait;

pub use self::redis::{RedisServer, Sentinel};
pub use body::{Body, Feed};
pub use client::{Call, Client, Way};
pub use faulty::{Faulty, Then};
pub use faulty_h2::{FaultyH2, H2Fault};
pub use gateway::{Gateway, Setup, memory_of};
pub use hidden::{Hidden, HiddenRule};
pub use incidents::pause_of;
pub use issuer::Issuer;
pub use machine::{Dns, FakeClock, FakeResolver, shim};
pub use metrics::Metrics;
pub use mock::{Arrival, Mock, Wire};
pub use mock_reply::MockReply;
pub use policy::Policy;
pub use program::{Program, Ran, outpace_path, project_path};
pub use raw::{Raw, Socket};
pub use relay::Relay;
pub use reply::{Reply, Streamed};
pub use strict::{AccountCounts, Contract, Strict};
pub use wait::{Latch, TEST_TIMEOUT, clear_of_midnight, eventually, millis, secs, with_timeout};

pub use anyhow::Error;

/// Every value of a header, joined as one line.
fn header_text(headers: &http::HeaderMap, name: &str) -> Option<String> {
    let values = headers.get_all(name).iter();
    let values: Vec<_> = values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
    (!values.is_empty()).then(|| values.join(", "))
}
