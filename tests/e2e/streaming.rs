//! Bodies pass as they come. Each side sends more only once the other has seen the last piece.

use hyper_util::rt::TokioIo;
use outpace_testkit::*;
use tokio::sync::mpsc;

/// A mock whose replies' bodies the test feeds.
pub async fn fed_mock(wire: Wire) -> (Mock, mpsc::UnboundedReceiver<Feed>) {
    let (sender, feeds) = mpsc::unbounded_channel();
    let mock = Mock::answering(wire, move |_| {
        let (feed, body) = Body::fed();
        sender.send(feed).ok();
        MockReply::status(200).header("content-type", "text/event-stream").stream(body)
    });
    (mock.await, feeds)
}

#[tokio::test]
async fn events_reach_the_caller_one_by_one() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let (mock, mut feeds) = fed_mock(wire).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let mut reply = gateway.client(way, &mock).get("/events").open().await;
            let feed = feeds.recv().await.unwrap();
            for event in ["data: 1\n\n", "data: 2\n\n"] {
                feed.send(event);
                assert_eq!(reply.read_until("\n\n").await, event);
            }
            drop(feed);
            assert_eq!(reply.finish().await.unwrap().text(), "");
        }
    }
}

#[tokio::test]
async fn a_body_streams_up_while_the_reply_streams_down() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let echo = async |request: http::Request<_>| {
            MockReply::status(200).stream(Body::relay(request.into_body()))
        };
        let mock = Mock::streaming(wire, echo).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let (feed, body) = Body::fed();
            feed.send("one\n");
            let mut reply = gateway.client(way, &mock).call("POST", "/").stream(body).open().await;
            assert_eq!(reply.read_until("\n").await, "one\n");
            feed.send("two\n");
            assert_eq!(reply.read_until("\n").await, "two\n");
            drop(feed);
            reply.finish().await.unwrap();
        }
    }
}

#[tokio::test]
async fn large_bodies_arrive_intact() {
    let mut random = fastrand::Rng::with_seed(1);
    let large: bytes::Bytes = (0..3_000_000).map(|_| random.u8(..)).collect();
    for wire in [Wire::Tls, Wire::TlsH1] {
        let mock = Mock::answering(wire, |call| MockReply::ok(call.body.clone())).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let reply = gateway.client(way, &mock).post("/", large.clone()).await;
            assert!(reply.body == large, "{way:?} to {wire:?} gave {} bytes", reply.body.len());
        }
    }
}

#[tokio::test]
async fn a_reply_that_is_cut_off_does_not_look_whole() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let (mock, mut feeds) = fed_mock(wire).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let mut reply = gateway.client(way, &mock).get("/").open().await;
            let feed = feeds.recv().await.unwrap();
            feed.send("half");
            reply.read_until("half").await;
            feed.cut();
            assert!(reply.finish().await.is_err(), "{way:?} to {wire:?}");
        }
    }
}

#[tokio::test]
async fn a_caller_who_leaves_a_stream_ends_it_upstream() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let (mock, mut feeds) = fed_mock(wire).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let client = gateway.client(way, &mock);
            drop(client.get("/events").open().await);
            let what = format!("the stream to end, by {way:?} to {wire:?}");
            with_timeout(&what, feeds.recv().await.unwrap().abandoned()).await;
        }
    }
}

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways() {
    let mock = Mock::streaming(Wire::Tls, async |request| {
        tokio::spawn(async {
            let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let (mut from, mut to) = tokio::io::split(socket);
            tokio::io::copy(&mut from, &mut to).await
        });
        MockReply::status(101).header("connection", "upgrade").header("upgrade", "websocket")
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;

    let mut socket = gateway.client(Way::Tunnel, &mock).raw().await.unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13";
    let request = format!("GET /chat HTTP/1.1\r\nHost: {}\r\n{upgrade}\r\n\r\n", mock.host());
    socket.request(request).await.assert_status(101);

    for message in ["ping.", "again."] {
        socket.send(message).await;
        assert_eq!(socket.read_until(".").await, message);
    }
    assert_eq!(mock.last().header("upgrade").unwrap(), "websocket");
}
