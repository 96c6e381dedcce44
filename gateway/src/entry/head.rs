//! A first look at each HTTP/1 head, before Pingora parses it: Pingora would swallow the bytes
//! after a CONNECT, and lets a head take any time and both kinds of framing.

use std::mem::MaybeUninit;

use crate::model::{Origin, Reason, Refusal};
use crate::proxy::Credentials;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 256;

pub enum Head {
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

pub fn look_at(bytes: &[u8]) -> Result<Head, Refusal> {
    let bad = |detail: &str| Refusal::new(Reason::BadRequest, detail);
    let too_large = || {
        let detail = format!(
            "a request's head may have {} KiB and {MAX_HEADERS} headers",
            MAX_HEAD_BYTES >> 10
        );
        Refusal::new(Reason::HeadTooLarge, detail)
    };
    let mut space = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let length = match request.parse_with_uninit_headers(bytes, &mut space) {
        Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => {
            return Ok(Head::Incomplete);
        }
        Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
        Err(_) if bytes.first() == Some(&super::tunnel::TLS_HANDSHAKE) => {
            return Err(bad(
                "this port speaks plain HTTP; the proxy's URL must start with http://",
            ));
        }
        Err(error) => return Err(bad(&format!("the request is not valid HTTP/1.1: {error}"))),
    };
    let header =
        |name: &str| request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    if header("transfer-encoding").is_some() && header("content-length").is_some() {
        return Err(bad("the request has both Content-Length and Transfer-Encoding"));
    }
    if request.method != Some("CONNECT") {
        return Ok(Head::Request);
    }
    let origin = request.path.and_then(|authority| Origin::parse(authority, true));
    Ok(Head::Connect(Connect {
        length,
        origin: origin.ok_or_else(|| bad("CONNECT needs a host and a port"))?,
        credentials: header("proxy-authorization")
            .and_then(|header| Credentials::from_proxy_authorization(header.value)),
    }))
}
