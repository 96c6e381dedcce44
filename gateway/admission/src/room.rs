use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::WaitOptions;
use super::line::{self, Line, Turn};
use super::pulse::Pulse;
use outpace_clock::Clock;
use outpace_core::budget::{Resource, Ticket};
use outpace_core::model::{BudgetRequest, Reason, Scope, Time};
use outpace_store::Store;

/// The longest that lines stand still for calls that a reload has sent away. Not all come back.
const REGROUPING: Duration = Duration::from_millis(500);

/// One provider's calls on this node: those that wait, and a count of those in flight.
pub struct Room {
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    lines: Mutex<Lines>,
    /// Lets calls skip the lock on `lines` while there are none.
    has_lines: AtomicBool,
    serial: AtomicU64,
    /// Counts reloads, after which a call in flight may no longer know which line it holds up.
    pub replans: AtomicU64,
    pub pulse: Pulse,
    /// Marked when a gate or the policy changes, for calls that are in no line.
    pub pause_or_policy_changes: watch::Sender<()>,
}

#[derive(Default)]
pub struct Lines {
    pub by_scope: HashMap<Scope, Line>,
    waiting: usize,
    /// How many calls of each arrival time are being matched against a new policy. They come back
    /// in any order, so none is served before all have, or until `regrouped_by`.
    away: HashMap<Time, usize>,
    regrouped_by: Time,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_flight: usize,
    pub calls_per_second: f64,
    pub waiting: usize,
    pub oldest: Duration,
}

/// One caller's calls on one account.
#[derive(Clone, Debug)]
pub struct Waiting {
    /// The one that has waited longest.
    pub first: Arc<BudgetRequest>,
    pub count: usize,
    pub oldest: Duration,
}

/// A call's place in a line. Dropping it leaves the line.
pub struct Place {
    room: Arc<Room>,
    queue: Scope,
    ticket: Ticket,
    turn: oneshot::Receiver<Turn>,
}

impl Room {
    pub fn new(store: Arc<dyn Store>, clock: Clock) -> Room {
        let (lines, has_lines, serial, replans, pulse, pause_or_policy_changes) =
            Default::default();
        Room { store, clock, lines, has_lines, serial, replans, pulse, pause_or_policy_changes }
    }

    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn with_lines<R>(&self, change: impl FnOnce(&mut Lines) -> R) -> R {
        let mut lines = self.lines.lock();
        let result = change(&mut lines);
        self.has_lines
            .store(!(lines.by_scope.is_empty() && lines.away.is_empty()), Ordering::SeqCst);
        result
    }

    fn with_any_lines<R: Default>(&self, change: impl FnOnce(&mut Lines) -> R) -> R {
        if self.has_lines.load(Ordering::SeqCst) { self.with_lines(change) } else { R::default() }
    }

    /// Whether going now could take what a waiting call is due.
    pub fn is_contested(&self, request: &BudgetRequest) -> bool {
        self.with_any_lines(|lines| {
            lines.regrouping(self.clock.now()).is_some()
                || lines.by_scope.get(&request.queue).is_some_and(|line| line.contests(request))
        })
    }

    /// The call that arrived then will not join a line.
    pub fn turned_away(&self, arrived: Time) {
        self.with_any_lines(|lines| lines.came_back(arrived));
    }

