//! Where a call may go.

use http::Request;
use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::*;

/// Ways to write 127.0.0.1, none of which needs a name server.
const LOOPBACK: [&str; 8] = [
    "localhost",
    "LOCALHOST.",
    "127.0.0.1",
    "127.1",
    "2130706433",
    "0x7f.0.0.01",
    "[::ffff:127.0.0.1]",
    "0.0.0.0",
];

/// Neither a proxied request nor one in a tunnel gets to `host`.
async fn assert_unreachable(gateway: &Gateway, host: &str, reason: &str) {
    let client = gateway.proxy(Way::Proxy, &format!("http://{host}"));
    client.get("/").await.assert_refused(403, reason);
    let mut raw = gateway.raw().await;
    let mut reply = raw.request(format!("CONNECT {host} HTTP/1.1\r\n\r\n")).await;
    // A provider's tunnel is opened before anything is dialled.
    if reply.status == 200 {
        reply = raw.request(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
    }
    reply.assert_refused(403, reason);
}

#[tokio::test]
async fn a_private_address_is_refused_however_it_is_written() {
    let (other, ipv6) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::TlsIpv6).await);
    let gateway = Gateway::start(&Policy::new("")).await;

    for host in LOOPBACK {
        let host = format!("{host}:{}", other.address.port());
        assert_unreachable(&gateway, &host, "denied_address").await;
    }
    assert_unreachable(&gateway, &ipv6.host(), "denied_address").await;
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn only_the_exact_host_and_port_count_as_named() {
    let (named, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let by_port = format!("providers: {{ rest: {{ hosts: ['*:{}'] }} }}", other.address.port());

    for rest in ["", "providers: { rest: { hosts: ['*'] } }", &by_port] {
        let gateway = Gateway::start(&Policy::api(&named, "").with(rest)).await;
        gateway.client(Way::Proxy, &named).get("/").await.assert_ok();
        assert_unreachable(&gateway, &other.host(), "denied_address").await;
        assert_unreachable(&gateway, &named.address.to_string(), "denied_address").await;
    }
    assert_eq!((named.count(), other.count()), (3, 0));
}

#[tokio::test]
async fn a_host_named_for_one_caller_is_not_named_for_another() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "callers: [orders]").await;

    assert_unreachable(&gateway, &mock.host(), "denied_address").await;
    gateway.api().get("/").await.assert_refused(404, "not_found");
    gateway.client(Way::Proxy, &mock).caller("orders", "").get("/own").await.assert_ok();
    assert_eq!(mock.targets(), ["/own"]);
}

#[tokio::test]
async fn allow_private_is_held_against_the_address_of_each_call() {
    let mock = Mock::ok(Wire::Plain).await;
    let allowing = |network| Policy::new(&format!("server: {{ allow_private: [{network}] }}"));
    let gateway = Gateway::start(&allowing("127.0.0.1")).await;
    for way in [Way::Proxy, Way::Tunnel] {
        gateway.client(way, &mock).get("/").await.assert_ok();
    }

    // The name is now in the resolver's cache, and a connection to it in the pool.
    reload(&gateway, &allowing("127.0.0.2")).await;

    assert_unreachable(&gateway, &mock.host(), "denied_address").await;
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let inside = Mock::ok(Wire::Plain).await;
    let location = inside.url("/");
    let redirect = move |_: &Arrival| MockReply::status(302).header("location", &location);
    let mock = Mock::answering(Wire::Plain, redirect).await;
    let gateway = Gateway::before(&mock, "").await;

    let reply = gateway.api().get("/").await.assert_status(302);
    assert_eq!((reply.header("location").unwrap(), inside.count()), (inside.url("/"), 0));
}

#[tokio::test]
async fn the_gateway_never_proxies_to_its_own_ports() {
    let open = Policy::new("server: { allow_private: [127.0.0.0/8, 0.0.0.0] }");
    let gateway = Gateway::start(&open).await;

    for own in [gateway.address, gateway.admin_address] {
        for host in LOOPBACK {
            assert_unreachable(&gateway, &format!("{host}:{}", own.port()), "denied_address").await;
        }
        let named = format!("providers: {{ api: {{ base_url: 'http://{own}' }} }}");
        reload(&gateway, &open.clone().with(&named)).await;
        let reply = gateway.api().get("/healthz").await.assert_refused(403, "denied_address");
        assert!(reply.text().contains("own port"), "{reply:?}");
    }
}

