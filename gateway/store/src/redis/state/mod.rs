//! A node's side of the shared store, as a state machine with no I/O and no clock.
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
mod in_order;
mod job;
mod last_seen;
mod leases;
mod members;
mod reload;
mod replica;
mod share;
mod silent;
mod take;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use outpace_core::budget::{Availability, Correction, LimitStatus, PauseState, PauseUpdate};
use outpace_core::model::{BudgetKey, BudgetRequest, PauseKey, PolicySummary, SharedStore, Time};

use self::job::OnReply;
use self::last_seen::LastSeen;
use self::leases::{Leases, RENEW_AFTER};
use self::replica::Replica;
use self::share::Share;
use self::silent::SILENT_AFTER;
use super::wire::{Granted, Intent, Member, Operation, Sharing};
use crate::{CurrentLimits, StoreError, StoreResult};

pub use self::call::RedisCall;
pub use self::job::{Job, Then};
pub use self::members::{Members, NODE_TIMEOUT};

const WRONG_SECRET: &str =
    "this node's server.secret is not that of the nodes before it; list theirs after it";
/// A write-back sends this many jobs at a time, since each must be answered within the timeout.
const JOBS_AT_ONCE: usize = 256;
/// How long the time of a change to a pause is remembered while Redis is up.
const REMEMBER_CHANGES: Duration = Duration::from_secs(10);

/// `L` is the driver's connection, which is only kept here.
pub struct State<L> {
    phase: Phase<L>,
    /// `on_failure: share`.
    shares: bool,
    timeout: Duration,
    /// Emitted and not yet polled.
    jobs: Vec<Job>,
    /// Open to the driver, since what the members learn emits no job and does not depend on the phase.
    pub members: Members,
    /// The same holds for notices, and for what is read from Redis after the write-back.
    pub replica: Replica,
    pub last_seen: LastSeen,
    leases: Leases,
    limits: CurrentLimits,
    /// The number of the next write-back.
    round: u64,
    /// When the last outage began. Redis may have come back without its latest writes.
    lost_at: Option<Time>,
    /// The overflow budgets that have been warned of.
    overflowing: HashSet<BudgetKey>,
}

enum Phase<L> {
    /// Not connected. Takes go to the share, or are refused.
    Down(Downtime),
    /// Connected. Takes wait until Redis has every node's spend, and other operations are sent.
    Joining {
        link: L,
        outage: Downtime,
        /// Redis has all of this node's spend and pauses, and only the other nodes are awaited.
        has_written_back: bool,
    },
    Up(L),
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

impl<L: Clone> State<L> {
    pub fn new(settings: &SharedStore, mut members: Members) -> State<L> {
        members.own.share = settings
            .share_on_failure
            .then(|| Sharing { parts: 1, held_for: settings.share_for.into() });
        State {
            phase: Phase::Down(Downtime::default()),
            shares: settings.share_on_failure,
            timeout: settings.timeout,
            jobs: Vec::new(),
            members,
            leases: Leases::default(),
            last_seen: LastSeen::default(),
            limits: CurrentLimits::default(),
            replica: Replica::default(),
            round: 0,
            lost_at: None,
            overflowing: HashSet::new(),
        }
    }

    pub fn poll_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.jobs.drain(..)
    }

    pub fn link(&self) -> StoreResult<&L> {
        match &self.phase {
            Phase::Down(outage) => Err(outage.error.clone()),
            Phase::Joining { link, .. } | Phase::Up(link) => Ok(link),
        }
    }

    /// What the request's limits have left, by what this node has heard. `None` while Redis is down.
    pub fn estimate(&self, request: &BudgetRequest, now: Time) -> Option<Availability> {
        self.link().ok()?;
        let limits = request
            .claims
            .iter()
            .map(|it| self.last_seen.estimate(it, (&self.replica, &self.leases), now));
        Some(Availability { limits: limits.collect(), pauses: Vec::new() })
    }

