//! Getting a reply from the provider: wait for a turn, send, and try again where that is safe.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use pingora::http::RequestHeader;

use super::answer::Answer;
use super::downstream::Downstream;
use super::exchange::Exchange;
use super::settlement::Settlement;
use super::upstream::{self, Break, Upstream};
use super::{Failure, target};
use outpace_admission::{Permit, WaitOptions};
use outpace_core::model::Reason;

/// How often a call is sent again because a pooled connection turned out to be dead.
const MAX_RESENDS: u32 = 2;
/// For hosts of no provider.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

enum Attempt {
    Answered(Box<Answer>),
    /// The connection was dead before the call, which is safe to send again.
    Stale(Failure),
}

impl Exchange {
    /// Returns once the head of the reply that the caller is to get has come. Every attempt is
    /// admitted and charged on its own.
    pub async fn fetch(&mut self, downstream: &mut Downstream) -> Result<Box<Answer>, Failure> {
        let mut result = self.attempts(downstream).await;
        if let Err(Failure::Refused(refused)) = &mut result {
            refused.refusal.sent = self.record.attempts > 0;
        }
        result
    }

    async fn attempts(&mut self, downstream: &mut Downstream) -> Result<Box<Answer>, Failure> {
        let retry = self.target.provider.as_ref().map(|provider| provider.retry.attempts);
        // Each attempt at a deferred call is recorded, so it is its runner that tries again.
        let is_live = self.courier.is_none();
        let allowed = retry.filter(|_| is_live).unwrap_or(1);
        if allowed > 1 && self.record.attempts == 0 {
            self.gateway.retries.note_call(&self.record.provider, self.gateway.clock.now());
        }
        let mut resends = 0;
        loop {
            self.departure.iter().for_each(|departure| departure.set(false));
            let permit = self.admit(downstream).await?;
            self.departure.iter().for_each(|departure| departure.set(true));
            // Boxed, so that a call holds no memory for sending while it waits.
            let mut answer = match Box::pin(self.attempt(permit, downstream)).await? {
                Attempt::Answered(answer) => answer,
                Attempt::Stale(failure) if resends == MAX_RESENDS || !is_live => {
                    return Err(failure);
                }
                Attempt::Stale(_) => {
                    resends += 1;
                    continue;
                }
            };
            let may_retry = self.record.attempts - resends < allowed && self.can_repeat(downstream);
            if !answer.judge(self, may_retry).await {
                return Ok(answer);
            }
            Box::pin(answer.discard(self)).await;
        }
    }

    async fn admit(&mut self, downstream: &mut Downstream) -> Result<Option<Box<Permit>>, Failure> {
        let gateway = &self.gateway;
        if gateway.closed.load(Ordering::SeqCst) {
            return Err(Failure::refused(Reason::Overloaded, "the gateway is stopping"));
        }
        let Some(call) = &self.call else { return Ok(None) };
        let options = WaitOptions {
            arrived: self.record.arrived,
            max_wait: self.max_wait(),
            max_queue: call.provider.max_queue,
            generation: self.generation,
        };
        let began = gateway.clock.now();
        // Pinned here, or this future would hold it twice.
        let admitted = downstream
            .unless_left_queue(pin!(gateway.admission.admit(&call.budget_request, options)))
            .await;
        self.record.waited += gateway.clock.now() - began;
        let permit = admitted??;
        self.courier.iter().for_each(|courier| courier.admitted(&call.budget_request));
        self.availability = permit.availability().clone();
        for (claim, standing) in call.budget_request.claims.iter().zip(&self.availability.limits) {
            if standing.wait.is_some() {
                gateway.metrics.unenforced(&self.record, &claim.limit.name);
            }
        }
        Ok(Some(Box::new(permit)))
    }

    async fn attempt(
        &mut self,
        permit: Option<Box<Permit>>,
        downstream: &mut Downstream,
    ) -> Result<Attempt, Failure> {
        if let Some(delay) = permit.as_ref().map(|permit| permit.delay()).filter(|d| !d.is_zero()) {
            Box::pin(downstream.unless_left(tokio::time::sleep(delay))).await?;
            self.record.waited += delay;
        }
        let (origin, provider) = (&self.target.origin, self.target.provider.as_deref());
        let to = target::destination(&self.policy, origin, provider, self.target.named);
        let link = match self.gateway.dialer.reuse(&to, &self.head).await {
            Some(link) => link,
            None => {
                downstream
                    .unless_left(Box::pin(self.gateway.dialer.http(&to, &self.head)))
                    .await??
            }
        };
        let mut upstream = Upstream::new(link, provider.map_or(IDLE_TIMEOUT, |p| p.idle_timeout));
        let head = match self.clear_to_send(&mut upstream, downstream).await {
            Ok(head) => head,
            Err(failure) => {
                Box::pin(upstream.release(&self.gateway.dialer)).await;
                return Err(failure);
            }
        };

        downstream.body.rewind(self.can_repeat(downstream));
        self.record.attempts += 1;
        self.sent = self.gateway.clock.now();
        let settlement = permit.map(|permit| Settlement::handed(permit, self));
        let broke = match upstream.send(head, downstream).await {
            Ok(head) => match upstream.link.proxy_refusal(&head, &self.target.origin) {
                Some(refusal) => Break::Proxy(refusal),
                None => return Ok(Attempt::Answered(Answer::new(head, upstream, settlement))),
            },
            Err(broke) => broke,
        };
        if let Some(settlement) = settlement {
            self.gateway.metrics.attempted(&self.record, None);
            settlement.close(self);
        }
        let dialer = &self.gateway.dialer;
        let result = match broke {
            Break::Caller(failure) => Err(failure),
            Break::Proxy(refusal) => Err(refusal.into()),
            Break::Provider(error) => {
                let failure = upstream::refusal(&error, &self.target.origin).into();
                let again = upstream.was_stale(&error, dialer) && self.can_repeat(downstream);
                if again { Ok(Attempt::Stale(failure)) } else { Err(failure) }
            }
        };
        upstream.release(dialer).await;
        result
    }

    /// The last checks before a call goes, which end in the head to send.
    async fn clear_to_send(
        &self,
        upstream: &mut Upstream,
        downstream: &mut Downstream,
    ) -> Result<Box<RequestHeader>, Failure> {
        let head = upstream.prepare(&self.head, &self.target.origin, downstream)?;
        if downstream.left().now_or_never().is_some() {
            return Err(Failure::CallerLeft);
        }
        if let Some(courier) = &self.courier
            && !courier.hand_over(self.may_follow(self.record.attempts + 1)).await
        {
            return Err(Failure::CallerLeft);
        }
        Ok(head)
    }

    fn is_idempotent(&self) -> bool {
        self.call.as_ref().map_or(self.head.method.is_idempotent(), |call| call.idempotent)
    }

    fn can_repeat(&self, downstream: &Downstream) -> bool {
        self.is_idempotent() && downstream.can_replay()
    }
}
