//! A node's side of one shard, as a state machine with no I/O and no clock.
//!
//! Inputs are the `handle_*` methods, and time is an argument. Outputs are their results, and the
//! jobs from [`State::poll_jobs`], which must reach Redis in that order. Each input reads the phase
//! and acts on it at once, so an operation is either sent or applied to the share, never both and
//! never neither.
//!
//! ```text
//!       handle_connected           handle_peers_back
//! Down -----------------> Joining ------------------> Up
//!  ^------------- handle_failure, from any phase ------'
//! ```

mod call;
mod heartbeat;
mod holdings;
mod in_order;
mod job;
mod last_seen;
mod members;
mod postponed;
mod presence;
mod reload;
mod replica;
mod share;
mod take;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use outpace_core::budget::{Availability, Correction, LimitStatus, PauseState, PauseUpdate};
use outpace_core::model::{
    BudgetKey, BudgetRequest, Claim, Partition, PauseKey, PolicySummary, SharedStore, Time,
};

use self::holdings::Holdings;
use self::job::OnReply;
use self::last_seen::LastSeen;
use self::postponed::Postponed;
use self::presence::Nodes;
use self::share::{NoShare, Share};
use super::wire::{Granted, Intent, Notice, Operation};
use crate::{CurrentLimits, StoreError, StoreResult};

pub use self::call::RedisCall;

pub use self::job::{Job, Then};
pub use self::members::Members;
pub use self::postponed::CHECK_EVERY as CHECK_POSTPONED_EVERY;
pub use self::presence::{Haste, NODE_TIMEOUT, SILENT_AFTER};
pub use self::replica::Replica;

const WRONG_SECRET: &str =
    "this node's server.secret is not that of the nodes before it; list theirs after it";
/// A write-back sends this many jobs at a time, since each must be answered within the timeout.
const JOBS_AT_ONCE: usize = 256;
/// How long the time of a change to a pause is remembered while Redis is up.
const REMEMBER_CHANGES: Duration = Duration::from_secs(10);

pub struct State {
    phase: Phase,
    timeout: Duration,
    /// Emitted and not yet polled.
    jobs: Vec<Job>,
    /// Open to the driver, since what the members learn emits no job and does not depend on the phase.
    pub members: Members,
    pub nodes: Nodes,
    /// The same holds for notices, and for what is read from Redis after the write-back.
    pub replica: Replica,
    pub last_seen: LastSeen,
    holdings: Holdings,
    postponed: Postponed,
    haste: Haste,
    /// The replica has missed no message since this connection's start.
    has_heard_all: bool,
    /// A heartbeat has been sent since the share began.
    is_share_outdated: bool,
    silent_nodes: usize,
    limits: CurrentLimits,
    /// The number of the next write-back.
    round: u64,
    /// When the last outage began. Redis may have come back without its latest writes.
    lost_at: Option<Time>,
    /// The overflow budgets that have been warned of.
    overflowing: HashSet<BudgetKey>,
}

enum Phase {
    /// Not connected. Takes go to the share, or are refused.
    Down(Downtime),
    /// Connected. Takes wait until Redis has every node's spend, and other operations are sent.
    Joining {
        outage: Downtime,
        /// Redis has all of this node's spend and pauses, and only the other nodes are awaited.
        has_written_back: bool,
    },
    Up,
}

/// Lasts from a failure, or from the start, until Redis is up.
#[derive(Default)]
struct Downtime {
    error: StoreError,
    /// `None` if Redis has never been up, as nothing is then known to divide.
    share: Option<Share>,
    /// To be sent once Redis is back.
    unsent: Vec<Job>,
}

/// What became of a take.
pub enum TakeStatus {
    /// The reply will go to `on_reply`. If that is a block, these claims' statuses override it.
    Sent {
        full_windows: Vec<(usize, LimitStatus)>,
    },
    /// Try again once Redis is up, or has failed again.
    Joining,
    Granted(Granted),
    Blocked(Availability),
}

