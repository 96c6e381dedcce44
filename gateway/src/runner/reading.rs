//! Reading the first calls of a backlog, as far as there is memory for them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::rota::Shared;
use super::seats::Seat;
use crate::deferred::{Backlog, Front, StoredCall, Window};

/// Large requests are fetched one by one, so after this long those in hand go ahead.
const FETCH_FOR: Duration = Duration::from_millis(100);

pub struct Reading {
    /// The serials of the calls in hand that are still among the first.
    pub held: Vec<i64>,
    pub new: Vec<Loaded>,
    /// How many calls the shelf gave.
    pub length: usize,
}

pub struct Loaded {
    pub call: StoredCall,
    /// Sealed.
    pub request: Vec<u8>,
    pub seat: Seat,
    /// From before the call was read, so it tells of an earlier one that has been put back since.
    pub setbacks: watch::Receiver<()>,
}

/// `None` if the shelf failed.
pub async fn read(
    shared: Arc<Shared>,
    backlog: Backlog,
    window: Window,
    setbacks: watch::Receiver<()>,
) -> Option<Reading> {
    let (shelf, seats) = (&shared.gateway.deferred.shelf, &shared.seats);
    let mut free = seats.calls.take(window.calls.saturating_sub(window.held.len())).await?;
    let is_empty = window.held.is_empty();
    let front = shelf.front(&backlog, window).await.ok()?;
    let mut reading = Reading { held: Vec::new(), new: Vec::new(), length: front.len() };
    let mut unheld = Vec::new();
    for entry in front {
        match entry {
            Front::Held(serial) => reading.held.push(serial),
            Front::New(call, request) => unheld.push((*call, request)),
        }
    }
    let began = Instant::now();
    for (call, request) in unheld {
        let Some(own) = free.split(1) else { break };
        let (request, room) = match request {
            Some(small) => (small, None),
            None if !reading.new.is_empty() && began.elapsed() > FETCH_FOR => break,
            None => {
                let mut room = seats.requests.try_take(call.size as usize);
                // A window that has other calls to send reads again when they have gone.
                if room.is_none() && is_empty && reading.new.is_empty() {
                    shared.note_shortage();
                    room = seats.requests.take(call.size as usize).await;
                }
                let Some(room) = room else { break };
                match shelf.content(&call).await {
                    Ok(request) => (request.unwrap_or_default(), Some(room)),
                    Err(_) if is_empty && reading.new.is_empty() => return None,
                    Err(_) => break,
                }
            }
        };
        let seat = Seat { _call: own, _request: room };
        reading.new.push(Loaded { call, request, seat, setbacks: setbacks.clone() });
    }
    Some(reading)
}
