//! Who gets in, and where they may go. Every target is a server that the test started.

use crate::support::*;

async fn connect(gateway: &Gateway, target: &str) -> Reply {
    gateway.raw().await.ask(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n")).await
}

#[tokio::test]
async fn a_private_address_that_the_policy_does_not_name_is_refused() {
    let (named, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let gateway = Gateway::before(&named, "").await;

    for host in [other.host(), other.address.to_string()] {
        let client = gateway.proxy(Way::Proxy, &format!("http://{host}"));
        client.get("/").await.assert_refused(403, "denied_address");
        connect(&gateway, &host).await.assert_refused(403, "denied_address");
    }
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn unmatched_deny_refuses_hosts_of_no_provider() {
    let (named, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let deny = "{ unmatched: deny, server: { allow_private: [127.0.0.0/8] } }";
    let gateway = Gateway::start(&Policy::api(&named, "").with(deny)).await;

    gateway.client(Way::Proxy, &other).get("/").await.assert_refused(403, "denied");
    connect(&gateway, &other.host()).await.assert_refused(403, "denied");
    gateway.client(Way::Proxy, &named).get("/").await.assert_ok();
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn the_gateway_never_proxies_to_its_own_ports() {
    let gateway = Gateway::start(&Policy::new("server: { allow_private: [127.0.0.0/8] }")).await;

    for own in [gateway.address, gateway.admin_address] {
        gateway
            .proxy(Way::Proxy, &format!("http://{own}"))
            .get("/healthz")
            .await
            .assert_status(403);
        connect(&gateway, &own.to_string()).await.assert_status(403);
    }
}

#[tokio::test]
async fn a_request_inside_a_tunnel_must_name_the_tunnels_host() {
    let (mock, other) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Tls).await);
    let gateway = Gateway::start(&Policy::api(&mock, "").provider("other", &other, "")).await;

    let reply = gateway.client(Way::Tunnel, &mock).get("/").header("host", other.host()).await;

    reply.assert_refused(400, "bad_request");
    assert_eq!((mock.count(), other.count()), (0, 0));
}

#[tokio::test]
async fn a_path_cannot_leave_its_base_url() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, &format!("base_url: {}", mock.url("/v2"))).await;

    for path in ["/../admin", "/a/../../admin", "/%2e%2E/admin", "/..%2Fadmin"] {
        let reply = gateway.api().get(path).await;
        assert!(matches!(reply.status, 400 | 404), "{path}: {reply:?}");
    }
    assert_eq!(mock.count(), 0);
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
    ] {
        let client = gateway.proxy(Way::Proxy, &format!("http://{host}:{}", mock.address.port()));
        client.get(path).await.assert_refused(429, "limit");
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn it_will_not_start_open_to_the_network() {
    for (server, words) in [
        ("server: { listen: '0.0.0.0:0' }", &["allow_from", "callers"][..]),
        ("server: { admin: '0.0.0.0:0' }", &["admin_token"]),
    ] {
        Setup::new(&Policy::new(server)).command(&["run"]).run().await.assert_failed(words);
    }
}

#[tokio::test]
async fn allow_from_decides_who_is_served() {
    let mock = Mock::ok(Wire::Plain).await;
    for (network, served) in [("192.0.2.0/24", false), ("127.0.0.0/8", true)] {
        let server = format!("server: {{ allow_from: [{network}] }}");
        let gateway = Gateway::start(&Policy::api(&mock, "").with(&server)).await;

        let reply = gateway.api().get("/").attempt().await;
        assert_eq!(reply.is_ok_and(|reply| reply.status == 200), served);
        assert_eq!(mock.count(), usize::from(served));
    }
}

#[tokio::test]
async fn another_sites_page_is_not_served() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    for client in [gateway.api(), gateway.admin()] {
        client.get("/metrics").header("origin", "https://site.example").await.assert_status(403);
        client.get("/metrics").header("host", "site.example").await.assert_status(403);
    }
    assert_eq!(mock.count(), 0);

    let proxied = gateway.client(Way::Proxy, &mock).get("/");
    proxied.header("origin", "https://site.example").await.assert_ok();
}

#[tokio::test]
async fn a_malformed_request_gets_400_and_the_gateway_goes_on() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    for head in [
        "not http at all",
        "CONNECT  HTTP/1.1",
        "CONNECT localhost:99999 HTTP/1.1",
        "GET /api/ HTTP/1.1\r\nHost: localhost\r\nEgress-Max-Wait: soon",
        "POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1",
    ] {
        let reply = gateway.raw().await.ask(format!("{head}\r\n\r\n")).await;
        assert_eq!(reply.status, 400, "{head}");
    }
    gateway.api().get("/after").await.assert_ok();
    assert_eq!(mock.targets(), ["/after"]);
}
