//! A caller that leaves at each stage of a call.

use outpace_testkit::*;
use tokio::net::TcpListener;

use super::{assert_unharmed, limited};

/// `/held` never answers, and `/stream` never ends.
async fn slow_mock(wire: Wire) -> Mock {
    Mock::start(wire, async |call| match call.path() {
        "/held" => std::future::pending().await,
        "/stream" => MockReply::status(200).stream(Body::filler(u64::MAX)),
        _ => MockReply::ok("ok"),
    })
    .await
}

#[tokio::test]
async fn leaving_before_a_call_is_sent_costs_nothing() {
    let mock = slow_mock(Wire::Tls).await;
    let read_first =
        "routes: { read: { match: POST /read, cost: { n: { estimate: { json: n } } } } }";
    let policy = limited(&mock.url(""), read_first)
        .with("providers: { api: { limits: { n: { rate: 1000, per: 1h, unit: n } } } }");
    let gateway = Gateway::start(&policy).await;
    let sockets = gateway.sockets();
    let connect = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", mock.host());

    for sent in [
        "",
        "POST /api/ok HTT",
        &connect,
        &format!("{connect}\x16\x03\x01\x02"),
        "POST /api/read HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{\"n\"",
    ] {
        gateway.raw().await.send(sent).await;
        Raw::abrupt(gateway.address).await.send(sent).await;
    }
    drop(gateway.client(Way::TunnelH2, &mock).raw().await.unwrap());
    eventually("the connections to close", async || gateway.sockets() == sockets).await;

    let holder = gateway.api().post("/held", "").spawn();
    mock.received(1).await;
    for way in Way::ALL {
        let waiting = gateway.client(way, &mock).post("/left", "text").spawn();
        gateway.queued(1).await;
        drop(waiting);
        gateway.queued(0).await;
    }
    drop(holder);

    assert_unharmed(&gateway, || mock.count()).await;
    assert!(mock.targets()[1..].iter().all(|target| target == "/ok"));
}

#[tokio::test]
async fn leaving_while_the_gateway_connects_costs_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", silent.local_addr().unwrap());
    let gateway = Gateway::start(&limited(&url, "timeout: { connect: 1h }")).await;

    for way in Way::ALL {
        let client = if way == Way::BaseUrl { gateway.api() } else { gateway.proxy(way, &url) };
        let call = client.post("/", "").spawn();
        let (dialled, _) = with_timeout("a connection", silent.accept()).await.unwrap();
        drop(call);
        Raw(Box::new(dialled)).rest().await;
    }

    let mock = Mock::ok(Wire::Plain).await;
    gateway.rewrite(&limited(&mock.url(""), ""));
    gateway.logged("reloaded the policy").await;
    assert_unharmed(&gateway, || mock.count()).await;
}

#[tokio::test]
async fn leaving_after_a_call_is_sent_frees_its_slot_and_keeps_its_cost() {
    for wire in [Wire::TlsH1, Wire::Tls] {
        let mock = slow_mock(wire).await;
        let gateway = Gateway::start(&limited(&mock.url(""), "")).await;

        for way in Way::ALL {
            let client = gateway.client(way, &mock);
            let sent = mock.count();

            let (feed, body) = Body::fed();
            feed.send("half");
            let uploading = tokio::spawn(client.call("POST", "/held").stream(body).attempt());
            mock.received(sent + 1).await;
            feed.cut();
            assert!(uploading.await.unwrap().is_err());

            let awaiting_the_head = client.post("/held", "").spawn();
            mock.received(sent + 2).await;
            drop(awaiting_the_head);

            client.post("/stream", "").open().await.read_until("x").await;
        }

        assert_eq!(mock.count(), 12);
        assert_unharmed(&gateway, || mock.count()).await;
    }
}

#[tokio::test]
async fn leaving_behind_a_long_body_is_seen_while_the_call_waits() {
    let mock = slow_mock(Wire::Plain).await;
    let yaml = "{ queue: { max_wait: 1h }, limits: { one: { concurrency: 1 } } }";
    let gateway = Gateway::before(&mock, yaml).await;
    let _holder = gateway.api().post("/held", "").spawn();
    mock.received(1).await;

    for length in [2 << 20, 30 << 20] {
        let mut raw = gateway.raw().await;
        raw.send(format!(
            "POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        ))
        .await;
        with_timeout("the body to be taken", raw.send(vec![b' '; length])).await;
        gateway.queued(1).await;
        drop(raw);
        gateway.queued(0).await;
    }
}
