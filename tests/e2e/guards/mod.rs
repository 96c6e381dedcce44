//! Who gets in, and where they may go. Every target is a server that the test started.

mod authority;
mod destinations;
mod doors;
mod framing;

use outpace_testkit::*;

const LOOPBACK_ALLOWED: &str = "server: { allow_private: [127.0.0.0/8] }";

async fn connect(gateway: &Gateway, target: &str) -> Reply {
    gateway
        .raw()
        .await
        .request(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n"))
        .await
}

/// Puts `policy` in force.
async fn reload(gateway: &Gateway, policy: &Policy) {
    let reloads = || gateway.events("reloaded the policy").len();
    let before = reloads();
    gateway.rewrite(policy);
    eventually("a reload", async || reloads() > before).await;
}
