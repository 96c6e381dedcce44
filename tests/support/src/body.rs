//! Bodies for requests and replies: whole, generated, or fed piece by piece.

use std::task::Poll;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio::sync::mpsc;

use super::Error;

pub struct Body(pub(super) UnsyncBoxBody<Bytes, Error>);

/// The writing end of [`Body::fed`]. Dropping it ends the body.
pub struct Feed(mpsc::UnboundedSender<Result<Frame<Bytes>, Error>>);

impl Body {
    pub fn whole(bytes: impl Into<Bytes>) -> Body {
        Body(Full::new(bytes.into()).map_err(Error::from).boxed_unsync())
    }

    /// A body of undeclared length, whose pieces leave as they are fed.
    pub fn fed() -> (Feed, Body) {
        let (sender, mut pieces) = mpsc::unbounded_channel();
        let mut flushed = false;
        let frames = stream::poll_fn(move |context| {
            // hyper drops what it has not flushed when a body fails, so let it flush in between.
            flushed = !flushed;
            if flushed {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let piece = pieces.poll_recv(context);
            flushed = piece.is_pending();
            piece
        });
        (Feed(sender), Body(StreamBody::new(frames).boxed_unsync()))
    }

    /// `size` bytes of undeclared length, made as they are sent.
    pub fn filler(size: u64) -> Body {
        static BLOCK: [u8; 1 << 16] = [b'x'; 1 << 16];
        let frames = (0..size).step_by(BLOCK.len()).map(move |sent| {
            let length = (size - sent).min(BLOCK.len() as u64) as usize;
            Ok(Frame::data(Bytes::from_static(&BLOCK[..length])))
        });
        Body(StreamBody::new(stream::iter(frames)).boxed_unsync())
    }

    /// Passes on a body as it comes in.
    pub fn relay(incoming: Incoming) -> Body {
        Body(incoming.map_err(Error::from).boxed_unsync())
    }

    /// Reads `incoming` to its end without keeping it, and gives its size.
    pub async fn measure(mut incoming: Incoming) -> Result<u64, Error> {
        let mut size = 0;
        while let Some(frame) = incoming.frame().await {
            size += frame?.data_ref().map_or(0, Bytes::len) as u64;
        }
        Ok(size)
    }
}

impl Feed {
    /// Says whether the other side is still there.
    pub fn send(&self, piece: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(piece.into()))).is_ok()
    }

    pub fn end_with_trailers(self, trailers: HeaderMap) {
        self.0.send(Ok(Frame::trailers(trailers))).ok();
    }

    /// Breaks the body off without ending it.
    pub fn cut(self) {
        self.0.send(Err(Error::msg("cut off by the test"))).ok();
    }

    /// Returns once the other side has left.
    pub async fn abandoned(&self) {
        self.0.closed().await;
    }
}
