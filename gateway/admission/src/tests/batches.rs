//! Queues in front of a store that is a round trip away.

use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use outpace_core::budget::{PauseUpdate, Throttle};
use outpace_core::model::{
    Amount, Backoff, BudgetRequest, Calendar, Claim, Kind, Limit, Period, Priority, Reason,
    ReserveId, Scope, Timing,
};
use outpace_core::testing::{START, account, api, claim, claim_of, millis, rate, request};
use tokio::task::JoinSet;

use super::{FOREVER, on_virtual_clock, sleep};
use crate::{AdmitError, WaitOptions};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_secs(1);
/// Calls a second. One call for each round trip would be a tenth of it.
const PACE: i64 = 500;

fn bucket(name: &str, size: i64, refill: i64) -> Limit {
    let kind = Kind::Bucket { refill: Amount::whole(refill), per: SECOND };
    Limit::new(name, kind, Amount::whole(size))
}

/// A call of one of many accounts, which wait in one queue since they share a limit.
fn of_account(number: usize, claims: impl IntoIterator<Item = Claim>) -> BudgetRequest {
    let pause_scopes = [Scope::PROVIDER, account(&number.to_string())].into_iter().collect();
    BudgetRequest { pause_scopes, queue: Scope::PROVIDER, ..request(claims) }
}

fn by(caller: &str, priority: Priority, request: &BudgetRequest) -> BudgetRequest {
    BudgetRequest { caller: caller.into(), priority, ..request.clone() }
}

/// Each caller sends its request again as soon as it has a reply, which takes `latency`. Returns
/// each one's calls in the last four of six seconds.
fn overload<const NODES: usize>(
    round_trip: Duration,
    latency: Duration,
    callers: impl Iterator<Item = BudgetRequest>,
) -> Vec<usize> {
    on_virtual_clock(async |fixture| {
        let (nodes, _) = fixture.nodes_at::<NODES>(round_trip);
        let callers = callers.zip(nodes.iter().cycle().cloned()).map(|(request, node)| {
            tokio::spawn(async move {
                let mut calls = 0;
                while let Ok(mut permit) = node.admit(&request, 6 * SECOND - node.elapsed()).await {
                    calls += usize::from((2 * SECOND..6 * SECOND).contains(&node.elapsed()));
                    permit.mark_sent();
                    sleep(latency).await;
                    permit.mark_replied(true);
                    if node.elapsed() >= 6 * SECOND {
                        break;
                    }
                }
                calls
            })
        });
        futures_util::future::try_join_all(callers.collect::<Vec<_>>()).await.unwrap()
    })
}

#[track_caller]
fn assert_at_pace(calls: usize) {
    let allowed = 4 * PACE as usize;
    assert!(calls * 100 >= allowed * 95, "{calls} calls of {allowed}");
}

#[test]
fn a_standing_queue_gets_all_of_a_rate_or_a_bucket() {
    for round_trip in [millis(5), ROUND_TRIP] {
        for limit in [rate("a", PACE, 1000), bucket("a", PACE / 5, PACE)] {
            let request = request([claim(&Arc::new(limit), 1)]);
            let calls = overload::<1>(round_trip, millis(2), std::iter::repeat_n(request, 100));
            assert_at_pace(calls.iter().sum());
        }
    }
}

#[test]
fn a_standing_queue_gets_nearly_every_slot_of_a_cap() {
    let cap = Arc::new(Limit::new("a", Kind::Concurrency, Amount::whole(PACE)));
    let callers = std::iter::repeat_n(request([claim(&cap, 1)]), 700);
    assert_at_pace(overload::<1>(ROUND_TRIP, SECOND, callers).iter().sum());
}

