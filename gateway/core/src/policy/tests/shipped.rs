//! The policies, the reference and the schema that come with the gateway.

use std::fs;

use super::*;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn example(name: &str) -> String {
    fs::read_to_string(in_repository(&format!("config/examples/{name}.yaml"))).unwrap()
}

#[track_caller]
fn check_loads(text: &str, environment: read::Environment<'_>) {
    let loaded = from_text(Path::new("p.yaml"), text, environment, read::BUILT_IN, None);
    let policy = loaded.unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(policy.warnings, [""; 0]);
}

#[test]
fn the_starter_needs_no_variables() {
    check_loads(STARTER, &|_| None);
}

#[test]
fn every_preset_loads_and_has_no_variables() {
    for name in preset_names() {
        check_loads(
            &format!("providers: {{ p: {{ preset: {name}, hosts: a.example }} }}"),
            &|_| None,
        );
        let text = preset_text(name).unwrap();
        assert!(!text.contains("${") && !text.contains("$$"), "{name}");
    }
    assert!(preset_text("no-such").unwrap_err().starts_with("unknown preset `no-such`"));
}

fn reference() -> String {
    let pages = fs::read_dir(in_repository("docs/reference")).unwrap();
    let pages = pages.map(|page| page.unwrap().path()).chain([in_repository("docs/concepts.md")]);
    pages.map(|page| fs::read_to_string(page).unwrap()).collect()
}

#[test]
fn every_example_in_the_reference_loads() {
    let reference = reference();
    let blocks = reference.split("```yaml\n").skip(1).map(|it| it.split("```").next().unwrap());
    // The planner's demand files are tested with its commands.
    let policies: Vec<_> = blocks.filter(|block| !block.contains("tasks:\n")).collect();
    assert!(policies.len() > 10);
    for policy in policies {
        check_loads(policy, &environment);
    }
}

#[test]
fn the_reference_mentions_every_setting() {
    let page = reference();
    let schema: serde_json::Value = serde_json::from_str(&schema()).unwrap();
    let types = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for key in types.filter_map(|one| one["properties"].as_object()).flat_map(|all| all.keys()) {
        assert!(page.contains(&format!("`{key}`")) || page.contains(&format!("{key}:")), "{key}");
    }
}

#[test]
fn the_examples_charge_what_their_comments_say() {
    let time = "calls[account=anonymous] 1/6000; execution[account=anonymous] 10/1200; \
                parallel[account=anonymous] 1/52";
    check(&example("calls-time-concurrency"), claims, &[("POST api.erp.example/batch", time)]);

    let ceiling = |call: &Call| call.budget_request.claims[0].ceiling().to_string();
    let cases = [
        ("GET api.crm.example/ | as orders", "12000"),
        ("GET api.crm.example/ | as support", "6000"),
        ("GET api.crm.example/ | as export", "4800"),
    ];
    check(&example("shared-daily-quota"), ceiling, &cases);

    let chat =
        "POST api.llm.example/v1/chat/completions | as notebooks | size 400 | json model=small";
    let charged =
        "money[group=research] 0.082/200000; tokens[account=default,model=small] 1100/200000";
    check(&example("tokens-and-money"), claims, &[(chat, charged)]);

    let cases = [
        ("GET a.test:81/", "parallel[account=a.test] 1/2; polite[account=a.test] 1/2"),
        (
            "GET Docs.Example.com/",
            "parallel[account=docs.example.com] 1/2; polite[account=docs.example.com] 1/20",
        ),
    ];
    check(&example("crawler"), claims, &cases);
}

#[test]
fn the_schema_file_is_current() {
    let file = in_repository("config/policy.schema.json");
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(&file, schema()).unwrap();
    }
    let current = fs::read_to_string(file).unwrap() == schema();
    assert!(current, "run `UPDATE_SCHEMA=1 cargo test -p outpace-core schema`");
}
