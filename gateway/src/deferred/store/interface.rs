//! What every store of deferred calls does. Each step is atomic, and outlasts a crash once it has
//! returned.

use std::time::Duration;

use async_trait::async_trait;
use outpace_core::model::{Name, Time};
use outpace_store::StoreResult;
use serde::{Deserialize, Serialize};

use crate::deferred::call::{Backlog, CallSummary, Cause, State, StoredCall};

/// What a call counts for in `max_size`, beside its request or reply.
pub const OVERHEAD: u64 = 512;
/// One step expires, forgets or dismisses at most this many calls.
pub const BATCH: usize = 500;

/// After this many 401s in a row, the other calls with that credential are held.
pub const REJECTIONS_TO_HOLD: u32 = 3;
/// One of them is then sent this often.
pub const PROBE_EVERY: Duration = Duration::from_secs(60);
/// While no call with a credential waits, its 401s are remembered for this long.
pub const REMEMBER_REJECTIONS: Duration = Duration::from_secs(3600);

#[async_trait]
pub trait CallStore: Send + Sync {
    async fn submit(&self, call: NewCall, now: Time) -> StoreResult<Submitted>;

    async fn find(&self, reference: &str) -> StoreResult<Option<StoredCall>>;

    /// The sealed request or, once the call has ended, the sealed reply.
    async fn content(&self, call: &StoredCall) -> StoreResult<Option<Vec<u8>>>;

    /// The first waiting calls of a backlog, in order. Empty if another node sends that backlog.
    async fn window(&self, backlog: &Backlog, query: WindowQuery) -> StoreResult<Vec<WindowEntry>>;

