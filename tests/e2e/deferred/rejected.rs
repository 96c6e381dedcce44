//! Calls whose credential has expired while they waited.

use futures_util::{StreamExt, stream};

use super::*;

const CUSTOMERS: &str = "{ account: { header: Egress-Account, show: true }, limits: { hour: { rate: 9000, per: 1h } } }";

async fn provider() -> Mock {
    let is_fresh = |call: &Arrival| {
        call.header("authorization").is_some_and(|it| it.contains("fresh"))
            || call.target.ends_with("fresh")
    };
    Mock::answering(Wire::Plain, move |call| {
        MockReply::status(if is_fresh(call) { 200 } else { 401 })
    })
    .await
}

async fn backlog_reaches(gateway: &Gateway, counts: [(&str, usize); 3]) {
    eventually(&format!("{counts:?}"), async || {
        let backlog = &gateway.admin().get("/v1/calls").await.json()["backlogs"][0];
        counts.iter().all(|(name, count)| backlog[name] == *count)
    })
    .await;
}

fn replace(client: &Client, body: Value) -> Call {
    client.call("POST", &format!("{CALLS}/credential")).json(body)
}

#[tokio::test]
async fn after_three_401s_the_others_wait_for_a_new_credential_and_all_succeed() {
    on_each_store(async |store| {
        let mock = provider().await;
        let policy = store.policy(&mock, CUSTOMERS);
        let mut gateway = Gateway::start(&policy).await;
        let post = |gateway: &Gateway, key| {
            gateway.api().post("/", "body").key(key).header("egress-account", "acme")
        };
        pause(&gateway).await;
        stream::iter(0..600)
            .map(|_| defer(post(&gateway, "old")))
            .buffer_unordered(16)
            .count()
            .await;
        resume(&gateway).await;

        backlog_reaches(&gateway, [("done", 3), ("held", 597), ("review", 597)]).await;
        gateway.restart_with(&policy).await;
        let rejected = mock.count();
        let check = gateway.operate(&["calls", "--check"]).run().await;
        assert!(check.code == Some(3) && check.stdout.contains("401"), "{check:?}");
        post(&gateway, "fresh-1").await.assert_ok();
        let budget =
            gateway.api().get("/.well-known/outpace/budget").header("egress-account", "acme");
        assert_eq!(budget.await.json()["limits"]["hour"]["waiting"], 0);
        assert_eq!(ended(&gateway, &defer(post(&gateway, "fresh-1")).await).await["status"], 200);
        assert_eq!(
            look(&gateway, &defer(post(&gateway, "old")).await).await["reason"],
            "credential_rejected"
        );

        let (api, new) =
            (gateway.api(), json!({ "headers": { "Authorization": "Bearer fresh-2" } }));
        assert_eq!(
            replace(&api, new.clone())
                .key("stranger")
                .header("egress-account", "acme")
                .await
                .json()["replaced"],
            0
        );
        replace(&api, new.clone()).await.assert_refused(403, "denied");
        for bad in [
            json!({}),
            json!({ "headers": { "Host": "a" } }),
            json!({ "headers": { "Authorization": "a\nb" } }),
        ] {
            replace(&api, bad).key("old").await.assert_refused(400, "bad_request");
        }
        assert_eq!(replace(&api, new).key("old").await.assert_ok().json()["replaced"], 598);

        backlog_reaches(&gateway, [("done", 602), ("held", 0), ("review", 0)]).await;
        assert!(
            rejected < 200 && mock.count() == rejected + 600 && mock.last().body == "body",
            "{rejected}"
        );
        let listed = api.get(&format!("{CALLS}?limit=1000")).key("fresh-2").await.json();
        assert_eq!(
            listed["calls"].as_array().unwrap().iter().filter(|call| call["status"] == 200).count(),
            598
        );
    })
    .await;
}

#[tokio::test]
async fn a_caller_can_name_the_old_credential_by_one_of_its_calls() {
    let mock = provider().await;
    let policy = Store::Embedded
        .policy(&mock, "")
        .with("callers: { one: { password: p }, two: { password: p } }");
    let gateway = Gateway::start(&policy).await;
    let [one, two] = ["one", "two"].map(|name| gateway.api().caller(name, "p"));
    let mut location = String::new();
    for _ in 0..5 {
        location = defer(one.get("/?a=b%20c&access_token=old")).await;
    }
    backlog_reaches(&gateway, [("done", 3), ("held", 2), ("running", 0)]).await;
    let new = json!({ "query": { "access_token": "fresh" }, "call": location.rsplit('/').next() });

    replace(&two, new.clone()).await.assert_refused(404, "not_found");
    assert_eq!(replace(&one, new).await.json()["replaced"], 2);

    backlog_reaches(&gateway, [("done", 5), ("held", 0), ("running", 0)]).await;
    assert_eq!(mock.last().target, "/?a=b%20c&access_token=fresh");
}

#[tokio::test]
async fn data_that_looks_like_a_secret_does_not_keep_calls_from_being_held() {
    let mock = provider().await;
    let gateway = Store::Embedded.gateway(&mock, "").await;
    for item in 0..6 {
        defer(gateway.api().get(&format!("/?key=item{item}")).key("old")).await;
    }

    backlog_reaches(&gateway, [("done", 3), ("held", 3), ("running", 0)]).await;
}
