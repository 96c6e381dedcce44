//! The same random operations get the same outcomes from both stores, which holds the Lua to the Rust.

use outpace_core::budget::Ends;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::budget::{Availability, Observation, PauseUpdate, Throttle, Wait};
use outpace_core::model::{
    Amount, BudgetRequest, Calendar, Claim, Kind, Limit, Period, ReserveId, Scope, Time,
};
use outpace_core::testing::{MARGIN, account, claim_of, millis, observed, request, seeded};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::{Call, Rig, Server, throttle};

/// Only the last two are listed, so only they are exempt from `max_scopes`.
const ACCOUNTS: [&str; 6] = ["a", "b", "c", "d", "listed-1", "listed-2"];
const LIMIT_NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Debug)]
enum Operation {
    Take(Want),
    Advance(u64),
    /// The provider counted a call this many milliseconds after its admission.
    Counted(Index, u64),
    /// Ends a call, at this cost.
    Settle(Index, i64),
    Observe(Index, i64, u64),
    /// A call is sent only now, perhaps after a reload.
    Sent(Index),
    /// A call looks at its limits again, perhaps after a reload.
    Look(Index),
    ClearCount(Index),
    Throttle(Option<Index>, Throttle),
    Answered(Index),
    Lost(Index),
    PauseUpdate(PauseUpdate),
    /// A reload gives a limit another kind or window, and other amounts.
    Replace(Index, Box<Limit>),
    /// A reload gives a limit another amount only.
    Resize(Index, i64),
}

/// One store, with the policy and the calls so far.
struct Side {
    rig: Rig,
    limits: Vec<Arc<Limit>>,
    max_scopes: usize,
    calls: Vec<Call>,
}

#[derive(Clone, Debug)]
struct Want {
    account: &'static str,
    has_reserve: bool,
    headroom: i64,
    /// For each limit; zero if the call does not need it.
    costs: [i64; 3],
}

fn limit() -> impl Strategy<Value = Limit> {
    let kind = prop_oneof![
        3 => (200..20_000u64, prop::bool::weighted(0.2))
            .prop_map(|(window, spread)| Kind::Rate { window: millis(window), spread }),
        2 => (1..9i64, 300..9000u64)
            .prop_map(|(refill, per)| Kind::Bucket { refill: Amount::whole(refill), per: millis(per) }),
        1 => Just(Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC })),
        1 => Just(Kind::Concurrency),
    ];
    (kind, 5..12i64, 0..3i64, any::<bool>()).prop_map(|(kind, capacity, reserve, observe)| {
        let mut limit = Limit::new("", kind, Amount::whole(capacity));
        limit
            .reserves
            .extend((reserve > 0).then(|| (ReserveId::of("orders"), Amount::whole(reserve))));
        if observe && limit.kind != Kind::Concurrency { observed(limit) } else { limit }
    })
}

fn named(limit: &Limit, index: usize) -> Arc<Limit> {
    Arc::new(Limit { name: LIMIT_NAMES[index].into(), ..limit.clone() })
}

fn operation() -> impl Strategy<Value = Operation> {
    let (call, rarely) = (any::<Index>, || prop::bool::weighted(0.1));
    let costs = [0..3i64, 0..3i64, 0..3i64];
    let account = prop_oneof![3 => Just(ACCOUNTS[0]), 2 => prop::sample::select(&ACCOUNTS[..])];
    let want = (account, any::<bool>(), 0..2i64, costs).prop_map(
        |(account, has_reserve, headroom, costs)| Want { account, has_reserve, headroom, costs },
    );
    let reply =
        (0..1500u64, rarely(), rarely(), 0..=4u8).prop_map(|(wait, exhausted, hold, jitter)| {
            Throttle { exhausted, hold, jitter: f64::from(jitter) / 4.0, ..throttle(wait) }
        });
    let update = prop_oneof![
        Just(PauseUpdate::Retract),
        (
            any::<bool>(),
            prop::sample::select(&[Ends::Both, Ends::Operators, Ends::Providers, Ends::Neither])
        )
            .prop_map(|(force, ends)| PauseUpdate::Resume { force, ends }),
        (1..900u64)
            .prop_map(|span| PauseUpdate::Pause { span: Some(millis(span)), reason: "why".into() }),
    ];
    prop_oneof![
        30 => want.prop_map(Operation::Take),
        12 => prop_oneof![4 => 1..300u64, 4 => 300..2000u64, 1 => 2000..15_000u64].prop_map(Operation::Advance),
        10 => (call(), 0..400u64).prop_map(|(call, after)| Operation::Counted(call, after)),
        8 => (call(), 0..5i64).prop_map(|(call, cost)| Operation::Settle(call, cost)),
        1 => Just(Operation::Advance(300_000)),
        3 => call().prop_map(Operation::Sent),
        2 => call().prop_map(Operation::Look),
        1 => any::<Index>().prop_map(Operation::ClearCount),
        8 => (call(), 0..12i64, prop_oneof![100..4000u64, Just(900_000)]).prop_map(|(call, left, lasts)| Operation::Observe(call, left, lasts)),
        1 => (prop::option::of(call()), reply).prop_map(|(call, reply)| Operation::Throttle(call, reply)),
        5 => call().prop_map(Operation::Answered),
        1 => call().prop_map(Operation::Lost),
        1 => update.prop_map(Operation::PauseUpdate),
        3 => (any::<Index>(), limit()).prop_map(|(index, limit)| Operation::Replace(index, Box::new(limit))),
        2 => (any::<Index>(), 2..12i64).prop_map(|(index, amount)| Operation::Resize(index, amount)),
    ]
}

