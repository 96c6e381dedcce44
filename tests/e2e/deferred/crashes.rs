//! Deferred calls outlast the process, and no write is sent twice.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::*;

const KILLS: usize = 8;
const WRITERS: usize = 4;
const WRITES_EACH: usize = 15;

/// `KILL_SEED` picks other moments.
#[tokio::test]
async fn kills_at_random_moments_lose_no_call_and_double_no_write() {
    on_each_store(async |store| {
        let seed = std::env::var("KILL_SEED").map_or(1, |seed| seed.parse().unwrap());
        let mut random = fastrand::Rng::with_seed(seed);
        let mock = Mock::start(Wire::Plain, async |call| {
            sleep(millis(call.index as u64 % 4 * 10)).await;
            MockReply::ok(call.target)
        });
        let mock = mock.await;
        let mut gateway = store.gateway(&mock, "").await;
        let (accepted, in_doubt) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
        let submit = async |client: &Client, path: String| {
            let call = client.post(&path, "x").header("idempotency-key", &path);
            match call.header("egress-defer", 3600).attempt().await {
                Ok(reply) if reply.status == 202 => {
                    accepted.borrow_mut().push((path, reply.header("location").unwrap()));
                }
                _ => in_doubt.borrow_mut().push(path),
            }
        };

        for round in 0..KILLS {
            let (client, before) = (gateway.api(), accepted.borrow().len());
            let writer = async |writer| {
                for n in 0..WRITES_EACH {
                    submit(&client, format!("/{round}/{writer}/{n}")).await;
                }
            };
            let kill = async {
                let goal = before + random.usize(1..WRITERS * WRITES_EACH / 2);
                eventually("some calls", async || accepted.borrow().len() >= goal).await;
                sleep(millis(random.u64(..40))).await;
                gateway.kill().await;
            };
            tokio::join!(join_all((0..WRITERS).map(writer)), kill);
            gateway.start_again().await;
        }
        // A caller who lost its 202 submits again.
        for path in in_doubt.take() {
            submit(&gateway.api(), path).await;
        }

        assert_eq!(accepted.borrow().len(), KILLS * WRITERS * WRITES_EACH);
        for (path, location) in accepted.take() {
            let call = ended(&gateway, &location).await;
            if summary(&call) != ("unknown", "interrupted", 1) {
                assert_eq!(summary(&call), ("done", "answered", 1));
                assert_eq!(own(&gateway).get(&format!("{location}/response")).await.text(), path);
            }
        }
        assert_eq!(mock.targets().into_iter().collect::<HashSet<_>>().len(), mock.count());
    })
    .await;
}

#[tokio::test]
async fn after_a_pause_and_a_kill_calls_go_in_order_unless_expired_or_superseded() {
    on_each_store(async |store| {
        let throttle = MockReply::status(429).header("retry-after", 8);
        let mock = Mock::answering_first(Wire::Plain, throttle).await;
        let mut gateway = store.gateway(&mock, "limits: { one: { concurrency: 1 } }").await;
        let post = |path| gateway.api().post(path, "");
        post("/throttled").await.assert_status(429);
        defer(post("/first")).await;
        let older = defer(post("/older").header("egress-supersede", "stock")).await;
        let expired = defer_for(post("/expired"), 1).await;
        defer(post("/second")).await;
        defer(post("/newer").header("egress-supersede", "stock")).await;
        let last = defer(post("/last")).await;

        gateway.kill().await;
        gateway.start_again().await;

        assert_eq!(ended(&gateway, &last).await["state"], "done");
        assert_eq!(mock.targets(), ["/throttled", "/first", "/second", "/newer", "/last"]);
        assert!(mock.arrivals()[1].at - mock.arrivals()[0].at >= secs(8));
        assert_eq!(summary(&look(&gateway, &older).await), ("superseded", "newer_call", 0));
        assert_eq!(summary(&look(&gateway, &expired).await), ("expired", "deadline", 0));
    })
    .await;
}

