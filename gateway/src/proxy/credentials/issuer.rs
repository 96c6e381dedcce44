//! Asks an OAuth2 issuer or a token service for one token. No error quotes a URL or a reply's body, since
//! either may hold a secret.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HOST, RETRY_AFTER, USER_AGENT};
use http::{HeaderValue, Request, Response, StatusCode};
use oauth2::basic::BasicClient;
use oauth2::{AuthType, ClientId, ClientSecret, Scope, TokenUrl};
use outpace_core::model::{
    CallCredential, CredentialForm, Issuer, OAuth2Client, Origin, Place, Refusal, Source,
};
use outpace_core::policy::Server;
use percent_encoding::utf8_percent_encode;
use pingora::http::RequestHeader;
use serde_json::Value;

use super::signing::RESERVED;
use crate::dial::{Destination, Dialer, Needs, Protocol};
use crate::proxy::upstream::Upstream;
use crate::proxy::{Downstream, heads};

const MAX_REPLY_BYTES: usize = 256 << 10;
/// For a reply without `expires_in`.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);
const MIN_LIFETIME: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// The errors of RFC 6749, section 5.2, which are safe to repeat.
const OAUTH_ERRORS: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

pub struct Fetched {
    /// As it is sent.
    pub value: HeaderValue,
    pub lifetime: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct FetchError {
    pub cause: String,
    /// It is likely to be the same for other accounts.
    pub is_outage: bool,
    pub retry_after: Duration,
}

/// How to reach an issuer.
#[derive(Clone, Copy)]
pub struct IssuerClient<'a> {
    pub dialer: &'a Dialer,
    pub server: &'a Server,
    /// For the whole exchange.
    pub timeout: Duration,
}

impl FetchError {
    fn new(cause: impl Into<String>) -> FetchError {
        FetchError { cause: cause.into(), is_outage: true, retry_after: Duration::ZERO }
    }

    fn invalid(cause: &str) -> FetchError {
        FetchError { is_outage: false, ..FetchError::new(cause) }
    }

    pub fn not_tried() -> FetchError {
        FetchError::invalid("its issuer keeps failing")
    }
}

impl Fetched {
    /// `age` is how long ago it was asked for.
    pub fn unless_expired(self, age: Duration) -> Result<Fetched, FetchError> {
        match self.lifetime >= MIN_LIFETIME && age < self.lifetime * 9 / 10 {
            true => Ok(self),
            false => Err(FetchError::invalid("its issuer gave one that had all but expired")),
        }
    }
}

impl IssuerClient<'_> {
    pub async fn fetch(self, call: &CallCredential) -> Result<Fetched, FetchError> {
        let request = match &call.credential.form {
            CredentialForm::Token(Issuer::OAuth2(client)) => oauth2_request(client),
            CredentialForm::Token(Issuer::Service { url, headers }) => {
                let url = url.replace(
                    Issuer::ACCOUNT,
                    &utf8_percent_encode(&call.account, RESERVED).to_string(),
                );
                let request =
                    Request::get(url).header(ACCEPT, "application/json").body(Vec::new()).ok();
                request.map(|mut request| {
                    request.headers_mut().extend(headers.iter().cloned());
                    request
                })
            }
            CredentialForm::Fixed(_) | CredentialForm::AwsSigV4(_) => None,
        };
        let request = request.ok_or_else(invalid_url)?;
        let reply = tokio::time::timeout(self.timeout, self.exchange(&request)).await;
        token_in(
            &reply.map_err(|_| FetchError::new("its issuer did not answer in time"))??,
            &call.credential.place,
        )
    }

    /// A redirect is not followed.
    async fn exchange(self, request: &Request<Vec<u8>>) -> Result<Response<Vec<u8>>, FetchError> {
        let IssuerClient { dialer, server, timeout } = self;
        let (origin, head) = head_of(request).ok_or_else(invalid_url)?;
        let proxy = server.upstream_proxy.as_ref().filter(|proxy| proxy.is_used_for(&origin));
        let to = Destination { origin: &origin, named: true, allow_private: &[], timeout, proxy };
        let broken = || FetchError::new("its issuer broke the connection");
        // A pooled connection may have been closed just now, so a failure is tried again on a new one.
        for is_new in [false, true] {
            let connection =
                dialer.http(&to, Needs { head: &head, protocol: Protocol::Either, is_new }).await?;
            let body = &mut Downstream::detached(Bytes::copy_from_slice(request.body()));
            let mut head =
                heads::for_attempt(head.clone(), &origin, connection.is_http2(), body.has_body())
                    .map_err(|_| invalid_url())?;
            connection.rewrite_for_proxy(&mut head).map_err(|_| invalid_url())?;
            let mut upstream = Upstream::new(connection, timeout);
            let Ok(head) = upstream.send(Box::new(head), body).await else { continue };
            let mut reply = Response::new(Vec::new());
            (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers.clone());
            while !upstream.has_ended() {
                reply.body_mut().extend(upstream.next_chunk(body).await.map_err(|_| broken())?);
                if reply.body().len() > MAX_REPLY_BYTES {
                    return Err(FetchError::new("its issuer's reply is too long"));
                }
            }
            upstream.release(dialer).await;
            return Ok(reply);
        }
        Err(broken())
    }
}

