//! The tokens that this node holds. Each is fetched once for all the calls that need it.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use http::HeaderValue;
use outpace_clock::Clock;
use outpace_core::model::{CallCredential, Name, Reason, Refusal, Time};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::issuer::{FetchError, Fetched};
use super::token_state::{Token, TokenState};

/// The most fetches that one provider has under way.
const MAX_FETCHES: usize = 16;
/// One provider's issuer may fail this often in a row before fetches are slowed, for all accounts.
const FREE_FAILURES: u32 = 20;
/// After that, one fetch begins in this long.
const FAILING_FETCH_EVERY: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(60);

/// A credential's id, and an account's name.
type Key = ([u8; 16], Name);

#[derive(Clone, Default)]
pub struct Tokens(Arc<Shared>);

#[derive(Default)]
struct Shared {
    entries: DashMap<Key, Entry, foldhash::fast::RandomState>,
    /// By provider.
    issuers: DashMap<Name, Arc<IssuerLoad>>,
    next_sweep: Mutex<Time>,
}

#[derive(Default)]
struct Entry {
    state: TokenState,
    /// Cancelled when the fetch that is under way has ended.
    fetch: Option<CancellationToken>,
    /// Why the last fetch failed, if it did.
    error: Option<Box<str>>,
}

struct IssuerLoad {
    fetches: Semaphore,
    /// The failures in a row, and when the next fetch may begin if they are many.
    failing: Mutex<(u32, Time)>,
}

/// What a call needs a token for.
pub struct TokenRequest<'a, F> {
    pub provider: &'a Name,
    pub credential: &'a CallCredential,
    pub clock: &'a Clock,
    /// The longest that the call waits for a fetch.
    pub max_wait: Duration,
    /// Makes a fetch, which does nothing until it is polled.
    pub fetch: F,
}

impl Tokens {
    pub async fn get<F>(&self, request: TokenRequest<'_, impl Fn() -> F>) -> Result<Token, Refusal>
    where
        F: Future<Output = Result<Fetched, FetchError>> + Send + 'static,
    {
        let (key, now) = (key_of(request.credential), request.clock.now());
        if let Some(entry) = self.0.entries.get(&key)
            && let Some(token) = entry.state.ready(now)
            && (entry.fetch.is_some() || !entry.state.until_fetch(now).is_zero())
        {
            return Ok(token.clone());
        }
        let ended = {
            let mut entry = self.0.entries.entry(key.clone()).or_default();
            if entry.fetch.is_none() && entry.state.until_fetch(now).is_zero() {
                entry.fetch = Some(CancellationToken::new());
                let (provider, clock) = (request.provider.clone(), request.clock.clone());
                tokio::spawn(self.clone().run_fetch(
                    key.clone(),
                    provider,
                    clock,
                    (request.fetch)(),
                ));
            }
            entry.fetch.clone().filter(|_| entry.state.ready(now).is_none())
        };
        if let Some(ended) = ended {
            let _ = Box::pin(tokio::time::timeout(request.max_wait, ended.cancelled())).await;
        }
        let (entry, now) = (self.0.entries.entry(key).or_default(), request.clock.now());
        entry.state.valid(now).cloned().ok_or_else(|| {
            let why = entry
                .error
                .as_deref()
                .filter(|_| entry.fetch.is_none())
                .unwrap_or("its issuer has not answered in time");
            let refusal = Refusal::new(
                Reason::NoToken,
                format!("there is no token for {}: {why}", request.provider),
            );
            Refusal {
                retry_after: Some(entry.state.until_fetch(now).max(Duration::from_secs(1))),
                ..refusal
            }
        })
    }

    /// The provider has answered `value` with a 401. The next [`Tokens::get`] may then fetch another.
    pub fn reject(&self, credential: &CallCredential, value: &HeaderValue, now: Time) {
        if let Some(mut entry) = self.0.entries.get_mut(&key_of(credential)) {
            entry.state.reject(value, now);
        }
    }

    /// It runs as a task, so that it goes on if the call that began it is cancelled.
    async fn run_fetch(
        self,
        key: Key,
        provider: Name,
        clock: Clock,
        fetch: impl Future<Output = Result<Fetched, FetchError>>,
    ) {
        let new = || {
            Arc::new(IssuerLoad { fetches: Semaphore::new(MAX_FETCHES), failing: Mutex::default() })
        };
        let issuer = self.0.issuers.entry(provider.clone()).or_insert_with(new).clone();
        let turn = issuer.fetches.acquire().await;
        let asked = clock.now();
        let result = match issuer.may_fetch(asked) {
            true => Box::pin(fetch).await.and_then(|it| it.unless_expired(clock.now() - asked)),
            false => Err(FetchError::not_tried()),
        };
        drop(turn);
        let (now, mut entry) = (clock.now(), self.0.entries.entry(key).or_default());
        match result {
            Ok(Fetched { value, lifetime }) => {
                issuer.failing.lock().0 = 0;
                entry.state.fetched(value, lifetime, asked);
                entry.error = None;
            }
            Err(FetchError { cause, is_outage, retry_after }) => {
                let mut failing = issuer.failing.lock();
                // One line is enough for an account that keeps failing, and for an outage of them all.
                if entry.error.is_none() && failing.0 < FREE_FAILURES {
                    tracing::warn!(%provider, cause, "a token could not be fetched");
                }
                failing.0 = failing.0.saturating_add(is_outage.into());
                entry.state.failed(retry_after, now);
                entry.error = Some(cause.into());
            }
        }
        entry.fetch.take().inspect(|ended| ended.cancel());
        drop(entry);
        self.sweep(now);
    }

    fn sweep(&self, now: Time) {
        let Some(mut next) = self.0.next_sweep.try_lock().filter(|next| **next <= now) else {
            return;
        };
        *next = now + SWEEP_EVERY;
        self.0.entries.retain(|_, entry| entry.fetch.is_some() || !entry.state.is_idle(now));
    }
}

impl IssuerLoad {
    fn may_fetch(&self, now: Time) -> bool {
        let (failures, next) = &mut *self.failing.lock();
        let may_fetch = *failures < FREE_FAILURES || *next <= now;
        if may_fetch {
            *next = now + FAILING_FETCH_EVERY;
        }
        may_fetch
    }
}

fn key_of(credential: &CallCredential) -> Key {
    (credential.credential.id, credential.account.clone())
}
