//! The gateway without its sockets: the real admission and store, on a virtual clock.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use outpace_admission::{Admission, AdmitError, Permit, WaitOptions};
use outpace_clock::Clock;
use outpace_core::learn::Statement;
use outpace_core::model::{Amount, BudgetRequest, Reason, Refusal, Time};
use outpace_core::policy::{self, Provider};
use outpace_store::{Embedded, Store};
use tokio::task::LocalSet;

use super::timeline::Timeline;

pub struct Simulator {
    clock: Clock,
    start: Time,
    timeline: RefCell<Timeline>,
    admission: Arc<Admission>,
}

/// Runs `script` on a virtual clock that begins at `start`, with nothing spent. Calls that are
/// still under way when it returns are dropped.
pub fn simulate<T>(start: Time, script: impl AsyncFnOnce(Rc<Simulator>) -> T) -> io::Result<T> {
    let (clock, runtime) = Clock::simulated(start)?;
    let _inside = runtime.enter();
    let admission = Admission::new(Embedded::in_memory(clock.clone()), clock.clone());
    let simulator = Simulator { clock, start, timeline: RefCell::default(), admission };
    Ok(LocalSet::new().block_on(&runtime, script(Rc::new(simulator))))
}

impl Simulator {
    pub fn elapsed(&self) -> Duration {
        self.clock.now() - self.start
    }

    pub fn store(&self) -> &dyn Store {
        &**self.admission.store()
    }

    /// What has been recorded so far.
    pub fn take_timeline(&self) -> Timeline {
        Timeline { start: self.start, length: self.elapsed(), ..self.timeline.take() }
    }

    /// Sleeps until `elapsed` after the start.
    pub async fn sleep_until(&self, elapsed: Duration) {
        self.clock.sleep_until(self.start + elapsed).await;
    }

    /// Records a change in the number of calls that are due and unsent.
    pub fn record_waiting(&self, change: i64) {
        self.timeline.borrow_mut().record_waiting(self.elapsed(), change);
    }

    pub async fn admit(
        &self,
        request: &Arc<BudgetRequest>,
        max_wait: Duration,
        max_queue: usize,
    ) -> Result<Box<Permit>, Refusal> {
        policy::fits(request)?;
        let (arrived, generation) = (self.clock.now(), self.admission.generation());
        let options = WaitOptions { arrived, max_wait, max_queue, generation };
        self.admission.admit(request, options).await.map_err(|error| match error {
            AdmitError::Refused(refused) => refused.refusal,
            AdmitError::Replan => Refusal::new(Reason::Overloaded, "the policy changed"),
        })
    }

    /// Sends an admitted call to a provider that replies after `duration`. `settled` has the final
    /// cost of each claim, or is empty if the estimates stand.
    pub async fn send(
        &self,
        mut permit: Box<Permit>,
        provider: &Provider,
        request: &BudgetRequest,
        duration: Duration,
        settled: &[Amount],
    ) {
        let sent = self.elapsed();
        self.timeline.borrow_mut().record_spend(sent, request, duration, settled);
        permit.mark_sent();
        self.sleep_until(sent + duration).await;
        permit.mark_replied(provider.latency_credit);
        // The simulated provider states nothing, but its replies still end a slow start.
        (0..request.claims.len())
            .for_each(|index| permit.note_statement(index, &Statement::default()));
        settled.iter().enumerate().for_each(|(index, cost)| permit.settle(index, *cost));
    }
}
