use super::*;

async fn merged(providers: &str) -> String {
    let setup = Setup::new(&Policy::new("")).file("own.yaml", format!("providers: {providers}"));
    let ran = setup.command(&["check", "own.yaml", "--merged"]).run().await.assert_ok();
    assert_eq!(ran.stderr, "");
    let setup = setup.file("merged.yaml", &ran.stdout);
    setup.command(&["check", "merged.yaml"]).run().await.assert_ok();
    ran.stdout
}

#[tokio::test]
async fn presets_are_listed_and_printed() {
    let list = Program::outpace().args(["preset"]).run().await.assert_ok();
    assert!(list.stdout.lines().eq(preset_names()), "{list:?}");

    for name in &preset_names() {
        let text = Program::outpace().args(["preset", name]).run().await.assert_ok().stdout;
        assert!(text.contains("reviewed: 20") && text.contains("not measured"), "{name}");
    }
    let list = Program::outpace().args(["preset", "--json"]).run().await.assert_ok();
    let names: Vec<String> = serde_json::from_str(&list.stdout).unwrap();
    assert_eq!(names, preset_names());
    let unknown = Program::outpace().args(["preset", "githb"]).run().await;
    assert!(unknown.code == Some(1) && unknown.stderr.contains("github"), "{unknown:?}");
}

#[tokio::test]
async fn all_presets_load_together_with_nothing_but_their_names() {
    let all: Vec<_> =
        preset_names().iter().map(|name| format!("{name}: {{ preset: {name} }}")).collect();
    let text = merged(&format!("{{ {} }}", all.join(", "))).await;
    assert!(text.contains("api.github.com") && !text.contains("preset:"), "{text}");
}

#[tokio::test]
async fn every_limit_that_has_no_figure_takes_an_amount() {
    let (rate, bucket) = ("{ rate: 4321 }", "{ bucket: 4321, refill: 9 }");
    let text = merged(&format!(
        "
  a: {{ preset: anthropic, limits: {{ requests: {bucket} }} }}
  b: {{ preset: hubspot, limits: {{ daily: {{ quota: 4321 }}, search: {rate} }} }}
  c: {{ preset: openai, limits: {{ requests: {rate} }} }}
  d: {{ preset: salesforce, limits: {{ daily: {rate} }} }}
  e: {{ preset: shopify, limits: {{ graphql: {bucket} }} }}
  f: {{ preset: slack, limits: {{ history: {rate}, post: {rate} }} }}"
    ))
    .await;
    assert_eq!(text.matches("4321").count(), 8);
}

#[tokio::test]
async fn a_presets_plans_go_with_the_limit_or_the_accounts_that_they_are_for() {
    for keys in ["limits: { core: null }", "limits: null", "account: null"] {
        let text = merged(&format!("{{ api: {{ preset: github, {keys} }} }}")).await;
        assert!(!text.contains("core: 60"), "{text}");
    }
}
