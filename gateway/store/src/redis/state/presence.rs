//! What this node tells the others in its heartbeats, what they tell it, and the share that follows.
//!
//! A node that is cut off from Redis spends a share of each limit, and the others cannot tell it from one
//! that has died. So each node says into how many parts it would divide a limit, and the scripts leave it
//! one of them. It counts on that part only once it has seen that all nodes' parts fit in the whole.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use outpace_core::model::{Name, OnFailure, SharedStore, Time};

use crate::redis::wire::{HeartbeatReply, Presence};

/// A node that has sent no heartbeat for this long is silent: it may be spending its share.
pub const SILENT_AFTER: Duration = Duration::from_millis(2500);
/// A node that has sent no heartbeat for this long no longer counts, except for its share.
pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// What a node has spent of its share can bind for this long, unless the policy has a longer window.
const LONGEST_PERIOD: Duration = Duration::from_secs(32 * 86_400);

pub struct Nodes {
    on_failure: OnFailure,
    share_for: Duration,
    /// As it was last sent, but with `seen` as Redis last confirmed it.
    pub own: Presence,
    pub others: BTreeMap<Name, Presence>,
    /// Nodes that have said they are there, since the last heartbeat.
    newcomers: BTreeSet<Name>,
    /// The latest time that Redis can have stored as this node's last heartbeat.
    may_be_seen_until: Time,
    /// The parts that this node may count on. `None` until all nodes' parts have been seen to fit.
    parts: Option<u32>,
    /// Every node that may have a share has heard all messages up to this stamp.
    pub all_heard: Time,
}

/// On what terms a node spends its share.
#[derive(Clone)]
pub struct Terms {
    /// `None` if the others have not yet made room for this node.
    pub parts: Option<u32>,
    /// How many nodes there are.
    pub nodes: u32,
    /// From when the others count this node as silent.
    pub silent_at: Time,
    /// When they may stop leaving it its share.
    pub lapses_at: Time,
    pub all_heard: Time,
    pub own: Presence,
    /// The nodes whose share has lapsed, and still counts as spent.
    pub lapsed: Vec<Presence>,
}

impl Nodes {
    pub fn new(settings: &SharedStore) -> Nodes {
        let (on_failure, share_for) = (settings.on_failure, settings.share_for);
        let held_for = match on_failure {
            OnFailure::Share => share_for,
            // The calls that it admitted last are given time to reach the provider, and to end.
            OnFailure::ShareThenRefuse => share_for + NODE_TIMEOUT,
            OnFailure::Refuse => NODE_TIMEOUT,
        };
        let counts_for =
            if on_failure == OnFailure::ShareThenRefuse { LONGEST_PERIOD } else { Duration::ZERO };
        Nodes {
            on_failure,
            share_for,
            own: Presence { held_for, counts_for, ..Presence::default() },
            others: BTreeMap::new(),
            newcomers: BTreeSet::new(),
            may_be_seen_until: Time::ZERO,
            parts: None,
            all_heard: Time::ZERO,
        }
    }

    pub fn shares(&self) -> bool {
        self.on_failure != OnFailure::Refuse
    }

    pub fn set_longest_window(&mut self, window: Duration) {
        if !self.own.counts_for.is_zero() {
            self.own.counts_for = LONGEST_PERIOD.max(window);
        }
    }

    pub fn add_newcomer(&mut self, node: Name) {
        self.newcomers.insert(node);
    }

    /// The other nodes that have been heard from lately.
    pub fn recent(&self, now: Time) -> impl Iterator<Item = &Name> {
        let is_recent = move |it: &Presence| now < it.seen + NODE_TIMEOUT.min(it.held_for);
        self.others.iter().filter(move |(_, it)| is_recent(it)).map(|(name, _)| name)
    }

    pub fn has_lapsed_node(&self, now: Time) -> bool {
        self.others.values().any(|it| now >= it.held_until())
    }

