//! POSTs that a route declares to be reads.

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;

use crate::cache::cache_status;

const ROUTE: &str =
    "routes: { embed: { match: POST /embed, cache: { methods: [POST], ttl: 1d } } }";

fn numbered(call: &Arrival) -> MockReply {
    MockReply::ok(call.index.to_string())
}

#[tokio::test]
async fn only_an_equal_post_on_that_route_is_a_hit() {
    let mock = Mock::answering(Wire::Plain, numbered).await;
    let gateway = Gateway::before(&mock, ROUTE).await;
    let api = gateway.api();

    for _ in 0..2 {
        let calls = [
            api.post("/embed", "a"),
            api.post("/embed", "b"),
            api.post("/embed", ""),
            api.post("/embed", "a").key("k"),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            assert_eq!(call.await.text(), index.to_string());
        }
    }
    let (feed, chunked) = Body::fed();
    feed.send("a");
    drop(feed);
    assert_eq!(api.call("POST", "/embed").stream(chunked).await.text(), "0");
    assert_eq!(cache_status(&api.post("/other", "a").await), "outpace; fwd=method");
}

#[tokio::test]
async fn a_body_that_is_too_large_for_the_key_passes_whole() {
    let mock =
        Mock::answering(Wire::Plain, |call| MockReply::ok(call.body.len().to_string())).await;
    let gateway = Gateway::before(&mock, ROUTE).await;

    let reply = gateway.api().call("POST", "/embed").stream(Body::filler(9 << 20)).await;

    assert_eq!(
        (reply.text(), cache_status(&reply).as_str()),
        ((9 << 20).to_string(), "outpace; fwd=bypass")
    );
}

#[tokio::test]
async fn equal_posts_share_one_call_however_slow_it_is() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let gateway = Gateway::before(&mock, ROUTE).await;
    let post = || gateway.api().post("/embed", "a").no_wait().spawn();
    let leader = post();
    mock.received(1).await;

    let followers: Vec<_> = (0..20).map(|_| post()).collect();
    gateway.metric_reaches("outpace_cache_followers", &[], 20.0).await;
    latch.open();

    assert!(
        join_all(followers.into_iter().chain([leader]))
            .await
            .into_iter()
            .all(|it| it.unwrap().status == 200)
    );
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn an_error_inside_a_200_is_not_kept() {
    let error = MockReply::status(200).json(json!({ "error": "slow_down" }));
    let mock = Mock::answering_first(Wire::Plain, error).await;
    let rule = "throttle: { rules: [{ status: 200, when: { json: error, matches: slow_down } }] }";
    let gateway = Gateway::before(&mock, &format!("{{ {ROUTE}, {rule} }}")).await;

    for _ in 0..3 {
        gateway.api().post("/embed", "a").await.assert_ok();
    }

    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn a_stream_that_broke_off_is_not_kept() {
    let mock = Mock::answering(Wire::Plain, |_| {
        let (feed, body) = Body::fed();
        feed.send("data: a\n\n");
        tokio::spawn(async move { feed.abandoned().await });
        MockReply::status(200).header("content-type", "text/event-stream").stream(body)
    })
    .await;
    let gateway = Gateway::before(&mock, ROUTE).await;

    for _ in 0..2 {
        drop(gateway.api().post("/embed", "a").open().await);
    }

    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn a_deferred_post_is_sent_and_leaves_the_stored_reply() {
    let mock = Mock::answering(Wire::Plain, numbered).await;
    let gateway = Gateway::before(&mock, &format!("{{ {ROUTE}, defer: true }}")).await;
    gateway.api().post("/embed", "a").await.assert_ok();

    gateway.api().post("/embed", "b").header("egress-defer", 60).await.assert_status(202);
    gateway.metric_reaches("outpace_requests_total", &[("outcome", "forwarded")], 2.0).await;

    assert_eq!(gateway.api().post("/embed", "a").await.text(), "0");
}
