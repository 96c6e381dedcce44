//! The queue by itself, with a table of units left in place of a store.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use super::{BatchBlocks, Queue, WaiterId};
use crate::budget::turns::{Participant, Turns};
use crate::budget::{Availability, LimitStatus, PauseBlock, PauseReason, Resource, Wait};
use crate::model::{Amount, BudgetRequest, Claim, Priority, Scope, Time};
use crate::testing::{START, account, api, claim, rate, request, seeded};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Rig {
    queue: Queue<u64>,
    /// A resource that is not listed has no end of units. A pause with none left blocks.
    left: HashMap<Resource, i64>,
    /// The wait of every block. `None` for "until another call ends".
    wait: Option<Duration>,
    joined: u64,
    served: Vec<u64>,
    takes: u64,
}

fn limit(name: &str, scope: &Scope) -> Resource {
    Resource::Limit(name.into(), scope.clone())
}

fn shared(name: &str) -> Resource {
    limit(name, &Scope::PROVIDER)
}

fn nth(number: usize) -> Scope {
    account(&number.to_string())
}

/// A call that costs one unit of each of `limits`.
fn call(caller: usize, account: usize, limits: &[Resource]) -> BudgetRequest {
    let claims = limits.iter().map(|resource| {
        let Resource::Limit(name, scope) = resource else { panic!("not a limit") };
        Claim { key: api().budget(name, scope.clone()), ..claim(&Arc::new(rate(name, 1, 1)), 1) }
    });
    BudgetRequest {
        caller: caller.to_string().into(),
        pause_scopes: [Scope::PROVIDER, nth(account)].into_iter().collect(),
        ..request(claims)
    }
}

impl Rig {
    fn join(&mut self, request: BudgetRequest, deadline: Time) -> WaiterId {
        let id = WaiterId { arrived: START, serial: self.joined };
        self.joined += 1;
        self.queue.push(id, Arc::new(request), deadline, id.serial);
        id
    }

    fn set(&mut self, resource: &Resource, units: i64) {
        self.left.insert(resource.clone(), units);
        self.queue.unblock(resource);
    }

    fn take(&mut self, request: &BudgetRequest) -> Availability {
        self.takes += 1;
        let wait = self.wait.map_or(Wait::Unknown(None), Wait::AtLeast);
        let lacks = |resource, cost| self.left.get(&resource).is_some_and(|left| *left < cost);
        let limits = request.claims.iter().map(|claim| {
            let wait = lacks(Resource::limit(claim), claim.cost.floor() as i64).then_some(wait);
            LimitStatus { remaining: Amount::ZERO, reset: Duration::ZERO, wait, observed: false }
        });
        let pauses = request.pause_scopes.iter().enumerate().filter_map(|(index, scope)| {
            let block = PauseBlock { reason: PauseReason::Throttled, wait };
            lacks(Resource::Pause(scope.clone()), 1).then_some((index, block))
        });
        let availability = Availability { limits: limits.collect(), pauses: pauses.collect() };
        for claim in request.claims.iter().filter(|_| availability.is_clear(request)) {
            let left = self.left.entry(Resource::limit(claim));
            left.and_modify(|left| *left -= claim.cost.floor() as i64);
        }
        availability
    }

    /// Until every call has gone, is blocked, or is behind one that is.
    fn serve(&mut self, batch_size: usize) {
        loop {
            let (batch, mut blocks) =
                (self.queue.next_batch(batch_size, START), BatchBlocks::default());
            if batch.is_empty() {
                return;
            }
            for candidate in batch {
                let Some(request) = blocks.request_for(&candidate.request) else { continue };
                let availability = self.take(&request);
                if availability.is_clear(&request) {
                    self.served.extend(self.queue.take_turn(&candidate));
                } else {
                    blocks.add(&request, &availability);
                    self.queue.mark_blocked(&candidate, &availability, START, START);
                }
            }
        }
    }
}

/// `play` queues a call for each of so many accounts, and gets them all out of the queue. With ten
/// times the accounts, neither the queue's work nor the store's may grow by much for each call.
fn assert_flat_cost(play: impl Fn(&mut Rig, usize, usize)) {
    for batch_size in [1, 32] {
        let [few, many] = [100, 1000].map(|accounts| {
            let mut rig = Rig::default();
            play(&mut rig, accounts, batch_size);
            assert!(rig.queue.is_empty());
            [rig.queue.work(), rig.takes].map(|count| count as f64 / rig.joined as f64)
        });
        let is_flat = (0..2).all(|at| many[at] <= 1.5 * few[at]);
        assert!(is_flat, "in batches of {batch_size}, [work, takes] grew from {few:?} to {many:?}");
    }
}

