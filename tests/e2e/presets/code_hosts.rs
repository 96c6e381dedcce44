use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

const REPO: &str = "GET /repos/o/r | authorization: Bearer a";
const SEARCH: &str = "GET /search/issues?q=x | authorization: token a";
const GRAPHQL: &str = r#"POST /graphql | authorization: Bearer a | {"query": "{}"}"#;

fn counted(status: u16, resource: &str, remaining: u32) -> MockReply {
    MockReply::status(status)
        .header("x-ratelimit-remaining", remaining)
        .header("x-ratelimit-reset", epoch_in(1800))
        .header("x-ratelimit-resource", resource)
}

#[tokio::test]
async fn github_primary_limit_pauses_one_resource_until_its_reset() {
    for status in [403, 429] {
        let spent = counted(status, "core", 0).json(json!({"message": "API rate limit exceeded"}));
        let scene = answered("github", REPO, spent).await.pauses_for(1800.0).await;
        let scene = scene.stops("POST /user/repos | authorization: token a").await;
        let scene = scene.spares(SEARCH).await.spares(GRAPHQL).await;
        scene.spares("GET /repos/o/r | authorization: Bearer b").await;
    }
    let scene = answered("github", SEARCH, counted(403, "search", 0)).await;
    scene.pauses_for(1800.0).await.stops(SEARCH).await.spares(REPO).await;
}

#[tokio::test]
async fn github_secondary_limit_pauses_the_account() {
    let message = json!({"message": "You have exceeded a secondary rate limit."});
    let link = json!({"documentation_url": "https://docs.github.com/rest#abuse-rate-limits"});
    for (call, answer, wait) in [
        (REPO, counted(403, "core", 4000).json(message.clone()), 60.0),
        (REPO, counted(403, "core", 4000).json(link), 60.0),
        (REPO, counted(403, "core", 4000).header("retry-after", 30), 30.0),
        (REPO, counted(429, "core", 4000), 60.0),
        (GRAPHQL, counted(200, "graphql", 4000).json(json!({"errors": [message]})), 60.0),
    ] {
        let scene = answered("github", call, answer).await.pauses_for(wait).await;
        scene.stops(REPO).await.stops(SEARCH).await.stops(GRAPHQL).await;
    }
}

#[tokio::test]
async fn github_graphql_throttles_inside_a_200() {
    for (kind, remaining, wait) in [("RATE_LIMITED", 0, 1800.0), ("RATE_LIMIT", 7, 60.0)] {
        let answer = counted(200, "graphql", remaining).json(json!({"errors": [{"type": kind}]}));
        let scene = answered("github", GRAPHQL, answer).await.pauses_for(wait).await;
        scene.stops(GRAPHQL).await.spares(REPO).await;
    }
}

#[tokio::test]
async fn github_look_alikes() {
    let denied = json!({"message": "Resource not accessible by integration"});
    is_no_throttle("github", REPO, counted(403, "core", 4000).json(denied)).await;
    let missing = json!({"errors": [{"type": "NOT_FOUND", "message": "No such repository"}]});
    is_no_throttle("github", GRAPHQL, counted(200, "graphql", 4000).json(missing)).await;
}

#[tokio::test]
async fn github_revalidates_for_free_and_finds_a_page_added_after_a_full_one() {
    let total = Arc::new(AtomicUsize::new(2));
    let items = total.clone();
    let mock = Mock::answering(Wire::Plain, move |call| {
        if call.header("if-none-match").is_some() {
            return MockReply::status(304).header("etag", "\"1\"");
        }
        let page = MockReply::status(200).header("etag", "\"1\"").json(json!([1, 2]));
        let page = page.header("cache-control", "private, max-age=60, s-maxage=60");
        match items.load(Ordering::SeqCst) {
            2 => page,
            _ => page.header("link", "</issues?per_page=2&page=2>; rel=\"next\""),
        }
    })
    .await;
    let gateway = under("github", "limits: { core: { rate: 4 } }", &mock).await;
    let get = |path| gateway.client(Way::Proxy, &mock).get(path).key("a").no_wait();

    for _ in 0..8 {
        assert_eq!(get("/labels").await.assert_ok().json(), json!([1, 2]));
    }
    assert_eq!(mock.count(), 8);
    assert_eq!(get("/issues?per_page=2").await.assert_ok().header("link"), None);
    total.store(3, Ordering::SeqCst);
    assert!(get("/issues?per_page=2").await.header("link").unwrap().contains("page=2"));

    get("/fourth").await.assert_ok();
    get("/fifth").await.assert_refused(429, "limit");
}

#[tokio::test]
async fn gitlab() {
    let users = "GET /api/v4/users | private-token: a";
    let issues = "GET /api/v4/projects/7/issues | authorization: Bearer a";
    let limited = |status, remaining| {
        let answer = MockReply::status(status).header("ratelimit-remaining", remaining);
        answer.header("ratelimit-reset", epoch_in(600)).body("Retry later")
    };

    let scene = answered("gitlab", users, limited(429, 0)).await.pauses_for(600.0).await;
    scene.stops(issues).await.spares("GET /api/v4/users?private_token=b").await;

    let scene = answered("gitlab", users, limited(429, 1900).header("retry-after", 30)).await;
    scene.pauses_for(30.0).await.stops(users).await.spares(issues).await;

    is_no_throttle("gitlab", users, limited(403, 1900)).await;
}

#[tokio::test]
async fn jira() {
    let edit = "PUT /ex/jira/one/rest/api/3/issue/A-1 | authorization: Bearer a";
    let other_issue = "PUT /ex/jira/one/rest/api/3/issue/A-2 | authorization: Bearer a";
    let read = "GET /ex/jira/one/rest/api/3/issue/A-1 | authorization: Bearer b";
    let other_site = "GET /ex/jira/two/rest/api/3/issue/A-1 | authorization: Bearer c";
    let throttled = async |reason: &str, wait| {
        let answer = MockReply::status(429)
            .header("ratelimit-reason", format!("jira-{reason}"))
            .header("retry-after", 30)
            .header("date", "Tue, 05 Jan 2027 10:55:00 GMT")
            .header("x-ratelimit-reset", "2027-01-05T11:00Z");
        answered("jira", edit, answer).await.pauses_for(wait).await.stops(edit).await
    };

    throttled("per-issue-on-write", 30.0).await.spares(other_issue).await.spares(read).await;
    throttled("burst-based", 30.0).await.stops(other_issue).await.spares(read).await;
    throttled("quota-tenant-based", 300.0).await.stops(read).await.spares(other_site).await;
    throttled("quota-global-based", 300.0).await.stops(other_site).await;
    is_no_throttle("jira", edit, MockReply::status(403).header("x-ratelimit-nearlimit", true))
        .await;
}
