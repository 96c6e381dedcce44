//! A changed policy comes into force without a restart, and costs no call.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;

fn hourly(mock: &Mock, calls: u32) -> Policy {
    let limits = format!("limits: {{ hour: {{ rate: {calls}, per: 1h }} }}");
    Policy::api(mock, &limits)
}

async fn reloaded(gateway: &Gateway, times: usize) {
    eventually("a reload", async || gateway.events("reloaded the policy").len() >= times).await;
}

async fn left_after_a_call(gateway: &Gateway) -> u64 {
    gateway.api().post("/", "").await.assert_ok().remaining("hour")
}

#[tokio::test]
async fn a_new_amount_or_window_keeps_the_spend_and_a_new_name_does_not() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&hourly(&mock, 5)).await;
    assert_eq!(left_after_a_call(&gateway).await, 4);

    for (times, (limit, left)) in (1..).zip([
        ("hour: { rate: 10, per: 1h }", 8),
        ("hour: { rate: 10, per: 2h }", 7),
        ("hour: { bucket: 10, refill: 1, per: 1h }", 6),
        ("renamed: { rate: 10, per: 1h }", 9),
    ]) {
        gateway.rewrite(&Policy::api(&mock, &format!("limits: {{ {limit} }}")));
        reloaded(&gateway, times).await;
        assert_eq!(gateway.api().post("/", "").await.number("ratelimit-remaining"), left);
    }
    assert_eq!(
        gateway
            .events("a new limit starts at zero; if it was only renamed, give it `was: OLD_NAME`")
            .len(),
        1
    );
}

#[tokio::test]
async fn a_config_maps_swapped_symlink_is_followed() {
    let mock = Mock::ok(Wire::Plain).await;
    let setup = Setup::new(&hourly(&mock, 1));
    for (folder, calls) in [("..first", 5), ("..second", 9)] {
        fs::create_dir(setup.path(folder)).unwrap();
        fs::write(setup.path(folder).join("outpace.yaml"), hourly(&mock, calls).text()).unwrap();
    }
    fs::remove_file(setup.path("outpace.yaml")).unwrap();
    symlink("..first", setup.path("..data")).unwrap();
    symlink("..data/outpace.yaml", setup.path("outpace.yaml")).unwrap();
    let gateway = setup.start().await;
    assert_eq!(left_after_a_call(&gateway).await, 4);

    symlink("..second", gateway.path("..data_tmp")).unwrap();
    fs::rename(gateway.path("..data_tmp"), gateway.path("..data")).unwrap();
    fs::remove_dir_all(gateway.path("..first")).unwrap();

    reloaded(&gateway, 1).await;
    assert_eq!(left_after_a_call(&gateway).await, 7);
}

#[tokio::test]
async fn a_file_that_the_policy_reads_is_followed() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "").with("callers: { app: { password: '${file:password}' } }");
    let gateway = Setup::new(&policy).file("password", "old\n").start().await;
    let call = |password| gateway.api().caller("app", password).post("/", "");
    call("old").await.assert_ok();

    fs::write(gateway.path("password"), "new\n").unwrap();

    eventually("the new password", async || call("new").await.status == 200).await;
    call("old").await.assert_status(407);
}

#[tokio::test]
async fn an_invalid_file_changes_nothing() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&hourly(&mock, 5)).await;

    gateway.rewrite(&hourly(&mock, 50).provider("api", &mock, "limts: {}"));
    gateway.logged("limts").await;
    assert_eq!(gateway.metrics().await.sum("outpace_reload_failed", &[]), 1.0);
    assert_eq!(left_after_a_call(&gateway).await, 4);

    // As when a shell has truncated the file and then failed to fill it.
    fs::write(gateway.path("outpace.yaml"), "").unwrap();
    gateway.metric_reaches("outpace_reloads_total", &[("result", "failed")], 2.0).await;
    assert_eq!(left_after_a_call(&gateway).await, 3);

    gateway.rewrite(&hourly(&mock, 50));
    reloaded(&gateway, 1).await;
    assert_eq!(left_after_a_call(&gateway).await, 47);
}

#[tokio::test]
async fn sighup_reloads_and_drops_no_call_and_no_pause() {
    let mock = Mock::answering(Wire::Tls, |call| match call.header("authorization") {
        Some(_) => MockReply::status(429).header("retry-after", 3600),
        None => MockReply::ok(call.body.clone()),
    })
    .await;
    let provider = "
        account: { header: Authorization }
        limits: { parallel: { concurrency: 2 } }
        queue: { max_wait: 5m }";
    let gateway = Gateway::before(&mock, provider).await;
    gateway.api().get("/").key("a").await.assert_status(429);
    let (done, served) = (Cell::new(false), Cell::new(0));

    let caller = async |n: usize| {
        let client = gateway.client(Way::ALL[n % 4], &mock);
        while !done.get() {
            assert_eq!(client.post("/", "body").await.assert_ok().text(), "body");
            served.set(served.get() + 1);
        }
    };
    let reloads = async {
        for times in 1..=5 {
            mock.received(mock.count() + 10).await;
            gateway.signal("HUP").await;
            reloaded(&gateway, times).await;
        }
        done.set(true);
    };
    tokio::join!(join_all((0..8).map(caller)), reloads);

    gateway.api().get("/").key("a").await.assert_refused(429, "paused");
    assert_eq!(mock.count(), served.get() + 1);
}

