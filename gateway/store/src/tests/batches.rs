//! Several waiting calls in one question to the store.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::PauseUpdate;
use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Limit, ReserveId};
use outpace_core::testing::{claim, claim_of, millis, rate, request, seeded};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{Call, Rig, Server, on_both_stores, throttle};
use crate::{Decision, TakeOutcome, WaitingCall};

impl Rig {
    fn decide(
        &self,
        node: usize,
        requests: &[BudgetRequest],
        round_trip: Duration,
    ) -> Vec<Decision> {
        let waiting = |request: &BudgetRequest| WaitingCall {
            request: Arc::new(request.clone()),
            max_wait: millis(60_000),
        };
        let calls: Vec<_> = requests.iter().map(waiting).collect();
        self.runtime.block_on(self.nodes[node].take_in_order(&calls, round_trip)).unwrap()
    }

    /// A letter for each call: admitted, blocked or skipped. The provider counts each at once.
    fn batch(&self, node: usize, requests: &[BudgetRequest]) -> String {
        let mut letters = vec!['s'; requests.len()];
        for Decision { index, outcome, .. } in self.decide(node, requests, Duration::ZERO) {
            letters[index] = 'b';
            if let TakeOutcome::Granted(grant) = outcome {
                letters[index] = 'a';
                let request = Arc::new(requests[index].clone());
                self.counted(&mut Call { request, grant, node }, self.now);
            }
        }
        letters.into_iter().collect()
    }
}

#[test]
fn a_blocked_call_holds_up_only_the_later_calls_that_need_its_limit() {
    on_both_stores(|rig| {
        let limit = Arc::new(rate("a", 10, 1000));
        let calls = [("a", 6), ("a", 6), ("a", 1), ("b", 1)];
        let calls = calls.map(|(account, cost)| request([claim_of(account, &limit, cost)]));
        assert_eq!(rig.batch(0, &calls), "absa");
        assert_eq!(rig.peek(&calls[0]).limits[0].remaining, Amount::whole(4));
    });
}

#[test]
fn a_later_call_may_still_spend_its_reserve_or_the_blocked_calls_headroom() {
    on_both_stores(|rig| {
        let reserve_id = ReserveId::of("orders");
        let reserves = vec![(reserve_id, Amount::whole(2))];
        let limit = Arc::new(Limit { reserves, ..rate("a", 10, 1000) });
        let low = request([Claim { headroom: Amount::whole(8), ..claim(&limit, 1) }]);
        let [cheap, costly] = [1, 8].map(|cost| request([claim(&limit, cost)]));
        let orders = request([Claim { reserve_id, ..claim(&limit, 1) }]);
        let calls = [vec![low, cheap.clone(), costly, cheap], vec![orders; 4]].concat();
        assert_eq!(rig.batch(0, &calls), "babsaabs");
    });
}

#[test]
fn only_one_call_of_a_batch_is_the_probe_after_a_pause() {
    on_both_stores(|rig| {
        rig.update_pause(PauseUpdate::Throttle(throttle(1000), None));
        let calls = vec![request([]); 3];
        assert_eq!(rig.batch(0, &calls), "bss");
        rig.advance(millis(1000));
        assert_eq!(rig.batch(0, &calls), "abs");
    });
}

#[test]
fn a_batch_leaves_an_equal_share_to_a_node_that_waits() {
    let server = Server::start();
    let mut rig = server.rig("outpace");
    let calls = vec![request([claim(&Arc::new(rate("a", 8, 1000)), 1)]); 10];
    assert_eq!(rig.batch(0, &calls), "aaaaaaaabs");
    rig.advance(millis(1));
    assert_eq!(rig.batch(1, &calls), "bsssssssss");
    rig.advance(millis(999));

    assert_eq!(rig.batch(0, &calls), "aaaabsssss");
    rig.advance(millis(1));
    assert_eq!(rig.batch(1, &calls), "aabsssssss");
}

#[test]
fn a_spread_limit_admits_the_calls_that_are_due_within_a_round_trip_each_for_its_turn() {
    let server = Server::start();
    let mut rig = server.rig("outpace");
    let kind = Kind::Rate { window: millis(1000), spread: true };
    let calls = vec![request([claim(&Arc::new(Limit::new("a", kind, Amount::whole(200))), 1)]); 9];
    let delays = |rig: &Rig, node| {
        let decisions = rig.decide(node, &calls, millis(20)).into_iter();
        let admitted = decisions.filter(|it| matches!(it.outcome, TakeOutcome::Granted(_)));
        admitted.map(|it| it.delay.as_millis()).collect::<Vec<_>>()
    };
    assert_eq!(delays(&rig, 0), [0, 5, 10, 15, 20]);
    rig.advance(millis(1));
    assert_eq!(delays(&rig, 1), [0; 0]);
    rig.advance(millis(19));
    assert_eq!(delays(&rig, 0), [5, 10, 15, 20]);
    rig.advance(millis(10));
    assert_eq!(delays(&rig, 1), [15, 20]);
}

#[test]
fn a_full_rate_admits_a_call_for_each_unit_that_comes_back_within_a_round_trip() {
    let server = Server::start();
    let mut rig = server.rig("outpace");
    let calls = vec![request([claim(&Arc::new(rate("a", 4, 1000)), 1)]); 4];
    for _ in 0..4 {
        assert_eq!(rig.batch(0, &calls[..1]), "a");
        rig.advance(millis(10));
    }
    rig.advance(millis(955));
    let delays = |node| {
        let decisions = rig.decide(node, &calls, millis(20)).into_iter();
        let admitted = decisions.filter(|it| matches!(it.outcome, TakeOutcome::Granted(_)));
        admitted.map(|it| it.delay.as_millis()).collect::<Vec<_>>()
    };
    assert_eq!([delays(0), delays(1)], [vec![5, 15], vec![]]);
}

#[test]
fn both_stores_admit_block_and_skip_the_same_calls_of_a_batch() {
    let (server, case) = (Server::start(), Cell::new(0));
    let call = (0..2usize, 0..3usize, 0..3i64, [0..4i64, 0..4i64]);
    let batches = vec((vec(call, 1..12), 0..900u64), 1..5);
    proptest!(seeded(32), |(batches in batches)| {
        let ids = [ReserveId::SHARED, ReserveId::of("orders"), ReserveId::of("search")];
        let reserves = vec![(ids[1], Amount::whole(3)), (ids[2], Amount::whole(2))];
        let kind = Kind::Bucket { refill: Amount::whole(5), per: millis(1000) };
        let limits = [rate("a", 10, 1000), Limit::new("b", kind, Amount::whole(12))]
            .map(|limit| Arc::new(Limit { reserves: reserves.clone(), ..limit }));
        case.set(case.get() + 1);
        let mut rigs = [Rig::embedded(), server.rig(&format!("case-{}", case.get()))];
        for (calls, gap) in batches {
            let calls = calls.into_iter().map(|(account, reserve, headroom, costs)| {
                let needed = limits.iter().zip(costs).filter(|(_, cost)| *cost > 0);
                request(needed.map(|(limit, cost)| Claim {
                    reserve_id: ids[reserve],
                    headroom: Amount::whole(headroom),
                    ..claim_of(["a", "b"][account], limit, cost)
                }))
            });
            let calls: Vec<_> = calls.collect();
            prop_assert_eq!(rigs[0].batch(0, &calls), rigs[1].batch(0, &calls));
            rigs.iter_mut().for_each(|rig| rig.advance(millis(gap)));
        }
    });
}
