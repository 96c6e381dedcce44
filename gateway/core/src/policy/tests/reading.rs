use std::fs;
use std::time::Duration;

use super::*;

#[test]
fn defaults_are_as_documented() {
    let policy = policy(&with_provider(""));
    let (server, provider) = (&policy.server, &policy.providers[0]);
    assert_eq!(format!("{} {}", server.listen, server.admin), "127.0.0.1:8080 127.0.0.1:8081");
    assert!(server.state_dir.is_absolute() && server.state_dir.ends_with(".outpace"));
    assert_eq!((server.drain.as_secs(), server.cache_size), (30, 256 << 20));
    assert_eq!((server.max_connections, policy.deny_unmatched), (50_000, false));
    assert_eq!((provider.max_wait.as_secs(), provider.max_queue), (10, 10_000));
    assert_eq!((provider.idle_timeout.as_secs(), provider.max_scopes), (600, 100_000));
    assert_eq!((provider.retry.attempts, provider.retry.budget), (1, 0.1));
    assert!(
        provider.latency_credit && !provider.x_ratelimit && !provider.throttling.pause_declared
    );
    assert_eq!(
        call(&policy, "GET /").unwrap().budget_request.counted_within,
        Duration::from_millis(10_100)
    );
}

#[test]
fn a_limit_reads_the_same_however_it_is_typed() {
    let clean = with_provider("limits:\n  l:\n    rate: 12000\n    per: 90s");
    let limit = |text: &str| format!("{:?}", policy(text).providers[0].limits);
    for (from, to) in [
        ("12000", "12_000"),
        ("12000", "12,000"),
        ("12000", "' 12000.0 '"),
        ("12000", "1.2e4"),
        ("90s", "90 s"),
        ("90s", "1m30s"),
        ("90s", "1M 30S"),
        ("90s", "1.5 minutes"),
        ("90s", "90_000ms"),
        ("rate", "RATE"),
        ("providers", "---\nProviders"),
        ("\n", "\r\n"),
        ("\n", "  \n"),
        ("per: 90s", "<<: { per: 90s, rate: 1 }\n        spread: ~"),
    ] {
        assert_eq!(limit(&clean.replace(from, to)), limit(&clean), "{to}");
    }
    assert_eq!(policy(&clean.replace('\n', "\r\n")).revision, policy(&clean).revision);
    assert_ne!(policy(&clean.replace("90", "91")).revision, policy(&clean).revision);
}

#[test]
fn variables_fill_any_value_once() {
    let server =
        "{ threads: '${NUMBER}', secret: 'a$$b$c$${X}${ A }', cache_size: '${NUMBER} MiB' }";
    let server = policy(&format!("server: {server}")).server;
    assert_eq!((server.threads, server.cache_size), (Some(25), 25 << 20));
    assert_eq!(server.secret.first().map(String::as_str), Some("a$b$c${X}value-of-A"));
}

#[test]
fn listeners_may_take_any_port_and_a_guarded_one_any_address() {
    policy("server: { listen: '127.0.0.1:0', admin: 'localhost:0' }");
    policy(
        "server: { listen: '0.0.0.0:1', allow_from: 10.0.0.1, admin: '[::]:2', admin_token: t }",
    );
    policy("server: { listen: '0.0.0.0:1' }\ncallers: { a: { password: p } }");
}

#[test]
fn files_are_found_beside_the_policy_and_may_have_a_bom() {
    let folder = tempfile::tempdir().unwrap();
    let (file, token) = (folder.path().join("p.yaml"), folder.path().join("token"));
    fs::write(&token, "\u{feff}t${0}ken\r\n").unwrap();
    fs::write(&file, "\u{feff}server:\r\n  admin_token: ${file:token}\r\n").unwrap();
    let policy = load(&file).unwrap();
    assert_eq!(policy.server.admin_token.as_deref(), Some("t${0}ken"));
    assert_eq!(policy.server.state_dir, folder.path().join(".outpace"));
    assert_eq!(policy.files, [file, token]);
}

#[test]
fn a_file_that_cannot_be_a_policy_says_why() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("p.yaml");
    let cause = || load(&file).err().unwrap().cause;
    assert!(cause().starts_with("cannot read it"));
    fs::write(&file, b"\xff\xfea\0").unwrap();
    assert!(cause().contains("not UTF-8"));
    fs::write(&file, vec![b'#'; 5 << 20]).unwrap();
    assert!(cause().contains("larger than 4 MiB"));
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_damaged_policy_loads_or_is_refused_with_a_line(
        position in 0..1000_usize,
        cut in 0..4_usize,
        noise in "[-\\[\\]{}:,&*!?|>'\"$%/. \n\té0a]{0,3}",
    ) {
        let mut text = include_str!("../../../../../config/examples/tokens-and-money.yaml").to_owned();
        let start = (text.len() - cut) * position / 1000;
        text.replace_range(start..start + cut, &noise);
        if let Err(error) = try_policy(&text) {
            proptest::prop_assert!(error.line.is_some(), "{error}");
        }
    }
}
