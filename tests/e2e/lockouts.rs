//! Neither a provider's count nor a slow probe shuts calls out for long.

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;

/// Says that as much is used as the call's `X-Used` asks for.
async fn counting() -> Mock {
    Mock::answering(Wire::Plain, |call| {
        let used = call.header("x-used").unwrap_or("10".into());
        MockReply::ok("ok")
            .header("sforce-limit-info", format!("api-usage={used}/15000"))
            .header("x-reset", 9000)
    })
    .await
}

/// `daily` is laid over the preset's limit of that name.
fn salesforce(mock: &Mock, daily: &str) -> Policy {
    let (host, url) = (mock.host(), mock.url(""));
    Policy::new(&format!(
        "providers: {{ api: {{ preset: salesforce, hosts: ['{host}'], base_url: '{url}',
            defer: true, limits: {{ daily: {{ {daily} }} }} }} }}"
    ))
}

fn call(gateway: &Gateway) -> Call {
    gateway.api().post("/", "").no_wait()
}

/// Returns the refusal that follows.
async fn use_up(gateway: &Gateway) -> Reply {
    call(gateway).header("x-used", 15_000).await.assert_ok();
    call(gateway).await.assert_refused(429, "limit")
}

async fn operate(gateway: &Gateway, args: &[&str]) -> Ran {
    let program = Program::outpace().args(args);
    program.env("OUTPACE_ADMIN", gateway.admin_address.to_string()).run().await
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_count_with_no_reset_is_probed_every_five_minutes_even_across_a_restart() {
    let (mock, clock) = (counting().await, FakeClock::wall());
    let setup = Setup::new(&salesforce(&mock, "rate: 15000"));
    let mut gateway = clock.install(setup).await.start().await;

    let refused = use_up(&gateway).await;
    assert!(refused.number("retry-after") <= 300 && refused.number("ratelimit-reset") <= 300);
    assert!(refused.text().contains("by its own count"), "{refused:?}");
    let status = operate(&gateway, &["status"]).await.assert_ok().stdout;
    assert!(status.contains("spent by the provider's count, probe in"), "{status}");

    clock.suspend_for(secs(300));
    use_up(&gateway).await;
    gateway.stop().await;
    gateway.start_again().await;
    call(&gateway).await.assert_refused(429, "limit");
    clock.suspend_for(secs(300));
    for _ in 0..3 {
        call(&gateway).await.assert_ok();
    }
    assert_eq!(mock.count(), 5);
}

#[tokio::test]
async fn resume_clears_a_count_for_good_and_keeps_the_gateways_own_spend() {
    for daily in [
        "rate: 5",
        "rate: 5, observe: { reset: X-Reset }",
        "rate: 5, by: [account, caller]",
        "bucket: 5, refill: 1",
    ] {
        let mock = counting().await;
        let mut gateway = Gateway::start(&salesforce(&mock, daily)).await;
        use_up(&gateway).await;

        let said = operate(&gateway, &["resume", "api"]).await.assert_ok().stdout;
        assert!(said.contains("Cleared the provider's count of daily"), "{said}");
        gateway.kill().await;
        gateway.start_again().await;

        for _ in 0..9 {
            call(&gateway).await;
        }
        assert_eq!(mock.count(), 5, "{daily}");
    }
}

#[tokio::test]
async fn a_count_that_is_not_used_up_is_cleared_only_by_force_and_only_in_its_scope() {
    let mock = counting().await;
    let provider =
        "{ account: { header: Authorization }, accounts: { a: { keys: [a] }, b: { keys: [b] } },
        limits: { daily: { rate: 15000, per: 1d, by: [account, caller],
            observe: { used: { header: Sforce-Limit-Info, member: api-usage } } } } }";
    let gateway = Gateway::before(&mock, provider).await;
    for key in ["a", "b"] {
        call(&gateway).key(key).header("x-used", 7000).await.assert_ok();
    }
    let observed = async || {
        let budgets = gateway.admin().get("/v1/budgets").await.json();
        [0, 1].map(|row| budgets["budgets"][row]["observed_remaining"].as_f64())
    };

    operate(&gateway, &["resume", "api", "account=a"]).await.assert_failed(&["--force"]);
    operate(&gateway, &["resume", "api", "account=a", "--force"]).await.assert_ok();
    assert_eq!(observed().await, [None, Some(8000.0)]);
    operate(&gateway, &["resume", "api", "account=b,caller=anonymous", "--force"])
        .await
        .assert_ok();
    assert_eq!(observed().await, [None, None]);
}

#[tokio::test]
async fn a_resume_at_one_node_lets_the_waiting_and_deferred_calls_of_another_go() {
    let (mock, redis) = (counting().await, RedisServer::start().await);
    let policy = salesforce(&mock, "rate: 15000, observe: { reset: X-Reset }").sharing(&redis);
    let [one, other] =
        Gateway::nodes(&policy.with("providers: { api: { queue: { max_wait: 5h } } }")).await;
    use_up(&one).await;
    call(&other).await.assert_refused(429, "limit");
    let waiting = one.api().post("/", "").spawn();
    one.queued(1).await;
    one.api().post("/", "").header("egress-defer", 86_400).await.assert_status(202);

    let order = json!({ "provider": "api", "force": true });
    let reply = other.admin().call("POST", "/v1/pauses/resume").json(order).await.assert_ok();

    assert_eq!(reply.json()["cleared"], json!([{ "limit": "daily", "scopes": 1 }]));
    waiting.await.unwrap().assert_ok();
    mock.received(3).await;
}

#[tokio::test]
async fn a_higher_amount_clears_the_count_and_another_reload_does_not() {
    let redis = RedisServer::start().await;
    for store in [None, Some(&redis)] {
        let mock = counting().await;
        let policy = |daily| store.into_iter().fold(salesforce(&mock, daily), Policy::sharing);
        let gateway = Gateway::start(&policy("rate: 15000")).await;
        use_up(&gateway).await;

        for (times, (daily, status)) in (1..).zip([("rate: 14000", 429), ("rate: 20000", 200)]) {
            gateway.rewrite(&policy(daily));
            eventually("a reload", async || gateway.events("reloaded the policy").len() == times)
                .await;
            call(&gateway).await.assert_status(status);
        }
        assert_eq!(mock.count(), 2);
    }
}

#[tokio::test]
async fn calls_follow_a_probe_that_stays_silent() {
    let run = async |redis: Option<RedisServer>| {
        let throttle = MockReply::status(429).header("retry-after", 1);
        let (mock, latch) =
            Mock::latched_after(Wire::Plain, Some(throttle), || MockReply::ok("ok")).await;
        let policy =
            redis.iter().fold(Policy::api(&mock, "queue: { max_wait: 25s }"), Policy::sharing);
        let mut nodes = vec![Gateway::start(&policy).await];
        if redis.is_some() {
            nodes.push(Gateway::start(&policy).await);
        }
        nodes[0].api().post("/", "").await.assert_status(429);

        let calls: Vec<_> =
            nodes.iter().cycle().take(7).map(|node| node.api().post("/", "").spawn()).collect();
        mock.received(8).await;

        let arrivals = mock.arrivals();
        for (arrival, earliest) in arrivals[1..].iter().zip([1, 3, 3, 4, 4, 4, 4]) {
            assert!(arrival.at - arrivals[0].at >= secs(earliest));
        }
        latch.open();
        join_all(calls).await.into_iter().for_each(|reply| drop(reply.unwrap().assert_ok()));
    };
    tokio::join!(run(None), run(Some(RedisServer::start().await)));
}