impl Want {
    fn request(&self, limits: &[Arc<Limit>], max_scopes: usize) -> BudgetRequest {
        let needed = limits.iter().zip(self.costs).filter(|(_, cost)| *cost > 0);
        let claims = needed.map(|(limit, cost)| {
            let reserve = limit.reserves.first().filter(|_| self.has_reserve);
            Claim {
                listed: self.account.starts_with("listed"),
                reserve_id: reserve.map_or(ReserveId::SHARED, |own| own.0),
                headroom: Amount::whole(self.headroom),
                ..claim_of(self.account, limit, cost)
            }
        });
        BudgetRequest { max_scopes, ..request(claims) }
    }
}

/// Only a shared store's slots can expire, which gives their waits an end.
fn without_leases(mut availability: Availability, request: &BudgetRequest) -> Availability {
    for (status, claim) in availability.limits.iter_mut().zip(&request.claims) {
        if claim.limit.kind == Kind::Concurrency {
            status.wait = status.wait.map(|_| Wait::Unknown(None));
        }
    }
    availability
}

/// Returns all that the store said.
fn apply(side: &mut Side, operation: &Operation) -> String {
    let Side { rig, limits, max_scopes, calls } = side;
    let (now, count) = (rig.now, calls.len());
    let recovery = |index: &Index| {
        let recoveries: Vec<_> =
            calls.iter().flat_map(|call| &call.grant.recoveries).rev().take(2).collect();
        (!recoveries.is_empty()).then(|| index.get(&recoveries).1)
    };
    let update = match operation {
        Operation::Throttle(call, reply) => {
            Some(PauseUpdate::Throttle(*reply, call.as_ref().and_then(recovery)))
        }
        Operation::Answered(call) => {
            recovery(call).map(|recovery| PauseUpdate::Answered { recovery, ramp: millis(3000) })
        }
        Operation::Lost(call) => recovery(call).map(PauseUpdate::Lost),
        Operation::PauseUpdate(update) => Some(update.clone()),
        _ => None,
    };
    if let Some(update) = update {
        let mut state = rig.update_pause(update);
        // What has run out may be forgotten at any time.
        state.ramp.take_if(|ramp| ramp.until <= now);
        state.operator.take_if(|pause| pause.until <= now);
        return format!("{state:?}");
    }
    let recent = |index: &Index| count - 1 - index.index(count.min(6));
    match operation {
        Operation::Take(want) => {
            let request = want.request(limits, *max_scopes);
            let (before, call) = (without_leases(rig.peek(&request), &request), rig.take(&request));
            let grant = call.as_ref().map(|call| &call.grant);
            let grant = grant.map(|grant| {
                (grant.at, &grant.charges, &grant.recoveries, &grant.availability, grant.overflowed)
            });
            let said = format!("{before:?} {grant:?}");
            calls.extend(call);
            return said;
        }
        Operation::Advance(span) => rig.advance(millis(*span)),
        Operation::Replace(index, limit) => {
            let index = index.index(limits.len());
            limits[index] = named(limit, index);
            rig.reload(limits);
        }
        Operation::Resize(index, amount) => {
            Arc::make_mut(index.get_mut::<Arc<Limit>>(limits)).capacity = Amount::whole(*amount);
            rig.reload(limits);
        }
        Operation::ClearCount(index) => {
            rig.clear_provider_count(index.get::<Arc<Limit>>(limits), account("a"))
        }
        // Past `max_scopes`, the stores may differ in which meter an outdated claim looks at.
        Operation::Look(call) if count > 0 && *max_scopes > ACCOUNTS.len() => {
            rig.peek(&calls[recent(call)].request);
        }
        Operation::Sent(call) if count > 0 => {
            rig.revise(&mut calls[recent(call)], |claim, correction| {
                correction.counted_by = Some(now + MARGIN);
                correction.to.end = claim.limit.end_of((now + MARGIN).into());
            })
        }
        Operation::Counted(call, after) if count > 0 => {
            let call = &mut calls[recent(call)];
            let counted = call.grant.at + millis(*after);
            rig.revise(call, |claim, correction| {
                correction.to.end = correction.to.end.min(claim.limit.end_of(counted.into()))
            });
        }
        Operation::Settle(call, cost) if count > 0 => rig.settle(&mut calls[recent(call)], *cost),
        Operation::Observe(call, left, lasts) if count > 0 => {
            let call = &mut calls[recent(call)];
            let (remaining, lasts, admitted) =
                (Amount::whole(*left), millis(*lasts), call.grant.at);
            let resets_at = if left % 2 == 0 { Time::ZERO } else { admitted + lasts };
            let reset_stated = left % 4 != 0;
            let seen = Observation {
                remaining,
                lasts,
                reset_stated,
                resets_at,
                dated: admitted,
                admitted,
            };
            rig.revise(call, |_, correction| {
                correction.observation = correction.to.in_flight_until.take().map(|_| seen)
            });
        }
        _ => {}
    }
    let readings: Vec<_> = limits.iter().map(|limit| rig.readings(limit)).collect();
    format!("{readings:?}")
}

