//! What a mock answers.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderName, Response, StatusCode};

use super::{Body, Error};

pub struct Answer(Option<Response<Body>>);

impl Answer {
    pub fn ok(body: impl Into<Bytes>) -> Answer {
        Answer::status(200).body(body)
    }

    pub fn status(status: u16) -> Answer {
        let mut response = Response::new(Body::whole(""));
        *response.status_mut() = StatusCode::from_u16(status).expect("a status");
        Answer(Some(response))
    }

    /// No reply: the connection is dropped, or on h2 the stream is reset.
    pub fn reset() -> Answer {
        Answer(None)
    }

    /// Adds a line, beside any of the same name.
    pub fn header(mut self, name: &str, value: impl Display) -> Answer {
        let name: HeaderName = name.parse().expect("a header name");
        let value = value.to_string().parse().expect("a header value");
        self.response().headers_mut().append(name, value);
        self
    }

    pub fn body(self, bytes: impl Into<Bytes>) -> Answer {
        self.stream(Body::whole(bytes))
    }

    pub fn json(self, value: serde_json::Value) -> Answer {
        self.header("content-type", "application/json").body(value.to_string())
    }

    pub fn stream(mut self, body: Body) -> Answer {
        *self.response().body_mut() = body;
        self
    }

    pub(super) fn into_response(self) -> Result<Response<Body>, Error> {
        self.0.ok_or_else(|| Error::msg("reset by the test"))
    }

    fn response(&mut self) -> &mut Response<Body> {
        self.0.as_mut().expect("a reset has no head or body")
    }
}
