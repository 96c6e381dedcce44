//! The mock is the judge of every other test, so it is tested with no gateway in the way.

use futures_util::future::join_all;
use outpace_testkit::*;

#[tokio::test]
async fn records_what_arrives_on_each_wire() {
    for wire in [Wire::Plain, Wire::Tls, Wire::TlsH1] {
        let mock = Mock::ok(wire).await;
        let client = Client::direct(&mock);
        client.get("/first").await.assert_ok();
        client.post("/second?a=1", "text").key("k").await.assert_ok();

        let call = mock.last();
        assert_eq!(mock.targets(), ["/first", "/second?a=1"]);
        assert_eq!(call.body, "text");
        assert_eq!(call.header("authorization").unwrap(), "Bearer k");
        assert_eq!(call.connection, 0);
    }
}

#[tokio::test]
async fn can_reset_and_cut_off() {
    let mock = Mock::answering(Wire::Plain, |call| {
        if call.path() == "/reset" {
            return MockReply::reset();
        }
        let (feed, body) = Body::fed();
        feed.send("half");
        feed.cut();
        MockReply::status(200).stream(body)
    })
    .await;
    let client = Client::direct(&mock);

    assert!(client.get("/reset").attempt().await.is_err());
    let mut reply = client.get("/cut").open().await;
    reply.read_until("half").await;
    assert!(reply.finish().await.is_err());
}

#[tokio::test]
async fn strict_mode_rejects_what_exceeds_any_window_of_an_account() {
    let windows = vec![(100, secs(1)), (3, secs(3600))];
    let strict = Strict::start(Wire::Plain, Contract { windows, ..Contract::default() }).await;
    let client = Client::direct(&strict);

    join_all(["a", "a", "a", "a", "a", "b"].map(|key| client.get("/").key(key).into_future()))
        .await;

    assert_eq!(strict.counts("Bearer a").accepted.len(), 3);
    assert_eq!(strict.counts("Bearer b").accepted.len(), 1);
    assert_eq!(strict.rejected(), 2);
}

#[tokio::test]
async fn strict_mode_rejects_what_exceeds_its_concurrency() {
    let contract =
        Contract { concurrency: Some(1), latency: |_| TEST_TIMEOUT, ..Contract::default() };
    let strict = Strict::start(Wire::Plain, contract).await;
    let client = Client::direct(&strict);

    let _slow = client.get("/").spawn();
    eventually("the first call", async || strict.counts("").most_in_flight == 1).await;

    client.get("/").await.assert_status(429);
}
