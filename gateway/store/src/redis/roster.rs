//! The nodes that share the store, and whether they agree on the policy and the secret.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Redis;
use super::link::{Link, Script};
use super::wire::{self, Span};
use crate::{Peers, StoreError};
use outpace_core::model::{Name, Partition, PolicySummary, Time};

/// A node that has been silent for this long no longer counts.
const SILENCE: Duration = Duration::from_secs(10);
/// No provider can have this name.
pub const NODES_TAG: &str = "*";

static ROSTER: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/roster.lua")));

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub node: Name,
    /// When it first reached the store.
    pub since: Time,
    /// When it last reported.
    pub seen: Time,
    /// [`outpace_core::model::Keys::id`].
    pub secret: Name,
    pub edition: PolicySummary,
}

pub struct Roster {
    pub own: Member,
    others: Vec<Member>,
    /// With those that have announced themselves since the last report.
    pub nodes: HashSet<Name>,
    /// The providers and limits for which another node has a shape that this one lacks.
    disputed: HashSet<(Partition, Name)>,
    /// The node that has been here longest has another secret.
    pub outranked: bool,
    logged: Option<Peers>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Changes nothing.
    Look,
    /// Tells the others that this node has written back all its spend.
    Join,
    Stay,
}

#[derive(Serialize)]
struct Report<'a> {
    node: &'a str,
    channel: &'a str,
    lease: Span,
    expires: Option<Time>,
    last_seen: Option<Time>,
    member: Option<&'a Member>,
}

#[derive(Deserialize)]
pub struct Roll {
    pub now: Time,
    pub others: Vec<Member>,
    /// The store lacks this node's last report.
    pub forgotten: bool,
}

impl Roster {
    pub fn new(node: Name, secret: Name, edition: PolicySummary) -> Roster {
        let own = Member { node, since: Time::ZERO, seen: Time::ZERO, secret, edition };
        let (others, nodes, disputed) = Default::default();
        Roster { own, others, nodes, disputed, outranked: false, logged: None }
    }

    pub fn set_edition(&mut self, edition: PolicySummary) {
        self.own.edition = edition;
        self.compare();
    }

    pub fn set_others(&mut self, others: Vec<Member>) {
        self.nodes = others.iter().map(|other| other.node.clone()).collect();
        self.others = others;
        self.compare();
    }

    pub fn disputes(&self, provider: &Partition, limit: &Name) -> bool {
        !self.disputed.is_empty() && self.disputed.contains(&(provider.clone(), limit.clone()))
    }

    pub fn peers(&self) -> Peers {
        let kinds = |of: fn(&Member) -> &Name| self.all().map(of).collect::<HashSet<_>>().len();
        Peers {
            nodes: self.nodes.len() + 1,
            policies: kinds(|member| &member.edition.revision),
            secrets: kinds(|member| &member.secret),
        }
    }

    fn all(&self) -> impl Iterator<Item = &Member> {
        self.others.iter().chain([&self.own])
    }

    fn compare(&mut self) {
        let shapes = self.others.iter().flat_map(|other| &other.edition.shapes);
        let foreign = shapes.filter(|shape| !self.own.edition.shapes.contains(shape));
        self.disputed =
            foreign.map(|(provider, limit, _)| (provider.clone(), limit.clone())).collect();
        let senior = self.all().min_by_key(|member| (member.since, &member.node));
        self.outranked = senior.is_some_and(|senior| senior.secret != self.own.secret);

        let peers = self.peers();
        let before = self.logged.replace(peers).unwrap_or_default();
        if peers.nodes != before.nodes {
            tracing::info!(nodes = peers.nodes, "nodes that share the store");
        }
        if peers.policies > before.policies.max(1) {
            let revisions: BTreeSet<_> = self.all().map(|node| &node.edition.revision).collect();
            tracing::warn!(?revisions, "the nodes have different policies");
        }
        if peers.secrets > before.secrets.max(1) {
            tracing::error!(refusing = self.outranked, "the nodes differ in server.secret");
        }
    }
}

impl Redis {
    pub(super) async fn report(&self, link: &Link, purpose: Purpose) -> Result<Roll, StoreError> {
        let own = self.state.lock().roster.own.clone();
        let on_real_time = self.clock.pinned().is_none();
        let report = Report {
            node: &self.node,
            channel: &self.channel,
            lease: SILENCE.into(),
            expires: (purpose != Purpose::Look && on_real_time)
                .then(|| self.clock.now() + self.timeout),
            last_seen: (purpose != Purpose::Join && own.seen != Time::ZERO).then_some(own.seen),
            member: (purpose != Purpose::Look).then_some(&own),
        };
        let asked = self.clock.own.now();
        let reply: Vec<u8> = link.run(&ROSTER, &key(link), &[wire::encode(&report)]).await?;
        let roll: Roll = wire::decode(&reply)?;
        self.clock.correct(roll.now, asked);
        let own = &mut self.state.lock().roster.own;
        if own.since == Time::ZERO {
            own.since = roll.now;
        }
        if purpose != Purpose::Look && !roll.forgotten {
            own.seen = roll.now;
        }
        Ok(roll)
    }

    pub(super) async fn leave(&self, link: &Link) -> Result<(), StoreError> {
        link.query(redis::cmd("HDEL").arg(key(link)).arg(self.node.as_str())).await
    }
}

pub fn key(link: &Link) -> String {
    format!("{}:nodes", link.key(NODES_TAG))
}
