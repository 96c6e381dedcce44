//! Estimates, without spending anything, when a number of calls could be sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Availability, LimitStatus, Participant, PauseReason, Wait};
use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Name, ReserveId, Unit};
use outpace_store::StoreResult;

use crate::admission::Admission;

/// An operator can give a pause at most ten years, so a longer one lasts until it is resumed.
const OPEN_ENDED: Duration = Duration::from_secs(3_661 * 86_400);

/// Some calls that all need the same.
#[derive(Clone)]
pub struct Calls {
    pub request: Arc<BudgetRequest>,
    pub count: f64,
}

pub struct Outlook {
    /// With the amounts that have been learned.
    pub request: Arc<BudgetRequest>,
    pub availability: Availability,
    /// For each claim, the units that the waiting calls need.
    pub waiting: Vec<f64>,
    /// How many such calls would be admitted at once. `None` if nothing bounds that.
    pub calls_now: Option<u64>,
    /// Seconds until the last call is sent. `None` if that cannot be known.
    pub last_sent: Option<f64>,
    /// How long this provider's calls have lately taken on this node.
    pub duration: Option<Duration>,
}

/// One limit, as a number of calls meets it.
struct Pacing<'a> {
    index: usize,
    claim: &'a Claim,
    status: &'a LimitStatus,
    /// What one call takes.
    cost: f64,
    /// The calls to send, with those that go before or between them.
    calls: f64,
    /// The units that are left once the waiting calls have had what they can take.
    free: f64,
    /// For a concurrency limit, how long its calls take, if that is known.
    window: Option<Duration>,
}

/// The units of one budget that waiting calls need.
struct Queued {
    /// Those of the same caller, which go first.
    own: f64,
    all: f64,
    /// Those that would be spent before the last of the wanted calls has had its turn.
    ahead: f64,
}

impl Admission {
    /// The live calls that wait on this node for one of the request's limits.
    pub fn waiting_for(&self, request: &Arc<BudgetRequest>) -> Vec<Calls> {
        let waiting = self.live_requests(&self.as_known(request));
        waiting.into_iter().map(|request| Calls { request, count: 1.0 }).collect()
    }
    /// The calls of `wanted` go after the calls that `wait`, or take turns with them. With `is_last`, they
    /// go after all of those. None goes within `not_before`.
    pub async fn outlook(
        &self,
        wanted: &Calls,
        (wait, is_last): (&[Calls], bool),
        not_before: Duration,
    ) -> StoreResult<Outlook> {
        let (request, availability) =
            (self.as_known(&wanted.request), self.peek(&wanted.request).await?);
        // Routes differ in speed, so a concurrency limit goes by the calls that it has had.
        let usual = |limit: Option<&Name>| self.usual_duration(&request.partition, limit);
        let (mut duration, mut waiting, mut paced) = (usual(None), Vec::new(), Vec::new());
        for (index, (claim, status)) in request.claims.iter().zip(&availability.limits).enumerate()
        {
            let Queued { own, all, ahead } = units_waiting(claim, wanted, wait);
            let is_concurrency = claim.limit.kind == Kind::Concurrency;
            let window =
                if is_concurrency { usual(Some(&claim.key.limit)) } else { claim.limit.window() };
            duration = if is_concurrency { window.or(duration) } else { duration };
            let timed = duration.filter(|_| claim.limit.unit == Unit::Seconds);
            let cost = timed.map_or(claim.cost.as_f64(), |it| it.as_secs_f64());
            waiting.push(all);
            if claim.limit.enforce && !claim.limit.is_open() && cost > 0.0 {
                let calls = wanted.count + (if is_last { all } else { ahead } / cost).ceil();
                let left = claim.limit.amount_left(status.remaining).as_f64();
                let free =
                    (left - all).max(self.left_of_reserve(&request, index).await?.min(left) - own);
                paced.push(Pacing { index, claim, status, cost, calls, free, window });
            }
        }
        let is_paused = !availability.pauses.is_empty();
        let calls_now = paced.iter().map(Pacing::calls_now).chain(is_paused.then_some(0)).min();

        let pauses = availability.pauses.iter().map(|(_, pause)| match pause.reason {
            PauseReason::Exhausted => OPEN_ENDED,
            _ => pause.wait.minimum(),
        });
        let start = pauses.fold(not_before, Duration::max);
        let mut last_sent = (start < OPEN_ENDED).then_some(start.as_secs_f64());
        for limit in paced.iter().filter(|it| (it.calls_now() as f64) < wanted.count) {
            let rest = |calls| {
                paced
                    .iter()
                    .filter(|it| it.index != limit.index)
                    .filter_map(|it| it.time_when_unspent(calls))
                    .fold(0.0, f64::max)
            };
            let time = limit.time(self, &request, start.as_secs_f64(), rest).await?;
            last_sent = last_sent.zip(time).map(|(one, other)| one.max(other));
        }
        Ok(Outlook { request, availability, waiting, calls_now, last_sent, duration })
    }

    /// What is left of the caller's reserve under the claim at `index`, which no other caller can take.
    async fn left_of_reserve(&self, request: &BudgetRequest, index: usize) -> StoreResult<f64> {
        if request.claims[index].reserve_id == ReserveId::SHARED {
            return Ok(0.0);
        }
        let mut confined = request.clone();
        confined.claims[index].headroom = request.claims[index].limit.capacity;
        let availability = self.store().peek(&confined).await?;
        Ok(availability.limits.get(index).map_or(0.0, |it| it.remaining.as_f64()))
    }
}

