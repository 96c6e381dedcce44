use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::model::{
    Amount, BudgetRequest, Calendar, Claim, Kind, Limit, Period, Priority, ReserveId,
};
use outpace_core::testing::{claim, millis, request};
use proptest::collection::vec;
use proptest::prelude::*;

pub const CALLERS: [&str; 3] = ["orders", "export", "search"];

/// What a call needs, before it is laid against limits.
#[derive(Clone, Debug)]
pub struct CallSpec {
    pub caller: usize,
    pub priority: Priority,
    /// For each limit; zero if the call does not need it.
    pub costs: [i64; 3],
}

/// One to three limits of any kind. `shared` gives some a reserve for the first caller.
pub fn limits(shared: bool) -> impl Strategy<Value = Vec<Arc<Limit>>> {
    let kind = prop_oneof![
        (200..3000u64, any::<bool>())
            .prop_map(|(window, spread)| Kind::Rate { window: millis(window), spread }),
        (1..9i64, 300..2000u64).prop_map(|(refill, per)| Kind::Bucket {
            refill: Amount::whole(refill),
            per: millis(per)
        }),
        Just(Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC })),
        Just(Kind::Concurrency),
    ];
    vec((kind, 6..14i64, 0..3i64), 1..=3).prop_map(move |limits| {
        let limits = limits.into_iter().zip(["a", "b", "c"]);
        let limits = limits.map(|((kind, capacity, reserve), name)| {
            let mut limit = Limit::new(name, kind, Amount::whole(capacity));
            limit.reserves.extend(
                (shared && reserve > 0)
                    .then(|| (ReserveId::of(CALLERS[0]), Amount::whole(reserve))),
            );
            Arc::new(limit)
        });
        limits.collect()
    })
}

pub fn spec() -> impl Strategy<Value = CallSpec> {
    let cost = || prop_oneof![1 => Just(0), 4 => Just(1), 1 => 2..4i64];
    (0..CALLERS.len(), 0..3usize, [cost(), cost(), cost()]).prop_map(|(caller, priority, costs)| {
        CallSpec { caller, priority: Priority::ALL[priority], costs }
    })
}

impl CallSpec {
    /// Where a limit has a reserve, `low` must also leave one unit of headroom.
    pub fn request(&self, limits: &[Arc<Limit>]) -> BudgetRequest {
        let caller = CALLERS[self.caller];
        let needed = limits.iter().zip(self.costs).filter(|(_, cost)| *cost > 0);
        let claims = needed.map(|(limit, cost)| {
            let cost = if limit.kind == Kind::Concurrency { 1 } else { cost };
            let owner = limit.reserve_of(ReserveId::of(caller)) > Amount::ZERO;
            let reserve_id = if owner { ReserveId::of(caller) } else { ReserveId::SHARED };
            let headroom = self.priority == Priority::Low && !limit.reserves.is_empty();
            Claim { reserve_id, headroom: Amount::whole(headroom.into()), ..claim(limit, cost) }
        });
        BudgetRequest { caller: caller.into(), priority: self.priority, ..request(claims) }
    }
}
