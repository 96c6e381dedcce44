//! One call's stream on an h2 connection. It sends the request's body apart from Pingora's session,
//! so that the session can read meanwhile.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use pingora::protocols::http::v2::client::Http2Session;
use tokio::time::Instant;

use super::connection::Http2Connection;
use super::window::SMALL_WINDOW;

/// A reply is a fast download if half of a small window passes within this time. A model's streamed
/// answer is slower than that.
const FAST: Duration = Duration::from_millis(500);

pub struct Http2Stream {
    connection: Arc<Http2Connection>,
    body: Option<SendStream<Bytes>>,
    unsent: Bytes,
    /// The body ends after `unsent`, and the provider has yet to be told.
    is_ending: bool,
    /// How many bytes of the reply have come since `counted_from`.
    received: usize,
    counted_from: Option<Instant>,
}

impl Http2Stream {
    pub(super) fn open(connection: &Arc<Http2Connection>) -> Option<(Http2Session, Http2Stream)> {
        let session = connection.open_stream()?;
        let stream = Http2Stream {
            connection: connection.clone(),
            body: None,
            unsent: Bytes::new(),
            is_ending: false,
            received: 0,
            counted_from: None,
        };
        Some((session, stream))
    }

    /// Takes over the sending of the body, once `session` has written the head.
    pub fn take_body_from(&mut self, session: &mut Http2Session) {
        self.body = session.take_request_body_writer();
    }

    /// The piece before must have been sent.
    pub fn write(&mut self, piece: Bytes) {
        self.unsent = piece;
    }

    pub fn end(&mut self) {
        self.is_ending = true;
    }

    pub fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(())) };
        while !self.unsent.is_empty() || self.is_ending {
            body.reserve_capacity(self.unsent.len());
            let length = self.unsent.len().min(body.capacity());
            if length == 0 && !self.unsent.is_empty() {
                let capacity = ready!(body.poll_capacity(context));
                capacity.ok_or(io::ErrorKind::BrokenPipe)?.map_err(io::Error::other)?;
                continue;
            }
            let frame = self.unsent.split_to(length);
            let is_last = self.unsent.is_empty() && std::mem::take(&mut self.is_ending);
            body.send_data(frame, is_last).map_err(io::Error::other)?;
        }
        Poll::Ready(Ok(()))
    }

    /// The reply's head has been read, or this many bytes of its body.
    pub fn note_received(&mut self, bytes: usize) {
        self.connection.note_reply();
        if bytes == 0 {
            return;
        }
        let from = *self.counted_from.get_or_insert_with(Instant::now);
        self.received += bytes;
        if self.received >= SMALL_WINDOW / 2 {
            let now = Instant::now();
            if now - from < FAST {
                self.connection.note_download(now);
            }
            (self.received, self.counted_from) = (0, None);
        }
    }

    /// Keeps new calls off this stream's connection.
    pub fn retire_connection(&self) {
        self.connection.retire();
    }
}

impl Drop for Http2Stream {
    fn drop(&mut self) {
        self.connection.close_stream();
    }
}
