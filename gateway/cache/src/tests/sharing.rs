use super::*;

fn outcome(waiter: FetchWaiter, call: &TestCall) -> String {
    match waiter.outcome(&call.request(), time(call.at)) {
        SharedOutcome::Reply(cached) => String::from_utf8_lossy(&cached.body).into(),
        SharedOutcome::LookUpAgain(Sharing::Share) => "again".into(),
        SharedOutcome::LookUpAgain(Sharing::Alone) => "alone".into(),
    }
}

#[tokio::test]
async fn waiters_get_the_leaders_reply() {
    let (fixture, call) = (Fixture::new(), get("/"));
    let (leader, waiter) = (fixture.fetch(&call), fixture.waiter_for(&call));
    tokio::join!(waiter.finished(), async { call.reply(leader, 200, FRESH, b"shared") });
    assert_eq!(outcome(waiter, &call), "shared");
}

#[test]
fn one_waiter_takes_over_from_a_leader_that_left() {
    let (fixture, call) = (Fixture::new(), get("/"));
    let (leader, first, second) =
        (fixture.fetch(&call), fixture.waiter_for(&call), fixture.waiter_for(&call));
    drop(call.head(leader, 200, FRESH));
    assert_eq!([outcome(first, &call), outcome(second, &call)], ["again", "again"]);
    let (leader, second) = (fixture.fetch(&call), fixture.waiter_for(&call));
    call.reply(leader, 200, FRESH, b"shared");
    assert_eq!(outcome(second, &call), "shared");
}

#[test]
fn calls_stop_waiting_while_their_replies_cannot_be_reused() {
    let large = "x".repeat(200_000);
    for (head, body) in
        [("", "x"), ("etag: \"a\"", "x"), ("cache-control: no-store", "x"), (FRESH, &large)]
    {
        let (fixture, call) = (Fixture::new(), get("/"));
        let (leader, waiter) = (fixture.fetch(&call), fixture.waiter_for(&call));
        call.reply(leader, 200, head, body.as_bytes());
        assert_eq!(outcome(waiter, &call), "alone", "{head}");

        let (first, _second) = (fixture.fetch(&call), fixture.fetch(&call));
        call.reply(first, 200, FRESH, b"x");
        let _leader = fixture.fetch(&call.at(60));
        fixture.waiter_for(&call.at(60));
    }
}

#[test]
fn a_waiter_overtakes_a_lower_leader_only_while_that_is_queued() {
    let (fixture, call) = (Fixture::new(), get("/"));
    let high = TestCall { priority: Priority::High, ..get("/") };
    let (leader, waiter) = (fixture.fetch(&call), fixture.waiter_for(&call));
    leader.admitted_flag().unwrap().set(true);
    fixture.waiter_for(&high);
    leader.admitted_flag().unwrap().set(false);
    let overtaker = fixture.fetch(&high);
    assert_eq!(outcome(waiter, &call), "again");
    drop(leader);
    let waiter = fixture.waiter_for(&call);
    high.reply(overtaker, 200, FRESH, b"sooner");
    assert_eq!(outcome(waiter, &call), "sooner");
}

#[test]
fn a_call_whose_reply_may_be_of_no_use_to_others_does_not_lead() {
    for request in ["range: bytes=0-1", "if-none-match: \"a\"", "accept: text/event-stream"] {
        assert!(
            Fixture::new().fetch(&get("/").with(request)).admitted_flag().is_none(),
            "{request}"
        );
    }
}

#[test]
fn a_waiter_gets_no_other_variant() {
    let (fixture, ours, theirs) =
        (Fixture::new(), get("/").with("user-agent: a"), get("/").with("user-agent: b"));
    let (leader, waiter) = (fixture.fetch(&ours), fixture.waiter_for(&theirs));
    ours.reply(leader, 200, "cache-control: max-age=60 | vary: user-agent", b"a");
    assert_eq!(outcome(waiter, &theirs), "again");
}

#[test]
fn under_revalidate_only_a_request_sent_after_a_call_came_serves_it() {
    let (fixture, call) = (Fixture::new(), get("/").under(|rule| rule.revalidate = true));
    let (leader, early, late) =
        (fixture.fetch(&call), fixture.waiter_for(&call.at(1)), fixture.waiter_for(&call.at(3)));
    call.at(2).reply(leader, 200, "cache-control: max-age=60 | etag: \"a\"", b"as of 2");
    assert_eq!(outcome(early, &call.at(1)), "as of 2");
    assert_eq!(outcome(late, &call.at(3)), "again");

    call.at(4).reply(fixture.fetch(&call.at(3)), 304, "", b"");
    assert!(matches!(fixture.lookup(&call.at(3)), Lookup::Shared(_)));
    fixture.fetch(&call.at(4));
}

