//! A provider that resets, stalls, truncates or sends garbage.

use outpace_testkit::*;
use tokio::net::TcpListener;

use super::{assert_unharmed, limited};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const TEN_BYTES: &str = "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n";

/// `/N` meets the Nth fault, and any other target a good reply.
async fn provider(wire: Wire, faults: &[(String, Then)]) -> Faulty {
    let faults = faults.to_vec();
    let script = move |target: &str| match target[1..].parse::<usize>() {
        Ok(at) => (faults[at].0.clone().into_bytes(), faults[at].1),
        Err(_) => (Faulty::OK.into(), Then::NextCall),
    };
    Faulty::start(wire, script).await
}

/// Meets each fault with a write, by HTTP/1.1 and by h2.
async fn meet(faults: &[(String, Then)], more: &str, check: impl Fn(usize, Result<Reply, Error>)) {
    for (wire, way) in [(Wire::Plain, Way::Proxy), (Wire::TlsH1, Way::TunnelH2)] {
        let provider = provider(wire, faults).await;
        let mut gateway = Gateway::start(&limited(&provider.url(), more)).await;
        let client = gateway.proxy(way, &provider.url());

        for at in 0..faults.len() {
            check(at, client.post(&format!("/{at}"), "").attempt().await);
        }

        let once_each: Vec<_> = (0..faults.len()).map(|at| format!("/{at}")).collect();
        assert_eq!(provider.targets(), once_each);
        // A short timeout has done its part, and would now only race the machine's load.
        gateway.rewrite(&limited(&provider.url(), "timeout: { idle: 1m }"));
        gateway.logged("reloaded the policy").await;
        assert_unharmed(&gateway, || provider.targets().len()).await;
        gateway.stop().await;
    }
}

#[tokio::test]
async fn a_head_that_breaks_off_or_is_garbage_gives_502() {
    let lines = |count, size| format!("X-Filler: {}\r\n", "x".repeat(size)).repeat(count);
    let ok = "HTTP/1.1 200 OK\r\n";
    let faults = [
        (String::new(), Then::Close),
        (String::new(), Then::Reset),
        (format!("{ok}Content-Le"), Then::Close),
        (format!("{ok}Content-Le"), Then::Reset),
        ("\0\u{1}\u{fffd}not HTTP\r\n\r\n".into(), Then::Stall),
        ("SSH-2.0-OpenSSH_9.2\r\n".into(), Then::Stall),
        ("HTTP/1.1 000 None\r\n\r\n".into(), Then::Stall),
        ("HTTP/9.9 200 OK\r\n\r\n".into(), Then::Stall),
        ("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n".into(), Then::Stall),
        (format!("{ok}no colon\r\n\r\n"), Then::Stall),
        (format!("{ok}X-Nul: a\0b\r\nContent-Length: 0\r\n\r\n"), Then::Stall),
        (format!("{ok}Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"), Then::Stall),
        (format!("{ok}Content-Length: -1\r\n\r\n"), Then::Stall),
        (format!("{ok}Content-Length: 99999999999999999999999\r\n\r\n"), Then::Stall),
        (format!("{ok}{}\r\n", lines(257, 1)), Then::Stall),
        (format!("{ok}{}", lines(5, 1 << 18)), Then::Stall),
        ("HTTP/1.1 102 Processing\r\n\r\n".into(), Then::Repeat),
    ];

    meet(&faults, "", |at, reply| {
        let reply = reply.unwrap_or_else(|error| panic!("fault {at}: {error}"));
        assert_eq!(reply.status, 502, "fault {at}: {reply:?}");
        assert_eq!(reply.assert_refused(502, "upstream_failed").json()["sent"], true);
    })
    .await;
}

#[tokio::test]
async fn a_body_that_breaks_off_or_is_garbage_never_looks_whole() {
    let faults = [
        (format!("{TEN_BYTES}half"), Then::Close),
        (format!("{TEN_BYTES}half"), Then::Reset),
        (TEN_BYTES.into(), Then::Close),
        (format!("{CHUNKED}4\r\nhalf\r\n"), Then::Close),
        (format!("{CHUNKED}8\r\nhalf"), Then::Reset),
        (format!("{CHUNKED}4\r\nhalf\r\nzz\r\n"), Then::Stall),
        (format!("{CHUNKED}2\r\ntoo long\r\n0\r\n\r\n"), Then::Stall),
        (format!("{CHUNKED}fffffffffffffffffffff\r\n"), Then::Stall),
        ("HTTP/1.1 200 OK\r\n\r\nuntil it closes".into(), Then::Reset),
    ];

    meet(&faults, "", |at, reply| {
        assert!(!reply.as_ref().is_ok_and(|reply| reply.status != 502), "fault {at}: {reply:?}");
    })
    .await;
}

