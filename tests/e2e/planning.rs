//! `plan`, with a demand and with a real gateway's access log.

use std::fs;

use outpace_testkit::*;
use serde_json::{Value, json};

const SYNC: &str =
    "{ provider: crm, every: 6h, steps: [{ records: 2500, page_size: 100 }, { records: 2500 }] }";

fn crm(keys: &str) -> Policy {
    Policy::new(&format!("providers: {{ crm: {{ hosts: api.crm.example, {keys} }} }}"))
}

async fn plan_with(policy: &Policy, demand: &str, flags: &[&str]) -> Ran {
    let setup = Setup::new(policy).file("demand.yaml", demand);
    setup.command(&["plan", "demand.yaml", "--start", "2027-01-04T00:00Z"]).args(flags).run().await
}

/// Also holds the exit code to the verdict.
async fn plan(limits: &str, demand: &str) -> Value {
    let ran = plan_with(&crm(&format!("limits: {{ {limits} }}")), demand, &["--json"]).await;
    assert_eq!(ran.code, Some(i32::from(ran.json()["fits"] != true)), "{ran:#?}");
    ran.json()
}

fn task(yaml: &str) -> String {
    format!("tasks: {{ job: {yaml} }}")
}

#[tokio::test]
async fn calls_are_counted_by_run_day_and_30_days() {
    let batches = "steps: [{ records: 1001, batch_size: 200 }, { calls: 4, interval: 5s }]";
    for (yaml, counts) in [
        (SYNC, json!([2525, 10_100, 303_000])),
        ("{ provider: crm, every: 5m, steps: [{ calls: 1 }] }", json!([1, 288, 8_640])),
        ("{ provider: crm, every: 1m }", json!([1, 1_440, 43_200])),
        ("{ provider: crm, every: 1h, retries: 25% }", json!([1.25, 30, 900])),
        (&format!("{{ provider: crm, {batches} }}"), json!([10, 10, 10])),
    ] {
        let plan = plan("", &task(yaml)).await;
        let fields = ["calls_per_run", "calls_per_day", "calls_per_30_days"];
        assert_eq!(json!(fields.map(|field| &plan["tasks"]["job"][field])), counts);
        assert_eq!(
            plan["simulated"]["calls"].as_u64().unwrap() / 10,
            counts[1].as_u64().unwrap() / 10
        );
    }
}

#[tokio::test]
async fn eighty_a_minute_against_sixty_grows_by_twenty_however_they_arrive() {
    let policy = crm("limits: { minute: { rate: 60, per: 1m } }");
    for arrivals in ["rate: 80, per: 1m", "every: 1m, steps: { calls: 80 }"] {
        let demand = task(&format!("{{ provider: crm, {arrivals} }}"));
        let ran = plan_with(&policy, &demand, &["--json", "--max-calls", "6000"]).await;
        assert_eq!(ran.code, Some(1));
        let job = &ran.json()["tasks"]["job"];
        assert_eq!(job["backlog_growth_per_minute"], 20);
        assert_eq!(job["binding"]["limit"], "minute");
        // The admission agrees: what is served after t minutes was due after three quarters of t.
        let behind = job["run_seconds"].as_f64().unwrap();
        let share = behind / ran.json()["simulated"]["seconds"].as_f64().unwrap();
        assert!((0.23..0.27).contains(&share), "{share}");
    }
}

#[tokio::test]
async fn two_calls_a_second_of_three_seconds_need_six_in_flight() {
    for (cap, workers, code) in [(6, 6, 0), (5, 6, 1), (6, 5, 1)] {
        let policy = crm(&format!("limits: {{ parallel: {{ concurrency: {cap} }} }}"));
        let job =
            format!("{{ provider: crm, rate: 2, per: 1s, duration: 3s, workers: {workers} }}");
        let ran = plan_with(&policy, &task(&job), &["--json", "--max-calls", "1000"]).await;
        assert_eq!(ran.json()["tasks"]["job"]["concurrency_needed"], 6);
        assert_eq!(ran.code, Some(code), "{ran:#?}");
    }
}

