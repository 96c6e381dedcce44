//! What every store must do.

use outpace_core::budget::Ends;
use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::budget::{Observation, PauseReason, PauseUpdate, Recovery, Wait};
use outpace_core::model::{
    Amount, BudgetRequest, Calendar, Claim, Kind, Limit, Period, ReserveId, Scope, Time,
};
use outpace_core::testing::{START, claim, claim_of, millis, observed, rate, request};

use super::{Call, Rig, on_both_stores, throttle};

fn one(limit: Limit) -> BudgetRequest {
    request([claim(&Arc::new(limit), 1)])
}

fn at_least(wait_millis: u64) -> Option<Wait> {
    Some(Wait::AtLeast(millis(wait_millis)))
}

fn observe(rig: &Rig, call: &mut Call, remaining: i64, lasts_millis: u64) {
    let observation = Observation {
        remaining: Amount::whole(remaining),
        lasts: millis(lasts_millis),
        reset_stated: true,
        resets_at: Time::ZERO,
        dated: Time::ZERO,
        admitted: call.grant.at,
    };
    rig.revise(call, |_, correction| {
        (correction.to.in_flight_until, correction.observation) = (None, Some(observation))
    });
}

fn reason(rig: &mut Rig, request: &BudgetRequest) -> Option<PauseReason> {
    rig.peek(request).pauses.first().map(|(_, block)| block.reason)
}

fn recovery_of(call: Option<Call>) -> Recovery {
    call.unwrap().grant.recoveries[0].1
}

#[test]
fn a_window_slides() {
    on_both_stores(|rig| {
        let request = one(rate("a", 3, 1000));
        let mut first = rig.take(&request).unwrap();
        rig.counted(&mut first, START);
        rig.advance(millis(400));
        assert_eq!(rig.spend_all(&request), 2);
        assert_eq!(rig.wait(&request), at_least(600));
        rig.advance(millis(599));
        assert_eq!(rig.spend_all(&request), 0);
        rig.advance(millis(1));
        assert_eq!(rig.spend_all(&request), 1);
    });
}

#[test]
fn a_unit_whose_end_is_never_told_counts_for_the_longest_that_it_can() {
    on_both_stores(|rig| {
        let request = one(rate("a", 1, 1000));
        rig.take(&request).unwrap();
        rig.advance(request.counted_within + millis(999));
        assert!(rig.take(&request).is_none());
        rig.advance(millis(1));
        assert!(rig.take(&request).is_some());
    });
}

#[test]
fn a_credit_for_latency_ends_a_unit_sooner_than_its_margin_did() {
    on_both_stores(|rig| {
        let request = one(rate("a", 1, 1000));
        let mut call = rig.take(&request).unwrap();
        rig.counted(&mut call, START + request.margin);
        rig.advance(millis(300));
        assert_eq!(rig.wait(&request), at_least(800));
        rig.counted(&mut call, rig.now - millis(295));
        assert_eq!(rig.wait(&request), at_least(705));
        rig.advance(millis(705));
        assert_eq!(rig.spend_all(&request), 1);
    });
}

#[test]
fn a_spread_limit_spaces_calls() {
    on_both_stores(|rig| {
        let kind = Kind::Rate { window: millis(1000), spread: true };
        let request = one(Limit::new("a", kind, Amount::whole(10)));
        assert_eq!(rig.spend_all(&request), 1);
        assert_eq!(rig.wait(&request), at_least(100));
    });
}

#[test]
fn a_bucket_refills_up_to_its_size() {
    on_both_stores(|rig| {
        let kind = Kind::Bucket { refill: Amount::whole(2), per: millis(1000) };
        let request = one(Limit::new("a", kind, Amount::whole(5)));
        assert_eq!(rig.spend_all(&request), 5);
        rig.advance(millis(1001));
        assert_eq!(rig.spend_all(&request), 2);
        rig.advance(millis(60_000));
        assert_eq!(rig.spend_all(&request), 5);
    });
}