    /// Into how many parts a limit must be divided for each node that is not silent to have one, beside
    /// the silent ones. Those may have divided it among fewer nodes than there are now.
    pub fn parts_wanted(&self, now: Time) -> u32 {
        let (silent, live): (Vec<&Presence>, Vec<_>) =
            self.holding(now).partition(|other| other.is_silent(now));
        let left = 1.0 - silent.iter().map(|other| other.fraction()).sum::<f64>();
        let new = self
            .newcomers
            .iter()
            .filter(|it| self.others.get(*it).is_none_or(|it| it.is_silent(now)));
        let parts = (live.len() + new.count() + 1) as f64 / left.max(1e-3);
        if self.shares() { (parts - 1e-6).ceil() as u32 } else { 0 }
    }

    /// For a heartbeat that Redis will store by `expires`, or not at all.
    pub fn announce(&mut self, expires: Time, now: Time) -> Presence {
        self.own.parts = self.parts_wanted(now);
        let has_lapsed = now >= self.own.seen + self.share_for;
        self.parts = self.parts.filter(|_| !has_lapsed).map(|parts| parts.max(self.own.parts));
        self.may_be_seen_until = expires;
        self.own
    }

    /// With `is_stored`, Redis has kept the heartbeat that was last announced.
    pub fn note_reply(&mut self, reply: &HeartbeatReply, is_stored: bool) {
        self.others = reply.others.iter().cloned().collect();
        self.newcomers.clear();
        if is_stored {
            (self.own.seen, self.may_be_seen_until) = (reply.stamp, reply.stamp);
            self.own.heard = self.own.heard.max(reply.stamp);
            self.all_heard = self.all_heard.max(reply.all_heard);
            let theirs: f64 = self.holding(reply.now).map(Presence::fraction).sum();
            if theirs + self.own.fraction() <= 1.0 + 1e-9 {
                self.parts = Some(self.own.parts);
            }
        }
    }

    /// Whether the others have made room for this node's share, as far as they can.
    pub fn has_room(&self, now: Time) -> bool {
        self.parts.is_some() || self.holding(now).all(|other| other.is_silent(now))
    }

    /// Whether a node takes itself to be alone, and so would not wait before it spent a short window.
    pub fn has_unaware_node(&self, now: Time) -> bool {
        self.holding(now).any(|other| other.parts == 1 && !other.is_silent(now))
    }

    /// For a share that begins `now`. `timeout` bounds the error of this node's estimate of the time.
    pub fn terms(&self, timeout: Duration, now: Time) -> Terms {
        let silent_at = self.may_be_seen_until + SILENT_AFTER + timeout;
        Terms {
            parts: self.parts,
            nodes: self.recent(self.own.seen).count() as u32 + 1,
            silent_at: if self.parts == Some(1) { now } else { silent_at.max(now) },
            lapses_at: self.own.seen + self.share_for,
            all_heard: self.all_heard,
            own: self.own,
            lapsed: self
                .others
                .values()
                .filter(|it| self.own.seen >= it.held_until())
                .copied()
                .collect(),
        }
    }

    fn holding(&self, now: Time) -> impl Iterator<Item = &Presence> {
        self.others.values().filter(move |other| now < other.held_until())
    }
}

impl Presence {
    pub fn held_until(&self) -> Time {
        self.seen + self.held_for
    }

    pub fn is_silent(&self, now: Time) -> bool {
        now >= self.seen + SILENT_AFTER
    }

    /// Whether it refuses calls once its share has lapsed.
    pub fn stops_sharing(&self) -> bool {
        !self.counts_for.is_zero()
    }

    fn fraction(&self) -> f64 {
        if self.parts == 0 { 0.0 } else { 1.0 / f64::from(self.parts) }
    }
}

/// How soon the next heartbeat is wanted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    #[default]
    None,
    Asked,
    Urgent,
}
