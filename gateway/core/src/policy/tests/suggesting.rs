//! The policy that `outpace suggest` prints.

use std::sync::Arc;
use std::time::Duration;

use crate::learn::{Finding, INFERRED, Learned};
use crate::model::{Amount, AmountOrigin, Kind, Limit, Origin, Scope};
use crate::policy::{Policy, load_text, preset_names};

fn limit_names(policy: &Policy) -> Vec<String> {
    policy.providers[0].limits.iter().map(|limit| limit.name.to_string()).collect()
}

#[test]
fn a_preset_keeps_the_limits_that_it_had_whatever_its_replies_state() {
    for (name, more) in preset_names().flat_map(|name| [(name, ""), (name, "mode: watch")]) {
        let policy =
            load_text(&format!("providers: {{ p: {{ preset: {name}, {more} }} }}")).unwrap();
        let stated = |_: &_, limit: &Limit| {
            let mut finding = Finding::default();
            let known = Limit {
                origin: AmountOrigin::Stated,
                capacity: Amount::whole(70),
                ..limit.clone()
            };
            if limit.amount_sources().is_some() {
                let mut learned = Learned::default();
                learned.stated.amount = Some(known.capacity);
                finding.add(Scope::PROVIDER, Arc::new(known), &learned);
            }
            finding
        };
        let text = policy.suggest(stated, []).unwrap().policy;
        let suggested = load_text(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        assert_eq!(limit_names(&suggested), limit_names(&policy), "{text}");
        assert!(!suggested.providers[0].is_watched());
    }
}

#[test]
fn each_kind_of_inferred_limit_is_written_so_that_it_loads() {
    let policy = "providers: { p: { hosts: a.example, learn: true, limits: { from_throttles: { concurrency: 9 } } } }";
    let (policy, second) = (load_text(policy).unwrap(), Duration::from_secs(1));
    for (kind, amount, keys) in [
        (Kind::Rate { window: second, spread: true }, 2.47, "rate: 24, per: 10s, spread: true"),
        (Kind::Rate { window: second, spread: true }, 48.5, "rate: 48, per: 1s, spread: true"),
        (
            Kind::Bucket { refill: Amount::from_f64(2.5), per: second },
            36.0,
            "bucket: 36, refill: 2.5, per: 1s",
        ),
        (Kind::Concurrency, 8.0, "concurrency: 8"),
    ] {
        let inferred = |_: &_, limit: &Limit| {
            let (mut finding, capacity) = (Finding::default(), Amount::from_f64(amount));
            let known = Limit {
                origin: AmountOrigin::Inferred,
                kind: kind.clone(),
                capacity,
                ..limit.clone()
            };
            if limit.name == INFERRED {
                finding.add(
                    Scope::from_stored("account=a\nunmatched: deny"),
                    Arc::new(known.clone()),
                    &Learned::default(),
                );
                let higher = Limit { capacity: capacity + capacity, ..known };
                finding.add(
                    Scope::from_stored("account=b\u{2028}\r"),
                    Arc::new(higher),
                    &Learned::default(),
                );
            }
            finding
        };
        let text = policy.suggest(inferred, []).unwrap().policy;
        assert!(text.contains(&format!("from_throttles_2: {{ {keys}, by: [account] }}")), "{text}");
        assert!(!load_text(&text).unwrap().deny_unmatched);
    }
}

#[test]
fn each_host_gets_the_preset_that_covers_it_and_a_line_that_loads() {
    let hosts = [
        "api.openai.com",
        "a.myshopify.com",
        "b.myshopify.com",
        "api.github.com:8443",
        "null",
        "_",
        "[::1]:81",
        "a.example",
    ];
    let many = (0..100).map(|number| format!("{}.{number}.example", "x".repeat(60)));
    let seen = hosts.map(String::from).into_iter().chain(many);
    let seen = seen.map(|host| (Origin::parse(&host, true).unwrap(), 0, 9400));
    let policy = load_text("providers: { openai: { hosts: a.example } }").unwrap();

    let suggestion = policy.suggest(|_, _| Finding::default(), seen).unwrap();

    let presets: Vec<_> = suggestion.hosts.iter().map(|host| host.preset.as_deref()).collect();
    assert_eq!(
        (&presets[..4], presets.len()),
        (&[Some("openai"), Some("shopify"), Some("shopify"), None][..], 20)
    );
    assert!(suggestion.policy.contains("api.openai.com: 9,400 tunnels"), "{}", suggestion.policy);
    let added = suggestion.policy.replace("\n  # \"", "\n  \"");
    assert_eq!(
        load_text(&added).unwrap_or_else(|error| panic!("{error}\n{added}")).providers.len(),
        20
    );
}