    pub fn join(
        self: &Arc<Self>,
        ticket: Ticket,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> Place {
        let (sender, turn) = oneshot::channel();
        let shed = self.with_lines(|lines| {
            if !lines.by_scope.contains_key(&request.queue) {
                let line = line::start(self.clone(), request.queue.clone());
                lines.by_scope.insert(request.queue.clone(), line);
            }
            // Before the line's task can ask the store, so that no change after that is missed.
            self.has_lines.store(true, Ordering::SeqCst);
            lines.edit(&request.queue, |line| {
                line.queue.push(
                    ticket,
                    request.clone(),
                    self.clock.now() + options.max_wait,
                    sender,
                );
                line.wake();
            });
            lines.came_back(ticket.arrived);
            (lines.waiting > options.max_queue).then(|| lines.shed())?
        });
        if let Some(shed) = shed {
            let _ = shed.send(Turn::Refused(Reason::QueueFull));
        }
        Place { room: self.clone(), queue: request.queue.clone(), ticket, turn }
    }

    pub fn unblock(&self, queue: &Scope, changed: impl Fn(&Resource) -> bool) {
        self.with_any_lines(|lines| {
            lines.edit(queue, |line| line.unblock(changed));
        });
    }

    pub fn unblock_all(&self, changed: impl Fn(&Resource) -> bool) {
        self.with_any_lines(|lines| {
            lines.by_scope.values_mut().for_each(|line| line.unblock(&changed));
        });
    }

    /// Has every call that needs `gate` tried again, whatever it is blocked on, so that a long
    /// pause refuses it at once.
    pub fn reconsider(&self, gate: &Scope) {
        self.pause_or_policy_changes.send_replace(());
        let gate = Resource::Pause(gate.clone());
        self.with_any_lines(|lines| {
            lines.by_scope.values_mut().for_each(|line| line.reconsider(&gate));
        });
    }

    pub fn replan(&self) {
        self.replans.fetch_add(1, Ordering::SeqCst);
        self.pause_or_policy_changes.send_replace(());
        let waiters: Vec<_> = self.with_lines(|lines| {
            lines.waiting = 0;
            for (ticket, _) in lines.by_scope.values().flat_map(|line| line.queue.waiting()) {
                *lines.away.entry(ticket.arrived).or_default() += 1;
                lines.regrouped_by = self.clock.now() + REGROUPING;
            }
            lines.by_scope.values_mut().flat_map(Line::drain).collect()
        });
        waiters.into_iter().for_each(|waiter| drop(waiter.send(Turn::Replan)));
    }

    pub fn load(&self) -> Load {
        let waiting = self.waiting();
        Load {
            in_flight: self.pulse.in_flight(),
            calls_per_second: self.pulse.rate(self.clock.now()),
            waiting: waiting.iter().map(|waiting| waiting.count).sum(),
            oldest: waiting.iter().map(|waiting| waiting.oldest).max().unwrap_or_default(),
        }
    }

    pub fn waiting(&self) -> Vec<Waiting> {
        let now = self.clock.now();
        let lines = self.lines.lock();
        let mut found = HashMap::new();
        let all = lines.by_scope.values().flat_map(|line| line.queue.waiting());
        for (ticket, request) in all.filter(|(_, request)| !request.is_deferred()) {
            let whose = (request.account_scope(), &request.caller);
            let (count, oldest, first) = found.entry(whose).or_insert((0, now, request));
            *count += 1;
            if ticket.arrived < *oldest {
                (*oldest, *first) = (ticket.arrived, request);
            }
        }
        let found = found.into_values().map(|(count, oldest, first)| Waiting {
            first: first.clone(),
            count,
            oldest: now - oldest,
        });
        found.collect()
    }
}

impl Lines {
    /// Any change to how many wait in a line goes through here.
    pub fn edit<R>(&mut self, scope: &Scope, change: impl FnOnce(&mut Line) -> R) -> Option<R> {
        let line = self.by_scope.get_mut(scope)?;
        let before = line.queue.live();
        let result = change(line);
        self.waiting = self.waiting + line.queue.live() - before;
        Some(result)
    }

    /// Until when no call is to be served, at the latest.
    pub fn regrouping(&mut self, now: Time) -> Option<Time> {
        if now >= self.regrouped_by {
            self.away.clear();
        }
        (!self.away.is_empty()).then_some(self.regrouped_by)
    }

    fn came_back(&mut self, arrived: Time) {
        let Some(count) = self.away.get_mut(&arrived) else { return };
        *count -= 1;
        if *count == 0 {
            self.away.remove(&arrived);
        }
        if self.away.is_empty() {
            self.by_scope.values_mut().for_each(Line::wake);
        }
    }

    fn shed(&mut self) -> Option<oneshot::Sender<Turn>> {
        let longest = self.by_scope.values().map(|line| line.queue.live()).max()?;
        let lines = self.by_scope.iter().filter(|(_, line)| line.queue.live() == longest);
        let crowded = lines.filter_map(|(scope, line)| Some((line.queue.most_crowded()?, scope)));
        let ((_, ticket), scope) = crowded.max()?;
        self.edit(&scope.clone(), |line| line.leave(ticket))?
    }
}

impl Place {
    pub async fn turn(mut self) -> Turn {
        // The sender goes only with the runtime.
        (&mut self.turn).await.unwrap_or(Turn::Replan)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if !self.turn.is_terminated() {
            self.room.with_lines(|lines| lines.edit(&self.queue, |line| line.leave(self.ticket)));
        }
    }
}
