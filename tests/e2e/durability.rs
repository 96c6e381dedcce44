//! Spend and pauses outlast the process, and trouble with the disk never makes a fresh budget.

use std::fs;

use futures_util::future::join_all;
use outpace_testkit::*;

const STATE: &str = ".outpace/state.db";
const TEN_AN_HOUR: &str = "limits: { hour: { rate: 10, per: 1h } }";

/// Five callers make `calls` in all, or fewer if they are refused.
async fn spend(gateway: &Gateway, calls: usize) {
    let client = gateway.api();
    let caller = async |_| {
        for _ in 0..calls / 5 {
            let reply = client.post("/", "").no_wait().await;
            if reply.status != 200 {
                return drop(reply.assert_refused(429, "limit"));
            }
        }
    };
    join_all((0..5).map(caller)).await;
}

async fn quota_of_a_thousand() -> (Mock, Gateway) {
    clear_of_midnight("UTC").await;
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { daily: { quota: 1000, per: day } }").await;
    (mock, gateway)
}

#[tokio::test]
async fn a_clean_restart_forfeits_nothing() {
    let (mock, mut gateway) = quota_of_a_thousand().await;
    spend(&gateway, 505).await;

    gateway.stop().await;
    gateway.start_again().await;
    spend(&gateway, 5000).await;

    assert_eq!(mock.count(), 1000);
}

#[tokio::test]
async fn a_crash_forfeits_at_most_one_percent() {
    let (mock, mut gateway) = quota_of_a_thousand().await;
    let client = gateway.api();
    let until_the_crash = async {
        while client.post("/", "").attempt().await.is_ok_and(|reply| reply.status == 200) {}
    };
    let crash = async {
        mock.received(500).await;
        gateway.kill().await;
    };
    tokio::join!(until_the_crash, crash);

    gateway.start_again().await;
    spend(&gateway, 5000).await;

    assert!((990..=1000).contains(&mock.count()), "{} calls", mock.count());
}

#[tokio::test]
async fn a_short_window_counts_as_full_after_a_crash() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, "limits: { short: { rate: 1, per: 3s } }").await;
    let start = std::time::Instant::now();
    gateway.api().post("/", "").await.assert_ok();

    gateway.kill().await;
    gateway.start_again().await;
    gateway.api().post("/", "").await.assert_ok();

    assert!(mock.last().at - start >= secs(3));
}

#[tokio::test]
async fn a_pause_outlasts_a_crash_and_a_restart() {
    let mock = Mock::answering(Wire::Plain, |_| MockReply::status(429).header("retry-after", 3600));
    let mock = mock.await;
    let mut gateway = Gateway::before(&mock, "account: { header: Authorization }").await;
    gateway.api().get("/").key("a").await.assert_status(429);

    gateway.kill().await;
    for _ in 0..2 {
        gateway.start_again().await;
        let refused = gateway.api().get("/").key("a").await.assert_refused(429, "paused");
        assert!(refused.number("retry-after") > 3000);
        gateway.stop().await;
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_second_process_on_the_folder_is_refused() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, TEN_AN_HOUR).await;

    gateway.command(&["run"]).run().await.assert_failed(&["in use by another outpace process"]);

    gateway.api().get("/").await.assert_ok();
}

#[tokio::test]
async fn a_damaged_file_stops_the_start_and_is_left_as_it_is() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, TEN_AN_HOUR).await;
    spend(&gateway, 5).await;
    gateway.stop().await;
    let path = gateway.path(STATE);
    let beside = ["db-wal", "db-shm"].map(|ending| path.with_extension(ending));
    // As from a backup of a stopped gateway that has only this file.
    beside.iter().for_each(|file| drop(fs::remove_file(file)));
    let good = fs::read(&path).unwrap();

    let overwritten = [&good[..4096], &vec![0xAA; good.len() - 4096]].concat();
    for damaged in [&[][..], b"no database", &good[..good.len() / 2], &overwritten] {
        fs::write(&path, damaged).unwrap();
        gateway.command(&["run"]).run().await.assert_failed(&["state.db", "damaged"]);
        assert!(fs::read(&path).unwrap() == damaged);
    }

    fs::write(&path, good).unwrap();
    gateway.start_again().await;
    spend(&gateway, 50).await;
    assert_eq!(mock.count(), 10);
}

#[tokio::test]
async fn a_lost_log_is_no_fresh_budget() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, TEN_AN_HOUR).await;
    spend(&gateway, 5).await;
    gateway.kill().await;

    fs::remove_file(gateway.path(".outpace/state.db-wal")).unwrap();
    gateway.start_again().await;

    gateway.logged("recent spend and pauses may be lost").await;
}

#[tokio::test]
async fn a_state_dir_that_cannot_be_made_stops_the_start() {
    let setup = Setup::new(&Policy::new("server: { state_dir: file/state }")).file("file", "");

    setup.command(&["run"]).run().await.assert_failed(&["state_dir", "file/state"]);
}

/// A limit on file size stands in for a full disk, since it binds root too.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn calls_that_cannot_be_recorded_are_refused_until_the_disk_has_room() {
    use rlimit::{INFINITY, Resource, prlimit};

    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, TEN_AN_HOUR).await;
    let pid = gateway.pid().try_into().unwrap();
    let allow = |size| prlimit(pid, Resource::FSIZE, Some((size, INFINITY)), None).unwrap();
    spend(&gateway, 5).await;

    allow(gateway.path(".outpace/state.db-wal").metadata().unwrap().len());
    for _ in 0..3 {
        let refused = gateway.api().post("/", "").await.assert_refused(503, "store_unavailable");
        assert_eq!(refused.json()["sent"], false);
    }
    assert_eq!(mock.count(), 5);
    gateway.logged("cannot write the state file").await;
    gateway.metric_reaches("outpace_store_up", &[], 0.0).await;

    allow(INFINITY);
    gateway.api().post("/", "").await.assert_ok();
    gateway.metric_reaches("outpace_store_up", &[], 1.0).await;
    gateway.kill().await;
    gateway.start_again().await;
    spend(&gateway, 50).await;
    assert_eq!(mock.count(), 10);
}
