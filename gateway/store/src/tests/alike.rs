//! The same random operations get the same verdicts from both stores.

use std::cell::Cell;
use std::sync::Arc;

use jiff::tz::TimeZone;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::{Call, Rig, Server, throttle};
use outpace_core::budget::{Availability, Observation, PauseUpdate, Throttle, Wait};
use outpace_core::model::{
    Amount, BudgetRequest, Calendar, Claim, Kind, Limit, Period, ReserveId, Time,
};
use outpace_core::testing::{account, claim, millis, observed, request, seeded};

#[derive(Clone, Debug)]
enum Operation {
    Take(Want),
    Recovery(u64),
    /// The provider counted a call this many milliseconds after its admission.
    Counted(Index, u64),
    /// Ends a call, at this cost.
    Settle(Index, i64),
    Observe(Index, i64, u64),
    Throttle(Option<Index>, Throttle),
    Answered(Index),
    Lost(Index),
    PauseUpdate(PauseUpdate),
}

#[derive(Clone, Debug)]
struct Want {
    account: &'static str,
    has_reserve: bool,
    headroom: i64,
    /// For each limit; zero if the call does not need it.
    costs: [i64; 3],
}

fn limits() -> impl Strategy<Value = Vec<Arc<Limit>>> {
    let kind = prop_oneof![
        3 => (200..20_000u64, prop::bool::weighted(0.2))
            .prop_map(|(window, spread)| Kind::Rate { window: millis(window), spread }),
        2 => (1..9i64, 300..9000u64)
            .prop_map(|(refill, per)| Kind::Bucket { refill: Amount::whole(refill), per: millis(per) }),
        1 => Just(Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC })),
        1 => Just(Kind::Concurrency),
    ];
    vec((kind, 5..12i64, 0..3i64, any::<bool>()), 1..=3).prop_map(|limits| {
        let limits = limits.into_iter().zip(["a", "b", "c"]);
        let limits = limits.map(|((kind, capacity, reserve, observe), name)| {
            let mut limit = Limit::new(name, kind, Amount::whole(capacity));
            limit
                .reserves
                .extend((reserve > 0).then(|| (ReserveId::of("orders"), Amount::whole(reserve))));
            Arc::new(if observe && limit.kind != Kind::Concurrency {
                observed(limit)
            } else {
                limit
            })
        });
        limits.collect()
    })
}

fn operation() -> impl Strategy<Value = Operation> {
    let (call, rarely) = (any::<Index>, || prop::bool::weighted(0.1));
    let costs = [0..3i64, 0..3i64, 0..3i64];
    let want = (rarely(), any::<bool>(), 0..2i64, costs).prop_map(
        |(other, has_reserve, headroom, costs)| Want {
            account: if other { "b" } else { "a" },
            has_reserve,
            headroom,
            costs,
        },
    );
    let reply =
        (0..1500u64, rarely(), rarely(), 0..=4u8).prop_map(|(wait, exhausted, hold, jitter)| {
            Throttle { exhausted, hold, jitter: f64::from(jitter) / 4.0, ..throttle(wait) }
        });
    let order = prop_oneof![
        Just(PauseUpdate::Retract),
        any::<bool>().prop_map(|force| PauseUpdate::Resume { force }),
        (1..900u64)
            .prop_map(|span| PauseUpdate::Pause { span: Some(millis(span)), reason: "why".into() }),
    ];
    prop_oneof![
        30 => want.prop_map(Operation::Take),
        12 => prop_oneof![4 => 1..300u64, 4 => 300..2000u64, 1 => 2000..15_000u64].prop_map(Operation::Recovery),
        10 => (call(), 0..400u64).prop_map(|(call, after)| Operation::Counted(call, after)),
        8 => (call(), 0..5i64).prop_map(|(call, cost)| Operation::Settle(call, cost)),
        5 => (call(), 0..12i64, 100..4000u64).prop_map(|(call, left, lasts)| Operation::Observe(call, left, lasts)),
        1 => (prop::option::of(call()), reply).prop_map(|(call, reply)| Operation::Throttle(call, reply)),
        5 => call().prop_map(Operation::Answered),
        1 => call().prop_map(Operation::Lost),
        1 => order.prop_map(Operation::PauseUpdate),
    ]
}

impl Want {
    fn request(&self, limits: &[Arc<Limit>]) -> BudgetRequest {
        let needed = limits.iter().zip(self.costs).filter(|(_, cost)| *cost > 0);
        request(needed.map(|(limit, cost)| {
            Claim {
                key: outpace_core::testing::api().budget(&limit.name, account(self.account)),
                reserve_id: limit
                    .reserves
                    .first()
                    .filter(|_| self.has_reserve)
                    .map_or(ReserveId::SHARED, |own| own.0),
                headroom: Amount::whole(self.headroom),
                ..claim(limit, cost)
            }
        }))
    }
}

