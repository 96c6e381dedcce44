//! The replies that a test has a mock provider give.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderName, Response, StatusCode};

use super::{Body, Error};

pub struct MockReply(Option<Response<Body>>);

impl MockReply {
    pub fn ok(body: impl Into<Bytes>) -> MockReply {
        MockReply::status(200).body(body)
    }

    pub fn status(status: u16) -> MockReply {
        let mut response = Response::new(Body::whole(""));
        *response.status_mut() = StatusCode::from_u16(status).expect("a status");
        MockReply(Some(response))
    }

    /// No reply: the connection is dropped, or on h2 the stream is reset.
    pub fn reset() -> MockReply {
        MockReply(None)
    }

    /// Adds a header, and keeps any others of the same name.
    pub fn header(mut self, name: &str, value: impl Display) -> MockReply {
        let name: HeaderName = name.parse().expect("a header name");
        let value = value.to_string().parse().expect("a header value");
        self.response().headers_mut().append(name, value);
        self
    }

    pub fn body(self, bytes: impl Into<Bytes>) -> MockReply {
        self.stream(Body::whole(bytes))
    }

    pub fn json(self, value: serde_json::Value) -> MockReply {
        self.header("content-type", "application/json").body(value.to_string())
    }

    pub fn stream(mut self, body: Body) -> MockReply {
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
