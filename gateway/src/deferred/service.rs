//! Accepts, finds and changes deferred calls, encrypting what goes into the store.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outpace_core::model::{BudgetRequest, Name, Reason, Refusal, SecretKeys, Time, hex};
use outpace_core::policy::Deferral;
use outpace_store::{Store, StoreError, StoreResult};
use parking_lot::Mutex;
use pingora::http::RequestHeader;
use subtle::ConstantTimeEq;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::call::{Backlog, CallSummary, Cause, State, StoredCall};
use super::credential;
use super::message::{Message, Request};
use super::store::{CallStore, Maintenance, NewCall, Rewrite, StateChange, Submitted};
use crate::cipher::{self, Cipher, Part};
use crate::proxy::CalledUrl;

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
    /// Signals that this node has ended a call: on the first for any call, and on one of the others by the
    /// call's reference.
    ends: [watch::Sender<()>; 257],
    /// Is cancelled when the gateway begins to stop.
    pub stopping: CancellationToken,
    /// Takes the results of the calls in flight, once another process has taken over.
    pub successor: OnceLock<Box<dyn Fn(StateChange) + Send + Sync>>,
}

/// Whose a request is.
pub struct OwnerKeys {
    /// `None` if nothing proves that.
    pub owner: Option<Name>,
    /// Its caller, if a password has proven that.
    caller: Option<Name>,
    /// A keyed hash of the part of its credential that a 401 is about, if it has any.
    pub secret: Option<Name>,
}