#[tokio::test]
async fn waiting_calls_keep_their_order_and_meet_the_new_limits() {
    let mock = Mock::ok(Wire::Plain).await;
    let patient = |calls| {
        let more = "{ queue: { max_wait: 2h }, limits: { parallel: { concurrency: 1 } } }";
        hourly(&mock, calls).provider("api", &mock, more)
    };
    let gateway = Gateway::start(&patient(1)).await;
    gateway.api().post("/0", "").await.assert_ok();
    let mut waiting = Vec::new();
    for n in 1..=12 {
        waiting.push(gateway.api().post(&format!("/{n}"), "").spawn());
        gateway.queued(n).await;
    }

    for calls in [4, 7, 10] {
        gateway.rewrite(&patient(calls));
        mock.received(calls as usize).await;
        gateway.queued(13 - calls).await;
        assert_eq!(mock.targets(), (0..calls).map(|n| format!("/{n}")).collect::<Vec<_>>());
    }

    gateway.rewrite(&hourly(&mock, 10));
    for call in waiting.split_off(9) {
        call.await.unwrap().assert_refused(429, "limit");
    }
    assert_eq!(mock.count(), 10);
}

const BY_KEY_AND_MODEL: &str = "
account: { header: Authorization }
accounts: { acme: { keys: [acme-key] } }
values: { model: { query: model } }
throttle: { pause: [account, model] }
limits: { day: { quota: 9, per: day, by: [account, model] } }";

#[tokio::test]
async fn a_paused_key_stays_paused_when_it_is_given_a_name() {
    let throttle = MockReply::status(429).header("retry-after", 3000);
    let mock = Mock::answering_first(Wire::Plain, throttle).await;
    let policy = Policy::api(&mock, BY_KEY_AND_MODEL);
    let gateway = Gateway::start(&policy).await;
    let call = || gateway.api().post("/?model=big", "").key("other-key");
    call().await.assert_status(429);

    gateway
        .reload(&policy.provider("api", &mock, "accounts: { named: { keys: [other-key] } }"))
        .await;

    call().await.assert_refused(429, "paused");
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_policy_that_would_lift_a_pause_waits_until_it_is_resumed() {
    let overridden = "limits: { day: { overrides: { big: 2 } } }";
    for (key, change) in [
        ("acme-key", "accounts: { acme: null, renamed: { keys: [acme-key] } }"),
        ("acme-key", "throttle: { pause: [account] }"),
        ("acme-key", "values: { model: { show: true } }"),
        ("acme-key", overridden),
    ] {
        let throttle = MockReply::status(429).header("retry-after", 3000);
        let mock = Mock::answering_first(Wire::Plain, throttle).await;
        let policy = Policy::api(&mock, BY_KEY_AND_MODEL);
        let gateway = Gateway::start(&policy).await;
        let call = || gateway.api().post("/?model=big", "").key(key);
        call().await.assert_status(429);

        gateway.rewrite(&policy.provider("api", &mock, change));

        gateway.logged("would lift its pause").await;
        call().await.assert_refused(429, "paused");
        let pauses = gateway.admin().get("/v1/pauses").await.json();
        let order =
            json!({ "provider": "api", "scope": pauses["pauses"][0]["scope"], "force": true });
        gateway.admin().call("POST", "/v1/pauses/resume").json(order).await.assert_ok();
        reloaded(&gateway, 1).await;
        call().await.assert_ok();
        let warnings =
            gateway.events("an account or a value has a new name, so its spend starts at zero");
        assert_eq!(warnings.len(), usize::from(!change.starts_with("throttle")), "{change}");
    }
}

#[tokio::test]
async fn a_rotated_key_keeps_its_pause_and_a_start_tells_of_one_that_is_lifted() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, BY_KEY_AND_MODEL);
    let mut gateway = Gateway::start(&policy).await;
    gateway
        .command(&[
            "pause",
            "api",
            "account=acme",
            "-r",
            "leak",
            "--admin",
            &format!("http://{}", gateway.admin_address),
        ])
        .run()
        .await
        .assert_ok();

    gateway.rewrite(&policy.clone().provider("api", &mock, "accounts: { acme: { keys: [new] } }"));
    reloaded(&gateway, 1).await;
    gateway.api().get("/").key("new").await.assert_refused(429, "paused");
    assert!(!gateway.log().contains("afresh"));

    gateway.stop().await;
    gateway.rewrite(&policy.provider("api", &mock, "accounts: null"));
    gateway.start_again().await;
    let lifted = gateway.events("a pause stops no call: the policy has no such scope");
    assert_eq!(lifted[0]["scope"], "account=acme");
}

#[tokio::test]
async fn a_pause_holds_up_no_policy_that_shuts_its_calls_out() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, BY_KEY_AND_MODEL)
        .provider("api", &mock, "throttle: { pause: [caller] }")
        .with("callers: { a: { password: password-of-a }, b: { password: password-of-b } }");
    let gateway = Gateway::start(&policy).await;
    for (member, value) in [("scope", "caller=a"), ("scope", "account=acme"), ("key", "unlisted")] {
        let order = json!({ "provider": "api", member: value, "reason": "leak" });
        gateway.admin().call("POST", "/v1/pauses").json(order).await.assert_ok();
    }

    let strict = "{ account: { unlisted: deny }, accounts: null }";
    gateway.rewrite(&policy.with("callers: { a: null }").provider("api", &mock, strict));

    reloaded(&gateway, 1).await;
    let call = |caller| gateway.api().get("/").key("acme-key").header("egress-caller", caller);
    call("a:password-of-a").await.assert_refused(407, "unauthenticated");
    call("b:password-of-b").await.assert_refused(403, "denied");
}
