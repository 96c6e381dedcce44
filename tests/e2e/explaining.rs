//! `explain`, the limits sheet, completions, and the page that documents the offline commands.

use std::fs;

use outpace_testkit::*;
use serde_json::json;

#[tokio::test]
async fn explain_gives_the_account_that_the_gateway_gives_and_shows_no_key() {
    let mock = Mock::ok(Wire::Plain).await;
    let keys = "{ account: { header: Authorization }, limits: { hourly: { rate: 1, per: 1h } } }";
    let gateway = Gateway::before(&mock, keys).await;
    gateway.api().post("/", "").key("planted").await.assert_ok();
    let refusal = gateway.api().post("/", "").key("planted").await.assert_refused(429, "limit");

    for url in [mock.url("/planted?q=planted"), "/api/planted".into()] {
        let words = ["explain", "post", &url, "-H", "Authorization: Bearer planted", "--json"];
        let ran = gateway.command(&words).run().await.assert_ok();
        assert_eq!(ran.json()["account"], refusal.json()["account"]);
        assert!(!format!("{ran:?}").contains("planted"), "{ran:#?}");
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn explain_prices_a_body_and_tells_a_refusal_from_bad_input() {
    let explain = |url: &str, body: &str| {
        let program = Program::outpace().dir(project_path("config/examples"));
        let program = program.args(["explain", "POST", url, "-d", body, "--caller", "triage"]);
        program.args(["--config", "tokens-and-money.yaml", "--json"]).run()
    };
    let chat = "https://api.llm.example/v1/chat/completions";
    let small = explain(chat, r#"{"model":"small","max_tokens":50000}"#).await.assert_ok().json();
    let tokens = &small["limits"][1];
    assert_eq!(
        json!([tokens["cost"], tokens["scope"]]),
        json!([50_009.0, "account=default,model=small"])
    );

    let large = explain(chat, r#"{"model":"large","max_tokens":50000}"#).await.assert_ok().json();
    assert_eq!(large["limits"][1]["cost"], 30_000.0);
    let unknown = explain("/nobody/", "").await;
    assert_eq!(
        (unknown.code, &unknown.json()["refusal"]["reason"]),
        (Some(1), &json!("not_found"))
    );
    assert!(explain("other.example", "").await.assert_ok().json()["provider"].is_null());
    assert_eq!(explain("ftp://api.llm.example", "").await.code, Some(2));
}

#[tokio::test]
async fn check_warns_of_an_old_review_and_wants_secrets_unless_told_not_to() {
    let reviewed = |days: i64| {
        let date =
            (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24 * days)).strftime("%F");
        format!("docs: {{ reviewed: {date} }}, limits: {{ second: {{ rate: 5, per: 1s }} }}")
    };
    let setup = Setup::new(&Policy::new(&format!(
        "callers: {{ orders: {{ password: '${{ORDERS}}' }} }}
providers: {{ fresh: {{ hosts: a.example, {} }}, old: {{ hosts: b.example, {} }} }}",
        reviewed(360),
        reviewed(370)
    )));

    let strict = setup.command(&["check", "--json"]).run().await.assert_failed(&["ORDERS"]);
    assert_eq!(strict.json()["valid"], false);
    let ran = setup.command(&["check", "--json", "--without-secrets"]).run().await.assert_ok();
    assert!(ran.stderr.contains("limits of old") && !ran.stderr.contains("fresh"), "{ran:#?}");
    assert_eq!(ran.json()["limits"][1]["window_seconds"], 1.0);
}

#[tokio::test]
async fn bash_completes_a_command() {
    let script = Program::outpace().args(["completions", "bash"]).run().await.assert_ok().stdout;
    let dir = tempfile::tempdir().unwrap();
    let ask =
        "COMP_WORDS=(outpace expl) COMP_CWORD=1; _outpace outpace expl outpace; echo $COMPREPLY";
    fs::write(dir.path().join("try"), script + ask).unwrap();
    assert_eq!(Program::new("bash").args(["try"]).dir(&dir).run().await.stdout, "explain\n");
}

/// A block that starts with `# NAME` is that file, and one that starts with `$` is run.
#[tokio::test]
async fn the_planning_page_shows_what_its_commands_print() {
    let page = fs::read_to_string(project_path("docs/reference/planning.md")).unwrap();
    let (dir, mut commands) = (tempfile::tempdir().unwrap(), 0);
    for block in page.split("```").skip(1).step_by(2) {
        let [_, first, rest] = block.splitn(3, '\n').collect::<Vec<_>>()[..] else { continue };
        if let Some(name) = first.strip_prefix("# ") {
            fs::write(dir.path().join(name), rest).unwrap();
        } else if let Some(words) = first.strip_prefix("$ outpace ") {
            let ran = Program::outpace().args(shlex::split(words).unwrap()).dir(&dir).run().await;
            assert_eq!(ran.stdout, rest, "{first}\n{}{}", ran.stdout, ran.stderr);
            commands += 1;
        }
    }
    assert!(commands >= 3);
}

#[tokio::test]
async fn check_warns_of_files_that_would_stop_a_start_and_of_a_capture_in_another_style() {
    let setup = Setup::new(&Policy::new(
        "server: { upstream_ca: absent.pem, ca: { cert: a.pem, key: a.key }, state_dir: outpace.yaml }
providers: { api: { hosts: a.example, routes: { item: { match: 'GET /items/:id' } } } }",
    ));

    let ran = setup.command(&["check"]).run().await.assert_ok();
    for sign in ["absent.pem", "a.pem", "is a file", "`{id}`"] {
        assert!(ran.stderr.contains(sign), "{sign}: {ran:#?}");
    }
    let elsewhere = setup.command(&["check", "--without-secrets"]).run().await.assert_ok();
    assert!(!elsewhere.stderr.contains("would not start"), "{elsewhere:#?}");
}

#[tokio::test]
async fn explain_knows_which_calls_cannot_be_deferred() {
    let setup = Setup::new(&Policy::new(
        "providers: { a: { hosts: a.example, defer: { max_body: 1KiB } }, b: { hosts: b.example } }",
    ));
    for (host, size, refusal) in [
        ("a.example", 1024, json!(null)),
        ("a.example", 1025, json!("body_too_large")),
        ("b.example", 1, json!("bad_request")),
        ("c.example", 1, json!("bad_request")),
    ] {
        let words = ["explain", "POST", host, "-H", "Egress-Defer: 50", "--json", "-d"];
        let ran = setup.command(&words).args(["x".repeat(size)]).run().await;
        assert_eq!(ran.json()["refusal"]["reason"], refusal, "{ran:#?}");
    }
}