#[tokio::test]
async fn a_run_takes_as_long_as_the_limits_make_it_and_must_end_in_time() {
    let job =
        |within| task(&format!("{{ provider: crm, within: {within}, steps: {{ calls: 101 }} }}"));
    let in_time = plan("second: { rate: 10, per: 1s }", &job("11s")).await;
    assert_eq!(in_time["tasks"]["job"]["run_seconds"], 10);
    assert_eq!(in_time["fits"], true);
    assert_eq!(plan("second: { rate: 10, per: 1s }", &job("9s")).await["fits"], false);
}

#[tokio::test]
async fn a_monthly_quota_is_judged_on_its_longest_month_from_one_simulated_day() {
    for (quota, fits) in [(8_928, true), (8_927, false)] {
        let limit = format!("month: {{ quota: {quota}, per: month }}");
        let plan = plan(&limit, &task("{ provider: crm, every: 5m }")).await;
        assert_eq!((&plan["fits"], &plan["simulated"]["seconds"]), (&json!(fits), &json!(86_400)));
    }
}

#[tokio::test]
async fn reserves_headroom_and_costs_count_against_those_whom_they_stop() {
    let limit = "limits: { daily: { quota: 1000, per: day, unit: points, \
                 reserve: { orders: 500 }, headroom: { low: 100 } } }";
    for (who, points, code) in [
        ("caller: orders", 100, 0),
        ("caller: other", 50, 0),
        ("caller: other", 51, 1),
        ("priority: low", 40, 0),
        ("priority: low", 41, 1),
        ("priority: low", 401, 1),
    ] {
        let steps = format!("steps: {{ calls: 10, cost: {{ points: {points} }} }}");
        let demand = task(&format!("{{ provider: crm, every: 1d, {who}, {steps} }}"));
        let ran = plan_with(&crm(limit), &demand, &[]).await;
        assert_eq!(ran.code, Some(code), "{who}, {points}: {ran:#?}");
    }
}

#[tokio::test]
async fn an_outage_drains_at_the_pace_of_the_spare_capacity() {
    let demand =
        task("{ provider: crm, rate: 4, per: 1m }") + "\noutage: { after: 1h, duration: 1h }";
    let plan = plan("minute: { rate: 6, per: 1m, spread: true }", &demand).await;
    let drain = plan["tasks"]["job"]["drain_seconds"].as_f64().unwrap();
    assert!((drain / 7_200.0 - 1.0).abs() < 0.01, "240 calls at 2 a minute took {drain}");
}

#[tokio::test]
async fn bad_input_exits_with_2_and_names_its_line() {
    for (line, words) in [
        ("evrey: 5m", &["demand.yaml:4", "`every`"][..]),
        ("route: serach", &["demand.yaml:4", "`search`"]),
        ("account: other", &["demand.yaml:4", "unknown account"]),
        ("cost: { tokens: 5 }", &["demand.yaml:4", "tokens"]),
        ("steps: { records: 5, page_size: 0 }", &["demand.yaml:4", "at least 1"]),
        ("steps: { records: 5, calls: 5 }", &["demand.yaml:4", "`calls`, or `records`"]),
        ("every: 0s", &["more than 0s"]),
        ("rate: 5", &["`rate` with `per`"]),
        ("every: 1us", &["10 billion"]),
        ("workers: 1_000_000", &["100,000"]),
    ] {
        let demand = format!("\u{feff}tasks:\r\n  job:\r\n    provider: crm\r\n    {line}\r\n");
        let ran = plan_with(&crm("routes: { search: { match: /search } }"), &demand, &[]).await;
        assert_eq!(ran.assert_failed(words).code, Some(2));
    }
}

#[tokio::test]
async fn the_example_fits_without_the_policys_secrets_and_is_drawn() {
    let dir = tempfile::tempdir().unwrap();
    let svg = dir.path().join("day.svg");
    let plan = Program::outpace().dir(project_path("config/examples"));
    let plan = plan.args(["plan", "demand.yaml", "--config", "shared-daily-quota.yaml", "--svg"]);
    plan.args([&svg]).run().await.assert_ok();
    assert!(fs::read_to_string(svg).unwrap().contains("Spend of crm/daily"));
}

