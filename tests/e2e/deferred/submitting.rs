//! What a caller can do with a deferred call, and what is refused.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn a_call_is_stored_sent_and_read_back_by_every_way_in() {
    let mock = Mock::answering(Wire::Tls, |call| {
        MockReply::status(201).header("x-made", 7).body(call.body.clone())
    });
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "").await;
    for way in Way::ALL {
        let client = gateway.client(way, &mock);
        let body = vec![0, 255, b'\r', b'\n'];
        let call = client.post("/items?a=%20b", body.clone()).key("k").header("x-note", "a: b");
        let location = defer(call).await;

        let id = location.strip_prefix("/.well-known/outpace/calls/").unwrap();
        assert!(id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()), "{id}");
        assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 1));
        assert_eq!(client.get(&location).await.json()["status"], 201);
        let reply = client.get(&format!("{location}/response")).await.assert_status(201);
        assert_eq!((reply.number("x-made"), &reply.body[..]), (7, &body[..]));
        let sent = mock.last();
        assert_eq!((sent.target.as_str(), &sent.host), ("/items?a=%20b", &mock.host()));
        assert_eq!(sent.header("authorization").unwrap(), "Bearer k");
        assert_eq!(sent.header("x-note").unwrap(), "a: b");
        assert!(sent.headers.keys().all(|name| !name.as_str().starts_with("egress-")));
    }
    assert_eq!(mock.count(), Way::ALL.len());
}

#[tokio::test]
async fn a_base_url_with_a_path_is_joined_once() {
    let mock =
        Mock::answering(Wire::Plain, |_| MockReply::status(201).header("location", "/v1/a/7"));
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, &format!("base_url: {}", mock.url("/v1"))).await;

    let location = defer(gateway.api().post("/a?b=c", "")).await;
    ended(&gateway, &location).await;

    assert_eq!(mock.targets(), ["/v1/a?b=c"]);
    let reply = own(&gateway).get(&format!("{location}/response")).await;
    assert_eq!(reply.header("location").unwrap(), format!("http://{}/api/a/7", gateway.address));
}

#[tokio::test]
async fn a_call_that_cannot_be_deferred_is_refused_and_not_sent() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Store::Embedded.policy(&mock, "defer: { max_age: 1h, max_body: 10 }");
    let other = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&policy.provider("plain", &other, "")).await;
    let call = || gateway.api().post("/", "");

    for seconds in ["", "0", "-1", "soon", "1,5", "3601", "1e400"] {
        call().header("egress-defer", seconds).await.assert_refused(400, "bad_request");
    }
    call().header("egress-supersede", "k").await.assert_refused(400, "bad_request");
    let off = gateway.base_url("plain").get("/").header("egress-defer", 9).await;
    assert!(off.assert_refused(400, "bad_request").text().contains("defer: true"));
    for body in [Body::whole("eleven byte"), Body::filler(11)] {
        call().stream(body).header("egress-defer", 9).await.assert_refused(413, "body_too_large");
    }
    for id in ["", "nothing", &"0".repeat(32), "%C3%A9"] {
        let path = format!("/.well-known/outpace/calls/{id}");
        own(&gateway).get(&path).await.assert_refused(404, "not_found");
    }
    assert_eq!(mock.count() + other.count(), 0);
}

#[tokio::test]
async fn past_a_cap_a_call_is_refused_and_none_is_dropped() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = store.gateway(&mock, "defer: { max_calls: 2, max_size: 8KiB }").await;
        pause(&gateway).await;
        let refused = async |body: Vec<u8>, cap| {
            let reply = gateway.api().post("/refused", body).header("egress-defer", 60).await;
            assert!(reply.assert_refused(429, "queue_full").text().contains(cap));
        };

        defer(gateway.api().post("/1", vec![0; 4000])).await;
        refused(vec![0; 4000], "defer.max_size").await;
        defer(gateway.api().post("/old", "").header("egress-supersede", "k")).await;
        refused(vec![], "defer.max_calls").await;
        let last = defer(gateway.api().post("/2", "").header("egress-supersede", "k")).await;

        resume(&gateway).await;
        ended(&gateway, &last).await;
        assert_eq!(mock.targets(), ["/1", "/2"]);
    })
    .await;
}

