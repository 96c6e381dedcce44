//! `outpace status`, `pause`, `resume` and `incidents`, against a running gateway.

use std::fs;

use outpace_testkit::*;
use serde_json::Value;

use crate::scene::{READ_TOKEN, Scene};

/// Some line has these words, in this order.
#[track_caller]
fn assert_row(text: &str, words: &str) {
    let fits = |line: &str| {
        let mut own = line.split_whitespace();
        words.split(' ').all(|word| own.any(|own| own == word))
    };
    assert!(text.lines().any(fits), "no row with {words:?} in:\n{text}");
}

/// `script` in a shell that has the gateway's binary as `$0`.
fn shell(scene: &Scene, script: &str) -> Program {
    let program = Program::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_outpace")]);
    let program = program.env("OUTPACE_ADMIN_TOKEN", crate::scene::TOKEN);
    program.env("OUTPACE_ADMIN", scene.gateway.admin_address.to_string())
}

#[tokio::test]
async fn status_shows_whose_limit_runs_out_who_spends_it_and_who_waits() {
    let scene = Scene::start().await;

    let text = scene.command(&["status"]).run().await.assert_ok().stdout;

    assert_row(&text, "api account=acme daily provider's 35 100 65 20 runs out (most by export)");
    assert_row(&text, "api project=none projects ours ok");
    assert_row(&text, "export api account=acme daily 30 30%");
    assert_row(&text, "api initech billing 2 a pause");
    assert_row(&text, "api account=initech operator migration");
    assert!(!text.contains('\x1b'), "colour in a pipe");
    let report = scene.command(&["status", "acme", "--json"]).run().await.assert_ok().json();
    assert_eq!(report["budgets"][0]["used"], 35.0);
    assert_eq!((&report["totals"]["budgets"], &report["totals"]["pauses"]), (&1.into(), &0.into()));
}

#[tokio::test]
async fn status_check_exits_with_3_only_where_a_person_is_needed() {
    let scene = Scene::start().await;

    for (word, code) in [("acme", 3), ("globex", 3), ("projects", 0)] {
        let ran = scene.command(&["status", "--check", word]).run().await;
        assert_eq!(ran.code, Some(code), "{ran:#?}");
    }
}

#[tokio::test]
async fn status_watch_goes_on_until_its_reader_leaves() {
    let scene = Scene::start().await;

    let script = r#""$0" status --watch --every 10ms --json | head -n 3"#;
    let ran = shell(&scene, script).run().await.assert_ok();

    let reports = ran.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(reports.filter(|report| report["totals"]["queues"] == 1).count(), 3);
    assert_eq!(ran.stderr, "");
}

#[tokio::test]
async fn pause_stops_one_account_until_resume() {
    let scene = Scene::start().await;
    let call = |account| scene.call("app", account, "/").no_wait();

    let by_key = r#"printf 'unlisted-key\r\n' | "$0" pause api --key-stdin --reason leak"#;
    shell(&scene, by_key).run().await.assert_ok();
    let pause = ["pause", "api", "--account", "acme", "--reason", "runaway", "--for", "30 m"];
    assert_row(&scene.command(&pause).run().await.assert_ok().stdout, "account=acme runaway");
    let sent = scene.mock.count();
    call("unlisted").await.assert_refused(429, "paused");
    let refusal = call("acme").await.assert_refused(429, "paused");
    assert!((1700..=1801).contains(&refusal.number("retry-after")));
    assert_eq!(scene.mock.count(), sent);
    call("hooli").await.assert_ok();

    scene.command(&["resume", "api", "account=acme"]).run().await.assert_ok();
    scene.call("app", "acme", "/").await.assert_ok();
}

