//! The cache's part in a call: answer from it, wait for an equal call, or fetch and keep the reply.

use bytes::Bytes;
use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, RANGE};
use http::{Method, Response};
use pingora::http::{RequestHeader, ResponseHeader};

use super::Failure;
use super::answer::{Answer, Tap};
use super::downstream::Downstream;
use super::exchange::{Exchange, Wishes};
use crate::telemetry::{CacheResult, CallRecord, Outcome};
use outpace_cache::{
    self as cache, CacheStatus, EntryWriter, Fetch, FetchFailure, FetchWaiter, ForwardReason,
    Lookup, ReceivedHead, ReplyAction, SharedOutcome, Sharing,
};
use outpace_clock::Clock;
use outpace_core::model::{Priority, Reason, Refusal};

/// What the caller is to get once the provider has been asked.
enum Fetched<'c> {
    Stored(CacheResult, Box<cache::CachedReply>),
    Live(Box<Answer>, Option<Box<EntryWriter<'c>>>),
}

struct Filler<'c> {
    fill: Option<Box<EntryWriter<'c>>>,
    clock: Clock,
}

/// Answers a planned call.
pub async fn serve(exchange: &mut Exchange, downstream: &mut Downstream) -> Result<(), Failure> {
    let gateway = exchange.gateway.clone();
    let mut sharing = Sharing::Share;
    let fetch = loop {
        let lookup = match request(exchange).filter(|_| !downstream.has_body()) {
            Some(request) => gateway.cache.lookup(&request, sharing, gateway.clock.now()),
            None => Lookup::Bypass,
        };
        let (result, stored) = match lookup {
            Lookup::Fetch(fetch) => break Some(fetch),
            Lookup::Bypass => break None,
            Lookup::NotCached => {
                return Err(Failure::refused(Reason::NotCached, "no stored reply fits this call"));
            }
            Lookup::Hit(stored) => (CacheResult::Hit, stored),
            Lookup::Shared(stored) => (CacheResult::Shared, stored),
            Lookup::HitAndRefresh(stored) => {
                tokio::spawn(refresh(in_background(exchange)));
                (CacheResult::Refreshing, stored)
            }
            Lookup::Wait(follower) => match follow(follower, exchange, downstream).await? {
                SharedOutcome::Reply(stored) => (CacheResult::Shared, stored),
                SharedOutcome::LookUpAgain(next) => {
                    sharing = next;
                    continue;
                }
            },
        };
        return Box::pin(send(result, stored, exchange, downstream)).await;
    };
    // Both cases share one `fetch` and one `relay`, which keeps a waiting call's future small.
    let condition = fetch.as_ref().and_then(|fetch| prepare(fetch, exchange));
    let fetched = exchange.fetch(downstream).await;
    let fetched = match fetch {
        Some(fetch) => {
            condition.map(|name| exchange.head.remove_header(&name));
            let fetched = receive(fetch, fetched, exchange).await?;
            if matches!(fetched, Fetched::Live(..)) {
                gateway.metrics.cache.answered(&exchange.record, CacheResult::Miss);
            }
            fetched
        }
        None => Fetched::Live(pass(fetched, exchange)?, None),
    };
    match fetched {
        Fetched::Stored(result, stored) => {
            Box::pin(send(result, *stored, exchange, downstream)).await
        }
        Fetched::Live(answer, fill) => {
            answer
                .relay(exchange, downstream, &mut Filler { fill, clock: gateway.clock.clone() })
                .await
        }
    }
}

/// `None` unless the call is a read with the cache on.
fn request(exchange: &Exchange) -> Option<cache::CacheRequest<'_>> {
    let Exchange { call, head, target, record, .. } = exchange;
    let call = call.as_ref().filter(|_| is_read(head))?;
    Some(cache::CacheRequest {
        provider: &call.provider.name,
        rule: call.cache_rule()?,
        method: &head.method,
        origin: &target.origin,
        target: str::from_utf8(head.raw_path()).ok()?,
        headers: &head.headers,
        priority: record.priority,
        arrived: record.arrived,
    })
}

