//! What one attempt's reply means for the budgets: its cost, the provider's count, and any pause.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use pingora::http::ResponseHeader;

use super::exchange::Exchange;
use super::incident;
use crate::telemetry::GaugeGuard;
use outpace_admission::Permit;
use outpace_core::budget::{Observation, PauseState, PauseUpdate, Throttle};
use outpace_core::model::{
    Amount, ClockReading, Fields, JsonPath, Kind, Limit, Observe, Reply, Scope, Time,
};
use outpace_core::policy::Call;
use outpace_core::scan::{self, Scanner};
use outpace_core::throttle::{Finding, Judge, providers_count};

pub struct Settlement {
    permit: Box<Permit>,
    /// After `permit`, so that a call counts until its limits are settled.
    _flying: GaugeGuard,
    handed: Time,
    scanner: Option<Box<Scanner>>,
    verdict: Verdict,
}

#[derive(PartialEq)]
enum Verdict {
    Open,
    /// This scope was paused on the head alone, until this time on the store's clock, and the body
    /// may yet say otherwise.
    Provisional(Scope, Time),
    Clear,
    Throttle,
}

impl Settlement {
    pub fn handed(mut permit: Box<Permit>, exchange: &Exchange) -> Settlement {
        permit.mark_sent();
        Settlement {
            permit,
            _flying: exchange.gateway.metrics.track_in_flight(&exchange.record),
            handed: exchange.sent,
            scanner: None,
            verdict: Verdict::Open,
        }
    }

    pub fn is_throttle(&self) -> bool {
        matches!(self.verdict, Verdict::Throttle | Verdict::Provisional(..))
    }

    /// Whether [`Settlement::ended`] will read the reply.
    pub fn is_unfinished(&self) -> bool {
        self.scanner.is_some() || matches!(self.verdict, Verdict::Open | Verdict::Provisional(..))
    }

    /// Takes in the reply's head. Returns whether the throttle rules need its body.
    pub fn replied(&mut self, exchange: &Exchange, head: &ResponseHeader) -> bool {
        let Some(call) = &exchange.call else { return false };
        let latency = self.permit.mark_replied(call.provider.latency_credit);
        exchange.gateway.metrics.attempted(&exchange.record, Some((head.status, latency)));
        let reply = Reply { status: head.status, headers: &head.headers, fields: Fields::NONE };
        let mut wanted = judge(call).body_fields(reply);
        let rules_need_body = !wanted.is_empty();
        wanted.extend(call.cost_fields());
        let observed =
            call.budget_request.claims.iter().filter_map(|claim| claim.limit.observe.as_ref());
        wanted.extend(observed.flat_map(Observe::json_paths));
        if !wanted.is_empty() {
            let mut paths: Vec<JsonPath> = Vec::new();
            for path in wanted {
                paths.extend((!paths.contains(path)).then(|| path.clone()));
            }
            self.scanner = Scanner::new(paths, &head.headers).map(Box::new);
        }
        read_accounts(&mut self.permit, call, reply, false, exchange.gateway.clock.read());
        rules_need_body
    }

    /// Leaves the verdict on a success to the end of its body.
    pub async fn await_body(&mut self, exchange: &Exchange, head: &ResponseHeader) {
        self.pause_on_head(exchange, head).await;
        // A stream may run for minutes, and no other call could go while it is the probe.
        if let Some(call) = &exchange.call
            && scan::is_event_stream(&head.headers)
            && !self.is_throttle()
        {
            self.permit.mark_not_throttled(call.provider.throttling.ramp);
            self.permit.commit();
        }
    }

    pub fn scan(&mut self, chunk: &Bytes) {
        if let Some(scanner) = &mut self.scanner {
            scanner.push(chunk);
        }
    }

