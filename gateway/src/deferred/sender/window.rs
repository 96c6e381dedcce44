//! Keeps the first calls of one backlog in the admission queue, in order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use outpace_core::model::Time;
use tokio::sync::Notify;

use super::attempt::{Attempt, Exit};
use super::context::{Context, STORE_RETRY};
use super::load::{Loaded, LoadedCall, load};
use super::order::{BacklogOrder, Position, Progress};
use crate::deferred::call::Backlog;
use crate::deferred::store::WindowQuery;

/// A window may hold this many bytes of requests for each call that it may hold. Its last call may
/// take it past that.
const BYTES_PER_CALL: u64 = 64 << 10;
/// In a backlog of up to this many calls, each call briefly waits for the reply to the one before.
const SHORT_BACKLOG: usize = 32;

struct Window {
    context: Arc<Context>,
    backlog: Backlog,
    order: Arc<BacklogOrder>,
    /// By serial, the calls that have not been sent.
    held: BTreeMap<i64, Arc<Progress>>,
    /// These are first polled in the order in which they were added, and join the queue in it.
    attempts: FuturesUnordered<BoxFuture<'static, (i64, Exit)>>,
    last_arrival: Time,
    /// Until a call has been sent the window holds only one, so a blocked backlog takes little memory.
    last_sent: Option<Arc<Progress>>,
    /// The backlog may have changed in the store since it was last loaded.
    is_stale: bool,
    /// Once this is set, the window takes no more calls, and closes when its attempts have left.
    reopen_at: Option<Time>,
}

/// Returns when to look at the backlog again, or `None` if there is no need until it changes.
pub async fn run(
    context: Arc<Context>,
    backlog: Backlog,
    order: Arc<BacklogOrder>,
    changed: Arc<Notify>,
) -> Option<Time> {
    let mut stopped = pin!(context.stop.cancelled().fuse());
    let mut time_is_up = pin!(context.end_of_time_slice().fuse());
    let mut window = Window {
        context: context.clone(),
        backlog,
        order,
        held: BTreeMap::new(),
        attempts: FuturesUnordered::new(),
        last_arrival: Time::ZERO,
        last_sent: None,
        is_stale: true,
        reopen_at: None,
    };
    let mut loading = None;
    loop {
        if window.reopen_at.is_some() {
            window.is_stale |= loading.take().is_some();
        } else if window.is_stale && loading.is_none() && !window.is_withdrawing() {
            window.is_stale = false;
            loading = Some(window.load());
        }
        if window.attempts.is_empty() && loading.is_none() {
            if window.is_stale {
                changed.notify_one();
            }
            return window.reopen_at;
        }
        tokio::select! {
            biased;
            () = &mut stopped => window.close_from(0, Time::ZERO),
            () = &mut time_is_up => window.close_for_others(),
            Some((serial, exit)) = window.attempts.next() => window.remove(serial, exit),
            Some(loaded) = OptionFuture::from(loading.as_mut()) => {
                loading = None;
                window.update(loaded);
            }
            () = changed.notified(), if !window.is_stale => window.is_stale = true,
        }
    }
}

impl Window {
    fn size(&self) -> usize {
        if self.last_sent.is_some() { self.context.window_size() } else { 1 }
    }

    /// No load may start meanwhile. It would count a withdrawn call as still held, and so let the
    /// calls behind that one go first.
    fn is_withdrawing(&self) -> bool {
        self.held.values().any(|progress| progress.withdraw.is_cancelled())
    }

    fn load(&self) -> BoxFuture<'static, Option<Loaded>> {
        let (calls, held) = (self.size(), self.held.keys().copied().collect());
        let query = WindowQuery { calls, bytes: calls as u64 * BYTES_PER_CALL, held };
        let requeues = self.order.requeues.subscribe();
        Box::pin(load(self.context.clone(), self.backlog.clone(), query, requeues))
    }

    /// Withdraws the calls that the store no longer lists, and starts attempts for the new ones.
    fn update(&mut self, loaded: Option<Loaded>) {
        let now = self.context.deferred.now();
        let Some(loaded) = loaded else { return self.close_from(0, now + STORE_RETRY) };
        for (_, progress) in self.held.iter().filter(|(serial, _)| !loaded.held.contains(serial)) {
            progress.withdraw.cancel();
        }
        let is_backlog_short = loaded.listed <= SHORT_BACKLOG.min(self.size() - 1);
        for new in loaded.new.into_iter().filter(|new| new.call.deadline > now) {
            let (serial, eligible) = (new.call.serial, new.call.eligible);
            // A requeued call goes before the later ones, so any of those that are held must leave.
            if eligible > now || self.held.range(serial..).next().is_some() {
                return self.close_from(serial, eligible);
            }
            let position = Position {
                progress: Arc::default(),
                backlog: self.order.clone(),
                requeues: loaded.requeues.clone(),
                ahead: self.last_sent.iter().chain(self.held.values()).cloned().collect(),
                is_backlog_short,
                exclusive: None,
            };
            self.start(new, position);
        }
    }

    fn start(
        &mut self,
        LoadedCall { call, sealed_request, memory }: LoadedCall,
        position: Position,
    ) {
        let (context, serial) = (self.context.clone(), call.serial);
        // The queue sorts by arrival, so no two calls may share one.
        let arrived = context.gateway.clock.now().max(self.last_arrival + Duration::from_micros(1));
        self.last_arrival = arrived;
        self.held.insert(serial, position.progress.clone());
        let max_wait = context.max_wait();
        let attempt = Attempt { context, call, position, arrived, max_wait, memory };
        self.attempts.push(Box::pin(attempt.start(sealed_request).map(move |exit| (serial, exit))));
    }

    /// Calls that have been admitted may finish connecting, or a slow host would never be reached.
    fn close_for_others(&mut self) {
        let waiting = self.held.iter().find(|(_, progress)| !progress.admitted.is_cancelled());
        self.close_from(waiting.map_or(i64::MAX, |(serial, _)| *serial), Time::ZERO);
    }

    fn remove(&mut self, serial: i64, exit: Exit) {
        let progress = self.held.remove(&serial);
        match exit {
            Exit::Blocked(until) => self.close_from(serial, until),
            _ if self.reopen_at.is_some() => {}
            Exit::Gone => self.is_stale = true,
            Exit::Sent => {
                self.last_sent = progress;
                self.is_stale |= self.held.len() <= self.size() / 2;
            }
        }
    }

    /// Withdraws the calls from `serial` on, so that none overtakes it, and takes no more.
    fn close_from(&mut self, serial: i64, reopen_at: Time) {
        self.held.range(serial..).for_each(|(_, progress)| progress.withdraw.cancel());
        self.reopen_at = Some(self.reopen_at.map_or(reopen_at, |earlier| earlier.min(reopen_at)));
    }
}
