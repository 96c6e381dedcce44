//! Admission over the embedded store, on a virtual clock. `deferred_order` needs a real Redis.

mod batches;
mod deferred_order;
mod distant;
mod inferring;
mod limits;
mod observing;
mod pauses;
mod reloads;
mod sharing;
mod stated;
mod strategies;
mod watching;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::model::{BudgetRequest, Refusal};
use outpace_core::testing::START;
use outpace_store::Embedded;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{Admission, AdmitError, Permit, WaitOptions};

const FOREVER: Duration = Duration::from_secs(86_400);

/// A gateway without its sockets.
#[derive(Clone)]
struct Fixture {
    admission: Arc<Admission>,
    clock: Clock,
    max_queue: usize,
    /// The calls that [`Fixture::queue`] got through, with the time of each.
    served: Arc<Mutex<Vec<(String, Duration)>>>,
}

thread_local! {
static CLOCK: RefCell<Clock> = RefCell::new(Clock::stopped_at(START));
}

/// On the clock of the test that runs on this thread.
async fn sleep(span: Duration) {
    CLOCK.with_borrow(Clock::clone).sleep(span).await;
}

async fn timeout<T>(span: Duration, work: impl Future<Output = T>) -> Result<T, ()> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = sleep(span) => Err(()),
    }
}

fn on_virtual_clock<T>(test: impl AsyncFnOnce(Fixture) -> T) -> T {
    let (clock, runtime) = Clock::simulated(START).unwrap();
    CLOCK.set(clock.clone());
    runtime.block_on(async {
        let admission = Admission::new(Embedded::in_memory(clock.clone()), clock.clone());
        test(Fixture { admission, clock, max_queue: 10_000, served: Arc::default() }).await
    })
}

impl Fixture {
    fn elapsed(&self) -> Duration {
        self.clock.now() - START
    }

    async fn admit(
        &self,
        request: &BudgetRequest,
        max_wait: Duration,
    ) -> Result<Box<Permit>, Refusal> {
        let (arrived, generation) = (self.clock.now(), self.admission.generation());
        let options = WaitOptions { arrived, max_wait, max_queue: self.max_queue, generation };
        self.admission.admit(&Arc::new(request.clone()), options).await.map_err(|error| match error
        {
            AdmitError::Refused(refused) => refused.refusal,
            AdmitError::Replan => panic!("the policy did not change"),
        })
    }

    /// A call that the provider answers at once.
    async fn call(&self, request: &BudgetRequest, max_wait: Duration) -> Result<(), Refusal> {
        let mut permit = self.admit(request, max_wait).await?;
        permit.mark_sent();
        permit.mark_replied(false);
        permit.mark_not_throttled(Duration::from_secs(3));
        Ok(())
    }

    /// How many such calls can go now.
    async fn spend_all(&self, request: &BudgetRequest) -> usize {
        let mut calls = 0;
        while self.call(request, Duration::ZERO).await.is_ok() {
            calls += 1;
            assert!(calls < 100_000, "nothing limits this call");
        }
        calls
    }

    /// Starts a call, and returns once it has gone or is waiting.
    async fn queue(
        &self,
        name: &str,
        request: &BudgetRequest,
        max_wait: Duration,
    ) -> JoinHandle<Result<(), Refusal>> {
        let (fixture, name, request) = (self.clone(), name.to_owned(), request.clone());
        let call = tokio::spawn(async move {
            fixture.call(&request, max_wait).await?;
            fixture.served.lock().push((name, fixture.elapsed()));
            Ok(())
        });
        tokio::task::yield_now().await;
        call
    }

    async fn flood(&self, name: &str, request: &BudgetRequest, calls: usize) {
        for _ in 0..calls {
            self.queue(name, request, FOREVER).await;
        }
    }

    fn served(&self) -> Vec<String> {
        self.served.lock().iter().map(|(name, _)| name.clone()).collect()
    }

    fn count(&self, name: &str) -> usize {
        self.served().iter().filter(|served| *served == name).count()
    }
}