/// The rare paths that `operation` is about to take.
fn paths_of(side: &mut Side, operation: &Operation) -> Vec<&'static str> {
    let Side { rig, limits, calls, .. } = side;
    match operation {
        Operation::Replace(index, new) => {
            let old = index.get(limits);
            let same_kind = std::mem::discriminant(&old.kind) == std::mem::discriminant(&new.kind);
            let changes = old.shape() != new.shape() && !rig.readings(old).is_empty();
            let path = if same_kind { "a new window over spend" } else { "a new kind over spend" };
            changes.then_some(path).into_iter().collect()
        }
        Operation::Resize(index, _)
            if !rig.readings(&limits[index.index(limits.len())]).is_empty() =>
        {
            vec!["a new amount over spend"]
        }
        Operation::Settle(index, _) if !calls.is_empty() => {
            let call = &calls[calls.len() - 1 - index.index(calls.len().min(6))];
            let is_old = |claim: &Claim| {
                limits.iter().any(|limit| {
                    limit.name == claim.limit.name && limit.shape() != claim.limit.shape()
                })
            };
            let old =
                call.request.claims.iter().any(is_old).then_some("settling under an old shape");
            old.into_iter()
                .chain(call.grant.overflowed.then_some("settling in the overflow"))
                .collect()
        }
        Operation::Take(want) => {
            let needed = limits.iter().zip(want.costs).filter(|(_, cost)| *cost > 0);
            let overflows = needed.into_iter().any(|(limit, _)| {
                let (readings, own) =
                    (rig.readings(limit), claim_of(want.account, limit, 1).key.scope);
                readings.contains_key(&Scope::OVERFLOW) && !readings.contains_key(&own)
            });
            let path = if want.account.starts_with("listed") {
                "a listed scope past max_scopes"
            } else {
                "an unlisted scope past max_scopes"
            };
            overflows.then_some(path).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn both_stores_give_the_same_outcomes() {
    let (server, case, reached) = (Server::start(), Cell::new(0), RefCell::new(BTreeMap::new()));
    let max_scopes = prop_oneof![2 => 1..4usize, 1 => Just(1000)];
    proptest!(seeded(64), |(limits in vec(limit(), 1..=3), max_scopes in max_scopes, operations in vec(operation(), 1..150))| {
        let prefix = format!("case-{}", case.replace(case.get() + 1));
        let mut sides = [Rig::embedded(), server.rig(&prefix)].map(|rig| {
            let limits = limits.iter().enumerate().map(|(index, limit)| named(limit, index)).collect();
            Side { rig, limits, max_scopes, calls: Vec::new() }
        });
        for (step, operation) in operations.iter().enumerate() {
            for path in paths_of(&mut sides[0], operation) {
                *reached.borrow_mut().entry(path).or_insert(0) += 1;
            }
            let [embedded, redis] = sides.each_mut().map(|side| apply(side, operation));
            prop_assert_eq!(embedded, redis, "at step {}", step);
        }
    });
    let reached = reached.into_inner();
    println!("{reached:#?}");
    assert_eq!(reached.len(), 7, "the cases miss a path");
}
