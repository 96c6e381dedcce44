use super::*;

/// A provider with two pools. A call whose path has `other` in it falls in the second.
async fn pooled(
    pools: [(&'static str, &Allowance); 2],
    state: impl Fn(MockReply, &str, f64, f64) -> MockReply + Send + Sync + 'static,
) -> Mock {
    let pools = pools.map(|(name, allowance)| (name, allowance.clone()));
    Mock::answering(Wire::Plain, move |call| {
        let (name, allowance) = &pools[usize::from(call.path().contains("other"))];
        let (reply, size, left) = allowance.take(1.0);
        state(reply, name, size, left)
    })
    .await
}

async fn github(core: &Allowance, other: &Allowance) -> Mock {
    let reset = epoch_in(3600);
    pooled([("core", core), ("source_import", other)], move |reply, name, size, left| {
        let reply = reply.header("x-ratelimit-limit", size).header("x-ratelimit-remaining", left);
        reply.header("x-ratelimit-reset", reset).header("x-ratelimit-resource", name)
    })
    .await
}

#[tokio::test]
async fn github_counts_a_resource_that_has_no_route_apart_from_core() {
    on_each_store(async |store| {
        let (core, other) = (Allowance::of(40), Allowance::of(5));
        let mock = github(&core, &other).await;
        let gateway = store.gateway(&mock, "preset: github").await;
        let call = |path| gateway.api().post(path, "").key("a");
        // Its reply comes first, and must not be taken for `core`.
        call("/repos/o/r/other").await.assert_ok();
        other.serves_a_crowd(5, || call("/repos/o/r/other")).await;
        core.serves_a_crowd(40, || call("/repos/o/r/issues")).await;
    })
    .await;
}

#[tokio::test]
async fn a_typed_amount_over_a_preset_covers_every_pool() {
    for keys in
        ["limits: { core: { rate: 12 } }", "accounts: { a: { keys: a, limits: { core: 12 } } }"]
    {
        let mock = github(&Allowance::of(40), &Allowance::of(5)).await;
        let gateway = Store(None).gateway(&mock, &format!("{{ preset: github, {keys} }}")).await;
        for _ in 0..4 {
            gateway.api().get("/other").key("a").await.assert_ok();
        }
        assert_eq!(spend_all(|| gateway.api().get("/user").key("a")).await, 8, "{keys}");
    }
}

#[tokio::test]
async fn gitlab_keeps_a_count_for_each_name() {
    on_each_store(async |store| {
        let (api, other, reset) = (Allowance::of(30), Allowance::of(8), epoch_in(600));
        let pools = [("throttle_authenticated_api", &api), ("throttle_files_api", &other)];
        let mock = pooled(pools, move |reply, name, size, left| {
            // The second has a period of 15 seconds, so its amount is stated four times too high.
            let stated = if name.contains("files") { size * 4.0 } else { size };
            let reply = reply.header("ratelimit-limit", stated).header("ratelimit-remaining", left);
            reply.header("ratelimit-reset", reset).header("ratelimit-name", name)
        })
        .await;
        let gateway = store.gateway(&mock, "preset: gitlab").await;
        let call = |path| gateway.api().post(path, "").key("a");
        call("/api/v4/users").await.assert_ok();
        other.serves_a_crowd(8, || call("/api/v4/other")).await;
        api.serves_a_crowd(30, || call("/api/v4/users")).await;
    })
    .await;
}

#[tokio::test]
async fn routes_that_share_a_named_bucket_share_its_amount() {
    const DISCORD: &str = "
        limits:
          bucket:
            rate: auto
            per: 1s
            observe:
              limit: X-RateLimit-Limit
              remaining: X-RateLimit-Remaining
              reset: X-RateLimit-Reset-After
              pool: X-RateLimit-Bucket";
    on_each_store(async |store| {
        let (first, other) = (Allowance::of(20), Allowance::of(10));
        let mock = pooled([("9f2c", &first), ("41ab", &other)], |reply, name, size, left| {
            let reply = reply.header("x-ratelimit-limit", size).header("x-ratelimit-bucket", name);
            reply.header("x-ratelimit-remaining", left).header("x-ratelimit-reset-after", 900.5)
        })
        .await;
        let gateway = store.gateway(&mock, DISCORD).await;
        let call = |path: &str| gateway.api().post(path, "");
        for path in ["/channels/1/messages", "/guilds/1/other", "/users/1/other"] {
            call(path).await.assert_ok();
        }
        let any = || format!("/{}/{}/other", ["guilds", "users"][mock.count() % 2], mock.count());
        other.serves_a_crowd(10, || call(&any())).await;
        first.serves_a_crowd(20, || call("/channels/2/messages")).await;
    })
    .await;
}