/// What the driver must report after a failure.
pub struct FailureReport {
    pub was_up: bool,
    pub was_connected: bool,
    /// The error differs from the last one of this outage.
    pub is_new: bool,
    pub uses_share: bool,
    /// Each must be called with the error.
    pub unanswered: Vec<OnReply>,
}

impl State {
    pub fn new(settings: &SharedStore, members: Members, max_unserved: usize) -> State {
        let mut nodes = Nodes::new(settings);
        nodes.set_longest_window(members.own().policy.longest_rate_window());
        State {
            phase: Phase::Down(Downtime::default()),
            timeout: settings.timeout,
            jobs: Vec::new(),
            members,
            nodes,
            holdings: Holdings::default(),
            postponed: Postponed::default(),
            haste: Haste::None,
            has_heard_all: false,
            is_share_outdated: false,
            silent_nodes: 0,
            last_seen: LastSeen::default(),
            limits: CurrentLimits::default(),
            replica: Replica::new(max_unserved),
            round: 0,
            lost_at: None,
            overflowing: HashSet::new(),
        }
    }

    pub fn poll_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.jobs.drain(..)
    }

    pub fn ensure_connected(&self) -> StoreResult<()> {
        if let Phase::Down(outage) = &self.phase { Err(outage.error.clone()) } else { Ok(()) }
    }

    pub fn ensure_up(&self) -> StoreResult<()> {
        match &self.phase {
            Phase::Down(outage) | Phase::Joining { outage, .. } => Err(outage.error.clone()),
            Phase::Up => Ok(()),
        }
    }

    /// What the claim's limit has left, by what this node has heard. `None` while Redis is down.
    pub fn estimate(&self, claim: &Claim, now: Time) -> Option<LimitStatus> {
        self.ensure_connected().ok()?;
        Some(self.last_seen.estimate(claim, (&self.replica, &self.holdings), now))
    }

    /// False if this node has heard of all the partition's pauses, and of none of this scope.
    pub fn may_be_paused(&self, key: &PauseKey, now: Time) -> bool {
        !self.replica.complete.contains(&key.partition)
            || self.replica.pauses.get(key).is_some_and(|pause| pause.idle_at() > now)
    }

    pub fn has_postponed(&self) -> bool {
        !self.postponed.is_empty()
    }

    pub fn trouble(&self) -> Option<String> {
        match &self.phase {
            Phase::Down(outage) | Phase::Joining { outage, .. } => Some(outage.error.to_string()),
            Phase::Up => self.members.has_wrong_secret.then(|| WRONG_SECRET.into()),
        }
    }
}

/// Inputs from calls and operators.
impl State {
    /// After a `second_failure` of the same take, Redis is not asked again even if it seems to be back.
    pub fn handle_take(
        &mut self,
        call: &mut RedisCall,
        intent: Intent,
        second_failure: Option<&StoreError>,
        on_reply: OnReply,
        now: Time,
    ) -> StoreResult<TakeStatus> {
        let request = &call.request;
        if self.lacks_secret_for(request) {
            return Err(StoreError(WRONG_SECRET.into()));
        }
        match (&mut self.phase, second_failure) {
            (Phase::Up, None) => {
                let full_windows = self.full_windows(request, now);
                let intent = if full_windows.is_empty() { intent } else { Intent::Peek };
                let operation = Operation::Take(self.prepare_take(call, intent, now));
                self.jobs.push(Job::new(&request.partition, &operation, Then::Reply(on_reply)));
                Ok(TakeStatus::Sent { full_windows })
            }
            (Phase::Up, Some(failure)) => Err(failure.clone()),
            (Phase::Joining { .. }, _) => Ok(TakeStatus::Joining),
            (Phase::Down(Downtime { error, share, .. }), _) => {
                let can_divide =
                    self.nodes.shares() && self.replica.complete.contains(&request.partition);
                let share = share.as_mut().filter(|_| can_divide).ok_or_else(|| error.clone())?;
                reload::update_claims(&mut call.request, &self.limits);
                let known = (&mut self.replica, &self.holdings);
                let outcome = share
                    .take(known, &call.request, intent != Intent::Peek, now)
                    .map_err(|why| {
                        StoreError(match why {
                            NoShare::TooSmall(limit) => {
                                format!("{error}, and this node's part of {limit} is too small")
                            }
                            NoShare::NotYet => format!(
                                "{error}, and this node has joined too lately to have a share"
                            ),
                            NoShare::Lapsed => format!("{error}, for longer than share_for"),
                        })
                    })?;
                if let Ok(granted) = &outcome {
                    call.round = Some(self.round);
                    self.admit(call, granted);
                }
                Ok(outcome.map_or_else(TakeStatus::Blocked, TakeStatus::Granted))
            }
        }
    }

