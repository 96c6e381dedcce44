//! What the cache keeps, for whom, and for how long.

use outpace_testkit::*;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ONE_CALL: &str = "limits: { hour: { rate: 1, per: 1h } }";

pub fn fresh(body: impl ToString) -> MockReply {
    MockReply::ok(body.to_string()).header("cache-control", "max-age=600")
}

/// Past its freshness by 100 seconds on arrival.
fn stale(body: impl ToString, directives: &str) -> MockReply {
    let directives = format!("max-age=100, {directives}");
    MockReply::ok(body.to_string()).header("cache-control", directives).header("age", 200)
}

pub fn cache_status(reply: &Reply) -> String {
    reply.header("cache-status").unwrap_or_default()
}

/// A provider whose replies are fresh, and numbered from 0.
async fn counting(yaml: &str) -> (Mock, Gateway) {
    let mock = Mock::answering(Wire::Tls, |call| fresh(call.index)).await;
    let gateway = Gateway::before(&mock, yaml).await;
    (mock, gateway)
}

#[tokio::test]
async fn a_hit_by_any_way_in_spends_nothing() {
    let script = |_: &Arrival| fresh("item").header("x-ratelimit-remaining", 5).header("x-own", 1);
    let mock = Mock::answering(Wire::Tls, script).await;
    let gateway = Gateway::before(&mock, ONE_CALL).await;

    let miss = gateway.api().get("/item").key("a").await.assert_ok();
    assert_eq!(cache_status(&miss), "outpace; fwd=uri-miss; stored");
    assert_eq!(miss.number("x-ratelimit-remaining"), 5);
    for way in Way::ALL {
        let hit = gateway.client(way, &mock).get("/item").key("a").await.assert_ok();
        assert!(cache_status(&hit).starts_with("outpace; hit; ttl="), "{hit:?}");
        assert_eq!((hit.text().as_str(), hit.number("x-own")), ("item", 1));
        assert!(hit.number("age") < 600);
        assert_eq!(hit.header("x-ratelimit-remaining"), None);
    }

    gateway.api().get("/item").key("b").await.assert_refused(429, "limit");
    assert_eq!(mock.count(), 1);
    gateway.metric_reaches("outpace_requests_total", &[("outcome", "cached")], 4.0).await;
    let metrics = gateway.metrics().await;
    assert_eq!(metrics.sum("outpace_cache_requests_total", &[("result", "hit")]), 4.0);
    assert_eq!(metrics.sum("outpace_cache_calls_saved_total", &[("provider", "api")]), 4.0);
    assert_eq!(metrics.sum("outpace_cache_entries", &[]), 1.0);
    assert!(metrics.sum("outpace_cache_size_bytes", &[]) > 0.0);
}

#[tokio::test]
async fn a_public_reply_never_crosses_credentials() {
    let script = |call: &Arrival| {
        MockReply::ok(call.index.to_string()).header("cache-control", "public, s-maxage=600")
    };
    let mock = Mock::answering(Wire::Plain, script).await;
    let gateway = Gateway::before(&mock, "").await;
    let api = gateway.api();

    for _ in 0..2 {
        let calls = [
            api.get("/me").key("a"),
            api.get("/me").key("b"),
            api.get("/me").header("x-unheard-of", "a"),
            api.get("/me").header("cookie", "id=a"),
            api.get("/me?key=a"),
            api.get("/me"),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            assert_eq!(call.await.text(), index.to_string());
        }
    }
}

#[tokio::test]
async fn hits_are_served_during_a_pause() {
    let script = |call: &Arrival| match call.path() {
        "/kept" => fresh("kept"),
        _ => {
            MockReply::status(503).header("retry-after", 600).header("cache-control", "max-age=600")
        }
    };
    let mock = Mock::answering(Wire::Plain, script).await;
    let gateway = Gateway::before(&mock, "").await;
    gateway.api().get("/kept").await.assert_ok();
    gateway.api().get("/throttled").await.assert_status(503);

    assert_eq!(gateway.api().get("/kept").await.text(), "kept");
    gateway.api().get("/throttled").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn the_policy_says_what_is_kept() {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/off" | "/unsafe" => fresh(call.index),
        _ => MockReply::ok(call.index.to_string()),
    })
    .await;
    let routes = "routes:
        ttl: { match: GET /ttl, cache: { ttl: 10m, ignore_headers: [X-Job] } }
        keyed: { match: GET /keyed, cache: { ttl: 10m } }
        off: { match: GET /off, cache: false }
        unsafe: { match: GET /unsafe, idempotent: false }";
    let gateway = Gateway::before(&mock, routes).await;

    for path in ["/ttl", "/keyed", "/off", "/unsafe", "/silent"] {
        let first = gateway.api().get(path).header("x-job", 1).await;
        let job = if matches!(path, "/ttl" | "/keyed") { 2 } else { 1 };
        let second = gateway.api().get(path).header("x-job", job).await;
        assert_eq!(first.text() == second.text(), path == "/ttl", "{path}");
    }
}

