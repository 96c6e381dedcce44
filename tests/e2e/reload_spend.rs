//! A reload erases no spend, whatever the calls from before it still do.

use outpace_testkit::*;
use tokio::time::sleep;

/// A gateway on one of the stores. Its provider holds `/slow` until the latch opens, and says that
/// a call cost what its `X-Cost` asks for.
struct Rig {
    mock: Mock,
    latch: Latch,
    redis: Option<RedisServer>,
}

impl Rig {
    async fn start(is_shared: bool) -> Rig {
        let latch = Latch::default();
        let held = latch.clone();
        let mock = Mock::start(Wire::Plain, move |call| {
            let latch = held.clone();
            async move {
                if call.path() == "/slow" {
                    latch.opened().await;
                }
                let cost = call.header("x-cost").unwrap_or("1".into());
                MockReply::ok("ok").header("x-cost", cost).header("cache-control", "max-age=60")
            }
        });
        let redis = if is_shared { Some(RedisServer::start().await) } else { None };
        Rig { mock: mock.await, latch, redis }
    }

    /// With one limit on tokens, of which a call is expected to cost one.
    fn policy(&self, limit: &str) -> Policy {
        let provider = format!(
            "{{ cost: {{ tokens: {{ estimate: 1, settle: {{ header: X-Cost }} }} }},
                queue: {{ max_wait: 1m }}, limits: {{ main: {{ {limit}, unit: tokens }} }} }}"
        );
        let policy = Policy::api(&self.mock, &provider);
        self.redis.iter().fold(policy, Policy::sharing)
    }

    async fn reload(&self, gateway: &Gateway, limit: &str) {
        gateway.rewrite(&self.policy(limit));
        gateway.logged("reloaded the policy").await;
    }

    /// Calls until the limit refuses, and returns how many calls the provider got from that.
    async fn spend_all(&self, gateway: &Gateway) -> usize {
        let before = self.mock.count();
        while gateway.api().post("/", "").no_wait().await.status == 200 {
            assert!(self.mock.count() - before < 200, "the spend is gone");
        }
        self.mock.count() - before
    }
}

#[tokio::test]
async fn a_call_in_flight_settles_under_the_new_limit() {
    clear_of_midnight("UTC").await;
    for is_shared in [false, true] {
        for new in
            ["rate: 1000, per: 2h", "quota: 1000, per: day", "bucket: 1000, refill: 1, per: 1h"]
        {
            let rig = Rig::start(is_shared).await;
            let gateway = Gateway::start(&rig.policy("rate: 1000, per: 1h")).await;
            let slow = gateway.api().post("/slow", "").header("x-cost", 900).spawn();
            rig.mock.received(1).await;

            rig.reload(&gateway, new).await;
            gateway.api().post("/", "").await.assert_ok();
            rig.latch.open();
            slow.await.unwrap().assert_ok();

            assert_eq!(gateway.api().post("/", "").await.remaining("main"), 98, "{new}");
            assert_eq!(rig.spend_all(&gateway).await, 98, "{new}");
        }
    }
}

#[tokio::test]
async fn calls_that_share_a_miss_do_not_bring_back_the_old_limit() {
    for is_shared in [false, true] {
        for (old, new) in [
            ("rate: 20, per: 1s", "rate: 20, per: 1h"),
            ("bucket: 20, refill: 20, per: 1s", "bucket: 20, refill: 1, per: 1h"),
        ] {
            let rig = Rig::start(is_shared).await;
            let gateway = Gateway::start(&rig.policy(old)).await;
            let pair = [(); 2].map(|()| gateway.api().get("/slow").spawn());
            gateway.metric_reaches("outpace_cache_followers", &[], 1.0).await;
            rig.mock.received(1).await;

            rig.reload(&gateway, new).await;
            // The first call still counts if the reload came within its second.
            assert!((19..=20).contains(&rig.spend_all(&gateway).await));
            sleep(millis(200)).await;
            rig.latch.open();
            for call in pair {
                call.await.unwrap().assert_ok();
            }
            sleep(millis(1300)).await;

            assert_eq!(rig.spend_all(&gateway).await, 0, "{new}");
        }
    }
}

#[tokio::test]
async fn spend_is_carried_over_even_if_no_call_comes_within_the_old_window() {
    let run = async |is_shared, is_rollout: bool| {
        let rig = Rig::start(is_shared).await;
        let (old, new) = ("rate: 5, per: 9s", "rate: 5, per: 1h");
        let mut gateway = Gateway::start(&rig.policy(old)).await;
        let next = if is_rollout { Some(Gateway::start(&rig.policy(new)).await) } else { None };
        assert_eq!(rig.spend_all(&gateway).await, 5);

        match is_rollout {
            true => gateway.stop().await,
            false => rig.reload(&gateway, new).await,
        }
        sleep(millis(9500)).await;

        assert_eq!(rig.spend_all(next.as_ref().unwrap_or(&gateway)).await, 0);
    };
    tokio::join!(run(false, false), run(true, false), run(true, true));
}

#[tokio::test]
async fn a_node_with_the_old_policy_keeps_the_window_that_a_reloaded_one_has_begun() {
    let rig = Rig::start(true).await;
    let [old, new] = Gateway::nodes(&rig.policy("rate: 20, per: 1s")).await;

    rig.reload(&new, "rate: 20, per: 1h").await;
    assert_eq!(rig.spend_all(&new).await, 20);

    assert_eq!(rig.spend_all(&old).await, 0);
    sleep(millis(1300)).await;
    assert_eq!(rig.spend_all(&old).await + rig.spend_all(&new).await, 0);
}
