//! Credentials that are fetched: OAuth2 and a token service.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use outpace_testkit::*;
use serde_json::json;
use tokio::time::sleep;

const HOUR: std::time::Duration = secs(3600);

fn oauth2(issuer: &Mock, more: &str) -> String {
    let url = issuer.url("/token");
    format!(
        "credential: {{ oauth2: {{ token_url: '{url}', client_id: a, client_secret: 'b c', {more} }} }}"
    )
}

fn by_account(issuer: &Issuer) -> Policy {
    let url = issuer.mock.url("/crm/{account}");
    let keys = format!(
        "{{ account: {{ header: Egress-Account, show: true }}, credential: {{ url: '{url}', headers: {{ X-Key: k }} }} }}"
    );
    Policy::api(&issuer.api, &keys)
}

#[tokio::test]
async fn one_token_serves_all_calls_and_outlasts_a_reload() {
    let issuer = Issuer::start(HOUR).await;
    let policy = Policy::api(
        &issuer.api,
        &oauth2(&issuer.mock, "scopes: [read, write], params: { audience: x }"),
    );
    let gateway = Gateway::start(&policy).await;

    let replies = join_all((0..50).map(|_| gateway.api().get("/").into_future())).await;
    gateway.reload(&policy.clone().with("unmatched: deny")).await;
    gateway.api().get("/").await.assert_ok();

    assert!(replies.iter().all(|reply| reply.status == 200));
    let asked = issuer.mock.last();
    assert_eq!(
        (issuer.mock.count(), asked.header("authorization").unwrap()),
        (1, "Basic YTpiK2M=".into())
    );
    assert_eq!(asked.body, "grant_type=client_credentials&scope=read+write&audience=x");

    gateway.reload(&Policy::api(&issuer.api, &oauth2(&issuer.mock, "client_auth: body"))).await;
    gateway.api().get("/").await.assert_ok();
    assert_eq!(
        issuer.mock.last().body,
        "grant_type=client_credentials&client_id=a&client_secret=b+c"
    );
}

#[tokio::test]
async fn an_outage_of_the_issuer_costs_nothing_and_sends_no_expired_token() {
    let issuer = Issuer::start(secs(4)).await;
    let keys = oauth2(&issuer.mock, "") + "\nlimits: { hour: { rate: 100000, per: 1h } }";
    let gateway = Gateway::before(&issuer.api, &keys).await;
    let (api, began) = (gateway.api(), std::time::Instant::now());
    api.get("/").await.assert_ok();

    issuer.fail_with(Some(500));
    eventually("a refusal", async || api.get("/").await.status != 200).await;
    assert!(began.elapsed() > millis(3500), "a valid token was given up");
    for _ in 0..100 {
        let refused = api.get("/").await.assert_refused(503, "credential_unavailable");
        assert!(refused.text().contains("answered 500") && !refused.text().contains("planted"));
    }
    assert!(issuer.mock.count() < 5 + began.elapsed().as_secs() as usize / 2);

    issuer.fail_with(None);
    eventually("a new token", async || api.get("/").await.status == 200).await;
    let left = api.get("/").await.remaining("hour");
    assert_eq!((100_000 - left as usize, issuer.rejected()), (issuer.api.count(), vec![]));
}

#[tokio::test]
async fn a_reply_that_is_no_token_is_refused_and_a_redirect_is_not_followed() {
    let (api, elsewhere) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Tls).await);
    let location = elsewhere.url("/");
    let issuer = Mock::start(Wire::Plain, move |call| {
        let location = location.clone();
        async move {
            let token = |token: &str, seconds| {
                MockReply::status(200).json(json!({ "access_token": token, "expires_in": seconds }))
            };
            match &call.path()[1..] {
                "quoted" => token("good", json!("3600")),
                "endless" => token("good", json!(1e300)),
                "expired" => token("bad", json!(-5)),
                "split" => token("bad\r\nX-More: 1", json!(60)),
                "moved" => MockReply::status(307).header("location", location),
                "huge" => MockReply::status(200).stream(Body::filler(1 << 30)),
                "silent" => std::future::pending().await,
                _ => MockReply::ok(""),
            }
        }
    })
    .await;
    let keys = format!(
        "{{ account: {{ header: Egress-Account, show: true }}, timeout: {{ connect: 4s }}, credential: {{ url: '{}' }} }}",
        issuer.url("/{account}")
    );
    let gateway = Gateway::before(&api, &keys).await;
    let call = |account| gateway.api().get("/").header("egress-account", account);

    for account in ["expired", "split", "moved", "huge", "silent", "empty"] {
        call(account).await.assert_refused(503, "credential_unavailable");
    }
    for account in ["quoted", "endless"] {
        call(account).await.assert_ok();
    }
    assert_eq!((api.count(), elsewhere.count()), (2, 0));
}

