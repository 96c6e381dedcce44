//! Whatever a call from before a reload does, the meter counts by the policy in force.

use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::model::{Amount, BudgetRequest, Calendar, Kind, Limit, Period};
use outpace_core::testing::{claim, millis, observed, rate, request};

use super::{Call, Rig, Server, on_both_stores};

const HOUR: u64 = 3_600_000;

fn quota(amount: i64, period: Period) -> Limit {
    Limit::new("a", Kind::Quota(Calendar { period, zone: TimeZone::UTC }), Amount::whole(amount))
}

fn bucket(amount: i64, one_per_millis: u64) -> Limit {
    let kind = Kind::Bucket { refill: Amount::ONE, per: millis(one_per_millis) };
    Limit::new("a", kind, Amount::whole(amount))
}

fn costing(limit: &Arc<Limit>, cost: i64) -> BudgetRequest {
    request([claim(limit, cost)])
}

impl Rig {
    fn sent(&mut self, limit: &Arc<Limit>, cost: i64) -> Call {
        let mut call = self.take(&costing(limit, cost)).unwrap();
        self.counted(&mut call, self.now + millis(1));
        call
    }

    fn reload_to(&self, limit: &Limit) -> Arc<Limit> {
        let limit = Arc::new(limit.clone());
        self.reload(std::slice::from_ref(&limit));
        limit
    }

    fn left(&mut self, limit: &Arc<Limit>) -> u64 {
        self.peek(&costing(limit, 1)).limits[0].remaining.floor()
    }
}

/// Runs `test` for every change from one of `old` to one of `new`, each on empty stores.
fn for_each_change(old: &[Limit], new: &[Limit], test: impl Fn(&mut Rig, Arc<Limit>, &Limit)) {
    let server = Server::start();
    for (case, (old, new)) in
        old.iter().flat_map(|old| new.iter().map(move |new| (old, new))).enumerate()
    {
        for mut rig in [Rig::embedded(), server.rig(&format!("case-{case}"))] {
            println!("{:?} to {:?}, on {} nodes", old.kind, new.kind, rig.nodes.len());
            test(&mut rig, Arc::new(old.clone()), new);
        }
    }
}

fn long_limits() -> Vec<Limit> {
    vec![
        rate("a", 1000, HOUR),
        rate("a", 1000, 2 * HOUR),
        quota(1000, Period::Day),
        bucket(1000, HOUR),
    ]
}

fn any_limits() -> Vec<Limit> {
    [long_limits(), vec![rate("a", 1000, 1000), quota(1000, Period::Minute), bucket(1000, 1)]]
        .concat()
}

#[test]
fn a_cost_that_settles_after_a_reload_counts_under_the_new_limit() {
    for_each_change(&any_limits(), &long_limits(), |rig, old, new| {
        let mut call = rig.sent(&old, 1);
        let new = rig.reload_to(new);
        rig.sent(&new, 1);
        rig.advance(millis(5000));
        rig.settle(&mut call, 900);
        rig.advance(millis(120_000));
        rig.peek(&call.request);
        assert_eq!(rig.left(&new), 99);
    });
}

#[test]
fn a_debt_counts_under_the_new_limit_even_if_no_call_has_used_that_yet() {
    for_each_change(&[rate("a", 1000, 1000)], &long_limits(), |rig, old, new| {
        let mut call = rig.sent(&old, 1);
        rig.advance(millis(5000));
        let new = rig.reload_to(new);
        rig.settle(&mut call, 900);
        rig.advance(millis(120_000));
        assert_eq!(rig.left(&new), 101);
    });
}

#[test]
fn spend_is_carried_over_at_the_reload_and_no_outdated_call_undoes_that() {
    for_each_change(&any_limits(), &long_limits(), |rig, old, new| {
        rig.sent(&old, 600);
        let new = rig.reload_to(new);
        rig.advance(millis(120_000));
        assert_eq!(rig.left(&new), 400);

        rig.peek(&costing(&old, 1));
        rig.take(&costing(&old, 100)).unwrap();
        rig.advance(millis(120_000));
        assert!(rig.take(&costing(&old, 400)).is_none());
        assert_eq!(rig.left(&new), 300);
    });
}

#[test]
fn a_refund_after_a_reload_is_given_if_the_charge_was_carried_over() {
    let limits = &long_limits()[..3];
    for_each_change(limits, limits, |rig, old, new| {
        let mut call = rig.sent(&old, 500);
        rig.reload_to(new);
        rig.advance(millis(5000));
        let last = rig.reload_to(&old);
        rig.sent(&last, 7);
        rig.settle(&mut call, 100);
        assert_eq!(rig.left(&last), 893);
    });
}

