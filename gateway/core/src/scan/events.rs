//! Reads a stream of server-sent events.

use super::json::JsonReader;

const DATA: &[u8] = b"data:";

/// Passes the `data` of each event on byte by byte, so that no line is ever buffered.
#[derive(Default)]
pub struct EventReader {
    /// How many bytes of `data:` the current line has begun with.
    matched: usize,
    /// The current line is a comment or another field.
    skipping: bool,
    after_carriage_return: bool,
}

impl EventReader {
    pub fn push(&mut self, bytes: &[u8], json: &mut JsonReader) {
        for &byte in bytes {
            let ends_crlf = std::mem::replace(&mut self.after_carriage_return, byte == b'\r');
            match byte {
                b'\n' if ends_crlf => {}
                // An empty line ends the event.
                b'\r' | b'\n' if self.matched == 0 && !self.skipping => json.discard_document(),
                b'\r' | b'\n' => (self.matched, self.skipping) = (0, false),
                _ if self.skipping => {}
                _ if self.matched == DATA.len() => json.push(&[byte]),
                _ if DATA[self.matched] == byte => self.matched += 1,
                _ => self.skipping = true,
            }
        }
    }
}
