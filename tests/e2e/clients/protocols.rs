//! What goes beyond a request and its reply.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Echoes each message. A method named `Fail` then ends in an error, and `Missing` is not there.
async fn grpc_echo(request: Request<Incoming>) -> MockReply {
    let answer = MockReply::status(200).header("content-type", "application/grpc");
    let status = match request.uri().path() {
        "/test.Echo/Missing" => return answer.header("grpc-status", 12),
        "/test.Echo/Fail" => "9",
        _ => "0",
    };
    let (feed, body) = Body::fed();
    tokio::spawn(async move {
        let mut messages = request.into_body();
        while let Some(Ok(frame)) = messages.frame().await {
            feed.send(frame.into_data().unwrap_or_default());
        }
        let mut trailers = HeaderMap::new();
        for (name, value) in [("grpc-status", status), ("grpc-message", "done"), ("x-own", "2")] {
            trailers.insert(name, value.parse().unwrap());
        }
        feed.end_with_trailers(trailers);
    });
    answer.stream(body)
}

#[tokio::test]
async fn grpc_streams_both_ways_and_gets_its_trailers_or_a_status_for_a_refusal() {
    let mock = Mock::streaming(Wire::Tls, grpc_echo).await;
    let gateway = start(allowing(3, &mock).with(CALLERS)).await;
    let call = async |method: &str| {
        let script = format!("{} {} /test.Echo/{method}", python("grpc"), mock.host());
        shell(&gateway, AS_CALLER, &script).run().await.assert_ok().stdout
    };

    assert_eq!(call("Talk").await, "one.\ntwo.\nOK \nx-own: 2\n");
    assert_eq!(call("Fail").await, "one.\ntwo.\nFAILED_PRECONDITION done\nx-own: 2\n");
    assert!(call("Missing").await.starts_with("UNIMPLEMENTED"));
    let refused = call("Talk").await;

    assert!(refused.starts_with("RESOURCE_EXHAUSTED"), "{refused}");
    assert!(refused.contains("\nretry-after: "), "{refused}");
    assert_readable(&refused);
    assert_eq!((mock.count(), mock.last().header("te").unwrap()), (3, "trailers".into()));
}

/// Echoes frames of under 126 bytes, up to and including the one that closes.
async fn websocket_echo(request: Request<Incoming>) -> MockReply {
    const SALT: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
    const CLOSE: u8 = 0x88;
    let key = [request.headers()["sec-websocket-key"].as_bytes(), SALT].concat();
    tokio::spawn(async {
        let mut socket = TokioIo::new(hyper::upgrade::on(request).await?);
        let mut head = [0; 6];
        while head[0] != CLOSE {
            socket.read_exact(&mut head).await?;
            let mut payload = vec![0; usize::from(head[1] & 0x7f)];
            socket.read_exact(&mut payload).await?;
            payload.iter_mut().zip(head[2..].iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
            socket.write_all(&[&[head[0], head[1] & 0x7f], &payload[..]].concat()).await?;
            socket.flush().await?;
        }
        anyhow::Ok(())
    });
    let accept = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &key));
    let answer =
        MockReply::status(101).header("connection", "upgrade").header("upgrade", "websocket");
    answer.header("sec-websocket-accept", accept)
}

#[tokio::test]
async fn a_websocket_is_one_call() {
    for wire in [Wire::Tls, Wire::Plain] {
        let mock = Mock::streaming(wire, websocket_echo).await;
        let gateway = start(allowing(2, &mock).with(CALLERS)).await;
        let url = mock.url("/chat").replacen("http", "ws", 1);
        let talk = |client| shell(&gateway, AS_CALLER, &format!("{client} {url}")).run();

        for client in [python("aiohttp"), node("undici")] {
            assert_eq!(talk(client).await.assert_ok().stdout, "one.two.", "{url}");
        }
        talk(python("aiohttp")).await.assert_failed(&["429"]);
        assert_eq!(mock.count(), 2);
    }
}

#[tokio::test]
async fn the_gateway_and_a_provider_may_be_ipv6_addresses() {
    let mock = Mock::ok(Wire::TlsIpv6).await;
    let gateway = start(allowing(5, &mock).with("server: { listen: '[::1]:0' }")).await;
    let url = mock.url("/");

    for client in [
        format!("{CURL} {url}"),
        format!("{CURL} http://{}/", mock.host()),
        format!("{CURL} --noproxy '*' http://{}/api/", gateway.address),
        format!("{} {url}", python("requests")),
        // Java 17 cannot start TLS with an IPv6 address.
        format!("{JAVA} http://{}/", mock.host()),
    ] {
        assert_eq!(shell(&gateway, "", &client).run().await.assert_ok().stdout, "ok", "{client}");
        assert_eq!(mock.last().host, format!("[::1]:{}", mock.address.port()));
    }
    shell(&gateway, "", &format!("{CURL} {url}")).run().await.assert_failed(&["429"]);
}