#[tokio::test]
async fn a_call_cut_off_by_a_crash_goes_again_only_if_that_is_safe() {
    on_each_store(async |store| {
        let (mock, latch) = Mock::latched(Wire::Plain).await;
        let mut gateway = store.gateway(&mock, "").await;
        let write = defer(gateway.api().post("/write", "")).await;
        let read = defer(gateway.api().get("/read")).await;
        mock.received(2).await;

        gateway.kill().await;
        latch.open();
        gateway.start_again().await;

        assert_eq!(summary(&ended(&gateway, &write).await), ("unknown", "interrupted", 1));
        assert_eq!(summary(&ended(&gateway, &read).await), ("done", "answered", 2));
        assert_eq!(mock.targets().iter().filter(|path| *path == "/write").count(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_stop_waits_for_the_call_in_flight_and_sends_no_other() {
    on_each_store(async |store| {
        let (mock, latch) = Mock::latched(Wire::Plain).await;
        let mut gateway = store.gateway(&mock, "limits: { one: { concurrency: 1 } }").await;
        let first = defer(gateway.api().post("/1", "")).await;
        let second = defer(gateway.api().post("/2", "")).await;
        mock.received(1).await;

        gateway.signal("TERM").await;
        gateway.logged("draining").await;
        latch.open();
        assert!(gateway.exited().await.success());
        assert_eq!(mock.count(), 1);

        gateway.start_again().await;
        for location in [first, second] {
            assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 1));
        }
    })
    .await;
}

#[tokio::test]
async fn the_file_shows_nothing_of_a_call_and_another_secret_deletes_nothing() {
    let mock = Mock::answering(Wire::Plain, |_| MockReply::ok("private reply")).await;
    let mut gateway = Store::Embedded.gateway(&mock, "").await;
    let call = |gateway: &Gateway, n| {
        let call = gateway.api().post("/private?private", "private body").key("private");
        call.header("egress-supersede", "private").header("idempotency-key", format!("private{n}"))
    };
    let done = defer(call(&gateway, 1)).await;
    ended(&gateway, &done).await;
    pause(&gateway).await;
    let waiting = defer(call(&gateway, 2)).await;
    gateway.kill().await;

    let files = fs::read_dir(gateway.path(".outpace")).unwrap().map(|it| it.unwrap().path());
    let stored = files
        .filter(|it| it.is_file())
        .flat_map(|file| fs::read(file).unwrap())
        .collect::<Vec<_>>();
    let stored = gateway.log() + &String::from_utf8_lossy(&stored);
    let id = waiting.rsplit('/').next().unwrap();
    assert!(stored.contains(&id[..16]) && !stored.contains(id) && !stored.contains("private"));

    let policy = Store::Embedded.policy(&mock, "");
    gateway.rewrite(&policy.clone().with("server: { secret: another secret that is as long }"));
    let words = ["another server.secret", "Nothing has been deleted"];
    gateway.command(&["run"]).run().await.assert_failed(&words);
    gateway.rewrite(&policy);
    gateway.start_again().await;
    resume(&gateway).await;
    assert_eq!(ended(&gateway, &waiting).await["state"], "done");
}

#[tokio::test]
async fn a_damaged_file_stops_the_start_and_is_left_as_it_is() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Store::Embedded.gateway(&mock, "").await;
    defer(gateway.api().get("/")).await;
    gateway.stop().await;
    let path = gateway.path(".outpace/calls.db");
    let good = fs::read(&path).unwrap();

    for damaged in [&[][..], b"no database", &good[..good.len() / 2]] {
        fs::write(&path, damaged).unwrap();
        gateway.command(&["run"]).run().await.assert_failed(&["calls.db", "damaged"]);
        assert!(fs::read(&path).unwrap() == damaged);
    }
}

/// A limit on file size stands in for a full disk.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_refuses_new_calls_and_keeps_the_result_of_one_in_flight() {
    use rlimit::{INFINITY, Resource, prlimit};

    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let gateway = Store::Embedded.gateway(&mock, "").await;
    let pid = gateway.pid().try_into().unwrap();
    let allow = |size| prlimit(pid, Resource::FSIZE, Some((size, INFINITY)), None).unwrap();
    let location = defer(gateway.api().post("/kept", "")).await;
    mock.received(1).await;

    allow(gateway.path(".outpace/calls.db-wal").metadata().unwrap().len());
    let refused = gateway.api().post("/refused", "").header("egress-defer", 60).await;
    refused.assert_refused(503, "store_unavailable");
    latch.open();
    gateway.logged("result cannot be stored yet").await;

    allow(INFINITY);
    assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 1));
    assert_eq!(mock.targets(), ["/kept"]);
}