fn is_read(head: &RequestHeader) -> bool {
    matches!(head.method, Method::GET | Method::HEAD)
}

async fn follow(
    follower: FetchWaiter,
    exchange: &mut Exchange,
    downstream: &mut Downstream,
) -> Result<SharedOutcome, Failure> {
    let (clock, max_wait) = (exchange.gateway.clock.clone(), exchange.max_wait());
    if !max_wait.is_zero() {
        let (_counted, began) = (exchange.gateway.metrics.cache.track_waiter(), clock.now());
        let landed = tokio::time::timeout(max_wait, follower.finished());
        let waited = Box::pin(downstream.unless_left(landed)).await;
        exchange.record.waited += clock.now() - began;
        waited?.ok();
    }
    let outcome = request(exchange).map(|request| follower.outcome(&request, clock.now()));
    Ok(outcome.unwrap_or(SharedOutcome::LookUpAgain(Sharing::Alone)))
}

/// Returns the name of the condition that it added to the request.
fn prepare(fetch: &Fetch<'_>, exchange: &mut Exchange) -> Option<http::HeaderName> {
    exchange.departure = fetch.admitted_flag();
    let (name, value) = fetch.condition(&request(exchange)?)?;
    exchange.head.insert_header(&name, value).ok().map(|()| name)
}

/// Tells the cache how its fetch ended.
async fn receive<'c>(
    fetch: Fetch<'c>,
    fetched: Result<Box<Answer>, Failure>,
    exchange: &mut Exchange,
) -> Result<Fetched<'c>, Failure> {
    let (Some(request), Some(call)) = (request(exchange), &exchange.call) else {
        return Ok(Fetched::Live(fetched?, None));
    };
    let (now, why) = (exchange.gateway.clock.now(), fetch.reason());
    let trouble = match &fetched {
        Ok(answer) if answer.is_throttle() => Some(FetchFailure::Limited(Some(answer.head.status))),
        Ok(answer) => matches!(answer.head.status.as_u16(), 500 | 502..=504)
            .then_some(FetchFailure::Failed(Some(answer.head.status))),
        Err(Failure::Refused(refused)) => trouble_in(&refused.refusal),
        Err(_) => None,
    };
    let stand_in = trouble.and_then(|trouble| fetch.stale_reply(&request, trouble, now));
    let verdict = match (&fetched, trouble) {
        (Ok(answer), None | Some(FetchFailure::Failed(_))) if stand_in.is_none() => {
            let (status, headers, limits) =
                (answer.head.status, &answer.head.headers, &call.provider.limits);
            fetch.receive(
                &request,
                &ReceivedHead { status, headers, sent: exchange.sent, received: now, limits },
            )
        }
        (_, trouble) => {
            fetch.abandon(trouble);
            ReplyAction::Relay
        }
    };
    let (result, stored) = match (verdict, stand_in) {
        (ReplyAction::Validated(stored), _) => (CacheResult::Revalidated, stored),
        (_, Some(stored)) => (CacheResult::Stale, stored),
        (verdict, None) => {
            let mut answer = fetched?;
            let (status, fill) = match verdict {
                ReplyAction::Store(fill) => (CacheStatus::Stored(why), Some(fill)),
                _ => (CacheStatus::Forwarded(why), None),
            };
            add_status(&mut answer.head, status);
            return Ok(Fetched::Live(answer, fill));
        }
    };
    if let Ok(answer) = fetched {
        Box::pin(answer.discard(exchange)).await;
    }
    Ok(Fetched::Stored(result, Box::new(stored)))
}

fn trouble_in(refusal: &Refusal) -> Option<FetchFailure> {
    match refusal.reason {
        reason if reason.is_limited() => Some(FetchFailure::Limited(None)),
        reason => reason.status().is_server_error().then_some(FetchFailure::Failed(None)),
    }
}

