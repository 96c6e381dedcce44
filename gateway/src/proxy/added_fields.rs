//! The header fields that the gateway adds to a reply.

use std::fmt::Display;
use std::io::Write;

use bytes::Bytes;
use http::HeaderValue;
use pingora::http::ResponseHeader;

/// Enough for the fields of a call with two limits.
const USUAL_BYTES: usize = 384;

/// They are kept as HTTP/1.1 lines, which can go to the caller as they are. Putting each into
/// Pingora's two maps of headers, only to write it out again, takes a tenth of a call's CPU.
#[derive(Default)]
pub struct AddedFields(Vec<u8>);

impl AddedFields {
    /// `value` must not hold a line break.
    pub fn add(&mut self, name: &str, value: impl Display) {
        if self.0.is_empty() {
            self.0.reserve(USUAL_BYTES);
        }
        self.0.extend_from_slice(name.as_bytes());
        let _ = write!(self.0, ": {value}\r\n");
    }

    pub fn lines(&self) -> &[u8] {
        &self.0
    }

    pub fn append_to(self, head: &mut ResponseHeader) {
        let all = Bytes::from(self.0);
        for line in all.split(|byte| *byte == b'\n') {
            let Some(colon) = line.iter().position(|byte| *byte == b':') else { continue };
            let value = all.slice_ref(line[colon + 1..].trim_ascii());
            if let Ok(value) = HeaderValue::from_maybe_shared(value) {
                let _ = head.append_header(all.slice_ref(&line[..colon]), value);
            }
        }
    }
}