/// Only a shared store's slots can lapse, which gives their waits an end.
fn without_leases(mut availability: Availability, request: &BudgetRequest) -> Availability {
    for (standing, claim) in availability.limits.iter_mut().zip(&request.claims) {
        if claim.limit.kind == Kind::Concurrency {
            standing.wait = standing.wait.map(|_| Wait::Unknown(None));
        }
    }
    availability
}

/// Returns all that the store said.
fn apply(
    rig: &mut Rig,
    limits: &[Arc<Limit>],
    calls: &mut Vec<Call>,
    operation: &Operation,
) -> String {
    let (now, count) = (rig.now, calls.len());
    let pass = |index: &Index| {
        let passes: Vec<_> =
            calls.iter().flat_map(|call| &call.grant.passes).rev().take(2).collect();
        (!passes.is_empty()).then(|| index.get(&passes).1)
    };
    let order = match operation {
        Operation::Throttle(call, reply) => {
            Some(PauseUpdate::Throttle(*reply, call.as_ref().and_then(pass)))
        }
        Operation::Answered(call) => {
            pass(call).map(|pass| PauseUpdate::Answered { pass, ramp: millis(3000) })
        }
        Operation::Lost(call) => pass(call).map(PauseUpdate::Lost),
        Operation::PauseUpdate(order) => Some(order.clone()),
        _ => None,
    };
    if let Some(order) = order {
        let mut gate = rig.order(order);
        // What has run out may be forgotten at any time.
        gate.ramp.take_if(|ramp| ramp.until <= now);
        gate.operator.take_if(|pause| pause.until <= now);
        return format!("{gate:?}");
    }
    let recent = |index: &Index| count - 1 - index.index(count.min(6));
    match operation {
        Operation::Take(want) => {
            let request = want.request(limits);
            let (before, call) = (without_leases(rig.peek(&request), &request), rig.take(&request));
            let grant = call.as_ref().map(|call| &call.grant);
            let grant =
                grant.map(|grant| (grant.at, &grant.holds, &grant.passes, &grant.availability));
            let said = format!("{before:?} {grant:?}");
            calls.extend(call);
            return said;
        }
        Operation::Recovery(span) => rig.pass(millis(*span)),
        Operation::Counted(call, after) if count > 0 => {
            let call = &mut calls[recent(call)];
            let counted = call.grant.at + millis(*after);
            rig.revise(call, |claim, change| {
                change.to.end = change.to.end.min(claim.limit.end_of(counted.into()))
            });
        }
        Operation::Settle(call, cost) if count > 0 => {
            rig.revise(&mut calls[recent(call)], |claim, change| {
                let cost =
                    Amount::whole(if claim.limit.kind == Kind::Concurrency { 0 } else { *cost });
                let debt = cost - change.from.amount();
                change.debt = (debt > Amount::ZERO).then(|| (debt, claim.limit.end_of(now.into())));
                (change.to, change.to.flight) = (change.to.reduced_to(cost), None);
            })
        }
        Operation::Observe(call, left, lasts) if count > 0 => {
            let call = &mut calls[recent(call)];
            let (remaining, lasts, admitted) =
                (Amount::whole(*left), millis(*lasts), call.grant.at);
            let resets_at = if left % 2 == 0 { Time::ZERO } else { admitted + lasts };
            let seen = Observation { remaining, lasts, resets_at, dated: admitted, admitted };
            rig.revise(call, |_, change| {
                change.observation = change.to.flight.take().map(|_| seen)
            });
        }
        _ => {}
    }
    let readings: Vec<_> = limits.iter().map(|limit| rig.reading(&claim(limit, 1))).collect();
    format!("{readings:?}")
}

#[test]
fn both_stores_give_the_same_verdicts() {
    let (server, case) = (Server::start(), Cell::new(0));
    proptest!(seeded(64), |(limits in limits(), operations in vec(operation(), 1..150))| {
        let prefix = format!("case-{}", case.replace(case.get() + 1));
        let mut sides = [Rig::embedded(), server.rig(&prefix)].map(|rig| (Vec::new(), rig));
        for (step, operation) in operations.iter().enumerate() {
            let [embedded, redis] = sides.each_mut().map(|(calls, rig)| apply(rig, &limits, calls, operation));
            prop_assert_eq!(embedded, redis, "at step {}", step);
        }
    });
}
