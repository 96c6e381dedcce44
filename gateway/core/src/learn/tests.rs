use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};

use super::pools::Pools;
use super::slow_start::SlowStart;
use super::*;
use crate::model::{Amount, Fields, Reply};
use crate::policy::load_text;
use crate::testing::{START, millis};

/// What a reply whose headers are `Name: value | ...` states of the limit `stated`.
fn read(provider_keys: &str, head: &str) -> Statement {
    let policy = load_text(&format!("providers: {{ p: {{ hosts: a.example, {provider_keys} }} }}"));
    let policy = policy.unwrap_or_else(|error| panic!("{error}"));
    let limit = policy.providers[0].limits.iter().find(|limit| limit.name == STATED).unwrap();
    let mut headers = HeaderMap::new();
    for (name, value) in head.split(" | ").filter_map(|line| line.split_once(": ")) {
        headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
    }
    let reply = Reply { status: StatusCode::OK, headers: &headers, fields: Fields::NONE };
    Statement::read(limit, reply, START)
}

fn observed(kind: &str, observe: &str, head: &str) -> Statement {
    read(
        &format!("limits: {{ stated: {{ {kind}: auto, per: 1m, observe: {{ {observe} }} }} }}"),
        head,
    )
}

/// `amount/window left`, with a dash for what is not stated and `!` after a bad value.
fn shown(statement: &Statement) -> String {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    format!(
        "{}/{} {}{}",
        or_dash(statement.amount.map(|it| it.to_string())),
        or_dash(statement.window.map(|it| it.as_secs().to_string())),
        or_dash(statement.count.map(|it| it.remaining.to_string())),
        if statement.has_bad_value { "!" } else { "" }
    )
}

#[test]
fn a_part_of_a_longer_period_is_rounded_up_and_keeps_its_own_window() {
    for (head, expected) in [
        ("L: 6000", "100/- -"),
        ("L: 100", "2/- -"),
        ("L: 1", "1/- -"),
        ("L: 100 | W: 600", "10/- -"),
        ("L: 6000 | W: soon", "100/- -!"),
        ("W: 600", "-/- -"),
    ] {
        let statement = observed("rate", "limit: L, window: W, part_of: 1h", head);
        assert_eq!(shown(&statement), expected, "{head}");
    }
}

