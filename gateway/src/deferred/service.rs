//! Accepts, finds and changes deferred calls, encrypting what goes into the store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{BudgetRequest, Name, Reason, Refusal, SecretKeys, Time, hex};
use outpace_core::policy::Deferral;
use outpace_store::{Store, StoreError, StoreResult};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{Notify, watch};

use super::call::{Backlog, CallSummary, Cause, State, StoredCall};
use super::cipher::{self, Cipher, Part};
use super::message::{Message, Request};
use super::store::{CallStore, Maintenance, NewCall, StateChange, Submitted};

const ID_BYTES: usize = 16;
pub const REFERENCE_DIGITS: usize = ID_BYTES;
/// Calls that are due within this long of each other are dealt with together.
pub(super) const MAINTENANCE_GAP: Duration = Duration::from_millis(50);
/// The `Retry-After` for a call that is refused because `max_calls` or `max_size` is reached.
const FULL_WAIT: Duration = Duration::from_secs(60);
const MAINTENANCE_RETRY: Duration = Duration::from_secs(1);

pub struct Deferred {
    pub calls: Arc<dyn CallStore>,
    /// The budgets' store, for the clock that all nodes share.
    store: Arc<dyn Store>,
    cipher: Cipher,
    /// The backlogs that the sender has yet to be told of.
    changed: Mutex<BTreeSet<Backlog>>,
    has_changed: Notify,
    /// When maintenance is next due.
    due: watch::Sender<Time>,
}

pub struct Submission<'a> {
    pub needs: &'a BudgetRequest,
    pub about: CallSummary,
    pub request: Request,
    /// All that two requests with one `Idempotency-Key` must have in common.
    pub identity: Vec<&'a [u8]>,
    pub idempotency_key: Option<&'a [u8]>,
    pub supersede_key: Option<&'a [u8]>,
    pub valid_for: Duration,
    pub rules: &'a Deferral,
}

/// A call with its whole id, which only its caller may learn.
pub struct CallWithId {
    pub id: Name,
    pub call: StoredCall,
}

impl Deferred {
    pub fn new(calls: Arc<dyn CallStore>, store: Arc<dyn Store>, keys: &SecretKeys) -> Deferred {
        Deferred {
            calls,
            store,
            cipher: Cipher::new(keys),
            changed: Mutex::default(),
            has_changed: Notify::new(),
            due: watch::Sender::default(),
        }
    }

    pub fn now(&self) -> Time {
        self.store.now()
    }

    /// Returns once the call would outlast a crash.
    pub async fn submit(&self, submission: Submission<'_>) -> Result<CallWithId, Refusal> {
        let id = hex(&cipher::random::<ID_BYTES>().map_err(unavailable)?);
        let fingerprint = self.cipher.hash(submission.identity.iter().copied());
        let (now, provider) = (self.now(), &submission.needs.provider);
        let new = self.seal_call(&submission, &id, &fingerprint, now).map_err(unavailable)?;
        let full = |cap| {
            let detail = format!("the calls stored for {provider} have reached defer.{cap}");
            Err(Refusal { retry_after: Some(FULL_WAIT), ..Refusal::new(Reason::QueueFull, detail) })
        };
        match self.calls.submit(new, now).await.map_err(unavailable)? {
            Submitted::Stored(call, superseded) => {
                let ended = superseded.as_ref().map(|_| now + submission.rules.keep);
                self.maintain_by(ended.unwrap_or(Time::NEVER).min(call.deadline));
                self.note_changed(superseded.into_iter().chain([call.backlog.clone()]));
                Ok(CallWithId { id, call })
            }
            Submitted::Known(call) => {
                let [id, known] = self.open_id(&call)?;
                if known != fingerprint {
                    let detail = "an earlier call had this Idempotency-Key and a different request";
                    return Err(Refusal::new(Reason::KeyReused, detail));
                }
                // The answer to the first submission may have been lost, and then nothing was scheduled.
                self.maintain_by(call.deadline);
                self.note_changed([call.backlog.clone()]);
                Ok(CallWithId { id, call })
            }
            Submitted::Unsure(error) => {
                let detail = format!(
                    "{error}, so the call may have been stored; with an Idempotency-Key it is safe \
                     to submit it again"
                );
                Err(Refusal { sent: true, ..Refusal::new(Reason::StoreUnavailable, detail) })
            }
            Submitted::TooMany => full("max_calls"),
            Submitted::TooLarge => full("max_size"),
        }
    }

    fn seal_call(
        &self,
        submission: &Submission<'_>,
        id: &str,
        fingerprint: &str,
        now: Time,
    ) -> StoreResult<NewCall> {
        let Submission { needs, about, request, rules, .. } = submission;
        let reference = &id[..REFERENCE_DIGITS];
        let whose = [needs.partition.as_str(), &about.account, &about.caller].map(str::as_bytes);
        let key = |purpose: &[u8], key| self.cipher.hash(whose.into_iter().chain([purpose, key]));
        let limits =
            needs.claims.iter().flat_map(|claim| [&claim.key.limit, claim.key.scope.as_str()]);
        let pause_scopes = needs.pause_scopes.iter().map(|scope| scope.as_str());
        // Each host has its own backlog, so that one that is down does not hold up the others.
        let host = if request.url.by_base_url { "" } else { &request.url.root };
        let shared =
            limits.chain(pause_scopes).chain([needs.priority.name(), host]).map(str::as_bytes);
        let backlog = self.cipher.hash(whose.into_iter().chain(shared));
        let identity = [id, fingerprint].map(str::as_bytes);
        Ok(NewCall {
            reference: reference.into(),
            backlog: Backlog { provider: needs.partition.as_str().into(), key: backlog },
            about: about.clone(),
            sealed_id: self.cipher.seal(Part::Id, reference, &identity)?,
            request: request.seal(&self.cipher, reference)?,
            idempotency_key: submission.idempotency_key.map(|text| key(b"idempotency", text)),
            supersede_key: submission.supersede_key.map(|text| key(b"supersede", text)),
            deadline: now + submission.valid_for,
            keep: rules.keep,
            max_calls: rules.max_calls,
            max_size: rules.max_size,
        })
    }

