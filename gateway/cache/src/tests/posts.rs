use super::*;

fn post(body: &str) -> TestCall {
    let call = get("/embed").under(|rule| rule.ttl = Some(Duration::from_secs(60)));
    let body = Some(body_digest([body.as_bytes()].into_iter()));
    TestCall { method: Method::POST, body, ..call }
}

#[test]
fn only_an_equal_body_gets_the_reply() {
    let fixture = Fixture::holding(&post("a").with("idempotency-key: 1"), "", "x");

    assert!(fixture.has(&post("a").with("idempotency-key: 2 | expect: 100-continue")));
    for other in [post("b"), post(""), get("/embed"), post("a").with("content-type: a/b")] {
        assert!(!fixture.has(&other), "{other:?}");
    }
}

#[test]
fn a_post_has_no_conditions_and_no_ranges() {
    let fixture = Fixture::holding(&post("a"), "etag: \"a\"", "x");

    for head in ["if-none-match: \"a\"", "range: bytes=0-0"] {
        assert!(matches!(fixture.lookup(&post("a").with(head)), Lookup::Bypass), "{head}");
    }
    let late = post("a").at(60);
    assert!(fixture.fetch(&late).condition(&late.request()).is_none());
}

#[test]
fn a_stream_is_kept_if_it_ends_after_an_event_and_reports_no_error() {
    let head = "content-type: text/event-stream | cache-control: no-cache";
    for (body, is_kept) in [
        ("data: a\n\n", true),
        ("data: a\r\n\r\n", true),
        ("data: a\n\ndata: [DONE]\n", true),
        ("data: {\"text\":\"event: error\"}\n\n", true),
        ("", false),
        ("data: a\n\ndata: {\"te", false),
        ("data: a\n\nevent: error\ndata: {}\n\n", false),
        ("data: {\"error\":{}}\n\ndata: [DONE]\n\n", false),
    ] {
        let hit = Fixture::holding(&post("a"), head, body).hit(&post("a"));

        assert_eq!(hit.is_some(), is_kept, "{body}");
        assert!(hit.is_none_or(|it| it.body == body && !it.headers.contains_key("content-length")));
    }
}
