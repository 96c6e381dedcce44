//! When a call is sent again, and when it never is.

use bytes::Bytes;
use outpace_testkit::*;

const QUICK: &str = "
retry: { attempts: 3, idempotency_header: Idempotency-Key }
queue: { max_wait: 30s }
throttle: { backoff: { first: 10ms, max: 10ms }, ramp: 0 }
routes:
  safe: { match: POST /safe, idempotent: true }
  unsafe: { match: GET /unsafe, idempotent: false }
";

/// The caller's side and the provider's, over HTTP/1.1 and h2.
const PATHS: [(Way, Wire); 4] = [
    (Way::BaseUrl, Wire::Plain),
    (Way::Tunnel, Wire::Tls),
    (Way::TunnelH2, Wire::TlsH1),
    (Way::TunnelH2, Wire::Tls),
];

async fn always_throttled(policy: &str) -> (Mock, Gateway) {
    let script = |call: &Arrival| MockReply::status(429).body(call.index.to_string());
    let mock = Mock::answering(Wire::Plain, script).await;
    let gateway = Gateway::start(&Policy::api(&mock, QUICK).provider("api", &mock, policy)).await;
    (mock, gateway)
}

fn payload(size: usize) -> Bytes {
    (0..size).map(|at| (at % 251) as u8).collect()
}

#[tokio::test]
async fn only_an_idempotent_call_with_a_short_body_is_tried_again() {
    for (method, path, key, size, attempts) in [
        ("GET", "/", None, 0, 3),
        ("POST", "/", None, 9, 1),
        ("PATCH", "/", None, 9, 1),
        ("POST", "/", Some("idempotency-key"), 9, 3),
        ("POST", "/", Some("x-idempotency-key"), 9, 1),
        ("POST", "/safe", None, 9, 3),
        ("GET", "/unsafe", Some("idempotency-key"), 0, 1),
        ("PUT", "/", None, 1 << 20, 3),
        ("PUT", "/", None, (1 << 20) + 1, 1),
    ] {
        let (mock, gateway) = always_throttled("").await;

        let call = gateway.api().call(method, path).body(payload(size));
        let reply = call.header(key.unwrap_or("x-other"), "k").await.assert_status(429);

        assert_eq!(mock.count(), attempts, "{method} {path} {key:?} {size}");
        assert_eq!(reply.text(), (attempts - 1).to_string());
    }
}

#[tokio::test]
async fn retries_stay_within_their_budget() {
    let (mock, gateway) = always_throttled("retry: { attempts: 50, budget: 1% }").await;

    gateway.api().get("/").await.assert_status(429);
    gateway.api().get("/").await.assert_status(429);

    assert_eq!(mock.count(), 12);
}

#[tokio::test]
async fn the_backoff_doubles_between_attempts() {
    let policy = "{ retry: { attempts: 4 }, throttle: { backoff: { first: 200ms, max: 600ms } } }";
    let (mock, gateway) = always_throttled(policy).await;

    gateway.api().get("/").await.assert_status(429);

    let calls = mock.arrivals();
    for (at, least) in [200, 400, 600].into_iter().enumerate() {
        assert!(calls[at + 1].at - calls[at].at >= millis(least));
    }
    let incidents = gateway.incidents_reach(4).await;
    let decisions = incidents.iter().map(|incident| incident["decided"]["decision"].clone());
    assert!(decisions.eq(["defer", "retry", "retry", "retry"]), "{incidents:?}");
}

#[tokio::test]
async fn a_wait_that_does_not_fit_is_not_cut_short() {
    for (wait, max_wait) in [(120, 30), (20, 10)] {
        let answer = MockReply::status(429).header("retry-after", wait).body("later");
        let mock = Mock::answering_first(Wire::Plain, answer).await;
        let gateway = Gateway::before(&mock, QUICK).await;

        let reply = gateway.api().get("/").header("egress-max-wait", max_wait).await;

        assert_eq!((reply.text().as_str(), reply.number("retry-after")), ("later", wait));
        assert_eq!(mock.count(), 1);
    }
}

