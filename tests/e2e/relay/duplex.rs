//! A request and its reply pass at the same time, and neither waits for the other.

use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::*;

/// More than the sockets on the way can hold.
const LARGE: usize = 32 << 20;

/// A gateway, a caller's connection that has sent `head`, and the provider's that has read it.
async fn both_ends(head: &str) -> (Gateway, Raw, Raw) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let gateway = Gateway::start(&provider_at(&url, "")).await;
    let mut caller = gateway.raw().await;
    caller.send(format!("{head}\r\nHost: localhost\r\n\r\n")).await;
    let mut provider = Raw(Box::new(with_timeout("the call", listener.accept()).await.unwrap().0));
    provider.read_until("\r\n\r\n").await;
    (gateway, caller, provider)
}

async fn write(to: &mut Raw) {
    with_timeout("a large write", to.0.write_all(&vec![0; LARGE])).await.unwrap();
}

async fn read(from: &mut Raw) {
    with_timeout("a large read", from.0.read_exact(&mut vec![0; LARGE])).await.unwrap();
}

#[tokio::test]
async fn a_throttle_reaches_the_caller_and_pauses_though_the_provider_reads_no_more() {
    let head = format!("POST /api/ HTTP/1.1\r\nContent-Length: {}", 1 << 30);
    let (gateway, mut caller, mut provider) = both_ends(&head).await;
    caller.fill(&[0; 1 << 16]).await;

    provider
        .send("HTTP/1.1 429 Slow Down\r\nRetry-After: 3600\r\nContent-Length: 4\r\n\r\nwait")
        .await;

    assert_eq!(caller.reply().await.assert_status(429).text(), "wait");
    gateway.api().get("/").no_wait().await.assert_refused(429, "paused");
}

#[tokio::test]
async fn the_same_holds_for_an_h2_stream_that_gets_no_more_window() {
    let mock = Mock::streaming(Wire::Tls, async |request| {
        tokio::time::sleep(millis(500)).await;
        // Kept, so that the stream is not reset.
        tokio::spawn(async move { (request, std::future::pending::<()>().await) });
        MockReply::status(429).header("retry-after", 3600).body("wait")
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;

    let upload =
        gateway.client(Way::TunnelH2, &mock).call("POST", "/").stream(Body::filler(1 << 30));

    assert_eq!(upload.await.assert_status(429).text(), "wait");
    gateway.api().get("/").no_wait().await.assert_refused(429, "paused");
}

#[tokio::test]
async fn either_side_may_write_all_that_it_has_before_it_reads() {
    let upload = format!("POST /api/ HTTP/1.1\r\nContent-Length: {LARGE}");
    let download = format!("HTTP/1.1 200 OK\r\nContent-Length: {LARGE}\r\n\r\n");
    let upgrade = "GET /api/ HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket";
    let upgraded =
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

    for (request, reply) in [(&*upload, &*download), (upgrade, upgraded)] {
        for caller_is_blocking in [false, true] {
            let (_gateway, mut caller, mut provider) = both_ends(request).await;
            provider.send(reply).await;
            caller.read_until("\r\n\r\n").await;

            let (mut blocking, other) =
                if caller_is_blocking { (caller, provider) } else { (provider, caller) };
            let (from, to) = tokio::io::split(other.0);
            let mut from = Raw(Box::new(tokio::io::join(from, tokio::io::sink())));
            let mut to = Raw(Box::new(tokio::io::join(tokio::io::empty(), to)));
            let in_turn = async {
                write(&mut blocking).await;
                read(&mut blocking).await;
            };
            tokio::join!(in_turn, write(&mut to), read(&mut from));
        }
    }
}

#[tokio::test]
async fn an_upload_that_is_accepted_early_still_arrives_whole() {
    for wire in [Wire::Plain, Wire::Tls] {
        let (report, mut sizes) = mpsc::unbounded_channel();
        let mock = Mock::streaming(wire, move |request| {
            let report = report.clone();
            tokio::spawn(async move {
                // Once it has replied, hyper does not report the end of a body, so bytes are counted.
                let (mut body, mut size) = (request.into_body(), 0);
                while size < LARGE
                    && let Some(Ok(frame)) = body.frame().await
                {
                    size += frame.data_ref().map_or(0, |data| data.len());
                }
                report.send(size)
            });
            std::future::ready(MockReply::status(202).body("taken"))
        })
        .await;
        let gateway = Gateway::before(&mock, "").await;
        let mut caller = gateway.raw().await;

        let head =
            format!("POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: {LARGE}\r\n\r\n");
        caller.request(head).await.assert_status(202);
        write(&mut caller).await;

        assert_eq!(with_timeout("the body", sizes.recv()).await, Some(LARGE));
    }
}

#[tokio::test]
async fn an_upgrade_carries_bytes_both_ways_whatever_framing_its_reply_names() {
    for (protocol, framing) in [
        ("websocket", "Content-Length: 0"),
        ("websocket", "Content-Length: 2"),
        ("websocket", "Transfer-Encoding: chunked"),
        ("SPDY/3.1", "Server: any"),
    ] {
        let upgrade = format!("Connection: Upgrade\r\nUpgrade: {protocol}");
        let (_gateway, mut caller, mut provider) =
            both_ends(&format!("GET /api/ HTTP/1.1\r\n{upgrade}")).await;

        provider
            .send(format!("HTTP/1.1 101 Switching\r\n{upgrade}\r\n{framing}\r\n\r\nfirst."))
            .await;
        assert!(caller.read_until("\r\n\r\n").await.starts_with("HTTP/1.1 101"));
        assert_eq!(caller.read_until(".").await, "first.");
        caller.send("second.").await;
        assert_eq!(provider.read_until(".").await, "second.");
        provider.send("third.").await;
        drop(provider);
        assert_eq!(caller.rest().await, "third.");
    }
}

#[tokio::test]
async fn an_upgrade_that_would_carry_uncounted_calls_is_not_offered() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    for protocols in ["h2c", "websocket, H2C", "HTTP/2.0", "TLS/1.3"] {
        gateway
            .api()
            .get("/")
            .header("connection", "upgrade")
            .header("upgrade", protocols)
            .await
            .assert_ok();
        assert_eq!(mock.last().header("upgrade"), None);
    }
}

#[tokio::test]
async fn a_reply_that_ends_without_close_notify_is_whole_but_not_cached() {
    let reply = "HTTP/1.1 200 OK\r\nCache-Control: max-age=3600\r\n\r\nall of it";
    let provider = Faulty::start(Wire::TlsH1, move |_| (reply.into(), Then::Close)).await;
    let gateway = Gateway::start(&provider_at(&provider.url(), "cache: true")).await;

    for _ in 0..2 {
        assert_eq!(gateway.api().get("/").await.assert_ok().text(), "all of it");
    }
    assert_eq!(provider.targets().len(), 2);
}
