//! `server.tls`: real clients and the gateway's own commands on ports that speak TLS.

use outpace_testkit::tls::{Authority, MOCK_CA};

use super::*;

const TLS: &str = "server: { tls: { cert: cert.pem, key: key.pem } }";

/// Its certificate is signed by itself, as `openssl req -x509` makes one, and is for `localhost` alone.
async fn start_with_tls(policy: Policy) -> Gateway {
    let (policy, key) = (policy.with(TLS), "ec_paramgen_curve:P-256");
    let setup = Setup::new(&policy);
    let make = format!(
        "req -x509 -newkey ec -pkeyopt {key} -nodes -subj /CN=gw -keyout key.pem -out cert.pem"
    );
    let openssl = Program::new("openssl")
        .args(make.split(' '))
        .args(["-addext", "subjectAltName=DNS:localhost"]);
    openssl.dir(setup.path("")).run().await.assert_ok();
    let gateway = setup.start().await;
    let ports =
        format!("server: {{ listen: '{}', admin: '{}' }}", gateway.address, gateway.admin_address);
    fs::write(gateway.path("fixed.yaml"), policy.with(&ports).text()).unwrap();
    fs::create_dir(gateway.path("it's my home")).unwrap();
    gateway
}

#[tokio::test]
async fn curl_python_and_node_use_it_as_a_proxy_and_as_a_base_url() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = start_with_tls(Policy::api(&mock, "credential: real").with(CALLERS)).await;
    let base_url = format!("https://localhost:{}/api/", gateway.address.port());
    let curl =
        format!(r#"{CURL} --proxy-cacert "$SSL_CERT_FILE" -H "Authorization: Bearer $API_KEY""#);

    for client in [curl, python("requests"), python("httpx"), node("undici")] {
        let by_proxy = shell(
            &gateway,
            &format!("{AS_CALLER} --no-proxy ''"),
            &format!("{client} {}", mock.url("/")),
        );
        let by_base_url = shell(
            &gateway,
            &format!("{AS_CALLER} --no-proxy localhost"),
            &format!("{client} {base_url}"),
        );
        for program in [by_proxy, by_base_url.env("API_KEY", "orders:open-sesame")] {
            assert_eq!(program.run().await.assert_ok().stdout, "ok", "{client}");
            assert_eq!(mock.last().header("authorization").unwrap(), "Bearer real");
        }
    }
    assert!(gateway.api().get("/").await.assert_status(400).text().contains("https://"));
}

#[tokio::test]
async fn the_commands_follow() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = start_with_tls(Policy::api(&mock, "")).await;
    let [proxy, admin] = [gateway.address, gateway.admin_address]
        .map(|it| format!("https://localhost:{}", it.port()));

    gateway
        .command(&["pause", "api", "--reason", "by TLS", "--config", "fixed.yaml"])
        .run()
        .await
        .assert_ok();
    let remote = || gateway.command(&["status", "--admin", &admin]);
    assert!(remote().env("SSL_CERT_FILE", "cert.pem").run().await.stdout.contains("by TLS"));
    remote().run().await.assert_failed(&["SSL_CERT_FILE"]);
    gateway.operate(&["status"]).run().await.assert_failed(&["https://"]);
    let env = gateway.command(&[
        "env",
        "--json",
        "--dir",
        "trust",
        "--gateway",
        &proxy,
        "--admin",
        &admin,
    ]);
    assert_eq!(
        env.env("SSL_CERT_FILE", "cert.pem").run().await.assert_ok().json()["HTTPS_PROXY"],
        proxy
    );
}

#[tokio::test]
async fn a_new_certificate_is_used_and_a_broken_one_is_not() {
    let mock =
        Mock::answering(Wire::Tls, |_| MockReply::status(302).header("location", "/next")).await;
    let gateway = start_with_tls(Policy::api(&mock, "")).await;
    let root = format!("https://localhost:{}/api", gateway.address.port());
    let client = || Client::new(Way::BaseUrl, gateway.address, &root);
    assert!(client().get("/").attempt().await.is_err());

    let (cert, key) = MOCK_CA.leaf(&["localhost"]);
    fs::write(gateway.path("key.pem"), key.serialize_pem()).unwrap();
    fs::write(gateway.path("cert.pem"), cert.pem()).unwrap();
    gateway.logged("reloaded the certificate").await;
    fs::write(gateway.path("cert.pem"), Authority::new("Another").pem()).unwrap();
    gateway.logged("does not belong to").await;

    assert_eq!(client().get("/").await.header("location").unwrap(), format!("{root}/next"));
}

#[tokio::test]
async fn links_keep_https_behind_a_terminator_in_allow_from() {
    let mock =
        Mock::answering(Wire::Tls, |_| MockReply::ok("").header("link", "</next>; rel=next")).await;
    for (server, scheme) in [("{ allow_from: [127.0.0.1] }", "https"), ("{}", "http")] {
        let gateway =
            Gateway::start(&Policy::api(&mock, "defer: true").with(&format!("server: {server}")))
                .await;
        let call = || gateway.api().get("/").header("x-forwarded-proto", "HTTPS, http");
        let link = format!("<{scheme}://{}/api/next>; rel=next", gateway.address);

        assert_eq!(call().await.header("link").unwrap(), link);
        let reply =
            call().header("egress-defer", 60).await.header("location").unwrap() + "/response";
        eventually("the stored link", async || {
            gateway.api().get(&reply).await.header("link") == Some(link.clone())
        })
        .await;
    }
}
