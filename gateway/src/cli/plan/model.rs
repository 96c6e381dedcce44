//! The gateway without its sockets: the real admission and store, on a virtual clock.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::LocalSet;

use super::tally::Tally;
use outpace_admission::{Admission, AdmitError, Permit, WaitOptions};
use outpace_clock::Clock;
use outpace_core::model::{Amount, BudgetRequest, Reason, Time};
use outpace_core::policy::{self, Provider};
use outpace_store::Embedded;

pub struct Model {
    pub clock: Clock,
    pub start: Time,
    pub tally: RefCell<Tally>,
    admission: Arc<Admission>,
}

/// Calls that are still under way when `play` ends are dropped.
pub fn simulate<T>(start: Time, play: impl AsyncFnOnce(Rc<Model>) -> T) -> std::io::Result<T> {
    let (clock, runtime) = Clock::simulated(start)?;
    let _inside = runtime.enter();
    let admission = Admission::new(Embedded::in_memory(clock.clone()), clock.clone());
    let model = Rc::new(Model { clock, start, tally: RefCell::default(), admission });
    Ok(LocalSet::new().block_on(&runtime, play(model)))
}

impl Model {
    pub fn elapsed(&self) -> Duration {
        self.clock.now() - self.start
    }

    pub async fn sleep_until(&self, elapsed: Duration) {
        if elapsed > self.elapsed() {
            self.clock.sleep_until(self.start + elapsed).await;
        }
    }

    /// Notes that more calls are due and unsent, or fewer.
    pub fn waiting(&self, change: i64) {
        self.tally.borrow_mut().wait(self.elapsed(), change);
    }

    pub async fn admit(
        &self,
        budget_request: &Arc<BudgetRequest>,
        max_wait: Duration,
        max_queue: usize,
    ) -> Result<Permit, Reason> {
        policy::fits(budget_request).map_err(|refusal| refusal.reason)?;
        let (arrived, generation) = (self.clock.now(), self.admission.generation());
        let options = WaitOptions { arrived, max_wait, max_queue, generation };
        self.admission.admit(budget_request, options).await.map_err(|denial| match denial {
            AdmitError::Refused(refused) => refused.refusal.reason,
            AdmitError::Replan => Reason::Overloaded,
        })
    }

    /// The provider answers after `duration`. `settled` has each claim's true cost, if known.
    pub async fn send(
        &self,
        mut permit: Permit,
        (provider, budget_request): (&Provider, &BudgetRequest),
        duration: Duration,
        settled: &[Amount],
    ) {
        let sent = self.elapsed();
        self.tally.borrow_mut().spend(sent, budget_request, duration, settled);
        permit.mark_sent();
        self.sleep_until(sent + duration).await;
        permit.mark_replied(provider.latency_credit);
        settled.iter().enumerate().for_each(|(at, cost)| permit.settle(at, *cost));
    }
}