    /// Redis has admitted the call.
    pub fn handle_grant(&mut self, call: &mut RedisCall, granted: &Granted) {
        let mut limits = call.request.claims.iter().zip(&granted.availability.limits);
        call.had_room =
            limits.all(|(claim, it)| it.remaining + it.remaining > claim.limit.capacity);
        self.admit(call, granted);
        self.last_seen.note(&call.request, &granted.availability, granted.at);
        let (provider, max_scopes) = (&call.request.partition, call.request.max_scopes);
        for (index, claim) in call.request.claims.iter().enumerate() {
            if claim.key.scope != call.scopes[index] && self.overflowing.insert(call.key(index)) {
                tracing::warn!(%provider, limit = %claim.limit.name, max_scopes, "more scopes than max_scopes: the rest share one budget");
            }
        }
    }

    /// Corrects a call's claim. For `wakes_own`, see [`super::wire::Revise`].
    pub fn handle_correction(
        &mut self,
        (call, index, correction): (&RedisCall, usize, &Correction),
        wakes_own: bool,
        now: Time,
    ) {
        if call.is_concurrency(index) {
            self.holdings.change(call, index, correction.from, correction.to);
        }
        if let Some(correction) = self.postponed.pass((call, index, correction), now) {
            self.correct((call, index, &correction), wakes_own, now);
        }
    }

    /// Sends the postponed corrections that are due by `until`. Returns whether any are left.
    pub fn handle_postponed(&mut self, until: Time, now: Time) -> bool {
        for (call, index, correction) in self.postponed.take_due(until) {
            self.correct((&call, index, &correction), true, now);
        }
        self.has_postponed()
    }

    fn correct(&mut self, change: (&RedisCall, usize, &Correction), wakes_own: bool, now: Time) {
        let (call, index, _) = change;
        match &mut self.phase {
            Phase::Down(Downtime { share: Some(share), .. }) if !call.is_concurrency(index) => {
                let is_unwritten = call.round == Some(self.round);
                share.revise((&self.replica, &self.limits), change, is_unwritten, now);
            }
            // Redis is told of all holdings when it is back.
            Phase::Down(_) => {}
            _ => {
                let current = reload::current_claim(&self.limits, change, self.timeout, now);
                self.jobs.push(Job::correction(change, current, wakes_own));
            }
        }
    }

    /// A call reports on its part in the recovery of its pause scope at `index`.
    pub fn handle_recovery_update(
        &mut self,
        call: &RedisCall,
        index: usize,
        update: &PauseUpdate,
        now: Time,
    ) {
        let (partition, scope) = (&call.request.partition, &call.request.pause_scopes[index]);
        if self.ensure_connected().is_ok() {
            let operation = Operation::UpdatePause { scope, update };
            self.jobs.push(Job::new(partition, &operation, Then::Nothing));
        } else if let Some(pause) = self.replica.pauses.get_mut(&partition.pause(scope.clone())) {
            pause.apply(update, now);
        }
    }

