use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::model::{Kind, Outcome, Period, ReserveId, Source, TimeFormat, WaitSource};

#[test]
fn a_call_claims_from_the_limits_of_its_route_in_order_of_name() {
    let text = with_provider(
        "
routes: { search: { match: /search } }
limits:
  second: { rate: 10, per: 1s, except_routes: search }
  only: { rate: 3, per: 1m, routes: search, by: [] }
  all: { concurrency: 4, by: route }
",
    );
    let cases = [
        ("GET /", "all[route=none] 1/4; second[account=default] 1/10"),
        ("GET /search", "all[route=search] 1/4; only[] 1/3"),
    ];
    check(&text, claims, &cases);
}

#[test]
fn the_override_that_names_the_most_wins_and_of_equals_the_smallest() {
    let text = with_provider(
        "
account: { header: K }
accounts: { acme: { keys: K1, limits: { l: { bucket: 25, refill: 5 } } } }
values: { model: { query: model } }
limits:
  l:
    bucket: 10
    refill: 1
    per: 1s
    by: [model, account]
    overrides: { small: 50, big: 2, gone: 0, 'model=big, account=acme': 7 }
",
    );
    let show = |call: &Call| {
        let claim = &call.budget_request.claims[0];
        assert!(Arc::ptr_eq(call.provider.limit_for("l", &claim.key.scope).unwrap(), &claim.limit));
        let Kind::Bucket { refill, .. } = claim.limit.kind else { panic!() };
        format!("{}+{refill}", claim.limit.capacity)
    };
    let cases = [
        ("GET /", "10+1"),
        ("GET / | K: K1", "25+5"),
        ("GET /?model=small", "50+1"),
        ("GET /?model=small | K: K1", "25+5"),
        ("GET /?model=big", "2+1"),
        ("GET /?model=big | K: K1", "7+1"),
        ("GET /?model=gone | K: K1", "denied"),
    ];
    check(&text, show, &cases);
}

#[test]
fn reserve_and_headroom_set_what_a_call_could_ever_take() {
    let text = with_provider(
        "
cost: { points: { estimate: { json: n } } }
limits:
  l: { quota: 100, per: day, unit: points, reserve: { a: 50% }, headroom: { low: 100%, normal: 5 } }
  watch: { rate: 1, per: 1s, unit: points, enforce: false }
",
    ) + "
callers:
  a: { password: x, priority: low }
  low: { password: x, priority: low }
  normal: { password: x }
  high: { password: x, priority: high }
";
    let show = |call: &Call| {
        let claim = &call.budget_request.claims[0];
        assert_eq!(
            claim.reserve_id,
            if call.budget_request.caller == "a" { ReserveId::of("a") } else { ReserveId::SHARED }
        );
        format!("{} {}", claim.headroom, claim.ceiling())
    };
    let cases = [
        ("GET / | as a | json n=50", "50 50"),
        ("GET / | as a | json n=51", "50 50"),
        ("GET / | as low", "denied"),
        ("GET / | as normal | json n=45", "5 45"),
        ("GET / | as normal | json n=1e300", "5 45"),
        ("GET / | as high", "0 50"),
    ];
    check(&text, show, &cases);
}

#[test]
fn a_quota_keeps_its_calendar_and_options() {
    let policy = policy(&with_provider(
        "
limits:
  m: { quota: 1, per: Month, start_day: 31, timezone: europe/madrid, refund: not_modified }
  w:
    quota: 1
    per: week
    start_day: Sunday
    own_budget: true
    refund: [throttled]
    observe: { used: { header: Info, member: api }, reset: Reset, format: epoch, when: { json: a } }
",
    ));
    let [month, week] = &policy.providers[0].limits[..] else { panic!() };
    let (Kind::Quota(monthly), Kind::Quota(weekly)) = (&month.kind, &week.kind) else { panic!() };
    assert_eq!(
        (monthly.period, monthly.zone.iana_name()),
        (Period::Month(31), Some("Europe/Madrid"))
    );
    assert_eq!(weekly.period, Period::Week(jiff::civil::Weekday::Sunday));
    assert!(month.refunds(304) && !month.free_throttled && !month.own_budget);
    assert!(!week.refunds(304) && week.free_throttled && week.own_budget);
    let observe = week.observe.as_ref().unwrap();
    assert_eq!(observe.count, Source::Member(HeaderName::from_static("info"), vec!["api".into()]));
    assert_eq!((observe.used, observe.format, observe.when.len()), (true, TimeFormat::Epoch, 1));
}

#[test]
fn a_rule_keeps_its_statuses_outcome_and_waits() {
    let policy = policy(&with_provider(
        "
limits: { daily: { quota: 1, per: day } }
throttle:
  backoff: { max: 500ms }
  rules:
    - status: [429, 5XX, 401-403]
      outcome: exhausted
      wait: [{ json: after, format: duration }, { reset: daily }, 1m]
",
    ));
    let throttling = &policy.providers[0].throttling;
    assert_eq!(throttling.backoff.first, Duration::from_millis(500));
    let rule = &throttling.rules[0];
    assert_eq!(rule.name, "rule-1");
    assert_eq!(rule.statuses, [429..=429, 500..=599, 401..=403]);
    assert_eq!(rule.outcome, Outcome::Exhausted { probe: Duration::from_secs(300) });
    assert!(matches!(
        rule.wait[..],
        [
            WaitSource::Reply(Source::Body(_), TimeFormat::Duration),
            WaitSource::Reset(_),
            WaitSource::Fixed(_)
        ]
    ));
}
