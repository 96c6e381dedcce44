//! Reads the reply to a stored call into memory.

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Courier, Ending, Loss};
use crate::deferred::{Message, SMALL};
use crate::proxy::answer::{Answer, Tap};
use crate::proxy::downstream::Downstream;
use crate::proxy::exchange::Exchange;
use crate::proxy::heads;
use crate::telemetry::Outcome;

struct Keeper<'a> {
    courier: &'a dyn Courier,
    /// How much of the body there is memory for.
    room: usize,
    body: Vec<u8>,
    most: usize,
    throttled: bool,
}

pub async fn keep(
    answer: Box<Answer>,
    exchange: &mut Exchange,
    nobody: &mut Downstream,
    courier: &dyn Courier,
) -> Ending {
    let Exchange { target, record, .. } = exchange;
    let (mut head, provider) = (answer.head.clone(), target.provider.as_deref());
    let base = provider.and_then(|provider| provider.base_url.as_ref());
    if let Some((base, called_as)) = base.zip(target.called_as.as_ref()) {
        heads::keep_on_gateway(&mut head, base, called_as);
    }
    let (status, mut headers) = (head.status.as_u16(), Vec::new());
    head.header_to_h1_wire(&mut headers);
    record.status = Some(status);
    let most = provider.map_or(0, |provider| provider.deferral.max_reply);
    let mut keeper =
        Keeper { courier, room: SMALL, body: Vec::new(), most, throttled: answer.is_throttle() };
    let reply = match answer.relay(exchange, nobody, &mut keeper).await {
        _ if keeper.is_full() => Err(Loss::TooLarge),
        Ok(()) => Ok(Message { headers, body: keeper.body.into() }),
        Err(_) => {
            exchange.record.outcome = Outcome::Truncated;
            Err(Loss::CutOff)
        }
    };
    Ending::Replied { status, throttled: keeper.throttled, reply }
}

impl Tap for Keeper<'_> {
    fn chunk(&mut self, chunk: &Bytes) {
        self.body.extend_from_slice(chunk);
    }

    fn is_full(&self) -> bool {
        self.body.len() > self.most
    }

    fn hold_up(&mut self) -> Option<BoxFuture<'_, ()>> {
        while self.room < self.body.len() {
            if !self.courier.find_room(SMALL) {
                let rest = self.most - std::mem::replace(&mut self.room, self.most);
                return Some(self.courier.await_room(rest));
            }
            self.room += SMALL;
        }
        None
    }

    fn end(&mut self, throttled: bool) {
        self.throttled = throttled;
    }
}
