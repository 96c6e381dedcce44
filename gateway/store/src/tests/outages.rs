//! Nodes keep to a limit whenever Redis is killed. If it comes back without its data, they put back
//! all but the 1% that they may not have heard of.

use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::model::{Amount, Calendar, Kind, Limit, Period};
use outpace_core::testing::{claim, millis, request, seeded};
use proptest::collection::vec;
use proptest::prelude::*;

use super::Server;

const CAPACITY: i64 = 300;
const MINUTE: i64 = 60_000_000;

#[derive(Clone, Debug)]
enum Event {
    /// A node offers so many calls of this cost.
    Calls(usize, usize, i64),
    Advance(u64),
    /// What Redis has now is what it will come back with.
    Snapshot,
    /// If it is killed, whether it has saved everything.
    KillOrRevive(bool),
}

fn kind() -> impl Strategy<Value = Kind> {
    prop_oneof![
        (2000..60_000u64).prop_map(|window| Kind::Rate { window: millis(window), spread: false }),
        (5..60i64)
            .prop_map(|refill| Kind::Bucket { refill: Amount::whole(refill), per: millis(1000) }),
        Just(Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC })),
    ]
}

fn event() -> impl Strategy<Value = Event> {
    let cost = prop_oneof![1..3i64, 10..40i64];
    prop_oneof![
        14 => (0..2usize, 1..9usize, cost).prop_map(|(node, calls, cost)| Event::Calls(node, calls, cost)),
        4 => (1..12_000u64).prop_map(Event::Advance),
        1 => Just(Event::Snapshot),
        2 => any::<bool>().prop_map(Event::KillOrRevive),
    ]
}

/// The provider's own check of the last of `calls`, each a time in microseconds and a cost.
fn is_within(kind: &Kind, most: i64, calls: &[(i64, i64)]) -> bool {
    let now = calls[calls.len() - 1].0;
    let since =
        |start: i64| calls.iter().filter(|call| call.0 >= start).map(|call| call.1).sum::<i64>();
    match kind {
        Kind::Rate { window, .. } => since(now - window.as_micros() as i64 + 1) <= most,
        Kind::Bucket { refill, .. } => calls.iter().all(|(start, _)| {
            since(*start) as f64 <= most as f64 + refill.as_f64() * (now - start) as f64 / 1e6
        }),
        _ => since(now - now % MINUTE) <= most,
    }
}

#[test]
fn no_outage_lets_nodes_overspend() {
    proptest!(seeded(16), |(kind in kind(), events in vec(event(), 20..70))| {
        let mut server = Server::start();
        let (mut rig, mut is_up) = (server.rig("outpace"), true);
        let limit = Arc::new(Limit::new("a", kind.clone(), Amount::whole(CAPACITY)));
        let (mut counted, mut most) = (Vec::new(), CAPACITY);
        for event in events {
            match event {
                Event::Calls(node, calls, cost) => {
                    for _ in 0..calls {
                        let Some(mut call) = rig.take_at(node, &request([claim(&limit, cost)]), None) else { break };
                        rig.counted(&mut call, rig.now);
                        counted.push((rig.now.micros(), cost));
                        prop_assert!(is_within(&kind, most, &counted), "{:?}", counted);
                    }
                }
                Event::Advance(span) => rig.advance(millis(span)),
                Event::Snapshot if is_up => server.query::<()>(&["SAVE"]),
                Event::Snapshot => {}
                Event::KillOrRevive(saved) => {
                    // Each node reads the messages that are on their way, as it would in real time.
                    rig.peek(&request([]));
                    rig.peek(&request([]));
                    if is_up && saved {
                        server.query::<()>(&["SAVE"]);
                    } else if is_up {
                        most += CAPACITY / 100;
                    }
                    if !is_up {
                        // An outage takes time. On a stopped clock, the stamps that Redis has lost would
                        // be given out again, and the last notices would seem to be from after its return.
                        rig.advance(millis(10));
                    }
                    is_up = !is_up;
                    match is_up {
                        true => server.runtime.block_on(server.redis.start_again()),
                        false => server.runtime.block_on(server.redis.kill()),
                    }
                    rig.await_store(is_up);
                }
            }
        }
        prop_assert!(!counted.is_empty());
    });
}
