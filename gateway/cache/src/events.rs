//! Event streams, which are kept only as replies to a POST.

use http::HeaderValue;

pub fn is_event_stream(media_type: &HeaderValue) -> bool {
    const NAME: &[u8] = b"text/event-stream";
    media_type.as_bytes().get(..NAME.len()).is_some_and(|start| start.eq_ignore_ascii_case(NAME))
}

/// Whether a stream stops after a whole event, and reports no error. A provider that fails after it
/// has sent its 200 can say so only in an event.
pub fn ends_well(body: &[u8]) -> bool {
    let is_error = |line: &[u8]| match line.split_at_checked(b"data:".len()) {
        Some((b"data:", data)) => data.trim_ascii().starts_with(br#"{"error":"#),
        _ => line
            .strip_prefix(b"event:")
            .is_some_and(|name| matches!(name.trim_ascii(), b"error" | b"response.failed")),
    };
    let ends: [&[u8]; 3] = [b"\n\n", b"\n\r\n", b"\r\r"];
    (ends.iter().any(|end| body.ends_with(end)) || body.trim_ascii_end().ends_with(b"[DONE]"))
        && !body.split(|byte| matches!(byte, b'\n' | b'\r')).any(is_error)
}
