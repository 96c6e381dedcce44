//! `outpace usage`, `/v1/usage`, and what else reads the history.

use futures_util::{StreamExt, stream};

use super::*;

const CALLERS: &str =
    "callers: { a: { password: p, group: search }, b: { password: p, group: evals } }";
const CUSTOMERS: &str = "{ account: { header: Customer, show: true }, cost: { usd: 0.25 } }";

/// Three dollars for `search`, and a dollar and a cent for `evals`.
async fn spend(gateway: &Gateway) {
    for (caller, model) in
        [("a", "large"), ("a", "large"), ("a", "large-2"), ("b", "large"), ("b", "small")]
    {
        chat(&gateway.api().caller(caller, "p"), model).await.assert_ok();
    }
}

/// Each row's `names` and dollars.
async fn rows(gateway: &Gateway, query: &str, names: &[&str]) -> Vec<String> {
    let row = |row: &Value| {
        let names: Vec<_> = names.iter().map(|name| row[name].as_str().unwrap()).collect();
        format!("{} {}", names.join(" "), row["units"]["usd"])
    };
    usage(gateway, query).await["usage"].as_array().unwrap().iter().map(row).collect()
}

async fn call_for_each(gateway: &Gateway, customers: usize) {
    let call = |n| gateway.api().get("/").header("customer", format!("c{n}")).into_future();
    let replies = stream::iter(0..customers).map(call).buffer_unordered(16);
    replies.for_each(async |reply| drop(reply.assert_ok())).await;
}

#[tokio::test]
async fn a_report_is_grouped_filtered_and_ordered() {
    clear_of_midnight("Asia/Tokyo").await;
    let mock = llm().await;
    let gateway = Gateway::start(&Policy::api(&mock, OPENAI).with(CALLERS)).await;
    spend(&gateway).await;
    total(&gateway, 5).await;

    assert_eq!(rows(&gateway, "since=7d&by=group", &["group"]).await, ["evals 1.01", "search 3.0"]);
    assert_eq!(
        rows(
            &gateway,
            "by=Model,+group&order=usd&limit=2&group=search&group=none",
            &["model", "group"]
        )
        .await,
        ["large search 2.0", "large-2 search 1.0"]
    );
    assert_eq!(
        rows(&gateway, "by=group&model=large*&route=none&route=generate", &["group"]).await,
        ["evals 1.0", "search 3.0"]
    );
    let today = jiff::Timestamp::now().in_tz("Asia/Tokyo").unwrap().date();
    assert_eq!(
        rows(&gateway, "by=day&timezone=Asia/Tokyo", &["day"]).await,
        [format!("{today} 4.01")]
    );
    assert_eq!(rows(&gateway, "since=2020-01&until=2020-02", &[]).await, [""; 0]);

    let table =
        gateway.operate(&["usage", "--by", "group", "model=small"]).run().await.assert_ok().stdout;
    assert!(
        table.contains("evals") && table.contains("0.0100") && !table.contains("search"),
        "{table}"
    );
    let json = gateway.operate(&["usage", "--json"]).run().await.json();
    assert_eq!(
        (&json["usage"][0]["provider"], &json["usage"][0]["calls"]),
        (&json!("api"), &json!(5))
    );
    for (flags, cause) in [
        (["--by", "team"], "no name \"team\""),
        (["--since", "lately"], "`since`"),
        (["--timezone", "Mars"], "`timezone`"),
        (["--order", "size"], "`order`"),
        (["--by", "hour,day"], "one of hour"),
    ] {
        gateway.operate(&[&["usage"], &flags[..]].concat()).run().await.assert_failed(&[cause]);
    }
}

#[tokio::test]
async fn users_text_stays_text_in_csv() {
    let mock = llm().await;
    let gateway = Gateway::before(&mock, "preset: openai").await;
    for model in ["=1+1", "a,\"b\"", "-2"] {
        chat(&gateway.api(), model).await.assert_ok();
    }
    total(&gateway, 3).await;

    let csv = gateway.operate(&["usage", "--by", "model", "--csv"]).run().await.assert_ok().stdout;

    let starts = ["model,calls,", "'-2,1,", "'=1+1,1,", "\"a,\"\"b\"\"\",1,"];
    assert!(
        csv.lines().count() == 4 && csv.lines().zip(starts).all(|(line, it)| line.starts_with(it)),
        "{csv}"
    );
    assert_eq!(gateway.admin().get("/v1/usage?by=model&format=csv").await.text(), csv);
}

