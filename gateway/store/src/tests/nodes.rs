//! What only a shared store does: turns between nodes, and events.

use std::sync::Arc;

use outpace_clock::Clock;
use outpace_core::budget::Resource;
use outpace_core::model::{Amount, AmountOrigin, Kind, Limit, PolicySummary};
use outpace_core::testing::{START, claim, millis, rate, request, shared_store};
use tokio::sync::mpsc;

use super::Server;
use crate::redis::{Redis, Script, Signal};
use crate::{Store, StoreEvent};

const MAX_WAIT: Option<std::time::Duration> = Some(std::time::Duration::from_secs(60));

#[test]
fn nodes_that_start_in_the_same_instant_count_as_two() {
    let server = Server::start();
    let settings = shared_store(server.redis.url());
    let open = |_| {
        // What seeding from the clock comes to.
        fastrand::seed(1);
        let (policy, clock) = (PolicySummary::default(), Clock::stopped_at(START));
        server.runtime.block_on(Redis::open(&settings, policy, "secret".into(), clock)).unwrap()
    };
    let [_first, second] = [1, 2].map(open);
    assert_eq!(second.peers().unwrap().nodes, 2);
}

#[test]
fn a_node_that_waits_is_told_when_another_frees_a_slot() {
    let server = Server::start();
    let rig = server.rig("outpace");
    let request = request([claim(&Arc::new(Limit::new("a", Kind::Concurrency, Amount::ONE)), 1)]);
    let (sender, mut events) = mpsc::unbounded_channel();
    rig.nodes[1].listen(Box::new(move |events| drop(sender.send(events))));
    let mut call = rig.take_at(0, &request, None).unwrap();
    assert!(rig.take_at(1, &request, MAX_WAIT).is_none());

    rig.refund(&mut call);

    let heard =
        rig.runtime.block_on(async { tokio::time::timeout(millis(60_000), events.recv()).await });
    let Ok(Some(StoreEvent::Freed(_, resource))) = heard else { panic!("no event came") };
    assert_eq!(resource, Some(Resource::limit(&request.claims[0])));
}

#[test]
fn a_unit_is_kept_for_the_node_that_has_waited_longest_but_not_for_ever() {
    let server = Server::start();
    let mut rig = server.rig("outpace");
    let request = request([claim(&Arc::new(rate("a", 1, 1000)), 1)]);
    rig.spend_all(&request);
    assert!(rig.take_at(1, &request, MAX_WAIT).is_none());
    rig.advance(millis(1000));

    assert!(rig.take_at(0, &request, MAX_WAIT).is_none());
    let mut call = rig.take_at(1, &request, MAX_WAIT).unwrap();
    rig.counted(&mut call, rig.now);

    // Node 0 is the oldest waiter now, and never tries again.
    assert!(rig.take_at(0, &request, MAX_WAIT).is_none());
    rig.advance(millis(1000));
    assert!(rig.take_at(1, &request, None).is_none());
    rig.advance(millis(250));
    assert!(rig.take_at(1, &request, None).is_some());
}

#[test]
fn another_module_can_run_a_script_and_signal_every_node() {
    let server = Server::start();
    let rig = server.rig("outpace");
    let [one, other] = [0, 1].map(|index| Redis::downcast(rig.nodes[index].clone()).unwrap());
    let mut signals = other.subscribe();
    rig.runtime.block_on(async {
        let (link, add) =
            (one.link().unwrap(), Script::new("return redis.call('INCRBY', KEYS[1], ARGV[1])"));
        for sum in [2, 4] {
            assert_eq!(
                link.run::<i64>(&add, &[link.key("sum")], &[b"2".into()]).await.unwrap(),
                sum
            );
        }
        one.publish("sums", "four").await.unwrap();
        let heard = tokio::time::timeout(millis(60_000), signals.recv()).await.unwrap().unwrap();
        assert_eq!(heard, Signal::Published { topic: "sums".into(), text: "four".into() });
    });
}

#[test]
fn a_limit_may_lose_its_amount_while_a_take_waits_for_confirmation() {
    let server = Server::start();
    let rig = server.rig("outpace");
    let known = rate("a", 100, 3_600_000);
    let open = Limit { capacity: Amount::MAX, origin: AmountOrigin::Open, ..known.clone() };
    let [small, large, later] = [(&known, 1), (&known, 90), (&open, 1)]
        .map(|(limit, cost)| Arc::new(request([claim(&Arc::new(limit.clone()), cost)])));
    rig.take_at(0, &small, None).unwrap();

    // These go in one run of the script.
    let both = async { tokio::join!(rig.nodes[0].take(&large), rig.nodes[0].take(&later)) };
    let (large, later) = rig.runtime.block_on(both);

    assert_eq!((large.err().map(|it| it.0), later.err().map(|it| it.0)), (None, None));
    assert_eq!(rig.nodes[0].trouble(), None);
}
