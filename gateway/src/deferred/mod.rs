//! Stored calls: what is kept of each, its encryption, and the shelves that keep it.

mod call;
mod embedded;
mod parcel;
mod redis;
mod seal;
mod shelf;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{Notify, watch};

pub use self::redis::RedisShelf;
pub use call::{About, Backlog, Cause, State, StoredCall};
pub use embedded::FileShelf;
pub use parcel::{Message, Request};
pub use shelf::{Change, Front, Shelf, Tally, View, Window};

use self::seal::{Part, Seal};
use self::shelf::{NewCall, Submitted};
use outpace_core::model::{BudgetRequest, Keys, Name, Reason, Refusal, Time, hex};
use outpace_core::policy::Deferral;
use outpace_store::{Store, StoreError};

/// A request or a reply of up to this size never waits for room, since their number is bounded.
pub const SMALL: usize = 64 << 10;
const ID_BYTES: usize = 16;
pub const REFERENCE_DIGITS: usize = ID_BYTES;
/// Calls that are due within this long of each other are dealt with together.
const TEND_GAP: Duration = Duration::from_millis(50);
/// What to tell a caller whose call finds no room.
const FULL_WAIT: Duration = Duration::from_secs(60);
const TEND_AGAIN: Duration = Duration::from_secs(1);

pub struct Deferred {
    pub shelf: Arc<dyn Shelf>,
    /// Has the clock that all nodes share.
    store: Arc<dyn Store>,
    seal: Seal,
    touched: Mutex<BTreeSet<Backlog>>,
    has_touched: Notify,
    /// When the shelf next needs tending.
    due: watch::Sender<Time>,
}

pub struct Submission<'a> {
    pub budget_request: &'a BudgetRequest,
    pub about: About,
    pub request: Request,
    /// All that makes a request the same as another.
    pub likeness: Vec<&'a [u8]>,
    pub idempotency_key: Option<&'a [u8]>,
    pub supersede_key: Option<&'a [u8]>,
    pub valid_for: Duration,
    pub rules: &'a Deferral,
}

/// A call with its id, which is for its caller alone.
pub struct Claimed {
    pub id: Name,
    pub call: StoredCall,
}

impl Deferred {
    pub fn new(shelf: Arc<dyn Shelf>, store: Arc<dyn Store>, keys: &Keys) -> Deferred {
        let (touched, has_touched, due) = Default::default();
        Deferred { shelf, store, seal: Seal::new(keys), touched, has_touched, due }
    }

    pub fn now(&self) -> Time {
        self.store.now()
    }

