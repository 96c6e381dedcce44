use super::*;

fn fixture() -> Fixture {
    let head = format!("{FRESH} | etag: \"a,b\" | last-modified: {}", http_date(-50));
    Fixture::holding(&get("/"), &head, "0123456789")
}

#[test]
fn conditions_and_ranges_are_answered_from_the_stored_reply() {
    const WHOLE: &str = "0123456789";
    let fixture = fixture();
    for (request, status, body) in [
        ("if-none-match: \"a,b\"", 304, ""),
        ("if-none-match: \"x\", W/\"a,b\"", 304, ""),
        ("if-none-match: *", 304, ""),
        (&format!("if-none-match: \"x\" | if-modified-since: {}", http_date(0)), 200, WHOLE),
        (&format!("if-modified-since: {}", http_date(-50)), 304, ""),
        (&format!("if-modified-since: {}", http_date(-51)), 200, WHOLE),
        ("range: bytes=2-4", 206, "234"),
        ("range: bytes=7-", 206, "789"),
        ("range: bytes=-2", 206, "89"),
        ("range: bytes=-20", 206, WHOLE),
        ("range: bytes=8-99999999999999999999999", 206, "89"),
        ("range: bytes=10-", 416, ""),
        ("range: bytes=-0", 416, ""),
        ("range: bytes=4-2", 200, WHOLE),
        ("range: bytes=0-1,4-5", 200, WHOLE),
        ("range: bytes=2-4 | if-range: \"a,b\"", 206, "234"),
        ("range: bytes=2-4 | if-range: \"x\"", 200, WHOLE),
        (&format!("range: bytes=2-4 | if-range: {}", http_date(-50)), 206, "234"),
    ] {
        let reply = fixture.hit(&get("/").with(request)).unwrap();
        assert_eq!(
            (reply.status.as_u16(), &reply.body[..]),
            (status, body.as_bytes()),
            "{request}"
        );
    }
    let part = fixture.hit(&get("/").with("range: bytes=2-4")).unwrap();
    assert_eq!(part.headers["content-range"], "bytes 2-4/10");
    assert_eq!(part.headers["content-length"], "3");
}

#[test]
fn a_range_in_another_unit_is_left_to_the_provider() {
    assert!(matches!(fixture().lookup(&get("/").with("range: items=0-9")), Lookup::Bypass));
}

#[test]
fn a_get_answers_a_head_but_not_the_reverse() {
    let head = TestCall { method: Method::HEAD, ..get("/") };
    let reply = fixture().hit(&head).unwrap();
    assert_eq!((reply.body.len(), &reply.headers["content-length"]), (0, &10.into()));

    let fixture =
        Fixture::holding(&head, "cache-control: max-age=60 | content-length: 12345678", "");
    assert_eq!(fixture.hit(&head).unwrap().headers["content-length"], "12345678");
    assert!(!fixture.has(&get("/")));
}

#[test]
fn headers_of_one_connection_or_one_moment_are_not_replayed() {
    let head = "cache-control: max-age=60 | connection: X-Hop | x-hop: 1 | transfer-encoding: chunked \
        | ratelimit: \"a\";r=1 | x-ratelimit-remaining: 1 | sforce-limit-info: api-usage=1/9 \
        | link: <a> | link: <b>";
    let reply = Fixture::holding(&get("/"), head, "x").hit(&get("/").at(7)).unwrap();
    let kept = "cache-control: max-age=60 | link: <a> | link: <b> | age: 7 | content-length: 1";
    assert_eq!(reply.headers, headers(&format!("{kept} | date: {}", http_date(0))));
    assert_eq!(reply.cache_status.header(), "outpace; hit; ttl=53");
}

#[test]
fn variants_by_a_neutral_header_are_kept_side_by_side() {
    let fixture = Fixture::new();
    let agents = ["user-agent: a", "user-agent: b", "user-agent:", ""];
    for agent in agents {
        fixture.store(&get("/").with(agent), "cache-control: max-age=60 | vary: User-Agent", agent);
    }
    for agent in agents {
        assert_eq!(fixture.hit(&get("/").with(agent)).unwrap().body, agent);
    }
    assert_eq!(fixture.fetch(&get("/").with("user-agent: c")).reason(), ForwardReason::VaryMiss);
}

#[test]
fn only_a_compressed_reply_depends_on_accept_encoding() {
    let gzip = get("/").with("accept-encoding: gzip");
    let ranged = get("/").with("accept-encoding: identity | range: bytes=1-2");

    assert_eq!(Fixture::holding(&gzip, FRESH, "abcd").hit(&ranged).unwrap().body, "bc");
    for head in ["content-encoding: gzip", "vary: Accept-Encoding"] {
        let fixture = Fixture::holding(&gzip, &format!("{FRESH} | {head}"), "abcd");
        assert!(fixture.has(&gzip) && !fixture.has(&ranged) && !fixture.has(&get("/")), "{head}");
    }
}
