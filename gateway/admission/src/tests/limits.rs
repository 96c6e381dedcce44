//! Random calls against random limits, judged by a provider that keeps its own count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::model::{Amount, BudgetRequest, Kind, Limit, Reason};
use outpace_core::testing::{MARGIN, claim, claim_of, millis, rate, request, seeded};
use outpace_store::{Embedded, Store, TakeOutcome};
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;

use super::strategies::{CallSpec, limits, spec};
use super::{FOREVER, Fixture, on_virtual_clock, sleep, timeout};

/// The timeline of one call, in milliseconds.
#[derive(Clone, Debug)]
struct Timeline {
    spec: CallSpec,
    starts: u64,
    connecting: u64,
    until_counted: u64,
    until_head: u64,
    until_end: u64,
    leaves_after: Option<u64>,
}

/// A call as the provider saw it, in microseconds.
#[derive(Clone, Debug)]
struct CountedCall {
    counted: u128,
    ended: u128,
    costs: BTreeMap<String, u128>,
}

type WaitingRequests = Arc<Mutex<BTreeMap<usize, BudgetRequest>>>;

fn timeline() -> impl Strategy<Value = Timeline> {
    // The minute turns at 60,000.
    let starts = prop_oneof![Just(57_000), 57_000..62_000u64, 59_850..60_000u64];
    let delay = |most: u64| prop_oneof![Just(0), 0..=most];
    let delays = (delay(300), delay(MARGIN.as_millis() as u64), delay(400), delay(600));
    (spec(), starts, delays, proptest::option::weighted(0.1, 0..2000u64)).prop_map(
        |(spec, starts, (connecting, until_counted, until_head, until_end), leaves_after)| {
            Timeline {
                spec,
                starts,
                connecting,
                until_counted,
                until_head,
                until_end,
                leaves_after,
            }
        },
    )
}

/// Returns what the provider received. Every call whose caller stays must be admitted.
async fn play(
    fixture: &Fixture,
    limits: &[Arc<Limit>],
    timelines: Vec<Timeline>,
    waiting: WaitingRequests,
) -> Vec<CountedCall> {
    let calls = timelines.into_iter().enumerate().map(|(number, timeline)| {
        let (fixture, request, waiting) =
            (fixture.clone(), timeline.spec.request(limits), waiting.clone());
        tokio::spawn(async move {
            sleep(millis(timeline.starts)).await;
            waiting.lock().insert(number, request.clone());
            let stays = timeline.leaves_after.map_or(2 * FOREVER, millis);
            let admitted = timeout(stays, fixture.admit(&request, FOREVER)).await;
            waiting.lock().remove(&number);
            let mut permit = admitted.ok()?.unwrap();
            sleep(millis(timeline.connecting)).await;
            permit.mark_sent();
            sleep(millis(timeline.until_counted)).await;
            let counted = fixture.elapsed().as_micros();
            sleep(millis(timeline.until_head)).await;
            permit.mark_replied(false);
            permit.commit();
            sleep(millis(timeline.until_end)).await;
            let costs = request
                .claims
                .iter()
                .map(|claim| (claim.limit.name.to_string(), claim.cost.floor().into()));
            Some(CountedCall {
                counted,
                ended: fixture.elapsed().as_micros(),
                costs: costs.collect(),
            })
        })
    });
    let ended = futures_util::future::join_all(calls.collect::<Vec<_>>()).await;
    let mut arrivals: Vec<_> = ended.into_iter().filter_map(Result::unwrap).collect();
    arrivals.sort_by_key(|arrival| arrival.counted);
    arrivals
}

/// Looks at every interval that starts and ends with an arrival.
fn assert_within(limit: &Limit, arrivals: &[CountedCall]) {
    let capacity = u128::from(limit.capacity.floor());
    let cost = |arrival: &CountedCall| arrival.costs.get(limit.name.as_str()).copied().unwrap_or(0);
    for (first, from) in arrivals.iter().enumerate() {
        for (last, to) in arrivals.iter().enumerate().skip(first) {
            let (length, within) = (to.counted - from.counted, &arrivals[first..=last]);
            let spent: u128 = within.iter().map(cost).sum();
            let fits = match &limit.kind {
                Kind::Rate { window, .. } => length >= window.as_micros() || spent <= capacity,
                Kind::Quota(_) => {
                    from.counted / 60_000_000 != to.counted / 60_000_000 || spent <= capacity
                }
                Kind::Bucket { refill, per } => {
                    spent * per.as_micros()
                        <= capacity * per.as_micros() + u128::from(refill.floor()) * length
                }
                Kind::Concurrency => {
                    within.iter().filter(|open| open.ended > to.counted).map(cost).sum::<u128>()
                        <= capacity
                }
            };
            assert!(fits, "{limit:?} is overspent by {within:#?}");
        }
    }
}

