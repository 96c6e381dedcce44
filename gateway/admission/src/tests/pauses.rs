use outpace_core::budget::Ends;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{PauseUpdate, Throttle};
use outpace_core::model::{Backoff, BudgetRequest, Reason};
use outpace_core::testing::{account, api, claim, claim_of, millis, rate, request, seeded};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{FOREVER, Fixture, Permit, on_virtual_clock, sleep};

const THROTTLE: Throttle = Throttle {
    wait: Duration::ZERO,
    backoff: Backoff { first: Duration::from_secs(1), max: Duration::from_secs(30) },
    exhausted: false,
    hold: false,
    jitter: 0.0,
};

impl Fixture {
    async fn update_pause(&self, update: PauseUpdate) {
        self.admission.update_pause(&api().pause(account("a")), update).await.unwrap();
    }

    async fn throttle(&self, mut permit: Box<Permit>, throttle: Throttle) {
        permit.mark_sent();
        self.update_pause(PauseUpdate::Throttle(throttle, permit.take_recovery(&account("a"))))
            .await;
    }

    async fn refusal(&self, request: &BudgetRequest, max_wait: Duration) -> Reason {
        self.call(request, max_wait).await.unwrap_err().reason
    }
}

#[test]
fn the_backoff_doubles_with_each_throttled_probe_and_jitter_only_adds() {
    for (jitter, expected) in [
        (0.0, [1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]),
        (1.0, [1100, 2200, 4400, 8800, 17_000, 31_000, 31_000]),
    ] {
        on_virtual_clock(async |fixture| {
            let mut permit = fixture.admit(&request([]), FOREVER).await.unwrap();
            for wait in expected {
                let throttled = fixture.elapsed();
                fixture.throttle(permit, Throttle { jitter, ..THROTTLE }).await;
                permit = fixture.admit(&request([]), FOREVER).await.unwrap();
                assert_eq!(fixture.elapsed() - throttled, millis(wait));
            }
        });
    }
}

#[test]
fn replies_to_calls_in_flight_do_not_double_the_backoff() {
    on_virtual_clock(async |fixture| {
        let mut in_flight = Vec::new();
        for _ in 0..5 {
            in_flight.push(fixture.admit(&request([]), FOREVER).await.unwrap());
        }
        for permit in in_flight {
            fixture.throttle(permit, THROTTLE).await;
        }
        fixture.call(&request([]), FOREVER).await.unwrap();
        assert_eq!(fixture.elapsed(), millis(1000));
    });
}

#[test]
fn after_a_pause_the_pace_climbs_to_the_full_rate() {
    on_virtual_clock(async |fixture| {
        let request = request([claim(&Arc::new(rate("a", 100, 1000)), 1)]);
        fixture.update_pause(PauseUpdate::Throttle(THROTTLE, None)).await;
        fixture.flood("call", &request, 1000).await;
        sleep(millis(6_000)).await;
        let sent = |from, to| {
            let served = fixture.served.lock();
            served.iter().filter(|(_, at)| (millis(from)..millis(to)).contains(at)).count()
        };
        assert_eq!(sent(0, 1000), 0);
        assert!((2..=25).contains(&sent(1000, 1500)), "{}", sent(1000, 1500));
        assert!(sent(2000, 3000) < sent(3000, 4000));
        assert_eq!(sent(4000, 5000), 100);
    });
}

#[test]
fn with_no_rate_limit_calls_in_flight_double_from_one() {
    on_virtual_clock(async |fixture| {
        fixture.update_pause(PauseUpdate::Throttle(THROTTLE, None)).await;
        sleep(millis(1000)).await;
        for expected in [1, 1, 2, 4, 8] {
            let mut round = Vec::new();
            while let Ok(permit) = fixture.admit(&request([]), Duration::ZERO).await {
                round.push(permit);
            }
            assert_eq!(round.len(), expected);
            round.iter_mut().for_each(|permit| permit.mark_not_throttled(millis(3000)));
        }
    });
}

#[test]
fn a_probe_that_takes_half_a_minute_holds_the_others_for_two_seconds() {
    on_virtual_clock(async |fixture| {
        fixture.update_pause(PauseUpdate::Throttle(THROTTLE, None)).await;
        let _slow = fixture.admit(&request([]), FOREVER).await.unwrap();
        fixture.call(&request([]), millis(10_000)).await.unwrap();
        assert_eq!(fixture.elapsed(), millis(1000 + 2000));
    });
}

