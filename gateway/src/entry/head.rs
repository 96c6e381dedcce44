//! A check of each HTTP/1 head before Pingora parses it. Pingora would discard the bytes that
//! follow a CONNECT, wait for a head without a time limit, and accept `Content-Length` together
//! with `Transfer-Encoding`. It would also refuse some harmless targets, which are rewritten here.

use std::mem::MaybeUninit;

use bytes::BytesMut;
use httparse::Header;
use outpace_core::model::{Origin, Reason, Refusal};

use crate::proxy::{Login, escape, split_target};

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
    pub login: Option<Login>,
    pub is_git: bool,
}

/// `unread` starts with the head. It is changed only once the head is complete.
pub fn inspect(unread: &mut BytesMut) -> Result<HeadKind, Refusal> {
    let start =
        unread.iter().position(|byte| *byte == b' ').map_or(unread.len(), |space| space + 1);
    let target = unread[start..].split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let with_target = |new: &str| {
        BytesMut::from(
            &[&unread[..start], new.as_bytes(), &unread[start + target.len()..]].concat()[..],
        )
    };
    let escaped = escape(target).map(|escaped| with_target(&escaped));
    let (kind, respelled) = parse(escaped.as_deref().unwrap_or(&unread[..]))?;
    if let Some(rewritten) = respelled.map(|target| with_target(&target)).or(escaped)
        && matches!(kind, HeadKind::Request)
    {
        *unread = rewritten;
    }
    Ok(kind)
}

/// Also returns the target, if its host has to be spelled differently.
fn parse(bytes: &[u8]) -> Result<(HeadKind, Option<String>), Refusal> {
    let bad = |detail: &str| Refusal::new(Reason::BadRequest, detail);
    let too_large = || {
        let kib = MAX_HEAD_BYTES >> 10;
        let detail = format!(
            "the request's headers are too large: it may have {kib} KiB and {MAX_HEADERS} \
             headers"
        );
        Refusal::new(Reason::HeadTooLarge, detail)
    };
    let mut space = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let length = match request.parse_with_uninit_headers(bytes, &mut space) {
        Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => {
            return Ok((HeadKind::Incomplete, None));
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
        let host = values(request.headers, "host").next();
        return Ok((HeadKind::Request, request.path.zip(host).and_then(spelled_as_host)));
    }
    let origin = request.path.and_then(|authority| Origin::parse(authority, true));
    let origin = origin.ok_or_else(|| bad("CONNECT needs a host and a port"))?;
    let authorization = values(request.headers, "proxy-authorization").next();
    let login = authorization.and_then(Login::from_proxy_authorization);
    let is_git = values(request.headers, "user-agent").any(|agent| agent.starts_with(b"git/"));
    Ok((HeadKind::Connect(Connect { length, origin, login, is_git }), None))
}

/// Pingora refuses a URL whose host differs from `Host` by even a byte, as `http://Example.com:80/`
/// does from `example.com`. If the two are the same host, this gives the URL with `Host`'s spelling.
fn spelled_as_host((target, host): (&str, &[u8])) -> Option<String> {
    let (absolute, path) = split_target(target).ok()?;
    let (tls, authority) = absolute.filter(|(_, authority)| authority.as_bytes() != host)?;
    let (host, origin) = (str::from_utf8(host).ok()?, Origin::parse(authority, tls)?);
    (Origin::parse(host, tls)? == origin).then(|| format!("{}://{host}{path}", origin.scheme()))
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
