//! A policy's size, nesting and aliases.

use outpace_testkit::*;

/// `outpace check` with 1 GiB of memory and 30 s of processor time.
async fn check(setup: &Setup, file: &str) -> Ran {
    let capped = r#"ulimit -d 1048576 && ulimit -t 30 && exec "$0" check "$1""#;
    let args = ["-c", capped, env!("CARGO_BIN_EXE_outpace"), file];
    Program::new("sh").args(args).dir(setup.path("")).run().await
}

fn laughs(first: &str, levels: usize) -> String {
    let level = |at| format!("a{}: &a{0} [{}]\n", at + 1, format!("*a{at}, ").repeat(10));
    format!("a0: &a0 {first}\n{}", (0..levels).map(level).collect::<String>())
}

#[tokio::test]
async fn a_policy_past_its_bounds_is_refused_at_the_start_and_on_a_reload() {
    let mock = Mock::ok(Wire::Plain).await;
    let indented = (0..40).map(|depth| format!("{}a:\n", " ".repeat(depth))).collect();
    let filled = format!("a: [{}]", "'${file:long}', ".repeat(1000));
    let cases: [(String, &str); 7] = [
        ("# a comment\n".repeat(400_000), "larger than 4 MiB"),
        (format!("a: {}", "[".repeat(1 << 20)), "outpace.yaml:1"),
        (indented, "nested more than 32 deep"),
        (format!("a: {}{}", "[".repeat(40), "]".repeat(40)), "nested more than 32 deep"),
        (laughs("x", 12), "500000 values"),
        (laughs(&"x".repeat(1 << 20), 4), "16 MiB"),
        (filled, "the variables come to over 16 MiB"),
    ];
    let long = "x".repeat(1 << 20);
    let gateway = Setup::new(&Policy::api(&mock, "")).file("long", &long).start().await;
    let before = gateway.memory("VmRSS");

    for (text, words) in cases {
        let setup = Setup::new(&Policy::new("")).file("long", &long).file("outpace.yaml", &text);
        check(&setup, "outpace.yaml").await.assert_failed(&[words]);

        let logged = gateway.log().len();
        std::fs::write(gateway.path("outpace.yaml"), text).unwrap();
        eventually(words, async || gateway.log()[logged..].contains(words)).await;
        gateway.api().get("/").await.assert_ok();
    }
    super::assert_grew_under(&gateway, before, 200);
}

#[tokio::test]
async fn a_file_without_end_is_refused() {
    let setup = Setup::new(&Policy::new("server: { secret: '${file:/dev/zero}' }"));

    for file in ["/dev/zero", "outpace.yaml"] {
        check(&setup, file).await.assert_failed(&["larger than 4 MiB"]);
    }
}

#[tokio::test]
async fn thirty_thousand_routes_under_500_limits_are_within_bounds() {
    let routes = (0..30_000).map(|at| format!("      r{at}: {{ match: /r{at} }}\n"));
    let limits = (0..500).map(|at| format!("      l{at}: {{ rate: 9, per: 1s }}\n"));
    let (routes, limits): (String, String) = (routes.collect(), limits.collect());
    let text = format!(
        "providers:\n  api:\n    hosts: api.example\n    routes:\n{routes}    limits:\n{limits}"
    );
    let setup = Setup::new(&Policy::new("")).file("large.yaml", text);
    let capped = r#"ulimit -d 262144 && exec "$0" explain --config large.yaml GET api.example/r7"#;
    let explain = Program::new("sh").args(["-c", capped, env!("CARGO_BIN_EXE_outpace")]);
    assert!(explain.dir(setup.path("")).run().await.assert_ok().stdout.contains("l499"));
}

#[tokio::test]
async fn five_hundred_providers_and_ten_thousand_accounts_are_within_bounds() {
    let provider = |number| {
        let accounts = (0..20).map(|at| format!("      a{at}: {{ keys: [key-{at}] }}\n"));
        format!(
            "  p{number}:\n    <<: *all\n    hosts: [p{number}.example]\n    accounts:\n{}",
            accounts.collect::<String>()
        )
    };
    let first = "providers:
  first: &all
    hosts: [first.example]
    account: { header: Authorization }
    limits: { second: { rate: 10, per: 1s }, daily: { quota: 1000, per: day } }\n";
    let text = first.to_owned() + &(0..500).map(provider).collect::<String>();

    check(&Setup::new(&Policy::new("")).file("large.yaml", text), "large.yaml").await.assert_ok();
}
