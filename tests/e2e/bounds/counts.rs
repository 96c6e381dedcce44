//! How many: connections, streams, leaf certificates and label values.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use outpace_testkit::*;
use rlimit::{Resource, prlimit};
use rustls::pki_types::ServerName;

use super::{assert_grew_under, has_room};

const CALL: &str = "GET /api/ HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// Takes `most` connections. The next is refused with `words`, and those that are open are served.
async fn assert_takes(gateway: &Gateway, most: usize, words: &str) {
    let mut open = Vec::new();
    for _ in 0..most {
        open.push(gateway.raw().await);
    }

    let refused = gateway.raw().await.request(CALL).await.assert_refused(503, "overloaded");
    assert!(refused.text().contains(words), "{refused:?}");
    let mut flood = Vec::new();
    for _ in 0..300 {
        flood.push(gateway.raw().await);
    }
    for raw in &mut open {
        raw.request(CALL).await.assert_ok();
    }
    gateway.admin().get("/healthz").await.assert_ok();

    drop((open, flood));
    eventually("room", async || has_room(gateway).await).await;
}

#[tokio::test]
async fn connections_past_max_connections_are_refused() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "").with("server: { max_connections: 20 }");

    assert_takes(&Gateway::start(&policy).await, 20, "server.max_connections").await;
}

#[tokio::test]
async fn callers_leave_a_quarter_of_the_descriptors_for_providers() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    prlimit(gateway.pid().try_into().unwrap(), Resource::NOFILE, Some((200, 200)), None).unwrap();

    assert_takes(&gateway, 150, "ulimit -n").await;
}

#[tokio::test]
async fn the_admin_port_takes_128_connections_at_a_time() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    let sockets = gateway.sockets();

    let mut silent = Vec::new();
    for _ in 0..200 {
        silent.push(Raw::connect(gateway.admin_address).await.unwrap());
    }
    eventually("128 connections", async || gateway.sockets() == sockets + 128).await;
    gateway.api().get("/").await.assert_ok();
    assert!(gateway.sockets() <= sockets + 128 + 2);

    drop(silent);
    gateway.admin().get("/healthz").await.assert_ok();
}

#[tokio::test]
async fn an_h2_connection_carries_256_calls_at_once_and_the_rest_in_turn() {
    let (mock, latch) = Mock::latched(Wire::Tls).await;
    let waiting = "{ queue: { max_wait: 1h }, limits: { one: { concurrency: 1 } } }";
    let gateway = Gateway::before(&mock, waiting).await;
    let client = gateway.client(Way::TunnelH2, &mock);
    // Its answer comes after the settings that state the bound.
    client.get("/").header("egress-priority", "none").await.assert_status(400);

    let calls: Vec<_> = (0..300).map(|_| client.post("/", "").spawn()).collect();
    gateway.queued(255).await;

    latch.open();
    for call in calls {
        call.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn the_4096_leaves_used_last_are_kept() {
    let (resolver, policy) =
        (FakeResolver::new(Dns::Down), "providers: { any: { hosts: ['*.test'] } }");
    let gateway = resolver.start(Setup::new(&Policy::new(policy))).await;
    let (ca, before) =
        (std::fs::read_to_string(gateway.ca_path()).unwrap(), gateway.memory("VmRSS"));
    let tunnel = async |host: &str| {
        let mut raw = gateway.raw().await;
        raw.request(format!("CONNECT {host}:443 HTTP/1.1\r\n\r\n")).await.assert_ok();
        raw
    };
    let leaf = async |host: &'static str| {
        let name = ServerName::try_from(host).unwrap();
        let tls =
            tls::connector(&ca, "http/1.1").connect(name, tunnel(host).await.0).await.unwrap();
        tls.get_ref().1.peer_certificates().unwrap()[0].to_vec()
    };
    let sign = async |number: usize| {
        let mut raw = tunnel(&format!("{number}.test")).await;
        raw.send(b"\x16 is how a handshake starts, and this one fails at once").await;
        raw.rest().await;
    };
    let (unused, used) = (leaf("unused.test").await, leaf("used.test").await);

    for half in [0..2100, 2100..4200] {
        stream::iter(half).for_each_concurrent(8, sign).await;
        assert!(leaf("used.test").await == used);
    }

    assert!(leaf("unused.test").await != unused);
    assert_grew_under(&gateway, before, 64);
}

#[tokio::test]
async fn callers_cannot_grow_the_metrics_or_break_their_format() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = "
account: { header: Authorization }
values: { model: { query: model, show: true } }
limits: { hour: { rate: 100, per: 1h, by: [model] } }";
    let gateway = Gateway::before(&mock, provider).await;
    let client = gateway.api();
    let flood = async |numbers: std::ops::Range<usize>| {
        let calls = numbers.end;
        for number in numbers {
            let text = format!("{number}\"}} 1\\{}", "x".repeat(5000));
            let path = format!("/{number}?model={number}%0A%22%7D{}", "y".repeat(5000));
            let call = client.call(&format!("METHOD{number}"), &path).key(&text);
            call.header("egress-caller", &text).await.assert_ok();
        }
        gateway.metric_reaches("outpace_requests_total", &[], calls as f64).await;
        gateway.metrics().await.0
    };

    let (early, late) = (flood(0..30).await, flood(30..300).await);

    assert_eq!(early.lines().count(), late.lines().count());
    assert!(late.lines().all(|line| line.len() < 400), "{late}");
    assert!(late.lines().all(|line| line.starts_with("outpace_") || line.starts_with("# ")));
    for label in ["account", "caller", "scope"] {
        let start = format!("{label}=\"");
        let values = late.split(&start).skip(1).filter_map(|rest| rest.get(..5));
        let values: HashSet<_> = values.filter(|value| !value.starts_with('"')).collect();
        assert!(values.len() <= 11 && values.contains("other"), "{label}: {values:?}");
    }
}