#[tokio::test]
async fn a_real_log_replays_to_what_happened_and_to_what_other_limits_would_do() {
    let mock = Mock::answering(Wire::Plain, |_| MockReply::ok("").header("x-cost", 10)).await;
    let policy = |points: u32| {
        let keys = format!(
            "account: {{ header: Authorization }}
routes:
  write:
    match: 'POST /repos/{{repo}}'
    cost: {{ points: {{ estimate: {{ length: items }}, settle: {{ header: x-cost }} }} }}
limits: {{ hourly: {{ rate: {points}, per: 1h, unit: points, by: [account, repo] }} }}"
        );
        Policy::api(&mock, &keys)
    };
    let mut gateway = Setup::new(&policy(21)).args(&["--access-log", "access.log"]).start().await;
    let client = gateway.api().caller("orders", "planted");
    for (repo, items, status) in [(1, 2, 200), (1, 2, 200), (1, 2, 429), (2, 2, 200), (3, 30, 200)]
    {
        let call = client.call("POST", &format!("/repos/planted{repo}?q=planted")).key("planted");
        call.json(json!({ "items": vec!["planted"; items] })).await.assert_status(status);
        // The virtual clock ticks in milliseconds, so a reply needs one before the next call.
        tokio::time::sleep(millis(5)).await;
    }
    gateway.stop().await;

    let log = fs::read_to_string(gateway.path("access.log")).unwrap();
    assert!(!log.contains("planted"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let priced = |outcome: &str| {
        let line = lines.iter().find(|line| line["outcome"] == outcome).unwrap();
        json!([line["version"], line["estimate"]["points"], line["cost"]["points"]])
    };
    assert_eq!(priced("forwarded"), json!([1, 2.0, 10.0]));
    assert_eq!(priced("limit"), json!([1, 2.0, null]));
    assert_eq!(lines[4]["estimate"]["points"], 21.0);

    let replay = async |points, log: &str| {
        let setup = Setup::new(&policy(points)).file("log", log);
        setup.command(&["plan", "--replay", "log", "--json"]).run().await
    };
    for (points, refused) in [(21, 1), (30, 0), (11, 2)] {
        let ran = replay(points, &log).await;
        let orders = &ran.json()["callers"][0];
        assert_eq!(orders["logged"]["refused"], 1);
        assert_eq!(orders["replayed"]["refused"], refused, "{points}: {ran:#?}");
        assert_eq!(orders["limits"]["hourly"].as_i64().unwrap_or(0), i64::from(refused));
        assert_eq!(ran.code, Some(refused.min(1)));
    }
    let text =
        Setup::new(&policy(11)).file("log", &log).command(&["plan", "--replay", "log"]).run().await;
    assert!(
        text.stdout.lines().any(|line| line.contains("orders") && line.ends_with("hourly")),
        "{text:#?}"
    );
    assert_eq!(replay(30, &log[..log.len() - 20]).await.assert_ok().json()["calls"], 4);
    replay(30, &log.replace("\"version\":1", "\"version\":2"))
        .await
        .assert_failed(&["log:1", "version 2"]);
    replay(30, &log.replace("\"write\"", "\"wrote\"")).await.assert_failed(&["log:1", "`write`"]);
}

#[tokio::test]
async fn one_run_may_use_each_month_that_it_reaches_into() {
    for (within, fits) in [("27d", false), ("30d", true)] {
        let job = format!("{{ provider: crm, within: {within}, steps: [{{ calls: 150 }}] }}");
        assert_eq!(plan("month: { quota: 100, per: month }", &task(&job)).await["fits"], fits);
    }
}

#[tokio::test]
async fn a_backlog_grows_by_the_mean_month_and_not_by_the_busiest() {
    for (calls, grows) in [(90, false), (110, true)] {
        let job = format!("{{ provider: crm, every: 30d, steps: [{{ calls: {calls} }}] }}");
        let plan = plan("month: { quota: 100, per: month }", &task(&job)).await;
        assert_eq!(plan["tasks"]["job"]["backlog_growth_per_minute"] != 0, grows);
    }
}
