//! Turns the record of a call into OpenTelemetry spans.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Link, SpanContext, SpanId, SpanKind, Status};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use outpace_core::model::{ClockReading, Time, random_id};
use outpace_usage::Measure;

use super::record::{CallRecord, Outcome, Stage, Trace};

/// The call's span, and then its children. `ended` is when the call did.
pub fn of(call: &CallRecord, ended: ClockReading) -> Vec<SpanData> {
    let Some(trace) = call.trace.as_deref() else { return Vec::new() };
    let system_time = |mut time: Time| {
        time.shift(ended.system_ahead);
        SystemTime::UNIX_EPOCH + Duration::from_micros(time.micros().unsigned_abs())
    };
    let mut links = SpanLinks::default();
    links.links.extend(trace.link.clone().map(Link::with_context));
    let is_failure = call.status.is_some_and(|it| it >= 500) || call.outcome == Outcome::Truncated;
    let error = is_failure.then(|| match (call.outcome, call.status) {
        (Outcome::Forwarded, Some(status)) => status.to_string(),
        (outcome, _) => outcome.name().into(),
    });
    let own = SpanData {
        span_context: trace.context.clone(),
        parent_span_id: trace.parent.unwrap_or(SpanId::INVALID),
        parent_span_is_remote: trace.parent.is_some(),
        span_kind: if trace.is_deferred { SpanKind::Consumer } else { SpanKind::Server },
        name: match (method(call), &trace.template) {
            ("_OTHER", _) => "HTTP".into(),
            (method, Some(template)) => format!("{method} {template}").into(),
            (method, None) => method.into(),
        },
        start_time: system_time(call.arrived),
        end_time: system_time(ended.time),
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status: Status::Unset,
        instrumentation_scope: InstrumentationScope::builder("outpace")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build(),
    };
    let attributes = [call_attributes(call, trace), gen_ai_attributes(call, trace)].concat();
    let mut spans = vec![failed_with(error, SpanData { attributes, links, ..own.clone() })];

    let mut resends = 0;
    for (index, (began, stage)) in trace.stages.iter().enumerate() {
        let next = trace.stages.get(index + 1).map_or(ended.time, |(began, _)| *began);
        let (context, id) = (&trace.context, SpanId::from(random_id().max(1)));
        let state = context.trace_state().clone();
        let child = SpanData {
            span_context: SpanContext::new(
                context.trace_id(),
                id,
                context.trace_flags(),
                false,
                state,
            ),
            parent_span_id: context.span_id(),
            parent_span_is_remote: false,
            start_time: system_time(*began),
            end_time: system_time(next),
            ..own.clone()
        };
        spans.push(match stage {
            Stage::Wait { held_by } => SpanData {
                span_kind: SpanKind::Internal,
                name: "wait".into(),
                attributes: texts([("outpace.held_by", held_by)]).collect(),
                ..child
            },
            Stage::Attempt { status } => {
                resends += 1;
                let attributes = attempt_attributes(call, trace, *status, resends - 1);
                let error = match status {
                    Some(status) => (*status >= 400).then(|| status.to_string()),
                    None => Some("no_reply".into()),
                };
                failed_with(error, SpanData { span_kind: SpanKind::Client, attributes, ..child })
            }
        });
    }
    spans
}

fn failed_with(error: Option<String>, mut span: SpanData) -> SpanData {
    if let Some(error) = error {
        span.attributes.push(KeyValue::new("error.type", error));
        span.status = Status::error("");
    }
    span
}

fn call_attributes(call: &CallRecord, trace: &Trace) -> Vec<KeyValue> {
    let names = texts([
        ("http.request.method", method(call)),
        ("http.route", trace.template.as_deref().unwrap_or_default()),
        ("server.address", &call.host),
        ("outpace.request_id", &call.request_id),
        ("outpace.provider_request_id", &call.provider_request_id),
        ("outpace.provider", &call.provider),
        ("outpace.account", &call.account.text),
        ("outpace.caller", &call.caller.text),
        ("outpace.group", &call.group),
        ("outpace.outcome", call.outcome.name()),
        ("outpace.held_by", &call.held_by),
    ]);
    names.chain(status_attribute(call.status)).collect()
}

fn attempt_attributes(
    call: &CallRecord,
    trace: &Trace,
    status: Option<u16>,
    resends: i64,
) -> Vec<KeyValue> {
    let template = trace.template.as_deref().unwrap_or_default();
    // A path can hold a secret, so its template stands in for it.
    let url = trace.origin.as_ref().map(|origin| format!("{origin}{template}")).unwrap_or_default();
    let names = texts([
        ("http.request.method", method(call)),
        ("server.address", &call.host),
        ("url.full", &url),
        ("url.template", template),
    ]);
    let port = trace.origin.as_ref().map(|it| KeyValue::new("server.port", i64::from(it.port)));
    let resends = (resends > 0).then(|| KeyValue::new("http.request.resend_count", resends));
    names.chain(port).chain(status_attribute(status)).chain(resends).collect()
}

fn gen_ai_attributes(call: &CallRecord, trace: &Trace) -> Vec<KeyValue> {
    let Some(gen_ai) = &trace.gen_ai else { return Vec::new() };
    let tokens = |units: &[&str]| -> f64 {
        let is_wanted =
            |it: &Measure| matches!(it, Measure::Unit(unit) if units.contains(&unit.as_str()));
        call.all_used().filter(|(measure, _)| is_wanted(measure)).map(|(_, amount)| amount).sum()
    };
    let counts = [
        ("gen_ai.usage.input_tokens", tokens(&["input", "cached_input", "cache_write"])),
        ("gen_ai.usage.output_tokens", tokens(&["output"])),
        ("gen_ai.usage.cache_read.input_tokens", tokens(&["cached_input"])),
        ("gen_ai.usage.cache_creation.input_tokens", tokens(&["cache_write"])),
    ];
    let counts = counts.into_iter().filter(|(_, count)| *count > 0.0);
    let names = texts([
        ("gen_ai.operation.name", gen_ai.operation),
        ("gen_ai.provider.name", &gen_ai.provider),
        ("gen_ai.request.model", &gen_ai.model),
    ]);
    names.chain(counts.map(|(name, count)| KeyValue::new(name, count as i64))).collect()
}

/// Leaves out those that are empty.
fn texts<const N: usize>(pairs: [(&'static str, &str); N]) -> impl Iterator<Item = KeyValue> {
    let given = pairs.into_iter().filter(|(_, text)| !text.is_empty());
    given.map(|(name, text)| KeyValue::new(name, text.to_owned()))
}

fn status_attribute(status: Option<u16>) -> Option<KeyValue> {
    status.map(|status| KeyValue::new("http.response.status_code", i64::from(status)))
}

/// A caller can make up a method, and the conventions want those under one name.
fn method(call: &CallRecord) -> &'static str {
    let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"];
    known.into_iter().find(|name| call.method == *name).unwrap_or("_OTHER")
}
