use super::*;

#[tokio::test]
async fn stripe() {
    let charge = "POST /v1/charges/ch_1 | authorization: Bearer a";
    let customers = "GET /v1/customers | authorization: Bearer a";
    let limited = |status| error(status, json!({"code": "rate_limit"}));
    let because = |reason| limited(429).header("stripe-rate-limited-reason", reason);

    for answer in [because("global-rate"), limited(429), limited(400)] {
        let scene = answered("stripe", charge, answer).await.pauses_for(0.5).await;
        scene.stops(customers).await.spares("GET /v1/customers | authorization: Bearer b").await;
    }
    let scene = answered("stripe", charge, because("endpoint-rate")).await.pauses_for(0.5).await;
    scene.spares(customers).await.stops("POST /v1/charges/ch_2 | authorization: Bearer a").await;

    is_no_throttle("stripe", charge, error(429, json!({"code": "lock_timeout"}))).await;
}

#[tokio::test]
async fn shopify() {
    let rest = "GET /admin/api/2026-10/orders.json | x-shopify-access-token: a";
    let graphql = "POST /admin/api/2026-10/graphql.json | x-shopify-access-token: a";
    let failed =
        |code| MockReply::status(200).json(json!({"errors": [{"extensions": {"code": code}}]}));

    let full = MockReply::status(429).header("retry-after", "2.0");
    let scene = answered("shopify", rest, full.header("x-shopify-shop-api-call-limit", "40/40"));
    scene.await.pauses_for(2.0).await.stops(rest).await.spares(graphql).await;

    let scene = answered("shopify", graphql, failed("THROTTLED")).await.pauses_for(1.0).await;
    scene.stops(graphql).await.spares(rest).await;

    is_no_throttle("shopify", graphql, failed("MAX_COST_EXCEEDED")).await;
}

#[tokio::test]
async fn slack() {
    let call = |method, token| format!("GET /api/{method} | authorization: Bearer {token}");
    let failed =
        |status, error| MockReply::status(status).json(json!({"ok": false, "error": error}));

    for method in ["users.info", "conversations.history"] {
        let limited = failed(429, "ratelimited").header("retry-after", 30);
        let scene = answered("slack", &call(method, "a"), limited).await.pauses_for(30.0).await;
        let scene = scene.stops(&call(method, "a")).await.spares(&call(method, "b")).await;
        let scene = scene.spares(&call("users.list", "a")).await;
        scene.spares(&call("conversations.replies", "a")).await;
    }
    let missing = failed(200, "user_not_found").header("cache-control", "max-age=60");
    is_no_throttle("slack", &call("users.info", "a"), missing).await;
}

#[tokio::test]
async fn hubspot() {
    let contacts = "GET /crm/v3/objects/contacts | authorization: Bearer a";
    let search = "POST /crm/v3/objects/contacts/search | authorization: Bearer a";
    let limited =
        |name| MockReply::status(429).json(json!({"errorType": "RATE_LIMIT", "policyName": name}));

    let scene = answered("hubspot", contacts, limited("TEN_SECONDLY_ROLLING")).await;
    scene.pauses_for(10.0).await.stops(contacts).await.spares(search).await;
    let scene = answered("hubspot", search, limited("SECONDLY")).await;
    scene.pauses_for(1.0).await.stops(search).await.spares(contacts).await;
    answered("hubspot", contacts, limited("DAILY")).await.exhausts(600.0).await.stops(search).await;

    let unenforced = MockReply::ok("{}").header("x-hubspot-ratelimit-secondly-remaining", 0);
    is_no_throttle("hubspot", contacts, unenforced).await;
}

#[tokio::test]
async fn salesforce() {
    let query = |token| format!("GET /services/data/v62.0/query | authorization: Bearer {token}");
    let refused = |code, message| {
        MockReply::status(403).json(json!([{"errorCode": code, "message": message}]))
    };

    let daily = refused("REQUEST_LIMIT_EXCEEDED", "TotalRequests Limit exceeded.");
    answered("salesforce", &query("a"), daily).await.exhausts(300.0).await.stops(&query("b")).await;

    let busy = refused("REQUEST_LIMIT_EXCEEDED", "ConcurrentRequests Limit exceeded.");
    answered("salesforce", &query("a"), busy).await.pauses_for(5.0).await.stops(&query("b")).await;

    is_no_throttle("salesforce", &query("a"), refused("API_DISABLED_FOR_ORG", "No API")).await;
}