#[test]
fn many_accounts_with_several_limits_and_differing_costs_get_all_of_a_shared_limit() {
    let (tokens, own) = (Arc::new(bucket("a", PACE / 2, 2 * PACE)), Arc::new(rate("own", 7, 1000)));
    let cost = |number: usize| 1 + number % 3;
    let callers = (0..300).map(|number| {
        let own = claim_of(&(number / 3).to_string(), &own, 1);
        of_account(number / 3, [claim(&tokens, cost(number) as i64), own])
    });
    let calls = overload::<1>(ROUND_TRIP, millis(2), callers).into_iter().enumerate();
    assert_at_pace(calls.map(|(number, calls)| calls * cost(number)).sum::<usize>() / 2);
}

#[test]
fn deferred_calls_and_several_nodes_get_all_of_a_limit() {
    let request = request([claim(&Arc::new(bucket("a", PACE / 5, PACE)), 1)]);
    let callers = std::iter::repeat_n(BudgetRequest { timing: Timing::Deferred, ..request }, 150);
    assert_at_pace(overload::<3>(ROUND_TRIP, millis(2), callers).iter().sum());
}

#[test]
fn priorities_and_callers_keep_their_shares() {
    let request = request([claim(&Arc::new(bucket("a", PACE / 5, PACE)), 1)]);
    let kinds = [
        ("a", Priority::High),
        ("b", Priority::High),
        ("c", Priority::Normal),
        ("d", Priority::Low),
    ];
    let callers =
        kinds.iter().zip([300, 100, 100, 100]).flat_map(|((caller, priority), callers)| {
            std::iter::repeat_n(by(caller, *priority, &request), callers)
        });
    let calls = overload::<1>(ROUND_TRIP, millis(2), callers);
    let turns = [0..300, 300..400, 400..500, 500..600].map(|range| {
        (21.0 * calls[range].iter().sum::<usize>() as f64 / (4 * PACE) as f64).round()
    });
    assert_eq!(turns, [8.0, 8.0, 4.0, 1.0]);
}

#[test]
fn calls_that_are_blocked_do_not_keep_a_reserve_or_headroom_from_those_who_may_use_it() {
    let reserve_id = ReserveId::of("orders");
    let reserves = vec![(reserve_id, Amount::whole(PACE / 2))];
    let limit = Arc::new(Limit { reserves, ..rate("a", PACE, 1000) });
    let orders = by("orders", Priority::Low, &request([Claim { reserve_id, ..claim(&limit, 1) }]));
    let low = request([Claim { headroom: Amount::whole(PACE / 4), ..claim(&limit, 1) }]);
    let others = (0..300).map(|number| match number % 2 {
        0 => by(&number.to_string(), Priority::High, &request([claim(&limit, 1)])),
        _ => by(&number.to_string(), Priority::Low, &low),
    });
    let calls =
        overload::<1>(ROUND_TRIP, millis(2), std::iter::repeat_n(orders, 100).chain(others));
    assert_at_pace(2 * calls[..100].iter().sum::<usize>());
    assert_at_pace(calls.iter().sum());
}

#[test]
fn a_new_period_of_a_quota_lets_the_queue_go_in_order_and_in_few_round_trips() {
    on_virtual_clock(async |fixture| {
        let ([node], store) = fixture.nodes_at(ROUND_TRIP);
        let kind = Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC });
        let quota = Arc::new(Limit::new("a", kind, Amount::whole(1000)));
        node.call(&request([claim(&quota, 1000)]), FOREVER).await.unwrap();
        for number in 0..1200 {
            node.queue(&number.to_string(), &request([claim(&quota, 1)]), FOREVER).await;
        }
        sleep(61 * SECOND).await;
        assert_eq!(node.served(), (0..1000).map(|number| number.to_string()).collect::<Vec<_>>());
        assert!(store.batches() <= 20, "{} round trips", store.batches());
    });
}