#[test]
fn a_write_drops_every_variant_of_its_url_and_no_other() {
    let fixture = Fixture::new();
    let calls = [get("/a").with("x-key: 1"), get("/a").with("x-key: 2"), get("/a?b"), get("/b")];
    calls.iter().for_each(|call| fixture.store(call, FRESH, "x"));
    fixture.write("/a", "");
    assert_eq!(calls.map(|call| fixture.has(&call)), [false, false, true, true]);
}

#[test]
fn a_write_drops_what_its_reply_names_on_the_same_origin() {
    for (location, dropped) in [
        ("/items/7", true),
        ("7#top", true),
        ("https://API.example:443/items/7", true),
        ("//api.example/items/7", true),
        ("https://other.example/items/7", false),
        ("?7", false),
    ] {
        let (call, fixture) = (get("/items/7"), Fixture::holding(&get("/items/7"), FRESH, "x"));
        fixture.write("/items/new?a=/", &format!("location: {location}"));
        assert_eq!(!fixture.has(&call), dropped, "{location}");
    }
}

#[test]
fn a_read_that_a_write_overtook_is_neither_stored_nor_joined() {
    for other_writes in [0, 100, 50_000] {
        let (fixture, call) = (Fixture::new(), get("/"));
        let (slow, before) = (fixture.fetch(&call), fixture.waiter_for(&call));
        fixture.write("/", "");
        (0..other_writes).for_each(|n| fixture.write(&format!("/{n}"), ""));
        let _after = fixture.fetch(&call);
        call.reply(slow, 200, FRESH, b"old");
        assert_eq!(outcome(before, &call), "old");
        assert!(!fixture.has(&call));
    }
}

#[test]
fn writes_to_other_urls_do_not_keep_a_read_from_being_stored() {
    let (fixture, call) = (Fixture::new(), get("/"));
    let slow = fixture.fetch(&call);
    (0..5000).for_each(|n| fixture.write(&format!("/{n}"), ""));
    call.reply(slow, 200, FRESH, b"x");
    assert!(fixture.has(&call));
}

#[test]
fn a_stale_copy_is_not_served_after_a_write() {
    let call = get("/").under(|rule| rule.stale_when_limited = Some(Duration::from_secs(600)));
    let fixture = Fixture::holding(&call, FRESH, "old");
    let queued = fixture.fetch(&call.at(70));
    fixture.write("/", "");
    assert!(queued.stale_reply(&call.request(), FetchFailure::Limited(None), time(71)).is_none());
}

#[test]
fn a_slow_reply_does_not_replace_a_later_one() {
    let (fixture, call) = (Fixture::new(), get("/").with("cache-control: no-cache"));
    let slow = fixture.fetch(&call);
    fixture.store(&call.at(1), FRESH, "new");
    call.reply(slow, 200, FRESH, b"old");
    assert_eq!(fixture.hit(&get("/").at(2)).unwrap().body, "new");
}

#[test]
fn a_purge_drops_what_it_names() {
    let calls = [
        get("/a/1"),
        get("/a/12?k=1&p=2"),
        get("/a/12?k=12"),
        TestCall { provider: "erp", ..get("/b") },
    ];
    for (provider, prefix, dropped) in [
        (Some("crm"), None, [true, true, true, false]),
        (None, Some("HTTPS://API.example:443"), [true; 4]),
        (None, Some("https://api.example/a/12"), [false, true, true, false]),
        (None, Some("https://api.example/a/12?k=1"), [false, true, false, false]),
        (None, Some("https://api.exam"), [false; 4]),
        (Some("erp"), Some("https://api.example/a"), [false; 4]),
    ] {
        let fixture = Fixture::new();
        calls.iter().for_each(|call| fixture.store(call, FRESH, "x"));
        let count = fixture.cache.purge(&Purge::new(provider, prefix).unwrap());
        assert_eq!(calls.each_ref().map(|call| !fixture.has(call)), dropped, "{prefix:?}");
        assert_eq!(count, dropped.iter().filter(|dropped| **dropped).count());
    }
    assert!(Purge::new(None, Some("/a")).is_err());
}

#[test]
fn a_read_under_way_does_not_undo_a_purge() {
    let (fixture, call) = (Fixture::new(), get("/"));
    let slow = fixture.fetch(&call);
    fixture.cache.purge(&Purge::new(Some("crm"), None).unwrap());
    call.reply(slow, 200, FRESH, b"old");
    assert!(!fixture.has(&call));
}
