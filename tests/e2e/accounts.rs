//! Whose budget a call spends, who is calling, and whose turn it is.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use outpace_testkit::*;
use serde_json::json;

const ONE_AN_HOUR: &str = "limits: { hour: { rate: 1, per: 1h } }";
const CALLERS: &str = "callers:
    urgent: { password: secret, priority: high }
    plain: { password: secret }
    other: { password: secret, max_wait: 0 }
    export: { password: secret, priority: low }";

fn jwt(tenant: &str, serial: usize) -> String {
    let parts = [json!({ "alg": "none" }), json!({ "tid": tenant, "jti": serial }), json!("sig")];
    parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

#[tokio::test]
async fn every_source_tells_accounts_apart() {
    type Carry = fn(&Client, &str, usize) -> Call;
    let sources: [(&str, Carry); 5] = [
        ("header: X-Key", |api, who, _| api.post("/", "").header("x-key", who)),
        ("query: key", |api, who, n| api.post(&format!("/?n={n}&key={who}"), "")),
        ("path: shop", |api, who, n| api.post(&format!("/shops/{who}/{n}"), "")),
        ("json: auth.id", |api, who, _| api.call("POST", "/").json(json!({"auth": {"id": who}}))),
        ("jwt: tid", |api, who, n| api.post("/", "").key(&jwt(who, n))),
    ];
    for (source, carry) in sources {
        let mock = Mock::ok(Wire::Plain).await;
        let routes = "routes: { shop: { match: '/shops/{shop}/**' } }";
        let provider = format!("account: {{ {source} }}\n{routes}\n{ONE_AN_HOUR}");
        let gateway = Gateway::before(&mock, &provider).await;
        let api = gateway.api();

        carry(&api, "first-key", 1).await.assert_ok();
        let refused = carry(&api, "first-key", 2).await.assert_refused(429, "limit");
        assert!(!refused.text().contains("first-key"), "{refused:?}");
        carry(&api, "second-key", 3).await.assert_ok();
        api.post("/", "").await.assert_ok();
        assert_eq!(api.post("/", "").await.assert_status(429).json()["account"], "anonymous");
        assert_eq!(mock.count(), 3, "{source}");
    }
}

#[tokio::test]
async fn the_host_can_be_the_account() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = format!("hosts: ['{}']\naccount: {{ host: true }}\n{ONE_AN_HOUR}", mock.address);
    let gateway = Gateway::before(&mock, &provider).await;

    for (host, account) in [(mock.host(), "localhost"), (mock.address.to_string(), "127.0.0.1")] {
        let client = gateway.proxy(Way::Proxy, &format!("http://{host}"));
        client.post("/", "").await.assert_ok();
        assert_eq!(client.post("/", "").await.assert_status(429).json()["account"], account);
    }
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn a_named_account_has_one_budget_for_all_its_keys_and_callers() {
    for (unlisted, strangers) in
        [("separate", [200, 200]), ("shared", [200, 429]), ("deny", [403; 2])]
    {
        let mock = Mock::ok(Wire::Plain).await;
        let provider = format!(
            "account: {{ header: Authorization, unlisted: {unlisted} }}
accounts: {{ acme: {{ keys: [key-1, key-2], callers: [export], limits: {{ hour: 4 }} }} }}
{ONE_AN_HOUR}"
        );
        let gateway = Gateway::start(&Policy::api(&mock, &provider).with(CALLERS)).await;
        let call = |caller| gateway.api().caller(caller, "secret").post("/", "");

        let basic = format!("Basic {}", BASE64_STANDARD.encode("user:key-2"));
        for value in ["key-1", "Bearer key-2", &basic] {
            call("plain").header("authorization", value).await.assert_ok();
        }
        call("export").key("rotated").await.assert_ok();
        assert_eq!(call("plain").key("key-1").await.assert_status(429).json()["account"], "acme");
        for (key, status) in ["x", "y"].into_iter().zip(strangers) {
            call("plain").key(key).await.assert_status(status);
        }
    }
}

#[tokio::test]
async fn scopes_past_max_scopes_share_one_budget_and_evict_none() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = format!(
        "account: {{ header: Authorization }}
accounts: {{ acme: {{ keys: [named] }} }}
max_scopes: 2
{ONE_AN_HOUR}"
    );
    let gateway = Gateway::before(&mock, &provider).await;

    for (key, status) in
        [("a", 200), ("b", 200), ("c", 200), ("d", 429), ("a", 429), ("named", 200)]
    {
        gateway.api().post("/", "").key(key).await.assert_status(status);
    }
    assert_eq!(mock.count(), 4);
    gateway.logged("more scopes than max_scopes").await;
}

