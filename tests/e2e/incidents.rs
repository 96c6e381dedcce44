//! How each throttle is read, recorded and recovered from.

use outpace_testkit::*;
use serde_json::json;

/// The provider's clock, which is far from ours.
const DATE: &str = "Tue, 05 Jan 2021 11:00:00 GMT";

/// Throttles with the `Retry-After` lines that a call gives in `x-say`.
async fn obliging() -> Mock {
    Mock::answering(Wire::Plain, |call| {
        let lines = call.headers.get_all("x-say").iter().map(|line| line.to_str().unwrap());
        let status = if call.path() == "/ok" { 200 } else { 429 };
        let answer = MockReply::status(status).header("date", DATE);
        lines.fold(answer, |answer, line| answer.header("retry-after", line))
    })
    .await
}

#[tokio::test]
async fn every_form_of_retry_after_is_read_as_the_table_says() {
    let (backoff, most) = (200, 5000);
    let table: [(&[&str], &str, u64); 18] = [
        (&["900"], "seconds", 900),
        (&["900.5"], "seconds", 900),
        (&["0"], "seconds", backoff),
        (&["Tue, 05 Jan 2021 11:15:00 GMT"], "date", 900),
        (&["Tuesday, 05-Jan-21 11:15:00 GMT"], "date", 900),
        (&["Tue Jan  5 11:15:00 2021"], "date", 900),
        (&["Tue, 05 Jan 2021 10:00:00 GMT"], "date", backoff),
        (&["15m0s"], "nonstandard", 900),
        (&["1609845300"], "nonstandard", 900),
        (&["5", "900", "soon"], "seconds", 900),
        (&["900, 5"], "seconds", 900),
        (&["86400"], "seconds", 86_400),
        (&[], "absent", backoff),
        (&[""], "malformed", backoff),
        (&["-5"], "malformed", backoff),
        (&["soon"], "malformed", backoff),
        (&["99999999999999999999999"], "out_of_range", most),
        (&["Fri, 31 Dec 9999 23:59:59 GMT"], "out_of_range", most),
    ];
    let mock = obliging().await;
    let policy = "
account: { header: Authorization }
throttle: { backoff: { first: 200s, max: 5000s } }";
    let gateway = Gateway::before(&mock, policy).await;

    for (row, (lines, read_as, wait)) in table.into_iter().enumerate() {
        let get = |path| gateway.api().get(path).key(&row.to_string());
        lines.iter().fold(get("/"), |call, line| call.header("x-say", line)).await;

        let left = get("/ok").await.assert_refused(429, "paused").number("retry-after");
        assert!((wait - 60..=wait + 2).contains(&left), "{lines:?}: {left}");
        let incident = &gateway.incidents_reach(row + 1).await[0];
        assert!(pause_of(incident) >= wait as f64, "{incident}");
        assert_eq!(incident["observed"]["retry_after"], json!(lines));
        assert_eq!(incident["observed"]["read_as"], read_as);
        let flagged = ["nonstandard", "malformed", "out_of_range"].contains(&read_as);
        assert_eq!(incident["decided"]["decision"], if flagged { "review" } else { "defer" });
    }
    assert_eq!(mock.count(), table.len());
}

#[tokio::test]
async fn an_unreadable_wait_can_hold_the_scope_across_a_crash() {
    let mock = obliging().await;
    let policy = "
account: { header: Authorization }
retry: { attempts: 3 }
throttle: { unreadable: hold, backoff: { first: 1ms, max: 1ms } }";
    let mut gateway = Gateway::before(&mock, policy).await;

    for line in ["soon", "99999999999"] {
        gateway.api().get("/").key(line).header("x-say", line).await.assert_status(429);
    }
    assert!(gateway.incidents_reach(2).await[0]["decided"]["resume_at"].is_null());
    gateway.api().post("/", "").key("absent").await.assert_status(429);
    gateway.kill().await;
    gateway.start_again().await;

    for line in ["soon", "99999999999"] {
        gateway.api().get("/ok").key(line).await.assert_refused(429, "paused");
    }
    gateway.api().get("/ok").key("absent").await.assert_ok();
    assert_eq!(mock.count(), 4);
}

