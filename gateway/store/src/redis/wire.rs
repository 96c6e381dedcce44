//! What a node and the scripts tell each other, as MessagePack, which keeps large numbers exact.
//!
//! A node runs only its own release's scripts, so arguments and replies may change freely.
//! [`Message`], [`Notice`], [`Member`] and [`Presence`] are read by other nodes, and are part of the
//! stored format.

use std::collections::BTreeMap;
use std::time::Duration;

use outpace_core::budget::{
    Availability, Charge, Correction, Micros, PauseState, PauseUpdate, Taken,
};
use outpace_core::model::{self, Amount, Name, Partition, PolicySummary, ReserveId, Scope, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use smallvec::{SmallVec, smallvec};

use super::keys::meters_table;
use super::limit_spec::{LimitSpec, Text};
use super::process::Process;
use crate::{StoreError, StoreResult};

/// The first argument of a run, as a list. Its operations follow, and all are in this one partition.
#[derive(Serialize)]
pub struct Batch<'a> {
    pub node: &'a str,
    /// This and `parts` are as in [`Presence`].
    pub epoch: u64,
    pub parts: u32,
    /// Redis has had a heartbeat on this connection. If that is gone, so is other data, and nothing is run.
    pub has_joined: bool,
    pub partition: Option<&'a Partition>,
    /// What the names of the partition's keys start with.
    pub prefix: Option<String>,
    pub channel: &'a str,
    pub timeout: Micros,
    /// Operations that arrive after this are not run.
    pub expires: Time,
    /// A virtual time, in place of the store's clock.
    pub now: Option<Time>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly all are takes, which are the largest")]
pub enum Operation<'a> {
    /// Gives a [`TakeReply`].
    Take(Take<'a>),
    /// Runs the takes of a batch; see `lua/in_order.lua`. Gives a list with the index, the
    /// [`TakeReply`] and the delay of each take that was not skipped.
    TakeInOrder {
        takes: Vec<Take<'a>>,
        round_trip: Micros,
    },
    Revise(Revise<'a>),
    /// Says which concurrency slots this node holds, by reserve.
    Hold {
        claim: Claim<'a>,
        held: &'a [(ReserveId, Amount)],
    },
    /// Has every node confirm what it has heard. Gives the stamp that they are to reach.
    AskToConfirm {},
    Nothing {},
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
        #[serde(serialize_with = "as_text")]
        limit: &'a LimitSpec,
        scope: &'a Scope,
        entries: Vec<(Time, ReserveId, Amount)>,
        known_at: Option<Time>,
        /// How much of the entries this node itself has spent. A bucket gets the rest only until it is empty.
        own: Amount,
        /// When this node lost Redis.
        failed: Time,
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
        limit: Option<&'a str>,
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

/// This and the next two are on every call's path, so they go as lists, which Lua reads faster.
pub struct Take<'a> {
    pub claims: SmallVec<[Claim<'a>; 2]>,
    pub pause_scopes: &'a [Scope],
    pub gap: Option<Micros>,
    pub reach: Micros,
    pub max_scopes: usize,
    pub spends: bool,
    pub max_wait: Option<Micros>,
}

pub struct Claim<'a> {
    limit: LimitSpec,
    scope: &'a Scope,
    listed: bool,
    cost: Amount,
    reserve_id: ReserveId,
    headroom: Amount,
    gap: Micros,
    /// The meter keeps the kind and window that it has, because another node has others for this
    /// limit, or because the claim is not from this node's present policy.
    pub keep_shape: bool,
    /// When a quota's present period began, or any time before that.
    pub period_start: Time,
    /// A quota's boundaries, as far as the take can need them.
    pub boundaries: SmallVec<[Time; 2]>,
}

pub struct Revise<'a> {
    pub claim: &'a model::Claim,
    /// Where the claim was counted.
    pub scope: &'a Scope,
    pub correction: &'a Correction,
    /// The claim under this node's present policy, if the call is from before a reload.
    pub current: Option<Claim<'a>>,
    /// This node's waiting calls have not been told of what this frees.
    pub wakes_own: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TakeReply<G = Granted> {
    Granted(G),
    Blocked(Availability),
    /// Nothing was decided. The claim at this index must be made again under this limit.
    OtherLimit(usize, Text<LimitSpec>),
    /// Nothing was decided. The call fits, once the other nodes have confirmed that they would not
    /// spend its units if they were cut off.
    Unconfirmed,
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

/// What is published to a shard's nodes. `node` is the one that caused it.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// A node has come or gone, or has another policy now.
    NodesChanged {
        node: Name,
    },
    /// Each node is to send a heartbeat that says it has heard up to `stamp`.
    Confirm {
        stamp: Time,
        urgent: bool,
    },
    /// Up to which stamp the nodes have heard: those that are not silent, and all that may have a share.
    Confirmed {
        by_live: Time,
        by_all: Time,
    },
    Freed {
        node: Name,
        partition: Partition,
        limit: Name,
        scope: Scope,
        wakes_own: bool,
    },
    Pause {
        node: Name,
        partition: Partition,
        scope: Scope,
        pause: PauseState,
    },
    Notice {
        node: Name,
        partition: Partition,
        notice: Box<Notice>,
    },
    Learned {
        record: String,
    },
}

/// A summary of a meter; see `lua/notice.lua`.
#[derive(Deserialize)]
pub struct Notice {
    #[serde(deserialize_with = "from_text")]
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
    /// A node that is cut off must count this as spent too. See `lua/shares.lua`.
    #[serde(default)]
    pub extra: Amount,
    /// The concurrency slots that each node may use if it is cut off. See `lua/allotments.lua`.
    pub allotted: Option<Vec<(Name, Amount)>>,
    /// Those two hold until all nodes have heard up to this stamp.
    pub extra_until: Time,
    pub idle_at: Time,
}

/// What a node says of itself when it joins, and again when that changes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub node: Name,
    /// When it first reached the store.
    pub since: Time,
    /// [`outpace_core::model::SecretKeys::id`].
    pub secret: Name,
    pub policy: PolicySummary,
    pub process: Option<Process>,
}

/// What a node says of itself in each heartbeat. It is stored as a list.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "PresenceFields", into = "PresenceFields")]
pub struct Presence {
    /// The stamp of its last heartbeat.
    pub seen: Time,
    /// It has had every message up to this stamp.
    pub heard: Time,
    /// Numbers its connections. Zero if another node has put this back after Redis lost it.
    pub epoch: u64,
    /// Without Redis it would spend one part in this many, or less. Zero if it would spend nothing.
    pub parts: u32,
    /// How long after its last heartbeat its share and its slots are kept for it.
    pub held_for: Duration,
    /// How long after that its share may still count as spent. Zero if it is then forgotten.
    pub counts_for: Duration,
}

type PresenceFields = (Time, Time, u64, u32, Micros, Micros);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HeartbeatKind {
    /// Checks that Redis takes writes, and puts back the nodes that it has lost.
    Check,
    /// Tells the others that this node has written back all its spend.
    Join,
    Stay,
    Leave,
}

/// The argument of `lua/heartbeat.lua`.
#[derive(Serialize)]
pub struct Heartbeat<'a> {
    pub kind: HeartbeatKind,
    pub presence: Option<Presence>,
    pub member: Option<&'a Member>,
    pub last_seen: Option<Time>,
    /// The other nodes, in case Redis has lost them.
    pub known: Option<&'a BTreeMap<Name, Presence>>,
    /// Nodes whose processes have ended. Their slots are freed, and a node that has just started is given
    /// their share.
    pub dead: Vec<Name>,
    /// That of the members which this node has.
    pub version: Option<Time>,
}

