//! Three ways in, one port.

use http::Version;
use outpace_testkit::*;
use serde_json::json;

#[tokio::test]
async fn a_call_and_its_reply_pass_unchanged_by_every_way() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let mock = Mock::answering(wire, |_| {
            MockReply::status(201)
                .header("set-cookie", "a=1")
                .header("set-cookie", "b=2")
                .body("made")
        })
        .await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let target = "/a%2Fb/c%7e?x=1+2&y=%20&x";
            let call = gateway.client(way, &mock).post(target, "text").key("k").header("x-own", 1);
            let reply = call.await.assert_status(201);

            let call = mock.last();
            assert_eq!((call.method.as_str(), &*call.target), ("POST", target), "{way:?}");
            assert_eq!((&call.host, &call.body), (&mock.host(), &"text".into()), "{way:?}");
            assert_eq!(call.header("authorization").unwrap(), "Bearer k");
            assert_eq!(call.header("x-own").unwrap(), "1");
            assert_eq!(reply.text(), "made");
            assert_eq!(reply.headers.get_all("set-cookie").iter().count(), 2);
            assert_eq!(reply.version == Version::HTTP_2, way == Way::TunnelH2);
        }
        assert_eq!(mock.count(), Way::ALL.len());
    }
}

#[tokio::test]
async fn plaintext_inside_a_tunnel_meets_the_policy() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { hour: { rate: 1, per: 1h } }").await;
    let client = gateway.client(Way::Tunnel, &mock);

    client.get("/one").await.assert_ok();
    client.get("/two").await.assert_refused(429, "limit");
    assert_eq!(mock.targets(), ["/one"]);
}

#[tokio::test]
async fn a_tunnel_to_an_ip_address_is_intercepted() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, &format!("hosts: ['{}']", mock.address)).await;

    gateway.proxy(Way::Tunnel, &format!("https://{}", mock.address)).get("/").await.assert_ok();
    assert_eq!(mock.last().host, mock.address.to_string());
}

#[tokio::test]
async fn hosts_of_no_provider_pass_untouched() {
    let (secure, plain) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Plain).await);
    let policy = Policy::new("server: { allow_private: [127.0.0.0/8, '::1/128'] }");
    let gateway = Gateway::start(&policy).await;

    // Only the mock's own certificate is trusted, so the tunnel must be blind.
    let blind = gateway.client(Way::TunnelH2, &secure).trusting_mocks().get("/").await.assert_ok();
    let relayed = gateway.client(Way::Proxy, &plain).get("/path").await.assert_ok();

    assert_eq!(plain.targets(), ["/path"]);
    assert_eq!((blind.header("ratelimit"), relayed.header("ratelimit")), (None, None));
}

#[tokio::test]
async fn connect_is_taken_as_old_clients_send_it_and_after_another_request() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    let (host, mut raw) = (mock.host(), gateway.raw().await);

    raw.request(format!("GET http://{host} HTTP/1.1\r\nHost: {host}\r\n\r\n")).await.assert_ok();
    let inner = format!("GET /inside HTTP/1.1\r\nHost: {host}\r\n\r\n");
    raw.request(format!("CONNECT {host} HTTP/1.0\r\n\r\n{inner}")).await.assert_ok();

    assert_eq!(raw.reply().await.assert_ok().text(), "ok");
    assert_eq!(mock.targets(), ["/", "/inside"]);
}

#[tokio::test]
async fn a_base_url_keeps_its_path_and_links_stay_on_the_gateway() {
    let mock = Mock::answering(Wire::Tls, |call| {
        let root = format!("https://{}", call.host);
        MockReply::status(302)
            .header("location", format!("{root}/v2/moved?a=1"))
            .header("link", format!("<{root}/v2/items?page=2>; rel=next, <{root}/v20>; rel=help"))
    })
    .await;
    let gateway = Gateway::before(&mock, &format!("base_url: {}", mock.url("/v2"))).await;

    let reply = gateway.api().get("/items?page=1").await.assert_status(302);

    let (here, outside) = (format!("http://{}/api", gateway.address), mock.url("/v20"));
    assert_eq!(mock.targets(), ["/v2/items?page=1"]);
    assert_eq!(reply.header("location").unwrap(), format!("{here}/moved?a=1"));
    let links = format!("<{here}/items?page=2>; rel=next, <{outside}>; rel=help");
    assert_eq!(reply.header("link").unwrap(), links);
}

#[tokio::test]
async fn an_unknown_base_url_is_not_found() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    gateway.base_url("apis").get("/items").await.assert_refused(404, "not_found");
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn a_plain_call_to_an_https_provider_goes_upstream_over_tls() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, "").await;

    let client = gateway.proxy(Way::Proxy, &format!("http://{}", mock.host()));
    client.post("/", "").json(json!({ "a": 1 })).await.assert_ok();
    assert_eq!(mock.last().body, r#"{"a":1}"#);
}

#[tokio::test]
async fn headers_for_the_gateway_never_go_upstream() {
    for wire in [Wire::Tls, Wire::TlsH1] {
        let mock = Mock::ok(wire).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let mut call = gateway.client(way, &mock).caller("orders", "word").get("/").no_wait();
            call = call.header("egress-priority", "low").header("egress-unknown", 1);
            call = match way {
                Way::Tunnel | Way::TunnelH2 => call.header("proxy-authorization", "Basic YTpi"),
                _ => call.header("connection", "x-hop").header("x-hop", 1),
            };
            call.await.assert_ok();

            for name in mock.last().headers.keys().map(|name| name.as_str()) {
                let ours = ["egress-", "proxy-", "x-hop"].iter().any(|ours| name.starts_with(ours));
                assert!(!ours, "{name} went upstream by {way:?}");
            }
        }
    }
}

#[tokio::test]
async fn cookies_split_by_h2_are_joined_for_http_1() {
    let mock = Mock::ok(Wire::TlsH1).await;
    let gateway = Gateway::before(&mock, "").await;

    let call = gateway.client(Way::TunnelH2, &mock).get("/");
    call.header("cookie", "a=1").header("cookie", "b=2").await.assert_ok();
    assert_eq!(mock.last().header("cookie").unwrap(), "a=1; b=2");
}

#[tokio::test]
async fn replies_without_a_body_keep_the_connection_usable() {
    let mock = Mock::answering(Wire::TlsH1, |call| match call.path() {
        "/empty" => MockReply::status(204),
        _ => MockReply::ok("twelve bytes"),
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;

    for way in Way::ALL {
        let client = gateway.client(way, &mock);
        assert_eq!(client.call("HEAD", "/").await.number("content-length"), 12);
        client.call("DELETE", "/empty").await.assert_status(204);
        assert_eq!(client.get("/").await.text(), "twelve bytes");
    }
}