/// The crate makes the request. Its reading of the reply is not used: it refuses what real issuers send,
/// such as `expires_in` in quotes or no `token_type`.
fn oauth2_request(raw: &OAuth2Client) -> Option<Request<Vec<u8>>> {
    let client = BasicClient::new(ClientId::new(raw.id.clone()))
        .set_client_secret(ClientSecret::new(raw.secret.clone()))
        .set_auth_type(if raw.logs_in_by_body {
            AuthType::RequestBody
        } else {
            AuthType::BasicAuth
        })
        .set_token_uri(TokenUrl::new(raw.token_url.clone()).ok()?);
    let request =
        client.exchange_client_credentials().add_scopes(raw.scopes.iter().cloned().map(Scope::new));
    let request = raw
        .params
        .iter()
        .fold(request, |request, (name, value)| request.add_extra_param(name, value));
    let made = std::cell::Cell::new(None);
    let _ = request.request(&|request| {
        made.set(Some(request));
        Err(FetchError::not_tried())
    });
    made.take()
}

fn head_of(request: &Request<Vec<u8>>) -> Option<(Origin, RequestHeader)> {
    let uri = request.uri();
    let origin = Origin::parse(uri.authority()?.as_str(), uri.scheme_str() == Some("https"))?;
    let target =
        uri.query().map_or(uri.path().to_owned(), |query| format!("{}?{query}", uri.path()));
    let mut head = RequestHeader::build(request.method(), target.as_bytes(), None).ok()?;
    head.insert_header(HOST, origin.authority()).ok()?;
    head.insert_header(USER_AGENT, concat!("outpace/", env!("CARGO_PKG_VERSION"))).ok()?;
    for (name, value) in request.headers() {
        head.insert_header(name, value).ok()?;
    }
    if request.headers().contains_key(CONTENT_TYPE) {
        head.insert_header(CONTENT_LENGTH, request.body().len()).ok()?;
    }
    Some((origin, head))
}

fn token_in(reply: &Response<Vec<u8>>, place: &Place) -> Result<Fetched, FetchError> {
    let (status, body) =
        (reply.status(), serde_json::from_slice::<Value>(reply.body()).unwrap_or_default());
    let seconds =
        |number: f64| Duration::try_from_secs_f64(number.max(0.0)).unwrap_or(Duration::MAX);
    if !status.is_success() {
        let code = OAUTH_ERRORS.into_iter().find(|code| body["error"] == *code);
        let wait =
            reply.headers().get(RETRY_AFTER).and_then(|it| Source::parse_number(it.to_str().ok()?));
        return Err(FetchError {
            cause: format!(
                "its issuer answered {}{}",
                status.as_u16(),
                code.map_or(String::new(), |it| format!(" ({it})"))
            ),
            is_outage: !status.is_client_error()
                || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status),
            retry_after: wait.map(seconds).unwrap_or_default().min(MAX_RETRY_AFTER),
        });
    }
    let token = body["access_token"].as_str().map(str::trim).filter(|token| !token.is_empty());
    let token = token.ok_or_else(|| FetchError::new("its issuer's reply has no access_token"))?;
    let lifetime = match &body["expires_in"] {
        Value::Null => Some(ASSUMED_LIFETIME),
        given => given.as_f64().or_else(|| given.as_str()?.trim().parse().ok()).map(seconds),
    };
    Ok(Fetched {
        value: place
            .encode(token)
            .ok_or_else(|| FetchError::invalid("its issuer gave one that no header can hold"))?,
        lifetime: lifetime
            .ok_or_else(|| FetchError::invalid("its issuer's expires_in is not a number"))?
            .min(MAX_LIFETIME),
    })
}

fn invalid_url() -> FetchError {
    FetchError::invalid("its issuer's URL is not valid")
}

impl From<Refusal> for FetchError {
    fn from(refusal: Refusal) -> FetchError {
        FetchError::new(refusal.detail)
    }
}
