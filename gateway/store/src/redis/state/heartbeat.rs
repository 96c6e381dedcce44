//! Heartbeats: when one is due, what it says, and what its reply changes.

use std::time::Duration;

use outpace_core::model::{Name, Time};

use super::job::OnReply;
use super::presence::{Haste, NODE_TIMEOUT};
use super::{Job, Phase, State};
use crate::redis::wire::{Heartbeat, HeartbeatKind, HeartbeatReply, Presence};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// A node confirms what it has heard no more often than this, times the number of nodes. So the load
/// on Redis does not grow with them.
const GAP_IF_URGENT: Duration = Duration::from_micros(500);
const GAP_IF_ASKED: Duration = Duration::from_millis(10);

/// The epoch of a node whose process has ended. No holding of slots has so late a one.
const DEAD_EPOCH: u64 = 1 << 50;

impl State {
    /// How long after the last heartbeat the next is due.
    pub fn heartbeat_gap(&self) -> Duration {
        let gap = match self.haste {
            Haste::None => HEARTBEAT_EVERY,
            Haste::Asked => GAP_IF_ASKED,
            Haste::Urgent => GAP_IF_URGENT,
        };
        (gap * self.members.count() as u32).min(HEARTBEAT_EVERY)
    }

    pub fn hasten(&mut self, haste: Haste) {
        self.haste = self.haste.max(haste);
    }

    /// A message asks all nodes to confirm that they have heard up to `stamp`.
    pub fn handle_confirm(&mut self, stamp: Time, urgent: bool) {
        if self.has_heard_all {
            self.nodes.own.heard = self.nodes.own.heard.max(stamp);
            self.hasten(if urgent { Haste::Urgent } else { Haste::Asked });
        }
    }

    /// `node` has come or gone, or has another policy.
    pub fn handle_nodes_changed(&mut self, node: Name) {
        self.nodes.add_newcomer(node);
        self.hasten(Haste::Urgent);
    }

    /// The replica has all that was published before `stamp`, and gets all that is published later.
    pub fn handle_replica_loaded(&mut self, stamp: Time) {
        (self.nodes.own.heard, self.has_heard_all) = (stamp, true);
    }

    /// Emits a heartbeat. Only one may be in flight.
    pub fn handle_heartbeat(&mut self, kind: HeartbeatKind, on_reply: OnReply, now: Time) {
        let writes = matches!(kind, HeartbeatKind::Join | HeartbeatKind::Stay);
        let (own, is_first) = (self.nodes.own, self.nodes.own.seen == Time::ZERO);
        let presence = writes.then(|| self.nodes.announce(now + self.timeout, now));
        if let Some(presence) = presence {
            // Redis checks each holding against this node's part, before others can count on that part.
            self.holdings.renew(
                Some(own.parts).filter(|it| *it == presence.parts),
                now,
                &mut self.jobs,
            );
            self.haste = Haste::None;
            self.is_share_outdated = true;
        }
        let sends_member = writes && std::mem::take(&mut self.members.is_unsent);
        let is_join = kind == HeartbeatKind::Join;
        let heartbeat = Heartbeat {
            kind,
            presence,
            member: (sends_member || is_join).then(|| self.members.own()),
            last_seen: (!is_first).then_some(own.seen),
            known: (kind == HeartbeatKind::Check).then_some(&self.nodes.others),
            dead: self.members.dead(|node| {
                let holds_slots =
                    |it: &Presence| now >= it.seen + NODE_TIMEOUT && it.epoch < DEAD_EPOCH;
                writes && (is_first || self.nodes.others.get(node).is_some_and(holds_slots))
            }),
            version: self.members.version.filter(|_| writes),
        };
        self.jobs.push(Job::heartbeat(&heartbeat, on_reply));
    }

    /// Returns whether a share or a slot that was kept for another node may be free now.
    pub fn handle_heartbeat_reply(
        &mut self,
        kind: HeartbeatKind,
        reply: &mut HeartbeatReply,
    ) -> bool {
        // The check that follows needs what this node knew before.
        if reply.forgotten && kind == HeartbeatKind::Stay {
            return false;
        }
        let (now, is_stored) = (reply.now, kind != HeartbeatKind::Check);
        self.nodes.note_reply(reply, is_stored);
        let silent = self.nodes.others.values().filter(|it| it.is_silent(now)).count();
        let has_fewer_silent = silent < std::mem::replace(&mut self.silent_nodes, silent);
        let has_changed = self.members.version.replace(reply.version) != Some(reply.version);
        self.members.update(reply.members.take(), self.nodes.recent(now).cloned().collect(), now);
        if is_stored && self.nodes.parts_wanted(now) != self.nodes.own.parts {
            self.hasten(Haste::Urgent);
        }
        matches!(self.phase, Phase::Up) && (has_fewer_silent || has_changed)
    }
}
