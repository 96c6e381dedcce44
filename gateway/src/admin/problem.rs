//! The admin port's errors, and extractors that report a bad query or body in the same form.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use outpace_core::policy::{Policy, Provider};
use outpace_store::StoreError;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::api::ProblemDetails;

/// What the admin port's handlers return.
pub type Result<T> = std::result::Result<T, Problem>;

/// An error, as `application/problem+json`.
pub struct Problem(pub StatusCode, pub String);

/// A request's query.
pub struct QueryParams<T>(pub T);

/// A request's JSON body, whatever its `Content-Type`.
pub struct JsonBody<T>(pub T);

impl Problem {
    pub fn bad(detail: impl Into<String>) -> Problem {
        Problem(StatusCode::BAD_REQUEST, detail.into())
    }
}

/// Fails with a 404 that suggests the nearest name.
pub fn find_provider<'a>(policy: &'a Policy, name: &str) -> Result<&'a Provider> {
    policy.provider(name).map(|found| &**found).ok_or_else(|| {
        let names = policy.providers.iter().map(|provider| provider.name.as_str());
        let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, name));
        let hint = nearest.map(|name| format!("; the nearest is `{name}`")).unwrap_or_default();
        Problem(StatusCode::NOT_FOUND, format!("the policy has no such provider{hint}"))
    })
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryParams<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = Query::try_from_uri(&parts.uri);
        Ok(QueryParams(query.map_err(|error| Problem::bad(error.body_text()))?.0))
    }
}

impl<T: DeserializeOwned + JsonSchema, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|error| Problem(error.status(), error.body_text()))?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let body = serde_json::from_slice(bytes);
        body.map(JsonBody).map_err(|error| describe_bad_body::<T>(bytes, &error))
    }
}

/// Says what is wrong with a body, using only names from the schema. The parser's own message could
/// quote the body, which may hold an API key.
fn describe_bad_body<T: JsonSchema>(bytes: &[u8], error: &serde_json::Error) -> Problem {
    let schema = schemars::schema_for!(T).to_value();
    let sent = serde_json::from_slice::<Map<String, Value>>(bytes).ok();
    let (mut members, mut fault) = (Vec::new(), None);
    for (name, member) in schema["properties"].as_object().into_iter().flatten() {
        let kind = member["type"].as_str().or(member["type"][0].as_str()).unwrap_or("any");
        let required = schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        members.push(format!("`{name}` ({kind}{})", if required { ", required" } else { "" }));
        match (kind, sent.as_ref().map(|sent| sent.get(name).unwrap_or(&Value::Null))) {
            (_, Some(Value::Null)) if required => fault = Some(format!("lacks `{name}`")),
            (_, None | Some(Value::Null))
            | ("string", Some(Value::String(_)))
            | ("number", Some(Value::Number(_)))
            | ("boolean", Some(Value::Bool(_))) => {}
            _ => fault = Some(format!("has a `{name}` that is no {kind}")),
        }
    }
    let position = format!("at line {}, column {}", error.line(), error.column());
    let is_unknown = |name: &String| schema["properties"].get(name).is_none();
    let fault = match sent.is_some_and(|sent| sent.keys().any(is_unknown)) {
        true => format!("has an unknown member {position}"),
        false => fault.unwrap_or(format!("goes wrong {position}")),
    };
    Problem::bad(format!("the body {fault}: send a JSON object of {}", members.join(", ")))
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Problem(status, detail) = self;
        let title = status.canonical_reason().unwrap_or_default().into();
        let body = json!(ProblemDetails { title, status: status.as_u16(), detail });
        (status, [(CONTENT_TYPE, "application/problem+json")], body.to_string()).into_response()
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Problem {
        Problem(StatusCode::SERVICE_UNAVAILABLE, error.0)
    }
}

impl From<prometheus::Error> for Problem {
    fn from(error: prometheus::Error) -> Problem {
        Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}
