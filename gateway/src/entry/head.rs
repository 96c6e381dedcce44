//! A check of each HTTP/1 head before Pingora parses it. Pingora would discard the bytes that
//! follow a CONNECT, wait for a head without a time limit, and accept `Content-Length` together
//! with `Transfer-Encoding`.

use std::mem::MaybeUninit;

use httparse::Header;
use outpace_core::model::{Origin, Reason, Refusal};

use crate::proxy::Credentials;

/// The first byte of a TLS connection.
pub const TLS_HANDSHAKE: u8 = 0x16;
pub const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 256;

pub enum HeadKind {
    Incomplete,
    Request,
    Connect(Connect),
}

pub struct Connect {
    /// How many bytes the head has.
    pub length: usize,
    pub origin: Origin,
    pub credentials: Option<Credentials>,
}

pub fn inspect(bytes: &[u8]) -> Result<HeadKind, Refusal> {
    let bad = |detail: &str| Refusal::new(Reason::BadRequest, detail);
    let too_large = || {
        let kib = MAX_HEAD_BYTES >> 10;
        let detail = format!("a request's head may have {kib} KiB and {MAX_HEADERS} headers");
        Refusal::new(Reason::HeadTooLarge, detail)
    };
    let mut space = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let length = match request.parse_with_uninit_headers(bytes, &mut space) {
        Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => {
            return Ok(HeadKind::Incomplete);
        }
        Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
        Err(_) if bytes.first() == Some(&TLS_HANDSHAKE) => {
            let detail = "this port speaks plain HTTP; the proxy's URL must start with http://";
            return Err(bad(detail));
        }
        Err(error) => return Err(bad(&format!("the request is not valid HTTP/1.1: {error}"))),
    };
    check_framing(request.headers).map_err(bad)?;
    if request.method != Some("CONNECT") {
        return Ok(HeadKind::Request);
    }
    let origin = request.path.and_then(|authority| Origin::parse(authority, true));
    let origin = origin.ok_or_else(|| bad("CONNECT needs a host and a port"))?;
    let authorization = values(request.headers, "proxy-authorization").next();
    let credentials = authorization.and_then(Credentials::from_proxy_authorization);
    Ok(HeadKind::Connect(Connect { length, origin, credentials }))
}

/// The gateway and a provider must agree on where a body ends. Codings other than `chunked` are
/// refused: the gateway writes its own `Transfer-Encoding`, so the provider would not be told of
/// them.
fn check_framing(headers: &[Header<'_>]) -> Result<(), &'static str> {
    let mut lengths = values(headers, "content-length");
    let mut codings = values(headers, "transfer-encoding");
    let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
    match (lengths.next(), codings.next()) {
        (Some(_), Some(_)) => Err("the request has both Content-Length and Transfer-Encoding"),
        (Some(length), _) if lengths.next().is_some() || !length.iter().all(u8::is_ascii_digit) => {
            Err("Content-Length must be one whole number")
        }
        (_, Some(coding)) if codings.next().is_some() || !is_chunked(coding) => {
            Err("Transfer-Encoding must be chunked and nothing else")
        }
        _ => Ok(()),
    }
}

fn values<'a>(headers: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    named.map(|header| header.value)
}