#[test]
fn cheap_calls_in_a_batch_do_not_pass_a_costly_one_or_one_that_needs_two_limits() {
    on_virtual_clock(async |fixture| {
        let ([node], _) = fixture.nodes_at(ROUND_TRIP);
        let (a, b) = (Arc::new(bucket("a", 100, 100)), Arc::new(bucket("b", 100, 100)));
        node.flood("a", &by("a", Priority::High, &request([claim(&a, 1)])), 600).await;
        node.flood("b", &by("b", Priority::High, &request([claim(&b, 1)])), 600).await;
        sleep(millis(100)).await;
        node.queue("costly", &request([claim(&a, 50), claim(&b, 50)]), FOREVER).await;
        sleep(3 * SECOND).await;
        assert_eq!(node.count("costly"), 1);
        assert!(node.count("a") < 600 && node.count("b") < 600);
    });
}

#[test]
fn calls_that_leave_while_their_batch_is_at_the_store_spend_nothing() {
    on_virtual_clock(async |fixture| {
        let ([node], _) = fixture.nodes_at(ROUND_TRIP);
        let limit = Arc::new(rate("a", 5, 60_000));
        let request = BudgetRequest { timing: Timing::Deferred, ..request([claim(&limit, 1)]) };
        let mut calls = JoinSet::new();
        for _ in 0..5 {
            let (node, request) = (node.clone(), request.clone());
            calls.spawn(async move { node.call(&request, FOREVER).await });
        }
        sleep(ROUND_TRIP * 3 / 4).await;
        calls.shutdown().await;
        node.flood("later", &request, 6).await;
        sleep(SECOND).await;
        assert_eq!(node.count("later"), 5);
    });
}

#[test]
fn a_reload_while_a_batch_is_at_the_store_replans_its_calls_and_spends_nothing() {
    on_virtual_clock(async |fixture| {
        let ([node], _) = fixture.nodes_at(ROUND_TRIP);
        let live = request([claim(&Arc::new(rate("a", 5, 60_000)), 1)]);
        let deferred = Arc::new(BudgetRequest { timing: Timing::Deferred, ..live.clone() });
        let options =
            WaitOptions { arrived: START, max_wait: FOREVER, max_queue: 9, generation: 0 };
        let calls = (0..5).map(|_| node.admission.admit(&deferred, options));
        let reload = async {
            sleep(ROUND_TRIP * 3 / 4).await;
            node.admission.replan();
        };
        let (outcomes, ()) = tokio::join!(futures_util::future::join_all(calls), reload);
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(AdmitError::Replan))));
        sleep(SECOND).await;
        assert_eq!(node.spend_all(&live).await, 5);
    });
}

#[test]
fn after_a_pause_a_batch_has_one_probe_and_calls_that_cannot_wait_are_refused() {
    on_virtual_clock(async |fixture| {
        let ([node], _) = fixture.nodes_at(ROUND_TRIP);
        let limit = Arc::new(rate("a", 50, 2000));
        let [request, all_at_once] = [1, 50].map(|cost| request([claim(&limit, cost)]));
        node.call(&all_at_once, FOREVER).await.unwrap();
        let mut calls = JoinSet::new();
        for _ in 0..20 {
            let (node, request) = (node.clone(), request.clone());
            calls.spawn(async move { node.admit(&request, FOREVER).await });
        }
        let hurried = node.queue("hurried", &request, 3 * SECOND).await;
        sleep(millis(100)).await;

        let backoff = Backoff { first: SECOND, max: SECOND };
        let throttle =
            Throttle { wait: 5 * SECOND, backoff, exhausted: false, hold: false, jitter: 0.0 };
        let update = PauseUpdate::Throttle(throttle, None);
        node.admission.update_pause(&api().pause(account("a")), update).await.unwrap();
        assert_eq!(hurried.await.unwrap().unwrap_err().reason, Reason::Paused);
        assert!(node.elapsed() < millis(200));

        let _probe = calls.join_next().await;
        assert!(node.elapsed() > 5 * SECOND);
        sleep(SECOND / 2).await;
        assert!(calls.try_join_next().is_none());
    });
}
