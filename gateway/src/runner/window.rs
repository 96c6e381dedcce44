//! Keeps the first calls of one backlog in the admission queue, in order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;

use super::escort::{Convoy, Escort, Progress};
use super::lane::Lane;
use super::reading::{self, Loaded, Reading};
use super::rota::Shared;
use super::trip::{self, Left, STORE_RETRY};
use crate::deferred::{self, Backlog, StoredCall};
use outpace_core::model::Time;

/// What a window may hold of requests, for each call of its width. Its last may go past that.
const BYTES_FOR_EACH: u64 = 64 << 10;
/// A backlog of up to this many calls is in no hurry.
const SHORT: usize = 32;

struct Window {
    shared: Arc<Shared>,
    backlog: Backlog,
    lane: Arc<Lane>,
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
pub async fn run(
    shared: Arc<Shared>,
    backlog: Backlog,
    lane: Arc<Lane>,
    touched: Arc<Notify>,
) -> Option<Time> {
    let mut stopped = pin!(shared.stop.cancelled().fuse());
    let mut slice = pin!(shared.slice().fuse());
    let (held, trips, last_turn, last_handed, rest) = Default::default();
    let (shared, is_stale) = (shared.clone(), true);
    let mut window =
        Window { shared, backlog, lane, held, trips, last_turn, last_handed, is_stale, rest };
    let mut reading = None;
    loop {
        if window.rest.is_some() {
            window.is_stale |= reading.take().is_some();
        } else if window.is_stale && reading.is_none() && !window.is_recalling() {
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
            () = &mut stopped => window.halt(0, Time::ZERO),
            () = &mut slice => window.make_way(),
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

    /// A reading would take such a call for one that stays, and let those behind it go.
    fn is_recalling(&self) -> bool {
        self.held.values().any(|progress| progress.recall.is_cancelled())
    }

    fn read(&self) -> BoxFuture<'static, Option<Reading>> {
        let (calls, held) = (self.width(), self.held.keys().copied().collect());
        let window = deferred::Window { calls, bytes: calls as u64 * BYTES_FOR_EACH, held };
        let setbacks = self.lane.setbacks.subscribe();
        Box::pin(reading::read(self.shared.clone(), self.backlog.clone(), window, setbacks))
    }

    /// Makes the window what the shelf says that it should be.
    fn follow(&mut self, read: Option<Reading>) {
        let now = self.shared.gateway.deferred.now();
        let Some(read) = read else { return self.halt(0, now + STORE_RETRY) };
        for (_, progress) in self.held.iter().filter(|(serial, _)| !read.held.contains(serial)) {
            progress.recall.cancel();
        }
        let is_near_end = read.length <= SHORT.min(self.width() - 1);
        for loaded in read.new.into_iter().filter(|loaded| loaded.call.deadline > now) {
            let StoredCall { serial, eligible, .. } = loaded.call;
            // A call that was put back goes before those that came after it.
            if eligible > now || self.held.range(serial..).next().is_some() {
                return self.halt(serial, eligible);
            }
            self.take_up(loaded, is_near_end);
        }
    }

    fn take_up(&mut self, Loaded { call, request, seat, setbacks }: Loaded, is_near_end: bool) {
        let (serial, after_last) = (call.serial, self.last_turn + Duration::from_micros(1));
        self.last_turn = self.shared.gateway.clock.now().max(after_last);
        let ahead = self.last_handed.iter().chain(self.held.values()).cloned().collect();
        let convoy = Convoy { lane: self.lane.clone(), setbacks, ahead, is_near_end };
        let escort = Escort::new(self.shared.clone(), call, convoy);
        self.held.insert(serial, escort.progress.clone());
        let trip = trip::start(escort, request, self.last_turn, seat);
        self.trips.push(Box::pin(trip.map(move |left| (serial, left))));
    }

    /// Calls that have been admitted may finish connecting, or a slow host would never be reached.
    fn make_way(&mut self) {
        let waiting = self.held.iter().find(|(_, progress)| !progress.admitted.is_cancelled());
        self.halt(waiting.map_or(i64::MAX, |(serial, _)| *serial), Time::ZERO);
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