#[tokio::test]
async fn what_is_not_one_key_pauses_nothing() {
    let scene = Scene::start().await;
    for (input, cause) in [(r"a\nb\n", "several lines"), ("Authorization: Bearer a", "its header")]
    {
        let by_key = format!(r#"printf '{input}' | "$0" pause api --key-stdin --reason leak"#);
        shell(&scene, &by_key).run().await.assert_failed(&[cause]);
    }
    assert!(!scene.gateway.log().contains("leak"));
}

#[tokio::test]
async fn the_manuals_brake_slows_one_caller_and_no_other() {
    let scene = Scene::start().await;
    let manual = fs::read_to_string(project_path("docs/guides/on-call.md")).unwrap();
    let brake = manual.lines().map(str::trim).find(|line| line.starts_with("brake:")).unwrap();

    let limits = format!("providers: {{ api: {{ limits: {{ {brake} }} }} }}");
    scene.gateway.rewrite(&scene.policy.clone().with(&limits));
    scene.gateway.logged("reloaded the policy").await;

    let sent = scene.mock.count();
    for caller in ["export", "orders"].repeat(10) {
        scene.call(caller, "hooli", "/").no_wait().await;
    }
    assert_eq!(scene.mock.count() - sent, 6 + 10);
}

#[tokio::test]
async fn resume_says_what_still_holds_the_calls() {
    let scene = Scene::start().await;
    let run = |args| scene.command(args).run();

    run(&["resume", "api", "account=globex"]).await.assert_failed(&["asked for", "--force"]);
    run(&["resume", "api"]).await.assert_failed(&["account=globex", "account=initech"]);
    run(&["pause", "api", "", "--reason", "unset"]).await.assert_failed(&["scope is empty"]);
    run(&["pause", "api", "--reason", "audit", "--for", "20m"]).await.assert_ok();
    let ran = run(&["resume", "api", "account=initech"]).await;
    assert_eq!((ran.code, scene.waited_calls_sent()), (Some(3), 0));
    assert_row(&ran.stdout, "(all) operator audit");

    run(&["resume", "api"]).await.assert_ok();
    scene.released().await;
    run(&["resume", "api", "account=globex", "--force"]).await.assert_ok();
    scene.call("app", "globex", "/").await.assert_ok();
}

#[tokio::test]
async fn incidents_come_as_a_table_as_json_and_as_csv_without_formulas() {
    let scene = Scene::start().await;
    scene.call("app", "acme", "/items/9").header("x-throttle", "=1+1").await.assert_status(429);
    scene.call("app", "other", "/").header("x-throttle", 30).await.assert_status(429);
    let run = async |flags: &[&str]| scene.command(&["incidents"]).args(flags).run().await;

    assert_row(&run(&[]).await.assert_ok().stdout, "account=globex orders 429 2h nonstandard");
    assert_row(&run(&["--limit", "2"]).await.stdout, "There are more;");
    let flagged = run(&["--review", "--json", "--since", "1h"]).await.assert_ok().json();
    assert_eq!(flagged["incidents"].as_array().unwrap().len(), 2);

    let text = run(&["--csv"]).await.assert_ok().stdout;
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let column = reader.headers().unwrap().iter().position(|name| name == "retry_after").unwrap();
    let cells: Vec<_> = reader.records().map(|row| row.unwrap()[column].to_owned()).collect();
    assert_eq!(cells, ["30", "'=1+1", "2h"]);
}

#[tokio::test]
async fn the_commands_find_the_gateway_by_its_policy_or_say_why_not() {
    let mut scene = Scene::start().await;
    let (admin, proxy) = (scene.gateway.admin_address.to_string(), scene.gateway.address);
    let policy = scene.policy.clone().with(&format!("server: {{ admin: '{admin}' }}"));
    fs::write(scene.gateway.path("fixed.yaml"), policy.text()).unwrap();

    scene.gateway.command(&["status", "--config", "fixed.yaml"]).run().await.assert_ok();
    let bare = Program::outpace().args(["status", "--admin", &admin]);
    bare.run().await.assert_failed(&["OUTPACE_ADMIN_TOKEN"]);
    let reader = scene.command(&["pause", "api", "--reason", "r", "--token", READ_TOKEN]);
    reader.run().await.assert_failed(&["may only read"]);
    let wrong_port = scene.command(&["status", "--admin", &proxy.to_string()]);
    wrong_port.run().await.assert_failed(&["the proxy's port"]);
    scene.gateway.kill().await;
    scene.command(&["status"]).run().await.assert_failed(&[&admin]);
}
