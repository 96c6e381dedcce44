//! The cache's part in a live call: answer from it, wait for an equal call, or fetch and store.

use bytes::Bytes;
use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, RANGE, SET_COOKIE};
use http::{HeaderMap, Method, Response};
use outpace_cache::{
    Cache, CacheRequest, CacheStatus, CachedReply, EntryWriter, Fetch, FetchFailure, FetchWaiter,
    ForwardReason, Lookup, ReceivedHead, ReplyAction, SharedOutcome, Sharing, UrlHash,
};
use outpace_clock::Clock;
use outpace_core::budget::Resource;
use outpace_core::model::{Reason, Refusal};
use outpace_core::policy::Call;
use outpace_usage::Measure;
use pingora::http::{RequestHeader, ResponseHeader};
use smallvec::SmallVec;

use super::fetch::{CacheHooks, fetch};
use super::stages::{self, BodySink, Planned, Routed, Settled};
use super::{Downstream, Failure};
use crate::telemetry::{CacheResult, CallRecord, Outcome};

/// What the caller is to get once the provider has been asked.
enum Fetched<'p> {
    Stored(CacheResult, Box<CachedReply>),
    Live(Settled<'p>, Option<Box<EntryWriter<'p>>>),
}

/// Copies a reply into the cache, if it is to be stored.
struct CacheSink<'p> {
    writer: Option<Box<EntryWriter<'p>>>,
    clock: &'p Clock,
}

/// Answers a planned call.
pub async fn serve(
    planned: &Planned,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let gateway = &planned.routed.gateway;
    let (cache, mut sharing, mut read) = (&gateway.cache.local, Sharing::Share, Vec::new());
    let miss = loop {
        let has_key = planned.body_digest.is_some() || !downstream.has_body();
        let lookup = match request(planned, record).filter(|_| has_key) {
            Some(request) => cache.memory.lookup(&request, sharing, &read, gateway.clock.now()),
            None => Lookup::Bypass,
        };
        let (result, stored) = match lookup {
            Lookup::Read(missing) => {
                read.push(missing.key);
                Box::pin(cache.read(missing, &gateway.clock)).await;
                continue;
            }
            Lookup::Fetch(miss) => break Some(miss),
            Lookup::Bypass => {
                before_bypass(planned);
                break None;
            }
            Lookup::NotCached => {
                return Err(Failure::refused(
                    Reason::NotCached,
                    "the call asked for a cached reply only, and no stored reply fits it; send it \
                     without only-if-cached",
                ));
            }
            Lookup::Hit(stored) => (CacheResult::Hit, stored),
            Lookup::Shared(stored) => (CacheResult::Shared, stored),
            Lookup::HitAndRefresh(stored) => {
                let body = downstream.body.pieces().map(|it| &it[..]).collect::<Vec<_>>().concat();
                tokio::spawn(refresh(planned.routed.in_background(), body.into()));
                (CacheResult::Refreshing, stored)
            }
            Lookup::Wait(waiter) => {
                match wait_for_equal_call(waiter, planned, downstream, record).await? {
                    SharedOutcome::Reply(stored) => (CacheResult::Shared, stored),
                    SharedOutcome::LookUpAgain(next) => {
                        sharing = next;
                        continue;
                    }
                }
            }
        };
        return Box::pin(send_stored(result, stored, planned, downstream, record)).await;
    };

    // A miss and a bypass share one `fetch` and one `reply`, to keep a waiting call's future small.
    let hooks = miss.as_ref().map(|miss| hooks(miss, planned, record)).unwrap_or_default();
    let fetched = fetch(planned, &hooks, downstream, record).await;
    let fetched = match miss {
        Some(miss) => {
            let fetched = receive(miss, fetched, planned, record).await?;
            if matches!(fetched, Fetched::Live(..)) {
                gateway.metrics.cache.answered(record, CacheResult::Miss);
            }
            fetched
        }
        None => Fetched::Live(bypass(fetched, planned, record).await?, None),
    };
    match fetched {
        Fetched::Stored(result, stored) => {
            Box::pin(send_stored(result, *stored, planned, downstream, record)).await
        }
        Fetched::Live(settled, writer) => {
            let mut sink = CacheSink { writer, clock: &gateway.clock };
            Box::pin(stages::reply(settled, &mut sink, downstream, record)).await
        }
    }
}