/// The calls join while all of `scarce` are spent, and those then give one unit at a time, in turn.
fn assert_flat_turns(scarce: &[Resource], request: impl Fn(usize) -> BudgetRequest) {
    assert_flat_cost(|rig, accounts, batch_size| {
        scarce.iter().for_each(|resource| rig.set(resource, 0));
        for account in 0..accounts {
            rig.join(request(account), Time::NEVER);
            rig.serve(batch_size);
        }
        for resource in scarce.iter().cycle().take(accounts * scarce.len()) {
            rig.set(resource, 1);
            rig.serve(batch_size);
        }
    });
}

#[test]
fn a_turn_at_a_shared_limit_costs_the_same_however_many_accounts_or_callers_wait() {
    let all = [shared("all")];
    assert_flat_turns(&all, |account| call(0, account, &all));
    assert_flat_turns(&all, |account| call(account, account, &all));
    assert_flat_turns(&all, |account| BudgetRequest {
        priority: Priority::ALL[account % 3],
        ..call(account % 7, account, &[shared("all"), limit("own", &nth(account))])
    });
}

#[test]
fn a_turn_costs_the_same_when_several_shared_limits_block_in_turn() {
    let both = [shared("a"), shared("b")];
    assert_flat_turns(&both, |account| call(account % 2, account, &both));
    assert_flat_turns(&both, |account| call(account, account, &both));

    let by_caller = [0, 1, 2].map(|caller| limit("caller", &nth(caller)));
    assert_flat_turns(&by_caller, |account| {
        call(account % 3, account, &by_caller[account % 3..][..1])
    });
    assert_flat_turns(&[&by_caller[..], &both[..1]].concat(), |account| {
        call(account % 3, account, &[shared("a"), by_caller[account % 3].clone()])
    });
}

#[test]
fn a_turn_costs_the_same_however_many_accounts_are_at_their_own_limit_or_paused() {
    assert_flat_cost(|rig, accounts, batch_size| {
        let own = |account| match account % 2 {
            0 => limit("own", &nth(account)),
            _ => Resource::Pause(nth(account)),
        };
        for account in (0..accounts).chain(0..accounts) {
            rig.set(&own(account), 0);
            let limits = [shared("all"), limit("own", &nth(account))];
            rig.join(call(account % 3, account, &limits), Time::NEVER);
            rig.serve(batch_size);
        }
        for account in 0..accounts {
            rig.queue.pause_changed(&Resource::Pause(Scope::PROVIDER));
            rig.set(&own(account), 2);
            for _ in 0..2 {
                rig.set(&shared("all"), 1);
                rig.serve(batch_size);
            }
        }
    });
}

#[test]
fn leaving_and_deadlines_cost_the_same_however_many_accounts_wait() {
    assert_flat_cost(|rig, accounts, batch_size| {
        rig.set(&shared("all"), 0);
        let deadline = |account: usize| START + Duration::from_millis(account as u64);
        let join = |account| rig.join(call(0, account, &[shared("all")]), deadline(account));
        let ids: Vec<_> = (0..accounts).map(join).collect();
        for (account, id) in ids.into_iter().enumerate() {
            rig.serve(batch_size);
            assert_eq!(rig.queue.wake_at(), deadline(account));
            match account % 2 {
                0 => assert_eq!(rig.queue.expire(deadline(account)), [id.serial]),
                _ => assert_eq!(rig.queue.remove(id), Some(id.serial)),
            }
        }
    });
}

#[test]
fn refusing_the_calls_that_a_block_dooms_costs_the_same_however_many_others_wait() {
    assert_flat_cost(|rig, accounts, batch_size| {
        rig.set(&shared("all"), 0);
        for account in 0..accounts {
            rig.join(call(0, account, &[shared("all")]), START + HOUR);
        }
        rig.serve(batch_size);
        rig.wait = Some(2 * HOUR);
        for account in 0..accounts {
            let own = [limit("own", &nth(account))];
            rig.set(&own[0], 0);
            rig.join(call(0, account, &own), START + HOUR);
            rig.serve(batch_size);
            assert_eq!(rig.queue.live(), accounts);
        }
        rig.set(&shared("all"), 0);
        rig.serve(batch_size);
    });
}

#[test]
fn an_account_at_its_own_limit_does_not_cost_its_caller_its_turns_in_batches() {
    let mut rig = Rig::default();
    let (all, own) = (shared("all"), limit("own", &nth(0)));
    for (caller, account) in [(0, 0), (0, 1), (1, 2)] {
        for _ in 0..500 {
            rig.join(
                call(caller, account, &[all.clone(), limit("own", &nth(account))]),
                Time::NEVER,
            );
        }
    }
    for _ in 0..20 {
        rig.set(&own, 1);
        rig.set(&all, 30);
        rig.serve(128);
    }
    let first_callers = rig.served.iter().filter(|serial| **serial < 1000).count();
    assert!((260..=300).contains(&first_callers), "{first_callers} of 600");
}

