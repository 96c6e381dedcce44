//! Whether the nodes that share the store agree on the policy and the secret.

use std::collections::{BTreeSet, HashSet};

use outpace_core::model::{BudgetKey, Name, Partition, PolicySummary, Time};

use crate::Peers;
use crate::redis::process::Process;
use crate::redis::wire::Member;

#[derive(Default)]
pub struct Members {
    own: Member,
    /// Redis does not yet have `own` as it is now.
    pub is_unsent: bool,
    /// Every node that Redis lists, as of `version`.
    listed: Vec<Member>,
    pub version: Option<Time>,
    /// The other nodes that have been heard from lately.
    recent: BTreeSet<Name>,
    /// The limits for which another node has a kind or window that this one lacks.
    disputed: HashSet<(Partition, Name)>,
    /// The limits whose meters in Redis may count by another kind, window or refill than this node's.
    changed: BTreeSet<(Partition, Name)>,
    /// This node's secret differs from that of the node that has been here longest.
    pub has_wrong_secret: bool,
    /// What was last logged. `None` if another shard does the logging.
    logged: Option<Peers>,
}

impl Members {
    pub fn new(node: Name, secret: Name, policy: PolicySummary, logs: bool) -> Members {
        let own = Member { node, since: Time::ZERO, secret, policy, process: Process::own() };
        Members { own, logged: logs.then(Peers::default), ..Members::default() }
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    pub fn set_secret(&mut self, secret: Name) {
        (self.own.secret, self.is_unsent) = (secret, true);
    }

    pub fn set_policy(&mut self, policy: PolicySummary) {
        let old = std::mem::replace(&mut self.own.policy, policy);
        let new = &self.own.policy;
        let shapes = old.shapes.symmetric_difference(&new.shapes).map(|it| (&it.0, &it.1));
        let refills = old.refills.symmetric_difference(&new.refills).map(|it| (&it.0, &it.1));
        let changed = shapes.chain(refills);
        self.changed.extend(changed.map(|(partition, limit)| (partition.clone(), limit.clone())));
        self.is_unsent = true;
        self.compare();
    }

    /// Takes the limits that have changed, and on which all nodes now agree.
    pub fn take_changed(&mut self) -> Vec<(Partition, Name)> {
        self.changed.extract_if(.., |limit| !self.disputed.contains(limit)).collect()
    }

    /// Has [`Members::take_changed`] give `limit` again.
    pub fn mark_changed(&mut self, limit: (Partition, Name)) {
        self.changed.insert(limit);
    }

    /// Redis answered a heartbeat at `time`. `listed` is `None` if it has not changed.
    pub fn update(&mut self, listed: Option<Vec<Member>>, recent: BTreeSet<Name>, time: Time) {
        if self.own.since == Time::ZERO {
            self.own.since = time;
        }
        if listed.is_some() || recent != self.recent {
            self.listed = listed.unwrap_or_else(|| std::mem::take(&mut self.listed));
            self.recent = recent;
            self.compare();
        }
    }

    /// Those of the `suspected` nodes whose processes are known to have ended.
    pub fn dead(&self, suspected: impl Fn(&Name) -> bool) -> Vec<Name> {
        let has_ended = |other: &&Member| {
            let both = self.own.process.as_ref().zip(other.process.as_ref());
            both.is_some_and(|(own, theirs)| own.knows_ended(theirs))
        };
        self.listed
            .iter()
            .filter(|it| suspected(&it.node))
            .filter(has_ended)
            .map(|other| other.node.clone())
            .collect()
    }

    pub fn disputes(&self, key: &BudgetKey) -> bool {
        !self.disputed.is_empty()
            && self.disputed.contains(&(key.partition.clone(), key.limit.clone()))
    }

    pub fn count(&self) -> usize {
        self.recent.len() + 1
    }

    pub fn peers(&self) -> Peers {
        let kinds = |of: fn(&Member) -> &Name| self.all().map(of).collect::<HashSet<_>>().len();
        Peers {
            nodes: self.count(),
            policies: kinds(|member| &member.policy.revision),
            secrets: kinds(|member| &member.secret),
            has_wrong_secret: self.has_wrong_secret,
            awaits_upgrade: false,
        }
    }

    fn all(&self) -> impl Iterator<Item = &Member> {
        self.listed.iter().filter(|other| self.recent.contains(&other.node)).chain([&self.own])
    }

    fn compare(&mut self) {
        let shapes = self.all().flat_map(|other| &other.policy.shapes);
        let foreign = shapes.filter(|shape| !self.own.policy.shapes.contains(shape));
        self.disputed =
            foreign.map(|(partition, limit, _)| (partition.clone(), limit.clone())).collect();
        self.changed.extend(self.disputed.iter().cloned());
        let oldest = self.all().min_by_key(|member| (member.since, &member.node));
        self.has_wrong_secret = oldest.is_some_and(|oldest| oldest.secret != self.own.secret);

        let peers = self.peers();
        let Some(before) = self.logged.as_mut().map(|it| std::mem::replace(it, peers)) else {
            return;
        };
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
