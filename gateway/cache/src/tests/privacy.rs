use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn neutral_headers_and_the_order_of_headers_make_no_difference() {
    let call = get("/").under(|rule| rule.ignore_headers = vec!["x-job".parse().unwrap()]);
    let fixture =
        Fixture::holding(&call.with("a: 1 | b: 2 | user-agent: x | x-job: 1"), FRESH, "x");
    assert!(
        fixture.has(&call.with("b: 2 | a: 1 | traceparent: t | egress-priority: low | x-job: 2"))
    );
}

#[test]
fn any_other_difference_is_a_miss() {
    let call = get("/a?b").with("x-a: 1 | x-a: 2");
    let fixture = Fixture::holding(&call, FRESH, "x");
    let on = |authority, tls| TestCall {
        origin: Origin::parse(authority, tls).unwrap(),
        ..call.clone()
    };
    for other in [
        on("api.example:443", false),
        on("api.example:444", true),
        on("www.example", true),
        TestCall { target: "/%61?b".into(), ..call.clone() },
        TestCall { provider: "erp", ..call.clone() },
        call.with("x-a: 2 | x-a: 1"),
        call.with("x-a: 12"),
        call.with("x-a: 1 | x-a: 2 | x-b:"),
    ] {
        assert!(!fixture.has(&other));
    }
    assert!(fixture.has(&call));
}

#[test]
fn a_header_that_is_no_longer_ignored_does_not_expose_what_was_kept() {
    let ignoring = get("/").under(|rule| rule.ignore_headers = vec!["x-tenant".parse().unwrap()]);
    assert!(!Fixture::holding(&ignoring.with("x-tenant: a"), FRESH, "a's").has(&get("/")));
}

#[test]
fn whatever_names_the_account_is_a_credential() {
    let call = get("/").under(|rule| rule.account_fields = vec!["user-agent".into()]);
    let fixture =
        Fixture::holding(&call.with("user-agent: a"), "cache-control: private, max-age=9", "x");
    assert!(fixture.has(&call.with("user-agent: a")) && !fixture.has(&call.with("user-agent: b")));
}

/// A call, and the credentials that it bears.
fn caller() -> impl Strategy<Value = (TestCall, String)> {
    const PLACES: &[&str] =
        &["authorization", "cookie", "x-api-key", "x-b3-token", "x-unheard-of", "?key", "?k"];
    const NOISE: &[&str] = &["", "user-agent: a", "cache-control: max-stale", "range: bytes=0-"];
    let credentials =
        prop::collection::btree_map(select(PLACES), select(&["", "a", "b", "a,b"][..]), 0..3);
    (credentials, select(NOISE)).prop_map(|(credentials, noise)| {
        let (mut target, mut head) = ("/me?".to_owned(), noise.to_owned());
        for (name, value) in &credentials {
            match name.strip_prefix('?') {
                Some(name) => target += &format!("{name}={value}&"),
                None => head += &format!("| {name}: {value}"),
            }
        }
        (get(&target).with(&head), format!("{credentials:?}"))
    })
}

fn reply_head() -> impl Strategy<Value = String> {
    const DIRECTIVES: &[&str] = &[
        "public",
        "private",
        "max-age=9",
        "s-maxage=9",
        "must-revalidate",
        "no-cache",
        "stale-while-revalidate=99",
        "stale-if-error=99",
        "immutable",
    ];
    const OTHERS: &[&str] = &["", "etag: \"same\"", "vary: authorization", "vary: user-agent"];
    (prop::collection::vec(select(DIRECTIVES), 0..4), select(OTHERS)).prop_map(
        |(directives, other)| format!("cache-control: {} | {other}", directives.join(",")),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn no_caller_sees_anothers_reply(
        callers in prop::collection::vec(caller(), 2..6),
        rounds in prop::collection::vec((reply_head(), any::<bool>()), 2..8),
        revalidate: bool,
    ) {
        let fixture = Fixture::new();
        let rule = |rule: &mut CacheRule| {
            rule.revalidate = revalidate;
            rule.ttl = Some(Duration::from_secs(6));
            rule.stale_when_limited = Some(Duration::from_secs(60));
            rule.ignore_headers = vec![header::AUTHORIZATION, header::COOKIE];
        };
        for (round, (head, unchanged)) in (0..).zip(&rounds) {
            let (mut seen, mut fetches, mut followers) = (Vec::new(), Vec::new(), Vec::new());
            for (call, owner) in callers.iter().chain(&callers) {
                let call = call.under(rule).at(round * 4);
                match fixture.lookup(&call) {
                    Lookup::Hit(cached) | Lookup::Shared(cached) | Lookup::HitAndRefresh(cached) => seen.push((Some(cached), owner)),
                    Lookup::Fetch(fetch) => fetches.push((call, fetch, owner)),
                    Lookup::Wait(waiter) => followers.push((call, waiter, owner)),
                    Lookup::Bypass | Lookup::NotCached | Lookup::Read(_) => prop_assert!(false, "nothing here bypasses"),
                }
            }
            for (call, fetch, owner) in fetches {
                seen.push((fetch.stale_reply(&call.request(), FetchFailure::Limited(None), time(call.at)), owner));
                let status = if *unchanged && fetch.condition(&call.request()).is_some() { 304 } else { 200 };
                seen.push((call.at(call.at + 1).reply(fetch, status, head, owner.as_bytes()), owner));
            }
            for (call, waiter, owner) in followers {
                if let SharedOutcome::Reply(cached) = waiter.outcome(&call.request(), time(call.at + 1)) {
                    seen.push((Some(cached), owner));
                }
            }
            for (cached, owner) in seen {
                prop_assert!(cached.is_none_or(|cached| cached.body == *owner));
            }
        }
    }
}
