//! A provider's "stop" pauses that account and no other.

use std::time::SystemTime;

use httpdate::fmt_http_date;
use outpace_testkit::*;

/// A provider whose first reply is `first`, behind a gateway with an account for each key.
async fn after(first: fn() -> MockReply) -> (Mock, Gateway) {
    let mock = Mock::answering_first(Wire::Plain, first()).await;
    let gateway = Gateway::before(&mock, "account: { header: Authorization }").await;
    (mock, gateway)
}

#[tokio::test]
async fn a_throttle_pauses_its_account_and_no_other() {
    let throttles: [fn() -> MockReply; 4] = [
        || MockReply::status(429).header("retry-after", 600),
        || MockReply::status(503).header("retry-after", 600),
        || {
            MockReply::status(429)
                .header("retry-after", fmt_http_date(SystemTime::now() + secs(600)))
        },
        // A provider whose clock is wrong.
        || {
            MockReply::status(503)
                .header("date", "Sun, 06 Nov 1994 08:00:00 GMT")
                .header("retry-after", "Sun, 06 Nov 1994 08:10:00 GMT")
        },
    ];
    for throttle in throttles {
        let (mock, gateway) = after(throttle).await;
        gateway.api().get("/throttled").key("a").await;

        let refusal = gateway.api().get("/held").key("a").await.assert_refused(429, "paused");
        gateway.api().get("/other").key("b").await.assert_ok();

        assert!((540..=602).contains(&refusal.number("retry-after")), "{refusal:?}");
        assert_eq!(mock.targets(), ["/throttled", "/other"]);
    }
}

#[tokio::test]
async fn the_providers_own_throttle_reaches_the_caller_whole() {
    let (mock, gateway) =
        after(|| MockReply::status(429).header("retry-after", 7).body("slow")).await;

    let reply = gateway.api().get("/").await.assert_status(429);

    assert_eq!((reply.text().as_str(), reply.number("retry-after")), ("slow", 7));
    assert_eq!((reply.header("proxy-status"), mock.count()), (None, 1));
}

#[tokio::test]
async fn calls_wait_out_a_pause_and_then_go() {
    let throttles: [(fn() -> MockReply, _); 2] = [
        (|| MockReply::status(429).header("retry-after", 2), secs(2)),
        (|| MockReply::status(429), secs(1)),
    ];
    for (throttle, wait) in throttles {
        let (mock, gateway) = after(throttle).await;

        gateway.api().get("/").await.assert_status(429);
        gateway.api().get("/").await.assert_ok();

        assert!(mock.last().at - mock.arrivals()[0].at >= wait);
    }
}

#[tokio::test]
async fn other_errors_pause_nothing() {
    let errors: [fn() -> MockReply; 2] =
        [|| MockReply::status(503), || MockReply::status(500).header("retry-after", 600)];
    for error in errors {
        let (_mock, gateway) = after(error).await;

        assert!(gateway.api().get("/").await.status >= 500);
        gateway.api().get("/").no_wait().await.assert_ok();
    }
}
