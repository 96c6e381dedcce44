//! What a node and the scripts tell each other, as MessagePack, which keeps large numbers exact.
//!
//! A node runs only its own release's scripts, so arguments and replies may change freely.
//! [`Message`], [`Notice`] and [`Member`] are read by other nodes, and are part of the stored format.

use std::time::Duration;

use outpace_core::budget::{
    Availability, Charge, Correction, Micros, PauseState, PauseUpdate, Taken,
};
use outpace_core::model::{self, Amount, Name, Partition, PolicySummary, ReserveId, Scope, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::limit_spec::LimitSpec;
use crate::{StoreError, StoreResult};

/// The first argument of a run. Its operations follow, and all are in this one partition.
#[derive(Serialize)]
pub struct Batch<'a> {
    pub node: &'a str,
    pub partition: &'a Partition,
    pub channel: &'a str,
    /// Operations that arrive after this are not run.
    pub expires: Time,
    /// How long a concurrency slot is held without a renewal.
    pub lease: Micros,
    /// The key of the nodes' heartbeats. If this node's is gone, so is other data, and nothing is run.
    pub nodes_key: Option<&'a str>,
    /// A test's time, in place of the store's clock.
    pub now: Option<Time>,
}

#[derive(Serialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub enum Operation<'a> {
    /// Gives a [`TakeReply`].
    Take {
        claims: SmallVec<[Claim<'a>; 2]>,
        pause_scopes: &'a [Scope],
        gap: Option<Micros>,
        reach: Micros,
        max_scopes: usize,
        /// Names the call. Without it nothing is spent.
        lease: Option<&'a str>,
        max_wait: Option<Micros>,
    },
    /// Runs the takes of a batch; see `lua/in_order.lua`. Gives a list with the index, the
    /// [`TakeReply`] and the delay of each take that was not skipped.
    TakeInOrder {
        takes: Vec<Operation<'a>>,
        round_trip: Micros,
    },
    Revise {
        claim: Claim<'a>,
        /// The claim under this node's present policy, if the call is from before a reload.
        current: Option<Claim<'a>>,
        correction: &'a Correction,
        lease: &'a str,
    },
    Renew {
        claim: Claim<'a>,
        charge: Charge,
        lease: &'a str,
    },
    /// Puts a meter under the claim's limit, after a reload.
    ChangeLimit {
        claim: Claim<'a>,
    },
    ClearProviderCounts {
        limit: &'a str,
        scopes: &'a [Scope],
    },
    /// Gives the new [`PauseState`].
    UpdatePause {
        scope: &'a Scope,
        update: &'a PauseUpdate,
    },
    /// Adds this node's own copy of a pause, which Redis may lack. The later end wins.
    MergePause {
        scope: &'a Scope,
        state: &'a PauseState,
    },
    /// Adds spend that the store has not seen. With `known_at` the entries are the whole meter as
    /// of that notice, and count only as far as the store has lost them.
    WriteBack {
        limit: &'a LimitSpec,
        scope: &'a Scope,
        entries: Vec<(Time, ReserveId, Amount)>,
        known_at: Option<Time>,
        /// A write-back that is sent again under the same number is not applied again.
        round: Option<u64>,
    },
    /// Keeps `record` unless a later one is there, and publishes whichever is kept.
    SaveLearned {
        field: String,
        at: Time,
        record: &'a str,
        max_age: Micros,
    },
    DeleteLearned {
        fields: Vec<String>,
    },
    /// Each of the rest gives a [`Page`].
    Learned {
        cursor: String,
        max_age: Micros,
    },
    Notices {
        cursor: String,
    },
    Pauses {
        cursor: String,
    },
    Meters {
        limit: &'a str,
        only: Option<&'a [Scope]>,
        cursor: String,
    },
    /// Gives a [`Page`] of the scopes that have a meter.
    Scopes {
        limit: &'a str,
        cursor: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    Peek,
    /// `max_wait` is how much longer the call will wait, if it is waiting.
    Take {
        max_wait: Option<Duration>,
    },
}

#[derive(Serialize)]
pub struct Claim<'a> {
    limit: LimitSpec,
    scope: &'a Scope,
    listed: bool,
    cost: Amount,
    reserve_id: ReserveId,
    headroom: Amount,
    gap: Micros,
    /// A quota's boundaries, as far as the take can need them.
    pub boundaries: SmallVec<[Time; 2]>,
    /// The meter keeps the kind and window that it has, because another node has others for this
    /// limit, or because the claim is not from this node's present policy.
    pub keep_shape: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TakeReply<G = Granted> {
    Granted(G),
    Blocked(Availability),
    /// Nothing was decided. The claim at this index must be made again under this limit.
    OtherLimit(usize, LimitSpec),
}

#[derive(Deserialize)]
pub struct Granted {
    pub at: Time,
    pub availability: Availability,
    pub taken: Taken,
    /// Where each claim was counted: its own scope, or the overflow.
    pub scopes: SmallVec<[Scope; 2]>,
}

#[derive(Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// `0` after the last page.
    pub next: String,
}

