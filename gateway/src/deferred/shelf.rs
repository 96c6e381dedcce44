//! Where stored calls are kept. Each step is atomic, and outlasts a crash once it has returned.

use std::time::Duration;

use async_trait::async_trait;

use super::{About, Backlog, Cause, State, StoredCall};
use outpace_core::model::{Name, Time};
use outpace_store::StoreError;

/// What a call counts for in `max_size`, beside its request or reply.
pub const OVERHEAD: u64 = 512;
/// One step expires, forgets or dismisses at most this many calls.
pub const BATCH: usize = 500;

#[async_trait]
pub trait Shelf: Send + Sync {
    async fn submit(&self, call: NewCall, now: Time) -> Result<Submitted, StoreError>;

    async fn find(&self, reference: &str) -> Result<Option<StoredCall>, StoreError>;

    /// The sealed request or, once the call has ended, the sealed reply.
    async fn content(&self, call: &StoredCall) -> Result<Option<Vec<u8>>, StoreError>;

    /// The first waiting calls of a backlog, in order. None if another node is sending it.
    async fn front(&self, backlog: &Backlog, window: Window) -> Result<Vec<Front>, StoreError>;

    /// Marks a call as being sent, if it still waits as in `call` and has not expired. Should this
    /// node die, the call waits again if it is `repeatable`, and otherwise ends as unknown.
    async fn begin(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> Result<bool, StoreError>;

    /// Returns the call as it then stands, or `None` if it was not as the change expects.
    async fn change(&self, change: Change, now: Time) -> Result<Option<StoredCall>, StoreError>;

    /// Makes all of a provider's waiting calls eligible.
    async fn hasten(&self, provider: &Name, now: Time) -> Result<(), StoreError>;

    /// Takes one call, or up to [`BATCH`] of a provider's, off the list for review. Returns how many.
    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> Result<usize, StoreError>;

    /// Expires and forgets what is due, and takes over from runs and nodes that have died.
    async fn tend(&self, now: Time) -> Result<Tended, StoreError>;

    /// Ends when another node has left something for [`Shelf::tend`] to find.
    async fn summoned(&self) {
        std::future::pending().await
    }

    /// For each provider that has calls, with up to `backlogs` of its largest.
    async fn tallies(&self, backlogs: usize) -> Result<Vec<Tally>, StoreError>;

    /// Oldest first, from after the serial `after`.
    async fn list(
        &self,
        provider: &Name,
        view: View,
        after: i64,
        limit: usize,
    ) -> Result<Vec<StoredCall>, StoreError>;

    async fn close(&self) -> Result<(), StoreError>;
}

#[derive(Clone)]
pub struct NewCall {
    pub reference: Name,
    pub backlog: Backlog,
    pub about: About,
    pub proof: Vec<u8>,
    pub request: Vec<u8>,
    /// Keyed hashes.
    pub idempotency_key: Option<Name>,
    pub supersede_key: Option<Name>,
    pub deadline: Time,
    /// How long the call is kept once it has ended.
    pub keep: Duration,
    /// The provider's caps, on calls that have not ended and on all bytes.
    pub max_calls: u64,
    pub max_size: u64,
}

#[derive(Debug, PartialEq)]
pub enum Submitted {
    /// With the backlog of the call that it superseded.
    Stored(StoredCall, Option<Backlog>),
    /// An earlier call has the same idempotency key.
    Known(StoredCall),
    /// No answer came, for this reason.
    Unsure(String),
    TooMany,
    TooLarge,
}

#[derive(Clone)]
pub struct Window {
    pub calls: usize,
    /// The window ends with the call that takes it past this.
    pub bytes: u64,
    /// The serials of the calls that are in hand already.
    pub held: Vec<i64>,
}

#[derive(Debug, PartialEq)]
pub enum Front {
    Held(i64),
    /// With its sealed request, if that is [`super::SMALL`].
    New(Box<StoredCall>, Option<Vec<u8>>),
}

/// A call that is put back to wait ends as superseded if a newer one came while it ran.
#[derive(Clone)]
pub struct Change {
    pub reference: Name,
    /// A call that another node took for interrupted still counts as running, if it turns out done.
    pub from: State,
    /// The attempts that the call must have, if that matters.
    pub attempts: Option<u32>,
    pub to: State,
    pub cause: Cause,
    pub status: Option<u16>,
    /// For a call that is to wait.
    pub eligible: Time,
    /// Sealed. It is not kept if the provider's calls would then take more than `room` bytes.
    pub reply: Option<Vec<u8>>,
    pub room: u64,
}

#[derive(Debug, Default)]
pub struct Tended {
    /// Those that have changed, or have become this node's to send.
    pub backlogs: Vec<Backlog>,
    /// When to come back, unless a call is added or ends meanwhile.
    pub next: Time,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub provider: Name,
    /// In the order of [`State::ALL`].
    pub by_state: [u64; 8],
    pub review: u64,
    pub bytes: u64,
    /// When the oldest waiting call was accepted.
    pub oldest: Option<Time>,
    /// Each backlog's size and first call, largest first.
    pub backlogs: Vec<(u64, StoredCall)>,
}

#[derive(Clone, Copy)]
pub enum View {
    State(State),
    Review,
}

impl Change {
    /// From how `call` stands now.
    pub fn of(call: &StoredCall, to: State, cause: Cause) -> Change {
        Change {
            reference: call.reference.clone(),
            from: call.state,
            attempts: Some(call.attempts),
            to,
            cause,
            status: call.status,
            eligible: call.eligible,
            reply: None,
            room: 0,
        }
    }
}

impl Tally {
    pub fn count(&self, state: State) -> u64 {
        self.by_state[state as usize]
    }
}
