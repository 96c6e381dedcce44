//! What a caller gets back.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;

use super::client::Sender;
use super::{Body, Error, header_text, with_timeout};

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

/// A reply whose body is still coming. Dropping it hangs up.
pub struct Streamed {
    pub head: Reply,
    body: Incoming,
    pub(super) sender: Sender,
}

impl Reply {
    /// Several lines are joined by a comma and a space.
    pub fn header(&self, name: &str) -> Option<String> {
        header_text(&self.headers, name)
    }

    /// A header that must be there, and be a whole number.
    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        match self.header(name).map(|text| text.parse()) {
            Some(Ok(number)) => number,
            _ => panic!("no number in {name}: {self:?}"),
        }
    }

    /// What `RateLimit` says that the caller may still spend of `limit`.
    #[track_caller]
    pub fn remaining(&self, limit: &str) -> u64 {
        let field = self.header("ratelimit").unwrap_or_default();
        let member = field.split_once(&format!("\"{limit}\";r="));
        match member.and_then(|(_, rest)| rest.split([';', ',']).next()?.parse().ok()) {
            Some(remaining) => remaining,
            None => panic!("no {limit} in RateLimit: {self:?}"),
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{error} in {self:?}"),
        }
    }

    #[track_caller]
    pub fn assert_ok(self) -> Reply {
        self.assert_status(200)
    }

    #[track_caller]
    pub fn assert_status(self, status: u16) -> Reply {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    /// The gateway itself refused, for this reason.
    #[track_caller]
    pub fn assert_refused(self, status: u16, reason: &str) -> Reply {
        let proxy_status = self.header("proxy-status").unwrap_or_default();
        assert!(proxy_status.starts_with("outpace; error="), "not a refusal: {self:?}");
        assert_eq!(self.json()["reason"], reason, "{self:?}");
        self.assert_status(status)
    }

    pub(super) fn parse_head(head: &str) -> Reply {
        let mut lines = [httparse::EMPTY_HEADER; 128];
        let mut parsed = httparse::Response::new(&mut lines);
        parsed.parse(head.as_bytes()).unwrap_or_else(|error| panic!("{error} in {head:?}"));
        let headers = parsed.headers.iter().map(|line| {
            let name: HeaderName = line.name.parse().expect("a header name");
            (name, line.value.try_into().expect("a header value"))
        });
        Reply::head(parsed.code.expect("a status"), Version::HTTP_11, headers.collect())
    }

    fn head(status: u16, version: Version, headers: HeaderMap) -> Reply {
        Reply { status, version, headers, body: Bytes::new(), trailers: HeaderMap::new() }
    }
}

impl Streamed {
    pub(super) fn new(response: Response<Incoming>, sender: Sender) -> Streamed {
        let (head, body) = response.into_parts();
        Streamed {
            head: Reply::head(head.status.as_u16(), head.version, head.headers),
            body,
            sender,
        }
    }

    /// Reads until what has newly come ends with `end`.
    pub async fn read_until(&mut self, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            let frame = with_timeout(end, self.body.frame()).await;
            let frame = frame.expect("more of the body").expect("an unbroken body");
            text += &String::from_utf8_lossy(&frame.into_data().unwrap_or_default());
        }
        text
    }

    /// The head with what is left of the body, or an error if the body is cut off.
    pub async fn finish(&mut self) -> Result<Reply, Error> {
        let rest = with_timeout("a reply's body", (&mut self.body).collect()).await?;
        let trailers = rest.trailers().cloned().unwrap_or_default();
        Ok(Reply { body: rest.to_bytes(), trailers, ..self.head.clone() })
    }

    /// Reads what is left of the body without keeping it, and gives its size.
    pub async fn measure(self) -> Result<u64, Error> {
        Body::measure(self.body).await
    }
}
