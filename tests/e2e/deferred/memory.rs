//! Large requests and replies take a bounded amount of memory, however many are under way.

use bytes::Bytes;
use futures_util::future::join_all;

use super::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn requests_in_flight_may_have_128_mib() {
    let (latch, body) = (Latch::default(), Bytes::from(vec![b' '; 4 * MIB]));
    let held = latch.clone();
    let mock = Mock::streaming(Wire::Plain, move |request| {
        let latch = held.clone();
        async move {
            let size = Body::measure(request.into_body()).await.unwrap();
            latch.opened().await;
            MockReply::status(if size == 4 << 20 { 200 } else { 400 })
        }
    });
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "").await;
    let mut calls = Vec::new();
    for _ in 0..40 {
        calls.push(defer(gateway.api().post("/", body.clone())).await);
    }

    mock.received(28).await;
    assert!(mock.count() <= 32, "{} calls are in flight", mock.count());

    latch.open();
    for location in calls {
        assert_eq!(ended(&gateway, &location).await["status"], 200);
    }
}

#[tokio::test]
async fn replies_that_are_being_read_may_have_128_mib_and_hold_up_no_small_one() {
    let (latch, most) = (Latch::default(), Bytes::from(vec![b' '; 4 * MIB]));
    let held = latch.clone();
    let mock = Mock::answering(Wire::Plain, move |call| {
        let ((feed, body), latch) = (Body::fed(), held.clone());
        if call.path() == "/small" {
            feed.send("small");
        } else {
            feed.send(most.clone());
            tokio::spawn(async move {
                latch.opened().await;
                feed.send("too much to keep");
            });
        }
        MockReply::status(200).stream(body)
    });
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "").await;
    let before = gateway.memory("VmRSS");
    let grown = |field| gateway.memory(field).saturating_sub(before) as usize / MIB;

    let calls = join_all((0..150).map(|_| defer(gateway.api().get("/large")))).await;
    mock.received(150).await;
    eventually("replies to be read", async || grown("VmRSS") >= 100).await;
    let small = defer(gateway.api().get("/small")).await;
    assert_eq!(summary(&ended(&gateway, &small).await), ("done", "answered", 1));

    latch.open();
    for location in calls {
        assert_eq!(summary(&ended(&gateway, &location).await), ("done", "reply_too_large", 1));
    }
    assert!(grown("VmHWM") < 400, "the gateway grew by {} MiB", grown("VmHWM"));
}

#[tokio::test]
async fn stored_replies_that_callers_leave_unread_may_have_128_mib() {
    let mock =
        Mock::answering(Wire::Plain, |_| MockReply::status(200).stream(Body::filler(30 << 20)));
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "defer: { max_reply: 32MiB }").await;
    let call = ended(&gateway, &defer(gateway.api().get("/")).await).await;
    let fetch = || own(&gateway).get(call["response"].as_str().unwrap());

    let unread = join_all((0..4).map(|_| fetch().open())).await;
    assert!(unread.iter().all(|reply| reply.head.status == 200));
    fetch().await.assert_refused(503, "overloaded");

    drop(unread);
    eventually("room", async || fetch().await.body.len() == 30 * MIB).await;
}

#[tokio::test]
async fn large_calls_that_wait_for_their_limits_make_way_for_one_that_can_go() {
    let mock = Mock::ok(Wire::Plain).await;
    let yaml = "account: { header: Authorization }
defer: { max_body: 32MiB }
limits: { slow: { rate: 1, per: 89s } }";
    let gateway = Store::Embedded.gateway(&mock, yaml).await;
    let body = Bytes::from(vec![b' '; 31 * MIB]);
    for key in ["a", "b", "c", "d"] {
        gateway.api().post("/", "").key(key).await.assert_ok();
        defer(gateway.api().post("/waits", body.clone()).key(key)).await;
    }

    for (key, size) in [("small", 1), ("large", 8 * MIB)] {
        let location = defer(gateway.api().post("/goes", body.slice(..size)).key(key)).await;
        assert_eq!(ended(&gateway, &location).await["status"], 200);
    }

    assert_eq!(mock.targets()[4..], ["/goes", "/goes"]);
}

#[tokio::test]
async fn replies_that_come_slowly_hold_only_the_room_that_they_fill() {
    let mock = Mock::answering(Wire::Plain, |call| {
        let (feed, body) = Body::fed();
        feed.send(vec![b' '; MIB]);
        if call.path() == "/slow" {
            tokio::spawn(async move { feed.abandoned().await });
        }
        MockReply::status(200).stream(body)
    });
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "defer: { max_reply: 32MiB }").await;
    join_all((0..20).map(|_| defer(gateway.api().get("/slow")))).await;
    mock.received(20).await;

    let call = ended(&gateway, &defer(gateway.api().get("/quick")).await).await;

    assert_eq!(summary(&call), ("done", "answered", 1));
}