#[derive(Default, Deserialize)]
pub struct HeartbeatReply {
    pub now: Time,
    pub stamp: Time,
    pub others: Vec<(Name, Presence)>,
    /// Every node that may have a share has heard up to this stamp.
    pub all_heard: Time,
    pub version: Time,
    /// `None` if the node has this version.
    pub members: Option<Vec<Member>>,
    /// The store lacks this node's last heartbeat, so it has lost data.
    pub forgotten: bool,
}

impl From<PresenceFields> for Presence {
    fn from((seen, heard, epoch, parts, held_for, counts_for): PresenceFields) -> Presence {
        Presence {
            seen,
            heard,
            epoch,
            parts,
            held_for: held_for.into(),
            counts_for: counts_for.into(),
        }
    }
}

impl From<Presence> for PresenceFields {
    fn from(it: Presence) -> PresenceFields {
        (it.seen, it.heard, it.epoch, it.parts, it.held_for.into(), it.counts_for.into())
    }
}

impl Serialize for Take<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Take { claims, pause_scopes, gap, reach, max_scopes, spends, max_wait } = self;
        (claims, pause_scopes, gap, reach, max_scopes, spends, max_wait).serialize(to)
    }
}

impl Serialize for Claim<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Claim {
            limit,
            scope,
            listed,
            cost,
            reserve_id,
            headroom,
            gap,
            keep_shape,
            period_start,
            boundaries,
        } = self;
        let boundaries = Some(boundaries).filter(|it| !it.is_empty());
        (
            Text(limit),
            scope,
            listed,
            cost,
            reserve_id,
            headroom,
            gap,
            keep_shape,
            period_start,
            boundaries,
        )
            .serialize(to)
    }
}

