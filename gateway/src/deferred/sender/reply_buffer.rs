//! Reads the reply to a deferred call into memory.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::memory::{Allocation, Memory};
use crate::deferred::call::SMALL_BYTES;
use crate::deferred::message::Message;
use crate::proxy::Downstream;
use crate::proxy::stages::{self, BodySink, Planned, Settled};
use crate::telemetry::{CallRecord, Outcome};

struct ReplyBuffer<'a> {
    pools: &'a Memory,
    allocations: &'a mut Vec<Allocation>,
    /// How many bytes of the body the allocations cover.
    allocated: usize,
    max_bytes: usize,
    body: Vec<u8>,
    is_throttle: bool,
    pause: Duration,
}

pub struct BufferedReply {
    pub status: u16,
    pub is_throttle: bool,
    /// How long the reply paused its scope for. Zero if it did not, or did so with no end.
    pub pause: Duration,
    pub message: Result<Message, Incomplete>,
}

pub enum Incomplete {
    CutOff,
    TooLarge,
}

/// The memory that the reply takes is added to `allocations`.
pub async fn read_reply(
    settled: Settled<'_>,
    planned: &Planned,
    (pools, allocations): (&Memory, &mut Vec<Allocation>),
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> BufferedReply {
    let (mut head, mut headers) = (settled.head().clone(), Vec::new());
    planned.routed.target.rewrite_links(&mut head);
    head.header_to_h1_wire(&mut headers);
    let status = head.status.as_u16();
    record.status = Some(status);
    let mut buffer = ReplyBuffer {
        pools,
        allocations,
        allocated: SMALL_BYTES,
        max_bytes: planned.call().map_or(0, |call| call.provider.deferral.max_reply),
        body: Vec::new(),
        is_throttle: settled.is_throttle(),
        pause: Duration::ZERO,
    };
    let message = match stages::reply(settled, &mut buffer, downstream, record).await {
        _ if buffer.is_full() => Err(Incomplete::TooLarge),
        Ok(()) => Ok(Message { headers, body: buffer.body.into() }),
        Err(_) => {
            record.outcome = Outcome::Truncated;
            Err(Incomplete::CutOff)
        }
    };
    BufferedReply { status, is_throttle: buffer.is_throttle, pause: buffer.pause, message }
}

impl BodySink for ReplyBuffer<'_> {
    fn chunk(&mut self, chunk: &Bytes) {
        self.body.extend_from_slice(chunk);
    }

    fn is_full(&self) -> bool {
        self.body.len() > self.max_bytes
    }

    fn ready(&mut self) -> Option<BoxFuture<'_, ()>> {
        while self.allocated < self.body.len() {
            let Some(allocation) = self.pools.replies.try_take(SMALL_BYTES) else {
                let rest = self.max_bytes - std::mem::replace(&mut self.allocated, self.max_bytes);
                return Some(Box::pin(async move {
                    self.allocations.extend(self.pools.rest_of_replies.take(rest).await);
                }));
            };
            self.allocations.push(allocation);
            self.allocated += SMALL_BYTES;
        }
        None
    }

    fn end(&mut self, is_throttle: bool, _is_certain: bool, _: &CallRecord) {
        self.is_throttle = is_throttle;
    }

    fn paused_for(&mut self, wait: Duration) {
        self.pause = wait;
    }
}
