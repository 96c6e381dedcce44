use super::*;
use crate::model::Kind;

fn shop(keys: &str) -> String {
    format!("providers:\n  p: {{ preset: shop, {keys} }}\n")
}

#[test]
fn keys_beside_a_preset_are_laid_over_it() {
    let (second, searches) = ("second[account=anonymous] 1/", "searches[account=anonymous] 1/30");
    for (keys, expected) in [
        ("", format!("{searches}; {second}10")),
        ("limits: { second: { rate: 25 } }", format!("{searches}; {second}25")),
        ("limits: { searches: null }", format!("{second}10")),
        (
            "limits: { searches: { concurrency: 2 }, second: ~ }",
            "searches[account=anonymous] 1/2".into(),
        ),
        ("routes: { search: { match: [GET /find] } }", format!("{second}10")),
        ("limits: null, account: null", String::new()),
        (
            "limits: { daily: { quota: 9 }, second: ~, searches: ~ }, account: null",
            "daily[account=default] 2/9".into(),
        ),
    ] {
        check(&shop(keys), claims, &[("GET api.shop.example/search", &expected)]);
    }
}

#[test]
fn what_is_not_given_stays_as_the_preset_has_it() {
    let own = "limits: { second: { rate: 5 } }, throttle: { rules: [{ name: mine, status: 418 }] }";
    let policy = policy(&shop(own));
    let provider = &policy.providers[0];
    assert!(matches!(provider.limits[1].kind, Kind::Rate { spread: true, .. }));
    assert_eq!(provider.throttling.pause, ["account", "route"]);
    let rules = provider.throttling.rules.iter().map(|rule| (rule.name.as_str(), rule.wait.len()));
    assert_eq!(rules.collect::<Vec<_>>(), [("mine", 0), ("theirs", 1)]);
}

#[test]
fn giving_hosts_drops_the_presets_base_url() {
    assert!(policy(&shop("")).providers[0].base_url.is_some());
    assert!(policy(&shop("hosts: own.example")).providers[0].base_url.is_none());
}

#[test]
fn the_merged_text_keeps_its_variables_and_is_the_same_policy() {
    let text =
        shop("accounts: { a: { keys: ['${SECRET}', '007'] } }, limits: { daily: { quota: 9 } }");
    let merged = load::merged(Path::new("p.yaml"), &text, &PRESETS).unwrap();
    assert!(merged.contains("${SECRET}") && merged.contains("rate: 10\n"), "{merged}");
    assert!(!merged.contains("preset"));
    let cases =
        [("GET api.shop.example/ | X-Token: 007", "daily[account=a] 2/9; second[account=a] 1/10")];
    check(&text, claims, &cases);
    check(&merged, claims, &cases);
}
