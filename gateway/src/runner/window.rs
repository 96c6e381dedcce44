//! Keeps the first calls of one backlog in the admission queue, in order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;

use super::escort::{Escort, Progress};
use super::rota::Shared;
use super::seats::Seat;
use super::trip::{self, Left, STORE_RETRY};
use crate::deferred::{self, Backlog, Front, StoredCall};
use crate::model::Time;

/// What a window may hold of requests, for each call of its width. Its last may go past that.
const BYTES_FOR_EACH: usize = 64 << 10;
/// A backlog of up to this many calls is in no hurry.
const SHORT: usize = 32;

/// The front of the backlog, with a seat for each call that the window had room for.
type Reading = Option<(Vec<Front>, Seat)>;

struct Window {
    shared: Arc<Shared>,
    backlog: Backlog,
    /// By serial, the calls that have not been handed over.
    held: BTreeMap<i64, Arc<Progress>>,
    /// They are first polled in the order in which they were added, and so join the queue in it.
    trips: FuturesUnordered<BoxFuture<'static, (i64, Left)>>,
    last_turn: Time,
    /// One call has to show that the backlog moves before more are read.
    last_handed: Option<Arc<Progress>>,
    /// The shelf may have something new to say.
    is_stale: bool,
    /// No more calls are taken up, and the backlog is to be looked at again then.
    rest: Option<Time>,
}

/// Returns when to look at the backlog again, or `None` if there is no need until it changes.
pub async fn run(shared: Arc<Shared>, backlog: Backlog, touched: Arc<Notify>) -> Option<Time> {
    let mut closing_time = pin!(shared.closing_time().fuse());
    let (held, trips, last_turn, last_handed, rest) = Default::default();
    let (shared, is_stale) = (shared.clone(), true);
    let mut window =
        Window { shared, backlog, held, trips, last_turn, last_handed, is_stale, rest };
    let mut reading = None;
    loop {
        if window.rest.is_some() {
            window.is_stale |= reading.take().is_some();
        } else if window.is_stale && reading.is_none() {
            window.is_stale = false;
            reading = Some(window.read());
        }
        if window.trips.is_empty() && reading.is_none() {
            if window.is_stale {
                touched.notify_one();
            }
            return window.rest;
        }
        tokio::select! {
            biased;
            () = &mut closing_time => window.halt(0, Time::ZERO),
            Some((serial, left)) = window.trips.next() => window.left(serial, left),
            Some(read) = OptionFuture::from(reading.as_mut()) => {
                reading = None;
                window.follow(read);
            }
            () = touched.notified(), if !window.is_stale => window.is_stale = true,
        }
    }
}

impl Window {
    fn width(&self) -> usize {
        if self.last_handed.is_some() { self.shared.width() } else { 1 }
    }

    fn read(&self) -> BoxFuture<'static, Reading> {
        let (shared, backlog, calls) = (self.shared.clone(), self.backlog.clone(), self.width());
        let free = calls.saturating_sub(self.held.len());
        let held = self.held.keys().copied().collect();
        let bytes = calls * BYTES_FOR_EACH;
        let window = deferred::Window { calls, bytes: bytes as u64, held };
        let policy = shared.gateway.policy();
        let last =
            policy.provider(&backlog.provider).map_or(0, |provider| provider.deferral.max_body);
        Box::pin(async move {
            let seats = shared.seats.reserve(free, bytes + last).await?;
            Some((shared.gateway.deferred.shelf.front(&backlog, window).await.ok()?, seats))
        })
    }

    /// Makes the window what the shelf says that it should be.
    fn follow(&mut self, read: Reading) {
        let now = self.shared.gateway.deferred.now();
        let Some((front, mut seats)) = read else { return self.halt(0, now + STORE_RETRY) };
        for (serial, progress) in &self.held {
            if !front.iter().any(|entry| matches!(entry, Front::Held(held) if held == serial)) {
                progress.recall.cancel();
            }
        }
        let is_near_end = front.len() <= SHORT.min(self.width() - 1);
        for entry in front {
            let Front::New(call, request) = entry else { continue };
            if call.deadline <= now {
                continue;
            }
            // A call that was put back goes before those that came after it.
            if call.eligible > now || self.held.range(call.serial..).next().is_some() {
                return self.halt(call.serial, call.eligible);
            }
            let Some(seat) = seats.split(request.len()) else { return };
            self.take_up(*call, request, seat, is_near_end);
        }
    }

    fn take_up(&mut self, call: StoredCall, request: Vec<u8>, seat: Seat, is_near_end: bool) {
        let after_last = self.last_turn + Duration::from_micros(1);
        self.last_turn = self.shared.gateway.clock.now().max(after_last);
        let ahead = self.last_handed.iter().chain(self.held.values()).cloned().collect();
        let escort = Escort::new(self.shared.clone(), call, ahead, is_near_end);
        let serial = escort.call.serial;
        self.held.insert(serial, escort.progress.clone());
        let trip = trip::start(escort, request, self.last_turn, seat);
        self.trips.push(Box::pin(trip.map(move |left| (serial, left))));
    }

    fn left(&mut self, serial: i64, left: Left) {
        let progress = self.held.remove(&serial);
        match left {
            Left::Blocked(until) => self.halt(serial, until),
            _ if self.rest.is_some() => {}
            Left::Gone => self.is_stale = true,
            Left::Handed => {
                self.last_handed = progress;
                self.is_stale |= self.held.len() <= self.width() / 2;
            }
        }
    }

    /// Calls back all from `serial` on, so that none overtakes it.
    fn halt(&mut self, serial: i64, until: Time) {
        self.held.range(serial..).for_each(|(_, progress)| progress.recall.cancel());
        self.rest = Some(self.rest.map_or(until, |earlier| earlier.min(until)));
    }
}
