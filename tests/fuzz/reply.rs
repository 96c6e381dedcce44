//! A provider's reply: read for throttles, counts and costs, then stored and served again.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use outpace_cache::{Cache, CacheRequest, Lookup, ReceivedHead, ReplyAction, Sharing};
use outpace_core::model::{Amount, CacheRule, Fields, Origin, Priority, Reply, SecretKeys};
use outpace_core::policy::Call;
use outpace_core::throttle::{ThrottleDetector, read_provider_count};
use parsers::{Message, NOW, POLICY};

const LONGEST_WAIT: Duration = Duration::from_secs(366 * 86_400);

static CALL: LazyLock<Call> = LazyLock::new(|| {
    let request = Message::read(include_bytes!("seeds/request/chat"));
    request.and_then(|request| request.call(&POLICY)).expect("a call that the policy allows")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(message) = Message::read(input) else { return };
    let (status, target) = message.line.split_once(' ').unwrap_or((message.line, "/"));
    let Ok(status) = status.parse() else { return };
    check_readings(status, &message);
    store_and_serve(status, target, &message);
});

fn check_readings(status: StatusCode, message: &Message) {
    let (provider, claims) = (&CALL.provider, &CALL.budget_request.claims);
    let detector = ThrottleDetector { throttling: &provider.throttling, route: None, claims };
    let head = Reply { status, headers: &message.headers, fields: Fields::NONE };
    let observed = || provider.limits.iter().filter_map(|limit| limit.observe.as_ref());
    let mut paths = detector.body_fields(head);
    paths.extend(observed().flat_map(|observe| observe.json_paths()).chain(CALL.cost_fields()));
    let reply = Reply { fields: &message.fields(paths.into_iter().cloned().collect()), ..head };

    assert!(
        detector.detect(reply, NOW.into()).is_none_or(|throttle| throttle.wait <= LONGEST_WAIT)
    );
    for count in observed().filter_map(|it| read_provider_count(it, Amount::whole(100), reply, NOW))
    {
        assert!(count.remaining >= Amount::ZERO && count.lasts <= Some(LONGEST_WAIT));
    }
    for cost in (0..claims.len()).filter_map(|claim| CALL.settled_cost(claim, reply)) {
        assert!((Amount::ZERO..=Amount::MAX).contains(&cost));
    }
}

/// Headers whose names begin with `asked-` are those of the later request.
fn store_and_serve(status: StatusCode, target: &str, message: &Message) {
    let (cache, origin) = (
        Cache::new(1 << 20, &SecretKeys::new(b"secret"), None),
        Origin::parse("api.example", true).expect("a host"),
    );
    let first = CacheRequest {
        credential: None,
        provider: "api",
        rule: &CacheRule::default(),
        method: &Method::GET,
        origin: &origin,
        target,
        headers: &HeaderMap::new(),
        body: None,
        priority: Priority::Normal,
        arrived: NOW,
    };
    let reply =
        ReceivedHead { status, headers: &message.headers, sent: NOW, received: NOW, limits: &[] };
    if let Lookup::Fetch(fetch) = cache.lookup(&first, Sharing::Alone, &[], NOW)
        && let ReplyAction::Store(mut fill) = fetch.receive(&first, &reply)
    {
        fill.push(message.body);
        fill.finish(None, NOW);
    }

    let asked = message.headers.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("asked-")?.parse().ok()?, value.clone()))
    });
    let later = CacheRequest { headers: &asked.collect(), ..first };
    match cache.lookup(&later, Sharing::Alone, &[], NOW + Duration::from_secs(30)) {
        Lookup::Hit(answer) | Lookup::HitAndRefresh(answer) if !answer.body.is_empty() => {
            assert!(message.body.windows(answer.body.len()).any(|part| answer.body == part));
        }
        Lookup::Fetch(fetch) => {
            drop(
                fetch.receive(&later, &ReceivedHead { status: StatusCode::NOT_MODIFIED, ..reply }),
            );
        }
        _ => {}
    }
    for url in cache.outdated_by(&origin, target, Some(&message.headers)) {
        cache.invalidate(url);
    }
}
