//! curl makes each call directly and by each way into the gateway. What the provider receives, and
//! what curl gets, must be the same.
//!
//! The provider is a scripted server, reached by itself or behind nginx. All that may differ is listed
//! here, and in "What the gateway changes" in docs/reference/clients.md.

mod cases;
mod curl;
mod server;

use self::cases::Case;
use self::curl::{Fields, Got};
use self::server::{Received, Server};
use super::*;

/// These belong to one connection, so no proxy passes them on.
const HOP_BY_HOP: [&str; 4] = ["connection", "keep-alive", "proxy-connection", "transfer-encoding"];
/// What the gateway adds to a reply.
const OURS: [&str; 8] = [
    "cache-status",
    "egress-request-id",
    "ratelimit",
    "ratelimit-policy",
    "ratelimit-limit",
    "ratelimit-remaining",
    "ratelimit-reset",
    "server-timing",
];

#[tokio::test]
async fn with_a_plain_server_that_misbehaves() {
    let server = Server::start(false).await;
    compare(&server, &format!("http://{}", server.address), false, cases::misbehaving()).await;
}

#[tokio::test]
async fn with_a_tls_server_that_misbehaves() {
    let server = Server::start(true).await;
    compare(&server, &format!("https://{}", server.address), false, cases::misbehaving()).await;
}

#[tokio::test]
async fn with_nginx_over_http1() {
    behind_nginx("").await;
}

#[tokio::test]
async fn with_nginx_over_h2() {
    behind_nginx("http2").await;
}

async fn behind_nginx(protocol: &str) {
    let server = Server::start(false).await;
    let pass = format!("proxy_pass http://{};", server.address);
    let directives = format!(
        "proxy_pass_header Date; proxy_set_header Host $http_host; proxy_buffering off;
        client_max_body_size 4m; underscores_in_headers on;
        location / {{ {pass} }}
        location /trailers {{ {pass} add_trailer X-Sum 42; }}
        location /refuse {{ return 403 early; }}"
    );
    let nginx = nginx(protocol, &directives).await;
    compare(
        &server,
        &format!("https://{}", nginx.address),
        protocol == "http2",
        cases::for_nginx(),
    )
    .await;
}

async fn compare(server: &Server, url: &str, provider_has_h2: bool, own_cases: Vec<Case>) {
    let gateway =
        Gateway::start(&provider_at(url, "limits: { hour: { rate: 100000, per: 1h } }")).await;
    let ways = Way::ALL.into_iter().filter(|way| *way != Way::TunnelH2 || url.starts_with("https"));

    for case in own_cases.into_iter().chain(cases::listed()).chain(cases::generated()) {
        let call = async |way| {
            server.expect(&case);
            let got = curl::call(&case, url, way, &gateway).await;
            (server.take_received(), got)
        };
        let (received, direct) = call(None).await;
        assert_eq!(direct.is_whole, case.is_whole, "{case:?} directly: {direct:?}");

        for way in ways.clone() {
            let (received_through, through) = call(Some(way)).await;
            let what = format!("{case:?} by {way:?}");
            assert_eq!(as_compared(received_through), as_compared(received.clone()), "{what}");
            if !direct.is_whole {
                assert!(!through.is_whole || through.status == 502, "{what}: {through:?}");
                continue;
            }
            let allowed = |got| without_allowed_changes(got, way == Way::TunnelH2, provider_has_h2);
            assert_eq!(allowed(through.clone()), allowed(direct.clone()), "{what}");
            assert!(
                provider_has_h2 || through.trailers.is_empty(),
                "{what}: the manual is out of date"
            );
        }
    }
}

fn as_compared(mut received: Vec<Received>) -> Vec<Received> {
    for request in &mut received {
        remove(&mut request.headers, &HOP_BY_HOP);
        // A POST with no body gets a length, without which some servers refuse it.
        request.headers.retain(|(name, value)| name != "content-length" || value != "0");
    }
    received
}

fn without_allowed_changes(mut got: Got, caller_has_h2: bool, provider_has_h2: bool) -> Got {
    remove(&mut got.headers, &HOP_BY_HOP);
    remove(&mut got.headers, &OURS);
    // curl's h2 library drops this by itself.
    if got.status == 204 {
        remove(&mut got.headers, &["content-length"]);
    }
    // Pingora does not allow the rest. Only the script's Date is fixed; nginx's own changes between calls.
    got.headers.retain(|(name, value)| name != "date" || (!caller_has_h2 && value == cases::DATE));
    if caller_has_h2 || provider_has_h2 {
        got.interim.clear();
    }
    if !provider_has_h2 {
        got.trailers.clear();
    }
    got
}

fn remove(fields: &mut Fields, names: &[&str]) {
    fields.retain(|(name, _)| !names.contains(&name.as_str()));
}
