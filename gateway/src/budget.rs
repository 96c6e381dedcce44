//! `/.well-known/outpace/budget`: what a caller may spend, and when a number of calls would finish.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use outpace_admission::{AdmitError, Calls, Outlook};
use outpace_core::model::{Kind, Reason, Refusal};
use outpace_core::policy::Call;
use pingora::http::RequestHeader;
use serde_json::{Map, Value, json};

use crate::deferred::{self, Deferred};
use crate::proxy::stages::{self, Routing};
use crate::proxy::{Downstream, Failure, Gateway, OWN_PATH, WayIn, send_json};
use crate::telemetry::{CallRecord, Outcome};

const MAX_CALLS: u64 = 1_000_000_000;

/// The call that is asked about is routed and planned as if it had been made, so `allow` applies to it.
pub async fn answer(
    (gateway, deferred): (&Arc<Gateway>, &Deferred),
    way_in: WayIn<'_>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    record.outcome = Outcome::LookedUp;
    let (head, count) = asked_about(downstream.request().ok_or(Failure::CallerLeft)?)?;
    let scratch = &mut CallRecord { outcome: Outcome::LookedUp, ..CallRecord::default() };
    let no_provider = || bad("`path` is not the path of a call to a provider");
    let Routing::Upstream(routed) = stages::route(gateway, &head, way_in, scratch).await? else {
        return Err(no_provider().into());
    };
    let planned = stages::plan(routed, downstream, scratch).await?;
    let call = planned.call().ok_or_else(no_provider)?;
    // The account is left out, or asking would use up the labels of the metrics.
    record.provider = call.provider.name.clone();

    let mut waiting = gateway.admission.waiting_for(&call.budget_request);
    waiting.extend(deferred.waiting_beside(gateway, &planned).await);
    let request = match deferred::is_asked_for(&head.headers) {
        true => deferred::as_deferred(&call.budget_request),
        false => call.budget_request.clone(),
    };
    let wanted = Calls { request, count: count as f64 };
    let outlook = gateway.admission.outlook(&wanted, (&waiting, false), Duration::ZERO).await;
    let body = describe(call, count, &outlook.map_err(AdmitError::from)?);
    send_json(downstream, StatusCode::OK, None, &body).await
}

/// The request with the method and the path that its query names, and the number of calls.
fn asked_about(request: &RequestHeader) -> Result<(RequestHeader, u64), Refusal> {
    if ![Method::GET, Method::HEAD, Method::POST].contains(&request.method) {
        return Err(bad("the budget takes GET, or POST with a body like that of the calls"));
    }
    let target = String::from_utf8_lossy(request.raw_path());
    let (root, rest) = target.split_once(OWN_PATH).unwrap_or_default();
    let (mut method, mut path, mut count, mut others) =
        (Method::GET, String::from("/"), 1, Vec::new());
    for pair in rest.split_once('?').unwrap_or_default().1.split('&') {
        let Some((name, value)) = form_urlencoded::parse(pair.as_bytes()).next() else { continue };
        match &*name {
            "method" => {
                method = value
                    .trim()
                    .to_uppercase()
                    .parse()
                    .map_err(|_| bad("`method` is an HTTP method, such as GET"))?
            }
            "path" => path = value.into(),
            "calls" => {
                let given = value.trim().parse().ok().filter(|it| (1..=MAX_CALLS).contains(it));
                count = given.ok_or_else(|| {
                    bad(format!("`calls` is a whole number from 1 to {MAX_CALLS}"))
                })?;
            }
            // A client may add its API key to every query.
            _ => others.push(pair),
        }
    }
    if !path.starts_with('/') {
        return Err(bad("`path` starts with /"));
    }
    for pair in others {
        path.extend([if path.contains('?') { "&" } else { "?" }, pair]);
    }
    let mut head = request.clone();
    head.set_method(method);
    let target = format!("{root}{}", path.replace(' ', "%20"));
    head.set_raw_path(target.as_bytes()).map_err(|_| bad("`path` is not valid in a URL"))?;
    Ok((head, count))
}

fn describe(call: &Call, count: u64, outlook: &Outlook) -> Value {
    let Outlook { request, availability, waiting, calls_now, last_sent, duration } = outlook;
    let all = request.claims.iter().zip(&availability.limits).zip(waiting);
    let limits = all.filter(|((claim, _), _)| !claim.limit.is_added_and_open()).map(|((claim, status), waiting)| {
        let (limit, is_known) = (&claim.limit, !claim.limit.is_open());
        let description = json!({
            "remaining": is_known.then(|| number(limit.amount_left(status.remaining).as_f64())),
            "amount": is_known.then(|| number(limit.amount().as_f64())),
            "unit": limit.unit.name(),
            "cost": number(claim.cost.as_f64()),
            "waiting": number(*waiting),
            "reset_seconds": (is_known && limit.kind != Kind::Concurrency).then(|| number(status.reset.as_secs_f64())),
            "enforced": limit.enforce,
        });
        (limit.name.to_string(), description)
    });
    // Under `mode: watch` nothing holds a call back, not even a pause.
    let (calls_now, last_sent, is_paused) = match call.provider.is_watched() {
        true => (None, Some(0.0), false),
        false => (*calls_now, *last_sent, !availability.pauses.is_empty()),
    };
    json!({
        "provider": call.provider.name,
        "account": call.account.text,
        "calls": count,
        "calls_now": calls_now,
        "finish_in_seconds": last_sent.map(|sent| number(sent + duration.unwrap_or_default().as_secs_f64())),
        "paused": is_paused,
        "limits": Map::from_iter(limits),
    })
}

/// To six decimals, and a whole number without any.
fn number(exact: f64) -> Value {
    let near = (exact * 1e6).round() / 1e6;
    if near.fract() == 0.0 { (near as i64).into() } else { near.into() }
}

fn bad(detail: impl Into<String>) -> Refusal {
    Refusal::new(Reason::BadRequest, detail)
}
