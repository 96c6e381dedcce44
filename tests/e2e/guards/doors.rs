//! Who gets in, on either port.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::net::TcpSocket;

use super::*;

const CALLERS: &str = "callers: { orders: { password: its-own }, export: { password: another } }";
const TOKENS: &str = "server: { admin_token: the-full-token, admin_read_token: the-read-token }";
const OPEN_PATHS: [&str; 4] = ["/healthz", "/readyz", "/ca.pem", "/"];

#[tokio::test]
async fn with_callers_nothing_passes_without_a_password() {
    let (provider, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let policy = Policy::api(&provider, "").with(CALLERS).with(LOOPBACK_ALLOWED);
    let gateway = Gateway::start(&policy).await;
    let basic =
        |login: &str| format!("Proxy-Authorization: Basic {}", BASE64_STANDARD.encode(login));
    let mut lines = vec![("GET /api/".to_owned(), "localhost".to_owned())];
    for mock in [&provider, &other] {
        lines.push((format!("GET {}", mock.url("/")), mock.host()));
        lines.push((format!("CONNECT {}", mock.host()), mock.host()));
    }
    let ask = async |(line, host): &(String, String), login: &str| {
        gateway
            .raw()
            .await
            .request(format!("{line} HTTP/1.1\r\nHost: {host}\r\n{login}\r\n\r\n"))
            .await
    };

    for line in &lines {
        for login in [
            "Accept: */*",
            &basic("orders"),
            &basic("orders:"),
            &basic("orders:another"),
            &basic("nobody:its-own"),
            &basic("orders:its-own").replace("Proxy-", ""),
            "Proxy-Authorization: Basic !",
            "Egress-Caller: orders",
            "Egress-Caller: orders:another",
        ] {
            let reply = ask(line, login).await.assert_refused(407, "unauthenticated");
            assert!(reply.header("proxy-authenticate").unwrap().starts_with("Basic "));
        }
    }
    assert_eq!((provider.count(), other.count()), (0, 0));
    for line in &lines {
        ask(line, &basic("orders:its-own")).await.assert_ok();
    }
    ask(&lines[0], "Egress-Caller: orders:its-own").await.assert_ok();
}

#[tokio::test]
async fn a_password_is_checked_for_each_call_on_a_connection() {
    let mock = Mock::ok(Wire::Tls).await;
    let policy = Policy::api(&mock, "").with(CALLERS);
    let gateway = Gateway::start(&policy).await;
    let plain = gateway.api();
    let clients = Way::ALL.map(|way| gateway.client(way, &mock).caller("orders", "its-own"));

    plain.get("/").header("egress-caller", "orders:its-own").await.assert_ok();
    plain.get("/").await.assert_refused(407, "unauthenticated");
    for client in &clients {
        client.get("/").await.assert_ok();
    }
    reload(&gateway, &policy.with("callers: { orders: { password: changed } }")).await;
    for client in &clients {
        client.get("/").await.assert_refused(407, "unauthenticated");
    }
    assert_eq!(mock.count(), 5);
}

#[tokio::test]
async fn without_callers_a_name_is_only_a_label() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, "").await;

    for (index, way) in Way::ALL.into_iter().enumerate() {
        gateway.client(way, &mock).caller("orders", &index.to_string()).get("/").await.assert_ok();
    }
    gateway.metric_reaches("outpace_requests_total", &[("caller", "orders")], 4.0).await;
}

#[tokio::test]
async fn it_will_not_start_open_to_the_network() {
    let (listen, words) = ("server: { listen: '0.0.0.0:0' }", &["allow_from", "callers"][..]);
    for (server, words, lock) in [
        (listen, words, CALLERS),
        (listen, words, "server: { allow_from: [192.0.2.0/24] }"),
        ("server: { listen: '[::]:0' }", words, CALLERS),
        ("server: { admin: '0.0.0.0:0' }", &["admin_token"], TOKENS),
    ] {
        Setup::new(&Policy::new(server)).command(&["run"]).run().await.assert_failed(words);
        Setup::new(&Policy::new(server).with(lock)).command(&["check"]).run().await.assert_ok();
    }
    for empty in ["callers: {}", "server: { allow_from: [] }"] {
        let setup = Setup::new(&Policy::new(listen).with(empty));
        setup.command(&["check"]).run().await.assert_failed(&[]);
    }
}