#[tokio::test]
async fn a_caller_needs_its_own_password() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(CALLERS)).await;

    for way in Way::ALL {
        let client = || gateway.client(way, &mock);
        for stranger in
            [client(), client().caller("plain", "secre"), client().caller("x", "secret")]
        {
            match stranger.post("/", "").attempt().await {
                Ok(reply) => drop(reply.assert_refused(407, "unauthenticated")),
                Err(error) => assert!(error.to_string().contains("status: 407"), "{error}"),
            }
        }
        client().caller("plain", "secret").post("/", "").await.assert_ok();
    }
    assert_eq!(mock.count(), 4);
}

/// Queues `calls` (a caller, and the priority that it asks for) behind one that holds the only slot.
async fn order_served(calls: &[(&str, &str)]) -> Vec<String> {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let provider = "{ limits: { parallel: { concurrency: 1 } }, queue: { max_wait: 5m } }";
    let gateway = Gateway::start(&Policy::api(&mock, provider).with(CALLERS)).await;
    let call = |caller| gateway.api().caller(caller, "secret").post(&format!("/{caller}"), "");
    let mut waiting = vec![call("plain").spawn()];
    mock.received(1).await;
    call("other").await.assert_refused(429, "limit");

    for ((caller, priority), count) in calls.iter().zip(1..) {
        waiting.push(call(caller).header("egress-priority", priority).spawn());
        gateway.queued(count).await;
    }
    latch.open();
    for call in waiting {
        call.await.unwrap().assert_ok();
    }
    mock.targets().split_off(1)
}

#[tokio::test]
async fn priorities_share_turns_and_a_caller_cannot_raise_its_own() {
    let calls =
        [[("export", "high"); 3].as_slice(), &[("plain", "high"); 6], &[("urgent", "high"); 18]];
    let served = order_served(&calls.concat()).await;

    let turns = |caller: &str| served[..21].iter().filter(|path| *path == caller).count();
    assert_eq!(["/urgent", "/plain", "/export"].map(turns), [16, 4, 1], "{served:?}");
}

#[tokio::test]
async fn callers_of_one_priority_take_turns() {
    let served = order_served(&[[("export", "low"); 3], [("urgent", "low"); 3]].concat()).await;

    assert_eq!(served, ["/export", "/urgent"].repeat(3));
}

#[tokio::test]
async fn a_full_queue_sheds_the_lowest_priority_and_blocks_no_other_route() {
    let mock = Mock::ok(Wire::Plain).await;
    let provider = "
        routes: { search: { match: /search } }
        limits: { searches: { rate: 1, per: 10m, routes: [search] } }
        queue: { max_wait: 1h, max_size: 1 }";
    let gateway = Gateway::start(&Policy::api(&mock, provider).with(CALLERS)).await;
    let call = |caller, path| gateway.api().caller(caller, "secret").post(path, "");
    call("export", "/search").await.assert_ok();
    let low = call("export", "/search").spawn();
    gateway.queued(1).await;

    let _high = call("urgent", "/search").spawn();

    low.await.unwrap().assert_refused(429, "queue_full");
    call("export", "/item").await.assert_ok();
    assert_eq!(mock.targets(), ["/search", "/item"]);
}

#[tokio::test]
async fn a_shown_account_has_its_name_and_keeps_its_spend_when_its_plan_changes() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = |acme: &str| {
        let keys = format!(
            "account: {{ header: Egress-Account, show: true }}\nplans: {{ pro: {{ hour: 3 }} }}\naccounts: {{ acme: {acme} }}\n{ONE_AN_HOUR}"
        );
        Policy::api(&mock, &keys)
    };
    let gateway = Gateway::start(&policy("{}")).await;
    let call = |name| {
        gateway
            .api()
            .post("/", "")
            .header("egress-account", name)
            .key(&fastrand::u64(..).to_string())
    };

    for name in ["acme", "Globex Inc"] {
        call(name).await.assert_ok();
        assert_eq!(call(name).await.assert_refused(429, "limit").json()["account"], name);
    }
    gateway.rewrite(&policy("{ plan: pro }"));
    gateway.logged("reloaded the policy").await;
    for status in [200, 200, 429] {
        call("acme").await.assert_status(status);
    }

    gateway
        .operate(&["pause", "api", "--account", "initech", "--reason", "test"])
        .run()
        .await
        .assert_ok();
    call("initech").await.assert_refused(429, "paused");
    assert!(gateway.operate(&["status", "globex"]).run().await.stdout.contains("Globex"));
    assert_eq!(mock.last().header("egress-account"), None);
}