#[tokio::test]
async fn a_providers_address_gets_round_its_limit_unless_unmatched_is_deny() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy =
        Policy::api(&mock, "limits: { hour: { rate: 1, per: 1h } }").with(LOOPBACK_ALLOWED);
    let gateway = Gateway::start(&policy).await;
    gateway.api().get("/").await.assert_ok();
    let by_address = gateway.proxy(Way::Proxy, &format!("http://{}", mock.address));
    by_address.get("/").await.assert_ok();

    reload(&gateway, &policy.with("unmatched: deny")).await;

    assert_unreachable(&gateway, &mock.address.to_string(), "denied").await;
    gateway.client(Way::Proxy, &mock).get("/").await.assert_refused(429, "limit");
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn a_host_header_cannot_differ_from_the_url() {
    let (mock, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let gateway = Gateway::start(&Policy::api(&mock, "").with(LOOPBACK_ALLOWED)).await;

    let call = gateway.client(Way::Proxy, &other).get("/").header("host", mock.host());
    call.await.assert_refused(400, "bad_request");
    assert_eq!((mock.count(), other.count()), (0, 0));
}

#[tokio::test]
async fn a_request_inside_a_tunnel_must_name_the_tunnels_host_and_port() {
    let (mock, other) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Tls).await);
    let gateway = Gateway::start(&Policy::api(&mock, "").provider("other", &other, "")).await;
    let stream = gateway.client(Way::TunnelH2, &mock).raw().await.unwrap().0;
    let h2 = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut h2, driver) = h2.await.unwrap();
    tokio::spawn(driver);
    let mut status_by_h2 = async |host: &str| {
        let request = Request::get(format!("https://{host}/")).body(Empty::<&[u8]>::new());
        h2.send_request(request.unwrap()).await.unwrap().status()
    };

    for host in [other.host(), mock.address.to_string()] {
        for line in ["GET /".into(), format!("GET https://{host}/"), format!("CONNECT {host}")] {
            let mut raw = gateway.client(Way::Tunnel, &mock).raw().await.unwrap();
            let reply = raw.request(format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
            reply.assert_refused(400, "bad_request");
        }
        assert_eq!(status_by_h2(&host).await, 400);
    }
    assert_eq!((mock.count(), other.count()), (0, 0));
    assert_eq!(status_by_h2(&mock.host().to_uppercase()).await, 200);
}

#[tokio::test]
async fn a_path_cannot_leave_its_base_url() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, &format!("base_url: {}", mock.url("/v2"))).await;

    for path in [
        "/../admin",
        "/a/../../admin",
        "/%2e%2E/admin",
        "/..%2Fadmin",
        "/%252e%252e/admin",
        "/..%5Cadmin",
        "/..;/admin",
        "/..?a",
    ] {
        gateway.api().get(path).await.assert_refused(400, "bad_request");
    }
    gateway.api().get("/a/../b?up=../..").await.assert_ok();
    assert_eq!(mock.targets(), ["/v2/a/../b?up=../.."]);
}

#[tokio::test]
async fn other_spellings_of_a_host_or_path_meet_the_same_limit() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = "
        routes: { search: { match: 'GET /search/**' } }
        limits: { searches: { rate: 1, per: 1h, routes: [search] } }";
    let gateway = Gateway::before(&mock, provider).await;
    gateway.api().get("/search/a").await.assert_ok();

    for (host, path) in [
        ("LocalHost", "/search/a"),
        ("localhost.", "/search/a"),
        ("localhost", "/%73earch/a"),
        ("localhost", "/other/../search/a"),
        ("localhost", "/other/%2e%2E/./search/a"),
    ] {
        for way in [Way::Proxy, Way::Tunnel, Way::BaseUrl] {
            let root = format!("http://{host}:{}", mock.address.port());
            let client =
                if way == Way::BaseUrl { gateway.api() } else { gateway.proxy(way, &root) };
            client.get(path).await.assert_refused(429, "limit");
        }
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_throttled_call_is_never_given_another_key() {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/throttled" => MockReply::status(429).header("retry-after", 3600),
        _ => MockReply::ok("ok"),
    })
    .await;
    let provider = "
        account: { header: Authorization }
        accounts: { main: { keys: [first-key, second-key] }, spare: { keys: [third-key] } }
        retry: { attempts: 3 }";
    let gateway = Gateway::before(&mock, provider).await;

    gateway.api().get("/throttled").key("first-key").await.assert_status(429);
    for key in ["first-key", "second-key"] {
        gateway.api().get("/").key(key).await.assert_refused(429, "paused");
    }
    assert_eq!(
        (mock.count(), mock.last().header("authorization").unwrap()),
        (1, "Bearer first-key".into())
    );
}