/// Fails if a waiting call fits its limits at two checks in a row, unless a costlier call is
/// waiting, for which that budget may be saved.
async fn watch_for_unused_budget(fixture: Fixture, waiting: WaitingRequests) {
    sleep(millis(57_000)).await;
    let mut idle_before = Vec::new();
    loop {
        sleep(millis(13)).await;
        let waiting = waiting.lock().clone();
        let mut idle = Vec::new();
        for (number, request) in &waiting {
            let may_hold = |other: &BudgetRequest| {
                other.claims.iter().any(|theirs| {
                    let ours =
                        request.claims.iter().find(|ours| ours.limit.name == theirs.limit.name);
                    ours.is_some_and(|ours| theirs.cost > ours.cost)
                })
            };
            if !waiting.values().any(may_hold)
                && fixture.admission.peek(request).await.unwrap().is_clear(request)
            {
                assert!(
                    !idle_before.contains(number),
                    "call {number} sleeps at {:?}",
                    fixture.elapsed()
                );
                idle.push(*number);
            }
        }
        idle_before = idle;
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn no_interval_holds_more_than_a_limit_and_no_call_starves(
        limits in limits(true),
        timelines in vec(timeline(), 1..60),
    ) {
        let arrivals = on_virtual_clock(async |fixture| play(&fixture, &limits, timelines, WaitingRequests::default()).await);
        limits.iter().for_each(|limit| assert_within(limit, &arrivals));
    }

    #[test]
    fn a_refusal_spends_nothing_and_its_call_fits_after_the_wait_it_names(
        limits in limits(true),
        calls in vec((spec(), prop_oneof![Just(0), 0..700u64]), 1..80),
    ) {
        on_virtual_clock(async |fixture| {
            for (spec, gap) in calls {
                sleep(millis(gap)).await;
                let request = spec.request(&limits);
                let before = fixture.admission.peek(&request).await.unwrap();
                let Err(refusal) = fixture.call(&request, Duration::ZERO).await else { continue };
                assert_eq!(fixture.admission.peek(&request).await.unwrap(), before);
                assert!(refusal.retry_after >= Some(before.longest_wait(&request)));
                if gap % 2 == 1 {
                    sleep(before.longest_wait(&request)).await;
                    fixture.call(&request, Duration::ZERO).await.unwrap();
                }
            }
        });
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn no_call_sleeps_while_its_limits_have_room(limits in limits(false), timelines in vec(timeline(), 1..30)) {
        on_virtual_clock(async |fixture| {
            let waiting = WaitingRequests::default();
            tokio::select! {
                _ = play(&fixture, &limits, timelines, waiting.clone()) => {}
                () = watch_for_unused_budget(fixture.clone(), waiting) => {}
            }
        });
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn with_a_distant_store_no_interval_holds_more_than_a_limit_and_no_call_starves(
        limits in limits(true),
        timelines in vec(timeline(), 1..60),
        round_trip in 2..60u64,
    ) {
        let arrivals = on_virtual_clock(async |fixture| {
            let ([node], _) = fixture.nodes_at(millis(round_trip));
            play(&node, &limits, timelines, WaitingRequests::default()).await
        });
        limits.iter().for_each(|limit| assert_within(limit, &arrivals));
    }
}

#[test]
fn of_callers_on_many_threads_only_one_gets_the_last_slot() {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        for round in 0..50 {
            let store = Embedded::in_memory(Clock::system());
            let (wide, narrow) =
                (Arc::new(rate("a", 1000, 600_000)), Arc::new(rate("b", round + 1, 600_000)));
            let request = Arc::new(request([claim(&wide, 1), claim(&narrow, 1)]));
            let callers = (0..64).map(|_| {
                let (store, request) = (store.clone(), request.clone());
                tokio::spawn(async move {
                    matches!(store.take(&request).await, Ok(TakeOutcome::Granted(_)))
                })
            });
            let outcomes = futures_util::future::join_all(callers.collect::<Vec<_>>()).await;
            assert_eq!(
                outcomes.into_iter().filter(|granted| *granted.as_ref().unwrap()).count() as i64,
                round + 1
            );
            let left = store.peek(&request).await.unwrap().limits[0].remaining.floor();
            assert_eq!(left as i64, 1000 - (round + 1));
        }
    });
}

#[test]
fn a_call_that_is_never_sent_costs_nothing() {
    on_virtual_clock(async |fixture| {
        let request = request([claim(&Arc::new(rate("a", 3, 30_000)), 1)]);
        drop(fixture.admit(&request, Duration::ZERO).await.unwrap());
        assert_eq!(fixture.spend_all(&request).await, 3);
    });
}

#[test]
fn a_call_is_refused_at_once_when_spend_proves_that_it_cannot_go_in_time() {
    on_virtual_clock(async |fixture| {
        let request = request([claim(&Arc::new(rate("a", 1, 8_000)), 1)]);
        fixture.spend_all(&request).await;
        assert_eq!(fixture.call(&request, millis(7_999)).await.unwrap_err().reason, Reason::Limit);
        assert_eq!(fixture.elapsed(), Duration::ZERO);

        fixture.queue("next", &request, millis(10_000)).await;
        assert_eq!(fixture.call(&request, millis(10_000)).await.unwrap_err().reason, Reason::Limit);
        assert_eq!((fixture.elapsed(), fixture.count("next")), (millis(8_000), 1));
    });
}

#[test]
fn a_cost_that_turns_out_higher_is_debt_and_one_that_is_lower_comes_back() {
    on_virtual_clock(async |fixture| {
        let limit = Arc::new(rate("a", 100, 60_000));
        for (actual, left) in [(5, 95), (60, 35), (500, 0)] {
            let mut permit =
                fixture.admit(&request([claim(&limit, 20)]), Duration::ZERO).await.unwrap();
            permit.mark_sent();
            permit.settle(0, Amount::whole(actual));
            drop(permit);
            let availability = fixture.admission.peek(&request([claim(&limit, 1)])).await.unwrap();
            assert_eq!(availability.limits[0].remaining.floor(), left);
        }
    });
}

#[test]
fn a_new_amount_keeps_spend_and_a_new_window_counts_it_as_just_spent() {
    on_virtual_clock(async |fixture| {
        let call = |amount, window| request([claim(&Arc::new(rate("a", amount, window)), 1)]);
        assert_eq!(fixture.spend_all(&call(3, 60_000)).await, 3);
        sleep(millis(50_000)).await;
        assert_eq!(fixture.spend_all(&call(5, 60_000)).await, 2);
        sleep(millis(5_000)).await;
        assert_eq!(fixture.spend_all(&call(6, 20_000)).await, 1);
        sleep(millis(19_999)).await;
        assert_eq!(fixture.spend_all(&call(6, 20_000)).await, 0);
        sleep(millis(1)).await;
        assert_eq!(fixture.spend_all(&call(6, 20_000)).await, 6);
    });
}

#[test]
fn scopes_past_the_most_share_one_budget_and_none_that_binds_is_dropped() {
    on_virtual_clock(async |fixture| {
        let limit = Arc::new(rate("a", 2, 60_000));
        let call = |name| {
            let claim = claim_of(name, &limit, 1);
            BudgetRequest { max_scopes: 2, ..request([claim]) }
        };
        for (name, calls) in [("p", 2), ("q", 2), ("r", 2), ("s", 0)] {
            assert_eq!(fixture.spend_all(&call(name)).await, calls, "{name}");
        }
        sleep(millis(59_000)).await;
        assert_eq!(fixture.spend_all(&call("p")).await, 0);
        sleep(millis(30_000)).await;
        assert_eq!(
            [fixture.spend_all(&call("r")).await, fixture.spend_all(&call("s")).await],
            [2, 2]
        );
    });
}

/// The way to the provider shortens from 85 ms to 5 ms. Nothing can show that before a reply does,
/// but from then on no call may arrive early.
#[test]
fn after_a_sudden_drop_in_latency_calls_do_not_arrive_early() {
    on_virtual_clock(async |fixture| {
        let request = request([claim(&Arc::new(rate("a", 50, 1000)), 1)]);
        let callers = (0..50).map(async |caller| {
            sleep(millis(20 * caller)).await;
            let mut counted = Vec::new();
            while fixture.elapsed() < millis(8000) {
                let mut permit = fixture.admit(&request, FOREVER).await.unwrap();
                sleep(permit.delay()).await;
                permit.mark_sent();
                sleep(millis(if fixture.elapsed() < millis(4500) { 85 } else { 5 })).await;
                counted.push(fixture.elapsed());
                sleep(millis(5)).await;
                permit.mark_replied(true);
            }
            counted
        });
        let mut counted = futures_util::future::join_all(callers).await.concat();
        counted.sort();
        let early = counted.windows(51).filter(|run| run[50] - run[0] < millis(1000));
        let early: Vec<_> = early.map(|run| run[50].as_millis()).collect();
        let first_fast = counted.iter().find(|at| **at >= millis(4585)).unwrap().as_millis();
        assert!(early.iter().all(|at| (4500..first_fast + 15).contains(at)), "{early:?}");
    });
}

#[test]
fn a_first_burst_that_was_held_up_on_its_way_lets_no_call_arrive_early() {
    on_virtual_clock(async |fixture| {
        let request = request([claim(&Arc::new(rate("a", 50, 1000)), 1)]);
        let callers = (0..50).map(async |_| {
            let mut counted = Vec::new();
            for way in [80, 5, 5] {
                let mut permit = fixture.admit(&request, FOREVER).await.unwrap();
                sleep(permit.delay()).await;
                permit.mark_sent();
                sleep(millis(way)).await;
                counted.push(fixture.elapsed());
                permit.mark_replied(true);
            }
            counted
        });
        let mut counted = futures_util::future::join_all(callers).await.concat();
        counted.sort();
        assert!(counted.windows(51).all(|run| run[50] - run[0] >= millis(1000)), "{counted:?}");
    });
}