#[tokio::test]
async fn a_stop_loses_nothing_and_a_crash_only_the_last_seconds() {
    let (mock, redis) = (llm().await, RedisServer::start().await);
    let policy = Policy::api(&mock, OPENAI).with(CALLERS);
    for policy in [policy.clone(), policy.sharing(&redis)] {
        let mut gateway = Gateway::start(&policy).await;
        spend(&gateway).await;
        gateway.restart_with(&policy).await;
        assert_eq!(usage(&gateway, "").await["total"]["calls"], 5);

        spend(&gateway).await;
        tokio::time::sleep(secs(10)).await;
        gateway.kill().await;
        gateway.start_again().await;
        assert_eq!(usage(&gateway, "").await["total"]["units"]["usd"], 8.02);
    }
}

#[tokio::test]
async fn calls_during_an_outage_of_redis_are_stored_after_it() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, CUSTOMERS).sharing(&redis);
    let nodes = Gateway::nodes::<2>(&policy.with("server: { store: { timeout: 500ms } }")).await;

    redis.freeze().await;
    nodes[0].has_lost_the_store().await;
    call_for_each(&nodes[0], 4).await;
    redis.thaw().await;

    assert_eq!(total(&nodes[1], 4).await["units"]["usd"], 1.0);
}

#[tokio::test]
async fn each_of_3000_customers_has_a_row_and_past_max_rows_totals_stay_exact() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, CUSTOMERS).await;
    call_for_each(&gateway, 3000).await;
    total(&gateway, 3000).await;
    let all = rows(&gateway, "by=account", &["account"]).await;
    assert!(all.len() == 3000 && all.iter().all(|row| row.ends_with(" 0.25")));

    let small = Policy::api(&mock, CUSTOMERS).with("server: { history: { max_rows: 10 } }");
    let gateway = Gateway::start(&small).await;
    call_for_each(&gateway, 400).await;
    assert_eq!(total(&gateway, 400).await["units"]["usd"], 100.0);
    let all = rows(&gateway, "by=account&order=usd", &["account"]).await;
    assert!(all.len() < 100 && all[0].starts_with("other "), "{all:?}");
}

#[tokio::test]
async fn top_spenders_survive_a_restart_and_cover_all_nodes() {
    clear_of_midnight("UTC").await;
    let (mock, redis) = (llm().await, RedisServer::start().await);
    let cap = "limits: { cap: { quota: 100, unit: usd, per: month } }";
    let policy = Policy::api(&mock, OPENAI).with(CALLERS).with(cap);
    let spenders = async |gateway: &Gateway| {
        let all = gateway.admin().get("/v1/spenders").await.json();
        let of_cap = all["spenders"].as_array().unwrap().iter().filter(|it| it["limit"] == "cap");
        Value::from_iter(of_cap.map(|it| json!([it["caller"], it["spent"]])))
    };

    let mut gateway = Gateway::start(&policy).await;
    spend(&gateway).await;
    gateway.restart_with(&policy).await;
    assert_eq!(spenders(&gateway).await, json!([["a", 3.0], ["b", 1.01]]));

    let nodes = Gateway::nodes::<2>(&policy.sharing(&redis)).await;
    for node in &nodes {
        spend(node).await;
    }
    let has_both = async || spenders(&nodes[0]).await == json!([["a", 6.0], ["b", 2.02]]);
    eventually("both nodes' spend", has_both).await;
}

#[tokio::test]
async fn the_access_log_has_the_group_shown_values_and_units() {
    let (mock, off) = (llm().await, "server: { history: false }");
    let setup = Setup::new(&Policy::api(&mock, OPENAI).with(CALLERS).with(off));
    let mut gateway = setup.args(&["--access-log", "access.log"]).start().await;
    chat(&gateway.api().caller("a", "p"), "large").await.assert_ok();
    gateway.operate(&["usage"]).run().await.assert_failed(&["server.history"]);
    gateway.stop().await;

    let line: Value =
        serde_json::from_slice(&std::fs::read(gateway.path("access.log")).unwrap()).unwrap();
    let seen =
        json!([line["group"], line["values"]["model"], line["units"]["usd"], line["estimated"]]);
    assert_eq!(seen, json!(["search", "large", 1.0, false]));
    assert!(!gateway.path(".outpace/usage.db").exists());
}
