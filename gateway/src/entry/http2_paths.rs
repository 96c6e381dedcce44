//! Lets an h2 caller send a `:path` that the h2 library would refuse, such as `/s?q="a"`.
//!
//! The library resets such a stream before any of our code sees it. So the caller's frames are read
//! first. In a HEADERS frame with such a path, the path is replaced by a short placeholder, and the
//! handler puts it back. The path cannot simply be escaped there: header compression (RFC 7541)
//! lets the caller refer to it later, and a longer entry would push others out of the library's table
//! while the caller still counts on them. A shorter entry does no harm.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use httlib_huffman::DecoderSpeed;
use http::Uri;
use parking_lot::Mutex;
use pingora::http::RequestHeader;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::proxy::escape;

pub const PREFACE_BYTES: usize = 24;
const FRAME_HEAD: usize = 9;
/// The library refuses a longer frame.
const MAX_FRAME: usize = FRAME_HEAD + (16 << 10);
const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// The indexes of `:path` in the static table.
const PATH_INDEXES: [usize; 2] = [4, 5];
/// `:path` is among a block's first fields, with the other pseudo-headers and changes of table size.
const FIELDS_SEARCHED: usize = 7;
/// Bounds on the replaced paths of one connection. They are well above what a caller's table (4 KiB)
/// and its open streams can refer to.
const MAX_PATHS: usize = 1024;
const MAX_BYTES: usize = 1 << 20;

/// The paths that have been replaced on one connection, in escaped form.
#[derive(Clone, Default)]
pub struct ReplacedPaths(Arc<Mutex<Paths>>);

#[derive(Default)]
struct Paths {
    /// Oldest first, each with its placeholder. No placeholder is ever given to two paths.
    kept: VecDeque<(String, String)>,
    bytes: usize,
    next: u64,
}

/// A caller's h2 connection, as the library is to read it.
pub struct PathFilter<S> {
    stream: S,
    paths: ReplacedPaths,
    /// Read from `stream`, and not yet passed on.
    held: BytesMut,
    /// How many bytes may pass before the next frame has to be looked at.
    checked: usize,
}

impl ReplacedPaths {
    /// A placeholder that is no longer known stays, and the request is then refused for its URL.
    pub fn restore(&self, head: &mut RequestHeader) {
        if !head.raw_path().starts_with(b"?") {
            return;
        }
        let paths = self.0.lock();
        let found = paths.kept.iter().find(|(name, _)| name.as_bytes() == head.raw_path());
        let mut parts = head.uri.clone().into_parts();
        parts.path_and_query = found.and_then(|(_, path)| path.parse().ok());
        if parts.path_and_query.is_some()
            && let Ok(uri) = Uri::from_parts(parts)
        {
            head.set_uri(uri);
        }
    }

    fn placeholder_for(&self, path: String) -> String {
        let paths = &mut *self.0.lock();
        let placeholder = format!("?{:x}", paths.next);
        paths.next += 1;
        paths.bytes += path.len();
        paths.kept.push_back((placeholder.clone(), path));
        while paths.kept.len() > MAX_PATHS || paths.bytes > MAX_BYTES {
            paths.bytes -= paths.kept.pop_front().map_or(0, |(_, path)| path.len());
        }
        placeholder
    }
}

impl<S> PathFilter<S> {
    pub fn new(stream: S, paths: ReplacedPaths) -> PathFilter<S> {
        PathFilter { stream, paths, held: BytesMut::new(), checked: PREFACE_BYTES }
    }

    /// Returns the length of the frame at the start of `held`, or `None` if more of it is needed.
    fn check_frame(&mut self) -> Option<usize> {
        let head = self.held.get(..FRAME_HEAD)?;
        let length = FRAME_HEAD + (&head[..3]).get_uint(3) as usize;
        if head[3] != HEADERS || length > MAX_FRAME {
            return Some(length);
        }
        let Some(frame) = replace_path(self.held.get(..length)?, &self.paths) else {
            return Some(length);
        };
        self.held = BytesMut::from(&[&frame, &self.held[length..]].concat()[..]);
        Some(frame.len())
    }
}

/// `None` if the frame is to stay as it is.
fn replace_path(frame: &[u8], paths: &ReplacedPaths) -> Option<Vec<u8>> {
    let has = |flag| usize::from(frame[4] & flag != 0);
    let block = FRAME_HEAD + has(PADDED) + 5 * has(PRIORITY);
    let (path, span, is_indexed) = Fields { frame, position: block }.find_path()?;
    let placeholder = paths.placeholder_for(escape(&path).filter(|it| it.starts_with('/'))?);
    if is_indexed && placeholder.len() > path.len() {
        return None;
    }
    let (before, after) = (&frame[..span.start], &frame[span.end..]);
    let mut frame = [before, &[placeholder.len() as u8], placeholder.as_bytes(), after].concat();
    let length = ((frame.len() - FRAME_HEAD) as u32).to_be_bytes();
    frame[..3].copy_from_slice(&length[1..]);
    Some(frame).filter(|frame| frame.len() <= MAX_FRAME)
}

/// Steps through a header block without keeping its table (RFC 7541, sections 5 and 6).
struct Fields<'a> {
    frame: &'a [u8],
    position: usize,
}

