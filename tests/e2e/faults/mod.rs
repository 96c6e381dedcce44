//! After each fault no slot is leaked, no budget is created, and the gateway still serves.

mod callers;
mod clock;
mod machine;
mod providers;

use outpace_testkit::*;

const BUDGET: usize = 60;
/// One slot, so that a leak stops every later call.
const LIMITS: &str = "
queue: { max_wait: 50s }
limits: { one: { concurrency: 1 }, hour: { rate: 60, per: 1h } }";

/// Spends what is left of [`LIMITS`], after which the provider must have `received` all of it.
async fn assert_unharmed(gateway: &Gateway, received: impl Fn() -> usize) {
    let client = gateway.api();
    client.post("/ok", "").await.assert_ok();
    while received() < BUDGET {
        client.post("/ok", "").await.assert_ok();
    }
    client.post("/ok", "").await.assert_refused(429, "limit");
    assert_eq!(received(), BUDGET);
}

/// A policy whose provider `api` is at `url`, under [`LIMITS`].
fn limited(url: &str, more: &str) -> Policy {
    let keys = format!("base_url: {url}{LIMITS}\n{more}").replace('\n', "\n    ");
    Policy::new(&format!("providers:\n  api:\n    {keys}"))
}
