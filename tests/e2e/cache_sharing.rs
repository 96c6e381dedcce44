//! Equal calls at the same time.

use futures_util::future::join_all;
use outpace_testkit::*;

use crate::cache::{cache_status, fresh};

const PATIENT: &str = "queue: { max_wait: 1m }";
const ONE_AT_A_TIME: &str = "{ queue: { max_wait: 1m }, limits: { one: { concurrency: 1 } } }";

/// A provider that holds the calls that `is_held` picks until the latch opens.
async fn holding(
    is_held: fn(&Arrival) -> bool,
    answer: fn(&Arrival) -> MockReply,
    yaml: &str,
) -> (Mock, Latch, Gateway) {
    let latch = Latch::default();
    let held = latch.clone();
    let mock = Mock::start(Wire::Plain, move |call| {
        let latch = held.clone();
        async move {
            if is_held(&call) {
                latch.opened().await;
            }
            answer(&call)
        }
    })
    .await;
    let gateway = Gateway::before(&mock, yaml).await;
    (mock, latch, gateway)
}

async fn following(gateway: &Gateway, calls: u32) {
    gateway.metric_reaches("outpace_cache_followers", &[], calls.into()).await;
}

fn numbered(call: &Arrival) -> MockReply {
    fresh(call.index)
}

#[tokio::test]
async fn a_hundred_equal_gets_for_each_of_two_keys_make_two_calls() {
    let own_key = |call: &Arrival| fresh(call.header("authorization").unwrap());
    let (mock, latch, gateway) = holding(|_| true, own_key, PATIENT).await;
    let keys = ["a", "b"].repeat(100);

    let calls: Vec<_> = keys.iter().map(|key| gateway.api().get("/me").key(key).spawn()).collect();
    following(&gateway, 198).await;
    latch.open();

    let mut collapsed = 0;
    for (key, reply) in keys.iter().zip(join_all(calls).await) {
        let reply = reply.unwrap().assert_ok();
        assert_eq!(reply.text(), format!("Bearer {key}"));
        collapsed += usize::from(cache_status(&reply) == "outpace; fwd=uri-miss; collapsed");
    }
    assert_eq!((mock.count(), collapsed), (2, 198));
    gateway.metric_reaches("outpace_cache_requests_total", &[("result", "shared")], 198.0).await;
}

#[tokio::test]
async fn a_miss_stays_shared_in_the_queue_and_outlives_its_leader() {
    let (mock, latch, gateway) = holding(|_| true, numbered, ONE_AT_A_TIME).await;
    let _blocker = gateway.api().get("/blocker").spawn();
    mock.received(1).await;
    let leader = gateway.api().get("/item").spawn();
    gateway.queued(1).await;
    let followers: Vec<_> = (0..5).map(|_| gateway.api().get("/item").spawn()).collect();
    following(&gateway, 5).await;

    gateway.api().get("/item").header("egress-max-wait", 1).await.assert_status(429);
    drop(leader);
    following(&gateway, 4).await;
    gateway.queued(1).await;
    latch.open();

    for reply in join_all(followers).await {
        assert_eq!(reply.unwrap().assert_ok().text(), "1");
    }
    assert_eq!(mock.targets(), ["/blocker", "/item"]);
}

