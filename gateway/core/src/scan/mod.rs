//! Picks JSON fields out of a body as it passes, in bounded memory. The body may be one document,
//! several in a row, an event stream or a form, and may be compressed.

mod events;
mod form;
mod json;
mod strict;
#[cfg(test)]
mod tests;
mod words;

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use self::events::EventReader;
use self::form::FormReader;
use self::json::JsonReader;
pub use self::strict::every_value;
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
    /// JSON is read as well, since curl labels it as a form unless told otherwise.
    form: Option<FormReader>,
    /// How many more decoded bytes may be read.
    bytes_left: usize,
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    has_media_type(headers, b"text/event-stream")
}

/// Those of `paths` that a body with these headers could have.
pub fn possible_fields(paths: &[JsonPath], headers: &HeaderMap) -> Vec<JsonPath> {
    let kind = headers.get(CONTENT_TYPE).and_then(|is| is.as_bytes().split(|b| *b == b'/').next());
    // An upload has no fields that we read, and may be far too large to hold.
    let is_upload = kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart"));
    let is_possible =
        |path: &&JsonPath| !is_upload && (path.form_name().is_none() || is_form(headers));
    paths.iter().filter(is_possible).cloned().collect()
}

pub fn is_form(headers: &HeaderMap) -> bool {
    has_media_type(headers, b"application/x-www-form-urlencoded")
}

fn has_media_type(headers: &HeaderMap, wanted: &[u8]) -> bool {
    let media_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().split(|b| *b == b';').next());
    media_type.is_some_and(|value| value.trim_ascii().eq_ignore_ascii_case(wanted))
}

impl Scanner {
    /// `None` if the body's encoding is not one that can be read.
    pub fn new(paths: Vec<JsonPath>, headers: &HeaderMap) -> Option<Scanner> {
        Scanner::for_usage(paths, Default::default(), headers)
    }

    /// Also keeps the last of each of `counts`, and guesses the tokens in `texts`.
    pub fn for_usage(
        paths: Vec<JsonPath>,
        [counts, texts]: [Vec<JsonPath>; 2],
        headers: &HeaderMap,
    ) -> Option<Scanner> {
        let encoding =
            headers.get(CONTENT_ENCODING).map(|value| value.as_bytes().to_ascii_lowercase());
        let events = is_event_stream(headers).then(EventReader::default);
        let (in_form, in_json): (Vec<_>, _) =
            paths.into_iter().partition(|it| it.form_name().is_some());
        let form = (!in_form.is_empty() && is_form(headers)).then(|| FormReader::new(in_form));
        let mut json = JsonReader::new(in_json);
        (json.counts, json.texts) = (counts, texts);
        let sink = Sink { json, events, form, bytes_left: MAX_DECOMPRESSED };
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
        &self.sink().json.fields
    }

    /// Whether an array that is the whole body has begun and not ended.
    pub fn is_array(&self) -> bool {
        self.sink().json.is_in_array()
    }

    /// About how many tokens of text have passed.
    pub fn generated(&self) -> f64 {
        self.sink().json.generated.tokens
    }

    /// The decoded body's size, less the files that are inline in its JSON.
    pub fn text_size(&self) -> u64 {
        self.sink().json.text_size()
    }

    fn sink(&self) -> &Sink {
        match &self.decoder {
            Decoder::Plain(sink) => sink,
            Decoder::Gzip(decoder) => decoder.get_ref(),
            Decoder::Deflate(decoder) => decoder.get_ref(),
            Decoder::Brotli(decoder) => decoder.get_ref(),
            Decoder::Zstd(decoder) => decoder.get_ref(),
        }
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
        if let Some(form) = &mut self.form {
            form.push(bytes, &mut self.json.fields);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