#[tokio::test]
async fn heads_ranges_and_conditions_are_answered_from_a_stored_reply() {
    let mock = Mock::answering(Wire::Tls, |_| fresh("0123456789").header("etag", "\"a\"")).await;
    let gateway = Gateway::before(&mock, "").await;
    gateway.api().get("/").await.assert_ok();

    for way in Way::ALL {
        let client = gateway.client(way, &mock);
        assert_eq!(client.call("HEAD", "/").await.assert_ok().number("content-length"), 10);
        client.get("/").header("if-none-match", "\"a\"").await.assert_status(304);
        let part = client.get("/").header("range", "bytes=2-4").await.assert_status(206);
        assert_eq!(part.text(), "234");
        let absent = client.get("/other").header("cache-control", "only-if-cached");
        absent.await.assert_refused(504, "not_cached");
    }
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_304_is_charged_and_gives_the_stored_body_its_new_headers() {
    let mock = Mock::answering(Wire::Plain, |call| match call.header("if-none-match") {
        None => fresh("body").header("etag", "\"a\"").header("x-seen", 0),
        Some(_) => MockReply::status(304).header("x-seen", call.index),
    })
    .await;
    let policy = "{ cache: { revalidate: true }, limits: { hour: { rate: 3, per: 1h } } }";
    let gateway = Gateway::before(&mock, policy).await;
    gateway.api().get("/").await.assert_ok();

    let reply = gateway.api().get("/").await.assert_ok();
    assert_eq!((reply.text().as_str(), reply.number("x-seen")), ("body", 1));
    assert_eq!(cache_status(&reply), "outpace; fwd=stale; fwd-status=304; stored");
    gateway.api().get("/").header("if-none-match", "\"a\"").await.assert_status(304);

    gateway.api().get("/").await.assert_refused(429, "limit");
    gateway.metric_reaches("outpace_cache_requests_total", &[("result", "revalidated")], 2.0).await;
}

#[tokio::test]
async fn a_stale_copy_stands_in_for_a_refusal_or_a_throttle() {
    for limits in [ONE_CALL, ""] {
        let mock = Mock::answering(Wire::Plain, |call| match call.index {
            0 => stale("old", ""),
            _ => MockReply::status(429).header("retry-after", 600),
        })
        .await;
        let policy =
            Policy::api(&mock, limits).provider("api", &mock, "cache: { stale_when_limited: 1h }");
        let gateway = Gateway::start(&policy).await;
        gateway.api().get("/").await.assert_ok();

        for _ in 0..2 {
            let reply = gateway.api().get("/").await.assert_ok();
            assert_eq!(reply.text(), "old");
            assert!(cache_status(&reply).ends_with("detail=stale-when-limited"), "{reply:?}");
        }
        gateway.api().get("/other").await.assert_status(429);
        assert_eq!(mock.count(), if limits.is_empty() { 2 } else { 1 });
    }
}

#[tokio::test]
async fn a_stale_copy_stands_in_for_an_error_if_the_provider_allows() {
    let mock = Mock::answering(Wire::Plain, |call| match (call.index, call.header("user-agent")) {
        (0, _) => stale("old", "stale-if-error=3600"),
        (1, _) => stale("old", ""),
        (_, Some(_)) => MockReply::reset(),
        _ => MockReply::status(500),
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;
    let api = gateway.api();
    api.get("/allowed").await.assert_ok();
    api.get("/other").await.assert_ok();

    assert_eq!(api.get("/allowed").await.assert_ok().text(), "old");
    assert_eq!(api.get("/allowed").header("user-agent", "reset").await.assert_ok().text(), "old");
    api.get("/other").await.assert_status(500);
    let unreachable = api.get("/other").header("user-agent", "reset").await.assert_ok();
    assert!(cache_status(&unreachable).ends_with("detail=stale-when-unreachable"));
    gateway.reload(&Policy::api(&mock, "cache: { stale_when_unreachable: 0s }")).await;
    api.get("/other").header("user-agent", "reset").await.assert_status(502);
}

#[tokio::test]
async fn a_background_refresh_spends_budget_at_low_priority() {
    let (mock, latch) =
        Mock::latched_after(Wire::Plain, Some(stale("old", "stale-while-revalidate=3600")), || {
            fresh("new")
        })
        .await;
    let limits = "{ queue: { max_wait: 1m }, limits: { one: { concurrency: 1 } } }";
    let gateway = Gateway::before(&mock, limits).await;
    gateway.api().get("/item").await.assert_ok();
    let blocker = gateway.api().get("/blocker").spawn();
    mock.received(2).await;

    for _ in 0..3 {
        assert_eq!(gateway.api().get("/item").await.text(), "old");
    }
    gateway.queued(1).await;
    let later = gateway.api().get("/later").header("egress-priority", "high").spawn();
    gateway.queued(2).await;
    latch.open();

    eventually("the refresh", async || gateway.api().get("/item").await.text() == "new").await;
    blocker.await.unwrap().assert_ok();
    later.await.unwrap().assert_ok();
    assert_eq!(mock.targets(), ["/item", "/blocker", "/later", "/item"]);
}

#[tokio::test]
async fn a_successful_write_drops_its_url_for_every_credential() {
    let mock = Mock::answering(Wire::Plain, |call| match &call.body[..] {
        b"bad" => MockReply::status(422),
        _ => fresh(call.index),
    })
    .await;
    let gateway =
        Gateway::before(&mock, "routes: { put: { match: PUT /item, cache: false } }").await;
    let api = gateway.api();
    let read =
        async || [api.get("/item").key("a").await.text(), api.get("/item").key("b").await.text()];

    assert_eq!(read().await, ["0", "1"]);
    api.call("PUT", "/item").body("bad").await.assert_status(422);
    assert_eq!(read().await, ["0", "1"]);
    let write = api.call("PUT", "/item").key("c").body("good").await.assert_ok();
    assert_eq!(cache_status(&write), "outpace; fwd=method");
    assert_eq!(read().await, ["4", "5"]);
}

#[tokio::test]
async fn a_write_drops_the_urls_that_its_reply_names_and_one_without_a_reply_its_own() {
    let mock = Mock::answering(Wire::Plain, |call| match &call.body[..] {
        b"lost" => MockReply::reset(),
        b"" => fresh(call.index),
        name => MockReply::status(201).header(str::from_utf8(name).unwrap(), "/item"),
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;
    let api = gateway.api();

    for (path, body) in [("/new", "location"), ("/new", "content-location"), ("/item", "lost")] {
        let before = api.get("/item").await.text();
        api.post(path, body).await;
        assert_ne!(api.get("/item").await.text(), before, "{body}");
    }
}

#[tokio::test]
async fn a_full_last_page_does_not_hide_a_new_one() {
    let mock =
        Mock::answering(Wire::Plain, |call| match (call.header("if-none-match"), call.index) {
            (Some(_), _) => MockReply::status(304),
            (None, 0) => fresh("[1, 2]").header("etag", "\"a\""),
            (None, _) => {
                fresh("[1, 2]").header("etag", "\"a\"").header("link", "<?page=2>; rel=\"next\"")
            }
        })
        .await;
    let gateway =
        Gateway::before(&mock, "cache: { revalidate: true, unvalidated_links: true }").await;
    let has_next = async || gateway.api().get("/?per_page=2").await.header("link").is_some();

    assert_eq!([has_next().await, has_next().await, has_next().await], [false, true, true]);
    assert!(mock.last().header("if-none-match").is_some());
}

#[tokio::test]
async fn a_200_whose_body_is_a_throttle_is_not_kept() {
    let mock = Mock::answering(Wire::Plain, |_| fresh("").json(json!({ "error": "slow" }))).await;
    let rule = "{ status: 200, when: { json: error, matches: slow }, wait: 10m }";
    let gateway = Gateway::before(&mock, &format!("throttle: {{ rules: [{rule}] }}")).await;

    gateway.api().get("/").await.assert_ok();

    gateway.api().get("/").no_wait().await.assert_refused(429, "paused");
}

#[tokio::test]
async fn a_reload_applies_a_new_size() {
    let (mock, gateway) = counting("").await;
    gateway.api().get("/").await.assert_ok();
    gateway.metric_reaches("outpace_cache_entries", &[], 1.0).await;

    gateway.rewrite(&Policy::api(&mock, "").with("server: { cache_size: 0 }"));

    gateway.metric_reaches("outpace_cache_size_bytes", &[], 0.0).await;
    assert_eq!(gateway.api().get("/").await.text(), "1");
}

#[tokio::test]
async fn the_admin_port_purges_by_prefix_and_by_provider() {
    let (mock, gateway) = counting("").await;
    let read =
        async || [gateway.api().get("/a/1").await.text(), gateway.api().get("/b/1").await.text()];
    let purge = async |body| gateway.admin().call("POST", "/v1/cache/purge").json(body).await;
    assert_eq!(read().await, ["0", "1"]);

    let purged = purge(json!({ "prefix": mock.url("/a/") })).await.assert_ok();
    assert_eq!(purged.json(), json!({ "purged": 1 }));
    assert_eq!(read().await, ["2", "1"]);
    assert_eq!(purge(json!({ "provider": "api" })).await.json(), json!({ "purged": 2 }));
    assert_eq!(read().await, ["3", "4"]);

    purge(json!({ "provider": "nobody" })).await.assert_status(404);
    for mistake in
        [json!({}), json!({ "prefix": "/a" }), json!({ "provider": "api", "prefx": "x" })]
    {
        purge(mistake).await.assert_status(400);
    }
    assert_eq!(read().await, ["3", "4"]);
}

#[tokio::test]
async fn a_reply_too_large_to_keep_passes_whole() {
    const SIZE: usize = 3 << 20;
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/declared" => fresh("x".repeat(SIZE)),
        _ => fresh("").stream(Body::filler(SIZE as u64)),
    })
    .await;
    let gateway =
        Gateway::start(&Policy::api(&mock, "").with("server: { cache_size: 1MiB }")).await;

    for path in ["/declared", "/declared", "/chunked", "/chunked"] {
        assert_eq!(gateway.api().get(path).await.assert_ok().body.len(), SIZE);
    }
    assert_eq!(mock.count(), 4);
    gateway.metric_reaches("outpace_cache_size_bytes", &[], 0.0).await;
}

#[tokio::test]
async fn a_body_that_is_cut_off_is_not_kept() {
    let mock = Mock::answering(Wire::Plain, |call| {
        let (feed, body) = Body::fed();
        feed.send(format!("part {}", call.index));
        if call.index == 0 {
            feed.cut();
        }
        fresh("").stream(body)
    })
    .await;
    let gateway = Gateway::before(&mock, "").await;

    assert!(gateway.api().get("/").attempt().await.is_err());
    for _ in 0..2 {
        assert_eq!(gateway.api().get("/").await.text(), "part 1");
    }
}

#[tokio::test]
async fn links_in_a_hit_suit_the_way_that_its_caller_came_in() {
    let script = |call: &Arrival| {
        fresh("").header("link", format!("<https://{}/2>; rel=\"next\"", call.host))
    };
    let mock = Mock::answering(Wire::Tls, script).await;
    let gateway = Gateway::before(&mock, "").await;
    let link = async |way| gateway.client(way, &mock).get("/1").await.header("link").unwrap();

    let rewritten = link(Way::BaseUrl).await;
    assert!(rewritten.contains("/api/2>"), "{rewritten}");
    assert!(link(Way::Tunnel).await.contains(&mock.url("/2")));
    assert_eq!((link(Way::BaseUrl).await, mock.count()), (rewritten, 1));
}

#[tokio::test]
async fn a_hit_has_the_providers_date_and_nothing_of_an_interim_reply() {
    let date = httpdate::fmt_http_date(std::time::SystemTime::now() - secs(100));
    let reply = format!(
        "HTTP/1.1 103 Early Hints\r\nX-Hint: 1\r\n\r\n\
         HTTP/1.1 200 OK\r\nCache-Control: max-age=600\r\nDate: {date}\r\nContent-Length: 1\r\n\r\nx"
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let provider = format!(
        "providers: {{ api: {{ base_url: 'http://{}' }} }}",
        listener.local_addr().unwrap()
    );
    let gateway = Gateway::start(&Policy::new(&provider)).await;
    let answer_once = async {
        let mut socket = listener.accept().await.unwrap().0;
        assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
        socket.write_all(reply.as_bytes()).await.unwrap();
        socket
    };
    let _open = tokio::join!(answer_once, gateway.api().get("/").into_future());

    let hit = gateway.api().get("/").await.assert_ok();

    assert_eq!((hit.header("date"), hit.header("x-hint")), (Some(date), None));
    assert!(cache_status(&hit).starts_with("outpace; hit") && hit.number("age") >= 99);
}