    /// Returns once the call would outlast a crash.
    pub async fn submit(&self, submission: Submission<'_>) -> Result<Claimed, Refusal> {
        let id = hex(&seal::random::<ID_BYTES>().map_err(unavailable)?);
        let fingerprint = self.seal.name(submission.likeness.iter().copied());
        let (now, provider) = (self.now(), &submission.budget_request.provider);
        let new = self.pack(&submission, &id, &fingerprint, now).map_err(unavailable)?;
        let full = |cap| {
            let detail = format!("the calls stored for {provider} have reached defer.{cap}");
            Err(Refusal { retry_after: Some(FULL_WAIT), ..Refusal::new(Reason::QueueFull, detail) })
        };
        match self.shelf.submit(new, now).await.map_err(unavailable)? {
            Submitted::Stored(call, superseded) => {
                let ended = superseded.as_ref().map(|_| now + submission.rules.keep);
                self.tend_by(ended.unwrap_or(Time::NEVER).min(call.deadline));
                self.touch(superseded.into_iter().chain([call.backlog.clone()]));
                Ok(Claimed { id, call })
            }
            Submitted::Known(call) => {
                let [id, known] = self.proof(&call)?;
                if known != fingerprint {
                    let detail = "an earlier call had this Idempotency-Key and a different request";
                    return Err(Refusal::new(Reason::KeyReused, detail));
                }
                // The first submission may have been stored without this node learning of it.
                self.tend_by(call.deadline);
                self.touch([call.backlog.clone()]);
                Ok(Claimed { id, call })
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

    fn pack(
        &self,
        submission: &Submission<'_>,
        id: &str,
        fingerprint: &str,
        now: Time,
    ) -> Result<NewCall, StoreError> {
        let Submission { budget_request, about, request, rules, .. } = submission;
        let reference = &id[..REFERENCE_DIGITS];
        let whose =
            [&budget_request.provider, &about.account, &about.caller].map(|name| name.as_bytes());
        let key = |purpose: &[u8], key| self.seal.name(whose.into_iter().chain([purpose, key]));
        let limits = budget_request
            .claims
            .iter()
            .flat_map(|claim| [&claim.limit.name, claim.key.scope.as_str()]);
        let gates = budget_request.pause_scopes.iter().map(|gate| gate.as_str());
        // A host that is down must not hold up the calls to the provider's others.
        let host = if request.by_base_url { "" } else { &request.root };
        let needs =
            limits.chain(gates).chain([budget_request.priority.name(), host]).map(str::as_bytes);
        let backlog = self.seal.name(whose.into_iter().chain(needs));
        Ok(NewCall {
            reference: reference.into(),
            backlog: Backlog { provider: budget_request.provider.clone(), key: backlog },
            about: about.clone(),
            proof: self.seal.close(
                Part::Proof,
                reference,
                &[id, fingerprint].map(str::as_bytes),
            )?,
            request: request.seal(&self.seal, reference)?,
            idempotency_key: submission.idempotency_key.map(|text| key(b"idempotency", text)),
            supersede_key: submission.supersede_key.map(|text| key(b"supersede", text)),
            deadline: now + submission.valid_for,
            keep: rules.keep,
            max_calls: rules.max_calls,
            max_size: rules.max_size,
        })
    }

    /// The call with this very id.
    pub async fn claim(&self, id: &str) -> Result<Option<Claimed>, Refusal> {
        let id = id.to_ascii_lowercase();
        let Some(reference) = id.get(..REFERENCE_DIGITS) else { return Ok(None) };
        let Some(call) = self.shelf.find(reference).await.map_err(unavailable)? else {
            return Ok(None);
        };
        let [known, _] = self.proof(&call)?;
        Ok(bool::from(known.as_bytes().ct_eq(id.as_bytes())).then_some(Claimed { id: known, call }))
    }

    /// `None` if the call has none, or has been forgotten.
    pub async fn reply(&self, call: &StoredCall) -> Result<Option<Message>, Refusal> {
        let sealed = self.shelf.content(call).await.map_err(unavailable)?;
        let open = |sealed| Message::open(&self.seal, &call.reference, sealed).ok_or_else(locked);
        sealed.map(open).transpose()
    }

    pub fn open_request(&self, call: &StoredCall, sealed: Vec<u8>) -> Option<Request> {
        Request::open(&self.seal, &call.reference, sealed)
    }

    pub fn seal_reply(&self, call: &StoredCall, reply: &Message) -> Result<Vec<u8>, StoreError> {
        reply.seal(&self.seal, &call.reference)
    }

    /// Cancels the call if it waits. Returns it as it then stands, unless it has been forgotten.
    pub async fn cancel(
        &self,
        call: &StoredCall,
        by: Cause,
    ) -> Result<Option<StoredCall>, StoreError> {
        let change = Change::of(call, State::Cancelled, by);
        match self.change(Change { from: State::Waiting, attempts: None, ..change }).await? {
            Some(cancelled) => Ok(Some(cancelled)),
            None => self.shelf.find(&call.reference).await,
        }
    }

    pub async fn change(&self, change: Change) -> Result<Option<StoredCall>, StoreError> {
        let (now, was) = (self.now(), change.from);
        let Some(call) = self.shelf.change(change, now).await? else { return Ok(None) };
        if [was, call.state].contains(&State::Waiting) {
            self.touch([call.backlog.clone()]);
        }
        // Only the shelf knows how long the call is to be kept.
        self.tend_by(if call.state.is_final() { now + TEND_AGAIN } else { call.deadline });
        Ok(Some(call))
    }

    /// Waits for backlogs whose waiting calls have changed.
    pub async fn touched(&self) -> BTreeSet<Backlog> {
        self.has_touched.notified().await;
        std::mem::take(&mut self.touched.lock())
    }

    /// Tends the shelf whenever something is due, for as long as it is polled.
    pub async fn keep_tending(&self) {
        let (mut due, mut trouble) = (self.due.subscribe(), None);
        loop {
            self.due.send_replace(Time::NEVER);
            let now = self.now();
            match self.shelf.tend(now).await {
                Ok(tended) => {
                    self.touch(tended.backlogs);
                    let is_behind = tended.next <= now;
                    self.tend_by(if is_behind { now } else { tended.next.max(now + TEND_GAP) });
                    trouble = None;
                }
                Err(error) => {
                    if trouble.replace(error.0.clone()).is_none_or(|last| last != error.0) {
                        tracing::error!(%error, "deferred calls are held up");
                    }
                    self.tend_by(now + TEND_AGAIN);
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
                () = self.shelf.summoned() => {}
            }
        }
    }

    fn tend_by(&self, time: Time) {
        self.due.send_if_modified(|due| std::mem::replace(due, time.min(*due)) > time);
    }

    fn touch(&self, backlogs: impl IntoIterator<Item = Backlog>) {
        self.touched.lock().extend(backlogs);
        self.has_touched.notify_one();
    }

    /// The call's id and its request's fingerprint.
    fn proof(&self, call: &StoredCall) -> Result<[Name; 2], Refusal> {
        let mut sealed = call.proof.clone();
        let pieces =
            self.seal.open(Part::Proof, &call.reference, &mut sealed).ok_or_else(locked)?;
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

fn other_secret(calls: u64) -> String {
    format!(
        "deferred calls that have not ended ({calls}) were stored under another server.secret. \
         Nothing has been deleted: put that secret back until they have ended"
    )
}