/// `None` unless the call is a read with the cache on.
fn request<'p>(planned: &'p Planned, record: &CallRecord) -> Option<CacheRequest<'p>> {
    let Routed { head, target, .. } = &planned.routed;
    let call = planned.call().filter(|_| is_get_or_head(head) || planned.body_digest.is_some())?;
    Some(CacheRequest {
        provider: &call.provider.name,
        rule: call.cache_rule()?,
        method: &head.method,
        origin: &target.origin,
        target: str::from_utf8(head.raw_path()).ok()?,
        headers: &head.headers,
        body: planned.body_digest.as_deref(),
        credential: planned.credential(),
        priority: record.priority,
        arrived: record.arrived,
    })
}

fn is_get_or_head(head: &RequestHeader) -> bool {
    matches!(head.method, Method::GET | Method::HEAD)
}

/// Whether the call may change what the provider would answer to a read.
fn is_write(planned: &Planned) -> bool {
    let method = &planned.routed.head.method;
    planned.call().is_some_and(|call| !method.is_safe() && !is_cacheable(call, method))
}

fn is_cacheable(call: &Call, method: &Method) -> bool {
    call.cache_rule().is_some_and(|rule| rule.covers(method))
}

/// Waits for the reply to an equal call that is already under way.
async fn wait_for_equal_call(
    waiter: FetchWaiter,
    planned: &Planned,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<SharedOutcome, Failure> {
    let (gateway, max_wait) = (&planned.routed.gateway, planned.max_wait(record));
    if Box::pin(is_leader_held_alone(&waiter, planned)).await {
        return Ok(SharedOutcome::LookUpAgain(Sharing::Alone));
    }
    // The reply to a POST may take minutes and cost money. Once the provider is working on it, a second
    // call would pay again and be no sooner.
    let is_worth_more = || planned.body_digest.is_some() && waiter.is_leader_admitted();
    if !max_wait.is_zero() || is_worth_more() {
        let (_counted, began) = (gateway.metrics.cache.track_waiter(), gateway.clock.now());
        // During an outage the equal call may hang. This one is then refused, or is the next probe.
        let finished = async {
            if tokio::time::timeout(max_wait, waiter.finished()).await.is_err() && is_worth_more() {
                waiter.finished().await;
            }
        };
        let ended = async {
            tokio::select! {
                () = finished => {}
                _ = planned.outage_that(|_| true) => {}
            }
        };
        let waited = Box::pin(downstream.unless_left(ended)).await;
        record.add_wait(Some("cache:equal_call".into()), began, gateway.clock.now());
        waited?;
    }
    let request = request(planned, record);
    let outcome = request.map(|request| waiter.outcome(&request, gateway.clock.now()));
    Ok(outcome.unwrap_or(SharedOutcome::LookUpAgain(Sharing::Alone)))
}

/// Whether the equal call is held by a pause or a limit that does not apply to this one, such as its caller's own.
async fn is_leader_held_alone(waiter: &FetchWaiter, planned: &Planned) -> bool {
    let both = waiter.leader_waiting_for().zip(planned.call().map(|call| &call.budget_request));
    let Some((leader, own)) = both.filter(|(leader, own)| leader.caller != own.caller) else {
        return false;
    };
    let availability = planned.routed.gateway.admission.peek(leader).await.unwrap_or_default();
    let limits =
        availability.violated(leader).map(|(index, _)| Resource::limit(&leader.claims[index]));
    let mut holding = limits.chain(availability.pause_blocks(leader).map(|block| block.resource));
    holding.any(|resource| Resource::all_of(own).all(|needed| needed != resource))
}

fn hooks(miss: &Fetch<'_>, planned: &Planned, record: &CallRecord) -> CacheHooks {
    let condition = request(planned, record).and_then(|request| miss.condition(&request));
    let admitted_flag = miss.admitted_flag();
    if let Some((flag, call)) = admitted_flag.as_ref().zip(planned.call()) {
        flag.set_needs(&call.budget_request);
    }
    CacheHooks { condition, admitted_flag }
}

/// Tells the cache how the fetch for a miss ended, and learns what to give the caller.
async fn receive<'p>(
    miss: Fetch<'p>,
    mut fetched: Result<Settled<'p>, Failure>,
    planned: &Planned,
    record: &mut CallRecord,
) -> Result<Fetched<'p>, Failure> {
    let (Some(request), Some(call)) = (request(planned, record), planned.call()) else {
        return Ok(Fetched::Live(fetched?, None));
    };
    if let Ok(reply) = &mut fetched
        && request.rule.drop_cookies
    {
        reply.head_mut().remove_header(&SET_COOKIE);
    }
    let (now, reason) = (planned.routed.gateway.clock.now(), miss.reason());
    let failure = match &fetched {
        Ok(reply) if reply.is_throttle() => Some(FetchFailure::Limited(Some(reply.head().status))),
        Ok(reply) => matches!(reply.head().status.as_u16(), 500 | 502..=504)
            .then_some(FetchFailure::Failed(Some(reply.head().status))),
        Err(Failure::Refused(refused)) => failure_in(&refused.refusal),
        Err(_) => None,
    };
    let stale = failure.and_then(|failure| miss.stale_reply(&request, failure, now));
    let action = match (&fetched, failure) {
        (Ok(reply), None | Some(FetchFailure::Failed(_))) if stale.is_none() => {
            let (status, headers) = (reply.head().status, &reply.head().headers);
            let (sent, limits) = (reply.sent_at(), &call.provider.limits);
            miss.receive(&request, &ReceivedHead { status, headers, sent, received: now, limits })
        }
        (_, failure) => {
            miss.abandon(failure);
            ReplyAction::Relay
        }
    };
    let (result, stored) = match (action, stale) {
        (ReplyAction::Validated(stored), _) => (CacheResult::Revalidated, stored),
        (_, Some(stored)) => (CacheResult::Stale, stored),
        (action, None) => {
            let mut reply = fetched?;
            let (status, writer) = match action {
                ReplyAction::Store(writer) => (CacheStatus::Stored(reason), Some(writer)),
                _ => (CacheStatus::Forwarded(reason), None),
            };
            add_status(reply.head_mut(), status);
            return Ok(Fetched::Live(reply, writer));
        }
    };
    if let Ok(reply) = fetched {
        Box::pin(stages::discard(reply, record)).await;
    }
    Ok(Fetched::Stored(result, Box::new(stored)))
}