#[tokio::test]
async fn a_follower_that_leaves_is_forgotten() {
    let (mock, latch, gateway) = holding(|_| true, |_| MockReply::ok("uncacheable"), PATIENT).await;
    let leader = gateway.api().get("/").spawn();
    mock.received(1).await;
    let follower = gateway.api().get("/").spawn();
    following(&gateway, 1).await;

    drop(follower);
    following(&gateway, 0).await;
    latch.open();

    leader.await.unwrap().assert_ok();
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_leaders_throttle_reaches_no_follower_and_releases_no_herd() {
    let answer = |call: &Arrival| match call.index {
        0 => MockReply::status(429).header("retry-after", 1),
        index => fresh(index),
    };
    let (mock, latch, gateway) = holding(|_| true, answer, PATIENT).await;
    let leader = gateway.api().get("/").spawn();
    mock.received(1).await;
    let followers: Vec<_> = (0..20).map(|_| gateway.api().get("/").spawn()).collect();
    following(&gateway, 20).await;
    latch.open();

    leader.await.unwrap().assert_status(429);
    for reply in join_all(followers).await {
        assert_eq!(reply.unwrap().assert_ok().text(), "1");
    }
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn followers_of_an_uncacheable_reply_go_through_admission() {
    let limits = "{ queue: { max_wait: 1m }, limits: { hour: { rate: 3, per: 1h } } }";
    let (mock, latch, gateway) = holding(|_| true, |_| MockReply::ok("uncacheable"), limits).await;
    let calls: Vec<_> = (0..10).map(|_| gateway.api().get("/").spawn()).collect();
    following(&gateway, 9).await;
    latch.open();

    let replies = join_all(calls).await.into_iter().map(|reply| reply.unwrap().status);
    assert_eq!((replies.filter(|status| *status == 200).count(), mock.count()), (3, 3));
}

#[tokio::test]
async fn calls_known_to_be_uncacheable_do_not_wait_for_each_other() {
    let answer = |_: &Arrival| MockReply::ok("uncacheable");
    let (mock, _latch, gateway) =
        holding(|call| call.index > 0, answer, "queue: { max_wait: 1h }").await;
    gateway.api().get("/").await.assert_ok();

    let _calls: Vec<_> = (0..5).map(|_| gateway.api().get("/").spawn()).collect();

    mock.received(6).await;
}

#[tokio::test]
async fn a_higher_priority_overtakes_a_queued_leader_but_follows_one_that_has_left() {
    let (mock, latch, gateway) = holding(|_| true, numbered, ONE_AT_A_TIME).await;
    let get = |path, priority| gateway.api().get(path).header("egress-priority", priority).spawn();
    let _sent = get("/sent", "low");
    mock.received(1).await;
    let _queued = get("/queued", "low");
    gateway.queued(1).await;

    let (follower, overtaker) = (get("/sent", "high"), get("/queued", "high"));
    following(&gateway, 1).await;
    gateway.queued(2).await;
    latch.open();

    assert_eq!(follower.await.unwrap().text(), "0");
    assert_eq!(overtaker.await.unwrap().text(), "1");
}

#[tokio::test]
async fn a_slow_read_of_the_old_value_does_not_outlive_a_write() {
    let (mock, latch, gateway) =
        holding(|call| call.index == 0, numbered, "queue: { max_wait: 1h }").await;
    let slow = gateway.api().get("/item").spawn();
    mock.received(1).await;
    gateway.api().post("/item", "new").await.assert_ok();

    latch.open();
    assert_eq!(slow.await.unwrap().text(), "0");

    assert_eq!(gateway.api().get("/item").await.text(), "2");
}

#[tokio::test]
async fn under_revalidate_late_calls_share_a_request_of_their_own() {
    let policy = "{ queue: { max_wait: 1m }, cache: { revalidate: true } }";
    let (mock, latch, gateway) = holding(|_| true, numbered, policy).await;
    let first = gateway.api().get("/").spawn();
    mock.received(1).await;
    let late: Vec<_> = (0..10).map(|_| gateway.api().get("/").spawn()).collect();
    following(&gateway, 10).await;
    latch.open();

    assert_eq!(first.await.unwrap().text(), "0");
    for reply in join_all(late).await {
        assert_eq!(reply.unwrap().text(), "1");
    }
}

#[tokio::test]
async fn an_event_stream_is_neither_held_back_nor_shared() {
    let feeds = parking_lot::Mutex::new(Vec::new());
    let mock = Mock::answering(Wire::Plain, move |call| {
        let (feed, body) = Body::fed();
        feed.send(format!("data: {}\n\n", call.index));
        feeds.lock().push(feed);
        fresh("").header("content-type", "text/event-stream").stream(body)
    })
    .await;
    let gateway = Gateway::before(&mock, "queue: { max_wait: 1h }").await;

    let (mut first, mut second) =
        (gateway.api().get("/").open().await, gateway.api().get("/").open().await);

    assert_eq!(first.read_until("\n\n").await, "data: 0\n\n");
    assert_eq!(second.read_until("\n\n").await, "data: 1\n\n");
}
