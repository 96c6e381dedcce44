use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use pingora::http::{RequestHeader, ResponseHeader};

use super::downstream::Downstream;
use super::target::Target;
use super::{Courier, Failure, Gateway, heads, ratelimit};
use crate::telemetry::{CallRecord, RequestDetails};
use outpace_cache::AdmittedFlag;
use outpace_core::budget::Availability;
use outpace_core::model::{Fields, JsonPath, Priority, Reason, Refusal, Source, Time};
use outpace_core::policy::{self, Call, Policy, Request, RequestBody};
use outpace_core::scan::Scanner;

/// One call under one policy, across its attempts.
pub struct Exchange {
    pub gateway: Arc<Gateway>,
    pub policy: Arc<Policy>,
    /// Admission's count of policies, from before `policy` was read.
    pub generation: u64,
    pub target: Target,
    /// In origin form, with its `Host`.
    pub head: RequestHeader,
    pub wishes: Wishes,
    /// Set by [`Exchange::plan`], unless the host is no provider's.
    pub call: Option<Call>,
    /// Where the call stood with its limits when it was last admitted or looked at.
    pub availability: Availability,
    pub record: CallRecord,
    /// When the last attempt was handed to the provider.
    pub sent: Time,
    /// Set if equal calls may be waiting for this one.
    pub departure: Option<AdmittedFlag>,
    /// Set for a deferred call.
    pub courier: Option<Arc<dyn Courier>>,
}

/// What the caller asks for in `Egress-*` headers.
#[derive(Clone, Copy, Default)]
pub struct Wishes {
    pub priority: Option<Priority>,
    pub max_wait: Option<Duration>,
}

impl Wishes {
    pub fn of(headers: &HeaderMap) -> Result<Wishes, Refusal> {
        fn read<T>(
            value: Option<&http::HeaderValue>,
            parse: impl Fn(&str) -> Option<T>,
            rule: &str,
        ) -> Result<Option<T>, Refusal> {
            let parsed = value.map(|value| value.to_str().ok().and_then(|text| parse(text.trim())));
            parsed
                .map(|found| found.ok_or_else(|| Refusal::new(Reason::BadRequest, rule)))
                .transpose()
        }
        let seconds = |text: &str| {
            let seconds = Source::parse_number(text).filter(|_| !text.contains(','))?;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        };
        Ok(Wishes {
            priority: read(
                headers.get("egress-priority"),
                Priority::named,
                "Egress-Priority must be high, normal or low",
            )?,
            max_wait: read(
                headers.get("egress-max-wait"),
                seconds,
                "Egress-Max-Wait must be a number of seconds",
            )?,
        })
    }
}

impl Exchange {
    pub fn new(
        gateway: Arc<Gateway>,
        policy: Arc<Policy>,
        generation: u64,
        target: Target,
        head: RequestHeader,
        wishes: Wishes,
    ) -> Exchange {
        let (call, availability, record, sent, departure, courier) = Default::default();
        Exchange {
            gateway,
            policy,
            generation,
            target,
            head,
            wishes,
            call,
            availability,
            record,
            sent,
            departure,
            courier,
        }
    }

    /// Matches the call against its provider's policy, reading its body if that takes it.
    pub async fn plan(&mut self, downstream: &mut Downstream) -> Result<(), Failure> {
        let Exchange { target, head, record, .. } = self;
        let Target { origin, caller, .. } = &*target;
        record.host = origin.host.clone();
        record.caller = caller.name.clone();
        record.priority = self.wishes.priority.unwrap_or(caller.priority).min(caller.top_priority);
        let Some(provider) = &target.provider else { return Ok(()) };
        record.provider = provider.name.clone();

        let (path, query) = path_and_query(head);
        let (method, headers, priority) = (&head.method, &head.headers, record.priority);
        let routed =
            provider.route(Request { method, origin, path, query, headers, caller, priority });
        let mut body = RequestBody::default();
        if downstream.has_body() {
            let declared = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok());
            let declared = declared.and_then(|length| length.parse().ok());
            // An upload has no JSON fields, and may be far too large to hold.
            let fields = if is_multipart(headers) { &[] } else { routed.body_fields() };
            if !fields.is_empty() || (routed.needs_body_size() && declared.is_none()) {
                Box::pin(downstream.read_whole_body()).await?;
            }
            body.size = declared.unwrap_or(downstream.body.held() as u64);
            body.fields = body_fields(fields, headers, downstream.body.pieces())?;
        }
        let call = routed.call(&body, &self.gateway.keys)?;
        record.account = call.account.clone();
        record.route = call.route.as_ref().map(|route| route.name.clone()).unwrap_or_default();
        if self.gateway.access_log.is_some() {
            let (budget_request, values) = (call.budget_request.clone(), call.values().collect());
            record.details = Some(Box::new(RequestDetails {
                budget_request,
                values,
                max_wait: self.wishes.max_wait,
            }));
        }
        policy::fits(&call.budget_request)?;
        self.call = Some(call);
        Ok(())
    }

    /// How much longer the call may wait.
    pub fn max_wait(&self) -> Duration {
        if let Some(courier) = &self.courier {
            return courier.max_wait();
        }
        let provider = self.target.provider.as_ref().map(|provider| provider.max_wait);
        let allowed = self.target.caller.max_wait.or(provider).unwrap_or_default();
        allowed.min(self.wishes.max_wait.unwrap_or(allowed)).saturating_sub(self.record.waited)
    }

    /// Adds what the gateway has to say to a reply for the caller.
    pub fn decorate(&self, head: &mut ResponseHeader) {
        let Some(call) = &self.call else { return };
        ratelimit::add(head, call, &self.availability, self.record.waited);
        if let (Some(base), Some(called_as)) = (&call.provider.base_url, &self.target.called_as) {
            heads::keep_on_gateway(head, base, called_as);
        }
    }
}

/// As the caller wrote them.
pub fn path_and_query(head: &RequestHeader) -> (&str, Option<&str>) {
    let target = str::from_utf8(head.raw_path()).unwrap_or_default();
    let target = target.split('#').next().unwrap_or_default();
    target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)))
}

fn is_multipart(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|is| is.as_bytes().split(|b| *b == b'/').next());
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart"))
}

pub fn body_fields<'a>(
    paths: &[JsonPath],
    headers: &HeaderMap,
    pieces: impl IntoIterator<Item = &'a Bytes>,
) -> Result<Fields, Refusal> {
    if paths.is_empty() {
        return Ok(Fields::default());
    }
    let mut scanner = Scanner::new(paths.to_vec(), headers);
    for piece in pieces {
        scanner.iter_mut().for_each(|scanner| scanner.push(piece));
    }
    let read = scanner.filter(|scanner| !scanner.failed()).map(|scanner| scanner.fields().clone());
    read.ok_or_else(|| {
        let detail =
            "the policy reads the body, but it cannot be decompressed or is too large then";
        Refusal::new(Reason::BadRequest, detail)
    })
}
