//! A provider's count never locks a scope out: a probe checks it, and an operator can clear it.

use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::budget::{Observation, Wait};
use outpace_core::model::{Amount, BudgetRequest, Calendar, Kind, Limit, Period, Time};
use outpace_core::testing::{account, claim, millis, observed, request};

use super::{Call, Rig, on_both_stores};

const DAY: u64 = 86_400_000;
const FIVE_MINUTES: u64 = 300_000;

impl Rig {
    /// The call's reply has a count, and may say in how many milliseconds that resets.
    pub(super) fn observe(&self, call: &mut Call, remaining: i64, reset: Option<u64>) {
        let observation = Observation {
            remaining: Amount::whole(remaining),
            lasts: millis(reset.unwrap_or(DAY)),
            reset_stated: reset.is_some(),
            resets_at: Time::ZERO,
            dated: Time::ZERO,
            admitted: call.grant.at,
        };
        self.revise(call, |claim, correction| {
            correction.to.end = claim.limit.end_of(self.now.into());
            (correction.to.in_flight_until, correction.observation) = (None, Some(observation));
        });
    }

    fn call_that_hears(&mut self, request: &BudgetRequest, remaining: i64, reset: Option<u64>) {
        let mut call = self.take(request).unwrap();
        self.observe(&mut call, remaining, reset);
    }
}

/// `test` gets a call on 100 a day, under each kind of limit that can be observed.
fn for_each_kind(test: impl Fn(&mut Rig, &BudgetRequest)) {
    for kind in [
        Kind::Rate { window: millis(DAY), spread: false },
        Kind::Quota(Calendar { period: Period::Day, zone: TimeZone::UTC }),
        Kind::Bucket { refill: Amount::ONE, per: millis(DAY) },
    ] {
        println!("{kind:?}");
        let limit = Arc::new(observed(Limit::new("a", kind, Amount::whole(100))));
        on_both_stores(|rig| test(rig, &request([claim(&limit, 1)])));
    }
}

#[test]
fn a_count_with_no_reset_is_probed_every_five_minutes_and_corrected_either_way() {
    for_each_kind(|rig, request| {
        rig.call_that_hears(request, 0, None);
        for _ in 0..2 {
            assert_eq!(rig.wait(request), Some(Wait::AtLeast(millis(FIVE_MINUTES))));
            assert!(rig.peek(request).limits[0].observed);
            rig.advance(millis(FIVE_MINUTES));
            let mut probe = rig.take(request).unwrap();
            assert!(rig.take(request).is_none(), "one probe goes for all nodes");
            rig.observe(&mut probe, 0, None);
        }
        rig.advance(millis(FIVE_MINUTES));
        rig.call_that_hears(request, 50, None);
        assert_eq!(rig.peek(request).limits[0].remaining.floor(), 50);
        rig.call_that_hears(request, 5, None);
        assert_eq!(rig.spend_all(request), 5);
    });
}

#[test]
fn a_probe_that_is_never_sent_is_replaced_and_one_that_brings_no_count_is_not() {
    for_each_kind(|rig, request| {
        rig.call_that_hears(request, 0, None);
        rig.advance(millis(FIVE_MINUTES));
        for cost in [0, 1] {
            let mut probe = rig.take(request).unwrap();
            rig.settle(&mut probe, cost);
        }
        assert_eq!(rig.wait(request), Some(Wait::AtLeast(millis(FIVE_MINUTES))));
    });
}

#[test]
fn no_probe_goes_before_a_stated_reset_or_past_the_gateways_own_count() {
    for_each_kind(|rig, request| {
        rig.call_that_hears(request, 0, Some(DAY));
        rig.advance(millis(2 * FIVE_MINUTES));
        assert!(rig.take(request).is_none());
    });
    for_each_kind(|rig, cheap| {
        rig.call_that_hears(&request([claim(&cheap.claims[0].limit, 100)]), 0, None);
        rig.advance(millis(2 * FIVE_MINUTES));
        assert!(rig.take(cheap).is_none() && !rig.peek(cheap).limits[0].observed);
    });
}

#[test]
fn clearing_a_count_keeps_the_gateways_own_spend() {
    for reset in [None, Some(DAY)] {
        for_each_kind(|rig, request| {
            (0..3).for_each(|_| rig.call_that_hears(request, 90, reset));
            rig.call_that_hears(request, 0, reset);
            assert!(rig.take(request).is_none());

            rig.clear_provider_count(&request.claims[0].limit, account("a"));

            let reading = rig.reading(&request.claims[0]).unwrap();
            assert_eq!((reading.used, reading.observed), (Amount::whole(4), None));
            rig.call_that_hears(request, 1000, reset);
            assert_eq!(rig.spend_all(request), 95);
        });
    }
}
