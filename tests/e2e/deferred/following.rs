//! Following many calls: the list of those that have ended, and `Prefer: wait`.

use super::*;

/// The ids after `cursor`, which is moved on.
async fn page(gateway: &Gateway, cursor: &mut String) -> Vec<String> {
    let call = own(gateway).get(&format!("{CALLS}?after={cursor}&limit=7")).key("a");
    let body = call.header("prefer", "wait=30").await.assert_ok().json();
    *cursor = body["next"].as_str().unwrap().into();
    body["calls"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| format!("{CALLS}/{}", call["id"].as_str().unwrap()))
        .collect()
}

#[tokio::test]
async fn the_cursor_misses_and_repeats_nothing_across_restarts_and_nodes() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let policy = store.policy(&mock, "limits: { second: { rate: 20, per: 1s } }");
        let mut nodes = vec![Gateway::start(&policy).await];
        if let Store::Redis(_) = store {
            nodes.push(Gateway::start(&policy).await);
        }
        let (mut submitted, mut listed, mut cursor) = (Vec::new(), Vec::new(), String::new());
        for n in 0..60 {
            submitted.push(defer(nodes[n % nodes.len()].api().get("/").key("a")).await);
        }

        for turn in 0.. {
            listed.extend(page(&nodes[turn % nodes.len()], &mut cursor).await);
            if turn == 2 {
                nodes[0].restart_with(&policy).await;
            } else if listed.len() >= submitted.len() {
                break;
            }
        }

        listed.sort();
        submitted.sort();
        assert_eq!(listed, submitted);
        let rest = own(&nodes[0]).get(&format!("{CALLS}?after={cursor}")).key("a").await.json();
        assert_eq!(rest, json!({ "calls": [], "next": cursor }));
    })
    .await;
}

#[tokio::test]
async fn a_list_has_only_the_calls_of_its_caller_or_its_very_credential() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let policy = store.policy(&mock, "account: { header: Egress-Account, show: true }");
        let gateway = Gateway::start(&policy).await;
        let for_acme = |call: Call| call.header("egress-account", "acme");
        let count = async |call: Call| {
            for_acme(call).await.assert_ok().json()["calls"].as_array().unwrap().len()
        };
        let (api, list) = (gateway.api(), || gateway.api().get(CALLS));
        for call in [api.get("/").key("a"), api.get("/?key=q&page_token=1"), api.get("/")] {
            ended(&gateway, &defer(for_acme(call)).await).await;
        }

        assert_eq!(count(list().key("a")).await, 1);
        assert_eq!(count(api.get(&format!("{CALLS}?key=q"))).await, 1);
        assert_eq!(count(list().key("b")).await, 0);
        for_acme(list()).header("egress-caller", "anonymous:").await.assert_refused(403, "denied");

        gateway
            .reload(&policy.with("callers: { one: { password: p }, two: { password: p } }"))
            .await;
        let [one, two] = ["one", "two"].map(|name| gateway.api().caller(name, "p"));
        defer(for_acme(one.get("/").key("a"))).await;
        assert_eq!(count(one.get(CALLS).header("prefer", "wait=30")).await, 1);
        assert_eq!(count(two.get(CALLS).key("a")).await, 0);
    })
    .await;
}

#[tokio::test]
async fn a_waiting_request_is_answered_by_the_end_of_its_call_its_time_or_a_stop() {
    on_each_store(async |store| {
        let mock = Mock::answering(Wire::Plain, |_| MockReply::ok("the reply")).await;
        let mut gateway = store.gateway(&mock, "").await;
        pause(&gateway).await;
        let location = defer(gateway.api().get("/").key("a")).await;
        let wait = |path: &str, seconds| {
            own(&gateway)
                .get(path)
                .key("a")
                .header("prefer", format!("respond-async, wait={seconds}"))
        };
        let [state, reply] =
            [location.clone(), format!("{location}/response")].map(|path| wait(&path, 200).spawn());
        let nothing = wait(&format!("{CALLS}?after={}", i64::MAX >> 12), 200).spawn();

        let timed_out = wait(&location, 1).await;
        assert_eq!(
            (&timed_out.json()["state"], timed_out.header("preference-applied")),
            (&json!("waiting"), Some("wait=1".into()))
        );
        resume(&gateway).await;

        assert_eq!(state.await.unwrap().json()["state"], "done");
        assert_eq!(reply.await.unwrap().text(), "the reply");
        gateway.stop().await;
        assert_eq!(nothing.await.unwrap().json()["calls"], json!([]));
    })
    .await;
}

#[tokio::test]
async fn a_backlog_behind_a_concurrency_limit_drains_as_fast_as_its_calls_end() {
    let mock = Mock::start(Wire::Plain, async |_| {
        tokio::time::sleep(secs(1)).await;
        MockReply::ok("")
    })
    .await;
    let gateway = Store::Embedded.gateway(&mock, "limits: { parallel: { concurrency: 2 } }").await;
    let first = defer(gateway.api().get("/")).await;
    for _ in 0..100 {
        defer(gateway.api().get("/")).await;
    }
    ended(&gateway, &first).await;

    let backlog = &gateway.admin().get("/v1/calls").await.json()["backlogs"][0];

    let [seconds, waiting] =
        ["drain_seconds", "waiting"].map(|name| backlog[name].as_f64().unwrap());
    assert!(seconds >= waiting / 2.0 - 1.0 && seconds < waiting, "{backlog}");
}