#[test]
fn several_numbers_in_one_header_are_told_apart() {
    let ietf = "limit: { header: P, item: day, member: q }, window: { header: P, item: day, member: w }, \
                remaining: { header: S, item: day, member: [r, a] }";
    for (observe, head, expected) in [
        (
            "used: { header: H, member: api-usage }",
            "H: api-usage=18/100; api-bursts=1/7",
            "100/- 82",
        ),
        ("used: { header: H, item: b }", "H: a=1/5, b=2/9", "9/- 7"),
        ("used: H", "H: 32/400", "400/- 368"),
        (
            "limit: { header: L, item: 2 }, used: { header: U, item: 2 }",
            "L: 200,2000 | U: 10,250",
            "2000/- 1750",
        ),
        ("limit: { header: L, item: 2 }", "L: 200 | L: 300", "300/- -"),
        ("limit: { header: L, item: 3 }", "L: 200,2000", "-/- -"),
        ("limit: L", "L: 200,2000", "-/- -!"),
        ("limit: L", "L: 12,000", "-/- -!"),
        ("limit: L", "L: 1,200.00", "1200/- -"),
        (
            "limit: L, window: { header: L, item: 1, member: w }, remaining: { header: R, item: 1 }",
            "L: 100;w=21600 | R: 76;w=21600",
            "100/21600 76",
        ),
        (
            "limit: { header: H, member: total }, remaining: { header: H, member: remaining }",
            "H: total=100; remaining=99",
            "100/- 99",
        ),
        (
            ietf,
            r#"P: "min";q=5;w=60, "day";q=90;w=86400 | S: "min";r=1, "day";r=80;t=9"#,
            "90/86400 80",
        ),
        (ietf, r#"P: "x\",day";q=5, Day;n="a;q=1";q=90 | S: "day";a=12;w=30"#, "90/- 12"),
        (ietf, r#"P: "day | S: ,;=,"#, "-/- -"),
        (r"limit: { header: H, item: 2, pattern: '(\d+)/h$' }", "H: 5/h, 70/h", "70/- -"),
    ] {
        assert_eq!(shown(&observed("rate", observe, head)), expected, "{head}");
    }
}

#[test]
fn values_that_cannot_be_right_are_left_out() {
    let observe = "limit: L, window: W, remaining: R";
    for amount in ["0", "-1", "0.5", "1e15", "inf", "NaN", "lots"] {
        assert_eq!(
            shown(&observed("rate", observe, &format!("L: {amount}"))),
            "-/- -!",
            "{amount}"
        );
    }
    for window in ["0", "-5", "1e12", "soon"] {
        assert_eq!(shown(&observed("rate", observe, &format!("L: 9 | W: {window}"))), "9/- -!");
    }
    assert_eq!(shown(&observed("rate", observe, "L: 84 | R: 4990")), "-/- 4990!");
}

#[test]
fn a_buckets_time_to_fill_gives_its_window() {
    let observe = "limit: L, remaining: R, reset: T, format: duration";
    for (head, expected) in [
        ("L: 30000 | R: 554 | T: 58.891s", "30000/60 554"),
        ("L: 10000 | R: 9999 | T: 8.64s", "10000/86400 9999"),
        ("L: 100 | R: 100 | T: 0s", "100/- 100"),
        ("L: 100 | R: 50 | T: 7s", "100/- 50"),
    ] {
        assert_eq!(shown(&observed("bucket", observe, head)), expected);
    }
}

#[test]
fn common_headers_need_no_policy() {
    for (head, expected) in [
        (
            "X-RateLimit-Limit: 60 | X-RateLimit-Remaining: 59 | X-RateLimit-Reset: 1799146860",
            "60/- 59",
        ),
        ("X-Rate-Limit: 700 | X-Rate-Limit-Remaining: 699 | RateLimit-Reset: 41", "700/- 699"),
        ("RateLimit-Limit: 100;w=21600 | RateLimit-Remaining: 76;w=21600", "100/21600 76"),
        ("RateLimit: limit=100, remaining=50, reset=5", "100/- 50"),
        (
            r#"RateLimit-Policy: "d";q=900;w=86400, "m";q=10;w=60 | RateLimit: "d";a=3;w=9, "m";r=8"#,
            "10/60 3",
        ),
        (r#"RateLimit-Policy: "b";q=9;qu="content-bytes";w=1 | RateLimit: "b";r=1;t=1"#, "-/- -"),
        ("X-RateLimit-Limit: 60 | X-RateLimit-Remaining: 59", "-/- -"),
        ("X-RateLimit-Limit: 0 | X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 5", "-/- 0!"),
        ("Server: plain", "-/- -"),
    ] {
        assert_eq!(shown(&read("learn: true", head)), expected, "{head}");
    }
}

#[test]
fn a_steep_fall_is_believed_only_when_repeated_or_supported() {
    let stating =
        |amount| Statement { amount: Some(Amount::whole(amount)), ..Statement::default() };
    let (mut known, mut doubts) = (StatedAmount::default(), 0);
    for (stated, believed) in
        [(100, 100), (1, 100), (100, 100), (50, 50), (1, 50), (1, 50), (1, 1), (80, 80)]
    {
        known = known.after(&stating(stated), &mut doubts);
        assert_eq!(known.amount, Some(Amount::whole(believed)));
    }
    let over = |seconds| Statement { window: Some(Duration::from_secs(seconds)), ..stating(80) };
    known = known.after(&over(60), &mut doubts).after(&over(9_000_000), &mut doubts);
    assert_eq!(known.window(), Some(Duration::from_secs(60)));
    let throttle = Statement { is_throttle: true, ..stating(2) };
    assert_eq!(known.after(&throttle, &mut doubts).amount, Some(Amount::whole(2)));
}

fn in_pool(name: &str) -> Statement {
    Statement { pool: Some(name.into()), ..Statement::default() }
}

#[test]
fn the_first_pool_is_the_limits_own_unless_the_policy_can_tell() {
    let mut pools = Pools::default();
    assert!(pools.note("GET /a", &in_pool("one")) && pools.note("GET /b", &in_pool("two")));
    assert!(!pools.note("GET /b", &in_pool("two")));
    assert_eq!([pools.of("GET /a"), pools.of("GET /b")], [None, Some(&"two".into())]);

    let mut pools = Pools::default();
    pools.note("GET /a", &Statement { is_own_pool: Some(false), ..in_pool("one") });
    assert_eq!(pools.of("GET /a"), Some(&"one".into()));
}

#[test]
fn endpoints_that_agree_place_their_neighbours() {
    let mut pools = Pools::default();
    pools.note("GET /user", &in_pool("core"));
    pools.note("GET /search/a", &in_pool("search"));
    assert_eq!(pools.of("GET /search/new"), None);
    pools.note("GET /search/b", &in_pool("search"));
    assert_eq!(pools.of("GET /search/new"), Some(&"search".into()));
    pools.note("GET /search/code", &in_pool("code"));
    assert_eq!(pools.of("GET /search/new"), None);
}

#[test]
fn pools_are_bounded_and_hold_no_path() {
    let mut pools = Pools::default();
    for index in 0..2000 {
        pools.note(&format!("GET /secret{index}"), &in_pool(&format!("p{index}")));
    }
    let stored = serde_json::to_string(&pools).unwrap();
    assert!(stored.len() < 10_000 && !stored.contains("secret"));
    assert_eq!(pools.of("GET /secret1999"), Some(&"p1999".into()));
}

#[test]
fn a_slow_start_doubles_with_each_reply_or_second() {
    let mut start = SlowStart::default();
    let places =
        |start: &mut SlowStart, now| (0..100).take_while(|_| start.enter(now).is_ok()).count();
    assert_eq!(places(&mut start, START), 1);
    assert_eq!(start.enter(START + millis(400)), Err(millis(600)));
    let later = START + Duration::from_secs(1);
    assert_eq!(places(&mut start, later), 1);
    start.leave();
    start.double(later);
    assert_eq!(places(&mut start, later), 3);
    start.finish();
    assert!(start.is_over());
}

#[test]
fn a_pace_cannot_hold_in_less_than_a_second() {
    let mut estimator = Estimator::default();
    (estimator.control, estimator.value) = (Control::Pace, 500.0);
    assert!(estimator.calls_to_hold() >= 500.0);
}