    pub async fn pause_on_head(&mut self, exchange: &Exchange, head: &ResponseHeader) {
        let Some(call) = &exchange.call else { return };
        let reply = Reply { status: head.status, headers: &head.headers, fields: Fields::NONE };
        if let Some(finding) = judge(call).judge(reply, exchange.gateway.clock.read()) {
            let scope = call.scope(&finding.pause);
            let gate = self.pause(exchange, call, &scope, &finding).await;
            let pause = gate.and_then(|gate| gate.pause);
            let until = pause.map(|pause| if pause.held { Time::NEVER } else { pause.until });
            self.verdict = Verdict::Provisional(scope, until.unwrap_or_default());
        }
        self.permit.commit();
    }

    /// Judges the reply on what has been read of it. Returns whether the call is to be tried again.
    pub async fn conclude(
        &mut self,
        exchange: &Exchange,
        head: &ResponseHeader,
        may_retry: bool,
    ) -> bool {
        let Some(call) = &exchange.call else { return false };
        let gateway = &exchange.gateway;
        let finding = judge(call).judge(reply(head, &self.scanner), gateway.clock.read());
        let finding = finding.map(|finding| (call.scope(&finding.pause), finding));
        let mistaken = match &self.verdict {
            Verdict::Provisional(paused, until)
                if finding.as_ref().is_none_or(|(scope, _)| scope != paused) =>
            {
                Some((paused.clone(), *until))
            }
            _ => None,
        };
        let retry = match finding {
            Some((scope, finding)) => {
                Box::pin(self.throttled(exchange, call, head, (scope, finding), may_retry)).await
            }
            None => {
                self.verdict = Verdict::Clear;
                self.permit.mark_not_throttled(call.provider.throttling.ramp);
                false
            }
        };
        // Only now, or waiting calls could be let go before the pause stands. Past its end, the
        // mistaken pause may have given way to another reply's.
        if let Some((paused, until)) = mistaken
            && gateway.admission.store().now() < until
        {
            let retract = gateway.admission.update_pause(
                &call.provider.partition,
                &paused,
                PauseUpdate::Retract,
            );
            let _ = Box::pin(retract).await;
        }
        self.permit.commit();
        retry
    }

    async fn throttled(
        &mut self,
        exchange: &Exchange,
        call: &Call,
        head: &ResponseHeader,
        (scope, finding): (Scope, Finding),
        may_retry: bool,
    ) -> bool {
        let (gateway, provider) = (&exchange.gateway, &call.provider);
        self.verdict = Verdict::Throttle;
        let load = gateway.admission.load(&provider.partition);
        let received = gateway.clock.now();
        let gate = self.pause(exchange, call, &scope, &finding).await;
        let wait = match gate.as_ref().and_then(|gate| gate.pause.as_ref()) {
            Some(pause) if pause.held => None,
            Some(pause) => Some(pause.until - gateway.admission.store().now()),
            None => Some(finding.wait.max(provider.throttling.backoff.first)),
        };
        exchange.courier.iter().for_each(|courier| courier.throttled(wait));
        let retry = may_retry
            && gate.is_some()
            && !finding.exhausted
            && wait.is_some_and(|wait| wait <= exchange.max_wait())
            && gateway.retries.take_retry(&provider.name, provider.retry.budget, received);
        give_back(&mut self.permit, call, |limit| limit.free_throttled);
        gateway.metrics.throttled(&exchange.record, finding.hint);
        let resume_at = wait.map(|wait| gateway.clock.now() + wait);
        let handling = incident::Handling { received, load, scope, resume_at, retry };
        incident::record(exchange, call, head, finding, handling);
        retry
    }

    async fn pause(
        &mut self,
        exchange: &Exchange,
        call: &Call,
        scope: &Scope,
        finding: &Finding,
    ) -> Option<PauseState> {
        let throttle = Throttle {
            wait: finding.wait,
            backoff: call.provider.throttling.backoff,
            exhausted: finding.exhausted,
            hold: finding.hold,
            jitter: fastrand::f64(),
        };
        let order = PauseUpdate::Throttle(throttle, self.permit.take_recovery(scope));
        let gate =
            exchange.gateway.admission.update_pause(&call.provider.partition, scope, order).await;
        gate.inspect_err(|error| tracing::error!(%error, "a pause may not outlast a restart")).ok()
    }