impl Serialize for Revise<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Revise { claim, scope, correction, current, wakes_own } = self;
        let Correction { from, to, debt, observation, counted_by } = correction;
        let limit = Text(LimitSpec::new(&claim.key.limit, &claim.limit));
        let [from, to] = [from, to]
            .map(|it: &Charge| (it.at, it.end, it.reserved, it.shared, it.in_flight_until));
        (
            limit,
            scope,
            claim.reserve_id,
            claim.cost,
            from,
            to,
            wakes_own,
            debt,
            observation,
            counted_by,
            current,
        )
            .serialize(serializer)
    }
}

fn as_text<S: Serializer>(limit: &&LimitSpec, to: S) -> Result<S::Ok, S::Error> {
    Text(limit).serialize(to)
}

fn from_text<'de, D: serde::Deserializer<'de>>(from: D) -> Result<LimitSpec, D::Error> {
    Ok(Text::deserialize(from)?.0)
}

impl Operation<'_> {
    /// The tables that it may use, beside those that every run may.
    pub fn tables(&self) -> SmallVec<[Name; 3]> {
        let of_take =
            |take: &Take<'_>| take.claims.iter().map(|it| meters_table(&it.limit.name)).collect();
        match self {
            Operation::Take(take) => of_take(take),
            Operation::TakeInOrder { takes, .. } => takes.iter().flat_map(of_take).collect(),
            Operation::Revise(revise) => smallvec![meters_table(&revise.claim.key.limit)],
            Operation::Hold { claim, .. } | Operation::ChangeLimit { claim } => {
                smallvec![meters_table(&claim.limit.name)]
            }
            Operation::WriteBack { limit, .. } => {
                smallvec![meters_table(&limit.name), "written".into()]
            }
            Operation::ClearProviderCounts { limit, .. }
            | Operation::Meters { limit, .. }
            | Operation::Scopes { limit, .. } => smallvec![meters_table(limit)],
            Operation::SaveLearned { .. }
            | Operation::DeleteLearned { .. }
            | Operation::Learned { .. } => {
                smallvec!["learned".into()]
            }
            Operation::AskToConfirm {}
            | Operation::Nothing {}
            | Operation::UpdatePause { .. }
            | Operation::MergePause { .. }
            | Operation::Notices { .. }
            | Operation::Pauses { .. } => SmallVec::new(),
        }
    }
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
            period_start: Time::ZERO,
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
            TakeReply::OtherLimit(..) | TakeReply::Unconfirmed => true,
        };
        let misfit = || StoreError("the store's reply is for another call".into());
        is_valid.then_some(self).ok_or_else(misfit)
    }
}