#[test]
fn a_long_pause_refuses_waiting_calls_at_once_and_spares_other_scopes() {
    on_virtual_clock(async |fixture| {
        let ours = request([claim(&Arc::new(rate("a", 1, 5000)), 1)]);
        fixture.spend_all(&ours).await;
        let waiting = fixture.queue("waiting", &ours, millis(10_000)).await;
        sleep(millis(1)).await;
        fixture
            .update_pause(PauseUpdate::Throttle(
                Throttle { wait: millis(120_000), ..THROTTLE },
                None,
            ))
            .await;
        assert_eq!(waiting.await.unwrap().unwrap_err().reason, Reason::Paused);
        assert_eq!(fixture.elapsed(), millis(1));
        let other = request([claim_of("other", &ours.claims[0].limit, 1)]);
        fixture.call(&other, Duration::ZERO).await.unwrap();
    });
}

#[test]
fn an_exhausted_scope_refuses_at_once_and_is_probed_now_and_then() {
    on_virtual_clock(async |fixture| {
        let exhausted = Throttle { wait: millis(5000), exhausted: true, ..THROTTLE };
        fixture.update_pause(PauseUpdate::Throttle(exhausted, None)).await;
        assert_eq!(fixture.refusal(&request([]), FOREVER).await, Reason::Exhausted);
        sleep(millis(5000)).await;
        let mut probe = fixture.admit(&request([]), FOREVER).await.unwrap();
        assert_eq!(fixture.refusal(&request([]), FOREVER).await, Reason::Exhausted);
        probe.mark_not_throttled(Duration::ZERO);
        drop(probe);
        fixture.call(&request([]), Duration::ZERO).await.unwrap();
    });
}

#[test]
fn an_operator_ends_a_hold_but_the_providers_wait_only_by_force() {
    on_virtual_clock(async |fixture| {
        fixture
            .update_pause(PauseUpdate::Throttle(Throttle { hold: true, ..THROTTLE }, None))
            .await;
        sleep(millis(3_600_000)).await;
        assert_eq!(fixture.refusal(&request([]), FOREVER).await, Reason::Paused);
        fixture.update_pause(PauseUpdate::Resume { force: false, ends: Ends::Both }).await;
        let probe = fixture.admit(&request([]), Duration::ZERO).await.unwrap();

        fixture.throttle(probe, Throttle { wait: millis(60_000), ..THROTTLE }).await;
        fixture.update_pause(PauseUpdate::Resume { force: false, ends: Ends::Both }).await;
        assert_eq!(fixture.refusal(&request([]), Duration::ZERO).await, Reason::Paused);
        fixture.update_pause(PauseUpdate::Resume { force: true, ends: Ends::Both }).await;
        fixture.call(&request([]), Duration::ZERO).await.unwrap();
    });
}

#[derive(Clone, Debug)]
enum PauseEvent {
    Call,
    Time(u64),
    Throttled(usize, u64),
    Answered(usize),
    Lost(usize),
    /// The call neither ends nor answers.
    Hung(usize),
}

fn event() -> impl Strategy<Value = PauseEvent> {
    let which = || 0..8usize;
    prop_oneof![
        4 => Just(PauseEvent::Call),
        3 => (0..4000u64).prop_map(PauseEvent::Time),
        2 => (which(), 0..6000u64).prop_map(|(which, wait)| PauseEvent::Throttled(which, wait)),
        2 => which().prop_map(PauseEvent::Answered),
        1 => which().prop_map(PauseEvent::Lost),
        1 => which().prop_map(PauseEvent::Hung),
    ]
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_order_of_replies_lets_a_call_in_early_or_leaves_a_scope_stuck(events in vec(event(), 1..80)) {
        on_virtual_clock(async |fixture| {
            let (mut out, mut hung, mut owed) = (Vec::new(), Vec::new(), Duration::ZERO);
            let pick = |out: &mut Vec<Box<Permit>>, which: usize| (!out.is_empty()).then(|| out.remove(which % out.len()));
            for event in events {
                match event {
                    PauseEvent::Call => {
                        let admitted = fixture.admit(&request([]), Duration::ZERO).await.ok();
                        assert!(admitted.is_none() || fixture.elapsed() >= owed);
                        out.extend(admitted);
                    }
                    PauseEvent::Time(span) => sleep(millis(span)).await,
                    PauseEvent::Throttled(which, wait) => if let Some(permit) = pick(&mut out, which) {
                        owed = owed.max(fixture.elapsed() + millis(wait.max(1000)));
                        fixture.throttle(permit, Throttle { wait: millis(wait), ..THROTTLE }).await;
                    },
                    PauseEvent::Answered(which) => if let Some(mut permit) = pick(&mut out, which) {
                        permit.mark_not_throttled(millis(3000));
                    },
                    PauseEvent::Lost(which) => drop(pick(&mut out, which)),
                    PauseEvent::Hung(which) => hung.extend(pick(&mut out, which)),
                }
            }
            fixture.call(&request([]), millis(31_000)).await.unwrap();
            assert!(fixture.elapsed() >= owed);
        });
    }
}
