//! Refusals for gRPC clients, which read neither an HTTP status nor a body.

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{StatusCode, Version};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use pingora::http::{RequestHeader, ResponseHeader};

const GRPC: &str = "application/grpc";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

const INVALID_ARGUMENT: u8 = 3;
const DEADLINE_EXCEEDED: u8 = 4;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

pub fn is_call(request: &RequestHeader) -> bool {
    let kind = request.headers.get(CONTENT_TYPE);
    request.version == Version::HTTP_2
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(GRPC.as_bytes()))
}

/// True for gRPC, but not for gRPC-Web, which also works over HTTP/1.1.
pub fn needs_http2(request: &RequestHeader) -> bool {
    let kind = request.headers.get(CONTENT_TYPE);
    let suffix = kind.and_then(|kind| kind.as_bytes().strip_prefix(GRPC.as_bytes()));
    suffix.is_some_and(|suffix| !suffix.starts_with(b"-web"))
}

/// Makes a refusal's head the whole of a gRPC reply. Its other headers become the trailers.
pub fn restate(head: &mut ResponseHeader, message: &str) -> pingora::Result<()> {
    let code = match head.status.as_u16() {
        403 => PERMISSION_DENIED,
        407 => UNAUTHENTICATED,
        408 | 504 => DEADLINE_EXCEEDED,
        429 => RESOURCE_EXHAUSTED,
        500.. => UNAVAILABLE,
        _ => INVALID_ARGUMENT,
    };
    head.set_status(StatusCode::OK)?;
    head.remove_header(&CONTENT_LENGTH);
    head.insert_header(CONTENT_TYPE, GRPC)?;
    head.insert_header("grpc-status", code.to_string())?;
    head.insert_header("grpc-message", utf8_percent_encode(message, ESCAPED).to_string())
}
