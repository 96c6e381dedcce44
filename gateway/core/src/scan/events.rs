//! Reads a stream of server-sent events.

use memchr::memchr2;

use super::json::JsonReader;

const DATA: &[u8] = b"data:";

/// Passes the `data` of each event on as it comes, so that no line is ever buffered.
#[derive(Default)]
pub struct EventReader {
    /// How many bytes of `data:` the current line has begun with.
    matched: usize,
    /// The current line is a comment or another field.
    skipping: bool,
    after_carriage_return: bool,
}

impl EventReader {
    pub fn push(&mut self, mut bytes: &[u8], json: &mut JsonReader) {
        while let Some(byte) = self.pass_rest_of_line(&mut bytes, json) {
            let ends_crlf = std::mem::replace(&mut self.after_carriage_return, byte == b'\r');
            match byte {
                b'\n' if ends_crlf => {}
                // An empty line ends the event.
                b'\r' | b'\n' if self.matched == 0 && !self.skipping => json.discard_document(),
                b'\r' | b'\n' => (self.matched, self.skipping) = (0, false),

                _ if DATA[self.matched] == byte => self.matched += 1,
                _ => self.skipping = true,
            }
        }
    }

    /// Once a line's kind is known, deals with the rest of it in one step. Returns the byte after that.
    fn pass_rest_of_line(&self, bytes: &mut &[u8], json: &mut JsonReader) -> Option<u8> {
        if self.skipping || self.matched == DATA.len() {
            let (line, rest) = bytes.split_at(memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
            if !self.skipping {
                json.push(line);
            }
            *bytes = rest;
        }
        bytes.split_off_first().copied()
    }
}