fn failure_in(refusal: &Refusal) -> Option<FetchFailure> {
    match refusal.reason {
        reason if reason.is_limited() => Some(FetchFailure::Limited(None)),
        Reason::Dns
        | Reason::ConnectFailed
        | Reason::ConnectTimeout
        | Reason::UpstreamProxy
        | Reason::UpstreamFailed
        | Reason::UpstreamTimeout
        | Reason::ProviderDown => Some(FetchFailure::Unreachable),
        reason => reason.status().is_server_error().then_some(FetchFailure::Failed(None)),
    }
}

/// For a call whose reply is not for the cache, before it is sent.
pub fn before_bypass(planned: &Planned) {
    if is_write(planned) {
        planned.routed.gateway.cache.local.expect_write(|cache| outdated(cache, planned, None)[0]);
    }
}

fn outdated(cache: &Cache, planned: &Planned, reply: Option<&HeaderMap>) -> SmallVec<[UrlHash; 2]> {
    let Routed { target, head, .. } = &planned.routed;
    cache.outdated_by(&target.origin, str::from_utf8(head.raw_path()).unwrap_or_default(), reply)
}

/// For a call whose reply is not for the cache. If it was a write, the stored replies that it
/// outdates are dropped before its caller hears of it.
pub async fn bypass<'p>(
    mut fetched: Result<Settled<'p>, Failure>,
    planned: &Planned,
    record: &CallRecord,
) -> Result<Settled<'p>, Failure> {
    let Some(call) = planned.call() else { return fetched };
    let Routed { gateway, head, .. } = &planned.routed;
    let reply = fetched.as_ref().ok().map(Settled::head);
    // A write that got no reply may have been carried out.
    let wrote = reply.map_or(record.attempts > 0, |reply| reply.status.as_u16() < 400);
    if wrote && is_write(planned) {
        let urls = outdated(&gateway.cache.local.memory, planned, reply.map(|it| &it.headers));
        // Most POSTs go to a URL that nobody reads.
        let is_likely_cached = head.method != Method::POST && !call.provider.is_watched();
        Box::pin(gateway.cache.invalidate(&urls, is_likely_cached)).await;
    }
    if let Ok(reply) = &mut fetched
        && !call.provider.is_watched()
    {
        let is_read = is_get_or_head(head) || is_cacheable(call, &head.method);
        let reason = if is_read { ForwardReason::Bypass } else { ForwardReason::Method };
        add_status(reply.head_mut(), CacheStatus::Forwarded(reason));
    }
    fetched
}

