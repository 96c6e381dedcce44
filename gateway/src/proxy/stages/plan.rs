//! The second stage: what the policy says of the request.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, Method};
use outpace_cache::{Digest, body_digest};
use outpace_core::budget::Availability;
use outpace_core::model::{
    CallCredential, CredentialForm, JsonPath, Reason, Refusal, SecretKeys, Timing,
};
use outpace_core::policy::{self, BodySummary, Call, Request};
use outpace_core::scan::{self, Scanner};
use pingora::http::ResponseHeader;

use super::route::Routed;
use crate::proxy::credentials::{self, BodyHash};
use crate::proxy::{Downstream, Failure, grpc, heads, ratelimit};
use crate::telemetry::{CallRecord, GenAi, Outcome, RequestDetails};

/// A longer body is not read for fields that only the history wants.
const MAX_OPTIONAL_BODY: u64 = 1 << 20;
/// A POST with a longer body is not cached.
const MAX_CACHED_POST: usize = 8 << 20;

/// A request with its account, costs and limits. It does not change between attempts.
pub struct Planned {
    pub routed: Routed,
    /// `None` for a host of no provider.
    call: Option<Call>,
    /// For a call that is to be signed.
    pub(super) body_hash: Option<Box<BodyHash>>,
    /// For a POST that the cache may answer.
    pub body_digest: Option<Box<Digest>>,
}

/// Reads the request's body only if the policy needs a field of it, a size that no header gives,
/// or a hash for its signature or for the cache's key.
pub async fn plan(
    mut routed: Routed,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Planned, Failure> {
    let Routed { gateway, target, head, options, .. } = &routed;
    let (origin, caller) = (&target.origin, &target.caller);
    record.host = origin.host.clone();
    record.caller = caller.name.clone();
    record.group = caller.group.clone().unwrap_or_default();
    record.priority = options.priority.unwrap_or(caller.priority).min(caller.top_priority);
    record.availability = Availability::default();
    if let Some(trace) = &mut record.trace {
        trace.origin = Some(origin.clone());
    }
    let Some(provider) = &target.provider else {
        gateway.unmatched.note(origin, false);
        return Ok(Planned { routed, call: None, body_hash: None, body_digest: None });
    };
    record.provider = provider.name.clone();
    record.stored_as[0] = provider.partition.as_str().into();

    let url = heads::target_for_policy(head);
    let (path, query) = heads::path_and_query(&url);
    let (method, headers, priority) = (&head.method, &head.headers, record.priority);
    let matched =
        provider.route(Request { method, origin, path, query, headers, caller, priority });
    let mut body = BodySummary::default();
    if downstream.has_body() {
        let declared = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok());
        let declared = declared.and_then(|length| length.parse().ok());
        let mut fields = scan::possible_fields(&matched.body_fields(), headers);
        let is_easy = declared.is_some_and(|size| size <= MAX_OPTIONAL_BODY)
            && !headers.contains_key(CONTENT_ENCODING)
            && downstream.body.pool_has_spare();
        if is_easy || !fields.is_empty() {
            fields = scan::possible_fields(&matched.all_body_fields(), headers);
        }
        let needs_whole = matched.needs_whole_body();
        if !fields.is_empty() || needs_whole || (matched.needs_body_size() && declared.is_none()) {
            Box::pin(downstream.read_whole_body()).await?;
        }
        let size = declared.unwrap_or(downstream.body.held() as u64);
        body = summarize_body(fields, headers, size, downstream.body.pieces())?;
        if needs_whole {
            downstream.body.pieces().for_each(|piece| body.whole.extend_from_slice(piece));
        }
    }

    let mut call = matched.call(&body, &gateway.keys)?;
    if routed.timing == Timing::Deferred {
        Arc::make_mut(&mut call.budget_request).timing = Timing::Deferred;
    }
    record.account = call.account.clone();
    record.stored_as[1] = provider.stored_account(&call.account.text).into();
    record.shown = call.shown_values();
    let is_hashed = !call.account.listed && SecretKeys::is_keyed_hash(&call.account.text);
    if record.outcome != Outcome::LookedUp {
        gateway.new_accounts.note(&provider.name, is_hashed.then_some(&call.account.text));
    }
    if let Some(trace) = &mut record.trace {
        let template = call.route.as_ref().map(|it| &it.template);
        trace.template = template.and_then(|it| Some(it[it.find('/')?..].to_owned()));
        trace.gen_ai = call.bill.as_ref().map(|bill| GenAi {
            operation: if bill.is_listed { gen_ai_operation(path) } else { "" },
            provider: bill.gen_ai_provider().unwrap_or(&provider.name).clone(),
            model: bill.model.clone().unwrap_or_default(),
        });
    }
    record.route = call.route.as_ref().map(|route| route.name.clone()).unwrap_or_default();
    if gateway.access_log.is_some() {
        let (budget_request, values) = (call.budget_request.clone(), call.values().collect());
        let scopes =
            budget_request.claims.iter().map(|it| provider.shown_scope(&it.key.scope)).collect();
        record.details = Some(Box::new(RequestDetails {
            budget_request,
            scopes,
            values,
            max_wait: options.max_wait,
        }));
    }
    call.check_price()?;
    policy::fits(&call.budget_request)?;
    let mut body_hash = None;
    if let Some((all, CallCredential { credential, .. })) =
        call.provider.credentials.as_ref().zip(call.credential.as_ref())
    {
        credentials::remove_keys(&mut routed.head, all, credential)?;
        if let CredentialForm::AwsSigV4(keys) = &credential.form {
            if downstream.has_body() && credentials::needs_body(keys) {
                Box::pin(downstream.read_whole_body()).await?;
            }
            body_hash =
                Some(Box::new(BodyHash::of(keys, &routed.head.headers, downstream.body.pieces())?));
        }
    }
    let mut body_digest = None;
    if routed.head.method == Method::POST
        && routed.timing != Timing::Deferred
        && call.cache_rule().is_some_and(|rule| rule.posts)
        && !grpc::is_call(&routed.head)
    {
        body_digest = Box::pin(digest_for_cache(downstream)).await?;
    }
    Ok(Planned { routed, call: Some(call), body_hash, body_digest })
}

