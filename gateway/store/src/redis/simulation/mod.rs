//! Runs from 3 to 100 nodes through seeded histories of faults, on a virtual clock.
//!
//! Each node is a real [`Shard`](super::shard::Shard), and the scripts run on a real Redis. Only the
//! network between them, the time and the provider are simulated. The provider checks that no limit is
//! passed and that no call comes back early after a throttle.
//!
//! `SIMULATION_SEEDS=0..100000` runs other histories than the usual ones.

mod history;
mod network;
mod node;
mod provider;
mod server;

use std::ops::Range;

use outpace_core::model::{Kind, OnFailure};

use self::history::{Event, History, Outcome};
use self::server::Server;

const USUAL_SEEDS: Range<u64> = 0..300;

/// Each of these has a mix of events that the usual seeds lack.
const SEEDS_THAT_FOUND_FAULTS: [u64; 1] = [43_350];

#[test]
fn no_history_overspends_or_returns_early() {
    let given = std::env::var("SIMULATION_SEEDS").ok().map(|text| {
        let (from, to) = text.split_once("..").expect("SIMULATION_SEEDS is FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let (server, mut sum) = (Server::start(None), Outcome::default());
    let known = given.is_none().then_some(SEEDS_THAT_FOUND_FAULTS).into_iter().flatten();
    for seed in given.unwrap_or(USUAL_SEEDS).chain(known) {
        let history = History::random(seed);
        let outcome = history.run(&server);
        if let Some(violation) = outcome.violations.first() {
            println!("seed {seed}: {violation}\n{history}");
        }
        sum.add(outcome);
    }
    println!(
        "{} calls, {} of them from a share; {} throttles",
        sum.calls, sum.from_share, sum.throttles
    );
    assert_eq!(sum.violations.len(), 0);
    assert!(sum.from_share > sum.calls / 50 && sum.throttles > 0, "the histories miss a path");
}

#[test]
fn each_planted_fault_is_found() {
    for (fault, good, bad) in [
        (
            "nothing is kept for a silent node",
            "all_live_until and claim.limit.enforce then",
            "all_live_until and false then",
        ),
        ("no take waits for a confirmation", "#blocks == 0 and Nodes.count > 1 then", "false then"),
        (
            "a share is not written back",
            "if args.round and is_repeat(",
            "if args.round or false and is_repeat(",
        ),
        ("a pause is not written back", "change_pause(args.scope, Pause.merge, args.state)", ""),
    ] {
        let server = Server::start(Some((good, bad)));
        let found =
            (0..2000).find(|seed| !History::random(*seed).run(&server).violations.is_empty());
        println!("{fault}: first found at seed {found:?}");
        assert!(found.is_some(), "{fault}");
    }
}

#[test]
fn a_partition_leaves_little_of_any_limit_unused() {
    let server = Server::start(None);
    for (kind, amount, most) in history::overloaded_limits() {
        for on_failure in [OnFailure::Share, OnFailure::ShareThenRefuse] {
            let history = History::overloaded(
                kind.clone(),
                amount,
                on_failure,
                Event::Cut(2, network::Cut::Both),
            );
            let outcome = history.run(&server);
            let used = outcome.calls as f64 / most;
            println!("{kind:?} {on_failure:?}: {used:.2}, {} from the share", outcome.from_share);
            assert_eq!(outcome.violations, [""; 0]);
            assert!(used > 0.6, "{kind:?} {on_failure:?}: {used}");
            assert!(
                outcome.from_share > 0 || matches!(kind, Kind::Quota(_)),
                "{kind:?} {on_failure:?}"
            );
        }
    }
}
