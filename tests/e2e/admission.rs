//! A call takes from all its limits at once, waits its turn, or is refused.

use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;

use crate::streaming::fed_mock;

const ONE_AT_ONCE: &str = "{ limits: { parallel: { concurrency: 1 } }, queue: { max_wait: 5m } }";

#[tokio::test]
async fn five_calls_against_three_in_thirty_seconds() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { window: { rate: 3, per: 30s } }").await;
    let (client, start) = (gateway.api(), Instant::now());

    for (status, remaining) in [(200, 2), (200, 1), (200, 0), (429, 0), (429, 0)] {
        let reply = client.get("/").await.assert_status(status);
        assert_eq!(reply.number("ratelimit-remaining"), remaining);
        if status == 429 {
            // Exactly 30, unless the machine took whole seconds over these calls.
            let least = 30 - start.elapsed().as_secs();
            assert!((least..=30).contains(&reply.number("retry-after")), "{reply:?}");
        } else {
            assert_eq!(reply.header("retry-after"), None);
        }
    }
    assert_eq!(mock.count(), 3);
}

#[tokio::test]
async fn an_overload_is_served_whole_with_no_429_from_a_strict_provider() {
    let contract = Contract {
        windows: vec![(4, millis(300)), (8, secs(1))],
        concurrency: Some(3),
        jitter: millis(20),
        latency: |call| millis(if call.index % 5 == 0 { 100 } else { 0 }),
    };
    let strict = Strict::start(Wire::Tls, contract).await;
    // A loaded machine can hold a call up for longer than the default margin.
    let provider = "
        account: { header: Authorization }
        margin: 10s
        latency_credit: false
        queue: { max_wait: 5m }
        limits:
          short: { rate: 4, per: 300ms }
          long: { rate: 8, per: 1s }
          parallel: { concurrency: 3 }";
    let gateway = Gateway::before(&strict, provider).await;

    let calls = (0..20).map(|n| gateway.client(Way::ALL[n % 4], &strict).post("/", "").key("a"));
    let replies = join_all(calls.map(IntoFuture::into_future)).await;

    assert_eq!(strict.rejected(), 0);
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    assert_eq!(strict.counts("Bearer a").accepted.len(), 20);
}

#[tokio::test]
async fn callers_racing_for_the_last_slots_get_no_more_than_there_are() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { hour: { rate: 7, per: 1h } }").await;

    let replies = join_all((0..60).map(|_| gateway.api().post("/", "").into_future())).await;

    let count = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!((count(200), count(429), mock.count()), (7, 53, 7));
}

#[tokio::test]
async fn accounts_have_budgets_of_their_own_only_where_the_policy_says() {
    for (account, second_key) in [("account: { header: Authorization }", 200), ("", 429)] {
        let mock = Mock::ok(Wire::Plain).await;
        let provider = format!("{account}\nlimits: {{ hour: {{ rate: 1, per: 1h }} }}");
        let gateway = Gateway::before(&mock, &provider).await;

        gateway.api().get("/").key("a").await.assert_ok();
        gateway.api().get("/").key("a").await.assert_refused(429, "limit");
        gateway.api().get("/").key("b").await.assert_status(second_key);
    }
}

#[tokio::test]
async fn a_refusal_by_one_limit_spends_nothing_of_another() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = "
        routes: { search: { match: 'GET /search/**' } }
        limits:
          all: { rate: 3, per: 1h }
          searches: { rate: 1, per: 1h, routes: [search] }";
    let gateway = Gateway::before(&mock, provider).await;
    let client = gateway.api();

    for (path, status) in [("/search/a", 200), ("/search/b", 429), ("/search/c", 429)] {
        client.get(path).await.assert_status(status);
    }
    for (path, status) in [("/one", 200), ("/two", 200), ("/three", 429)] {
        client.get(path).await.assert_status(status);
    }
    assert_eq!(mock.targets(), ["/search/a", "/one", "/two"]);
}

