//! Admission over the embedded store, on Tokio's paused clock. `order` needs a real Redis.

mod observing;
mod order;
mod pauses;
mod promises;
mod sharing;
mod strategies;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{Admission, Denial, Permit, Terms};
use crate::model::{Ask, Clock, Refusal};
use crate::store::Embedded;
use crate::testing::START;

const FOREVER: Duration = Duration::from_secs(86_400);

/// A gateway without its sockets.
#[derive(Clone)]
struct Rig {
    admission: Arc<Admission>,
    clock: Clock,
    max_queue: usize,
    /// The calls that [`Rig::queue`] got through, with the time of each.
    served: Arc<Mutex<Vec<(String, Duration)>>>,
}

fn on_virtual_clock<T>(test: impl AsyncFnOnce(Rig) -> T) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let clock = Clock::starting_at(START);
        let admission = Admission::new(Embedded::in_memory(clock), clock);
        test(Rig { admission, clock, max_queue: 10_000, served: Arc::default() }).await
    })
}

impl Rig {
    fn elapsed(&self) -> Duration {
        self.clock.now() - START
    }

    async fn admit(&self, ask: &Ask, patience: Duration) -> Result<Permit, Refusal> {
        let (arrived, generation) = (self.clock.now(), self.admission.generation());
        let terms = Terms { arrived, patience, max_queue: self.max_queue, generation };
        self.admission.admit(&Arc::new(ask.clone()), terms).await.map_err(|denial| match denial {
            Denial::Refused(refused) => refused.refusal,
            Denial::Replan => panic!("the policy did not change"),
        })
    }

    /// A call that the provider answers at once.
    async fn call(&self, ask: &Ask, patience: Duration) -> Result<(), Refusal> {
        let mut permit = self.admit(ask, patience).await?;
        permit.handed();
        permit.replied(false);
        permit.cleared(Duration::from_secs(3));
        Ok(())
    }

    /// How many such calls can go now.
    async fn spend_all(&self, ask: &Ask) -> usize {
        let mut calls = 0;
        while self.call(ask, Duration::ZERO).await.is_ok() {
            calls += 1;
            assert!(calls < 100_000, "nothing limits this call");
        }
        calls
    }

    /// Starts a call, and returns once it has gone or is waiting.
    async fn queue(
        &self,
        name: &str,
        ask: &Ask,
        patience: Duration,
    ) -> JoinHandle<Result<(), Refusal>> {
        let (rig, name, ask) = (self.clone(), name.to_owned(), ask.clone());
        let call = tokio::spawn(async move {
            rig.call(&ask, patience).await?;
            rig.served.lock().push((name, rig.elapsed()));
            Ok(())
        });
        tokio::task::yield_now().await;
        call
    }

    async fn flood(&self, name: &str, ask: &Ask, calls: usize) {
        for _ in 0..calls {
            self.queue(name, ask, FOREVER).await;
        }
    }

    fn served(&self) -> Vec<String> {
        self.served.lock().iter().map(|(name, _)| name.clone()).collect()
    }

    fn count(&self, name: &str) -> usize {
        self.served().iter().filter(|served| *served == name).count()
    }
}
