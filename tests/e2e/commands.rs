//! `init`, `check` and `demo`. The tests of `env` are with the real clients.

use std::fs;

use outpace_testkit::*;

#[tokio::test]
async fn init_writes_a_policy_that_passes_check_and_never_overwrites() {
    let dir = tempfile::tempdir().unwrap();
    let outpace = |command| Program::outpace().args([command]).dir(&dir).run();

    outpace("init").await.assert_ok();
    outpace("check").await.assert_ok();

    let file = dir.path().join("outpace.yaml");
    fs::write(&file, "mine").unwrap();
    outpace("init").await.assert_failed(&["outpace.yaml", "already exists"]);
    assert_eq!(fs::read_to_string(file).unwrap(), "mine");
}

#[tokio::test]
async fn init_tells_presets_from_files_and_every_policy_that_it_writes_learns() {
    let dir = tempfile::tempdir().unwrap();
    let outpace = |args: &[&str]| Program::outpace().args(args).dir(&dir).run();

    outpace(&["init", "opnai"]).await.assert_failed(&["did you mean `openai`", "./opnai"]);
    outpace(&["init", "openai", "twilio"]).await.assert_failed(&["unknown preset `twilio`"]);
    outpace(&["init", "a.yaml", "b.yaml"]).await.assert_failed(&["one file"]);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);

    let presets = outpace(&["preset"]).await.stdout;
    let every: Vec<_> = presets.lines().collect();
    for (words, file, providers) in [
        (&["OpenAI", "github", "openai"][..], "outpace.yaml", &["github", "openai"][..]),
        (&[&every[..], &["all.yaml"]].concat(), "all.yaml", &every),
        (&["mypolicy"], "mypolicy", &["example"]),
        (&["./slack"], "slack", &["example"]),
    ] {
        outpace(&[&["init"], words].concat()).await.assert_ok();
        let sheet = outpace(&["check", "--json", file]).await.assert_ok().json();
        let inferred =
            sheet["limits"].as_array().unwrap().iter().filter(|it| it["limit"] == "inferred");
        assert_eq!(
            inferred.map(|it| it["provider"].as_str().unwrap()).collect::<Vec<_>>(),
            providers
        );
    }
}

#[tokio::test]
async fn a_mistake_is_reported_with_file_line_and_nearest_key_and_nothing_starts() {
    let policy = "\
server: { listen: '127.0.0.1:0', admin: '127.0.0.1:0' }
providers:
  crm:
    hosts: [api.crm.example]
    limts:
      second: { rate: 10, per: 1s }
";
    let setup = Setup::new(&Policy::new("")).file("typo.yaml", policy);

    for command in [&["check", "typo.yaml"][..], &["run", "--config", "typo.yaml"]] {
        setup.command(command).run().await.assert_failed(&["typo.yaml:5", "limts", "limits"]);
    }
    assert!(!setup.path(".outpace").exists());
}

#[tokio::test]
async fn a_missing_policy_is_named() {
    let setup = Setup::new(&Policy::new(""));
    setup.command(&["run", "--config", "absent.yaml"]).run().await.assert_failed(&["absent.yaml"]);
}

#[tokio::test]
async fn the_demo_shows_what_the_mock_counted_and_leaves_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let demo = Program::outpace().args(["demo", "--json"]).dir(&dir).env("TMPDIR", dir.path());

    let ran = demo.run().await.assert_ok();

    let (direct, through) = (&ran.json()["direct"], &ran.json()["through_gateway"]);
    assert!(direct["rejected"].as_u64().unwrap() > 0, "{ran:#?}");
    assert_eq!(direct["rejected"], direct["failed_for_callers"]);
    assert_eq!(through["served"], direct["received"]);
    assert_eq!(through["rejected"], 0);
    assert_eq!(ran.json()["learning"]["served"], direct["received"]);
    assert_eq!(ran.json()["found"][0]["origin"], "inferred", "{ran:#?}");
    assert!(ran.stderr.contains("120 served"), "no progress in {ran:#?}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_sends_load_only_to_this_machine() {
    let load = |url| Program::outpace().args(["demo", "load", url]).run();

    load("http://api.example/").await.assert_failed(&["only to this machine"]);
    load("https://127.0.0.1/").await.assert_failed(&["must start with http://"]);
}

#[tokio::test]
async fn commands_that_talk_to_a_gateway_need_none_of_its_other_secrets() {
    let gateway = Gateway::start(&Policy::new("server: { admin_token: a-token }")).await;
    let (listen, admin, ca) = (gateway.address, gateway.admin_address, gateway.ca_path());
    let policy = format!(
        "{{ server: {{ listen: '{listen}', admin: '{admin}', secret: '${{UNSET}}',
                      admin_token: '${{UNSET}}' }},
           callers: {{ app: {{ password: '${{UNSET}}' }} }} }}"
    );
    let setup = Setup::new(&Policy::new("")).file("outpace.yaml", policy);

    setup.command(&["status"]).run().await.assert_failed(&["needs its admin token"]);
    setup.command(&["status", "--token", "a-token"]).run().await.assert_ok();
    let env =
        setup.command(&["env", "--caller", "app", "--password", "mine", "--dir", ".", "--ca"]);
    assert!(env.args([ca]).run().await.assert_ok().stdout.contains("app:mine@"));
}

#[tokio::test]
async fn a_reader_that_has_gone_is_no_error() {
    let dir = tempfile::tempdir().unwrap();
    let env = ["env", "--gateway", "gateway", "--ca", "tls/ca.pem", "--dir", "."];
    for command in [&["init"][..], &["ca", "tls"], &env, &["schema"]] {
        let (_, unread) = std::io::pipe().unwrap();
        let mut outpace = tokio::process::Command::new(env!("CARGO_BIN_EXE_outpace"));
        let status = outpace.args(command).current_dir(&dir).stdout(unread).status().await;
        assert_eq!(status.unwrap().code(), Some(0), "{command:?}");
    }
}

#[tokio::test]
async fn a_short_secret_draws_a_warning_that_does_not_show_it() {
    let gateway = Gateway::start(&Policy::new("server: { secret: hunter2 }")).await;

    gateway.logged("can be guessed").await;
    assert!(!gateway.log().contains("hunter2"));
}
