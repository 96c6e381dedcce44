//! A request that an h2 provider did not process goes again, whatever its method, and costs nothing.

use bytes::Bytes;
use futures_util::future::join_all;
use http::Version;
use outpace_testkit::H2Fault::*;

use super::*;

const NO_ERROR: u32 = 0;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;
const CANCEL: u32 = 8;
const ENHANCE_YOUR_CALM: u32 = 11;
const INADEQUATE_SECURITY: u32 = 12;
const HTTP_1_1_REQUIRED: u32 = 13;
const LIMITS: &str = "limits: { hour: { rate: 10, per: 1h }, one: { concurrency: 1 } }";

fn noise(size: usize) -> Bytes {
    let mut random = fastrand::Rng::with_seed(size as u64);
    std::iter::repeat_with(|| random.u8(..)).take(size).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_write_is_served_once_while_nginx_retires_its_connections() {
    // The default, and a provider that serves fewer requests on a connection than there are callers.
    for (setting, each) in [("", 50), ("keepalive_requests 3;", 4)] {
        let (mock, calls) = (Mock::ok(Wire::Plain).await, 60 * each);
        let nginx = nginx(
            "http2",
            &format!("{setting} location / {{ proxy_pass http://{}; }}", mock.address),
        )
        .await;
        let relay = Relay::start(nginx.address, millis(2)).await;
        let limit = format!("limits: {{ hour: {{ rate: {calls}, per: 1h }} }}");
        let gateway =
            Gateway::start(&provider_at(&format!("https://{}", relay.address), &limit)).await;
        let (client, body) = (&gateway.api(), &noise(20_000));

        join_all((0..60).map(async |caller| {
            for call in 0..each {
                client.post(&format!("/{caller}/{call}"), body.clone()).await.assert_ok();
            }
        }))
        .await;

        let targets: std::collections::HashSet<_> = mock.targets().into_iter().collect();
        assert_eq!((targets.len(), mock.count()), (calls, calls));
        assert!(mock.arrivals().iter().all(|call| call.body == body));
        client.post("/", "").await.assert_refused(429, "limit");
    }
}

#[tokio::test]
async fn each_way_of_saying_so_sends_the_write_again() {
    let redis = RedisServer::start().await;
    for (number, (fault, version)) in [
        (Reset(REFUSED_STREAM), Version::HTTP_2),
        (GoAwayBefore(NO_ERROR), Version::HTTP_2),
        (GoAwayBefore(INTERNAL_ERROR), Version::HTTP_2),
        (GoAwayBefore(ENHANCE_YOUR_CALM), Version::HTTP_2),
        (Reset(HTTP_1_1_REQUIRED), Version::HTTP_11),
        (GoAwayBefore(HTTP_1_1_REQUIRED), Version::HTTP_11),
        (GoAwayBefore(INADEQUATE_SECURITY), Version::HTTP_11),
    ]
    .into_iter()
    .enumerate()
    {
        // Each call meets the fault: first on a new connection, then on one that has been used.
        let provider =
            FaultyH2::start(move |before| before.is_multiple_of(2).then_some(fault)).await;
        let policy = provider_at(&provider.url(), LIMITS);
        let gateway =
            Gateway::start(&if number == 0 { policy.sharing(&redis) } else { policy }).await;
        let bodies = [3 << 20, 0, 20_000, 100].map(noise);

        for (spent, (way, body)) in (1..).zip(Way::ALL.into_iter().zip(&bodies)) {
            // A node on a shared store has no CA unless the policy names one.
            let client = if way == Way::BaseUrl || number == 0 {
                gateway.api()
            } else {
                gateway.proxy(way, &provider.url())
            };
            let reply = client.post("/", body.clone()).await;
            assert_eq!(
                (reply.status, reply.remaining("hour")),
                (200, 10 - spent),
                "{fault:?}, {way:?}"
            );
        }
        assert!(provider.answered() == bodies.map(|body| (version, body)), "{fault:?}");
    }
}

#[tokio::test]
async fn a_write_that_may_have_been_processed_is_not_sent_again() {
    for fault in [
        GoAwayAfter(NO_ERROR),
        GoAwayAfter(INTERNAL_ERROR),
        GoAwayAfter(HTTP_1_1_REQUIRED),
        ResetAfterBody(NO_ERROR),
        ResetAfterBody(CANCEL),
        Reset(INTERNAL_ERROR),
    ] {
        let provider = FaultyH2::start(move |before| (before == 1).then_some(fault)).await;
        let gateway = Gateway::start(&provider_at(&provider.url(), LIMITS)).await;

        gateway.api().post("/", "first").await.assert_ok();
        let reply = gateway.api().post("/", "pay").await.assert_refused(502, "upstream_failed");

        assert_eq!(reply.json()["sent"], true, "{fault:?}");
        assert_eq!((provider.streams(), provider.answered().len()), (2, 1), "{fault:?}");
        assert_eq!(gateway.api().post("/", "").await.remaining("hour"), 7, "{fault:?}");
    }
}

#[tokio::test]
async fn a_call_that_cannot_go_again_is_told_that_it_was_not_sent() {
    for (fault, size, streams) in
        [(Reset(REFUSED_STREAM), 10, 9), (ResetAfterBody(REFUSED_STREAM), 3 << 20, 1)]
    {
        let provider = FaultyH2::start(move |before| (before < streams).then_some(fault)).await;
        let gateway = Gateway::start(&provider_at(&provider.url(), LIMITS)).await;

        let reply =
            gateway.api().post("/", noise(size)).await.assert_refused(502, "upstream_failed");

        assert!(
            reply.json()["sent"] == false && reply.text().contains("safe to send again"),
            "{reply:?}"
        );
        assert_eq!(provider.streams(), streams);
        assert_eq!(gateway.api().post("/", "").await.assert_ok().remaining("hour"), 9);
    }
}

#[tokio::test]
async fn a_deferred_write_goes_again_and_keeps_its_place() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let provider =
            FaultyH2::start(|before| (before % 3 < 2).then_some(Reset(REFUSED_STREAM))).await;
        let policy = provider_at(&provider.url(), &format!("defer: true, {LIMITS}"));
        let policy = policy.with("server: { secret: a secret for the deferred calls }");
        let gateway =
            Gateway::start(&if is_shared { policy.sharing(&redis) } else { policy }).await;
        let own =
            Client::new(Way::BaseUrl, gateway.address, &format!("http://{}", gateway.address));

        let mut locations = Vec::new();
        for body in ["a", "b", "c"] {
            let reply = gateway.api().post("/", body).header("egress-defer", 3600).await;
            locations.push(reply.assert_status(202).header("location").unwrap());
        }

        for location in locations {
            let look = async || own.get(&location).await.json();
            eventually("a deferred call to be done", async || look().await["state"] == "done")
                .await;
            assert_eq!(look().await["attempts"], 1);
        }
        assert!(provider.answered().iter().map(|(_, body)| body).eq(["a", "b", "c"]));
        assert_eq!(gateway.api().post("/", "").await.remaining("hour"), 6);
    }
}
