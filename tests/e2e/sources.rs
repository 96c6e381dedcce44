//! Sources that read parts of headers, forms and trailers, on the real binary.

use http::HeaderMap;
use outpace_testkit::*;
use serde_json::json;

const ONE_EACH: &str = "limits: { hourly: { rate: 1, per: 1h } }";
const FORM: &str = "application/x-www-form-urlencoded";

async fn with_account(account: &str) -> (Mock, Gateway) {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, &format!("{{ account: {account}, {ONE_EACH} }}")).await;
    (mock, gateway)
}

#[tokio::test]
async fn a_header_with_two_counts_is_never_one_number() {
    let mock = Mock::answering(Wire::Plain, |_| {
        MockReply::ok("").header("x-usage", "3,120").header("x-left", "76;w=60")
    })
    .await;
    let limits = "limits:
          a: { rate: 100, per: 15m, observe: { used: X-Usage } }
          b: { rate: 1000, per: 1d, observe: { used: { header: X-Usage, item: 2 } } }
          c: { rate: 100, per: 1h, observe: { remaining: { header: [X-Other, X-Left] } } }";
    let gateway = Gateway::before(&mock, limits).await;

    gateway.api().post("/", "").await.assert_ok();
    let left = gateway.api().post("/", "").no_wait().await.assert_ok().header("ratelimit").unwrap();

    assert!(
        [r#""a";r=96;"#, r#""b";r=879;"#, r#""c";r=75;"#].iter().all(|it| left.contains(it)),
        "{left}"
    );
}

#[tokio::test]
async fn a_signed_request_is_counted_by_its_key() {
    let oauth = r#"OAuth oauth_token="KEY", oauth_nonce="ONCE""#;
    let signed = "AWS4-HMAC-SHA256 Credential=KEY/2027010ONCE/eu/s3/aws4_request, SignedHeaders=host;date, Signature=ONCE";
    for (account, value) in [
        ("{ header: Authorization }", oauth),
        ("{ header: Authorization }", signed),
        (
            "{ header: Authorization }",
            r#"Signature keyId="KEY",algorithm="hs2019",signature="ONCE""#,
        ),
        ("{ header: Authorization, member: oauth_token }", oauth),
        ("{ header: Authorization, pattern: 'Credential=([^/]+)/' }", signed),
        ("{ header: Authorization, json: key.id }", r#"{"key": {"id": "KEY"}, "at": ONCE}"#),
    ] {
        let (_mock, gateway) = with_account(account).await;
        let call = |key, once| {
            gateway
                .api()
                .get("/")
                .header("authorization", value.replace("KEY", key).replace("ONCE", once))
        };

        call("a", "1").await.assert_ok();
        call("a", "2").await.assert_refused(429, "limit");
        call("b", "2").await.assert_ok();
    }
}

#[tokio::test]
async fn a_form_names_the_account() {
    let (mock, gateway) = with_account("{ form: token }").await;
    let post = |body: &str| gateway.api().post("/", body.to_owned()).header("content-type", FORM);

    post("token=a+b").await.assert_ok();
    post(&format!("text={}&%74oken=a%20b&x=1", "x".repeat(100_000)))
        .await
        .assert_refused(429, "limit");
    post("text=token%3Da+b&token=c").await.assert_ok();
    post("token=d&token=e").await.assert_refused(400, "bad_request");
    gateway.api().post("/", "token=c").await.assert_ok();

    assert_eq!(mock.arrivals()[0].body, "token=a+b");
}

#[tokio::test]
async fn costs_are_read_from_any_part_of_a_request_or_a_reply() {
    let reply = || {
        MockReply::ok("a=1&spent=30")
            .header("content-type", FORM)
            .header("x-cost", r#"{"spent": 400}"#)
    };
    let mock = Mock::answering(Wire::Plain, move |_| reply()).await;
    let keys = "
        cost:
          a: { estimate: [{ header: X-Count }, { query: count }, { form: count }, { header: X-Job, json: count }] }
          b: { settle: [{ form: spent }, { header: X-Cost, json: spent }] }
        limits: { a: { rate: 9000, per: 1h, unit: a }, b: { rate: 9000, per: 1h, unit: b } }";
    let gateway = Gateway::before(&mock, keys).await;

    let call = gateway.api().post("/?count=20", "count=300").header("content-type", FORM);
    call.header("x-count", "1, 9").header("x-job", r#"{"count": 4000}"#).await.assert_ok();

    gateway.metric_reaches("outpace_spent_total", &[("limit", "a")], 4321.0).await;
    gateway.metric_reaches("outpace_spent_total", &[("limit", "b")], 430.0).await;
}

#[tokio::test]
async fn accounts_that_change_with_each_call_draw_a_warning_until_they_stop() {
    let (_mock, gateway) = with_account("{ header: X-Key }").await;
    let warns =
        async || gateway.operate(&["status"]).run().await.stdout.contains("makes a new account");
    for expected in [true, false] {
        for key in 0..50 {
            gateway.api().get("/").header("x-key", key).await;
        }
        assert_eq!(warns().await, expected);
    }
    gateway.logged("nearly every call makes a new account").await;
}

fn with_trailers(trailers: &[(&'static str, &str)]) -> MockReply {
    let (feed, body) = Body::fed();
    feed.send("message");
    let trailers =
        trailers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    feed.end_with_trailers(HeaderMap::from_iter(trailers));
    MockReply::status(200).stream(body)
}

#[tokio::test]
async fn a_throttle_is_read_in_trailers_or_in_the_only_header_block() {
    let (exhausted, pushback) = (("grpc-status", "8"), ("grpc-retry-pushback-ms", "90000"));
    let rule = "throttle: { rules: [{ when: { header: X-Slow }, wait: { header: X-Slow } }] }";
    for (answer, wait) in [
        (with_trailers(&[exhausted, pushback]), Some(90.0)),
        (MockReply::status(200).header(exhausted.0, 8).header(pushback.0, 90_000), Some(90.0)),
        (with_trailers(&[exhausted, (pushback.0, "-1")]), Some(1.0)),
        (with_trailers(&[("x-slow", "40")]), Some(40.0)),
        (with_trailers(&[("grpc-status", "0")]), None),
        (
            with_trailers(&[
                exhausted,
                ("grpc-message", "Received%20message%20larger%20than%20max"),
            ]),
            None,
        ),
    ] {
        let mock = Mock::answering_first(Wire::Tls, answer).await;
        let gateway = Gateway::before(&mock, rule).await;

        gateway.api().post("/", "").await.assert_ok();

        let Some(wait) = wait else {
            gateway.api().post("/", "").no_wait().await.assert_ok();
            continue;
        };
        let pause = pause_of(&gateway.incidents_reach(1).await[0]);
        assert!((wait..wait + 10.0).contains(&pause), "{pause}");
    }
}

#[tokio::test]
async fn an_estimate_alone_refuses_no_call_for_good() {
    let usage = json!({ "usage": { "input_tokens": 100, "output_tokens": 1 } });
    let mock =
        Mock::answering(Wire::Plain, move |_| MockReply::status(200).json(usage.clone())).await;
    let keys = "{ preset: anthropic, limits: { input_tokens: { rate: 30000, per: 1h } } }";
    let gateway = Gateway::before(&mock, keys).await;
    let ask = |content| {
        gateway.api().post("/v1/messages", "").json(json!({ "messages": [{ "content": content }] }))
    };
    let image =
        json!({ "type": "image", "source": { "type": "base64", "data": "iVB/".repeat(100_000) } });

    ask(json!("word ".repeat(32_000))).await.assert_ok();
    let left = ask(json!([image, image])).await.assert_ok().header("ratelimit").unwrap();

    assert!(left.contains(r#""input_tokens";r=266"#), "{left}");
    ask(json!("word ".repeat(32_000))).await.assert_refused(429, "limit");
}
