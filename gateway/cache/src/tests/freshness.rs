use super::*;

/// The first whole second at which the reply is no longer served, looking as far as 100.
fn served_for(call: &TestCall, status: u16, head: &str) -> u64 {
    let fixture = Fixture::new();
    call.reply(fixture.fetch(call), status, head, b"x");
    (0..100).find(|at| !fixture.has(&call.at(*at))).unwrap_or(100)
}

#[test]
fn a_reply_is_served_for_as_long_as_it_states() {
    let dated =
        |date, expires| format!("date: {} | expires: {}", http_date(date), http_date(expires));
    for (head, seconds) in [
        ("", 0),
        (&format!("last-modified: {}", http_date(-1_000_000)), 0),
        (FRESH, 60),
        ("cache-control: MAX-AGE=\"007\"", 7),
        ("cache-control: max-age=99999999999999999999999", 100),
        ("cache-control: max-age=60, s-maxage=5", 5),
        ("cache-control: max-age=60 | cache-control: max-age=9", 9),
        ("cache-control: x=\"a\\\", max-age=60\", max-age=3", 3),
        ("cache-control: max-age=-5", 0),
        ("cache-control: max-age=60 | age: 50", 10),
        ("cache-control: max-age=60 | age: soon", 60),
        ("cache-control: max-age=60 | age: -50", 60),
        ("cache-control: max-age=60 | age: 50.0", 60),
        ("cache-control: max-age=60 | age: 50, 0", 10),
        ("cache-control: max-age=60 | age: 0, 50", 60),
        ("cache-control: max-age=60 | age: 50 | age: 0", 10),
        ("cache-control: max-age=60 | age: 99999999999999999999", 0),
        (&format!("expires: {0} | expires: {0}", http_date(30)), 0),
        (&format!("{FRESH} | date: {}", http_date(-21)), 40),
        (&dated(0, 30), 30),
        (&dated(500, 530), 30),
        ("expires: 0", 0),
        ("cache-control: max-age=60, no-cache", 0),
        ("cache-control: max-age=60, No-Store", 0),
        ("cache-control: max-age=60, private", 0),
        ("cache-control: max-age=60 | set-cookie: a=b", 0),
        ("cache-control: max-age=60 | vary: accept, *", 0),
        ("cache-control: max-age=60 | content-type: text/event-stream; charset=utf-8", 0),
        ("cache-control: max-age=60 | content-length: 2", 0),
        ("cache-control: max-age=5, stale-while-revalidate=10", 15),
        ("cache-control: max-age=5, stale-while-revalidate=10, must-revalidate", 5),
    ] {
        assert_eq!(served_for(&get("/"), 200, head), seconds, "{head}");
    }
}

#[test]
fn only_statuses_that_answer_the_plain_request_are_kept() {
    for (status, seconds) in [(301, 60), (404, 60), (500, 60), (206, 0), (304, 0), (429, 0)] {
        assert_eq!(served_for(&get("/"), status, FRESH), seconds, "{status}");
    }
}

#[test]
fn ttl_is_for_200s_that_state_no_freshness() {
    let call = get("/").under(|rule| rule.ttl = Some(Duration::from_secs(30)));
    assert_eq!(served_for(&call, 200, ""), 30);
    assert_eq!(served_for(&call, 200, &format!("date: {}", http_date(-3600))), 30);
    assert_eq!(served_for(&call, 200, "cache-control: max-age=5"), 5);
    assert_eq!(served_for(&call, 200, "cache-control: no-cache"), 0);
    assert_eq!(served_for(&call, 200, "cache-control: no-store"), 0);
    assert_eq!(served_for(&call, 404, ""), 0);
}

#[test]
fn a_private_reply_is_kept_for_a_call_with_a_credential() {
    let head = "cache-control: private, max-age=60";
    for call in
        [get("/").with("authorization: a"), get("/").with("x-api-key: a"), get("/?access_token=a")]
    {
        assert_eq!(served_for(&call, 200, head), 60);
    }
    assert_eq!(served_for(&get("/?page=2").with("proxy-authorization: a"), 200, head), 0);
}

