use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use outpace_clock::Clock;
use outpace_core::model::{Amount, Kind, Limit, PolicySummary, Timing};
use outpace_core::testing::{api, claim, request, shared_store};
use outpace_store::Redis;
use outpace_testkit::RedisServer;

use super::{FOREVER, Fixture};
use crate::Admission;

#[tokio::test]
async fn a_slot_that_comes_back_between_two_deferred_calls_goes_to_the_earlier() {
    let (server, clock) = (RedisServer::start().await, Clock::system());
    let summary = PolicySummary { providers: vec![api()], ..PolicySummary::default() };
    let store =
        Redis::open(&shared_store(server.url()), summary, "secret".into(), clock.clone()).await;
    let admission = Admission::new(store.unwrap(), clock.clone());
    let fixture = Fixture { admission, clock, max_queue: 10, served: Arc::default() };
    let mut request =
        request([claim(&Arc::new(Limit::new("one", Kind::Concurrency, Amount::whole(1))), 1)]);
    request.timing = Timing::Deferred;
    let first = fixture.admit(&request, FOREVER).await.unwrap();

    // All within one round trip to the store.
    let (mut second, mut third) =
        (pin!(fixture.admit(&request, FOREVER)), pin!(fixture.admit(&request, FOREVER)));
    assert!(second.as_mut().now_or_never().is_none());
    drop(first);
    assert!(third.as_mut().now_or_never().is_none());

    tokio::select! {
        biased;
        _ = third => panic!("the later call went first"),
        permit = second => assert!(permit.is_ok()),
    }
}