    /// The policy has been reloaded.
    pub fn handle_policy(&mut self, policy: PolicySummary, limits: CurrentLimits, now: Time) {
        self.nodes.set_longest_window(policy.longest_rate_window());
        self.members.set_policy(policy);
        if let Phase::Down(outage) | Phase::Joining { outage, .. } = &mut self.phase {
            outage.share.iter_mut().for_each(|share| share.change_limits(&limits, now));
        }
        self.limits = limits;
    }

    /// Puts a meter in Redis under the limit that this node has for it, unless another node differs.
    pub fn handle_changed_limit(&mut self, key: &BudgetKey, now: Time) {
        let agreed = self.ensure_connected().is_ok() && !self.members.disputes(key);
        let limit = self.limits.of(key).filter(|_| agreed);
        self.jobs.extend(limit.map(|limit| reload::change_limit(key, limit, self.timeout, now)));
    }

    /// Emits a job that only Redis can answer, or fails if that is not connected.
    pub fn handle_job(&mut self, job: Job) -> StoreResult<()> {
        self.ensure_connected()?;
        self.jobs.push(job);
        Ok(())
    }

    /// Applies an update that Redis did not confirm to this node's copy, which Redis gets later.
    pub fn handle_failed_pause_update(
        &mut self,
        key: &PauseKey,
        update: &PauseUpdate,
        now: Time,
    ) -> PauseState {
        let is_connected = self.ensure_connected().is_ok();
        let pause = self.replica.pauses.entry(key.clone()).or_default();
        pause.apply(update, now);
        if is_connected {
            self.jobs.push(Job::merge_pause(key, pause, Then::ResendIfLost));
        }
        self.replica.pauses_changed.insert(key.clone(), now);
        pause.clone()
    }

    /// This node's hashes name other scopes than the others', so it would spend each budget twice.
    fn lacks_secret_for(&self, request: &BudgetRequest) -> bool {
        self.members.has_wrong_secret && request.claims.iter().any(|claim| !claim.listed)
    }

    fn admit(&mut self, call: &mut RedisCall, granted: &Granted) {
        call.scopes.clone_from(&granted.scopes);
        self.holdings.start(call, &granted.taken.charges, granted.at);
    }
}

/// Inputs from the connection.
impl State {
    /// A new connection has been made. What the last one may still deliver no longer counts.
    pub fn handle_connecting(&mut self) {
        self.nodes.own.epoch += 1;
    }

    /// Ends spending on the share, and prepares to give Redis all that it may lack. Call
    /// [`State::handle_flushed`] next.
    pub fn handle_connected(&mut self, may_have_lost_data: bool, now: Time) {
        let Phase::Down(outage) = &mut self.phase else { return };
        let Downtime { share, unsent, .. } = outage;
        // Jobs that are safe to lose are left from an earlier write-back, and are made anew.
        unsent.retain(|job| !matches!(job.then, Then::Nothing));
        if let Some(share) = share {
            self.lost_at = Some(share.since);
            unsent.splice(..0, self.replica.restore(share.since, now));
            share.write_back(self.round, now, unsent);
        }
        self.round += 1;
        // If Redis has this node's last heartbeat, it has all that came before that. It may have
        // ended such a pause since, so that must not be sent again.
        let confirmed = self.nodes.own.seen - self.timeout;
        for (key, pause) in &self.replica.pauses {
            let changed = self.replica.pauses_changed.get(key);
            if may_have_lost_data || changed.is_some_and(|at| *at >= confirmed) {
                unsent.push(Job::merge_pause(key, pause, Then::Nothing));
            }
        }
        // Holdings go first, since from here on a call may give its slot back.
        self.holdings.renew(None, now, &mut self.jobs);
        self.phase = Phase::Joining { outage: mem::take(outage), has_written_back: false };
    }

    /// Redis has run the write-back's jobs so far. Emits the next ones, and returns whether there
    /// were any.
    pub fn handle_flushed(&mut self) -> bool {
        let Phase::Joining { outage, has_written_back, .. } = &mut self.phase else { return false };
        let count = outage.unsent.len().min(JOBS_AT_ONCE);
        self.jobs.extend(outage.unsent.drain(..count));
        *has_written_back = count == 0;
        count > 0
    }

