//! Targets with bytes that URLs should not have, as the policy, the cache and deferred calls see them.

use super::*;

async fn get(gateway: &Gateway, target: &str, more: &str) -> Reply {
    gateway
        .raw()
        .await
        .request(format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n{more}\r\n"))
        .await
}

#[tokio::test]
async fn the_policy_reads_a_byte_and_its_percent_encoding_as_one_value() {
    let provider = Faulty::start(Wire::Plain, |_| (Faulty::OK.into(), Then::NextCall)).await;
    let keys = "account: { query: key }, limits: { hour: { rate: 1, per: 1h } }";
    let gateway = Gateway::start(&provider_at(&provider.url(), keys)).await;

    get(&gateway, r#"/api/?key="a""#, "").await.assert_ok();
    get(&gateway, "/api/?key=%22a%22", "").await.assert_refused(429, "limit");
    get(&gateway, "/api/?key=<a>", "").await.assert_ok();
}

#[tokio::test]
async fn the_cache_and_a_deferred_call_keep_the_target_as_it_was_sent() {
    let provider = Faulty::start(Wire::TlsH1, |target| {
        let head = format!(
            "HTTP/1.1 200 OK\r\nCache-Control: max-age=3600\r\nContent-Length: {}",
            target.len()
        );
        (format!("{head}\r\n\r\n{target}").into(), Then::NextCall)
    })
    .await;
    let policy = provider_at(&provider.url(), "cache: true, defer: true");
    let gateway =
        Gateway::start(&policy.with("server: { secret: a secret for the deferred calls }")).await;
    let targets = [r#"/?q="a""#, "/?q=%22a%22", "/?q=\u{f722}a\u{f722}", "/<later>"];

    for target in targets[..3].iter().cycle().take(6) {
        assert_eq!(get(&gateway, &format!("/api{target}"), "").await.text(), *target);
    }
    get(&gateway, "/api/<later>", "Egress-Defer: 3600\r\n").await.assert_status(202);

    eventually("the deferred call", async || provider.targets().len() == 4).await;
    assert_eq!(provider.targets(), targets);
}

#[tokio::test]
async fn a_byte_that_could_end_the_target_is_refused() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;

    for byte in ['\0', '\t', '\n', '\x0b', '\x0c', '\r', '\x1c', '\x1f', ' '] {
        get(&gateway, &format!("/api/<a{byte}b"), "").await.assert_refused(400, "bad_request");
    }
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn a_url_may_spell_its_host_otherwise_than_host_does() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "").await;
    let (url, host) = (mock.url("/a").replace("localhost", "LocalHost"), mock.host());

    gateway
        .raw()
        .await
        .request(format!("GET {url} HTTP/1.1\r\nHost: {host}\r\n\r\n"))
        .await
        .assert_ok();

    assert_eq!((mock.last().target, mock.last().host), ("/a".into(), host));
}
