//! A provider that enforces its contract exactly, for each value of `Authorization`.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Arrival, Mock, MockReply, Wire};

/// A [`Mock`] that answers 429 to any call beyond its contract.
pub struct Strict {
    mock: Mock,
    accounts: Accounts,
}

#[derive(Clone)]
pub struct Contract {
    /// At most so many calls in any interval of that length.
    pub windows: Vec<(usize, Duration)>,
    pub concurrency: Option<usize>,
    /// A call is counted up to this long after it was read, as if the network had delayed it.
    pub jitter: Duration,
    /// How long an accepted call takes.
    pub latency: fn(&Arrival) -> Duration,
}

/// What the provider counted for one account.
#[derive(Clone, Debug, Default)]
pub struct AccountCounts {
    /// When each accepted call was counted, in order.
    pub accepted: Vec<Instant>,
    pub rejected: usize,
    pub most_in_flight: usize,
    in_flight: usize,
}

type Accounts = Arc<Mutex<HashMap<String, AccountCounts>>>;

impl Default for Contract {
    fn default() -> Contract {
        Contract {
            windows: Vec::new(),
            concurrency: None,
            jitter: Duration::ZERO,
            latency: |_| Duration::ZERO,
        }
    }
}

impl Strict {
    pub async fn start(wire: Wire, contract: Contract) -> Strict {
        let accounts = Accounts::default();
        let (contract, shared) = (Arc::new(contract), accounts.clone());
        let script = move |call| enforce(call, contract.clone(), shared.clone());
        Strict { mock: Mock::start(wire, script).await, accounts }
    }

    /// `account` is the whole `Authorization` header, or empty for calls without one.
    pub fn counts(&self, account: &str) -> AccountCounts {
        self.accounts.lock().get(account).cloned().unwrap_or_default()
    }

    /// The 429s given to all accounts.
    pub fn rejected(&self) -> usize {
        self.accounts.lock().values().map(|counts| counts.rejected).sum()
    }
}

impl Deref for Strict {
    type Target = Mock;

    fn deref(&self) -> &Mock {
        &self.mock
    }
}

impl AccountCounts {
    fn try_accept(&mut self, contract: &Contract) -> bool {
        let now = Instant::now();
        let window_full = contract.windows.iter().any(|&(calls, length)| {
            self.accepted.iter().rev().take_while(|&&at| now - at < length).count() >= calls
        });
        if window_full || contract.concurrency.is_some_and(|cap| self.in_flight >= cap) {
            self.rejected += 1;
            return false;
        }
        self.accepted.push(now);
        self.in_flight += 1;
        self.most_in_flight = self.most_in_flight.max(self.in_flight);
        true
    }
}

async fn enforce(call: Arrival, contract: Arc<Contract>, accounts: Accounts) -> MockReply {
    // A task of its own, since a provider goes on working when its caller hangs up.
    let work = tokio::spawn(async move {
        let account = call.header("authorization").unwrap_or_default();
        sleep(contract.jitter.mul_f64(fastrand::Rng::with_seed(call.index as u64).f64())).await;
        if !accounts.lock().entry(account.clone()).or_default().try_accept(&contract) {
            return MockReply::status(429).header("retry-after", 1);
        }
        sleep((contract.latency)(&call)).await;
        accounts.lock().entry(account).or_default().in_flight -= 1;
        MockReply::ok("ok")
    });
    work.await.unwrap_or_else(|_| MockReply::reset())
}