#[tokio::test]
async fn an_upload_that_expects_100_gets_it_and_is_not_sent_if_refused() {
    const SIZE: usize = 2_000_000;
    // Longer than the test's timeout, so that only a 100 starts the upload.
    const UPLOAD: &str = "--http1.1 --expect100-timeout 600 --header 'Expect: 100-continue' \
        --data-binary @upload --output /dev/null --write-out '%{http_code} %{size_upload}'";
    for wire in [Wire::Plain, Wire::TlsH1, Wire::Tls] {
        let mock = Mock::ok(wire).await;
        let gateway = start(allowing(2, &mock)).await;
        fs::write(gateway.path("upload"), vec![b'x'; SIZE]).unwrap();
        let ways = [mock.url("/"), format!("--noproxy '*' http://{}/api/", gateway.address)];
        let upload = |to| shell(&gateway, "", &format!("{CURL} {UPLOAD} {to}")).run();

        for to in &ways {
            assert_eq!(upload(to).await.stdout, format!("200 {SIZE}"), "{wire:?}");
            assert_eq!(mock.last().body.len(), SIZE);
        }
        for to in &ways {
            assert_eq!(upload(to).await.stdout, "429 0", "{wire:?}");
        }
    }
}

#[tokio::test]
async fn a_provider_on_http_1_can_turn_an_upload_down_before_it_is_sent() {
    let mock = Mock::streaming(Wire::TlsH1, async |_| MockReply::status(413)).await;
    let gateway = Gateway::before(&mock, "").await;

    let head = "PUT /api/ HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 9";
    gateway.raw().await.request(format!("{head}\r\n\r\n")).await.assert_status(413);
}

#[tokio::test]
async fn a_signed_request_arrives_as_it_would_without_the_gateway() {
    const TARGET: &str = "/a%2Fb/./c//%7e/../d%c3%a9;v=1?z=1+2&a=%20&a&b=%2f";
    // With the date given, the signature is the same each time.
    const SIGNED: &str = "--path-as-is --aws-sigv4 aws:amz:eu-west-1:s3 --user id:secret \
        --header 'X-Amz-Date: 20260101T000000Z' --header 'X-Amz-Meta-Note: two  spaces' \
        --header 'X-List: b' --header 'X-List: a' --header 'X-Empty;'";
    for (wire, version) in [
        (Wire::Tls, "--http2"),
        (Wire::Tls, "--http1.1"),
        (Wire::TlsH1, "--http2"),
        (Wire::Plain, ""),
    ] {
        let mock = Mock::ok(wire).await;
        let gateway = start(allowing(2, &mock)).await;
        let seen = async |flags: &str| {
            let curl = format!("{CURL} {version} {SIGNED} {flags} '{}'", mock.url(TARGET));
            shell(&gateway, "", &curl).run().await.assert_ok();
            let mut call = mock.last();
            // On h2 it is no header.
            call.headers.remove("host");
            (call.method, call.host, call.target, call.headers, call.body)
        };

        for method in ["", "--request PUT --data-binary text"] {
            let direct = seen(&format!("{method} --noproxy '*' --cacert mock-ca.pem")).await;
            assert_eq!(seen(method).await, direct, "{wire:?} {version}");
            assert_eq!(direct.2, TARGET);
            assert!(direct.3["authorization"].as_bytes().starts_with(b"AWS4-HMAC-SHA256 "));
        }
        gateway.api().post("/", "").await.assert_refused(429, "limit");
    }
}

#[tokio::test]
async fn curl_on_h2_gets_an_answer_that_comes_before_its_upload_has_ended() {
    let mock = Mock::streaming(Wire::Tls, async |_| MockReply::status(401).body("who?")).await;
    let gateway = start(allowing(3, &mock)).await;
    fs::write(gateway.path("upload"), vec![b' '; 2 << 20]).unwrap();
    let flags = "--http2 --silent --show-error --output /dev/null --write-out '%{http_code} '";
    let call = format!("curl {flags} --data-binary @upload {}", mock.url("/"));

    let ran = shell(&gateway, "", &format!("for _ in 1 2 3 4 5; do {call}; done")).run().await;

    assert_eq!(ran.assert_ok().stdout, "401 401 401 429 429 ");
}