#[tokio::test]
async fn allow_from_goes_by_the_peers_address_and_no_header_or_password() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "").with(CALLERS).with("server: { allow_from: [127.0.0.2] }");
    let gateway = Gateway::start(&policy).await;
    let ask_from = async |address: &str| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(address.parse().unwrap()).unwrap();
        let mut raw = Raw(Box::new(socket.connect(gateway.address).await.unwrap()));
        let claims = "X-Forwarded-For: 127.0.0.2\r\nEgress-Caller: orders:its-own";
        raw.request(format!("GET /api/ HTTP/1.1\r\nHost: localhost\r\n{claims}\r\n\r\n")).await
    };

    ask_from("127.0.0.1:0").await.assert_refused(403, "denied");
    connect(&gateway, &mock.host()).await.assert_refused(403, "denied");
    assert_eq!(mock.count(), 0);
    ask_from("127.0.0.2:0").await.assert_ok();
}

#[tokio::test]
async fn the_admin_port_needs_a_token_and_the_second_only_reads() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(TOKENS)).await;
    let admin = gateway.admin();
    let document = admin.get("/v1/openapi.json").key("the-read-token").await.assert_ok().json();

    for path in OPEN_PATHS {
        admin.get(path).await.assert_ok();
    }
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/pauses"));
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let call = || admin.call(&method.to_uppercase(), path);
            call().await.assert_status(401);
            call().key("the-full-toke").await.assert_status(401);
            let reader = call().key("the-read-token").await.status;
            let only_reads = method == "get" || path == "/v1/accounts/look-up";
            assert_eq!(reader == 403, !only_reads, "{method} {path}: {reader}");
            let full = call().key("the-full-token").await.status;
            assert!(![401, 403].contains(&full), "{method} {path}: {full}");
        }
    }
}

#[tokio::test]
async fn another_sites_page_is_not_served_even_with_a_password() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(CALLERS).with(TOKENS)).await;
    let (api, admin) = (gateway.api().caller("orders", "its-own"), gateway.admin());
    let mut doors = vec![(&api, "/"), (&admin, "/metrics")];
    doors.extend(OPEN_PATHS.map(|path| (&admin, path)));

    for (client, path) in doors {
        let call = || client.get(path).key("the-full-token").header("host", "gateway.example:81");
        for origin in ["https://site.example", "http://gateway.example:82", "null"] {
            call().header("origin", origin).await.assert_status(403);
        }
        let image = call().header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "image");
        image.await.assert_status(403);
        call().header("origin", "http://gateway.example:81").await.assert_ok();
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn without_a_password_the_gateway_answers_only_to_its_own_names() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "").with("server: { names: [gateway.example] }");
    let gateway = Gateway::start(&policy).await;
    let (api, admin) = (gateway.api(), gateway.admin());
    let mut doors = vec![(&api, "/"), (&admin, "/metrics")];
    doors.extend(OPEN_PATHS.map(|path| (&admin, path)));

    for (client, path) in doors {
        for host in ["site.example", "a.gateway.example", "127.0.0.1.site.example"] {
            let reply = client.get(path).header("host", host).await.assert_status(403);
            assert!(reply.text().contains("server.names"), "{reply:?}");
        }
        for host in ["192.0.2.1:81", "[::1]", "outpace:81", "Gateway.Example.:81"] {
            client.get(path).header("host", host).await.assert_ok();
        }
    }
    assert_eq!(mock.count(), 4);
}

#[tokio::test]
async fn a_proxied_request_may_come_from_any_page() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, "").await;

    for way in [Way::Proxy, Way::Tunnel, Way::TunnelH2] {
        let call = gateway.client(way, &mock).get("/").header("sec-fetch-site", "cross-site");
        call.header("origin", "https://site.example").await.assert_ok();
        assert_eq!(mock.last().header("origin").unwrap(), "https://site.example");
    }
}