    /// The reply's body has ended. One that is not `whole` keeps its estimates.
    pub async fn ended(&mut self, exchange: &Exchange, head: &ResponseHeader, whole: bool) {
        let Some(call) = &exchange.call else { return };
        let now = exchange.gateway.clock.read();
        if whole && self.scanner.is_some() {
            read_accounts(&mut self.permit, call, reply(head, &self.scanner), true, now);
        }
        // A stream may break off just after the event that says stop.
        let said_stop = || judge(call).judge(reply(head, &self.scanner), now).is_some();
        match self.verdict {
            Verdict::Clear => {}
            Verdict::Throttle => give_back(&mut self.permit, call, |limit| limit.free_throttled),
            Verdict::Open if !whole && head.status.is_success() && !said_stop() => {}
            Verdict::Open | Verdict::Provisional(..) => {
                Box::pin(self.conclude(exchange, head, false)).await;
            }
        }
    }

    /// Gives back the call's slots, and notes what the attempt cost.
    pub fn close(self, exchange: &mut Exchange) {
        let Exchange { gateway, call: Some(call), record, .. } = exchange else { return };
        let now = gateway.clock.read();
        record.upstream += now.time - self.handed;
        for (claim, cost) in call.budget_request.claims.iter().zip(self.permit.costs()) {
            if claim.limit.kind != Kind::Concurrency {
                gateway.metrics.spent(record, claim, cost, now);
                record.add_spend(&claim.limit.name, cost);
            }
        }
    }
}

fn judge(call: &Call) -> Judge<'_> {
    let route = call.route.as_ref().map(|route| route.name.as_str());
    Judge { throttling: &call.provider.throttling, route, claims: &call.budget_request.claims }
}

fn reply<'a>(head: &'a ResponseHeader, scanner: &'a Option<Box<Scanner>>) -> Reply<'a> {
    let fields = scanner.as_ref().map_or(Fields::NONE, |scanner| scanner.fields());
    Reply { status: head.status, headers: &head.headers, fields }
}

/// Settles costs and follows counts: those that the head shows, or those that take the body.
fn read_accounts(
    permit: &mut Permit,
    call: &Call,
    reply: Reply<'_>,
    from_body: bool,
    now: ClockReading,
) {
    for (at, claim) in call.budget_request.claims.iter().enumerate() {
        if let Some(cost) = call.settled_cost(at, reply) {
            permit.settle(at, cost);
        }
        let limit = &claim.limit;
        let Some(observe) = &limit.observe else { continue };
        if observe.json_paths().next().is_some() == from_body {
            let observation =
                providers_count(observe, limit.capacity, reply, now.time).map(|count| {
                    Observation {
                        remaining: count.remaining,
                        lasts: count.lasts.unwrap_or_else(|| until_reset(limit, now)),
                        resets_at: count.resets_at.unwrap_or_default(),
                        dated: count.dated.unwrap_or_default(),
                        admitted: Time::ZERO,
                    }
                });
            permit.observe(at, observation);
        }
    }
    if reply.status == StatusCode::NOT_MODIFIED {
        give_back(permit, call, |limit| limit.free_not_modified);
    }
}

fn until_reset(limit: &Limit, now: ClockReading) -> Duration {
    match limit.kind {
        Kind::Quota(_) => limit.end_of(now) - now.time,
        _ => limit.window().unwrap_or_default(),
    }
}

fn give_back(permit: &mut Permit, call: &Call, is_free: impl Fn(&Limit) -> bool) {
    for (at, claim) in call.budget_request.claims.iter().enumerate() {
        if is_free(&claim.limit) && claim.limit.kind != Kind::Concurrency {
            permit.settle(at, Amount::ZERO);
        }
    }
}
