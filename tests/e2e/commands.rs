//! `init`, `check` and `demo`. The tests of `env` are with the real clients.

use std::fs;

use crate::support::*;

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
    assert!(ran.stderr.contains("120 served"), "no progress in {ran:#?}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
