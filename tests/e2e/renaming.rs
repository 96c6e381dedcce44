//! What a new name or a new plan does to spend, pauses and deferred calls.

use outpace_testkit::*;

const OLD: &str = "
    account: { header: Authorization }
    defer: true
    accounts: { acme-inc: { keys: [a] }, idle: { keys: [b] } }
    limits: { hourly: { rate: 5, per: 1h }, more: { rate: 50, per: 1h } }";

/// The provider, its account `acme-inc` and its limit `hourly` under other names.
fn renamed(mock: &Mock, [provider, account, limit]: [&str; 3], was: [&str; 3]) -> Policy {
    let [of_provider, of_account, of_limit] =
        was.map(|was| if was.is_empty() { "null" } else { was });
    let keys = format!(
        "{{ was: {of_provider}, account: {{ header: Authorization }}, defer: true,
            accounts: {{ {account}: {{ keys: [a], was: {of_account} }}, idle: {{ keys: [b], was: null }} }},
            limits: {{ {limit}: {{ rate: 5, per: 1h, was: {of_limit} }}, more: {{ rate: 50, per: 1h }} }} }}"
    );
    Policy::new("").provider(provider, mock, &keys)
}

fn second(mock: &Mock) -> Policy {
    renamed(mock, ["crm", "acme", "window"], ["api", "acme-inc", "hourly"])
}

async fn left(gateway: &Gateway, provider: &str, key: &str, limit: &str) -> u64 {
    gateway.base_url(provider).get("/").key(key).await.assert_ok().remaining(limit)
}

#[tokio::test]
async fn spend_follows_was_through_two_renames_and_stays_when_was_is_removed() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, OLD).await;
    assert_eq!(left(&gateway, "api", "a", "hourly").await, 4);

    gateway.reload(&second(&mock)).await;
    assert_eq!(left(&gateway, "crm", "a", "window").await, 3);
    let budgets = gateway.admin().get("/v1/budgets?q=acme+window").await.json();
    let [budget] = &budgets["budgets"].as_array().unwrap()[..] else { panic!("{budgets}") };
    assert_eq!([&budget["provider"], &budget["scope"]], ["crm", "account=acme"]);
    assert_eq!(
        (&budget["used"], &budget["recent"]["callers"][0]["spent"]),
        (&2.0.into(), &2.0.into())
    );
    assert!(!gateway.log().contains("afresh"));

    gateway.restart_with(&renamed(&mock, ["erp", "z", "hour"], ["crm", "acme", "window"])).await;
    assert_eq!(left(&gateway, "erp", "a", "hour").await, 2);
    gateway.restart_with(&renamed(&mock, ["erp", "z", "hour"], [""; 3])).await;
    assert_eq!(left(&gateway, "erp", "a", "hour").await, 1);
    assert_eq!(left(&gateway, "api", "a", "hour").await, 0);

    // A name that was given up is free for something new.
    let reused = "accounts: { acme-inc: { keys: [c] } }";
    gateway
        .reload(&renamed(&mock, ["erp", "z", "hour"], [""; 3]).provider("erp", &mock, reused))
        .await;
    assert_eq!(left(&gateway, "erp", "c", "hour").await, 4);
    gateway.base_url("erp").get("/").key("a").no_wait().await.assert_refused(429, "limit");
}

#[tokio::test]
async fn a_pause_and_a_deferred_call_follow_was() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, OLD).await;
    let submit = async |provider| {
        let call =
            gateway.base_url(provider).post("/later", "").key("a").header("idempotency-key", "1");
        call.header("egress-defer", 600).await.assert_status(202).json()
    };
    gateway
        .operate(&["pause", "api", "--account", "acme-inc", "--reason", "x"])
        .run()
        .await
        .assert_ok();
    let first = submit("api").await;

    gateway.reload(&second(&mock)).await;

    gateway.base_url("crm").get("/").key("a").no_wait().await.assert_refused(429, "paused");
    let again = submit("crm").await;
    assert_eq!((&again["id"], &again["provider"]), (&first["id"], &"crm".into()));
    let pause = &gateway.admin().get("/v1/pauses").await.json()["pauses"][0];
    assert_eq!([&pause["provider"], &pause["scope"]], ["crm", "account=acme"]);
    let call = &gateway.admin().get("/v1/calls?state=waiting").await.json()["calls"][0];
    assert_eq!([&call["provider"], &call["account"]], ["crm", "acme"]);
    gateway.operate(&["resume", "crm", "--account", "acme"]).run().await.assert_ok();
    mock.received(1).await;
    assert_eq!(mock.targets(), ["/later"]);
}