#[tokio::test]
async fn waiting_calls_go_in_order_with_their_bodies() {
    let (mock, latch) = Mock::latched(Wire::Tls).await;
    let gateway = Gateway::before(&mock, ONE_AT_ONCE).await;
    let mut calls = vec![gateway.api().post("/", "").spawn()];
    mock.received(1).await;

    let sizes = [10, 300_000, 70_000, 200_000];
    for ((way, size), waiting) in Way::ALL.into_iter().zip(sizes).zip(1..) {
        calls.push(gateway.client(way, &mock).post("/", vec![b'x'; size]).spawn());
        gateway.queued(waiting).await;
    }
    assert_eq!(mock.count(), 1);
    latch.open();

    for call in calls {
        call.await.unwrap().assert_ok();
    }
    let arrived: Vec<_> = mock.arrivals()[1..].iter().map(|call| call.body.len()).collect();
    assert_eq!(arrived, sizes);
}

#[tokio::test]
async fn a_slot_is_held_until_the_replys_last_byte() {
    let (mock, mut feeds) = fed_mock(Wire::Plain).await;
    let gateway = Gateway::before(&mock, ONE_AT_ONCE).await;

    let mut first = gateway.api().get("/first").open().await;
    let _second = gateway.api().get("/second").spawn();
    gateway.queued(1).await;
    assert_eq!(mock.count(), 1);

    drop(feeds.recv().await);
    first.finish().await.unwrap();
    mock.received(2).await;
}

#[tokio::test]
async fn a_call_whose_caller_left_is_never_sent() {
    let (mock, latch) = Mock::latched(Wire::Tls).await;
    let gateway = Gateway::before(&mock, ONE_AT_ONCE).await;
    let first = gateway.api().get("/first").spawn();
    mock.received(1).await;

    for way in Way::ALL {
        let client = gateway.client(way, &mock);
        for call in [client.get("/left"), client.post("/left", vec![b'x'; 20_000])] {
            let waiting = call.spawn();
            gateway.queued(1).await;
            drop(waiting);
            gateway.queued(0).await;
        }
    }
    latch.open();
    first.await.unwrap().assert_ok();
    gateway.api().get("/last").await.assert_ok();

    assert_eq!(mock.targets(), ["/first", "/last"]);
}

#[tokio::test]
async fn a_call_is_refused_at_once_when_its_turn_cannot_come() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = "{ limits: { window: { rate: 1, per: 10m } }, queue: { max_wait: 15m } }";
    let gateway = Gateway::before(&mock, provider).await;
    gateway.api().get("/served").await.assert_ok();

    gateway.api().get("/").header("egress-max-wait", 500).await.assert_refused(429, "limit");
    let _next = gateway.api().get("/waits-ten-minutes").spawn();
    gateway.queued(1).await;

    assert_eq!(mock.targets(), ["/served"]);
}

#[tokio::test]
async fn a_wait_ends_at_max_wait_which_a_caller_can_only_lower() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let policy =
        Policy::api(&mock, ONE_AT_ONCE).provider("api", &mock, "queue: { max_wait: 500ms }");
    let gateway = Gateway::start(&policy).await;
    let _first = gateway.api().get("/first").spawn();
    mock.received(1).await;

    gateway.api().get("/").no_wait().await.assert_refused(429, "limit");
    let start = Instant::now();
    let reply = gateway.api().get("/").header("egress-max-wait", 3600).await;

    assert!(start.elapsed() >= millis(500));
    assert!(reply.assert_refused(429, "deadline").number("retry-after") >= 1);
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_full_queue_refuses() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let policy = Policy::api(&mock, ONE_AT_ONCE).provider("api", &mock, "queue: { max_size: 1 }");
    let gateway = Gateway::start(&policy).await;
    let _first = gateway.api().get("/first").spawn();
    mock.received(1).await;
    let second = gateway.api().get("/second").spawn();
    gateway.queued(1).await;

    gateway.api().get("/third").await.assert_refused(429, "queue_full");
    latch.open();

    second.await.unwrap().assert_ok();
    assert_eq!(mock.targets(), ["/first", "/second"]);
}
