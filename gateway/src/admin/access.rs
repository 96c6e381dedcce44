use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::{Problem, Shared};
use crate::proxy::refuse_other_sites;

#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    Read,
    Full,
}

pub async fn check_site(State(admin): Shared, request: Request, next: Next) -> Response {
    let policy = admin.gateway.policy();
    let has_token = policy.server.admin_token.is_some();
    match refuse_other_sites(request.headers(), &policy.server, has_token) {
        Ok(()) => next.run(request).await,
        Err(refusal) => Problem(StatusCode::FORBIDDEN, refusal.detail).into_response(),
    }
}

pub async fn check(State(admin): Shared, mut request: Request, next: Next) -> Response {
    let policy = admin.gateway.policy();
    let server = &policy.server;
    let has_token = server.admin_token.is_some();
    let given = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| str::from_utf8(value.as_bytes()).ok());
    let given = given.and_then(|value| value.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is = |token: &Option<String>| {
        token.as_ref().zip(given).is_some_and(|(token, (_, given))| same(token, given.trim()))
    };
    let reads = is(&server.admin_read_token);
    if !has_token || is(&server.admin_token) || (reads && request.method().is_safe()) {
        request.extensions_mut().insert(if reads { Rights::Read } else { Rights::Full });
        ([(CACHE_CONTROL, "no-store")], next.run(request).await).into_response()
    } else if reads {
        Problem(StatusCode::FORBIDDEN, "this token may only read".into()).into_response()
    } else {
        let problem =
            Problem(StatusCode::UNAUTHORIZED, "send the admin token as a Bearer token".into());
        ([(WWW_AUTHENTICATE, "Bearer")], problem).into_response()
    }
}

/// Hashed first, so that not even the length shows in the time it takes.
fn same(token: &str, given: &str) -> bool {
    let [token, given] = [token, given].map(|text| digest(&SHA256, text.as_bytes()));
    token.as_ref().ct_eq(given.as_ref()).into()
}
