//! Moves a request's body from the caller to the provider, one step at a time. Waiting for a step
//! can be given up at any point, so that the reply is read meanwhile.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;

use super::Failure;
use super::downstream::Downstream;
use crate::dial::{Transport, UpstreamConnection};

#[derive(Clone, Copy, PartialEq)]
pub enum Upload {
    Running,
    /// As `Running`, after a 101. What the caller sent before it closed is still to be delivered.
    Upgraded,
    /// All of the request has been written, but some of it has yet to be sent.
    Ending,
    Done,
    /// The provider takes no more. It may still have answered.
    Stopped,
}

pub enum Step {
    Piece(Bytes),
    End,
    Become(Upload),
}

impl Upload {
    pub fn is_active(self) -> bool {
        !matches!(self, Upload::Done | Upload::Stopped)
    }

    /// Once the upload is over, this only waits for the caller to leave.
    pub async fn next_step(
        self,
        transport: &mut Transport,
        downstream: &mut Downstream,
    ) -> Result<Step, Failure> {
        let sent = poll_fn(|context| transport.poll_sent(context));
        let sent = match self {
            Upload::Running | Upload::Ending => downstream.unless_left(sent).await?,
            Upload::Upgraded => sent.await,
            Upload::Done | Upload::Stopped => {
                downstream.left().await;
                return Err(Failure::CallerLeft);
            }
        };
        Ok(match sent {
            Err(_) => Step::Become(Upload::Stopped),
            Ok(()) if self == Upload::Ending => Step::Become(Upload::Done),
            Ok(()) => downstream.next_piece().await?.map_or(Step::End, Step::Piece),
        })
    }

    /// Never waits.
    pub async fn take(&mut self, step: Step, connection: &mut UpstreamConnection) {
        let next = match step {
            Step::Piece(piece) => connection.write_piece(piece).await.map(|()| *self),
            Step::End => connection.write_end().await.map(|()| Upload::Ending),
            Step::Become(next) => Ok(next),
        };
        *self = next.unwrap_or(Upload::Stopped);
    }

    /// Ends the upload if that needs no waiting, as for most requests. If the reply were to end
    /// first, the connection could not be used again.
    pub async fn try_to_end(
        &mut self,
        connection: &mut UpstreamConnection,
        downstream: &mut Downstream,
    ) {
        if *self == Upload::Running && downstream.has_no_more_pieces() {
            Box::pin(self.take(Step::End, connection)).await;
        }
        let poll_once = poll_fn(|context| Poll::Ready(connection.transport.poll_sent(context)));
        if *self == Upload::Ending
            && let Poll::Ready(sent) = poll_once.await
        {
            *self = if sent.is_ok() { Upload::Done } else { Upload::Stopped };
        }
    }
}