    pub fn trouble(&self) -> Option<String> {
        match &self.phase {
            Phase::Down(outage) | Phase::Joining { outage, .. } => Some(outage.error.to_string()),
            Phase::Up(_) => self.members.has_wrong_secret.then(|| WRONG_SECRET.into()),
        }
    }
}

/// Inputs from calls and operators.
impl<L: Clone> State<L> {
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
            (Phase::Up(_), None) => {
                let full_windows = take::full_windows(request, self.lost_at, now);
                let intent = if full_windows.is_empty() { intent } else { Intent::Peek };
                let known = (&self.members, &self.limits);
                let operation = take::operation(call, intent, known, self.timeout, now);
                self.jobs.push(Job::new(&request.partition, &operation, Then::Reply(on_reply)));
                Ok(TakeStatus::Sent { full_windows })
            }
            (Phase::Up(_), Some(failure)) => Err(failure.clone()),
            (Phase::Joining { .. }, _) => Ok(TakeStatus::Joining),
            (Phase::Down(Downtime { error, share, .. }), _) => {
                let can_divide = self.shares && self.replica.complete.contains(&request.partition);
                let share = share.as_mut().filter(|_| can_divide).ok_or_else(|| error.clone())?;
                reload::update_claims(&mut call.request, &self.limits);
                let known = (&mut self.replica, &self.leases);
                let outcome = share
                    .take(known, &call.request, intent != Intent::Peek, now)
                    .map_err(|limit| {
                        StoreError(format!("{error}, and this node's part of {limit} is too small"))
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
        self.admit(call, granted);
        self.last_seen.note(&call.request, &granted.availability, granted.at);
        let (provider, max_scopes) = (&call.request.partition, call.request.max_scopes);
        for (index, claim) in call.request.claims.iter().enumerate() {
            if claim.key.scope != call.scopes[index] && self.overflowing.insert(call.key(index)) {
                tracing::warn!(%provider, limit = %claim.limit.name, max_scopes, "more scopes than max_scopes: the rest share one budget");
            }
        }
    }

    /// `job` is [`Job::correction`] of the same arguments, which the driver encodes outside its lock.
    pub fn handle_correction(
        &mut self,
        call: &RedisCall,
        index: usize,
        correction: &Correction,
        job: Job,
        now: Time,
    ) {
        let unwritten = call.round == Some(self.round);
        let is_concurrency = call.is_concurrency(index);
        if is_concurrency {
            self.leases.set(call, index, Some(correction.to));
        }
        match &mut self.phase {
            // Redis has never heard of these slots.
            _ if is_concurrency && unwritten => {}
            Phase::Down(outage) if is_concurrency => outage.unsent.push(job),
            Phase::Down(Downtime { share: Some(share), .. }) => {
                share.revise(
                    (&self.replica, &self.limits),
                    (call, index, correction),
                    unwritten,
                    now,
                );
            }
            Phase::Down(_) => {}
            _ => {
                let updated =
                    reload::correction(&self.limits, (call, index, correction), self.timeout, now);
                self.jobs.push(updated.unwrap_or(job));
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
        if self.link().is_ok() {
            let operation = Operation::UpdatePause { scope, update };
            self.jobs.push(Job::new(partition, &operation, Then::Nothing));
        } else if let Some(pause) = self.replica.pauses.get_mut(&partition.pause(scope.clone())) {
            pause.apply(update, now);
        }
    }

    /// Stops renewing whatever slots the call still holds.
    pub fn handle_call_ended(&mut self, call: &RedisCall) {
        call.concurrency_claims().for_each(|index| self.leases.set(call, index, None));
    }

    /// The policy has been reloaded.
    pub fn handle_policy(&mut self, policy: PolicySummary, limits: CurrentLimits, now: Time) {
        self.members.set_policy(policy);
        if let Phase::Down(outage) | Phase::Joining { outage, .. } = &mut self.phase {
            outage.share.iter_mut().for_each(|share| share.change_limits(&limits, now));
        }
        self.limits = limits;
    }

    /// Puts a meter in Redis under the limit that this node has for it, unless another node differs.
    pub fn handle_changed_limit(&mut self, key: &BudgetKey, now: Time) {
        let agreed = self.link().is_ok() && !self.members.disputes(key);
        let limit = self.limits.of(key).filter(|_| agreed);
        self.jobs.extend(limit.map(|limit| reload::change_limit(key, limit, self.timeout, now)));
    }

    /// Emits a job that only Redis can answer, or fails if that is not connected.
    pub fn handle_job(&mut self, job: Job) -> StoreResult<()> {
        self.link()?;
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
        let is_connected = self.link().is_ok();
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
        self.leases.start(call, &granted.taken.charges, granted.at);
    }
}

/// Inputs from the connection.
impl<L: Clone> State<L> {
    /// Ends spending on the share, and prepares to give Redis all that it may lack. Call
    /// [`State::handle_flushed`] next.
    pub fn handle_connected(&mut self, link: L, may_have_lost_data: bool, now: Time) {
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
        let confirmed = self.members.own.seen - self.timeout;
        for (key, pause) in &self.replica.pauses {
            let changed = self.replica.pauses_changed.get(key);
            if may_have_lost_data || changed.is_some_and(|at| *at >= confirmed) {
                unsent.push(Job::merge_pause(key, pause, Then::Nothing));
            }
        }
        // Renewals go first, since from here on a call may give its slot back.
        self.leases.renew(Duration::ZERO, now, &mut self.jobs);
        self.phase = Phase::Joining { link, outage: mem::take(outage), has_written_back: false };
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
    pub fn handle_peers_back(&mut self, others: Vec<Member>, now: Time) {
        self.members.set_others(others, true, now);
        if let Phase::Joining { link, .. } = &self.phase {
            self.phase = Phase::Up(link.clone());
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
        let (was_up, was_connected) = (matches!(self.phase, Phase::Up(_)), self.link().is_ok());
        let mut outage = match &mut self.phase {
            Phase::Down(outage) | Phase::Joining { outage, .. } => mem::take(outage),
            Phase::Up(_) => {
                self.replica.sweep(now);
                let (node, others) = (self.members.own.node.clone(), self.members.nodes.clone());
                let share = Share::new(now, node, others);
                Downtime { share: Some(share), ..Downtime::default() }
            }
        };
        if let Some(share) = &mut outage.share {
            // A take that another node sends just before it finds this one silent may run a timeout later.
            let left_from = self.members.may_be_heard_until + SILENT_AFTER + self.timeout;
            let parts = self.members.parts();
            share.begin(parts, if parts > 1 { left_from } else { Time::ZERO });
        }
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
        let uses_share = self.shares && outage.share.is_some();
        self.phase = Phase::Down(outage);
        FailureReport { was_up, was_connected, is_new, uses_share, unanswered }
    }

    /// Only while Redis is up.
    pub fn handle_renewal_timer(&mut self, now: Time) {
        self.leases.renew(RENEW_AFTER, now, &mut self.jobs);
    }

    /// Drops what has ended. During an outage the replica is kept whole, for the write-back.
    pub fn handle_sweep(&mut self, now: Time) {
        self.last_seen.sweep(now);
        if let Phase::Down(Downtime { share: Some(share), .. }) = &mut self.phase {
            share.sweep(now);
        } else if let Phase::Up(_) = self.phase {
            self.replica.sweep(now);
            self.replica.pauses_changed.retain(|_, at| now - *at < REMEMBER_CHANGES);
        }
    }

    /// A pause was published. Returns whether it was applied. Until Redis has this node's pauses it
    /// must not replace one, and nothing is missed, as every pause is read after the write-back.
    pub fn handle_pause_changed(&mut self, key: &PauseKey, pause: PauseState, now: Time) -> bool {
        let has_written_back =
            matches!(self.phase, Phase::Joining { has_written_back: true, .. } | Phase::Up(_));
        if has_written_back {
            self.replica.pauses_changed.insert(key.clone(), now);
            self.replica.pauses.insert(key.clone(), pause);
        }
        has_written_back
    }
}
