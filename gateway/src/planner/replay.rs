//! Simulates an access log's calls, to show who would have waited or been refused.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Amount, BudgetRequest, Name, Refusal};
use outpace_core::policy::Call;
use tokio::task::JoinSet;

use super::log::{ImportedCall, ImportedLog};
use super::simulator::{Simulator, simulate};
use super::timeline::Timeline;

/// A shorter wait does not count. In a log, it is only the time that admission itself took.
const MIN_WAIT: Duration = Duration::from_millis(10);

pub struct Replay {
    /// Those with the most refusals come first, and then those with the most waits.
    pub callers: Vec<CallerReplay>,
    /// Calls that would wait and then be sent.
    pub waited: u64,
    pub refused: u64,
    pub timeline: Timeline,
}

/// One caller's calls to one account. `outpace plan --json` prints these fields.
#[derive(Default, serde::Serialize)]
pub struct CallerReplay {
    pub provider: Name,
    pub account: Name,
    pub caller: Name,
    pub calls: u64,
    pub logged: Outcomes,
    pub replayed: Outcomes,
    /// The refusals in the replay, by reason.
    pub reasons: BTreeMap<&'static str, u64>,
    /// The refusals in the replay, by each limit that had no room.
    pub limits: BTreeMap<Name, u64>,
}

#[derive(Default, serde::Serialize)]
pub struct Outcomes {
    pub waited: u64,
    pub refused: u64,
    pub longest_wait_seconds: f64,
}

/// Each call arrives at its logged time, with its logged cost and duration.
pub fn replay(log: &Rc<ImportedLog>) -> std::io::Result<Replay> {
    let callers = Rc::new(RefCell::new(BTreeMap::<[Name; 3], CallerReplay>::new()));
    let start = log.calls.first().map(|call| call.arrived).unwrap_or_default();
    let timeline = simulate(start, async |simulator| {
        let mut running = JoinSet::new();
        for (index, logged) in log.calls.iter().enumerate() {
            simulator.sleep_until(logged.arrived - start).await;
            let (simulator, log, callers) = (simulator.clone(), log.clone(), callers.clone());
            running.spawn_local(async move {
                let logged = &log.calls[index];
                let call = &log.kinds[logged.kind].call;
                let (waited, refusal) = replay_call(&simulator, call, logged).await;
                let names = [&call.provider.name, &call.account.text, &call.budget_request.caller];
                let mut callers = callers.borrow_mut();
                callers.entry(names.map(Name::clone)).or_default().add(logged, waited, refusal);
            });
            while running.try_join_next().is_some() {}
        }
        running.join_all().await;
        simulator.take_timeline()
    })?;
    let named = |([provider, account, caller], row): ([Name; 3], _)| CallerReplay {
        provider,
        account,
        caller,
        ..row
    };
    let mut callers: Vec<_> = callers.take().into_iter().map(named).collect();
    callers.sort_by_key(|row| Reverse((row.replayed.refused, row.replayed.waited)));
    let waited = callers.iter().map(|row| row.replayed.waited).sum();
    let refused = callers.iter().map(|row| row.replayed.refused).sum();
    Ok(Replay { callers, waited, refused, timeline })
}

/// Returns how long the call waited over all its attempts, and why it was refused, if it was.
async fn replay_call(
    simulator: &Simulator,
    call: &Call,
    logged: &ImportedCall,
) -> (Duration, Option<Refusal>) {
    let mut request = BudgetRequest::clone(&call.budget_request);
    for (index, (claim, cost)) in request.claims.iter_mut().zip(&logged.costs).enumerate() {
        match call.is_metered(index) {
            true => claim.set_estimate(cost.0),
            false => claim.cost = cost.0,
        }
    }
    let settled: Vec<Amount> = logged.costs.iter().map(|cost| cost.1).collect();
    let (request, provider, mut waited) = (Arc::new(request), &call.provider, Duration::ZERO);
    for _ in 0..logged.attempts.max(1) {
        let (began, max_wait) = (simulator.elapsed(), logged.max_wait.saturating_sub(waited));
        simulator.record_waiting(1);
        let admitted = simulator.admit(&request, max_wait, provider.max_queue).await;
        simulator.record_waiting(-1);
        waited += simulator.elapsed() - began;
        match admitted {
            Ok(permit) => {
                simulator.send(permit, provider, &request, logged.duration, &settled).await
            }
            Err(refusal) => return (waited, Some(refusal)),
        }
    }
    (waited, None)
}

impl CallerReplay {
    fn add(&mut self, logged: &ImportedCall, waited: Duration, refusal: Option<Refusal>) {
        self.calls += 1;
        self.logged.add(logged.waited, logged.refused);
        self.replayed.add(waited, refusal.is_some());
        if let Some(Refusal { reason, violated, .. }) = refusal {
            *self.reasons.entry(reason.name()).or_default() += 1;
            for limit in violated {
                *self.limits.entry(limit).or_default() += 1;
            }
        }
    }
}

impl Outcomes {
    fn add(&mut self, waited: Duration, refused: bool) {
        self.refused += u64::from(refused);
        if waited >= MIN_WAIT {
            self.waited += u64::from(!refused);
            self.longest_wait_seconds = self.longest_wait_seconds.max(waited.as_secs_f64());
        }
    }
}
