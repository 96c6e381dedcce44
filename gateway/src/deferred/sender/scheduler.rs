//! Decides which of one provider's backlogs have a window open, and when the others get one.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use outpace_core::model::Partition;
use outpace_core::model::{Name, Time};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::context::Context;
use super::order::BacklogOrder;
use super::window;
use crate::deferred::call::Backlog;

const MAX_WINDOWS: usize = 256;
/// A sleeping backlog is looked at no more often than this, however often its limits change.
const MIN_SLEEP: Duration = Duration::from_millis(250);
/// Multiplied by the number of sleeping backlogs, this replaces `MIN_SLEEP` if that is longer.
const MIN_SLEEP_PER_BACKLOG: Duration = Duration::from_millis(2);
/// A limit can also get room without any signal, as when a call costs less than its estimate. So a
/// backlog sleeps for this long at most .
const MAX_SLEEP: Duration = Duration::from_secs(10);
/// Multiplied by the number of sleeping backlogs, this replaces `MAX_SLEEP` if that is longer.
const MAX_SLEEP_PER_BACKLOG: Duration = Duration::from_millis(250);
/// Unused entries of `orders` are dropped at this size, which is well above how many can be in use.
const MAX_ORDERS: usize = 4096;

/// A `Name` in any of these is a backlog's key.
pub struct Scheduler {
    context: Arc<Context>,
    provider: Name,
    backlogs: HashMap<Name, BacklogState>,
    orders: HashMap<Name, Weak<BacklogOrder>>,
    ready: VecDeque<Name>,
    sleeping: BTreeSet<(Time, Name)>,
    /// Each gives its backlog's key, and when to look at it again.
    windows: JoinSet<(Name, Option<Time>)>,
}

enum BacklogState {
    /// With the means to tell its window of a change.
    Open(Arc<Notify>),
    /// It waits for a window.
    Ready,
    Sleeping(Time),
}

impl Scheduler {
    pub fn new(context: Arc<Context>, provider: Name) -> Scheduler {
        Scheduler {
            context,
            provider,
            backlogs: HashMap::new(),
            orders: HashMap::new(),
            ready: VecDeque::new(),
            sleeping: BTreeSet::new(),
            windows: JoinSet::new(),
        }
    }

    pub async fn run(mut self, mut changed: mpsc::UnboundedReceiver<Name>) {
        let (context, mut woken) = (self.context.clone(), Time::ZERO);
        let partition = Partition::new(&self.provider);
        let mut changes = context.gateway.admission.pause_or_policy_changes(&partition);
        loop {
            self.open_windows();
            let now = context.deferred.now();
            let first = self.sleeping.first().map(|(until, _)| *until - now);
            let quiet =
                woken + MIN_SLEEP.max(MIN_SLEEP_PER_BACKLOG * self.sleeping.len() as u32) - now;
            let may_have_room = async {
                sleep(quiet).await;
                let _ = changes.changed().await;
            };
            tokio::select! {
                () = context.stop.cancelled() => break,
                Some(key) = changed.recv() => self.note_changed(key),
                Some(Ok((key, reopen_at))) = self.windows.join_next() => self.closed(key, reopen_at),
                () = sleep(first.unwrap_or_default()), if first.is_some() => {}
                () = may_have_room, if first.is_some() => {
                    woken = context.deferred.now();
                    self.wake(Time::NEVER);
                    // An open window may be closing because of a pause that has just ended.
                    for state in self.backlogs.values() {
                        if let BacklogState::Open(changed) = state {
                            changed.notify_one();
                        }
                    }
                }
            }
        }
        while self.windows.join_next().await.is_some() {}
    }

    fn open_windows(&mut self) {
        self.wake(self.context.deferred.now());
        if self.orders.len() >= MAX_ORDERS {
            self.orders.retain(|_, order| order.strong_count() > 0);
        }
        let free = MAX_WINDOWS - self.windows.len();
        self.context.set_contended(self.ready.len() > free);
        for key in self.ready.drain(..free.min(self.ready.len())) {
            let backlog = Backlog { provider: self.provider.clone(), key: key.clone() };
            let changed = Arc::new(Notify::new());
            self.backlogs.insert(key.clone(), BacklogState::Open(changed.clone()));
            let known = self.orders.entry(key.clone()).or_default();
            let order = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&order);
            let window = window::run(self.context.clone(), backlog, order, changed);
            self.windows.spawn(window.map(|reopen_at| (key, reopen_at)));
        }
        self.context.open_windows.store(self.windows.len(), Ordering::Relaxed);
    }

    fn note_changed(&mut self, key: Name) {
        match self.backlogs.get(&key) {
            Some(BacklogState::Open(changed)) => changed.notify_one(),
            Some(BacklogState::Ready) => {}
            Some(BacklogState::Sleeping(until)) => {
                let until = *until;
                self.sleeping.remove(&(until, key.clone()));
                self.sleep_until(key, until.min(self.context.deferred.now() + MIN_SLEEP));
            }
            None => self.make_ready(key),
        }
    }

    fn closed(&mut self, key: Name, reopen_at: Option<Time>) {
        let has_changed = match self.backlogs.remove(&key) {
            Some(BacklogState::Open(changed)) => changed.notified().now_or_never().is_some(),
            _ => false,
        };
        if let Some(until) = reopen_at {
            let longest = MAX_SLEEP.max(MAX_SLEEP_PER_BACKLOG * self.sleeping.len() as u32);
            self.sleep_until(key.clone(), until.min(self.context.deferred.now() + longest));
        }
        if has_changed {
            self.note_changed(key);
        }
    }

    fn sleep_until(&mut self, key: Name, until: Time) {
        self.sleeping.insert((until, key.clone()));
        self.backlogs.insert(key, BacklogState::Sleeping(until));
    }

    fn wake(&mut self, by: Time) {
        while self.sleeping.first().is_some_and(|(until, _)| *until <= by)
            && let Some((_, key)) = self.sleeping.pop_first()
        {
            self.make_ready(key);
        }
    }

    fn make_ready(&mut self, key: Name) {
        self.ready.push_back(key.clone());
        self.backlogs.insert(key, BacklogState::Ready);
    }
}
