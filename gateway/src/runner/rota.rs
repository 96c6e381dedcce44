//! Which of one provider's backlogs have a window open, and when the others get one.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::lane::Lanes;
use super::seats::Seats;
use super::window;
use crate::deferred::Backlog;
use crate::proxy::Gateway;
use outpace_core::model::{Name, Time};

const MAX_WINDOWS: usize = 256;
const MAX_WIDTH: usize = 64;
/// For the calls in all windows.
const MAX_QUEUED: usize = 512;

/// A call stays out of the queue until its turn may come within this long, so that it does not
/// hold a limit against live calls for hours.
const HORIZON: Duration = Duration::from_secs(90);
/// While other backlogs wait for a window, one stays open for this long.
const SLICE: Duration = Duration::from_secs(2);
/// A resting backlog is looked at no more often than this, however often it may have got room.
const LEAST_REST: Duration = Duration::from_millis(250);
const REST_FOR_EACH: Duration = Duration::from_millis(2);
/// Room also comes unannounced, as when a call costs less than its estimate. So a backlog rests
/// for this long at most, or where many rest, for so long for each of them.
const LONGEST_REST: Duration = Duration::from_secs(10);
const LONGEST_FOR_EACH: Duration = Duration::from_millis(250);

pub struct Rota {
    shared: Arc<Shared>,
    provider: Name,
    backlogs: HashMap<Name, Standing>,
    lanes: Lanes,
    ready: VecDeque<Name>,
    resting: BTreeSet<(Time, Name)>,
    /// Each gives its backlog's key, and when to look at it again.
    windows: JoinSet<(Name, Option<Time>)>,
}

/// What one provider's windows share.
pub struct Shared {
    pub gateway: Arc<Gateway>,
    pub seats: Seats,
    pub flights: TaskTracker,
    pub stop: CancellationToken,
    windows: AtomicUsize,
    /// Backlogs wait for a window, or lately one waited for memory.
    crowded: watch::Sender<bool>,
    short_until: Mutex<Time>,
}

enum Standing {
    /// Its window is told of changes.
    Open(Arc<Notify>),
    Ready,
    Resting(Time),
}

impl Rota {
    pub fn new(
        gateway: Arc<Gateway>,
        provider: Name,
        stop: CancellationToken,
        flights: TaskTracker,
    ) -> Rota {
        let (seats, windows, crowded, short_until) = Default::default();
        let shared =
            Arc::new(Shared { gateway, seats, flights, stop, windows, crowded, short_until });
        let (backlogs, lanes, ready, resting, windows) = Default::default();
        Rota { shared, provider, backlogs, lanes, ready, resting, windows }
    }

    pub async fn run(mut self, mut touched: mpsc::UnboundedReceiver<Name>) {
        let (shared, provider) = (self.shared.clone(), self.provider.clone());
        let (gateway, mut woken) = (&shared.gateway, Time::ZERO);
        let mut pause_or_policy_changes = gateway
            .admission
            .pause_or_policy_changes(&outpace_core::model::Partition::new(&provider));
        loop {
            self.open_windows();
            let now = gateway.deferred.now();
            let first = self.resting.first().map(|(until, _)| *until - now);
            let quiet = woken + LEAST_REST.max(REST_FOR_EACH * self.resting.len() as u32) - now;
            let eased = async {
                sleep(quiet).await;
                let _ = pause_or_policy_changes.changed().await;
            };
            tokio::select! {
                () = shared.stop.cancelled() => break,
                Some(key) = touched.recv() => self.touch(key),
                Some(Ok((key, rest))) = self.windows.join_next() => self.closed(key, rest),
                () = sleep(first.unwrap_or_default()), if first.is_some() => {}
                () = eased, if first.is_some() => {
                    woken = gateway.deferred.now();
                    self.wake(Time::NEVER);
                    // An open window may be closing on what it learned before.
                    for standing in self.backlogs.values() {
                        if let Standing::Open(touched) = standing {
                            touched.notify_one();
                        }
                    }
                }
            }
        }
        while self.windows.join_next().await.is_some() {}
    }

    fn open_windows(&mut self) {
        self.wake(self.shared.gateway.deferred.now());
        let free = MAX_WINDOWS - self.windows.len();
        self.shared.set_crowded(self.ready.len() > free);
        for key in self.ready.drain(..free.min(self.ready.len())) {
            let backlog = Backlog { provider: self.provider.clone(), key: key.clone() };
            let touched = Arc::new(Notify::new());
            self.backlogs.insert(key.clone(), Standing::Open(touched.clone()));
            let window = window::run(self.shared.clone(), backlog, self.lanes.of(&key), touched);
            self.windows.spawn(window.map(|rest| (key, rest)));
        }
        self.shared.windows.store(self.windows.len(), Ordering::Relaxed);
    }

    fn touch(&mut self, key: Name) {
        match self.backlogs.get(&key) {
            Some(Standing::Open(touched)) => touched.notify_one(),
            Some(Standing::Ready) => {}
            Some(Standing::Resting(until)) => {
                let until = *until;
                self.resting.remove(&(until, key.clone()));
                self.rest(key, until.min(self.shared.gateway.deferred.now() + LEAST_REST));
            }
            None => self.make_ready(key),
        }
    }

    fn closed(&mut self, key: Name, rest: Option<Time>) {
        let was_touched = match self.backlogs.remove(&key) {
            Some(Standing::Open(touched)) => touched.notified().now_or_never().is_some(),
            _ => false,
        };
        if let Some(until) = rest {
            let longest = LONGEST_REST.max(LONGEST_FOR_EACH * self.resting.len() as u32);
            self.rest(key.clone(), until.min(self.shared.gateway.deferred.now() + longest));
        }
        if was_touched {
            self.touch(key);
        }
    }

    fn rest(&mut self, key: Name, until: Time) {
        self.resting.insert((until, key.clone()));
        self.backlogs.insert(key, Standing::Resting(until));
    }

    fn wake(&mut self, by: Time) {
        while self.resting.first().is_some_and(|(until, _)| *until <= by)
            && let Some((_, key)) = self.resting.pop_first()
        {
            self.make_ready(key);
        }
    }

    fn make_ready(&mut self, key: Name) {
        self.ready.push_back(key.clone());
        self.backlogs.insert(key, Standing::Ready);
    }
}

impl Shared {
    /// How many calls a window may hold.
    pub fn width(&self) -> usize {
        (MAX_QUEUED / self.windows.load(Ordering::Relaxed).max(1)).min(MAX_WIDTH)
    }

    /// How long a call may wait in the queue.
    pub fn max_wait(&self) -> Duration {
        if *self.crowded.borrow() { SLICE } else { HORIZON }
    }

    /// Ends when a window that opens now has to make way for others.
    pub async fn slice(&self) {
        sleep(SLICE).await;
        let _ = self.crowded.subscribe().wait_for(|crowded| *crowded).await;
    }

    /// A request finds no memory, which calls whose turn is far off may be holding.
    pub fn note_shortage(&self) {
        *self.short_until.lock() = self.gateway.clock.now() + HORIZON;
        self.set_crowded(true);
    }

    fn set_crowded(&self, crowded: bool) {
        self.crowded.send_if_modified(|was| {
            let crowded = crowded || self.gateway.clock.now() < *self.short_until.lock();
            std::mem::replace(was, crowded) != crowded
        });
    }
}