    /// Finds a call only by its whole id, never by its reference.
    pub async fn find_by_id(&self, id: &str) -> Result<Option<CallWithId>, Refusal> {
        let id = id.to_ascii_lowercase();
        let Some(reference) = id.get(..REFERENCE_DIGITS) else { return Ok(None) };
        let Some(call) = self.calls.find(reference).await.map_err(unavailable)? else {
            return Ok(None);
        };
        let [known, _] = self.open_id(&call)?;
        let is_whole_id = bool::from(known.as_bytes().ct_eq(id.as_bytes()));
        Ok(is_whole_id.then_some(CallWithId { id: known, call }))
    }

    /// `None` if the call has none, or has been forgotten.
    pub async fn reply(&self, call: &StoredCall) -> Result<Option<Message>, Refusal> {
        let sealed = self.calls.content(call).await.map_err(unavailable)?;
        let open = |sealed| Message::open(&self.cipher, &call.reference, sealed).ok_or_else(locked);
        sealed.map(open).transpose()
    }

    pub fn open_request(&self, call: &StoredCall, sealed: Vec<u8>) -> Option<Request> {
        Request::open(&self.cipher, &call.reference, sealed)
    }

    /// Whether none of this node's secrets opens the call.
    pub fn is_locked(&self, call: &StoredCall) -> bool {
        self.open_id(call).is_err()
    }

    pub fn seal_reply(&self, call: &StoredCall, reply: &Message) -> StoreResult<Vec<u8>> {
        reply.seal(&self.cipher, &call.reference)
    }

    /// Cancels the call if it waits. Returns it as it then stands, unless it has been forgotten.
    pub async fn cancel(&self, call: &StoredCall, by: Cause) -> StoreResult<Option<StoredCall>> {
        let change = StateChange::of(call, State::Cancelled, by);
        match self.change(StateChange { from: State::Waiting, attempts: None, ..change }).await? {
            Some(cancelled) => Ok(Some(cancelled)),
            None => self.calls.find(&call.reference).await,
        }
    }

    pub async fn change(&self, change: StateChange) -> StoreResult<Option<StoredCall>> {
        let (now, was) = (self.now(), change.from);
        let Some(call) = self.calls.change(change, now).await? else { return Ok(None) };
        if [was, call.state].contains(&State::Waiting) {
            self.note_changed([call.backlog.clone()]);
        }
        // Only the store knows how long an ended call is kept, and maintenance will ask it.
        let due = if call.state.is_final() { now + MAINTENANCE_RETRY } else { call.deadline };
        self.maintain_by(due);
        Ok(Some(call))
    }

    /// Waits for backlogs whose waiting calls have changed.
    pub async fn changed(&self) -> BTreeSet<Backlog> {
        self.has_changed.notified().await;
        std::mem::take(&mut self.changed.lock())
    }

    /// Runs the store's maintenance whenever it is due. This never returns.
    pub async fn keep_maintaining(&self) {
        let (mut due, mut last_error) = (self.due.subscribe(), None);
        loop {
            self.due.send_replace(Time::NEVER);
            let now = self.now();
            match self.calls.maintain(now).await {
                Ok(Maintenance { backlogs, next }) => {
                    self.note_changed(backlogs);
                    self.maintain_by(if next <= now {
                        now
                    } else {
                        next.max(now + MAINTENANCE_GAP)
                    });
                    last_error = None;
                }
                Err(error) => {
                    if last_error.replace(error.0.clone()).is_none_or(|last| last != error.0) {
                        tracing::error!(%error, "deferred calls are held up");
                    }
                    self.maintain_by(now + MAINTENANCE_RETRY);
                }
            }
            let is_due = async {
                loop {
                    let wait = *due.borrow_and_update() - self.now();
                    if wait.is_zero() || tokio::time::timeout(wait, due.changed()).await.is_err() {
                        break;
                    }
                }
            };
            tokio::select! {
                () = is_due => {}
                () = self.calls.wait_for_notice() => {}
            }
        }
    }

    fn maintain_by(&self, time: Time) {
        self.due.send_if_modified(|due| std::mem::replace(due, time.min(*due)) > time);
    }

    fn note_changed(&self, backlogs: impl IntoIterator<Item = Backlog>) {
        self.changed.lock().extend(backlogs);
        self.has_changed.notify_one();
    }

    /// The call's id and its request's fingerprint.
    fn open_id(&self, call: &StoredCall) -> Result<[Name; 2], Refusal> {
        let mut sealed = call.sealed_id.clone();
        let pieces = self.cipher.open(Part::Id, &call.reference, &mut sealed).ok_or_else(locked)?;
        Ok(pieces.map(Name::from_utf8_lossy))
    }
}

pub fn unavailable(error: StoreError) -> Refusal {
    Refusal::new(Reason::StoreUnavailable, format!("deferred calls are out of reach: {error}"))
}

fn locked() -> Refusal {
    let detail = "the call was stored under another server.secret, or is damaged";
    Refusal::new(Reason::StoreUnavailable, detail)
}