async fn send_stored(
    result: CacheResult,
    stored: CachedReply,
    planned: &Planned,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let gateway = &planned.routed.gateway;
    record.outcome = if record.attempts == 0 { Outcome::Cached } else { Outcome::Forwarded };
    gateway.metrics.cache.answered(record, result);
    if let Some(used) = stored.used.as_ref().filter(|_| result.saves_call(record)) {
        record
            .used
            .extend(used.iter().map(|(unit, amount)| (Measure::Saved(unit.clone()), *amount)));
    }
    record.first_byte = (!stored.body.is_empty()).then(|| gateway.clock.now());
    let request = planned.call().map(|call| &call.budget_request);
    if let Some(request) = request.filter(|it| record.attempts == 0 && !it.claims.is_empty()) {
        // If the store cannot be reached, a hit is still served, without the RateLimit fields.
        record.availability = gateway
            .admission
            .store()
            .estimate(&gateway.admission.as_known(request))
            .await
            .unwrap_or_default();
    }
    let (mut parts, ()) = Response::new(()).into_parts();
    (parts.status, parts.headers) = (stored.status, stored.headers);
    let mut head = ResponseHeader::from(parts);
    add_status(&mut head, stored.cache_status);
    planned.decorate(&mut head, downstream, record);
    downstream.send_whole(head, stored.body).await
}

fn add_status(head: &mut ResponseHeader, status: CacheStatus) {
    let _ = head.append_header("Cache-Status", status.header());
}

/// Fetches the whole reply anew for a stale hit. If this fails, the next stale hit tries again.
async fn refresh(mut routed: Routed, body: Bytes) -> Option<()> {
    for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_RANGE, RANGE] {
        routed.head.remove_header(&name);
    }
    let record = &mut CallRecord::new(routed.head.method.clone(), routed.gateway.clock.now());
    let nobody = &mut Downstream::detached(body);
    let planned = &stages::plan(routed, nobody, record).await.ok()?;
    let gateway = &planned.routed.gateway;
    let miss =
        gateway.cache.local.memory.refresh(&request(planned, record)?, gateway.clock.now())?;
    let fetched = fetch(planned, &hooks(&miss, planned, record), nobody, record).await;
    match receive(miss, fetched, planned, record).await.ok()? {
        Fetched::Stored(..) => {}
        Fetched::Live(settled, None) => stages::discard(settled, record).await,
        Fetched::Live(settled, writer) => {
            let mut sink = CacheSink { writer, clock: &gateway.clock };
            let _ = stages::reply(settled, &mut sink, nobody, record).await;
        }
    }
    // It is nobody's call, but what it used has been paid for.
    gateway.note_usage_only(record);
    Some(())
}

impl BodySink for CacheSink<'_> {
    fn chunk(&mut self, chunk: &Bytes) {
        if let Some(writer) = &mut self.writer {
            writer.push(chunk);
        }
    }

    fn end(&mut self, is_throttle: bool, is_certain: bool, record: &CallRecord) {
        if let Some(mut writer) = self.writer.take().filter(|_| is_certain && !is_throttle) {
            let units = record.used.iter().filter_map(|(measure, amount)| match measure {
                Measure::Unit(unit) => Some((unit.clone(), *amount)),
                _ => None,
            });
            let units: Vec<_> = units.collect();
            writer.finish((!units.is_empty()).then(|| units.into()), self.clock.now());
        }
    }
}