#[tokio::test]
async fn a_stall_ends_at_the_idle_timeout() {
    let stalls = ["".into(), "HTTP/1.1 2".into(), format!("{TEN_BYTES}half"), CHUNKED.into()];

    meet(&stalls.map(|sent| (sent, Then::Stall)), "timeout: { idle: 500ms }", |at, reply| {
        match reply {
            Ok(reply) => drop(reply.assert_refused(504, "upstream_timeout")),
            Err(error) => assert!(at >= 2, "stall {at}: {error}"),
        }
    })
    .await;
}

#[tokio::test]
async fn bytes_after_a_reply_are_no_other_calls_reply() {
    let second = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nstolen";
    let firsts = [Faulty::OK, &format!("{CHUNKED}0\r\n\r\n"), "HTTP/1.1 204 No Content\r\n\r\n"];
    let faults = firsts.map(|first| (format!("{first}{second}"), Then::NextCall));
    let provider = provider(Wire::Plain, &faults).await;
    let gateway = Gateway::start(&limited(&provider.url(), "")).await;

    for at in 0..faults.len() {
        assert!(!gateway.api().post(&format!("/{at}"), "").await.text().contains("stolen"));
        assert_eq!(gateway.api().post("/ok", "").await.text(), "ok");
    }
    assert_unharmed(&gateway, || provider.targets().len()).await;
}

#[tokio::test]
async fn a_provider_that_stops_reading_an_upload_gives_504_or_is_left() {
    let provider = provider(Wire::TlsH1, &[(String::new(), Then::Stall)]).await;
    let gateway = Gateway::start(&limited(&provider.url(), "timeout: { idle: 500ms }")).await;
    let client = gateway.proxy(Way::TunnelH2, &provider.url());
    let upload = || client.call("POST", "/0").stream(Body::filler(1 << 30));

    upload().await.assert_refused(504, "upstream_timeout");

    gateway.rewrite(&limited(&provider.url(), "timeout: { idle: 1h }"));
    gateway.logged("reloaded the policy").await;
    let mut raw = Raw::abrupt(gateway.address).await;
    raw.send("POST /api/0 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n").await;
    raw.fill(&[b'x'; 1 << 16]).await;
    drop(raw);
    assert_unharmed(&gateway, || provider.targets().len()).await;
}

#[tokio::test]
async fn garbage_in_place_of_tls_or_h2_gives_502() {
    let garbage = |_: &str| (b"\xff\xff\xff\xff garbage, and more of it".to_vec(), Then::Close);
    let not_h2 = Faulty::start(Wire::Tls, garbage).await;
    let not_tls = Mock::ok(Wire::Plain).await;

    for url in [not_h2.url(), format!("https://{}", not_tls.host())] {
        let gateway = Gateway::start(&limited(&url, "")).await;
        for _ in 0..3 {
            let reply = gateway.api().post("/", "").await.assert_status(502);
            assert!(reply.json()["reason"].as_str().unwrap().starts_with("upstream_"), "{reply:?}");
        }
    }
}

#[tokio::test]
async fn a_handshake_that_stalls_gives_504_and_spends_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", silent.local_addr().unwrap());
    let gateway = Gateway::start(&limited(&url, "timeout: { connect: 300ms }")).await;

    for _ in 0..2 {
        let reply = gateway.api().post("/", "").await.assert_refused(504, "connect_timeout");
        assert_eq!(reply.json()["sent"], false);
    }

    let mock = Mock::ok(Wire::Plain).await;
    gateway.rewrite(&limited(&mock.url(""), ""));
    gateway.logged("reloaded the policy").await;
    assert_unharmed(&gateway, || mock.count()).await;
}

#[tokio::test]
async fn an_h2_stream_that_is_reset_or_cut_off_harms_no_other() {
    let mock = Mock::answering(Wire::Tls, |call| match call.path() {
        "/reset" => MockReply::reset(),
        "/cut" => {
            let (feed, body) = Body::fed();
            feed.send("half");
            feed.cut();
            MockReply::status(200).stream(body)
        }
        _ => MockReply::ok("ok"),
    })
    .await;
    let gateway = Gateway::start(&limited(&mock.url(""), "")).await;

    for way in Way::ALL {
        let client = gateway.client(way, &mock);
        client.post("/reset", "").await.assert_refused(502, "upstream_failed");
        assert!(!client.post("/cut", "").attempt().await.is_ok_and(|reply| reply.status != 502));
    }
    assert_eq!(mock.count(), 8);
    assert_unharmed(&gateway, || mock.count()).await;
}
