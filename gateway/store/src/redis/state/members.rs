//! The nodes that share the store, and whether they agree on the policy and the secret.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use outpace_core::model::{BudgetKey, Name, Partition, PolicySummary, Time};

use super::silent::Sharers;
use crate::Peers;
use crate::redis::wire::Member;

/// A node that has sent no heartbeat for this long no longer counts, except for its share.
pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Members {
    pub own: Member,
    /// The latest time that Redis can have stored as this node's last heartbeat.
    pub may_be_heard_until: Time,
    pub sharers: Sharers,
    /// The most `parts` in this node's heartbeats, since the last that Redis is known to have.
    announced_parts: u32,
    others: Vec<Member>,
    /// The other nodes, including those that have joined since the last heartbeat.
    pub nodes: HashSet<Name>,
    /// The limits for which another node has a kind or window that this one lacks.
    disputed: HashSet<(Partition, Name)>,
    /// The limits whose meters in Redis may count by another kind, window or refill than this node's.
    changed: HashSet<(Partition, Name)>,
    /// This node's secret differs from that of the node that has been here longest.
    pub has_wrong_secret: bool,
    logged: Peers,
}

impl Members {
    pub fn new(node: Name, secret: Name, policy: PolicySummary) -> Members {
        let own = Member { node, since: Time::ZERO, seen: Time::ZERO, secret, policy, share: None };
        Members { own, ..Members::default() }
    }

    pub fn set_policy(&mut self, policy: PolicySummary) {
        let old = std::mem::replace(&mut self.own.policy, policy);
        let new = &self.own.policy;
        let shapes = old.shapes.symmetric_difference(&new.shapes).map(|it| (&it.0, &it.1));
        let refills = old.refills.symmetric_difference(&new.refills).map(|it| (&it.0, &it.1));
        let changed = shapes.chain(refills);
        self.changed.extend(changed.map(|(partition, limit)| (partition.clone(), limit.clone())));
        self.compare();
    }

    /// Takes the limits that have changed, and on which all nodes now agree.
    pub fn take_changed(&mut self) -> Vec<(Partition, Name)> {
        self.changed.extract_if(|limit| !self.disputed.contains(limit)).collect()
    }

    /// Has [`Members::take_changed`] give `limit` again.
    pub fn mark_changed(&mut self, limit: (Partition, Name)) {
        self.changed.insert(limit);
    }

    /// `after_failure` is for the first list since Redis was lost.
    pub fn set_others(&mut self, mut others: Vec<Member>, after_failure: bool, now: Time) {
        self.sharers.update(&others, after_failure, now);
        others.retain(|other| self.own.seen - other.seen <= NODE_TIMEOUT);
        self.nodes = others.iter().map(|other| other.node.clone()).collect();
        self.others = others;
        self.compare();
    }

    /// What this node says of itself in a heartbeat that Redis will store by `expires`, or not at all.
    pub fn announce(&mut self, expires: Option<Time>, now: Time) -> Member {
        let parts = self.sharers.parts_for(self.nodes.iter(), now);
        self.own.share.iter_mut().for_each(|share| share.parts = parts);
        self.announced_parts = self.announced_parts.max(parts);
        self.may_be_heard_until = expires.unwrap_or(self.may_be_heard_until);
        self.own.clone()
    }

    /// Into how many parts this node divides each limit without Redis.
    pub fn parts(&self) -> u32 {
        self.announced_parts.max(self.nodes.len() as u32 + 1)
    }

    /// Redis answered a heartbeat at `time`. With `stored`, it has kept the heartbeat.
    pub fn record_heartbeat(&mut self, time: Time, stored: bool) {
        if self.own.since == Time::ZERO {
            self.own.since = time;
        }
        if stored {
            self.own.seen = time;
            self.may_be_heard_until = self.may_be_heard_until.min(time);
            self.announced_parts = self.own.share.map_or(0, |share| share.parts);
        }
    }

    pub fn disputes(&self, key: &BudgetKey) -> bool {
        !self.disputed.is_empty()
            && self.disputed.contains(&(key.partition.clone(), key.limit.clone()))
    }

    pub fn peers(&self) -> Peers {
        let kinds = |of: fn(&Member) -> &Name| self.all().map(of).collect::<HashSet<_>>().len();
        Peers {
            nodes: self.nodes.len() + 1,
            policies: kinds(|member| &member.policy.revision),
            secrets: kinds(|member| &member.secret),
            has_wrong_secret: self.has_wrong_secret,
        }
    }

    fn all(&self) -> impl Iterator<Item = &Member> {
        self.others.iter().chain([&self.own])
    }

    fn compare(&mut self) {
        let shapes = self.others.iter().flat_map(|other| &other.policy.shapes);
        let foreign = shapes.filter(|shape| !self.own.policy.shapes.contains(shape));
        self.disputed =
            foreign.map(|(partition, limit, _)| (partition.clone(), limit.clone())).collect();
        self.changed.extend(self.disputed.iter().cloned());
        let oldest = self.all().min_by_key(|member| (member.since, &member.node));
        self.has_wrong_secret = oldest.is_some_and(|oldest| oldest.secret != self.own.secret);

        let peers = self.peers();
        let before = std::mem::replace(&mut self.logged, peers);
        if peers.nodes != before.nodes {
            tracing::info!(nodes = peers.nodes, "nodes that share the store");
        }
        if peers.policies > before.policies.max(1) {
            let revisions: BTreeSet<_> = self.all().map(|node| &node.policy.revision).collect();
            tracing::warn!(?revisions, "the nodes have different policies");
        }
        if peers.secrets > before.secrets.max(1) {
            tracing::error!(refusing = self.has_wrong_secret, "the nodes differ in server.secret");
        }
    }
}
