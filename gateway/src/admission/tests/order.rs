use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;

use super::{FOREVER, Rig};
use crate::admission::Admission;
use crate::model::{Amount, Clock, Edition, Kind, Limit};
use crate::store::Redis;
use crate::testing::{RedisServer, ask, claim, shared_store};

#[tokio::test]
async fn a_slot_that_comes_back_between_two_deferred_calls_goes_to_the_earlier() {
    let (server, clock) = (RedisServer::start().await, Clock::system());
    let edition = Edition { providers: vec!["api".into()], ..Edition::default() };
    let store = Redis::open(&shared_store(&server), edition, "secret".into(), clock).await;
    let admission = Admission::new(store.unwrap(), clock);
    let rig = Rig { admission, clock, max_queue: 10, served: Arc::default() };
    let mut ask =
        ask([claim(&Arc::new(Limit::new("one", Kind::Concurrency, Amount::whole(1))), 1)]);
    ask.defer();
    let first = rig.admit(&ask, FOREVER).await.unwrap();

    // All within one round trip to the store.
    let (mut second, mut third) = (pin!(rig.admit(&ask, FOREVER)), pin!(rig.admit(&ask, FOREVER)));
    assert!(second.as_mut().now_or_never().is_none());
    drop(first);
    assert!(third.as_mut().now_or_never().is_none());

    tokio::select! {
        biased;
        _ = third => panic!("the later call went first"),
        permit = second => assert!(permit.is_ok()),
    }
}
