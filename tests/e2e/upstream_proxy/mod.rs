//! `server.upstream_proxy`, through Squid.

mod squid;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Version;
use outpace_testkit::*;
use tokio::net::{TcpListener, TcpSocket};

use self::squid::{LOGIN, Squid};

fn through(squid: &Squid, login: &str, except: &str) -> String {
    let url = format!("http://{login}@{}", squid.address);
    format!("server: {{ upstream_proxy: {{ url: '{url}', except: [{except}] }} }}")
}

fn behind(mock: &Mock) -> String {
    format!("behind.test:{}", mock.address.port())
}

#[track_caller]
fn assert_no_password(text: &str, login: &str) {
    // Its start, which no padding or percent-encoding changes.
    let basic = &BASE64_STANDARD.encode(login)[..16];
    assert!(
        !text.contains("@nted") && !text.contains("planted") && !text.contains(basic),
        "{text}"
    );
}

#[tokio::test]
async fn calls_to_each_provider_share_a_tunnel_and_meet_their_limits() {
    let (h2, h1) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::TlsH1).await);
    let squid = Squid::start("").await;
    let policy = Policy::api(&h2, "limits: { hour: { rate: 4, per: 1h } }");
    let policy = policy.provider("old", &h1, "").with(&through(&squid, LOGIN, ""));
    let mut gateway = Gateway::start(&policy).await;

    for way in Way::ALL {
        gateway.client(way, &h2).post("/new", "text").await.assert_ok();
        gateway.base_url("old").post("/old", "text").await.assert_ok();
    }
    gateway.api().get("/").await.assert_refused(429, "limit");
    gateway.kill().await;

    assert_eq!([h2.targets(), h1.targets()], [["/new"; 4], ["/old"; 4]]);
    assert_eq!((h2.last().version, h1.last().version), (Version::HTTP_2, Version::HTTP_11));
    assert_no_password(&format!("{:?}", [h2.arrivals(), h1.arrivals()]), LOGIN);
    squid.carried(&[&h2, &h1].map(|mock| format!("CONNECT {} 200", mock.host()))).await;
}

#[tokio::test]
async fn plain_http_needs_no_connect() {
    let (provider, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let squid = Squid::start("http_access deny CONNECT").await;
    let policy = Policy::api(&provider, "").with(&through(&squid, LOGIN, ""));
    let gateway = Gateway::start(&policy).await;
    let elsewhere = format!("http://{}", behind(&other));

    gateway.api().post("/a%2Fb?c=d", "text").await.assert_ok();
    gateway.proxy(Way::Proxy, &elsewhere).caller("orders", "own").get("/e").await.assert_ok();

    assert_eq!((&*provider.last().target, &*provider.last().body), ("/a%2Fb?c=d", &b"text"[..]));
    assert_eq!(
        (other.last().host, other.last().header("proxy-authorization")),
        (behind(&other), None)
    );
    let lines = [format!("POST {} 200", provider.url("/a%2Fb?")), format!("GET {elsewhere}/e 200")];
    squid.carried(&lines).await;
}

#[tokio::test]
async fn a_blind_tunnel_goes_through_and_loses_no_first_word() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = format!("behind.test:{}", server.local_addr().unwrap().port());
    let squid = Squid::start("").await;
    let gateway = Gateway::start(&Policy::new(&through(&squid, LOGIN, ""))).await;

    let mut near = gateway.raw().await;
    near.send(format!("CONNECT {target} HTTP/1.1\r\n\r\n")).await;
    let mut far = Raw(Box::new(with_timeout("Squid", server.accept()).await.unwrap().0));
    far.send("welcome.").await;

    near.reply().await.assert_ok();
    assert_eq!(near.read_until(".").await, "welcome.");
    near.send("thanks.").await;
    assert_eq!(far.read_until(".").await, "thanks.");
}

#[tokio::test]
async fn exceptions_go_directly_and_a_reload_changes_them() {
    let (near, far) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let squid = Squid::start("").await;
    let policy = Policy::api(&near, "").provider("far", &far, "");
    let excepting =
        |mock: &Mock| policy.clone().with(&through(&squid, LOGIN, &format!("'{}'", mock.host())));
    let gateway = Gateway::start(&excepting(&near)).await;
    let came_through = async || {
        gateway.api().get("/").await.assert_ok();
        gateway.base_url("far").get("/").await.assert_ok();
        [&near, &far].map(|mock| mock.last().header("via").is_some())
    };

    assert_eq!(came_through().await, [false, true]);
    gateway.rewrite(&excepting(&far));
    gateway.logged("reloaded the policy").await;
    assert_eq!(came_through().await, [true, false]);
}

