use super::*;

/// `serial` tells one token of an identity from the next.
fn signed_in(call: &str, tenant: &str, user: &str, serial: u32) -> String {
    let claims = json!({"tid": tenant, "appid": "app", "oid": user, "iat": serial});

    format!("{call} | authorization: Bearer jwt{claims}")
}

#[tokio::test]
async fn dataverse() {
    let accounts = |user, serial| signed_in("GET /api/data/v9.2/accounts", "t", user, serial);
    let limited = || error(429, json!({"code": "0x80072322"})).header("retry-after", 300);

    let scene = answered("dataverse", &accounts("u", 1), limited()).await.pauses_for(300.0).await;
    scene.stops(&accounts("u", 2)).await.spares(&accounts("v", 1)).await;

    let search = signed_in("POST /api/search/v1.0/query", "t", "u", 1);
    let scene = answered("dataverse", &search, limited()).await.pauses_for(300.0).await;
    scene.stops(&search).await.spares(&accounts("u", 1)).await;

    let hint = MockReply::ok("{}").header("x-ms-ratelimit-burst-remaining-xrm-requests", 0);
    is_no_throttle("dataverse", &accounts("u", 1), hint).await;
    is_no_throttle("dataverse", &accounts("u", 1), error(403, json!({"code": "0x80040220"}))).await;
}

#[tokio::test]
async fn msgraph() {
    let call = |call| signed_in(call, "t", "u", 1);
    let (groups, elsewhere) =
        (call("GET /v1.0/groups"), signed_in("GET /v1.0/groups", "s", "u", 1));
    let limited = || error(429, json!({"code": "TooManyRequests"})).header("retry-after", "20.128");
    let scoped = |scope: &str| limited().header("x-ms-throttle-scope", format!("{scope}/app/t"));
    let throttled = async |call: &str, answer| {
        answered("msgraph", call, answer).await.pauses_for(20.128).await.stops(call).await
    };

    let scene = throttled(&groups, limited()).await;
    scene.stops(&signed_in("GET /v1.0/users", "t", "v", 2)).await.spares(&elsewhere).await;
    throttled(&groups, scoped("Application/ReadWrite")).await.stops(&elsewhere).await;
    let write = call("POST /v1.0/groups");
    throttled(&write, scoped("Tenant_Application/Write")).await.spares(&groups).await;

    let scene = throttled(&call("GET /v1.0/users/a/messages"), limited()).await;
    let scene = scene.stops(&call("GET /v1.0/users/a/calendarView")).await;
    scene.spares(&call("GET /v1.0/users/b/messages")).await.spares(&groups).await;

    is_no_throttle("msgraph", &groups, error(503, json!({"code": "UnknownError"}))).await;
}

#[tokio::test]
async fn msgraph_batch_waits_for_its_longest_inner_throttle() {
    let batch = signed_in("POST /v1.0/$batch", "t", "u", 1);
    let inner = |wait: &str| json!({"status": 429, "headers": {"Retry-After": wait}});
    let answer = |responses| MockReply::status(200).json(json!({ "responses": responses }));

    let throttled = answer(json!([{"status": 200}, inner("5"), inner("90"), inner("7")]));
    answered("msgraph", &batch, throttled).await.pauses_for(90.0).await.stops(&batch).await;
    is_no_throttle("msgraph", &batch, answer(json!([{"status": 200}, {"status": 404}]))).await;
}

#[tokio::test]
async fn google() {
    let (drive, calendar) = ("GET /drive/v3/files?key=a", "GET /calendar/v3/colors?key=a");
    let model = |name| format!("POST /v1beta/models/{name}:generateContent | x-goog-api-key: a");
    let older = |reason| json!({"errors": [{"reason": reason}]});
    let newer = |quota| {
        let details = json!([{"violations": [{"quotaId": quota}]}, {"retryDelay": "36s"}]);
        json!({"status": "RESOURCE_EXHAUSTED", "details": details})
    };
    let in_array = |error| MockReply::status(429).json(json!([{ "error": error }]));

    let scene = answered("google", drive, error(403, older("userRateLimitExceeded"))).await;
    scene.pauses_for(1.0).await.stops(drive).await.spares(calendar).await;
    let scene = answered("google", drive, error(403, older("dailyLimitExceeded"))).await;
    scene.exhausts(900.0).await.stops(drive).await.spares("GET /drive/v3/files?key=b").await;

    for answer in [error(429, newer("RequestsPerMinute")), in_array(newer("RequestsPerMinute"))] {
        let scene = answered("google", &model("pro"), answer).await.pauses_for(36.0).await;
        scene.stops(&model("pro")).await.spares(&model("flash")).await;
    }
    for answer in [error(429, newer("RequestsPerDay")), in_array(newer("RequestsPerDay"))] {
        let scene = answered("google", &model("pro"), answer).await.exhausts(900.0).await;
        scene.stops(&model("pro")).await;
    }
    is_no_throttle("google", drive, error(403, older("storageQuotaExceeded"))).await;
}
