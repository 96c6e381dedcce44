use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};

use super::*;

fn account(call: &Call) -> String {
    call.account.text.to_string()
}

#[test]
fn without_account_all_keys_share_one() {
    let cases = [("GET / | Authorization: a", "default"), ("GET / | as export", "bulk")];
    check(&with_provider("accounts: { bulk: { callers: export } }"), account, &cases);
}

#[test]
fn a_key_is_the_same_account_however_it_is_wrapped() {
    let text =
        with_provider("account: { header: Authorization }\naccounts: { acme: { keys: K1 } }");
    for (key, expected) in [("K1", "acme".to_owned()), ("K2", hash("K2"))] {
        let basic = |pair: String| format!("basic {}", STANDARD.encode(pair));
        for value in [
            key.to_owned(),
            format!("Bearer {key}"),
            format!("token   {key}"),
            basic(format!("{key}:")),
            basic(format!("{key}:X")),
            basic(format!("me@example.com:{key}")),
        ] {
            check(&text, account, &[(&format!("GET / | Authorization: {value}"), &expected)]);
        }
    }
}

#[test]
fn the_first_source_that_a_call_has_names_its_account() {
    let text = with_provider(
        "
account: { header: [X-Key, Authorization], query: key, path: shop, json: org.id }
accounts: { acme: { keys: [a b, K1], callers: export }, other: { keys: K2 } }
routes: { shop: { match: '/shops/{shop}/**' } }
",
    );
    let cases = [
        ("GET /", "anonymous"),
        ("GET /?key=", "anonymous"),
        ("GET /?key=K2 | X-Key: K1 | Authorization: K2", "acme"),
        ("GET /?x=1&k%65y=a+b", "acme"),
        ("GET /shops/a%20b/orders", "acme"),
        ("POST / | json org.id=K2", "other"),
        ("POST / | json org.id=K3", &hash("K3")),
        ("GET / | as export | X-Key: rotated", "acme"),
        ("GET / | as export | X-Key: K2", "other"),
        ("GET / | X-Key: K1 | X-Key: K1", "acme"),
        ("GET / | X-Key: K1 | X-Key: K2", "bad_request"),
        ("GET /?key=K1&key=K2", "bad_request"),
    ];
    check(&text, account, &cases);
}

#[test]
fn tokens_with_the_same_claims_share_an_account() {
    let text = with_provider("account: { jwt: [tid, app] }\naccounts: { acme: { keys: t1/7 } }");
    let with = |claims: &str| {
        format!("GET / | Authorization: Bearer e30.{}.sig", URL_SAFE_NO_PAD.encode(claims))
    };
    let cases = [
        (&*with(r#"{"tid":"t1","app":7,"exp":1}"#), "acme"),
        (&with(r#"{"tid":"t2","app":7,"exp":1}"#), &hash("t2/7")),
        (&with(r#"{"tid":"t2","app":7,"exp":2}"#), &hash("t2/7")),
        ("GET / | Authorization: Bearer not.a.jwt", &hash("not.a.jwt")),
    ];
    check(&text, account, &cases);
}

#[test]
fn unlisted_values_can_be_shared_or_denied() {
    for (unlisted, expected) in [("shared", "shared"), ("deny", "denied")] {
        let text = format!(
            "account: {{ header: K, unlisted: {unlisted} }}\naccounts: {{ a: {{ keys: K1 }} }}"
        );
        let cases = [("GET / | K: K1", "a"), ("GET / | K: K2", expected), ("GET /", "anonymous")];
        check(&with_provider(&text), account, &cases);
    }
}

#[test]
fn a_value_is_shown_only_if_the_policy_names_it_or_says_so() {
    let text = with_provider(
        "
values:
  model: { json: model, aliases: { big: 'm-*', huge: 'm-9*' } }
  region: { header: X-Region, show: true }
  user: { jwt: sub, show: true }
routes: { hook: { match: '/hooks/t-{token}.json' } }
limits:
  l: { rate: 1, per: 1s, by: [token, model, region, user], overrides: { model=named: 2 } }
",
    );
    let show = |call: &Call| {
        format!(
            "{} {}",
            call.budget_request.claims[0].key.scope, call.budget_request.claims[0].listed
        )
    };
    let hidden = format!("model={},region=none,token={},user=none false", hash("m"), hash("T"));
    let cases = [
        ("GET /hooks/t-T.json | json model=m", &*hidden),
        ("GET / | json model=named", "model=named,region=none,token=none,user=none true"),
        ("GET / | json model=m-1", "model=big,region=none,token=none,user=none true"),
        ("GET / | json model=m-99", "model=huge,region=none,token=none,user=none true"),
        ("GET / | X-Region: a,b=c", "model=none,region=a%2Cb%3Dc,token=none,user=none false"),
        ("GET / | Authorization: opaque", "model=none,region=none,token=none,user=none true"),
    ];
    check(&text, show, &cases);
}

#[test]
fn a_call_has_every_pause_scope_and_queues_by_what_all_limits_share() {
    let text = with_provider(
        "
routes: { r: { match: /r } }
limits:
  a: { rate: 1, per: 1s, by: [caller, host] }
  b: { rate: 1, per: 1s, by: [account, host], routes: r }
throttle:
  pause: [route, account]
  rules: [{ status: 429, pause: [] }, { status: 503, pause: host }]
",
    );
    let made = call(&policy(&text), "GET /r").unwrap();
    let pause_scopes: Vec<_> =
        made.budget_request.throttle_scopes().iter().map(|scope| scope.as_str()).collect();
    assert_eq!(
        pause_scopes,
        ["", "account=default", "account=default,route=r", "host=api.example"]
    );
    let scopes = made.provider.pause_scopes.iter().map(|names| made.scope(names));
    assert!(scopes.eq(made.budget_request.throttle_scopes().iter().cloned()));
    assert!(made.budget_request.throttle_scopes().iter().all(|scope| made.provider.lists(scope)));
    assert_eq!(made.budget_request.queue.as_str(), "host=api.example");
    check(
        &with_provider(""),
        |call| call.budget_request.queue.to_string(),
        &[("GET /", "account=default")],
    );
}

#[test]
fn claims_are_shown_but_never_their_token() {
    let token = format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(r#"{"tid": "acme"}"#));
    let cases = [
        (&*format!("GET / | Authorization: Bearer {token}"), "acme"),
        ("GET / | Authorization: Bearer K", &hash("K")),
    ];
    check(&with_provider("account: { jwt: tid, show: true }"), account, &cases);
}

#[test]
fn mistakes_in_show_plans_and_allow_name_their_cause() {
    let allow = |rules| {
        format!(
            "callers: {{ a: {{ password: b, allow: {rules} }} }}\n{}",
            with_provider("learn: false")
        )
    };
    let limit = "limits: { l: { rate: 1, per: 1s } }";
    for (text, cause) in [
        (with_provider("account: { header: X-Api-Key, show: true }"), "cannot be shown"),
        (with_provider("account: { header: X-Shop, query: key, show: true }"), "cannot be shown"),
        (with_provider("account: { json: auth.access_token, show: true }"), "cannot be shown"),
        (
            with_provider(&format!("{limit}\nplans: {{ pro: {{ m: 2 }} }}")),
            "plans.pro.m: unknown limit",
        ),
        (with_provider("accounts: { default: { plan: pro } }"), "unknown plan"),
        (allow("{ q: {} }"), "callers.a.allow.q: unknown provider"),
        (allow("{ p: { modle: x } }"), ": callers.a.allow.p.modle: unknown scope name"),
        (allow("{ p: { match: [] } }"), "the list is empty"),
    ] {
        let error = try_policy(&text).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