    /// Marks a call as running, if it is still waiting, has had no attempt since `call` was read and
    /// has neither expired nor been held. The step is atomic, so a call that is sent cannot also expire, be cancelled
    /// or be sent by another node.
    ///
    /// Should this node die, the call waits again if it is `repeatable`, and otherwise ends as unknown.
    async fn mark_running(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> StoreResult<bool>;

    /// Returns the call as it then stands, or `None` if it was not as the change expects.
    async fn change(&self, change: StateChange, now: Time) -> StoreResult<Option<StoredCall>>;

    /// Lets all of a provider's waiting calls go now, whatever wait they were given.
    async fn make_eligible(&self, provider: &Name, now: Time) -> StoreResult<()>;

    /// Takes one call, or up to [`BATCH`] of a provider's, off the list for review. Returns how many.
    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> StoreResult<usize>;

    /// Expires the calls that are past their deadline, deletes those that have been kept long enough,
    /// takes over the calls of nodes that have died, and holds, probes or releases a rejected credential.
    async fn maintain(&self, now: Time) -> StoreResult<Maintenance>;

    /// Returns when another node has left a notice for [`CallStore::maintain`] to find.
    async fn wait_for_notice(&self) {
        std::future::pending().await
    }

    /// The totals of each provider that has calls, each with up to `backlogs` of its largest backlogs.
    async fn totals(&self, backlogs: usize) -> StoreResult<Vec<ProviderTotals>>;

    /// Oldest first, from after the serial `after`.
    async fn list(
        &self,
        provider: &Name,
        filter: ListFilter,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>>;

    /// One owner's calls in the order in which they ended, from after that `end_number`.
    async fn ended(&self, owner: &str, after: i64, limit: usize) -> StoreResult<Vec<StoredCall>>;

    /// The waiting calls with this `credential`, oldest first, from after the serial `after`.
    async fn waiting_with(
        &self,
        credential: &str,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>>;

    /// Returns whether the call was still waiting. It is no longer held, and a copy of it that was read
    /// earlier can no longer be marked as running.
    async fn rewrite(&self, rewrite: Rewrite) -> StoreResult<bool>;

    /// How many of its calls wait and are not held.
    async fn backlog_size(&self, backlog: &Backlog) -> StoreResult<u64>;

    async fn close(&self) -> StoreResult<()>;
}

#[derive(Clone)]
pub struct NewCall {
    pub reference: Name,
    pub backlog: Backlog,
    pub about: CallSummary,
    /// Who may list it.
    pub owner: Option<Name>,
    pub credential: Option<Name>,
    pub sealed_id: Vec<u8>,
    pub request: Vec<u8>,
    /// This and the next are keyed hashes of what the caller sent.
    pub idempotency_key: Option<Name>,
    pub supersede_key: Option<Name>,
    pub deadline: Time,
    /// How long the call is kept once it has ended.
    pub keep: Duration,
    /// The provider's caps, on calls that have not ended and on all bytes.
    pub max_calls: u64,
    pub max_size: u64,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Submitted {
    /// With the backlog of the call that it superseded.
    Stored(StoredCall, #[serde(default)] Option<Backlog>),
    /// An earlier call has the same idempotency key.
    Known(StoredCall),
    /// The store did not answer, for this reason. It may have stored the call.
    Unsure(String),
    TooMany,
    TooLarge,
}

/// A waiting call's request with another credential.
#[derive(Clone, Serialize)]
pub struct Rewrite {
    pub reference: Name,
    pub owner: Name,
    pub credential: Name,
    /// Sealed.
    #[serde(skip)]
    pub request: Vec<u8>,
}

/// Asks for the first calls of a backlog.
#[derive(Clone)]
pub struct WindowQuery {
    pub calls: usize,
    /// The window ends with the call that takes it past this.
    pub bytes: u64,
    /// The serials of the calls that the sender already has in memory.
    pub held: Vec<i64>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WindowEntry {
    Held(i64),
    /// With its sealed request, if that is small.
    New(Box<StoredCall>, #[serde(skip)] Option<Vec<u8>>),
}

/// Moves a call from one state to another. A change back to `Waiting` becomes one to `Superseded` if
/// a newer call with the same key came while this one ran.
#[derive(Clone, Serialize, serde::Deserialize)]
pub struct StateChange {
    pub reference: Name,
    /// The state that the call must be in. A change to `Done` is also accepted if another node has
    /// meanwhile marked the call as interrupted, having taken this node for dead.
    pub from: State,
    /// The attempts that the call must have, if that matters.
    pub attempts: Option<u32>,
    /// Takes the last attempt off the call's count, because the provider did not process it or is down.
    /// The next attempt then has the same count, so the call must also have this many requeues. Otherwise
    /// a change that is repeated after a lost answer could undo that next attempt too.
    pub uncount_attempt_at: Option<u32>,
    pub to: State,
    #[serde(flatten)]
    pub cause: Cause,
    pub status: Option<u16>,
    /// Whether this attempt's reply rejected the credential. `None` if it showed nothing of that. While
    /// that credential's calls are held, a rejected call is held too, whatever `to` says.
    pub is_rejected: Option<bool>,
    /// When a call that is to wait may be sent again.
    pub eligible: Time,
    /// Sealed. It is not kept if the provider's calls would then take more than `max_total_size` bytes.
    #[serde(skip)]
    pub reply: Option<Vec<u8>>,
    pub max_total_size: u64,
}

#[derive(Debug, Default)]
pub struct Maintenance {
    /// The backlogs that have changed, or have become this node's to send.
    pub backlogs: Vec<Backlog>,
    /// When to come back, unless a call is added or ends meanwhile.
    pub next: Time,
}

#[derive(Debug, Default, Deserialize)]
pub struct ProviderTotals {
    pub provider: Name,
    /// In the order of [`State::ALL`].
    pub by_state: [u64; 8],
    pub review: u64,
    /// Waiting calls whose credential is rejected.
    pub held: u64,
    pub bytes: u64,
    /// When the oldest waiting call was accepted.
    pub oldest: Option<Time>,
    /// Each backlog's size and first call, largest first.
    pub backlogs: Vec<(u64, StoredCall)>,
}

#[derive(Clone, Copy)]
pub enum ListFilter {
    State(State),
    Review,
}

impl StateChange {
    /// A change that applies only if the call is still as in `call`.
    pub fn of(call: &StoredCall, to: State, cause: Cause) -> StateChange {
        StateChange {
            reference: call.reference.clone(),
            from: call.state,
            attempts: Some(call.attempts),
            uncount_attempt_at: None,
            to,
            cause,
            status: call.status,
            is_rejected: None,
            eligible: call.eligible,
            reply: None,
            max_total_size: 0,
        }
    }
}

impl ProviderTotals {
    pub fn count(&self, state: State) -> u64 {
        self.by_state[state as usize]
    }
}

/// The error for a store that holds unfinished calls of another secret.
pub fn other_secret(calls: u64) -> String {
    format!(
        "deferred calls that have not ended ({calls}) were stored under another server.secret. \
         Nothing has been deleted: list that secret after the new one, as in `secret: [NEW, OLD]`"
    )
}