#[tokio::test]
async fn an_incident_outlasts_a_success_and_a_restart_and_keeps_no_values() {
    let mock = obliging().await;
    let policy = "
account: { header: Authorization }
routes: { item: { match: 'GET /items/{id}' } }
throttle: { pause: [account, id] }";
    let mut gateway = Gateway::before(&mock, policy).await;

    let call = gateway.api().get("/items/hush1?token=hush2&hush3").key("hush4");
    call.header("x-say", 1).await.assert_status(429);
    gateway.api().get("/ok").key("hush4").await.assert_ok();
    gateway.stop().await;
    gateway.start_again().await;

    let incident = &gateway.incidents_reach(1).await[0];
    assert_eq!(incident["route"], "GET /items/{id}");
    assert_eq!(incident["query"], json!(["token"]));
    let (observed, decided) = (&incident["observed"], &incident["decided"]);
    assert_eq!((&observed["status"], &observed["date"]), (&json!(429), &json!(DATE)));
    assert_eq!((&observed["in_flight"], &decided["scope_declared"]), (&json!(1), &json!(true)));
    assert!(!format!("{incident}{}", gateway.log()).contains("hush"));
}

#[tokio::test]
async fn after_a_pause_one_probe_goes_and_then_the_pace_climbs() {
    let (mock, latch) =
        Mock::latched_after(Wire::Plain, Some(MockReply::status(429)), || MockReply::ok("ok"))
            .await;
    let policy = "{ limits: { second: { rate: 100, per: 1s } }, queue: { max_wait: 60s } }";
    let gateway = Gateway::before(&mock, policy).await;

    gateway.api().post("/", "").await.assert_status(429);
    let calls: Vec<_> = (0..161).map(|_| gateway.api().post("/", "").spawn()).collect();
    mock.received(2).await;
    let opened = std::time::Instant::now();
    latch.open();
    for call in calls {
        call.await.unwrap().assert_ok();
    }

    // The pace is t/3 of 100 a second, which makes 150 calls in the ramp's three seconds.
    let arrivals = mock.arrivals();
    let within = |span| {
        arrivals[2..].iter().filter(|call| (opened..opened + span).contains(&call.at)).count()
    };
    assert!(within(millis(500)) <= 24 && within(secs(2)) <= 70);
    // A second call goes when the probe is answered, or when it has been silent for two seconds.
    assert!(arrivals[2].at >= opened.min(arrivals[0].at + secs(3)));
}

#[tokio::test]
async fn a_probe_whose_caller_leaves_is_replaced_and_cancellations_are_counted_apart() {
    let mock = Mock::start(Wire::Plain, async |call| match call.path() {
        "/throttled" => MockReply::status(429),
        "/silent" => std::future::pending().await,
        _ => MockReply::ok("ok"),
    })
    .await;
    let policy = "{ queue: { max_wait: 25s }, limits: { parallel: { concurrency: 1 } } }";
    let gateway = Gateway::before(&mock, policy).await;
    let counted = async |outcome, calls| {
        gateway.metric_reaches("outpace_requests_total", &[("outcome", outcome)], calls).await;
    };

    gateway.api().get("/throttled").await.assert_status(429);
    let probe = gateway.api().get("/silent").spawn();
    mock.received(2).await;
    let waiting = gateway.api().get("/never").spawn();
    gateway.queued(1).await;
    drop(waiting);
    counted("cancelled_before_sending", 1.0).await;
    counted("cancelled_after_sending", 0.0).await;
    drop(probe);
    counted("cancelled_after_sending", 1.0).await;

    gateway.api().get("/next").await.assert_ok();
    assert_eq!(mock.targets(), ["/throttled", "/silent", "/next"]);
}