#[derive(Clone, Debug)]
enum Event {
    Join { caller: usize, account: usize, priority: usize, cost: i64 },
    Leave(usize),
    Give(i64),
}

fn event() -> impl Strategy<Value = Event> {
    let join = (0..4usize, 0..30usize, 0..3usize, 1..4i64).prop_map(
        |(caller, account, priority, cost)| Event::Join { caller, account, priority, cost },
    );
    prop_oneof![12 => join, 1 => (0..200usize).prop_map(Event::Leave), 1 => (0..40i64).prop_map(Event::Give)]
}

/// The same order, worked out from the rules alone by looking at every call.
fn expected_order(events: &[Event]) -> Vec<u64> {
    let (mut turns, mut waiting) = (Turns::default(), Vec::<(u64, Participant, i64)>::new());
    let (mut left, mut joined, mut served) = (0, 0, Vec::new());
    for event in events {
        match *event {
            Event::Join { caller, priority, cost, .. } => {
                let request =
                    BudgetRequest { priority: Priority::ALL[priority], ..call(caller, 0, &[]) };
                turns.join(Participant::of(&request));
                waiting.push((joined, Participant::of(&request), cost));
                joined += 1;
            }
            Event::Leave(serial) => {
                let gone = waiting.extract_if(.., |call| call.0 == serial as u64);
                gone.for_each(|(_, participant, _)| turns.leave(&participant));
            }
            Event::Give(units) => left += units,
        }
        waiting.sort_by_key(|(serial, participant, _)| (turns.rank_of(participant), *serial));
        while waiting.first().is_some_and(|(_, _, cost)| *cost <= left) {
            let (serial, participant, cost) = waiting.remove(0);
            served.push(serial);
            left -= cost;
            turns.take_turn(&participant);
            turns.leave(&participant);
            waiting.sort_by_key(|(serial, participant, _)| (turns.rank_of(participant), *serial));
        }
    }
    served
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn at_one_limit_calls_go_in_turn_whatever_the_size_of_a_batch(
        events in vec(event(), 1..200),
        batch_size in prop_oneof![Just(1), 2..8usize],
    ) {
        let (mut rig, all) = (Rig::default(), shared("all"));
        rig.set(&all, 0);
        for event in &events {
            match *event {
                Event::Join { caller, account, priority, cost } => {
                    let mut request = call(caller, account, std::slice::from_ref(&all));
                    (request.priority, request.claims[0].cost) = (Priority::ALL[priority], Amount::whole(cost));
                    rig.join(request, Time::NEVER);
                }
                Event::Leave(serial) => {
                    rig.queue.remove(WaiterId { arrived: START, serial: serial as u64 });
                }
                Event::Give(units) => rig.set(&all, rig.left[&all] + units),
            }
            rig.serve(batch_size);
        }
        prop_assert_eq!(rig.served, expected_order(&events));
    }

    #[test]
    fn no_call_is_left_waiting_once_all_that_it_needs_has_room(
        calls in vec((0..3usize, 0..40usize, 0..3usize, 0..8usize), 1..150),
        changes in vec((0..48usize, 0..4i64), 0..80),
        batch_size in prop_oneof![Just(1), 2..40usize],
    ) {
        let wide = [shared("a"), shared("b"), Resource::Pause(Scope::PROVIDER)];
        let own = (0..40).map(|account| limit("own", &nth(account)));
        let resources: Vec<_> = wide.iter().cycle().take(8).cloned().chain(own).collect();
        let mut rig = Rig::default();
        resources.iter().for_each(|resource| rig.set(resource, 0));
        for (caller, account, priority, needed) in calls {
            let limits = [shared("a"), shared("b"), limit("own", &nth(account))].into_iter().enumerate();
            let limits: Vec<_> = limits.filter(|(at, _)| needed >> at & 1 == 1).map(|(_, it)| it).collect();
            let request = BudgetRequest { priority: Priority::ALL[priority], ..call(caller, account, &limits) };
            rig.join(request, Time::NEVER);
        }
        let room_for_all = (0..resources.len()).map(|at| (at, 1000));
        for (at, units) in changes.into_iter().chain(room_for_all) {
            rig.set(&resources[at], units);
            rig.serve(batch_size);
            let has_room = |it| rig.left.get(&it).is_none_or(|left| *left > 0);
            let is_free = |request: &BudgetRequest| {
                Resource::all_of(request).all(has_room) && !rig.queue.competes_with(request)
            };
            prop_assert!(!rig.queue.waiting().any(|(_, request)| is_free(request)));
        }
        prop_assert_eq!(rig.served.len() as u64, rig.joined);
    }
}
