//! Who may use the admin port.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::{problem::Problem, state::AdminState};
use crate::proxy::refuse_other_sites;

/// The one POST that changes nothing, and that a reader may therefore send.
pub const LOOK_UP_PATH: &str = "/v1/accounts/look-up";

#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    Read,
    Full,
}

/// Refuses requests that a page of another site makes through the user's browser.
pub async fn check_site(State(admin): AdminState, request: Request, next: Next) -> Response {
    let policy = admin.gateway.policy();
    let has_token = policy.server.admin_token.is_some();
    match refuse_other_sites(request.headers(), &policy.server, has_token) {
        Ok(()) => next.run(request).await,
        Err(refusal) => Problem(StatusCode::FORBIDDEN, refusal.detail).into_response(),
    }
}

/// Checks the bearer token, and adds the request's [`Rights`] to its extensions.
pub async fn check_token(State(admin): AdminState, mut request: Request, next: Next) -> Response {
    let policy = admin.gateway.policy();
    let server = &policy.server;
    let has_token = server.admin_token.is_some();
    let given = request.headers().get(AUTHORIZATION);
    let given = given.and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is_given = |token: &Option<String>| match (token, given) {
        (Some(token), Some((_, given))) => constant_time_eq(token, given.trim()),
        _ => false,
    };
    let is_reader = is_given(&server.admin_read_token);
    let only_reads = request.method().is_safe() || request.uri().path() == LOOK_UP_PATH;
    if !has_token || is_given(&server.admin_token) || (is_reader && only_reads) {
        request.extensions_mut().insert(if is_reader { Rights::Read } else { Rights::Full });
        ([(CACHE_CONTROL, "no-store")], next.run(request).await).into_response()
    } else if is_reader {
        Problem(
            StatusCode::FORBIDDEN,
            "this token may only read; use the admin token to change anything".into(),
        )
        .into_response()
    } else {
        let problem =
            Problem(StatusCode::UNAUTHORIZED, "send the admin token as a Bearer token".into());
        ([(WWW_AUTHENTICATE, "Bearer")], problem).into_response()
    }
}

/// Compares hashes, so that the time taken does not reveal even the token's length.
fn constant_time_eq(token: &str, given: &str) -> bool {
    let [token, given] = [token, given].map(|text| digest(&SHA256, text.as_bytes()));
    token.as_ref().ct_eq(given.as_ref()).into()
}