#[test]
fn a_call_that_straddles_a_calendar_boundary_counts_in_both_periods() {
    on_both_stores(|rig| {
        let kind = Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC });
        let request = one(Limit::new("a", kind, Amount::whole(3)));
        rig.advance(millis(59_000));
        rig.take(&request).unwrap();
        assert_eq!(rig.spend_all(&request), 2);
        assert_eq!(rig.wait(&request), at_least(1000));
        rig.advance(millis(1000));
        assert_eq!(rig.spend_all(&request), 2);
    });
}

#[test]
fn a_call_takes_from_all_its_limits_or_from_none() {
    on_both_stores(|rig| {
        let slots = Arc::new(Limit::new("a", Kind::Concurrency, Amount::ONE));
        let hourly = Arc::new(rate("b", 5, 3_600_000));
        let both = request([claim(&slots, 1), claim(&hourly, 1)]);
        let mut call = rig.take(&both).unwrap();
        assert!(rig.take(&both).is_none() && rig.take(&both).is_none());
        assert_eq!(rig.spend_all(&request([claim(&hourly, 1)])), 4);
        rig.refund(&mut call);
        assert!(rig.take(&both).is_some());
    });
}

#[test]
fn a_cost_is_settled_down_as_a_refund_and_up_as_debt() {
    on_both_stores(|rig| {
        let limit = Arc::new(rate("a", 100, 60_000));
        let (costly, cheap) = (request([claim(&limit, 60)]), request([claim(&limit, 1)]));
        let mut call = rig.take(&costly).unwrap();
        rig.revise(&mut call, |_, correction| {
            correction.to = correction.to.reduced_to(Amount::whole(10))
        });
        assert_eq!(rig.peek(&cheap).limits[0].remaining, Amount::whole(90));
        rig.revise(&mut call, |_, correction| {
            correction.debt = Some((Amount::whole(150), START + millis(30_000)));
        });
        assert_eq!(rig.reading(&cheap.claims[0]).unwrap().used, Amount::whole(160));
        assert_eq!(rig.wait(&cheap), at_least(30_000));
    });
}

#[test]
fn a_reserve_is_its_callers_alone_and_headroom_is_left() {
    on_both_stores(|rig| {
        let reserve_id = ReserveId::of("orders");
        let reserves = vec![(reserve_id, Amount::whole(4))];
        let limit = Arc::new(Limit { reserves, ..rate("a", 10, 60_000) });
        let low = request([Claim { headroom: Amount::whole(2), ..claim(&limit, 1) }]);
        assert_eq!(rig.spend_all(&low), 4);
        assert_eq!(rig.spend_all(&request([claim(&limit, 1)])), 2);
        assert_eq!(rig.spend_all(&request([Claim { reserve_id, ..claim(&limit, 1) }])), 4);
    });
}

#[test]
fn a_limit_that_is_not_enforced_counts_and_stops_nothing() {
    on_both_stores(|rig| {
        let request = one(Limit { enforce: false, ..rate("a", 1, 1000) });
        let calls: Vec<_> = (0..3).map(|_| rig.take(&request).unwrap()).collect();
        assert!(calls[2].grant.availability.limits[0].wait.is_some());
        assert_eq!(rig.reading(&request.claims[0]).unwrap().used, Amount::whole(3));
    });
}

#[test]
fn a_new_amount_keeps_spend_and_a_new_window_counts_it_as_just_spent() {
    on_both_stores(|rig| {
        assert_eq!(rig.spend_all(&one(rate("a", 3, 1000))), 3);
        assert_eq!(rig.spend_all(&one(rate("a", 5, 1000))), 2);
        rig.advance(millis(500));
        assert_eq!(rig.wait(&one(rate("a", 5, 60_000))), at_least(60_000));
    });
}

