//! `outpace suggest`: a valid policy with the limits that were seen, and nothing secret in it.

use std::fs;

use outpace_testkit::*;

/// What `outpace suggest` prints, once `outpace check` has accepted it.
async fn suggest(gateway: &Gateway) -> String {
    let suggest = gateway.command(&["suggest", "--admin", &gateway.admin_address.to_string()]);
    let policy = suggest.run().await.assert_ok().stdout;
    fs::write(gateway.path("suggested.yaml"), &policy).unwrap();
    let checked = gateway.command(&["check", "suggested.yaml"]).run().await;
    assert_eq!(checked.code, Some(0), "{checked:#?}\n{policy}");
    policy
}

#[track_caller]
fn assert_has(policy: &str, parts: &[&str]) {
    for part in parts {
        assert!(policy.contains(part), "no `{part}` in\n{policy}");
    }
}

/// States the amount that each call asks it to, for an hour.
async fn stating() -> Mock {
    Mock::answering(Wire::Plain, |call| {
        let amount = call.header("x-amount").unwrap_or_default();
        MockReply::ok("ok")
            .header("ratelimit-policy", format!("\"hour\";q={amount};w=3600"))
            .header("x-limit", amount)
    })
    .await
}

#[tokio::test]
async fn a_stated_amount_becomes_a_limit_that_is_enforced() {
    let mock = stating().await;
    let keys = "{ mode: watch, account: { header: Authorization } }";
    let gateway = Gateway::before(&mock, keys).await;
    for (key, amount) in [("a", 2), ("b", 3), ("c", 9000)] {
        gateway.api().get("/").key(key).header("x-amount", amount).await.assert_ok();
    }

    let policy = suggest(&gateway).await;

    assert_has(
        &policy,
        &["# stated in replies: 3 in 1h, the median of 3 scopes", "from 2 in 1h", "to 9,000 in 1h"],
    );
    let enforcing = Gateway::start(&Policy::new(&policy)).await;
    for status in [200, 200, 200, 429] {
        enforcing.api().get("/").key("c").header("x-amount", 9000).await.assert_status(status);
    }
}

#[tokio::test]
async fn a_limit_that_throttles_showed_comes_with_their_number() {
    let mock = Mock::answering(Wire::Plain, |call| {
        MockReply::status(if call.index % 2 == 0 { 200 } else { 429 })
    })
    .await;
    let gateway = Gateway::before(&mock, "mode: watch").await;

    eventually("a limit to be inferred", async || {
        gateway.api().get("/").await;
        gateway.admin().get("/v1/suggestion").await.json()["limits"][0]["origin"] == "inferred"
    })
    .await;

    assert_has(
        &suggest(&gateway).await,
        &["# inferred from ", " throttles among ", "from_throttles: { ", "learn: true"],
    );
}

#[tokio::test]
async fn no_credential_or_variable_is_printed_and_hostile_values_stay_in_comments() {
    let mock = stating().await;
    let keys = format!(
        "
        base_url: '{}'
        docs: {{ url: '${{DOCS}}' }}
        account: {{ header: Authorization }}
        accounts: {{ acme: {{ keys: [planted-key, '${{KEY}}'] }} }}
        values:
          model: {{ header: X-Model, show: true }}
          team: {{ header: X-Team-Key, aliases: {{ red: [planted-alias] }} }}
        limits:
          told: {{ rate: auto, per: 1h, by: [model], observe: {{ limit: X-Limit }} }}
          typed: {{ rate: '${{RATE}}', per: 1h, by: [group], overrides: {{ shop: 5000 }} }}",
        mock.url("/bot12345:planted-in-the-path")
    );
    let policy = Policy::api(&mock, &keys).with(
        "{ callers: { app: { password: planted-password, group: shop } },
           server: { admin_token: planted-token, secret: planted-secret-of-the-gateway } }",
    );
    let setup = Setup::new(&policy).env("KEY", "planted-variable").env("RATE", "98765");
    let setup =
        setup.env("DOCS", "https://planted.example/").env("OUTPACE_ADMIN_TOKEN", "planted-token");
    let gateway = setup.start().await;
    for (model, amount) in [("planted-variable", 50), ("x\" }, unmatched: deny #${KEY}", 70)] {
        let call = gateway.api().caller("app", "planted-password").get("/").key("planted-key");
        call.header("x-model", model).header("x-amount", amount).await.assert_ok();
    }

    let policy = suggest(&gateway).await;

    assert!(!policy.contains("planted") && !policy.contains("98765"), "{policy}");
    assert_has(&policy, &["${KEY}", "${RATE}", "start: 50", "# typed", "replace-me", "unmatched"]);
    let mut hostile = policy.lines().filter(|line| line.contains("unmatched"));
    assert!(hostile.all(|line| line.trim().starts_with('#')), "{policy}");
    gateway.admin().get("/v1/suggestion").await.assert_status(401);
}

#[tokio::test]
async fn hosts_of_no_provider_are_listed_busiest_first_ready_to_be_added() {
    let (plain, tls) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Tls).await);
    let policy = Policy::new("server: { allow_private: [127.0.0.0/8, '::1/128'] }");
    let gateway = Gateway::start(&policy).await;
    gateway.client(Way::Tunnel, &tls).trusting_mocks().get("/").await.assert_ok();
    for _ in 0..3 {
        gateway.client(Way::Proxy, &plain).get("/").await.assert_ok();
    }

    let suggested = suggest(&gateway).await;

    let lines: Vec<_> = suggested.lines().filter(|line| line.contains("hosts: ")).collect();
    assert_eq!(lines.len(), 2, "{suggested}");
    assert!(lines[0].ends_with(&format!("{}: 3 calls", plain.host())), "{suggested}");
    assert!(lines[1].ends_with(&format!("{}: 1 tunnel", tls.host())), "{suggested}");
    gateway.rewrite(&policy.with(&suggested.replace(lines[0], &lines[0].replacen("# ", "", 1))));
    gateway.logged("reloaded the policy").await;
    assert!(!suggest(&gateway).await.contains("3 calls"));
}
