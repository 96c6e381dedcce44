//! A request whose end two readers could see differently goes nowhere.

use tokio::net::TcpListener;

use super::*;

#[tokio::test]
async fn ambiguous_framing_is_refused_and_what_follows_is_not_read_as_a_request() {
    let mock = Mock::ok(Wire::TlsH1).await;
    let gateway = Gateway::before(&mock, "").await;
    let (host, url) = (mock.host(), mock.url("/"));

    for (way, target) in [(Way::BaseUrl, "/api/"), (Way::Proxy, &url), (Way::Tunnel, "/")] {
        let next = format!("GET {target}next HTTP/1.1\r\nHost: {host}\r\n\r\n");
        for (version, framing) in [
            ("1.1", "Content-Length: 5\r\nTransfer-Encoding: chunked"),
            ("1.1", "transfer-encoding: chunked\r\ncontent-length: 0"),
            ("1.1", "Content-Length: 5\r\nContent-Length: 0"),
            ("1.1", "Content-Length: 5\r\nContent-Length: 5"),
            ("1.1", "Content-Length: 5, 5"),
            ("1.1", "Content-Length: +5"),
            ("1.1", "Content-Length: 0x5"),
            ("1.1", "Content-Length: 18446744073709551621"),
            ("1.1", "Content-Length:"),
            ("1.1", "Transfer-Encoding: identity"),
            ("1.1", "Transfer-Encoding: gzip, chunked"),
            ("1.1", "Transfer-Encoding: chunked, gzip"),
            ("1.1", "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked"),
            ("1.1", "Transfer-Encoding : chunked"),
            ("1.1", "Transfer-Encoding:\r\n chunked"),
            ("1.1", "Accept: a\rTransfer-Encoding: chunked"),
            ("1.0", "Transfer-Encoding: chunked\r\nConnection: keep-alive"),
        ] {
            let mut raw = gateway.client(way, &mock).raw().await.unwrap();
            let head = format!("POST {target} HTTP/{version}\r\nHost: {host}\r\n{framing}\r\n\r\n");
            let reply = raw.request(format!("{head}0\r\n\r\n{next}")).await;

            assert_eq!(reply.status, 400, "{framing:?} by {way:?}");
            reply.assert_refused(400, "bad_request");
            assert_eq!(raw.rest().await, "", "{framing:?} by {way:?}");
        }
    }
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn a_body_stays_a_body_whatever_connection_lists() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    let body = "GET /inside HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let length = body.len();

    for rest in [
        format!("Connection: content-length\r\nContent-Length: {length}\r\n\r\n{body}"),
        format!(
            "Connection: transfer-encoding\r\nTransfer-Encoding: Chunked\r\n\r\n{length:x}\r\n{body}\r\n0\r\n\r\n"
        ),
    ] {
        let request = format!("GET /api/outer HTTP/1.1\r\nHost: localhost\r\n{rest}");
        gateway.raw().await.request(request).await.assert_ok();
        assert_eq!(mock.last().body, body);
    }
    assert_eq!(mock.targets(), ["/outer"; 2]);
}

#[tokio::test]
async fn a_body_with_a_broken_chunk_never_arrives_as_whole() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    let head = "POST /api/ HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n";

    for chunk in ["2\r\ntoo long\r\n", "zz\r\nab\r\n", "10000000000000002\r\nab\r\n", "2\nab\r\n"] {
        let mut raw = gateway.raw().await;
        raw.send(format!("{head}2\r\nok\r\n{chunk}0\r\n\r\n")).await;
        let reply = raw.rest().await;
        assert!(!reply.contains("HTTP/1.1 200"), "{chunk:?}: {reply}");
    }
    assert!(mock.arrivals().iter().all(|call| call.body.is_empty()));
}

#[tokio::test]
async fn a_reply_with_both_framings_is_passed_on_with_one() {
    let provider = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = provider.local_addr().unwrap();
    let policy = format!("providers: {{ api: {{ base_url: 'http://{address}' }} }}");
    let gateway = Gateway::start(&Policy::new(&policy)).await;

    let call = gateway.api().get("/").spawn();
    let mut far = Raw(Box::new(with_timeout("the call", provider.accept()).await.unwrap().0));
    far.read_until("\r\n\r\n").await;
    let head = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n";
    far.send(format!("{head}5\r\nwhole\r\n0\r\n\r\n")).await;

    let reply = call.await.unwrap();
    assert_eq!((&*reply.text(), reply.header("content-length")), ("whole", None));
}

#[tokio::test]
async fn a_malformed_request_gets_400_and_the_gateway_goes_on() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    for head in [
        "not http at all",
        "CONNECT  HTTP/1.1",
        "CONNECT localhost:99999 HTTP/1.1",
        "GET /api/ HTTP/1.1\r\nHost: localhost\r\nHost: other",
        "GET /api/ HTTP/1.1\r\nHost: localhost\r\nEgress-Max-Wait: soon",
        "POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1",
    ] {
        let reply = gateway.raw().await.request(format!("{head}\r\n\r\n")).await;
        assert_eq!(reply.status, 400, "{head}");
    }
    gateway.api().get("/after").await.assert_ok();
    assert_eq!(mock.targets(), ["/after"]);
}