    /// The other nodes have written back too, or have taken too long.
    pub fn handle_peers_back(&mut self) {
        if let Phase::Joining { .. } = self.phase {
            self.phase = Phase::Up;
        }
    }

    /// The connection has failed, or could not be made. `lost` is every polled job that has no
    /// reply, oldest first. Each may or may not have been run.
    pub fn handle_failure(
        &mut self,
        error: &StoreError,
        lost: impl IntoIterator<Item = Job>,
        now: Time,
    ) -> FailureReport {
        let (was_up, was_connected) =
            (matches!(self.phase, Phase::Up), self.ensure_connected().is_ok());
        let terms = self.nodes.terms(self.timeout, now);
        let mut outage = match &mut self.phase {
            Phase::Down(outage) | Phase::Joining { outage, .. } => mem::take(outage),
            Phase::Up => {
                let share = Share::new(self.members.own().node.clone(), terms.clone(), now);
                Downtime { share: Some(share), ..Downtime::default() }
            }
        };
        if mem::take(&mut self.is_share_outdated) {
            outage.share.iter_mut().for_each(|share| share.begin_again(terms.clone()));
        }
        self.has_heard_all = false;
        let mut unanswered = Vec::new();
        for job in lost {
            match job.then {
                Then::Nothing => {}
                Then::ResendIfLost => outage.unsent.push(job),
                Then::Reply(on_reply) => unanswered.push(on_reply),
                Then::ChargeShareIfLost(debt) => {
                    let (call, index, correction) = &*debt;
                    if let Some(share) = &mut outage.share {
                        share.revise(
                            (&self.replica, &self.limits),
                            (call, *index, correction),
                            false,
                            now,
                        );
                    }
                }
            }
        }
        let is_new = mem::replace(&mut outage.error, error.clone()).0 != error.0;
        let uses_share = self.nodes.shares() && outage.share.is_some();
        self.phase = Phase::Down(outage);
        FailureReport { was_up, was_connected, is_new, uses_share, unanswered }
    }

    /// Until the write-back is prepared, a notice must not replace one that Redis may have lost. Nothing
    /// is missed, as every notice is read after the write-back.
    pub fn handle_notice(&mut self, partition: &Partition, notice: Notice, is_own: bool) {
        if let Phase::Down(_) = self.phase {
            return;
        }
        let key = || partition.budget(&notice.limit.name, notice.scope.clone());
        let is_served = is_own || self.last_seen.has(key());
        self.replica.add_notice(partition, notice, is_served);
    }

    /// All nodes have heard up to `stamp`.
    pub fn handle_confirmed(&mut self, stamp: Time) {
        if self.has_heard_all {
            self.nodes.all_heard = self.nodes.all_heard.max(stamp);
        }
    }

    /// Drops what has ended. During an outage the replica is kept whole, for the write-back.
    pub fn handle_sweep(&mut self, now: Time) {
        self.last_seen.sweep(now);
        if let Phase::Down(Downtime { share: Some(share), .. }) = &mut self.phase {
            share.sweep(now);
        } else if let Phase::Up = self.phase {
            self.replica.sweep(self.nodes.all_heard, now);
            self.replica.pauses_changed.retain(|_, at| now - *at < REMEMBER_CHANGES);
        }
    }

    /// A pause was published. Returns whether it was applied. Until Redis has this node's pauses it
    /// must not replace one, and nothing is missed, as every pause is read after the write-back.
    pub fn handle_pause_changed(&mut self, key: &PauseKey, pause: PauseState, now: Time) -> bool {
        let has_written_back =
            matches!(self.phase, Phase::Joining { has_written_back: true, .. } | Phase::Up);
        if has_written_back {
            self.replica.pauses_changed.insert(key.clone(), now);
            self.replica.pauses.insert(key.clone(), pause);
        }
        has_written_back
    }
}