/// `None` if the body is too large, or memory is short. The call then goes on without the cache.
async fn digest_for_cache(downstream: &mut Downstream) -> Result<Option<Box<Digest>>, Failure> {
    let too_large = || Failure::refused(Reason::BodyTooLarge, "");
    match downstream.read_body_up_to(MAX_CACHED_POST, too_large).await {
        Ok(()) => Ok(Some(Box::new(body_digest(downstream.body.pieces().map(|it| &it[..]))))),
        Err(Failure::Refused(it))
            if matches!(it.refusal.reason, Reason::BodyTooLarge | Reason::Overloaded) =>
        {
            Ok(None)
        }
        Err(failure) => Err(failure),
    }
}

/// The `gen_ai.operation.name` of a call to a model.
fn gen_ai_operation(path: &str) -> &'static str {
    let last = path.rsplit(['/', ':']).next().unwrap_or_default().to_ascii_lowercase();
    match () {
        () if last.contains("embed") => "embeddings",
        () if last.ends_with("generatecontent") => "generate_content",
        () if last == "completions" && !path.ends_with("/chat/completions") => "text_completion",
        () => "chat",
    }
}

impl Planned {
    /// `None` for a host of no provider.
    pub fn call(&self) -> Option<&Call> {
        self.call.as_ref()
    }

    /// How much of a live call's `max_wait` is left.
    pub fn max_wait(&self, record: &CallRecord) -> Duration {
        let Routed { target, options, .. } = &self.routed;
        let provider = target.provider.as_ref().map(|provider| provider.max_wait);
        let allowed = target.caller.max_wait.or(provider).unwrap_or_default();
        allowed.min(options.max_wait.unwrap_or(allowed)).saturating_sub(record.waited)
    }

    /// Whether the request is safe to send twice, and its body could be sent again.
    pub fn can_repeat(&self, downstream: &Downstream) -> bool {
        let by_method = self.routed.head.method.is_idempotent();
        self.call().map_or(by_method, |call| call.idempotent) && downstream.can_replay()
    }

    /// Makes a reply's head fit for the caller: RateLimit fields, and links that lead back here.
    pub fn decorate(
        &self,
        head: &mut ResponseHeader,
        downstream: &mut Downstream,
        record: &CallRecord,
    ) {
        if let Some(call) = &self.call {
            let known = self.routed.gateway.admission.as_known(&call.budget_request);
            ratelimit::add(
                &mut downstream.added,
                &head.headers,
                (call, &known),
                &record.availability,
                record,
            );
            self.routed.target.rewrite_links(head);
        }
    }
}

/// Reads `paths` in a request body that comes in `pieces`.
pub fn summarize_body<'a>(
    paths: Vec<JsonPath>,
    headers: &HeaderMap,
    size: u64,
    pieces: impl IntoIterator<Item = &'a Bytes>,
) -> Result<BodySummary, Refusal> {
    if paths.is_empty() {
        return Ok(BodySummary { size, ..BodySummary::default() });
    }
    let unreadable = || {
        let detail = "the policy reads this call's body, but that cannot be decompressed or is too \
                 large when it is; send it uncompressed";
        Refusal::new(Reason::BadRequest, detail)
    };
    let mut scanner = Scanner::new(paths, headers).ok_or_else(unreadable)?;
    for piece in pieces {
        scanner.push(piece);
    }
    if scanner.failed() {
        return Err(unreadable());
    }
    let (text_size, fields) = (Some(scanner.text_size()), scanner.fields().clone());
    Ok(BodySummary { size, text_size, fields, whole: Vec::new() })
}