#[tokio::test]
async fn after_a_401_a_safe_call_goes_once_more_and_fetches_stay_few() {
    let issuer = Issuer::start(HOUR).await;
    let gateway = Gateway::before(&issuer.api, &(oauth2(&issuer.mock, "") + "\ndefer: true")).await;
    let api = gateway.api();
    api.get("/first").await.assert_ok();

    issuer.revoke_all();
    api.get("/read").await.assert_ok();
    issuer.revoke_all();
    api.post("/write", "").await.assert_status(401);
    api.post("/next", "").await.assert_ok();
    issuer.revoke_all();
    let stored = api.get("/later").header("egress-defer", 60).await.header("location").unwrap();
    eventually("a reply", async || api.get(&stored).await.json()["state"] == "done").await;
    assert_eq!(api.get(&stored).await.json()["status"], 200);
    assert_eq!(
        issuer.api.targets(),
        ["/first", "/read", "/read", "/write", "/next", "/later", "/later"]
    );

    for _ in 0..30 {
        issuer.revoke_all();
        api.get("/").await;
    }
    assert!(issuer.mock.count() <= 10, "{} fetches", issuer.mock.count());
}

#[tokio::test]
async fn an_accounts_whole_name_picks_its_token_and_is_only_text_in_the_url() {
    let issuer = Issuer::start(HOUR).await;
    let policy =
        by_account(&issuer).provider("api", &issuer.api, "{ max_scopes: 1, cache: { ttl: 1h } }");
    let gateway = Gateway::start(&policy).await;
    let call = |account: &str| gateway.api().get("/").header("egress-account", account);
    let long = ["a".repeat(100) + "1", "a".repeat(100) + "2"];

    for (account, spelled) in [
        ("a/b?c=d#e", "a%2Fb%3Fc%3Dd%23e"),
        ("@x%2F", "%40x%252F"),
        (&long[0], &long[0]),
        (&long[1], &long[1]),
    ] {
        assert_eq!(call(account).await.assert_ok().text(), spelled);
        assert_eq!(issuer.mock.last().target, format!("/crm/{spelled}"));
    }
    for account in ["..", ".", "a/../b", "%2e%2e", &"a".repeat(600)] {
        call(account).await.assert_refused(400, "bad_request");
    }
    gateway.api().get("/").await.assert_refused(403, "denied");
    assert_eq!((issuer.mock.count(), issuer.mock.last().header("x-key").unwrap()), (4, "k".into()));
}

#[tokio::test]
async fn a_caller_needs_allow_to_choose_an_account() {
    let issuer = Issuer::start(HOUR).await;
    let policy = by_account(&issuer).provider("api", &issuer.api, "accounts: { own: { callers: [bound] } }").with(
        "callers: { free: { password: pw }, reads: { password: pw, allow: { api: { match: 'GET /**' } } },
            one: { password: pw, allow: { api: { account: acme } } }, bound: { password: pw } }",
    );
    let gateway = Gateway::start(&policy).await;
    let call = |caller, account| {
        gateway.api().caller(caller, "pw").get("/").header("egress-account", account)
    };

    for (caller, account) in
        [("free", "acme"), ("reads", "acme"), ("one", "other"), ("free", "own")]
    {
        let refused = call(caller, account).await.assert_refused(403, "denied");
        assert!(refused.text().contains(&format!("callers.{caller}.allow.api.account")));
    }
    assert_eq!(call("one", "acme").await.text(), "acme");
    assert_eq!(call("bound", "acme").await.text(), "own");
}

#[tokio::test]
async fn a_failing_issuer_is_not_asked_for_every_account() {
    let issuer = Issuer::start(HOUR).await;
    issuer.fail_with(Some(503));
    let gateway = Gateway::start(&by_account(&issuer)).await;
    let (api, began) = (gateway.api(), std::time::Instant::now());

    let calls = stream::iter(0..600)
        .map(|account| api.get("/").header("egress-account", account).into_future());
    calls
        .buffer_unordered(50)
        .for_each(async |reply| drop(reply.assert_refused(503, "credential_unavailable")))
        .await;

    assert!(
        issuer.mock.count() <= 45 + 5 * began.elapsed().as_secs() as usize,
        "{}",
        issuer.mock.count()
    );
}

#[tokio::test]
async fn two_thousand_deferred_calls_outlive_their_tokens_and_an_outage() {
    let issuer = Issuer::start(secs(3)).await;
    let keys =
        oauth2(&issuer.mock, "") + "\ndefer: true\nlimits: { second: { rate: 300, per: 1s } }";
    let gateway = Gateway::before(&issuer.api, &keys).await;
    let api = gateway.api();
    api.get("/").await.assert_ok();
    gateway.operate(&["pause", "api", "--reason", "test"]).run().await.assert_ok();
    let submit = |number| {
        api.post(&format!("/{number}"), "").key("stale").header("egress-defer", 600).into_future()
    };
    stream::iter(0..2000)
        .map(submit)
        .buffer_unordered(32)
        .for_each(async |reply| drop(reply.assert_status(202)))
        .await;

    issuer.fail_with(Some(500));
    gateway.operate(&["resume", "api"]).run().await.assert_ok();
    sleep(secs(4)).await;
    issuer.fail_with(None);
    issuer.api.received(2001).await;

    let targets: std::collections::HashSet<_> = issuer.api.targets().into_iter().collect();
    assert_eq!((targets.len(), issuer.rejected()), (2001, vec![]));
}