/// A call whose reply is not for the cache. A write outdates what is stored before its caller
/// learns of it.
pub fn pass(
    mut fetched: Result<Box<Answer>, Failure>,
    exchange: &Exchange,
) -> Result<Box<Answer>, Failure> {
    let Exchange { gateway, target, head, record, call: Some(_), .. } = exchange else {
        return fetched;
    };
    let reply = fetched.as_ref().ok().map(|answer| &answer.head);
    // A write that got no reply may have been carried out.
    let wrote = reply.map_or(record.attempts > 0, |reply| reply.status.as_u16() < 400);
    if wrote && !head.method.is_safe() {
        let url = str::from_utf8(head.raw_path()).unwrap_or_default();
        gateway.cache.invalidate(&target.origin, url);
        if let Some(reply) = reply {
            gateway.cache.invalidate_named(&target.origin, url, &reply.headers);
        }
    }
    if let Ok(answer) = &mut fetched {
        let why = if is_read(head) { ForwardReason::Bypass } else { ForwardReason::Method };
        add_status(&mut answer.head, CacheStatus::Forwarded(why));
    }
    fetched
}

async fn send(
    result: CacheResult,
    stored: cache::CachedReply,
    exchange: &mut Exchange,
    downstream: &mut Downstream,
) -> Result<(), Failure> {
    let Exchange { gateway, call, record, availability, .. } = exchange;
    record.outcome = if record.attempts == 0 { Outcome::Cached } else { Outcome::Forwarded };
    gateway.metrics.cache.answered(record, result);
    let budget_request = call.as_ref().map(|call| &call.budget_request);
    if let Some(budget_request) = budget_request
        .filter(|budget_request| record.attempts == 0 && !budget_request.claims.is_empty())
    {
        // Without the store a hit is still served, only without the RateLimit fields.
        *availability = gateway.admission.peek(budget_request).await.unwrap_or_default();
    }
    let (mut parts, ()) = Response::new(()).into_parts();
    (parts.status, parts.headers) = (stored.status, stored.headers);
    let mut head = ResponseHeader::from(parts);
    add_status(&mut head, stored.cache_status);
    exchange.decorate(&mut head);
    downstream.send_whole(head, stored.body).await
}

fn add_status(head: &mut ResponseHeader, status: CacheStatus) {
    let _ = head.append_header("Cache-Status", status.header());
}

/// The same call at low priority, for the whole reply.
fn in_background(exchange: &Exchange) -> Exchange {
    let Exchange { gateway, policy, generation, target, head, .. } = exchange;
    let mut head = head.clone();
    for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_RANGE, RANGE] {
        head.remove_header(&name);
    }
    let record = CallRecord {
        arrived: gateway.clock.now(),
        method: head.method.clone(),
        ..CallRecord::default()
    };
    let wishes = Wishes { priority: Some(Priority::Low), ..Wishes::default() };
    let fresh =
        Exchange::new(gateway.clone(), policy.clone(), *generation, target.clone(), head, wishes);
    Exchange { record, ..fresh }
}

/// If this fails, the next stale hit starts another.
async fn refresh(mut exchange: Exchange) -> Option<()> {
    let (gateway, mut nobody) = (exchange.gateway.clone(), Downstream::detached(Bytes::new()));
    exchange.plan(&mut nobody).await.ok()?;
    let fetch = gateway.cache.refresh(&request(&exchange)?, gateway.clock.now())?;
    let condition = prepare(&fetch, &mut exchange);
    let fetched = exchange.fetch(&mut nobody).await;
    condition.map(|name| exchange.head.remove_header(&name));
    match receive(fetch, fetched, &mut exchange).await.ok()? {
        Fetched::Stored(..) => {}
        Fetched::Live(answer, None) => answer.discard(&mut exchange).await,
        Fetched::Live(answer, fill) => {
            let mut filler = Filler { fill, clock: gateway.clock.clone() };
            answer.relay(&mut exchange, &mut nobody, &mut filler).await.ok()?;
        }
    }
    Some(())
}

impl Tap for Filler<'_> {
    fn chunk(&mut self, chunk: &Bytes) {
        if let Some(fill) = &mut self.fill {
            fill.push(chunk);
        }
    }

    fn end(&mut self, throttled: bool) {
        if let Some(mut fill) = self.fill.take().filter(|_| !throttled) {
            fill.finish(self.clock.now());
        }
    }
}
