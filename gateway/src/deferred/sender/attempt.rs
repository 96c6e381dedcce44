//! One attempt at a deferred call. It runs the stages that a live call does, and marks the call as
//! running in the store between connecting and sending.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::Time;
use outpace_core::policy::Provider;
use tokio_util::sync::CancellationToken;

use super::context::{Context, STORE_RETRY};
use super::memory::Allocation;
use super::order::{Position, SendConditions};
use super::outcome::{self, Next, NotSent, SendResult};
use super::plan::plan;
use super::reply_buffer::read_reply;
use crate::deferred::call::{Cause, State, StoredCall};
use crate::deferred::message::Request;
use crate::deferred::service::warn_if_for_review;
use crate::deferred::store::StateChange;
use crate::dial::Resend;
use crate::proxy::stages::{self, Connected, Planned, SendError};
use crate::proxy::{Downstream, Failure, cached};
use crate::telemetry::{CallRecord, Outcome};

/// How long a backlog waits when this node cannot open its first call.
const LOCKED_RETRY: Duration = Duration::from_secs(10);

pub struct Attempt {
    pub context: Arc<Context>,
    pub call: StoredCall,
    pub position: Position,
    /// Sorts the call among its caller's in the admission queue.
    pub arrived: Time,
    pub max_wait: Duration,
    /// The memory for the call, its request and its reply, which is held until the result is stored.
    pub memory: Vec<Allocation>,
}

/// How a call left its window.
pub enum Exit {
    /// It has been sent, and goes on in a task of its own.
    Sent,
    /// It cannot go before this time, and neither can the calls behind it.
    Blocked(Time),
    /// It has ended, or the window withdrew it.
    Gone,
}

impl Attempt {
    /// Returns as soon as the window has no more to do with the call. Calls join the admission
    /// queue in the order in which they are first polled.
    pub async fn start(self, sealed_request: Vec<u8>) -> Exit {
        let (progress, context) = (self.position.progress.clone(), self.context.clone());
        // However this ends, the calls behind must stop waiting for it.
        let _unblock = [&progress.admitted, &progress.committed, &progress.sent]
            .map(CancellationToken::drop_guard_ref);
        let mut attempt = Box::pin(self.run(sealed_request));
        tokio::select! {
            biased;
            exit = &mut attempt => exit,
            () = progress.sent.cancelled() => {
                context.tasks.spawn(attempt);
                Exit::Sent
            }
            () = progress.withdrawn() => Exit::Gone,
        }
    }

    async fn run(mut self, sealed_request: Vec<u8>) -> Exit {
        let deferred = &self.context.deferred;
        let Some(request) = deferred.open_request(&self.call, sealed_request) else {
            // Another node may have the secret, or this one may be given it back.
            if deferred.is_locked(&self.call) {
                tracing::error!(reference = %self.call.reference, "a deferred call waits for the secret that it was stored under; add that to server.secret");
                return Exit::Blocked(deferred.now() + LOCKED_RETRY);
            }
            let change = StateChange::of(&self.call, State::Failed, Cause::UNREADABLE);
            return self.store_unsent(change).await;
        };
        let mut provider = None;
        let result = loop {
            match self.run_stages(&request, &mut provider).await {
                Err(NotSent::Failed(Failure::Replan)) => {}
                result => break result,
            }
        };
        drop(request);

        let (provider, now) = (provider.as_deref(), self.context.deferred.now());
        match result {
            Ok(result) => self.store_sent(result, provider, now).await,
            Err(why) => match outcome::if_not_sent(&self.call, why, provider, self.max_wait, now) {
                Next::Change(change) => self.store_unsent(change).await,
                Next::Wait(span) => Exit::Blocked(now + span),
            },
        }
    }