#[tokio::test]
async fn a_certificate_is_verified_through_the_proxy() {
    let mock = Mock::ok(Wire::TlsMisnamed).await;
    let squid = Squid::start("").await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(&through(&squid, LOGIN, ""))).await;

    gateway.api().get("/").await.assert_refused(502, "upstream_tls");
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn the_proxys_refusals_are_named_and_its_password_shows_nowhere() {
    let (secure, plain) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Plain).await);
    let squid = Squid::start("http_access deny all").await;
    let policy = Policy::api(&secure, "limits: { hour: { rate: 1, per: 1h } }");
    let policy = policy.provider("plain", &plain, "");

    for (login, status, reason, word) in
        [(LOGIN, 403, "denied", "403"), ("gateway:implanted", 502, "upstream_proxy", "password")]
    {
        let setup = Setup::new(&policy.clone().with(&through(&squid, login, "")));
        let mut gateway = setup.args(&["--log-level", "trace", "--access-log", "-"]).start().await;
        let connect = format!("CONNECT {} HTTP/1.1\r\n\r\n", behind(&plain));
        for reply in [
            gateway.api().get("/").await,
            gateway.api().get("/the-first-spent-nothing").await,
            gateway.base_url("plain").get("/").await,
            gateway.raw().await.request(connect).await,
        ] {
            let reply = reply.assert_refused(status, reason);
            assert!(reply.text().contains("upstream proxy") && reply.text().contains(word));
            assert_no_password(&format!("{reply:?}"), login);
        }
        assert_no_password(&gateway.metrics().await.0, login);
        gateway.stop().await;
        assert_no_password(&gateway.log(), login);
    }
    assert_eq!((secure.count(), plain.count()), (0, 0));
}

#[tokio::test]
async fn a_caller_cannot_have_the_proxy_echo_its_password() {
    let mock = Mock::ok(Wire::Plain).await;
    let squid = Squid::start("").await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(&through(&squid, LOGIN, ""))).await;

    let reply = gateway.api().call("TRACE", "/").header("max-forwards", 0).await;

    assert_eq!(reply.text(), "ok");
    assert_no_password(&format!("{:?}", mock.last()), LOGIN);
}

#[tokio::test]
async fn a_proxy_that_is_down_or_cannot_connect_gives_502() {
    // Bound but not listening, so the port stays ours and refuses.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = socket.local_addr().unwrap();
    let squid = Squid::start("").await;

    for (proxy, reason) in [(closed, "connect_failed"), (squid.address, "upstream_proxy")] {
        for scheme in ["http", "https"] {
            let policy = format!(
                "server: {{ upstream_proxy: 'http://{LOGIN}@{proxy}' }}
providers: {{ api: {{ base_url: '{scheme}://{closed}' }} }}"
            );
            let gateway = Gateway::start(&Policy::new(&policy)).await;

            let reply = gateway.api().get("/").await.assert_refused(502, reason);
            assert!(reply.text().contains("through the upstream proxy"), "{reply:?}");
            assert_no_password(&reply.text(), LOGIN);
        }
    }
}

#[tokio::test]
async fn addresses_and_the_gateways_own_ports_are_still_ours_to_check() {
    let mock = Mock::ok(Wire::Plain).await;
    let squid = Squid::start("").await;
    let gateway = Gateway::start(&Policy::new(&through(&squid, LOGIN, ""))).await;
    let port = mock.address.port();

    for host in [
        mock.address.to_string(),
        format!("127.1:{port}"),
        format!("0x7f000001:{port}"),
        format!("localhost:{}", gateway.address.port()),
        format!("localhost:{}", gateway.admin_address.port()),
    ] {
        let client = gateway.proxy(Way::Proxy, &format!("http://{host}"));
        client.get("/healthz").await.assert_refused(403, "denied_address");
        let connect = format!("CONNECT {host} HTTP/1.1\r\n\r\n");
        gateway.raw().await.request(connect).await.assert_refused(403, "denied_address");
    }
    gateway.client(Way::Proxy, &mock).get("/by-name").await.assert_ok();
    squid.carried(&[format!("GET {} 200", mock.url("/by-name"))]).await;
}

#[tokio::test]
async fn a_mistake_in_the_url_is_named_without_the_password() {
    for (proxy, words) in [
        (format!("'socks5://{LOGIN}@proxy.example'"), "only an http:// proxy"),
        (format!("{{ url: 'http://{LOGIN}@proxy.example:port' }}"), "write it like"),
        (format!("{{ url: 'http://{LOGIN}@proxy.example', except: [a b] }}"), "`a b`"),
    ] {
        let setup = Setup::new(&Policy::new(&format!("server: {{ upstream_proxy: {proxy} }}")));
        let ran = setup.command(&["check"]).run().await.assert_failed(&["upstream_proxy", words]);
        assert_no_password(&ran.stderr, LOGIN);
    }
}