#[test]
fn a_request_says_how_fresh_a_reply_must_be() {
    let fixture = Fixture::holding(&get("/"), FRESH, "x");
    for (at, request, served) in [
        (10, "cache-control: no-cache", false),
        (10, "pragma: no-cache", false),
        (10, "pragma: no-cache | cache-control: other", true),
        (0, "cache-control: max-age=0", false),
        (10, "cache-control: max-age=9", false),
        (10, "cache-control: max-age=10", true),
        (10, "cache-control: min-fresh=51", false),
        (10, "cache-control: min-fresh=50", true),
        (70, "cache-control: max-stale=5", false),
        (70, "cache-control: max-stale=15", true),
        (9999, "cache-control: max-stale", true),
        (10, "cache-control: no-store", false),
        (10, "if-match: \"a\"", false),
        (10, "cache-control: only-if-cached", true),
    ] {
        assert_eq!(fixture.has(&get("/").with(request).at(at)), served, "{request}");
    }
    let late = get("/").with("cache-control: only-if-cached").at(60);
    assert!(matches!(fixture.lookup(&late), Lookup::NotCached));
}

#[test]
fn a_304_renews_the_reply_and_its_headers() {
    let head = "cache-control: max-age=5 | etag: \"a\" | x-old: 1 | x-both: 1 | age: 2";
    let (fixture, call) = (Fixture::holding(&get("/"), head, "body"), get("/").at(10));
    let fetch = fixture.fetch(&call);
    assert_eq!(fetch.condition(&call.request()).unwrap().1, "\"a\"");
    let update = "cache-control: max-age=50 | x-both: 2 | content-length: 0 | x-ratelimit-used: 7";
    let cached = call.reply(fetch, 304, update, b"").unwrap();
    assert_eq!((cached.status.as_u16(), &cached.body[..]), (200, &b"body"[..]));
    assert_eq!(cached.headers["x-ratelimit-used"], "7");
    assert_eq!(cached.cache_status.header(), "outpace; fwd=stale; fwd-status=304; stored");

    let expected = "cache-control: max-age=50 | etag: \"a\" | x-old: 1 | x-both: 2 | age: 49 | content-length: 4";
    let expected = headers(&format!("{expected} | date: {}", http_date(10)));
    assert_eq!(fixture.hit(&call.at(59)).unwrap().headers, expected);
}

#[test]
fn a_cookie_on_a_304_reaches_only_its_own_caller() {
    let fixture = Fixture::holding(&get("/"), "etag: \"a\"", "body");
    let update = "cache-control: max-age=60 | set-cookie: a=b";
    let cached = get("/").reply(fixture.fetch(&get("/")), 304, update, b"").unwrap();
    assert_eq!(cached.headers["set-cookie"], "a=b");
    assert!(!fixture.has(&get("/")));
}

#[test]
fn a_304_to_the_callers_other_validator_renews_nothing() {
    let (fixture, call) =
        (Fixture::holding(&get("/"), "etag: \"a\"", "old"), get("/").with("if-none-match: \"b\""));
    let fetch = fixture.fetch(&call);
    assert!(fetch.condition(&call.request()).is_none());
    assert!(call.reply(fetch, 304, FRESH, b"").is_none());
    assert!(!fixture.has(&get("/")));
}

#[test]
fn revalidate_trusts_no_date_from_the_second_of_the_reply() {
    let call = get("/").under(|rule| rule.revalidate = true);
    for (modified, trusted) in [(0, false), (-1, true)] {
        let head =
            format!("{FRESH} | date: {} | last-modified: {}", http_date(0), http_date(modified));
        let fixture = Fixture::holding(&call, &head, "x");
        assert_eq!(fixture.fetch(&call).condition(&call.request()).is_some(), trusted);
    }
}