#[tokio::test]
async fn nodes_with_the_old_and_the_new_names_share_one_budget() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let [old, mut new] = Gateway::nodes(&Policy::api(&mock, OLD).sharing(&redis)).await;
    assert_eq!(left(&old, "api", "c", "hourly").await, 4);
    let named = "accounts: { newly: { keys: [c] } }";

    new.reload(&second(&mock).provider("crm", &mock, named).sharing(&redis)).await;

    for (key, first) in [("a", 4), ("c", 3)] {
        assert_eq!(left(&old, "api", key, "hourly").await, first);
        assert_eq!(left(&new, "crm", key, "window").await, first - 1);
        assert_eq!(left(&old, "api", key, "hourly").await, first - 2);
    }
    let without_was =
        renamed(&mock, ["crm", "acme", "window"], [""; 3]).provider("crm", &mock, named);
    new.restart_with(&without_was.sharing(&redis)).await;
    assert_eq!(
        [left(&new, "crm", "a", "window").await, left(&new, "crm", "c", "window").await],
        [1, 0]
    );
}

#[tokio::test]
async fn a_key_keeps_its_spend_and_its_pause_when_the_policy_names_it_or_takes_it_over() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, OLD);
    let mut gateway = Gateway::start(&policy).await;
    for key in ["c", "d", "e"] {
        assert_eq!(left(&gateway, "api", key, "hourly").await, 4);
    }
    let pause = serde_json::json!({ "provider": "api", "key": "c", "reason": "x" });
    gateway.admin().call("POST", "/v1/pauses").json(pause).await.assert_ok();

    let policy = policy.provider("api", &mock, "accounts: { cee: { keys: [c] } }");
    gateway.reload(&policy).await;
    gateway.api().get("/").key("c").no_wait().await.assert_refused(429, "paused");
    gateway.operate(&["resume", "api", "--account", "cee"]).run().await.assert_ok();
    assert_eq!(left(&gateway, "api", "c", "hourly").await, 3);

    let policy = policy.provider("api", &mock, "accounts: { dee: { keys: [unused, d] } }");
    gateway.restart_with(&policy).await;
    assert_eq!(
        [left(&gateway, "api", "c", "hourly").await, left(&gateway, "api", "d", "hourly").await],
        [2, 3]
    );

    gateway.reload(&policy.provider("api", &mock, "{ accounts: null, credential: e }")).await;
    assert_eq!(left(&gateway, "api", "whatever", "hourly").await, 3);
}

#[tokio::test]
async fn a_requested_plan_changes_the_amount_and_not_the_spend() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let keys = "
        account: { header: Egress-Account, show: true, plan: { header: Egress-Plan } }
        limits: { hourly: { rate: 2, per: 1h } }
        plans: { pro: { hourly: 10 }, tiny: { hourly: 1 } }
        accounts: { listed: { plan: tiny }, own: { limits: { hourly: 3 } } }";
    for policy in [Policy::api(&mock, keys), Policy::api(&mock, keys).sharing(&redis)] {
        let gateway = Gateway::start(&policy).await;
        let call = |account, plan| {
            gateway
                .api()
                .get("/")
                .header("egress-account", account)
                .header("egress-plan", plan)
                .no_wait()
        };

        assert_eq!(call("acme", "unknown").await.remaining("hourly"), 1);
        assert_eq!(call("acme", "PRO").await.remaining("hourly"), 8);
        gateway.reload(&policy.with("unmatched: deny")).await;
        assert_eq!(
            gateway.admin().get("/v1/budgets?q=acme").await.json()["budgets"][0]["capacity"],
            10.0
        );
        call("acme", "").await.assert_refused(429, "limit");
        assert_eq!(call("acme", "pro").await.remaining("hourly"), 7);
        assert_eq!(call("listed", "pro").await.remaining("hourly"), 0);
        assert_eq!(call("own", "pro").await.remaining("hourly"), 2);
    }
}

#[tokio::test]
async fn was_must_name_something_that_is_gone() {
    for (providers, words) in [
        ("a: { hosts: a, was: b }, b: { hosts: b }", "`b` is still in the policy"),
        ("a: { hosts: a, was: c }, b: { hosts: b, was: c }", "`a` has the same `was`"),
        ("a: { hosts: a, limits: { x: { concurrency: 1, was: x } } }", "limits.x.was"),
    ] {
        let setup = Setup::new(&Policy::new(&format!("providers: {{ {providers} }}")));
        setup.command(&["check"]).run().await.assert_failed(&[words]);
    }
}

#[tokio::test]
async fn the_first_format_of_the_stored_names_is_read() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, OLD).await;
    assert_eq!(left(&gateway, "api", "a", "hourly").await, 4);
    gateway.stop().await;
    std::fs::copy(project_path("tests/formats/names-1.json"), gateway.path(".outpace/names.json"))
        .unwrap();

    gateway.rewrite(&renamed(&mock, ["crm", "acme", "window"], [""; 3]));
    gateway.start_again().await;

    assert_eq!(left(&gateway, "crm", "a", "window").await, 3);
}