/// What is published to all nodes. `node` is the one that caused it, and `provider` is a partition.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// A node has come, or has another policy now.
    Joined {
        node: Name,
    },
    #[serde(rename = "room")]
    Freed {
        node: Name,
        provider: Partition,
        limit: Name,
        scope: Scope,
    },
    #[serde(rename = "gate")]
    Pause {
        node: Name,
        provider: Partition,
        scope: Scope,
        #[serde(rename = "gate")]
        pause: PauseState,
    },
    Notice {
        provider: Partition,
        notice: Box<Notice>,
    },
    Signal {
        topic: Name,
        text: String,
    },
}

/// A summary of a meter; see `lua/notice.lua`.
#[derive(Deserialize)]
pub struct Notice {
    pub limit: LimitSpec,
    pub scope: Scope,
    pub at: Time,
    /// The `at` of the notice before, which shows whether a node has missed one.
    pub previous: Option<Time>,
    pub used: Vec<(ReserveId, Amount)>,
    /// Since the previous notice.
    pub spent: Amount,
    /// By when all that is used ends.
    pub ends: Time,
    /// The provider's count, and until when that holds.
    pub observed: Option<(Amount, Time)>,
    /// Concurrency slots by node.
    pub holders: Vec<(Name, Amount)>,
    pub idle_at: Time,
}

/// A node, as it describes itself to the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub node: Name,
    /// When it first reached the store.
    pub since: Time,
    /// The time of its last heartbeat.
    pub seen: Time,
    /// [`outpace_core::model::SecretKeys::id`].
    pub secret: Name,
    #[serde(rename = "edition")]
    pub policy: PolicySummary,
    /// `None` if it spends nothing without Redis, or is of a release that does not say.
    pub share: Option<Sharing>,
}

/// What a node would spend if it were cut off.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sharing {
    /// It would take one part in this many, or less.
    pub parts: u32,
    /// How long after its last heartbeat the others are to leave it that.
    pub held_for: Micros,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HeartbeatKind {
    /// Only reads, and checks that Redis takes writes.
    Check,
    /// Tells the others that this node has written back all its spend.
    Join,
    Stay,
}

/// The argument of `lua/heartbeat.lua`.
#[derive(Serialize)]
pub struct Heartbeat<'a> {
    pub node: &'a str,
    pub channel: &'a str,
    pub node_timeout: Micros,
    pub expires: Option<Time>,
    pub last_seen: Option<Time>,
    pub member: Option<&'a Member>,
}

#[derive(Deserialize)]
pub struct HeartbeatReply {
    pub now: Time,
    pub others: Vec<Member>,
    /// The store lacks this node's last heartbeat, so it has lost data.
    pub forgotten: bool,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // It fails only on a failed write, and a `Vec` takes every write.
    rmp_serde::to_vec_named(value).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> StoreResult<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| StoreError(format!("the store's reply cannot be read: {error}")))
}

impl<'a> Claim<'a> {
    /// `scope` is the claim's own, or the overflow if that is where it was counted.
    pub fn new(claim: &model::Claim, scope: &'a Scope) -> Claim<'a> {
        Claim {
            limit: LimitSpec::new(&claim.key.limit, &claim.limit),
            scope,
            listed: claim.listed,
            cost: claim.cost,
            reserve_id: claim.reserve_id,
            headroom: claim.headroom,
            gap: claim.steady_gap().unwrap_or_default().into(),
            boundaries: SmallVec::new(),
            keep_shape: false,
        }
    }
}

impl TakeReply {
    /// Checks that the reply's lengths and indexes fit `request`.
    pub fn checked(self, request: &model::BudgetRequest) -> StoreResult<TakeReply> {
        let (claims, scopes) = (request.claims.len(), request.pause_scopes.len());
        let fits = |availability: &Availability| {
            availability.limits.len() == claims
                && availability.pauses.iter().all(|(index, _)| *index < scopes)
        };
        let is_valid = match &self {
            TakeReply::Granted(Granted { availability, taken, scopes: counted, .. }) => {
                fits(availability)
                    && [taken.charges.len(), counted.len()] == [claims; 2]
                    && taken.recoveries.iter().all(|(index, _)| *index < scopes)
            }
            TakeReply::Blocked(availability) => fits(availability),
            TakeReply::OtherLimit(..) => true,
        };
        let misfit = || StoreError("the store's reply is for another call".into());
        is_valid.then_some(self).ok_or_else(misfit)
    }
}
