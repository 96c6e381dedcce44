//! Reloads at any point of a call's life: while it waits, connects, is in flight, or has ended.

use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use outpace_core::model::{Amount, Calendar, Kind, Limit, Period, PolicySummary, Time};
use outpace_core::testing::{claim, millis, request, seeded};
use outpace_store::CurrentLimits;
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;

use super::{Fixture, on_virtual_clock, sleep, strategies};
use crate::{AdmitError, WaitOptions};

/// One call. Times are in milliseconds.
#[derive(Clone, Debug)]
struct Timeline {
    starts: u64,
    max_wait: u64,
    connecting: u64,
    until_head: u64,
    until_end: u64,
    /// After its end the call looks at its limits, as one that is answered from the cache does.
    until_look: u64,
    estimate: i64,
    /// `None` if the call is never sent.
    cost: Option<i64>,
}

/// Events of the same instant are judged in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// To the limit at this index.
    Reload(usize),
    Refund(i64),
    /// What the gateway said was left before it admitted a call.
    Admit(Amount),
    Spend(i64),
}

#[derive(Clone)]
struct Simulation {
    fixture: Fixture,
    current: Arc<Mutex<Arc<Limit>>>,
    events: Arc<Mutex<Vec<(Time, Event)>>>,
}

/// The least that must be counted, worked out from what the provider received and charged.
struct Ledger {
    limit: Arc<Limit>,
    now: Time,
    /// Amounts with their ends.
    spent: Vec<(f64, Time)>,
    /// What a bucket lacks.
    lacking: f64,
}

fn timeline() -> impl Strategy<Value = Timeline> {
    let delay = |most: u64| prop_oneof![Just(0), 0..=most];
    let delays = (delay(2000), delay(600), delay(1500), delay(1500), delay(1500));
    // The minute turns at 60,000.
    (55_000..63_000u64, delays, 1..4i64, proptest::option::weighted(0.9, 0..7i64)).prop_map(
        |(starts, (max_wait, connecting, until_head, until_end, until_look), estimate, cost)| {
            Timeline {
                starts,
                max_wait,
                connecting,
                until_head,
                until_end,
                until_look,
                estimate,
                cost,
            }
        },
    )
}

/// Each limit with the time at which it comes into force. The first does so at the start.
fn policies(
    limit: impl Strategy<Value = Arc<Limit>>,
) -> impl Strategy<Value = Vec<(u64, Arc<Limit>)>> {
    vec((55_000..65_000u64, limit), 2..7)
}

impl Simulation {
    async fn run(
        fixture: Fixture,
        policies: &[(u64, Arc<Limit>)],
        calls: &[Timeline],
    ) -> Simulation {
        let current = Arc::new(Mutex::new(policies[0].1.clone()));
        let simulation = Simulation { fixture, current, events: Arc::default() };
        let reloads = policies.iter().cloned().enumerate().skip(1);
        let reloads = reloads
            .map(|(index, (at, limit))| tokio::spawn(simulation.clone().reload(index, at, limit)));
        let calls = calls.iter().map(|call| tokio::spawn(simulation.clone().call(call.clone())));
        for task in reloads.chain(calls).collect::<Vec<_>>() {
            task.await.unwrap();
        }
        simulation
    }

    fn note(&self, event: Event) {
        self.events.lock().push((self.fixture.clock.now(), event));
    }

    async fn reload(self, index: usize, at: u64, limit: Arc<Limit>) {
        // The extra microseconds keep it from sharing an instant with what came before it.
        sleep(millis(at) + Duration::from_micros(100 * index as u64)).await;
        *self.current.lock() = limit.clone();
        let limits = CurrentLimits::new(move |_| Some(limit.clone()));
        self.fixture.admission.store().set_policy(PolicySummary::default(), limits);
        self.fixture.admission.replan();
        self.note(Event::Reload(index));
    }

