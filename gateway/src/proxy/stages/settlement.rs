//! Reads one attempt's reply for what it cost, for the provider's counts and for a throttle, and
//! tells the attempt's permit.

use std::time::Duration;

use http::HeaderMap;
use outpace_admission::{Permit, STORE_PATIENCE};
use outpace_core::budget::{PauseState, PauseUpdate, Throttle};
use outpace_core::learn::Statement;
use outpace_core::model::{Amount, Fields, JsonPath, Kind, Limit, Reply, Scope, Time};
use outpace_core::policy::{Call, Metered};
use outpace_core::scan::{self, Scanner};
use outpace_core::throttle::{DetectedThrottle, ThrottleDetector};
use outpace_usage::Measure;
use pingora::http::ResponseHeader;

use super::incident::{self, Handling};
use super::metering;
use super::route::Routed;
use crate::telemetry::{CallRecord, GaugeGuard, has_long_history};

pub struct Settlement<'p> {
    routed: &'p Routed,
    call: &'p Call,
    permit: Box<Permit>,
    /// Dropped after `permit`, so that the call counts as in flight until its limits are settled.
    _in_flight: GaugeGuard,
    sent_at: Time,
    scanner: Option<Box<Scanner>>,
    throttling: ThrottleState,
    /// For the history. `None` until the reply has ended.
    used: Option<Vec<(Measure, f64)>>,
}

enum ThrottleState {
    Undecided,
    /// The head alone looked like a throttle, so this scope is paused until this time on the
    /// store's clock. The body may still show that it was none.
    Suspected(Scope, Time),
    NotThrottled,
    /// With the length of the pause, or zero if it lasts until an operator ends it.
    Throttled(Duration),
}

/// The part of a reply that has just come.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Head,
    Body,
    /// As much of the body as came before the provider or the caller broke off.
    BrokenBody,
    Trailers,
}