#[tokio::test]
async fn every_attempt_is_charged() {
    let (mock, gateway) = always_throttled("limits: { hour: { rate: 2, per: 1h } }").await;

    let refusal = gateway.api().get("/").await.assert_status(429).json();

    // The reason is `paused` or `limit`, as the last throttle's short pause still stands or not.
    assert_eq!(refusal["violated-policies"], serde_json::json!(["hour"]));
    assert_eq!((mock.count(), &refusal["sent"]), (2, &true.into()));
}

#[tokio::test]
async fn a_resend_on_a_dead_pooled_connection_is_charged() {
    for wire in [Wire::Plain, Wire::TlsH1] {
        let script =
            |call: &Arrival| if call.index == 1 { MockReply::reset() } else { MockReply::ok("") };
        let mock = Mock::answering(wire, script).await;
        let gateway = Gateway::before(&mock, "limits: { hour: { rate: 3, per: 1h } }").await;

        gateway.api().get("/warm").await.assert_ok();
        gateway.api().call("PUT", "/twice").body(payload(500_000)).await.assert_ok();
        gateway.api().get("/over").await.assert_refused(429, "limit");

        assert_eq!(mock.targets(), ["/warm", "/twice", "/twice"]);
        assert!(mock.last().body == payload(500_000));
    }
}

#[tokio::test]
async fn a_post_is_sent_once_under_a_429_a_reset_and_a_timeout() {
    for (way, wire) in PATHS {
        let mock = Mock::start(wire, async |call| match call.path() {
            "/429" => MockReply::status(429),
            "/502" => MockReply::reset(),
            "/504" => std::future::pending().await,
            _ => MockReply::ok("ok"),
        })
        .await;
        let policy = Policy::api(&mock, QUICK).provider("api", &mock, "timeout: { idle: 2s }");
        let gateway = Gateway::start(&policy).await;
        let client = gateway.client(way, &mock);

        for status in [429, 502, 504] {
            client.get("/warm").await.assert_ok();
            client.post(&format!("/{status}"), "pay").await.assert_status(status);
        }
        assert_eq!(mock.targets(), ["/warm", "/429", "/warm", "/502", "/warm", "/504"]);
    }
}

#[tokio::test]
async fn a_put_is_replayed_whole() {
    for (way, wire) in PATHS {
        let script = |call: &Arrival| MockReply::status(if call.index % 3 < 2 { 429 } else { 200 });
        let mock = Mock::answering(wire, script).await;
        let gateway = Gateway::before(&mock, QUICK).await;
        let (feed, chunked) = Body::fed();
        payload(500_000).chunks(7000).for_each(|piece| assert!(feed.send(piece.to_vec())));
        drop(feed);

        for body in [Body::whole(payload(500_000)), chunked] {
            gateway.client(way, &mock).call("PUT", "/").stream(body).await.assert_ok();
        }
        let whole = mock.arrivals().into_iter().filter(|call| call.body == payload(500_000));
        assert_eq!(whole.count(), 6, "{way:?} {wire:?}");
    }
}

#[tokio::test]
async fn a_put_that_is_throttled_halfway_up_is_replayed_whole() {
    for (way, wire) in PATHS {
        let throttled = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
        let mock = Mock::streaming(wire, move |request| {
            let again = throttled.swap(true, std::sync::atomic::Ordering::SeqCst);
            let echo = MockReply::ok("").stream(Body::relay(request.into_body()));
            std::future::ready(if again { echo } else { MockReply::status(429) })
        })
        .await;
        let gateway = Gateway::before(&mock, QUICK).await;
        let ((feed, body), bytes) = (Body::fed(), payload(500_000));

        feed.send(bytes.slice(..1000));
        let call = gateway.client(way, &mock).call("PUT", "/").stream(body).spawn();
        mock.received(2).await;
        feed.send(bytes.slice(1000..));
        drop(feed);

        assert!(call.await.unwrap().body == bytes, "{way:?} {wire:?}");
    }
}
