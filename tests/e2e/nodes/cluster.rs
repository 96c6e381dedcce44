//! Redis Cluster, over whose primaries one provider's accounts are spread.

use futures_util::future::join_all;
use outpace_testkit::*;

use super::{spend_all, throttle};

const PER_ACCOUNT: &str =
    "{ account: { header: Authorization }, limits: { hour: { rate: 12, per: 1h } } }";

fn on_cluster(policy: Policy, servers: &[RedisServer], more: &str) -> Policy {
    policy.sharing(&servers[0]).with(&format!("server: {{ store: {{ cluster: true, {more} }} }}"))
}

/// The other primaries go on serving their slots when one is lost.
async fn cluster() -> Vec<RedisServer> {
    RedisServer::cluster_with("cluster-require-full-coverage no", &[]).await
}

/// One call for each of `accounts` accounts.
async fn statuses(node: &Gateway, accounts: usize) -> Vec<u16> {
    let mut statuses = Vec::new();
    for account in 0..accounts {
        statuses
            .push(node.api().post("/", "").key(&format!("key-{account}")).no_wait().await.status);
    }
    statuses
}

async fn accounts_on(server: &RedisServer) -> usize {
    let keys: Vec<String> = server.query(&["KEYS", "*:api:index:meters:hour"]).await;
    let counts =
        join_all(keys.iter().map(async |key| server.query::<usize>(&["ZCARD", key]).await));
    counts.await.into_iter().sum()
}

#[tokio::test]
async fn the_loss_of_one_primary_affects_only_the_accounts_on_it() {
    let (mut servers, mock) = (cluster().await, Mock::ok(Wire::Plain).await);
    let policy = on_cluster(Policy::api(&mock, PER_ACCOUNT), &servers, "on_failure: refuse");
    let nodes = Gateway::nodes::<2>(&policy).await;
    assert_eq!(statuses(&nodes[0], 90).await, [200; 90]);
    let counts = join_all(servers.iter().map(accounts_on)).await;
    assert!(counts.iter().sum::<usize>() == 90 && counts.iter().all(|it| *it >= 18), "{counts:?}");

    // The first is the only one that the policy names.
    for lost in 0..3 {
        servers[lost].query::<()>(&["SAVE"]).await;
        servers[lost].kill().await;
        nodes[1].has_lost_the_store().await;
        let refused = statuses(&nodes[1], 90).await.into_iter().filter(|status| *status != 200);
        assert_eq!(refused.collect::<Vec<_>>(), vec![503; counts[lost]]);
        servers[lost].start_again().await;
        join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    }

    assert_eq!(nodes[0].api().get("/").key("key-0").await.remaining("hour"), 12 - 4);
}

#[tokio::test]
async fn a_primary_that_comes_back_empty_is_given_back_its_spend_and_pauses() {
    let (mut servers, mock) =
        (cluster().await, Mock::answering_first(Wire::Plain, throttle(600)).await);
    let nodes =
        Gateway::nodes::<2>(&on_cluster(Policy::api(&mock, PER_ACCOUNT), &servers, "")).await;
    assert_eq!(statuses(&nodes[0], 12).await[..2], [429, 200]);

    for server in &mut servers {
        server.kill().await;
        join_all(nodes.iter().map(Gateway::has_lost_the_store)).await;
        server.start_again().await;
        join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    }

    nodes[1].api().get("/").key("key-0").await.assert_refused(429, "paused");
    for account in 1..12 {
        assert_eq!(
            nodes[1].api().get("/").key(&format!("key-{account}")).await.remaining("hour"),
            10
        );
    }
}

#[tokio::test]
async fn a_pause_of_the_whole_provider_stops_every_account_at_once() {
    let (servers, mock) = (cluster().await, Mock::answering_first(Wire::Plain, throttle(2)).await);
    let policy = Policy::api(&mock, PER_ACCOUNT).provider("api", &mock, "throttle: { pause: [] }");
    let nodes = Gateway::nodes::<2>(&on_cluster(policy, &servers, "")).await;

    nodes[0].api().post("/", "").key("first").await.assert_status(429);

    assert_eq!((statuses(&nodes[1], 8).await, mock.count()), (vec![429; 8], 1));
    let calls =
        (0..8).map(|at| nodes[at % 2].api().get("/").key(&format!("key-{at}")).into_future());
    join_all(calls).await.into_iter().for_each(|reply| drop(reply.assert_ok()));
    assert!(mock.arrivals()[1].at - mock.arrivals()[0].at >= secs(2));
}

#[tokio::test]
async fn a_limit_that_a_reload_adds_for_all_accounts_holds_beside_each_accounts_own() {
    let (servers, mock) = (cluster().await, Mock::ok(Wire::Plain).await);
    let policy = on_cluster(Policy::api(&mock, PER_ACCOUNT), &servers, "");
    let nodes = Gateway::nodes::<2>(&policy).await;
    assert_eq!(spend_all(&nodes).await, 12);

    let policy = policy.provider("api", &mock, "limits: { all: { rate: 20, per: 1h, by: [] } }");
    join_all(nodes.iter().map(|node| node.reload(&policy))).await;

    assert_eq!(spend_all(&nodes).await, 0);
    let served = statuses(&nodes[1], 30).await.into_iter().filter(|status| *status == 200).count();
    assert_eq!((served, mock.count()), (20, 32));
    let budgets = nodes[0].admin().get("/v1/budgets?provider=api&limit=100").await.text();
    assert_eq!(budgets.matches("\"hour\"").count(), 21, "{budgets}");
}

#[tokio::test]
async fn calls_that_wait_for_limits_in_two_shards_are_all_served_within_both() {
    let contract = Contract { windows: vec![(4, secs(1))], ..Contract::default() };
    let (servers, provider) = (cluster().await, Strict::start(Wire::Plain, contract).await);
    let yaml = "{ account: { header: Authorization }, margin: 1s, latency_credit: false, queue: { max_wait: 1m },
        limits: { own: { rate: 4, per: 1s }, all: { rate: 20, per: 1s, by: [] } } }";
    let nodes = Gateway::nodes::<2>(&on_cluster(Policy::api(&provider, yaml), &servers, "")).await;

    // Account 0 has a fifth of the calls, so its own limit binds too.
    let key = |at: usize| format!("key-{}", if at.is_multiple_of(5) { 0 } else { at % 12 });
    let calls = (0..80).map(|at| nodes[at % 2].api().post("/", "").key(&key(at)).into_future());
    join_all(calls).await.into_iter().for_each(|reply| drop(reply.assert_ok()));

    let mut times: Vec<_> = provider.arrivals().iter().map(|arrival| arrival.at).collect();
    times.sort();
    assert!(provider.rejected() == 0 && times.windows(21).all(|run| run[20] - run[0] >= secs(1)));
}