pub struct Submission<'a> {
    pub needs: &'a BudgetRequest,
    pub keys: OwnerKeys,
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
            cipher: Cipher::for_deferred_calls(keys),
            changed: Mutex::default(),
            has_changed: Notify::new(),
            due: watch::Sender::default(),
            ends: std::array::from_fn(|_| watch::Sender::default()),
            stopping: CancellationToken::new(),
            successor: OnceLock::new(),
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
            let detail = format!(
                "the calls stored for {provider} have reached defer.{cap}; submit this one \
                 when some have been sent"
            );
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
                    let detail = "an earlier call had this Idempotency-Key and a different request; give each \
                         request its own";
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
        let Submission { needs, keys, about, request, rules, .. } = submission;
        let reference = &id[..REFERENCE_DIGITS];
        let whose = [needs.partition.as_str(), &about.account, &about.caller].map(str::as_bytes);
        let key = |purpose: &[u8], key| self.cipher.hash(whose.into_iter().chain([purpose, key]));

        let identity = [id, fingerprint].map(str::as_bytes);
        Ok(NewCall {
            reference: reference.into(),
            backlog: self.backlog_of(needs, &about.account, &request.url),
            owner: keys.owner.clone(),
            credential: Some(self.credential_key(keys, needs.partition.as_str(), &about.account)),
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

    /// `account` is the stored name.
    pub fn backlog_of(&self, needs: &BudgetRequest, account: &str, url: &CalledUrl) -> Backlog {
        let whose = [needs.partition.as_str(), account, &needs.caller];
        let limits =
            needs.claims.iter().flat_map(|claim| [&claim.key.limit, claim.key.scope.as_str()]);
        let pause_scopes = needs.throttle_scopes().iter().map(|scope| scope.as_str());
        // Each host has its own backlog, so that one that is down does not hold up the others.
        let host = if url.by_base_url { "" } else { &url.root };
        let all = whose
            .into_iter()
            .chain(limits)
            .chain(pause_scopes)
            .chain([needs.priority.name(), host]);
        Backlog {
            provider: needs.partition.as_str().into(),
            key: self.cipher.hash(all.map(str::as_bytes)),
        }
    }

    /// `caller` is `None` unless a password has proven its name.
    pub fn keys_of(&self, head: &RequestHeader, caller: Option<&str>) -> OwnerKeys {
        let parts = credential::parts(head);
        let hash = |parts: &[Vec<u8>]| {
            (!parts.is_empty()).then(|| self.cipher.hash(parts.iter().map(Vec::as_slice)))
        };
        let by_parts = || hash(&parts).map(|hash| format!("credential={hash}"));
        // The other parts may be data that only looks like a secret, and differs from call to call.
        let authorization = parts.iter().position(|part| part.starts_with(b"authorization:"));
        OwnerKeys {
            owner: caller.map(|name| format!("caller={name}")).or_else(by_parts).map(Name::from),
            caller: caller.map(Name::from),
            secret: hash(authorization.map_or(&parts, |index| &parts[index..=index])),
        }
    }

    /// See [`StoredCall::credential`]. Calls with no credential of their own go by their `account`.
    pub fn credential_key(&self, keys: &OwnerKeys, provider: &str, account: &str) -> Name {
        let (caller, secret) = (keys.caller.as_deref().unwrap_or_default(), keys.secret.as_deref());
        let by = secret.map_or(["account", account], |secret| ["secret", secret]);
        self.cipher.hash([caller, provider].into_iter().chain(by).map(str::as_bytes))
    }

    /// Gives a waiting call another request, which has these `keys`. Returns whether it still waited.
    pub async fn rewrite(
        &self,
        call: &StoredCall,
        request: &Request,
        keys: &OwnerKeys,
    ) -> StoreResult<bool> {
        let rewrite = Rewrite {
            reference: call.reference.clone(),
            owner: keys.owner.clone().unwrap_or_default(),
            credential: self.credential_key(keys, &call.backlog.provider, &call.about.account),
            request: request.seal(&self.cipher, &call.reference)?,
        };
        let is_done = self.calls.rewrite(rewrite).await?;
        self.note_changed([call.backlog.clone()]);
        Ok(is_done)
    }

    /// Is signalled when this node ends the call with this `reference`, or with `None` any call.
    pub fn changes(&self, reference: Option<&str>) -> watch::Receiver<()> {
        self.end_signal(reference).subscribe()
    }

    fn end_signal(&self, reference: Option<&str>) -> &watch::Sender<()> {
        let first_byte = reference.and_then(|it| u8::from_str_radix(it.get(..2)?, 16).ok());
        &self.ends[first_byte.map_or(0, |byte| usize::from(byte) + 1)]
    }

    pub fn id_of(&self, call: &StoredCall) -> Option<Name> {
        self.open_id(call).ok().map(|[id, _]| id)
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
        let (now, was, is_rejected) = (self.now(), change.from, change.is_rejected);
        let Some(call) = self.calls.change(change, now).await? else { return Ok(None) };
        if [was, call.state].contains(&State::Waiting) {
            self.note_changed([call.backlog.clone()]);
        }
        // Only the store knows how long an ended call is kept, and maintenance will ask it.
        // It also holds or releases the other calls with the same credential.
        let is_news = call.state.is_final() || is_rejected.is_some();
        self.maintain_by(if is_rejected == Some(true) {
            now
        } else if is_news {
            now + MAINTENANCE_RETRY
        } else {
            call.deadline
        });
        for reference in [None, Some(call.reference.as_str())].into_iter().filter(|_| is_news) {
            self.end_signal(reference).send_replace(());
        }
        Ok(Some(call))
    }

    /// Stores how an attempt went. It tries until the store takes that, because nothing else knows.
    pub async fn store_result(&self, change: StateChange) {
        let mut has_logged = false;
        loop {
            match (self.change(change.clone()).await, self.successor.get()) {
                (Ok(call), _) => return warn_if_for_review(call),
                (Err(_), Some(successor)) => return successor(change),
                (Err(error), None) if !std::mem::replace(&mut has_logged, true) => {
                    let reference = &change.reference;
                    tracing::error!(%reference, %error, "a deferred call's result cannot be stored yet");
                }
                (Err(_), None) => {}
            }
            tokio::time::sleep(MAINTENANCE_RETRY).await;
        }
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
    Refusal::new(
        Reason::StoreUnavailable,
        format!("the store of deferred calls cannot be used: {error}"),
    )
}

fn locked() -> Refusal {
    let detail = "the call was stored under another server.secret, or is damaged";
    Refusal::new(Reason::StoreUnavailable, detail)
}

pub(super) fn warn_if_for_review(call: Option<StoredCall>) {
    if let Some(call) = call.filter(|call| call.review) {
        tracing::warn!(
            reference = %call.reference, provider = %call.backlog.provider,
            state = call.state.name(), reason = %call.cause.reason,
            "a deferred call needs a person"
        );
    }
}
