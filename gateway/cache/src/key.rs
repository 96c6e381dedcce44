//! Which requests count as equal.

use std::hash::{Hash, Hasher};

use http::header::{self, HeaderName};
use http::{HeaderMap, Method};
use outpace_core::model::{CacheRule, Origin, SecretKeys};
use ring::digest::{Context, SHA256, digest};
use smallvec::SmallVec;

use crate::directives::members;
use crate::request::{CacheRequest, Digest};

/// Keys sort by URL, so the variants of one URL are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheKey {
    pub url: UrlHash,
    /// A hash of the whole request, URL included. Two calls get the same reply only if this is
    /// equal.
    pub digest: Digest,
}

/// Groups the keys of one URL, so that a write can drop them all. A collision is harmless: it only
/// drops another reply early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UrlHash(pub u64);

/// Hashes under the gateway's secret, so a key is the same on every node and after a restart, and
/// reveals nothing of its request.
pub struct KeyHasher(pub SecretKeys);

/// The headers in a reply's `Vary` that are not already part of the key, such as `User-Agent`.
#[derive(Clone, Default)]
pub struct Vary {
    pub names: Box<[HeaderName]>,
    /// A digest of the values that the request had in those headers.
    pub selected: Digest,
}

impl KeyHasher {
    pub fn url(&self, origin: &Origin, target: &str) -> UrlHash {
        let [high, low] = origin.port.to_be_bytes();
        let mut text = DigestInput::of("cache url");
        text.add(&[high, low, origin.tls.into()]);
        text.add(origin.host.as_bytes());
        text.add(target.as_bytes());
        UrlHash(first_word(&self.sign(&text)))
    }

    pub fn query_hash(&self, query: &str) -> u64 {
        let mut text = DigestInput::of("cache query");
        text.add(query.as_bytes());
        first_word(&self.sign(&text))
    }

    fn sign(&self, text: &DigestInput) -> Digest {
        let mut hash = self.0.name_hash();
        hash.update(&text.0);
        to_digest(hash.sign().as_ref())
    }

    pub fn key(&self, request: &CacheRequest<'_>) -> CacheKey {
        let CacheRequest { origin, rule, .. } = request;
        let mut text = DigestInput::of("cache key");
        text.add(request.body.map_or(&[], |digest| digest));
        let [high, low] = origin.port.to_be_bytes();
        let head = request.method == Method::HEAD;
        text.add(&[high, low, origin.tls.into(), head.into(), rule.unvalidated_links.into()]);
        text.add(request.provider.as_bytes());
        text.add(request.credential.map_or(&[], |it| &it.credential.id));
        text.add(request.credential.map_or(&[], |it| it.account.as_bytes()));
        text.add(origin.host.as_bytes());
        text.add(request.target.as_bytes());
        // The list of ignored headers is part of the key. Suppose that a reply to `X-Tenant: a` is
        // stored while `X-Tenant` is ignored, and a reload then stops ignoring it. That reply must
        // not be served to a request without the header.
        rule.ignore_headers.iter().for_each(|name| text.add(name.as_ref()));
        text.add(b"");

        let keyed = request.headers.iter().filter(|(name, _)| is_keyed(name, request));
        let mut keyed: SmallVec<[_; 16]> = keyed.collect();
        keyed.sort_by_key(|(name, _)| name.as_str());
        for (name, value) in keyed {
            text.add(name.as_ref());
            text.add(value.as_bytes());
        }
        CacheKey { url: self.url(origin, request.target), digest: self.sign(&text) }
    }
}

/// What stands for a POST's body in its key.
pub fn body_digest<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Digest {
    let mut hash = Context::new(&SHA256);
    pieces.for_each(|piece| hash.update(piece));
    to_digest(hash.finish().as_ref())
}

fn to_digest(hash: &[u8]) -> Digest {
    hash.first_chunk().copied().unwrap_or_default()
}

fn first_word(digest: &Digest) -> u64 {
    u64::from_le_bytes(digest.first_chunk().copied().unwrap_or_default())
}

impl CacheKey {
    /// The key for a further variant of the same request. `selected` comes from [`Vary::select`].
    pub fn variant(&self, selected: &Digest) -> CacheKey {
        let mut text = DigestInput::default();
        text.add(&self.digest);
        text.add(selected);
        CacheKey { url: self.url, digest: text.digest() }
    }

    pub fn prefix(&self) -> u64 {
        first_word(&self.digest)
    }
}

impl Hash for CacheKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.prefix());
    }
}

