//! The gateway without its sockets: the real admission and store, on a virtual clock.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::LocalSet;

use super::tally::Tally;
use crate::admission::{Admission, Denial, Permit, Terms};
use crate::model::{Amount, Ask, Clock, Reason, Time};
use crate::policy::{self, Provider};
use crate::store::Embedded;

pub struct Model {
    pub clock: Clock,
    pub start: Time,
    pub tally: RefCell<Tally>,
    admission: Arc<Admission>,
}

/// Calls that are still under way when `play` ends are dropped.
pub fn simulate<T>(start: Time, play: impl AsyncFnOnce(Rc<Model>) -> T) -> std::io::Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build()?;
    let _inside = runtime.enter();
    let clock = Clock::starting_at(start);
    let admission = Admission::new(Embedded::in_memory(clock), clock);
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
        ask: &Arc<Ask>,
        patience: Duration,
        max_queue: usize,
    ) -> Result<Permit, Reason> {
        policy::fits(ask).map_err(|refusal| refusal.reason)?;
        let (arrived, generation) = (self.clock.now(), self.admission.generation());
        let terms = Terms { arrived, patience, max_queue, generation };
        self.admission.admit(ask, terms).await.map_err(|denial| match denial {
            Denial::Refused(refused) => refused.refusal.reason,
            Denial::Replan => Reason::Overloaded,
        })
    }

    /// The provider answers after `duration`. `settled` has each claim's true cost, if known.
    pub async fn send(
        &self,
        mut permit: Permit,
        (provider, ask): (&Provider, &Ask),
        duration: Duration,
        settled: &[Amount],
    ) {
        let sent = self.elapsed();
        self.tally.borrow_mut().spend(sent, ask, duration, settled);
        permit.handed();
        self.sleep_until(sent + duration).await;
        permit.replied(provider.latency_credit);
        settled.iter().enumerate().for_each(|(at, cost)| permit.settle(at, *cost));
    }
}