#[test]
fn a_refund_of_a_charge_that_had_ended_takes_nothing_from_other_calls() {
    on_both_stores(|rig| {
        let daily = Arc::new(quota(1000, Period::Day));
        let mut call = rig.sent(&daily, 500);
        let short = rig.reload_to(&rate("a", 1000, 1000));
        rig.advance(millis(1000));
        rig.sent(&short, 600);
        let daily = rig.reload_to(&daily);
        rig.settle(&mut call, 0);
        assert_eq!(rig.left(&daily), 400);
    });
}

#[test]
fn a_call_that_is_sent_after_a_reload_counts_from_then() {
    on_both_stores(|rig| {
        let mut call = rig.take(&costing(&Arc::new(rate("a", 10, HOUR)), 4)).unwrap();
        let new = rig.reload_to(&rate("a", 10, 2000));
        rig.advance(millis(1500));
        rig.revise(&mut call, |_, correction| correction.counted_by = Some(rig.now));
        assert_eq!(rig.left(&new), 6);
        rig.advance(millis(1999));
        assert_eq!(rig.left(&new), 6);
        rig.advance(millis(1));
        assert_eq!(rig.left(&new), 10);
    });
}

#[test]
fn a_slot_from_before_a_reload_is_no_refund_and_a_debt_takes_no_slot() {
    on_both_stores(|rig| {
        let slots = Arc::new(Limit::new("a", Kind::Concurrency, Amount::whole(5)));
        let mut holder = rig.take(&costing(&slots, 1)).unwrap();
        let hourly = rig.reload_to(&rate("a", 5, HOUR));
        let mut debtor = rig.sent(&hourly, 1);
        rig.refund(&mut holder);
        assert_eq!(rig.left(&hourly), 3);

        let slots = rig.reload_to(&slots);
        rig.settle(&mut debtor, 4);
        assert_eq!(rig.left(&slots), 5);
    });
}

#[test]
fn a_call_from_before_observe_was_added_keeps_the_providers_count() {
    on_both_stores(|rig| {
        let old = Arc::new(rate("a", 100, HOUR));
        let mut early = rig.sent(&old, 1);
        let new = rig.reload_to(&observed(rate("a", 100, HOUR)));
        let mut call = rig.sent(&new, 1);
        rig.observe(&mut call, 10, None);
        rig.settle(&mut early, 1);
        rig.peek(&early.request);
        assert_eq!(rig.left(&new), 10);
    });
}

#[test]
fn a_debt_from_a_node_that_has_not_reloaded_counts_under_the_meters_limit() {
    let server = Server::start();
    for (case, new) in long_limits().into_iter().enumerate() {
        let (mut rig, new) = (server.rig(&format!("case-{case}")), Arc::new(new));
        let mut call = rig.take_at(0, &costing(&Arc::new(rate("a", 1000, 1000)), 1), None).unwrap();
        rig.take_at(1, &costing(&new, 1), None).unwrap();
        rig.settle(&mut call, 900);
        rig.advance(millis(120_000));
        assert_eq!(rig.left(&new), 99, "{:?}", new.kind);
    }
}

#[test]
fn a_reload_during_an_outage_erases_nothing_of_the_share_or_of_its_write_back() {
    for new in long_limits() {
        let mut server = Server::start();
        let (mut rig, old) = (server.rig("outpace"), Arc::new(rate("a", 1000, 20_000)));
        server.runtime.block_on(server.redis.kill());
        rig.await_store(false);
        let mut call = rig.take_at(0, &costing(&old, 100), None).unwrap();
        let new = Arc::new(new);
        (0..2).for_each(|node| rig.reload_at(node, std::slice::from_ref(&new)));
        rig.settle(&mut call, 300);
        rig.advance(millis(120_000));
        assert!(rig.take_at(0, &costing(&old, 201), None).is_none(), "{:?}", new.kind);
        rig.take_at(0, &costing(&old, 100), None).unwrap();

        server.runtime.block_on(server.redis.start_again());
        rig.await_store(true);
        rig.advance(millis(120_000));
        // The share also counts its part of the 1% that it may not have heard of.
        assert!((595..=600).contains(&rig.left(&new)), "{:?}", new.kind);
    }
}
