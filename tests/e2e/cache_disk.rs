//! The cache on disk: what outlasts a crash, and what a bad disk costs.

use std::fs;

use outpace_testkit::*;
use serde_json::json;

use crate::cache::fresh;

pub const DISK: &str = "server: { cache_disk: 64MiB }";
const FILES: [&str; 2] = [".outpace/cache.db", ".outpace/cache.db-wal"];

/// Replies are fresh, and have their path and their number.
async fn start() -> (Mock, Gateway) {
    let mock =
        Mock::answering(Wire::Plain, |call| fresh(format!("{} {}", call.path(), call.index))).await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(DISK)).await;
    (mock, gateway)
}

/// Waits for as long as the docs say that a reply may take to reach the disk.
pub async fn until_written() {
    tokio::time::sleep(secs(2)).await;
}

async fn crash(gateway: &mut Gateway) {
    gateway.kill().await;
    gateway.start_again().await;
}

async fn text(gateway: &Gateway, path: &str) -> String {
    gateway.api().get(path).await.assert_ok().text()
}

#[tokio::test]
async fn replies_outlast_a_crash_encrypted_and_private() {
    let (mock, mut gateway) = start().await;
    gateway.api().get("/planted?token=planted").key("planted").await.assert_ok();
    until_written().await;

    crash(&mut gateway).await;

    let hit = gateway.api().get("/planted?token=planted").key("planted").await;
    assert_eq!((hit.text().as_str(), mock.count()), ("/planted 0", 1));
    assert!(hit.number("age") >= 2);
    assert_eq!(gateway.api().get("/planted?token=planted").key("other").await.text(), "/planted 1");
    assert_eq!(gateway.metrics().await.sum("outpace_cache_disk_reads_total", &[]), 1.0);
    let stored =
        FILES.map(|file| fs::read(gateway.path(file)).unwrap()).concat().escape_ascii().to_string();
    assert!(["planted", "localhost", "max-age"].iter().all(|word| !stored.contains(word)));
}

#[tokio::test]
async fn a_write_and_a_purge_outlast_a_crash_right_after_them() {
    let (mock, mut gateway) = start().await;
    for path in ["/written", "/purged", "/kept"] {
        text(&gateway, path).await;
    }
    gateway.stop().await;
    gateway.start_again().await;

    gateway.api().call("PUT", "/written").await.assert_ok();
    crash(&mut gateway).await;
    let purge =
        gateway.admin().call("POST", "/v1/cache/purge").json(json!({ "prefix": mock.url("/pur") }));
    assert_eq!(purge.await.json(), json!({ "purged": 1 }));
    crash(&mut gateway).await;

    for (path, number) in [("/written", 4), ("/purged", 5), ("/kept", 2)] {
        assert_eq!(text(&gateway, path).await, format!("{path} {number}"));
    }
}

#[tokio::test]
async fn a_run_without_the_disk_leaves_no_old_replies_for_the_next() {
    let (mock, mut gateway) = start().await;
    text(&gateway, "/a").await;

    gateway.restart_with(&Policy::api(&mock, "")).await;
    gateway.api().call("PUT", "/a").await.assert_ok();
    gateway.restart_with(&Policy::api(&mock, "").with(DISK)).await;

    assert_eq!(text(&gateway, "/a").await, "/a 2");
}

#[tokio::test]
async fn a_damaged_file_costs_only_misses() {
    let (_mock, mut gateway) = start().await;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..8 {
        for number in 0..40 {
            let reply = text(&gateway, &format!("/{number}")).await;
            assert!(reply.starts_with(&format!("/{number} ")), "round {round}: {reply}");
        }
        gateway.stop().await;
        for path in FILES.map(|file| gateway.path(file)) {
            let Ok(mut bytes) = fs::read(&path) else { continue };
            let length = bytes.len();
            match round {
                0 => bytes.clear(),
                1 => bytes.truncate(length / 2),
                2 => bytes.fill(b'x'),
                _ => (0..length / 2000).for_each(|_| bytes[random.usize(..length)] ^= 16),
            }
            fs::write(path, bytes).unwrap();
        }
        gateway.start_again().await;
    }
}

#[tokio::test]
async fn a_full_disk_costs_only_misses() {
    let mock =
        Mock::answering(Wire::Plain, |call| fresh(call.index.to_string() + &" ".repeat(100_000)))
            .await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(DISK)).await;
    let limit = ["--pid", &gateway.pid().to_string(), "--fsize=1000000"];
    Program::new("prlimit").args(limit).run().await.assert_ok();

    for number in 0..30 {
        assert_eq!(text(&gateway, &format!("/{number}")).await.trim(), number.to_string());
    }
    gateway.metric_reaches("outpace_cache_disk_errors_total", &[], 1.0).await;

    assert_eq!(text(&gateway, "/0").await.trim(), "0");
    gateway.api().call("PUT", "/0").await.assert_ok();
    assert_eq!(text(&gateway, "/0").await.trim(), "31");
}

#[tokio::test]
async fn a_disk_that_hangs_holds_up_no_call_for_long() {
    let (_mock, gateway) = start().await;
    text(&gateway, "/a").await;
    until_written().await;
    // The gateway's next write waits for this lock.
    let file = rusqlite::Connection::open(gateway.path(FILES[0])).unwrap();
    file.execute_batch("BEGIN IMMEDIATE").unwrap();

    gateway.api().call("PUT", "/a").await.assert_ok();
    gateway.logged("the cache's disk is slow").await;

    assert_eq!(text(&gateway, "/a").await, "/a 2");
    assert_eq!(text(&gateway, "/a").await, "/a 2");
}