#[tokio::test]
async fn an_idempotency_key_gives_the_same_call_again() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = store.gateway(&mock, "").await;
        let call = |path, body: &'static str, key| {
            gateway.api().post(path, body).key(key).header("idempotency-key", "order 7")
        };

        let traced = (0..8).map(|n| defer(call("/a", "x", "k").header("x-request-id", n)));
        let locations = join_all(traced).await;
        assert!(locations.iter().all(|location| *location == locations[0]));
        ended(&gateway, &locations[0]).await;
        assert_eq!(defer(call("/a", "x", "k")).await, locations[0]);

        for other in [call("/b", "x", "k"), call("/a", "y", "k"), call("/a", "x", "other")] {
            other.header("egress-defer", 60).await.assert_refused(422, "idempotency_key_reused");
        }
        assert_eq!(mock.count(), 1);
    })
    .await;
}

#[tokio::test]
async fn only_a_waiting_call_can_be_cancelled() {
    on_each_store(async |store| {
        let (mock, latch) = Mock::latched(Wire::Plain).await;
        let gateway = store.gateway(&mock, "limits: { one: { concurrency: 1 } }").await;
        let running = defer(gateway.api().post("/running", "")).await;
        let waiting = defer(gateway.api().post("/cancelled", "")).await;
        let last = defer(gateway.api().post("/last", "")).await;
        mock.received(1).await;

        assert_eq!(summary(&look(&gateway, &running).await), ("running", "sent", 1));
        own(&gateway).call("DELETE", &running).await.assert_refused(409, "conflict");
        own(&gateway).get(&format!("{running}/response")).await.assert_refused(409, "conflict");
        for _ in 0..2 {
            let call = own(&gateway).call("DELETE", &waiting).await.assert_ok().json();
            assert_eq!(summary(&call), ("cancelled", "by_caller", 0));
        }

        latch.open();
        ended(&gateway, &last).await;
        assert_eq!(mock.targets(), ["/running", "/last"]);
    })
    .await;
}

#[tokio::test]
async fn a_call_is_its_own_callers_alone() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Store::Embedded.policy(&mock, "account: { header: Authorization }");
    let gateway =
        Gateway::start(&policy.with("callers: { a: { password: pa }, b: { password: pb } }")).await;
    pause(&gateway).await;
    let submit = async |path, caller, key| {
        let client = gateway.api().caller(caller, &format!("p{caller}"));
        let call = client.post(path, "").key(key).header("egress-supersede", "same");
        defer(call.header("idempotency-key", "same")).await
    };
    let location = submit("/1", "a", "k").await;
    submit("/2", "b", "k").await;
    submit("/3", "a", "other").await;

    own(&gateway).get(&location).await.assert_refused(407, "unauthenticated");
    for (method, path) in [("GET", ""), ("DELETE", ""), ("GET", "/response")] {
        let by_other = own(&gateway).caller("b", "pb").call(method, &format!("{location}{path}"));
        by_other.await.assert_refused(404, "not_found");
    }
    // What operators see of an id does not stand for it.
    let half = format!("{}{}", &location[..location.len() - 16], "0".repeat(16));
    own(&gateway).caller("a", "pa").get(&half).await.assert_refused(404, "not_found");
    own(&gateway).caller("a", "pa").get(&location).await.assert_ok();

    resume(&gateway).await;
    mock.received(3).await;
}

#[tokio::test]
async fn a_call_that_has_ended_is_forgotten_in_time() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = store.gateway(&mock, "defer: { keep: 1s }").await;

        let location = defer(gateway.api().get("/")).await;

        let is_gone = async || own(&gateway).get(&location).await.status == 404;
        eventually("the call to be forgotten", is_gone).await;
        assert_eq!(gateway.metrics().await.sum("outpace_deferred_size_bytes", &[]), 0.0);
        assert_eq!(mock.count(), 1);
    })
    .await;
}