impl<'p> Settlement<'p> {
    /// The request is about to be written to its connection.
    pub fn begin(
        routed: &'p Routed,
        call: &'p Call,
        mut permit: Box<Permit>,
        sent_at: Time,
        record: &mut CallRecord,
    ) -> Settlement<'p> {
        permit.mark_sent();
        record.using = metering::used(call, None, None);
        let (_in_flight, throttling) =
            (routed.gateway.metrics.track_in_flight(record), ThrottleState::Undecided);
        Settlement {
            routed,
            call,
            permit,
            _in_flight,
            sent_at,
            scanner: None,
            throttling,
            used: None,
        }
    }

    pub fn is_throttle(&self) -> bool {
        matches!(self.throttling, ThrottleState::Throttled(_) | ThrottleState::Suspected(..))
    }

    /// How long the reply paused its scope, or zero if an operator must end the pause.
    pub fn pause(&self) -> Option<Duration> {
        if let ThrottleState::Throttled(wait) = self.throttling { Some(wait) } else { None }
    }

    /// Whether [`Settlement::read_end`] will look at the reply.
    pub fn needs_end_of_body(&self) -> bool {
        self.scanner.is_some()
            || self.call.is_recorded()
            || matches!(self.throttling, ThrottleState::Undecided | ThrottleState::Suspected(..))
    }

    /// `None` unless the policy reads fields of this reply's body.
    pub fn scanner(&mut self) -> Option<&mut Scanner> {
        self.scanner.as_deref_mut()
    }

    /// Settles what the head shows. Returns whether a throttle rule needs the body.
    pub fn read_head(&mut self, head: &ResponseHeader, record: &CallRecord) -> bool {
        let (gateway, call, reply) = (&self.routed.gateway, self.call, reply(head, &None));
        let latency = self.permit.mark_replied(call.provider.latency_credit);
        gateway.metrics.attempted(record, Some((head.status, latency)));

        let mut wanted = detector(call).body_fields(reply);
        let rules_need_body = !wanted.is_empty();
        wanted.extend(call.cost_fields());
        let claims = call.budget_request.claims.iter();
        wanted.extend(claims.flat_map(|claim| claim.limit.json_paths()));
        if !wanted.is_empty() || call.bill.is_some() {
            let mut paths: Vec<JsonPath> = Vec::new();
            for path in wanted {
                paths.extend((!paths.contains(path)).then(|| path.clone()));
            }
            let usage = call
                .bill
                .as_ref()
                .map(|bill| [bill.count_fields().cloned().collect(), bill.text_fields().to_vec()]);
            self.scanner =
                Scanner::for_usage(paths, usage.unwrap_or_default(), &head.headers).map(Box::new);
        }
        self.read_usage(reply, Part::Head, record);
        rules_need_body
    }

    /// Settles the costs that the reply states, and follows what it says of each limit. That is read
    /// once: from the body if the limit has a JSON source, and otherwise from the head.
    fn read_usage(&mut self, reply: Reply<'_>, part: Part, record: &CallRecord) {
        let (gateway, call, permit) = (&self.routed.gateway, self.call, &mut *self.permit);

        for (index, claim) in call.budget_request.claims.iter().enumerate() {
            let is_stated = claim.limit.observe.is_some() || claim.limit.auto.is_some();
            let is_read_now = is_stated
                && part != Part::BrokenBody
                && claim.limit.json_paths().next().is_some() == (part == Part::Body);
            let limit = &permit.request().claims[index].limit;
            let statement = is_read_now.then(|| Statement::read(limit, reply, gateway.clock.now()));
            let capacity = statement
                .as_ref()
                .and_then(|it| it.amount)
                .map_or(limit.capacity, |it| it.min(limit.capacity));
            let was_open = limit.is_open();
            let oversized = || {
                call.oversized_cost(index, capacity, reply.status).filter(|_| part == Part::Head)
            };
            if let Some(cost) = call.settled_cost(index, reply).or_else(oversized) {
                permit.settle(index, cost);
                // Once the first amount is stated, the spend is carried into a bucket and cannot be refunded.
                if was_open && statement.is_some() {
                    permit.commit();
                }
            }
            if let Some(statement) = statement {
                if statement.has_bad_value {
                    gateway.metrics.ignored_statement(record, &claim.limit.name);
                }
                permit.note_statement(index, &statement);
            }
        }
        refund(permit, call, |limit| limit.refunds(reply.status.as_u16()));
    }

    /// For a success that a rule on the body could still turn into a throttle.
    pub async fn decide_after_body(&mut self, head: &ResponseHeader) {
        self.pause_on_head(head).await;
        // An event stream may run for minutes. If it is a pause's probe, no other call could go in
        // that time, so its head is taken as proof that the pause is over.
        if scan::is_event_stream(&head.headers) && !self.is_throttle() {
            self.permit.mark_not_throttled(self.call.provider.throttling.ramp);
            self.permit.commit();
        }
    }

    /// Pauses the scope at once if the head alone looks like a throttle.
    pub async fn pause_on_head(&mut self, head: &ResponseHeader) {
        let now = self.routed.gateway.clock.read();
        if let Some(throttle) = detector(self.call).detect(reply(head, &None), now) {
            let scope = self.call.scope(&throttle.pause);
            let pause = self.pause_scope(&scope, &throttle).await.and_then(|state| state.pause);
            let until = pause.map(|pause| if pause.held { Time::NEVER } else { pause.until });
            self.throttling = ThrottleState::Suspected(scope, until.unwrap_or_default());
        }
        self.permit.commit();
    }

    /// Decides whether the reply is a throttle, on what has been read of it. Returns whether the
    /// call is to be retried.
    pub async fn decide(
        &mut self,
        head: &ResponseHeader,
        retry_within: Option<Duration>,
        record: &CallRecord,
    ) -> bool {
        let (gateway, call) = (&self.routed.gateway, self.call);
        let throttle = detector(call).detect(reply(head, &self.scanner), gateway.clock.read());
        let throttle = throttle.map(|throttle| (call.scope(&throttle.pause), throttle));
        let mistaken = match std::mem::replace(&mut self.throttling, ThrottleState::NotThrottled) {
            ThrottleState::Suspected(paused, until) => Some((paused, until)),
            _ => None,
        };
        let mistaken = mistaken
            .filter(|(paused, _)| throttle.as_ref().is_none_or(|(scope, _)| scope != paused));
        let mut retry = false;
        match throttle {
            Some(found) => retry = Box::pin(self.throttle(head, found, retry_within, record)).await,
            None => self.permit.mark_not_throttled(call.provider.throttling.ramp),
        }
        // A mistaken pause is lifted only after the right one stands, or waiting calls could go in
        // between. Once it has run out it is left alone: the scope's pause may be another reply's.
        if let Some((paused, until)) = mistaken
            && gateway.admission.store().now() < until
        {
            let key = call.provider.partition.pause(paused);
            let _ = Box::pin(gateway.admission.update_pause(&key, PauseUpdate::Retract)).await;
        }
        self.permit.commit();
        retry
    }

    /// Pauses the scope and records the incident. Returns whether the call is to be retried.
    async fn throttle(
        &mut self,
        head: &ResponseHeader,
        (scope, throttle): (Scope, DetectedThrottle),
        retry_within: Option<Duration>,
        record: &CallRecord,
    ) -> bool {
        let (gateway, provider) = (&self.routed.gateway, &self.call.provider);
        let (load, received) = (gateway.admission.load(&provider.partition), gateway.clock.now());
        let state = self.pause_scope(&scope, &throttle).await;
        let wait = match state.as_ref().and_then(|state| state.pause.as_ref()) {
            Some(pause) if pause.held => None,
            Some(pause) => Some(pause.until - gateway.admission.store().now()),
            None => Some(throttle.wait.max(provider.throttling.backoff.first)),
        };
        self.throttling = ThrottleState::Throttled(wait.unwrap_or_default());
        // Nothing is inferred from a server that is in trouble, or from credit that has run out.
        let is_explained = throttle.exhausted || head.status.is_server_error();
        if let Some(wait) = wait.filter(|_| !is_explained) {
            self.permit.mark_throttled(&scope, wait);
        }
        let retry = state.is_some()
            && !throttle.exhausted
            && !throttle.forbids_retry
            && wait.zip(retry_within).is_some_and(|(wait, most)| wait <= most)
            && gateway.retries.take_retry(&provider.name, provider.retry.budget, received);
        refund(&mut self.permit, self.call, |limit| limit.free_throttled);
        gateway.metrics.throttled(record, throttle.hint);
        let resume_at = wait.map(|wait| gateway.clock.now() + wait);
        let handling = Handling { received, load, scope, resume_at, retry };
        incident::record((self.routed, self.call), record, head, throttle, handling);
        retry
    }

    /// `None` if the pause could not be stored.
    async fn pause_scope(
        &mut self,
        scope: &Scope,
        throttle: &DetectedThrottle,
    ) -> Option<PauseState> {
        let provider = &self.call.provider;
        let pause = Throttle {
            wait: throttle.wait,
            backoff: provider.throttling.backoff,
            exhausted: throttle.exhausted,
            hold: throttle.hold,
            jitter: fastrand::f64(),
        };
        let update = PauseUpdate::Throttle(pause, self.permit.take_recovery(scope));
        let (admission, key) =
            (&self.routed.gateway.admission, provider.partition.pause(scope.clone()));
        let stored = admission.update_pause(&key, update);
        let state = match provider.is_watched() {
            true => tokio::time::timeout(STORE_PATIENCE, stored).await.ok()?,
            false => stored.await,
        };
        state.inspect_err(|error| tracing::error!(%error, "a pause may not outlast a restart")).ok()
    }

    /// Adds the trailers to `head`, so that rules read them as headers, and settles what they state.
    pub fn read_trailers(
        &mut self,
        head: &mut ResponseHeader,
        trailers: &HeaderMap,
        record: &CallRecord,
    ) {
        let (mut alone, ()) = http::Response::new(()).into_parts();
        (alone.status, alone.headers) = (head.status, trailers.clone());
        self.read_usage(reply(&alone.into(), &None), Part::Trailers, record);
        for (name, value) in trailers {
            let _ = head.append_header(name.clone(), value);
        }
        let now = self.routed.gateway.clock.read();
        if matches!(self.throttling, ThrottleState::NotThrottled)
            && detector(self.call).detect(reply(head, &self.scanner), now).is_some()
        {
            self.throttling = ThrottleState::Undecided;
        }
    }

    /// Settles what the body showed. Usage that has passed counts even if the body was not `whole`.
    pub async fn read_end(&mut self, head: &ResponseHeader, whole: bool, record: &CallRecord) {
        let (call, now) = (self.call, self.routed.gateway.clock.read());
        let (fields, metered) = self
            .scanner
            .as_ref()
            .map(|it| metering::read(call, head, it, whole))
            .unwrap_or_default();
        let filled = Reply { status: head.status, headers: &head.headers, fields: &fields };
        if self.scanner.is_some() {
            for index in 0..call.budget_request.claims.len() {
                let cost = metered.and_then(|it| call.billed_cost(index, it.tokens));
                cost.into_iter().for_each(|cost| self.permit.settle(index, cost));
            }
            self.read_usage(filled, if whole { Part::Body } else { Part::BrokenBody }, record);
        }
        self.used = Some(metering::used(call, Some(filled), metered));
        // A stream may break off just after the event that says stop.
        let said_stop = || detector(call).detect(reply(head, &self.scanner), now).is_some();
        match self.throttling {
            ThrottleState::NotThrottled => {}
            ThrottleState::Throttled(_) => refund(&mut self.permit, call, |it| it.free_throttled),
            ThrottleState::Undecided if !whole && head.status.is_success() && !said_stop() => {}
            ThrottleState::Undecided | ThrottleState::Suspected(..) => {
                Box::pin(self.decide(head, None, record)).await;
            }
        }
        if self.is_throttle() && head.status.is_success() {
            // A stream that was throttled after it had begun is paid for as far as it went.
            match metered.filter(|it| it.tokens.output > 0.0) {
                Some(Metered { tokens, .. }) => (0..call.budget_request.claims.len())
                    .filter_map(|index| Some((index, call.billed_cost(index, tokens)?)))
                    .for_each(|(index, cost)| self.permit.settle(index, cost)),
                None => self.used = Some(Vec::new()),
            }
        }
    }

    /// Puts in `record` what has passed of the reply, in case the attempt is never closed.
    pub fn note_progress(&self, head: &ResponseHeader, record: &mut CallRecord) {
        let Some(scanner) = &self.scanner else { return };
        let (fields, metered) = metering::read(self.call, head, scanner, false);
        let reply = Reply { status: head.status, headers: &head.headers, fields: &fields };
        record.using = metering::used(self.call, Some(reply), metered);
    }

    /// The provider did not process the request, so the attempt costs nothing.
    pub fn cancel(mut self, record: &mut CallRecord) {
        record.using.clear();
        self.permit.mark_unprocessed();
    }

    /// Gives back the attempt's concurrency slots, and adds what it cost to `record`.
    pub fn close(self, record: &mut CallRecord) {
        let (gateway, now) = (&self.routed.gateway, self.routed.gateway.clock.read());
        record.upstream += now.time - self.sent_at;
        let least = std::mem::take(&mut record.using);
        record.used.extend(self.used.unwrap_or(least));
        for (claim, cost) in self.permit.request().claims.iter().zip(self.permit.costs()) {
            if claim.limit.kind != Kind::Concurrency && !claim.limit.is_added_and_open() {
                gateway.metrics.spent(record, claim, cost, now);
                record.add_spend(&claim.limit.name, cost);
                let is_kept = cost > Amount::ZERO && has_long_history(&claim.limit);
                record.used.extend(
                    is_kept.then(|| (Measure::Spent(claim.key.limit.clone()), cost.as_f64())),
                );
            }
        }
    }
}

fn detector(call: &Call) -> ThrottleDetector<'_> {
    let route = call.route.as_ref().map(|route| route.name.as_str());
    ThrottleDetector {
        throttling: &call.provider.throttling,
        route,
        claims: &call.budget_request.claims,
    }
}

fn reply<'a>(head: &'a ResponseHeader, scanner: &'a Option<Box<Scanner>>) -> Reply<'a> {
    let fields = scanner.as_ref().map_or(Fields::NONE, |scanner| scanner.fields());
    Reply { status: head.status, headers: &head.headers, fields }
}

fn refund(permit: &mut Permit, call: &Call, is_free: impl Fn(&Limit) -> bool) {
    for (index, claim) in call.budget_request.claims.iter().enumerate() {
        if is_free(&claim.limit) && claim.limit.kind != Kind::Concurrency {
            permit.settle(index, Amount::ZERO);
        }
    }
}
