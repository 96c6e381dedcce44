//! `Egress-Defer`: storing a call in place of sending it.

use std::time::Duration;

use http::header::{CONTENT_LENGTH, EXPECT, HOST, UPGRADE};
use http::{HeaderMap, StatusCode};

use super::send_state;
use crate::deferred::{About, Message, Request, Submission};
use crate::proxy::downstream::Downstream;
use crate::proxy::exchange::Exchange;
use crate::proxy::{Failure, target};
use crate::telemetry::Outcome;
use outpace_cache as cache;
use outpace_core::model::{Reason, Refusal, Source};
use outpace_core::policy::{Deferral, Provider};

const DEFER: &str = "Egress-Defer";
const SUPERSEDE: &str = "Egress-Supersede";
const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

pub fn is_asked_for(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| matches!(name.as_str(), "egress-defer" | "egress-supersede"))
}

/// Answers 202 once the planned call would outlast a crash.
pub async fn submit(exchange: &mut Exchange, downstream: &mut Downstream) -> Result<(), Failure> {
    let Exchange { gateway, target, head, call, record, .. } = exchange;
    let call = call.as_ref().ok_or_else(no_provider)?;
    let (headers, rules) = (&head.headers, &call.provider.deferral);
    let valid_for = validity(headers, &call.provider)?;
    let body = body(downstream, rules).await?;

    let mut stored = head.clone();
    for name in [HOST, EXPECT, CONTENT_LENGTH] {
        stored.remove_header(&name);
    }
    stored.remove_header(SUPERSEDE);
    let mut wire = Vec::new();
    stored.header_to_h1_wire(&mut wire);
    let (root, path) = target::as_called(target, head);
    let request = Request {
        root,
        by_base_url: target.called_as.is_some(),
        target: path,
        message: Message { headers: wire, body: body.clone() },
    };

    let (origin, supersede_key) = (target.origin.to_string(), single(headers, SUPERSEDE)?);
    let method = head.method.as_str();
    let mut likeness = vec![method.as_bytes(), origin.as_bytes(), head.raw_path(), &body];
    likeness.push(supersede_key.unwrap_or_default());
    // With every header that could be a credential, so that no other key gets this call's reply.
    let mut telling: Vec<_> =
        stored.headers.iter().filter(|(name, _)| !cache::is_incidental(name)).collect();
    telling.sort_by_key(|(name, _)| name.as_str());
    likeness
        .extend(telling.into_iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]));

    let submission = Submission {
        budget_request: &call.budget_request,
        about: About {
            account: call.account.text.clone(),
            caller: target.caller.name.text.clone(),
            method: method.into(),
            route: call.route.as_ref().map(|route| route.template.clone()),
        },
        request,
        likeness,
        idempotency_key: single(headers, IDEMPOTENCY_KEY)?,
        supersede_key,
        valid_for,
        rules,
    };
    let claimed = gateway.deferred.submit(submission).await?;
    record.outcome = Outcome::Deferred;
    // The call stands, whether or not its caller hears so.
    let _ = send_state(downstream, StatusCode::ACCEPTED, &claimed).await;
    Ok(())
}

/// What a call that asks to be deferred would always be refused for.
pub fn vet(headers: &HeaderMap, provider: Option<&Provider>, body: usize) -> Result<(), Refusal> {
    if !is_asked_for(headers) {
        return Ok(());
    }
    let provider = provider.ok_or_else(no_provider)?;
    validity(headers, provider)?;
    if body > provider.deferral.max_body { Err(too_large(&provider.deferral)) } else { Ok(()) }
}

fn validity(headers: &HeaderMap, provider: &Provider) -> Result<Duration, Refusal> {
    let Provider { name, deferral, .. } = provider;
    let given =
        single(headers, DEFER)?.ok_or_else(|| bad("Egress-Supersede needs Egress-Defer"))?;
    if !deferral.enabled {
        return Err(bad(format!("Egress-Defer needs `defer: true` in the policy for {name}")));
    }
    if headers.contains_key(UPGRADE) {
        return Err(bad("a WebSocket cannot be deferred"));
    }
    let text = str::from_utf8(given).ok().filter(|text| !text.contains(','));
    let seconds = text.and_then(Source::parse_number).filter(|seconds| *seconds > 0.0);
    let seconds = seconds.ok_or_else(|| bad("Egress-Defer must be a number of seconds above 0"))?;
    let most = deferral.max_age.as_secs_f64();
    if seconds > most {
        return Err(bad(format!("Egress-Defer may be at most {most} (defer.max_age of {name})")));
    }
    Ok(Duration::from_secs_f64(seconds))
}

async fn body(downstream: &mut Downstream, rules: &Deferral) -> Result<bytes::Bytes, Failure> {
    downstream.read_body_up_to(rules.max_body, || too_large(rules).into()).await?;
    Ok(downstream.body.pieces().map(|piece| &piece[..]).collect::<Vec<_>>().concat().into())
}

fn single<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a [u8]>, Refusal> {
    let mut values = headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii());
    match values.next() {
        Some([]) => Err(bad(format!("{name} is empty"))),
        Some(first) if values.any(|other| other != first) => {
            Err(bad(format!("{name} is given twice, with different values")))
        }
        first => Ok(first),
    }
}

fn no_provider() -> Refusal {
    bad("only a call to a provider in the policy can be deferred")
}

fn too_large(rules: &Deferral) -> Refusal {
    let detail = format!("a deferred body may have {} bytes (defer.max_body)", rules.max_body);
    Refusal::new(Reason::BodyTooLarge, detail)
}

fn bad(detail: impl Into<String>) -> Refusal {
    Refusal::new(Reason::BadRequest, detail)
}
