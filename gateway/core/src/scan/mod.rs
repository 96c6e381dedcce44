//! Picks JSON fields out of a body as it passes, in bounded memory. The body may be one document,
//! several in a row or an event stream, and may be compressed.

mod events;
mod json;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use self::events::EventReader;
use self::json::JsonReader;
use crate::model::{Fields, JsonPath};

/// A compressed body is read no further than this.
pub const MAX_DECOMPRESSED: usize = 64 << 20;
/// 8 MiB, the most that HTTP allows a zstd window.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;
const BROTLI_BUFFER: usize = 4096;
/// The first seven bits of a variant of Brotli that HTTP does not allow, with a window of 1 GiB.
const BROTLI_LARGE_WINDOW: u8 = 0x11;

pub struct Scanner {
    decoder: Decoder,
    begun: bool,
    failed: bool,
}

enum Decoder {
    Plain(Sink),
    Gzip(MultiGzDecoder<Sink>),
    Deflate(ZlibDecoder<Sink>),
    Brotli(Box<brotli::DecompressorWriter<Sink>>),
    Zstd(zstd::stream::write::Decoder<'static, Sink>),
}

/// Receives the decoded body and passes it to the JSON reader.
struct Sink {
    json: JsonReader,
    events: Option<EventReader>,
    /// How many more decoded bytes may be read.
    bytes_left: usize,
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().split(|b| *b == b';').next());
    media_type.is_some_and(|value| value.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

impl Scanner {
    /// `None` if the body's encoding is not one that can be read.
    pub fn new(paths: Vec<JsonPath>, headers: &HeaderMap) -> Option<Scanner> {
        let encoding =
            headers.get(CONTENT_ENCODING).map(|value| value.as_bytes().to_ascii_lowercase());
        let events = is_event_stream(headers).then(EventReader::default);
        let sink = Sink { json: JsonReader::new(paths), events, bytes_left: MAX_DECOMPRESSED };
        let decoder = match encoding.as_deref() {
            None | Some(b"" | b"identity") => {
                Decoder::Plain(Sink { bytes_left: usize::MAX, ..sink })
            }
            Some(b"gzip" | b"x-gzip") => Decoder::Gzip(MultiGzDecoder::new(sink)),
            Some(b"deflate") => Decoder::Deflate(ZlibDecoder::new(sink)),
            Some(b"br") => {
                Decoder::Brotli(Box::new(brotli::DecompressorWriter::new(sink, BROTLI_BUFFER)))
            }
            Some(b"zstd") => {
                let mut decoder = zstd::stream::write::Decoder::new(sink).ok()?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).ok()?;
                Decoder::Zstd(decoder)
            }
            Some(_) => return None,
        };
        Some(Scanner { decoder, begun: false, failed: false })
    }

    pub fn push(&mut self, chunk: &[u8]) {
        let Some(first) = chunk.first() else { return };
        if !std::mem::replace(&mut self.begun, true) && matches!(self.decoder, Decoder::Brotli(_)) {
            self.failed = first & 0x7f == BROTLI_LARGE_WINDOW;
        }
        let decoder: &mut dyn Write = match &mut self.decoder {
            Decoder::Plain(sink) => sink,
            Decoder::Gzip(decoder) => decoder,
            Decoder::Deflate(decoder) => decoder,
            Decoder::Brotli(decoder) => decoder,
            Decoder::Zstd(decoder) => decoder,
        };
        self.failed =
            self.failed || decoder.write_all(chunk).and_then(|()| decoder.flush()).is_err();
    }

    /// Whether the body could not be decoded, or grew past [`MAX_DECOMPRESSED`].
    pub fn failed(&self) -> bool {
        self.failed
    }

    /// For each path, the values in the last whole document or event that had any.
    pub fn fields(&self) -> &Fields {
        let sink = match &self.decoder {
            Decoder::Plain(sink) => sink,
            Decoder::Gzip(decoder) => decoder.get_ref(),
            Decoder::Deflate(decoder) => decoder.get_ref(),
            Decoder::Brotli(decoder) => decoder.get_ref(),
            Decoder::Zstd(decoder) => decoder.get_ref(),
        };
        sink.json.fields()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let left = self.bytes_left.checked_sub(bytes.len());
        self.bytes_left = left.ok_or(io::ErrorKind::FileTooLarge)?;
        match &mut self.events {
            Some(events) => events.push(bytes, &mut self.json),
            None => self.json.push(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