#[test]
fn a_call_from_before_a_change_of_kind_does_not_release_a_later_calls_slot() {
    on_both_stores(|rig| {
        let slots = one(Limit::new("a", Kind::Concurrency, Amount::ONE));
        let mut old = rig.take(&slots).unwrap();
        rig.peek(&one(rate("a", 1, 1000)));
        let _new = rig.take(&slots).unwrap();
        rig.refund(&mut old);
        assert!(rig.take(&slots).is_none());
    });
}

#[test]
fn scopes_past_the_most_share_one_budget() {
    on_both_stores(|rig| {
        let limit = Arc::new(rate("a", 2, 60_000));
        let on = |name, listed| BudgetRequest {
            max_scopes: 2,
            ..request([Claim { listed, ..claim_of(name, &limit, 1) }])
        };
        let spent = ["a", "b", "c", "d"].map(|name| rig.spend_all(&on(name, false)));
        assert_eq!(spent, [2, 2, 2, 0]);
        assert_eq!(rig.spend_all(&on("named", true)), 2);
    });
}

#[test]
fn a_scope_that_has_spent_nothing_does_not_count_against_the_most() {
    on_both_stores(|rig| {
        let limit = Arc::new(rate("a", 2, 60_000));
        let on = |name| BudgetRequest { max_scopes: 2, ..request([claim_of(name, &limit, 1)]) };
        rig.peek(&on("a"));
        rig.peek(&on("b"));
        assert_eq!(["c", "d", "a", "b"].map(|name| rig.spend_all(&on(name))), [2, 2, 2, 0]);
    });
}

#[test]
fn the_providers_count_wins_until_its_reset_and_then_one_call_refreshes_it() {
    on_both_stores(|rig| {
        let request = one(observed(rate("a", 100, 60_000)));
        let (mut first, mut in_flight) = (rig.take(&request).unwrap(), rig.take(&request).unwrap());
        observe(rig, &mut first, 3, 5000);
        assert_eq!(rig.spend_all(&request), 2);
        assert_eq!(rig.wait(&request), at_least(5000));
        rig.revise(&mut in_flight, |_, correction| correction.to.in_flight_until = None);

        rig.advance(millis(5000));
        let mut refresh = rig.take(&request).unwrap();
        assert_eq!(rig.wait(&request), Some(Wait::Unknown(Some(millis(1000)))));
        observe(rig, &mut refresh, 12, 5000);
        assert_eq!(rig.spend_all(&request), 12 - 2);
    });
}

#[test]
fn a_pause_stops_its_scope_then_lets_one_probe_go_and_replaces_a_lost_one() {
    on_both_stores(|rig| {
        let (paused, other) = (
            request([]),
            BudgetRequest { pause_scopes: [Scope::PROVIDER].into_iter().collect(), ..request([]) },
        );
        rig.update_pause(PauseUpdate::Throttle(throttle(5000), None));
        assert_eq!(rig.wait(&paused), at_least(5000));
        assert!(rig.take(&other).is_some());
        rig.advance(millis(5000));

        let probe = recovery_of(rig.take(&paused));
        assert_eq!([reason(rig, &paused), reason(rig, &paused)], [Some(PauseReason::Probing); 2]);
        rig.update_pause(PauseUpdate::Lost(probe));
        let probe = recovery_of(rig.take(&paused));
        rig.update_pause(PauseUpdate::Throttle(throttle(0), Some(probe)));
        assert_eq!(rig.wait(&paused), at_least(2000));
    });
}

