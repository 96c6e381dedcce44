use super::json::Json;

const DATA: &[u8] = b"data:";

/// Passes on the `data` of server-sent events, without holding a line.
#[derive(Default)]
pub struct Events {
    line: Line,
    after_carriage_return: bool,
}

#[derive(Clone, Copy)]
enum Line {
    /// This many bytes of `data:` have come.
    Starting(usize),
    Data,
    Other,
}

impl Default for Line {
    fn default() -> Line {
        Line::Starting(0)
    }
}

impl Events {
    pub fn push(&mut self, bytes: &[u8], json: &mut Json) {
        for &byte in bytes {
            let ends_crlf = std::mem::replace(&mut self.after_carriage_return, byte == b'\r');
            self.line = match (self.line, byte) {
                (line, b'\n') if ends_crlf => line,
                (Line::Starting(0), b'\r' | b'\n') => {
                    json.start_afresh();
                    Line::default()
                }
                (_, b'\r' | b'\n') => Line::default(),
                (Line::Starting(come), _) if DATA.get(come) != Some(&byte) => Line::Other,
                (Line::Starting(come), _) if come + 1 < DATA.len() => Line::Starting(come + 1),
                (Line::Starting(_), _) => Line::Data,
                (Line::Data, _) => {
                    json.push(&[byte]);
                    Line::Data
                }
                (Line::Other, _) => Line::Other,
            };
        }
    }
}