#[test]
fn a_full_last_page_is_fetched_without_a_condition() {
    let gzip = |text: &str| {
        let mut zipped = Vec::new();
        let mut encoder = flate2::read::GzEncoder::new(text.as_bytes(), Default::default());
        std::io::copy(&mut encoder, &mut zipped).unwrap();
        zipped
    };
    let list = |length| format!("{:?}", vec![0; length]);
    for (target, head, body, conditional) in [
        ("/?per_page=2", "", list(2).into_bytes(), false),
        ("/?per_page=2", "link: </?page=1>; rel=\"prev\"", list(2).into(), false),
        ("/?per_page=2", "link: </?page=2>; rel=\"next\"", list(2).into(), true),
        ("/?per_page=2", "", list(1).into(), true),
        ("/?per_page=500", "", list(100).into(), false),
        ("/", "", list(30).into(), false),
        ("/", "", list(29).into(), true),
        ("/", "", b"{\"id\": 1}".into(), true),
        ("/", "content-encoding: gzip", gzip(&list(30)), false),
        ("/", "content-encoding: gzip", gzip(&list(3)), true),
    ] {
        let (fixture, call) =
            (Fixture::new(), get(target).under(|rule| rule.unvalidated_links = true));
        call.reply(fixture.fetch(&call), 200, &format!("etag: \"a\" | {head}"), &body);
        let condition = fixture.fetch(&call).condition(&call.request());
        assert_eq!(condition.is_some(), conditional, "{target} {head} {}", body.len());
    }
}

#[test]
fn a_stale_copy_is_served_only_where_that_was_allowed() {
    let (limited, failed) = (FetchFailure::Limited(None), FetchFailure::Failed(None));
    let (down, strict) = (
        FetchFailure::Unreachable,
        get("/").under(|rule| rule.stale_when_unreachable = Some(Duration::ZERO)),
    );
    let lenient = get("/").under(|rule| rule.stale_when_limited = Some(Duration::from_secs(20)));
    for (call, directives, failure, stands_in) in [
        (get("/").at(15), "", limited, false),
        (get("/").at(15), "", failed, false),
        (get("/").at(15), "stale-if-error=20", limited, false),
        (get("/").at(29), "stale-if-error=20", failed, true),
        (get("/").at(30), "stale-if-error=20", failed, false),
        (get("/").at(15).with("cache-control: stale-if-error=20"), "", failed, true),
        (get("/").at(609), "", down, true),
        (get("/").at(610), "", down, false),
        (strict.at(15), "", down, false),
        (strict.at(15), "stale-if-error=20", down, true),
        (get("/").at(30), "stale-if-error=20", down, false),
        (get("/").at(15), "must-revalidate", down, false),
        (get("/").at(15), "proxy-revalidate", down, false),
        (get("/").at(15), "s-maxage=10", down, false),
        (get("/").at(15), "no-cache | etag: a", down, false),
        (get("/").at(15), "max-age=0 | etag: a", down, false),
        (get("/").at(15).with("cache-control: max-age=12"), "", down, false),
        (get("/").at(15).with("cache-control: no-cache"), "", down, false),
        (get("/").at(15).under(|rule| rule.revalidate = true), "", down, false),
        (lenient.at(29), "", limited, true),
        (lenient.at(30), "", limited, false),
        (lenient.at(15), "", failed, false),
        (lenient.at(15), "s-maxage=10", limited, true),
        (lenient.at(15), "must-revalidate", limited, false),
        (lenient.at(15).with("cache-control: no-cache"), "", limited, false),
    ] {
        let fixture =
            Fixture::holding(&call.at(0), &format!("cache-control: max-age=10, {directives}"), "x");
        let cached = fixture.fetch(&call).stale_reply(&call.request(), failure, time(call.at));
        assert_eq!(cached.is_some(), stands_in, "{directives} at {}", call.at);
    }
}

#[test]
fn one_refresh_at_a_time_runs_behind_stale_hits() {
    let fixture =
        Fixture::holding(&get("/"), "cache-control: max-age=5, stale-while-revalidate=60", "old");
    let call = get("/").at(10);
    assert!(matches!(fixture.lookup(&call), Lookup::HitAndRefresh(_)));
    let refresh = fixture.cache.refresh(&call.request(), time(10)).unwrap();
    assert!(matches!(fixture.lookup(&call), Lookup::Hit(_)));
    assert!(fixture.cache.refresh(&call.request(), time(10)).is_none());
    call.reply(refresh, 200, FRESH, b"new");
    assert_eq!(fixture.hit(&call).unwrap().body, "new");
    assert!(fixture.cache.refresh(&call.request(), time(10)).is_none());
}