#[test]
fn silent_probes_let_twice_as_many_follow_until_one_is_answered_or_throttled() {
    on_both_stores(|rig| {
        let request = request([]);
        rig.update_pause(PauseUpdate::Throttle(throttle(5000), None));
        rig.advance(millis(5000));
        let first = recovery_of(rig.take(&request));
        let admitted = [1999, 1, 999, 1, 1000].map(|span| {
            rig.advance(millis(span));
            rig.spend_all(&request)
        });
        assert_eq!(admitted, [0, 2, 0, 4, 8]);

        rig.update_pause(PauseUpdate::Throttle(throttle(0), Some(first)));
        assert_eq!(rig.wait(&request), at_least(2000), "the backoff doubles");
        rig.advance(millis(2000));
        let slow = recovery_of(rig.take(&request));
        rig.update_pause(PauseUpdate::Lost(first));
        assert_eq!(rig.spend_all(&request), 0, "a probe from before the throttle frees no place");
        rig.advance(millis(2000));
        assert_eq!(rig.spend_all(&request), 2);
        let state = rig.update_pause(PauseUpdate::Answered { recovery: slow, ramp: millis(9000) });
        assert_eq!(state.pause, None);
    });
}

#[test]
fn silent_calls_do_not_hold_up_a_ramp_that_has_no_rate() {
    on_both_stores(|rig| {
        let request = request([]);
        rig.update_pause(PauseUpdate::Throttle(throttle(1000), None));
        rig.advance(millis(1000));
        let recovery = recovery_of(rig.take(&request));
        rig.update_pause(PauseUpdate::Answered { recovery, ramp: millis(60_000) });
        let admitted = [0, 1999, 1, 2000, 2000].map(|span| {
            rig.advance(millis(span));
            rig.spend_all(&request)
        });
        assert_eq!(admitted, [1, 0, 2, 4, 8]);
    });
}

#[test]
fn the_pace_climbs_after_a_probe_is_answered() {
    on_both_stores(|rig| {
        let request = one(rate("a", 20, 1000));
        rig.update_pause(PauseUpdate::Throttle(throttle(1000), None));
        rig.advance(millis(1000));
        let recovery = recovery_of(rig.take(&request));
        rig.update_pause(PauseUpdate::Answered { recovery, ramp: millis(3000) });
        let each_second = [(); 3].map(|()| {
            let each_tick = (0..200).map(|_| (rig.spend_all(&request), rig.advance(millis(5))).0);
            each_tick.sum::<usize>()
        });
        assert_eq!(each_second, [4, 10, 16]);
    });
}

#[test]
fn an_operators_pause_lasts_until_it_is_resumed() {
    on_both_stores(|rig| {
        rig.update_pause(PauseUpdate::Pause { span: None, reason: "migration".into() });
        rig.advance(millis(86_400_000));
        assert_eq!(reason(rig, &request([])), Some(PauseReason::Operator));
        let pauses = rig.runtime.block_on(rig.nodes[0].pauses()).unwrap();
        assert_eq!(pauses[0].1.operator.as_ref().unwrap().reason, "migration");
        rig.update_pause(PauseUpdate::Resume { force: false, ends: Ends::Both });
        assert_eq!(reason(rig, &request([])), None);
    });
}

#[test]
fn the_largest_amounts_and_waits_break_nothing() {
    on_both_stores(|rig| {
        let slow = Kind::Bucket { refill: Amount::LEAST, per: millis(86_400_000) };
        let limits = [Limit::new("a", slow, Amount::MAX), observed(rate("b", 1, 31_622_400_000))];
        let request = request(limits.map(|limit| claim(&Arc::new(limit), 1)));
        let mut call = rig.take(&request).unwrap();
        observe(rig, &mut call, 500_000_000_000, u64::MAX);
        for _ in 0..30 {
            rig.revise(&mut call, |_, correction| {
                correction.debt = Some((Amount::MAX, Time::NEVER))
            });
        }
        rig.update_pause(PauseUpdate::Throttle(throttle(u64::MAX), None));

        let availability = rig.peek(&request);
        assert_eq!((availability.violated(&request).count(), availability.pauses.len()), (2, 1));
        assert!(rig.reading(&request.claims[1]).unwrap().used >= Amount::MAX);
    });
}