    /// Sets `provider` to the call's provider under the present policy, if it has one.
    async fn run_stages(
        &mut self,
        request: &Request,
        provider: &mut Option<Arc<Provider>>,
    ) -> Result<SendResult, NotSent> {
        let gateway = self.context.gateway.clone();
        let downstream = &mut Downstream::detached(request.message.body.clone());
        let record = &mut CallRecord { arrived: self.arrived, ..CallRecord::default() };
        *provider = None;
        let planned = plan(&gateway, &self.call, request, downstream, record).await?;
        let Some(call) = planned.call() else { return Err(NotSent::Withdrawn) };
        *provider = Some(call.provider.clone());
        let attempts = self.call.attempts;
        let may_repeat_after = |sent| call.idempotent && sent < call.provider.deferral.attempts;
        if attempts > 0 && !may_repeat_after(attempts) {
            return Err(NotSent::NotRepeatable);
        }
        let is_repeatable = may_repeat_after(attempts + 1);

        let admitted = stages::admit(&planned, self.max_wait, downstream, record).await?;
        let conditions = self.position.admitted(&call.budget_request, &gateway.admission);
        let failures = self.call.requeues;
        let connected =
            Box::pin(stages::connect(admitted, None, failures, downstream, record)).await;
        let connected = connected.inspect_err(|it| planned.note_failure(it, downstream, record))?;
        self.mark_running(&conditions, is_repeatable).await?;
        self.position.ready_to_send().await;
        Ok(Box::pin(self.send(&planned, connected, is_repeatable, downstream, record)).await)
    }

    async fn mark_running(
        &mut self,
        conditions: &SendConditions,
        is_repeatable: bool,
    ) -> Result<(), NotSent> {
        if !self.position.commit(conditions).await {
            return Err(NotSent::Withdrawn);
        }
        let deferred = &self.context.deferred;
        match deferred.calls.mark_running(&self.call, is_repeatable, deferred.now()).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(NotSent::Withdrawn),
            Err(_) => Err(NotSent::StoreFailed),
        }
    }

    /// The send, settle and reply stages. There is no retry here: the store records each attempt,
    /// so a call that is to go again returns to its backlog.
    async fn send(
        &mut self,
        planned: &Planned,
        connected: Connected<'_>,
        is_repeatable: bool,
        downstream: &mut Downstream,
        record: &mut CallRecord,
    ) -> SendResult {
        // The metrics count this attempt as a retry if there were earlier ones.
        record.attempts = self.call.attempts;
        cached::before_bypass(planned);
        let settled = match stages::send(connected, downstream, record).await {
            Ok(sent) => Ok(stages::settle(sent, None, record).await),
            Err(SendError { resend: Resend::Unprocessed, .. }) => return SendResult::Unprocessed,
            Err(error) => Err(error.failure),
        };
        let settled = settled.inspect_err(|it| planned.note_failure(it, downstream, record));
        let may_renew = is_repeatable && self.call.cause != Cause::TOKEN_REJECTED;
        let has_new_token = match &settled {
            Ok(settled) => settled.replace_rejected_token(may_renew).await,
            Err(_) => false,
        };
        let waits_out_outage = planned.waits_out_outage();
        self.position.progress.answered.cancel();
        // Each attempt has a log line of its own. The figures on waiting are about live callers.
        (record.attempts, record.waited) = (1, Duration::ZERO);

        let reply = match cached::bypass(settled, planned, record).await {
            Ok(settled) => {
                let memory = (&self.context.memory, &mut self.memory);
                Ok(read_reply(settled, planned, memory, downstream, record).await)
            }
            Err(Failure::Refused(refused)) => {
                record.outcome = Outcome::Refused(refused.refusal.reason);
                Err(outcome::cause_of(refused.refusal))
            }
            Err(_) => Err(Cause::INTERRUPTED),
        };
        self.context.gateway.call_ended(record);
        SendResult::Sent { reply, is_repeatable, waits_out_outage, has_new_token }
    }

    async fn store_unsent(&self, change: StateChange) -> Exit {
        let deferred = &self.context.deferred;
        match deferred.change(change).await {
            Ok(Some(call)) if call.state == State::Waiting => Exit::Blocked(call.eligible),
            Ok(call) => {
                warn_if_for_review(call);
                Exit::Gone
            }
            Err(_) => Exit::Blocked(deferred.now() + STORE_RETRY),
        }
    }

    async fn store_sent(&self, result: SendResult, provider: Option<&Provider>, now: Time) -> Exit {
        let deferred = &self.context.deferred;
        let (mut change, reply) = outcome::if_sent(&self.call, result, provider, now);
        change.reply = reply.and_then(|reply| deferred.seal_reply(&self.call, &reply).ok());
        let is_requeued = change.to == State::Waiting;
        deferred.store_result(change).await;
        if is_requeued {
            self.position.backlog.requeues.send_replace(());
        }
        Exit::Sent
    }
}