impl Vary {
    /// `None` if no other request can match, as with `Vary: *`.
    pub fn new(reply: &HeaderMap, request: &CacheRequest<'_>) -> Option<Vary> {
        let mut names = Vec::new();
        // Some providers compress a reply and forget to say that it varies.
        let encoded =
            reply.contains_key(header::CONTENT_ENCODING).then_some(&b"accept-encoding"[..]);
        for member in members(reply, header::VARY).chain(encoded) {
            let name = HeaderName::from_bytes(member).ok().filter(|name| name != "*")?;
            if !is_keyed(&name, request) && !names.contains(&name) {
                names.push(name);
            }
        }
        let mut vary = Vary { names: names.into(), selected: Digest::default() };
        vary.selected = vary.select(request.headers);
        Some(vary)
    }

    pub fn matches(&self, request: &HeaderMap) -> bool {
        self.names.is_empty() || self.select(request) == self.selected
    }

    pub fn select(&self, request: &HeaderMap) -> Digest {
        if self.names.is_empty() {
            return Digest::default();
        }
        let mut text = DigestInput::default();
        for name in &self.names {
            for value in request.get_all(name) {
                text.add(name.as_ref());
                text.add(value.as_bytes());
            }
            text.add(name.as_ref());
            text.add(b"\n");
        }
        text.digest()
    }
}

/// Whether the request bears something known to be a credential.
pub fn is_authenticated(request: &CacheRequest<'_>) -> bool {
    let query = request.target.split_once('?').map_or("", |(_, query)| query);
    let parameters = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.0));
    let headers = request.headers.keys().filter(|name| is_keyed(name, request));
    request.credential.is_some()
        || headers.map(HeaderName::as_str).chain(parameters).any(|name| {
            name == "key"
                || is_account_field(name, request.rule)
                || name.parse().is_ok_and(|name| CacheRule::is_credential(&name))
        })
}

fn is_account_field(name: &str, rule: &CacheRule) -> bool {
    rule.account_fields.iter().any(|field| field == name)
}

#[rustfmt::skip]
fn is_keyed(name: &HeaderName, request: &CacheRequest<'_>) -> bool {
    let rule = request.rule;
    match name.as_str() {
        text if is_account_field(text, rule) => true,
        // These never reach the provider as the caller wrote them.
        "host" | "connection" | "keep-alive" | "te" | "content-length" | "proxy-connection"
        | "proxy-authorization" => false,
        // The cache itself acts on these.
        "cache-control" | "pragma" | "if-none-match" | "if-modified-since" | "if-range"
        | "range" | "accept-encoding" => false,
        // Some SDKs give every POST a new `Idempotency-Key`.
        "idempotency-key" | "expect" if request.body.is_some() => false,
        _ if is_incidental(name) => false,
        _ => !rule.ignore_headers.contains(name) || CacheRule::is_credential(name),
    }
}

/// Whether a header only describes the client, traces the call, or is meant for the gateway.
#[rustfmt::skip]
pub fn is_incidental(name: &HeaderName) -> bool {
    match name.as_str() {
        "user-agent" | "via" | "priority" | "request-id" | "x-request-id" | "x-correlation-id"
        | "amz-sdk-invocation-id" | "amz-sdk-request" | "x-ms-client-request-id"
        | "x-goog-api-client" | "x-stripe-client-user-agent" | "x-stripe-client-telemetry" => true,
        text if text.starts_with("egress-") || is_tracing(name) => true,
        text => text.starts_with("x-stainless-") && !CacheRule::is_credential(name),
    }
}

/// Whether a header carries a trace from one service to the next.
#[rustfmt::skip]
pub fn is_tracing(name: &HeaderName) -> bool {
    match name.as_str() {
        "traceparent" | "tracestate" | "baggage" | "b3" | "x-amzn-trace-id"
        | "x-cloud-trace-context" | "sentry-trace" | "uber-trace-id" | "newrelic"
        | "x-datadog-trace-id" | "x-datadog-parent-id" | "x-datadog-sampling-priority"
        | "x-datadog-origin" | "x-datadog-tags" => true,
        text => text.starts_with("x-b3-") && !CacheRule::is_credential(name),
    }
}

/// The bytes to hash. Each part has its length before it, so that `["ab", "c"]` and `["a", "bc"]`
/// give different digests.
#[derive(Default)]
struct DigestInput(Vec<u8>);

impl DigestInput {
    fn of(purpose: &str) -> DigestInput {
        let mut text = DigestInput(Vec::with_capacity(512));
        text.add(purpose.as_bytes());
        text
    }

    fn add(&mut self, part: &[u8]) {
        self.0.extend_from_slice(&(part.len() as u32).to_le_bytes());
        self.0.extend_from_slice(part);
    }

    fn digest(&self) -> Digest {
        to_digest(digest(&SHA256, &self.0).as_ref())
    }
}
