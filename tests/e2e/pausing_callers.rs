//! An operator's pause of a caller or a group.

use outpace_testkit::*;

const CALLERS: &str = "callers:
  export: { password: a-long-password, group: data }
  report: { password: a-long-password, group: data }
  orders: { password: a-long-password }";

fn call(node: &Gateway, provider: &str, caller: &str) -> Call {
    node.base_url(provider).caller(caller, "a-long-password").get("/")
}

#[tokio::test]
async fn a_group_is_paused_at_every_provider_on_every_node_and_its_deferred_calls_wait() {
    let (api, crm, redis) =
        (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy =
        Policy::api(&api, "defer: true").provider("crm", &crm, "").with(CALLERS).sharing(&redis);
    let [one, other] = Gateway::nodes(&policy).await;
    one.operate(&["pause", "*", "group=data", "--reason", "runaway"]).run().await.assert_ok();

    call(&other, "api", "export").no_wait().await.assert_refused(429, "paused");
    call(&other, "crm", "report").no_wait().await.assert_refused(429, "paused");
    call(&other, "api", "export").header("egress-defer", 600).await.assert_status(202);
    call(&other, "api", "orders").await.assert_ok();
    assert_eq!(other.admin().get("/v1/pauses?caller=export").await.json()["total"], 2);
    assert_eq!(other.admin().get("/v1/pauses?caller=orders").await.json()["total"], 0);
    assert_eq!((api.count(), crm.count()), (1, 0));

    one.operate(&["resume", "*", "group=data"]).run().await.assert_ok();
    api.received(2).await;
    call(&other, "crm", "report").await.assert_ok();
}

#[tokio::test]
async fn a_paused_callers_waiting_calls_hold_up_no_other_caller() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway =
        Gateway::before(&mock, "{ queue: { max_wait: 1h }, limits: { one: { concurrency: 1 } } }")
            .await;
    gateway
        .operate(&["pause", "api", "caller=export", "--reason", "runaway", "--for", "30m"])
        .run()
        .await
        .assert_ok();
    let waiting = call(&gateway, "api", "export").spawn();
    gateway.queued(1).await;
    call(&gateway, "api", "orders").await.assert_ok();
    assert_eq!(mock.count(), 1);
    gateway
        .operate(&["resume", "api", "caller=export", "--only", "operator"])
        .run()
        .await
        .assert_ok();
    waiting.await.unwrap().assert_ok();
}

#[tokio::test]
async fn the_pause_outlasts_a_crash_and_a_new_name_for_the_group_does_not_lift_it() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "").with(CALLERS);
    let mut gateway = Gateway::start(&policy).await;
    for (scope, known) in [("caller=exprot", "export, orders, report"), ("group=dta", "names data")]
    {
        gateway
            .operate(&["pause", "api", scope, "--reason", "r"])
            .run()
            .await
            .assert_failed(&[known]);
    }
    gateway.operate(&["pause", "api", "group=data", "--reason", "r"]).run().await.assert_ok();
    gateway.kill().await;
    gateway.start_again().await;
    gateway.rewrite(&policy.with("callers: { export: { group: bi }, report: { group: bi } }"));
    gateway.logged("would lift its pause").await;
    call(&gateway, "api", "export").no_wait().await.assert_refused(429, "paused");
    assert_eq!(mock.count(), 0);
}