impl Fields<'_> {
    /// The value of a `:path` that is written out, where that is in the frame, and whether it enters
    /// the table.
    fn find_path(&mut self) -> Option<(Vec<u8>, Range<usize>, bool)> {
        for _ in 0..FIELDS_SEARCHED {
            let (prefix_bits, has_value) = match self.frame.get(self.position)? {
                0x80.. => (7, false),
                0x40.. => (6, true),
                0x20.. => (5, false),
                _ => (4, true),
            };
            let index = self.integer(prefix_bits)?;
            if !has_value {
                continue;
            }
            let is_path = match index {
                0 => self.text()? == b":path",
                _ => PATH_INDEXES.contains(&index),
            };
            let start = self.position;
            if is_path {
                return Some((self.text()?, start..self.position, prefix_bits == 6));
            }
            let length = self.integer(7)?;
            self.position += length;
        }
        None
    }

    fn integer(&mut self, prefix_bits: u32) -> Option<usize> {
        let all_ones = (1 << prefix_bits) - 1;
        let mut value = self.byte()? & all_ones;
        if value < all_ones {
            return Some(value);
        }
        for shift in [0, 7, 14] {
            let byte = self.byte()?;
            value += (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn text(&mut self) -> Option<Vec<u8>> {
        let is_huffman = self.frame.get(self.position)? & 0x80 != 0;
        let length = self.integer(7)?;
        let bytes = self.frame.get(self.position..self.position + length)?;
        self.position += length;
        if !is_huffman {
            return Some(bytes.to_vec());
        }
        let mut text = Vec::with_capacity(2 * length);
        httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FiveBits).ok()?;
        Some(text)
    }

    fn byte(&mut self) -> Option<usize> {
        self.position += 1;
        self.frame.get(self.position - 1).copied().map(usize::from)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for PathFilter<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        loop {
            if self.checked == 0 {
                self.checked = self.check_frame().unwrap_or(0);
            }
            let length = self.checked.min(self.held.len()).min(buffer.remaining());
            if length > 0 {
                buffer.put_slice(&self.held[..length]);
                self.held.advance(length);
                self.checked -= length;
                continue;
            }
            if self.held.is_empty() {
                self.held = BytesMut::new();
            }
            if buffer.remaining() < room || room == 0 {
                return Poll::Ready(Ok(()));
            }
            let mut space = [MaybeUninit::uninit(); MAX_FRAME];
            let mut more = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut more))?;
            if more.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.held.extend_from_slice(more.filled());
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for PathFilter<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use outpace_core::testing::seeded;
    use proptest::prelude::*;
    use tokio::io::AsyncReadExt;

    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// What the library reads if `frames` come in two parts.
    fn filtered(frames: &[u8], split: usize, paths: &ReplacedPaths) -> Vec<u8> {
        let sent = [&[0; PREFACE_BYTES], frames].concat();
        let (first, second) = sent.split_at(split.min(sent.len()));
        let mut filter = PathFilter::new(AsyncReadExt::chain(first, second), paths.clone());
        let mut read = Vec::new();
        filter.read_to_end(&mut read).now_or_never().unwrap().unwrap();
        read.split_off(PREFACE_BYTES)
    }

    #[test]
    fn only_the_path_is_replaced_however_it_is_written_and_split() {
        let path = br#"/s?q="a""#;
        let mut huffman = Vec::new();
        httlib_huffman::encode(path, &mut huffman).unwrap();
        let values =
            [[&[8], &path[..]].concat(), [vec![0x80 | huffman.len() as u8], huffman].concat()];
        let names: [&[u8]; 4] = [b"\x04", b"\x45", b"\x14", b"\x40\x05:path"];
        let frames = |name: &[u8], value: &[u8]| {
            let block = [b"\x01PPPPP\x3f\xe1\x1f\x82\x41\x01h", name, value, b"\x87\0"].concat();
            let data = frame(0, 0, &[b"\x04", &values[0][..]].concat());
            [data.clone(), frame(HEADERS, PADDED | PRIORITY, &block), data].concat()
        };

        for (name, value) in names.iter().flat_map(|name| values.iter().map(move |it| (name, it))) {
            for split in 0..100 {
                let paths = ReplacedPaths::default();
                assert_eq!(filtered(&frames(name, value), split, &paths), frames(name, b"\x02?0"));

                let mut head = RequestHeader::build("GET", b"/", None).unwrap();
                let uri = Uri::builder().scheme("https").authority("h").path_and_query("?0");
                head.set_uri(uri.build().unwrap());
                paths.restore(&mut head);
                assert_eq!(head.uri, format!("https://h{}", escape(path).unwrap()).as_str());
            }
        }
    }

    #[test]
    fn any_block_gives_one_whole_frame() {
        let start = prop::sample::select(vec![&b""[..], b"\x04\x86", b"\x44\x03/<", b"\x00\x85"]);
        let rest = prop::collection::vec(prop_oneof![any::<u8>(), Just(0xff)], 0..12);
        proptest!(seeded(20_000), |(flags in prop_oneof![Just(0), any::<u8>()], start in start, rest in rest)| {
            let sent = frame(HEADERS, flags, &[start, &rest].concat());
            let read = filtered(&sent, 0, &ReplacedPaths::default());
            prop_assert_eq!(&read, &frame(HEADERS, flags, &read[FRAME_HEAD..]));
        });
    }

    #[test]
    fn the_oldest_paths_are_forgotten_and_their_placeholders_never_return() {
        let paths = ReplacedPaths::default();
        let placeholders: Vec<_> =
            (0..100).map(|_| paths.placeholder_for("/".repeat(20_000))).collect();

        assert!(paths.0.lock().bytes <= MAX_BYTES);
        assert!(!placeholders[1..].contains(&placeholders[0]));
        assert!(paths.0.lock().kept.iter().all(|(name, _)| *name != placeholders[0]));
    }
}
