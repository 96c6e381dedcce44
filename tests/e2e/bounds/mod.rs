//! The bounds in `docs/reference/bounds.md`: what users bring gets through, and what is past them is refused.

mod bodies;
mod counts;
mod metrics;
mod policies;
mod timeouts;

use outpace_testkit::*;

const MIB: u64 = 1 << 20;
/// The gateway must read the body of a call to `/read` before it can admit it.
const READS_BODIES: &str = "
routes: { read: { match: POST /read, cost: { points: { estimate: { json: points } } } } }
limits: { points: { rate: 1000, per: 1h, unit: points } }";

/// Since it had `before`, the gateway's resident memory has never grown by `mib`.
#[track_caller]
fn assert_grew_under(gateway: &Gateway, before: u64, mib: u64) {
    let grown = gateway.memory("VmHWM").saturating_sub(before) / MIB;
    assert!(grown < mib, "the gateway grew by {grown} MiB");
}

/// Whether a new connection gets in.
async fn has_room(gateway: &Gateway) -> bool {
    let reply = gateway.base_url("none").get("/").attempt().await;
    reply.is_ok_and(|reply| reply.status == 404)
}