fn units_waiting(claim: &Claim, wanted: &Calls, wait: &[Calls]) -> Queued {
    let mut by_participant = HashMap::<_, (f64, f64)>::new();
    for Calls { request, count } in wait {
        let same = request.claims.iter().find(|it| it.key == claim.key);
        let (calls, units) = by_participant.entry(Participant::of(request)).or_default();
        if let Some(same) = same {
            (*calls, *units) = (*calls + count, *units + count * same.cost.as_f64());
        }
    }
    let (own_calls, own_units) =
        by_participant.remove(&Participant::of(&wanted.request)).unwrap_or_default();
    let others = by_participant.iter().filter(|(_, (calls, _))| *calls > 0.0);
    let (reserve, shared) =
        (claim.limit.reserve_of(claim.reserve_id).as_f64(), claim.limit.shared().as_f64());
    let mut queued = Queued { own: own_units, all: own_units, ahead: own_units };
    for (other, (calls, units)) in others {
        // They take turns at the shared part, and the caller has its reserve beside that.
        let ratio = other.turns_for_each_of(wanted.request.priority);
        let turns =
            (own_calls + wanted.count) * ratio * shared / (reserve * (1.0 + ratio) + shared);
        queued.all += units;
        queued.ahead += units * (turns / calls).min(1.0);
    }
    queued
}

impl Pacing<'_> {
    fn left(&self) -> f64 {
        self.claim.limit.amount_left(self.status.remaining).as_f64()
    }

    /// How many calls the limit has room for when nothing is spent.
    fn capacity(&self) -> f64 {
        (self.claim.ceiling().min(self.claim.limit.amount()).as_f64() / self.cost + 1e-9)
            .floor()
            .max(1.0)
    }

    fn calls_now(&self) -> u64 {
        let fitting = (self.free / self.cost + 1e-9) as u64;
        match self.claim.limit.kind {
            _ if self.status.wait.is_some() => 0,
            Kind::Rate { spread: true, .. } => fitting.min(1),
            _ => fitting,
        }
    }

    /// The seconds until the last of `calls` is sent, if the limit starts unspent.
    fn time_when_unspent(&self, calls: f64) -> Option<f64> {
        let (limit, capacity) = (&self.claim.limit, self.capacity());
        let window = self.window?.as_secs_f64();
        let per_call = window * self.cost / limit.amount().as_f64();
        Some(match limit.kind {
            Kind::Rate { spread: true, .. } => (calls - 1.0) * per_call.max(window / capacity),
            Kind::Bucket { .. } => (calls - capacity).max(0.0) * per_call,
            _ => ((calls / capacity).ceil() - 1.0).max(0.0) * window,
        })
    }

    /// The seconds until the last call is sent. `rest` is how long the other limits need for a number of
    /// calls, which matters for those that this limit lets go together at the end.
    async fn time(
        &self,
        admission: &Admission,
        request: &BudgetRequest,
        start: f64,
        rest: impl Fn(f64) -> f64,
    ) -> StoreResult<Option<f64>> {
        let (limit, calls, capacity) = (&self.claim.limit, self.calls, self.capacity());
        let fitting = (self.left() / self.cost + 1e-9).floor();
        let first = self.status.wait.map_or(0.0, |wait| wait.minimum().as_secs_f64()).max(start);
        if calls <= fitting && !matches!(limit.kind, Kind::Rate { spread: true, .. }) {
            return Ok(Some(first));
        }
        let Some(unspent) = self.time_when_unspent(calls) else { return Ok(None) };
        let window = self.window.unwrap_or_default().as_secs_f64();
        let in_last_window = |calls: f64| (calls - 1.0) % capacity + 1.0;
        Ok(Some(match limit.kind {
            Kind::Rate { spread: true, .. } => first + unspent,
            Kind::Bucket { .. } => {
                let lacking = calls * self.cost - self.left();
                (lacking * window / limit.amount().as_f64()).max(start + unspent)
            }
            Kind::Quota(_) => {
                // Periods that end before the start go unused, and the one that it falls in is whole.
                let reset = self.status.reset.as_secs_f64();
                let (first_whole, over) = match start - reset {
                    ..=0.0 => (reset, calls - fitting),
                    late => (reset + (late / window).floor() * window, calls),
                };
                (first_whole + ((over / capacity).ceil() - 1.0) * window).max(start)
                    + rest(in_last_window(over))
            }
            // The calls in flight are on average half done.
            Kind::Concurrency if fitting < in_last_window(calls) => {
                start.max(window / 2.0) + unspent
            }
            Kind::Concurrency => start + unspent,
            // What is spent comes back in the same order in every window, so the last call goes whole
            // windows after the moment at which there is room for all of the last window's calls.
            Kind::Rate { .. } => {
                let (last, mut larger) = (in_last_window(calls), request.clone());
                larger.claims[self.index].cost =
                    Amount::from_f64(last * self.cost).min(self.claim.ceiling());
                let status = admission.store().peek(&larger).await?.limits.get(self.index).copied();
                let room =
                    status.and_then(|it| it.wait).map_or(0.0, |it| Wait::minimum(it).as_secs_f64());
                unspent + room.max(start + rest(last))
            }
        }))
    }
}