    async fn call(self, call: Timeline) {
        sleep(millis(call.starts)).await;
        let (admission, arrived) = (&self.fixture.admission, self.fixture.clock.now());
        let (request, mut permit) = loop {
            let request = Arc::new(request([claim(&self.current.lock(), call.estimate)]));
            let max_wait = arrived + millis(call.max_wait) - self.fixture.clock.now();
            let options = WaitOptions {
                arrived,
                max_wait,
                max_queue: 1000,
                generation: admission.generation(),
            };
            match admission.admit(&request, options).await {
                Ok(permit) => break (request, permit),
                Err(AdmitError::Replan) => {}
                Err(AdmitError::Refused(_)) => return,
            }
        };
        self.note(Event::Admit(permit.availability().limits[0].remaining + request.claims[0].cost));
        sleep(millis(call.connecting)).await;
        let Some(cost) = call.cost else { return };
        let is_slot = request.claims[0].limit.kind == Kind::Concurrency;
        permit.mark_sent();
        self.note(Event::Spend(if is_slot { 0 } else { cost.min(call.estimate) }));
        sleep(millis(call.until_head)).await;
        permit.mark_replied(false);
        permit.commit();
        sleep(millis(call.until_end)).await;
        if !is_slot {
            permit.settle(0, Amount::whole(cost));
            let excess = cost - call.estimate;
            self.note(if excess < 0 { Event::Refund(-excess) } else { Event::Spend(excess) });
        }
        drop(permit);
        sleep(millis(call.until_look)).await;
        admission.peek(&request).await.unwrap();
    }
}

impl Ledger {
    fn advance(&mut self, now: Time) {
        if let Kind::Bucket { refill, per } = self.limit.kind {
            let refilled = refill.as_f64() * (now - self.now).div_duration_f64(per);
            self.lacking = (self.lacking - refilled).max(0.0);
        }
        self.spent.retain(|(_, end)| *end > now);
        self.now = now;
    }

    fn used(&self) -> f64 {
        self.lacking + self.spent.iter().map(|(amount, _)| amount).sum::<f64>()
    }

    fn spend(&mut self, amount: f64) {
        match self.limit.kind {
            Kind::Bucket { .. } => self.lacking += amount,
            Kind::Concurrency => {}
            _ => self.spent.push((amount, self.limit.end_of(self.now.into()))),
        }
    }

    fn reload(&mut self, limit: Arc<Limit>) {
        if std::mem::replace(&mut self.limit, limit).shape() != self.limit.shape() {
            let used = self.used();
            (self.spent, self.lacking) = (Vec::new(), 0.0);
            self.spend(used);
        }
    }
}

fn long_limit() -> impl Strategy<Value = Arc<Limit>> {
    let kind = prop_oneof![
        (1..4u64).prop_map(|hours| Kind::Rate { window: millis(hours * 3_600_000), spread: false }),
        prop_oneof![Just(Period::Hour), Just(Period::Day)]
            .prop_map(|period| Kind::Quota(Calendar { period, zone: TimeZone::UTC })),
    ];
    kind.prop_map(|kind| Arc::new(Limit::new("a", kind, Amount::whole(1000))))
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn no_reload_erases_spend(
        policies in policies(strategies::limits(false).prop_map(|limits| limits[0].clone())),
        calls in vec(timeline(), 1..50),
    ) {
        let simulation = on_virtual_clock(async |fixture| Simulation::run(fixture, &policies, &calls).await);
        let mut events = simulation.events.lock().clone();
        events.sort();
        let limit = policies[0].1.clone();
        let mut ledger = Ledger { limit, now: Time::ZERO, spent: Vec::new(), lacking: 0.0 };
        for &(at, event) in &events {
            ledger.advance(at);
            match event {
                Event::Reload(index) => ledger.reload(policies[index].1.clone()),
                // A provider puts a refund back into its bucket. Other kinds never had it entered.
                Event::Refund(amount) => ledger.lacking = (ledger.lacking - amount as f64).max(0.0),
                Event::Spend(amount) => ledger.spend(amount as f64),
                Event::Admit(left) => {
                    let room = ledger.limit.capacity.as_f64() - ledger.used();
                    prop_assert!(left.as_f64() <= room + 1e-3, "{left} of {room} at {at:?} in {events:#?}");
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn reloads_between_long_windows_leave_exactly_what_the_calls_cost(
        policies in policies(long_limit()),
        mut calls in vec(timeline(), 1..50),
    ) {
        // A refund to a call that was sent only after a reload may be dropped.
        calls.iter_mut().filter(|call| call.cost < Some(call.estimate) && call.cost.is_some()).for_each(|call| call.connecting = 0);
        let left = on_virtual_clock(async |fixture| {
            let simulation = Simulation::run(fixture, &policies, &calls).await;
            let request = request([claim(&simulation.current.lock(), 1)]);
            simulation.fixture.admission.peek(&request).await.unwrap().limits[0].remaining
        });
        prop_assert_eq!(left, Amount::whole(1000 - calls.iter().filter_map(|call| call.cost).sum::<i64>()));
    }
}
