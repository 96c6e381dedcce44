//! Top-level limits.

use futures_util::future::join_all;

use super::*;

const TEAMS: &str = "
callers: { a: { password: p, group: search }, b: { password: p, group: evals } }
limits: { teams: { quota: 20, unit: usd, per: month, by: [group], overrides: { evals: 4 } } }";

/// Two providers at a dollar a call, by their tokens and by a fixed price, and one that is free.
struct Providers([Mock; 3]);

impl Providers {
    async fn start() -> Providers {
        clear_of_midnight("UTC").await;
        Providers([llm().await, Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await])
    }

    fn policy(&self) -> Policy {
        let [llm, geocoder, free] = &self.0;
        let policy = Policy::new(TEAMS).provider("llm", llm, OPENAI).provider("free", free, "");
        policy.provider("geocoder", geocoder, "{ cost: { usd: 1 }, queue: { max_wait: 0s } }")
    }

    fn paid_calls(&self) -> usize {
        self.0[0].count() + self.0[1].count()
    }
}

fn call(gateway: &Gateway, provider: &str, caller: &str) -> Call {
    chat(&gateway.base_url(provider).caller(caller, "p"), "large")
}

async fn flood(nodes: &[Gateway], caller: &str) {
    let calls =
        (0..60).map(|n| call(&nodes[n / 2 % nodes.len()], ["llm", "geocoder"][n % 2], caller));
    for reply in join_all(calls.map(Call::into_future)).await {
        assert!(reply.status == 200 || reply.json()["reason"] == "limit", "{reply:?}");
    }
}

#[tokio::test]
async fn one_budget_holds_over_two_providers_and_its_refusal_explains_itself() {
    let providers = Providers::start().await;
    let nodes = [Gateway::start(&providers.policy()).await];

    flood(&nodes, "a").await;
    assert_eq!(providers.paid_calls(), 20);
    flood(&nodes, "b").await;
    assert_eq!(providers.paid_calls(), 24);

    let refusal = call(&nodes[0], "geocoder", "b").await.assert_refused(429, "limit").text();
    for words in
        ["budget teams for group=evals has spent 4 of 4 usd", "resets at 20", "-01T00:00:00Z"]
    {
        assert!(refusal.contains(words), "{refusal}");
    }
    call(&nodes[0], "free", "b").await.assert_ok();
    let status = nodes[0].operate(&["status"]).run().await.stdout;
    assert!(status.contains("teams") && status.contains("group=evals"), "{status}");
}

#[tokio::test]
async fn it_holds_across_a_reload_a_restart_and_a_crash() {
    let providers = Providers::start().await;
    let mut nodes = [Gateway::start(&providers.policy()).await];
    for step in 0..3 {
        for provider in ["llm", "geocoder"] {
            assert_eq!(call(&nodes[0], provider, "a").await.status, 200, "step {step}");
        }
        match step {
            0 => nodes[0].reload(&providers.policy().with("unmatched: deny")).await,
            1 => nodes[0].restart_with(&providers.policy()).await,
            _ => nodes[0].kill().await,
        }
    }

    nodes[0].start_again().await;
    flood(&nodes, "a").await;

    assert!((15..=20).contains(&providers.paid_calls()), "{}", providers.paid_calls());
}

#[tokio::test]
async fn it_holds_on_several_nodes_with_one_redis_or_a_cluster() {
    for is_cluster in [false, true] {
        let providers = Providers::start().await;
        let servers = if is_cluster {
            RedisServer::cluster().await
        } else {
            vec![RedisServer::start().await]
        };
        let store = format!("server: {{ store: {{ cluster: {is_cluster} }} }}");
        let nodes =
            Gateway::nodes::<3>(&providers.policy().sharing(&servers[0]).with(&store)).await;

        flood(&nodes, "a").await;

        assert_eq!(providers.paid_calls(), 20);
        let dollars = async || usage(&nodes[2], "").await["total"]["units"]["usd"] == 20.0;
        eventually("every node's usage", dollars).await;
    }
}

#[tokio::test]
async fn a_call_that_its_provider_has_no_room_for_takes_nothing_from_the_budget() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let providers = Providers::start().await;
        let scarce = "limits: { hour: { rate: 2, per: 1h } }";
        let policy = providers.policy().provider("geocoder", &providers.0[1], scarce);
        let gateway = match is_shared {
            true => Gateway::nodes::<1>(&policy.sharing(&redis)).await.into_iter().next().unwrap(),
            false => Gateway::start(&policy).await,
        };

        for provider in ["geocoder", "llm"] {
            for _ in 0..30 {
                call(&gateway, provider, "a").await;
            }
        }

        assert_eq!([providers.0[1].count(), providers.0[0].count()], [2, 18]);
    }
}

#[tokio::test]
async fn a_call_that_waits_for_a_shared_slot_goes_when_another_providers_call_ends() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let ((slow, latch), quick) =
            (Mock::latched(Wire::Plain).await, Mock::ok(Wire::Plain).await);
        let policy = Policy::api(&quick, "").provider("slow", &slow, "");
        let policy = policy.with("limits: { together: { concurrency: 1 } }");
        let gateway =
            Gateway::start(&if is_shared { policy.sharing(&redis) } else { policy }).await;
        let first = gateway.base_url("slow").get("/").spawn();
        slow.received(1).await;

        let second = gateway.api().get("/").spawn();
        gateway.queued(1).await;
        assert_eq!(quick.count(), 0);
        latch.open();

        first.await.unwrap().assert_ok();
        second.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn a_wildcard_in_an_override_gives_each_match_that_amount() {
    let providers = Providers::start().await;
    let limit = "limits: { teams: { by: [group, model], providers: [llm],
        overrides: { evals: null, 'group=evals,model=large*': 2, 'group=evals,model=large-2': 3 } } }";
    let gateway = Gateway::start(&providers.policy().with(limit)).await;

    for (caller, model, allowed) in [("b", "large-1", 2), ("b", "large-2", 3), ("a", "large-1", 20)]
    {
        let before = providers.paid_calls();
        for _ in 0..22 {
            chat(&gateway.base_url("llm").caller(caller, "p"), model).await;
        }
        assert_eq!(providers.paid_calls() - before, allowed, "{caller} {model}");
    }
}
