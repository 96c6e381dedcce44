//! Plays a demand's first day through the model, and times its runs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::task::{JoinSet, spawn_local};

use super::model::{self, Model};
use super::tally::Tally;
use outpace_core::model::Time;
use outpace_core::policy::{DAY, Demand, Outage, Step, Task};

/// How long the runs that began on the first day are followed.
const HORIZON: Duration = Duration::from_secs(32 * 86_400);

pub struct Rehearsal {
    pub start: Time,
    pub length: Duration,
    pub calls: u64,
    /// It reached the most calls that it may simulate.
    pub cut_short: bool,
    /// In step with the demand's tasks.
    pub timings: Vec<Timing>,
    pub tally: Tally,
}

#[derive(Default)]
pub struct Timing {
    /// Of the first day's runs that ended.
    pub longest_run: Option<Duration>,
    /// How long the oldest of the first day's runs had been going, if one never ended.
    pub unfinished: Option<Duration>,
    pub longest_wait: Duration,
    /// Calls that waited for longer than the gateway would let them.
    pub over_max_wait: u64,
    /// Some call met the outage.
    pub interrupted: bool,
    /// From the end of the outage until no call was left unsent.
    pub drained: Option<Duration>,
}

struct Stage {
    model: Rc<Model>,
    demand: Rc<Demand>,
    outage: Option<Outage>,
    players: Vec<Player>,
    calls: Cell<u64>,
    runs: Cell<u64>,
    max_calls: u64,
    cut_short: Cell<bool>,
    over: Notify,
}

/// One task's state.
struct Player {
    timing: RefCell<Timing>,
    workers: Semaphore,
    /// Runs that are due and have not begun.
    due: Semaphore,
    /// Calls that are due and unsent.
    backlog: Cell<i64>,
    /// The runs that have begun and not ended, and the number of the next.
    going: RefCell<(BTreeSet<u64>, u64)>,
}

pub fn run(
    demand: Rc<Demand>,
    start: Time,
    outage: Option<Outage>,
    max_calls: u64,
) -> std::io::Result<Rehearsal> {
    model::simulate(start, async |model| {
        let players = demand.tasks.iter().map(|task| Player {
            timing: RefCell::default(),
            workers: Semaphore::new(task.workers),
            due: Semaphore::new(0),
            backlog: Cell::new(0),
            going: RefCell::default(),
        });
        let (players, (calls, runs, cut_short, over)) = (players.collect(), Default::default());
        let stage =
            Stage { model, demand, outage, players, calls, runs, max_calls, cut_short, over };
        let stage = Rc::new(stage);
        for index in 0..stage.players.len() {
            spawn_local(stage.clone().announce_runs(index));
            spawn_local(stage.clone().begin_runs(index));
        }
        tokio::select! {
            biased;
            () = stage.over.notified() => {}
            () = stage.watch() => {}
        }
        stage.result()
    })
}

/// When a run is due, if there is such a run.
fn due(task: &Task, run: u64) -> Option<Duration> {
    let every = task.every.or((run == 0).then_some(0.0))?;
    Some(task.after + Duration::from_secs_f64(every * run as f64))
}

/// Fractions of a call, which retries give, add up over the runs.
fn calls(step: &Step, run: u64) -> u64 {
    let by = |runs: u64| (step.calls * runs as f64 - 1e-6).ceil() as u64;
    by(run + 1) - by(run)
}

impl Stage {
    /// Returns once a day has passed, and each of its runs has ended or is late. An outage
    /// gets a day to drain.
    async fn watch(&self) {
        let restored = self.outage.map_or(Duration::ZERO, |outage| outage.after + outage.duration);
        let mut until = DAY.max(restored);
        loop {
            self.model.sleep_until(until).await;
            let in_time = |(index, task): (usize, &Task)| {
                self.oldest(index).is_some_and(|age| age.as_secs_f64() <= task.deadline())
            };
            let behind = |player: &Player| {
                let timing = player.timing.borrow();
                timing.interrupted && timing.drained.is_none() && until < restored + DAY
            };
            let going = self.demand.tasks.iter().enumerate().any(in_time);
            if until >= HORIZON || !(going || self.players.iter().any(behind)) {
                return;
            }
            until += Duration::from_secs(600);
        }
    }

    /// The age of the oldest run that was due on the first day and has not ended.
    fn oldest(&self, index: usize) -> Option<Duration> {
        let (going, next) = &*self.players[index].going.borrow();
        let due = due(&self.demand.tasks[index], *going.first().unwrap_or(next))?;
        self.model.elapsed().checked_sub(due).filter(|_| due < DAY)
    }

    fn result(&self) -> Rehearsal {
        let timings = self.players.iter().enumerate();
        let timings = timings.map(|(index, player)| Timing {
            unfinished: self.oldest(index),
            ..player.timing.take()
        });
        Rehearsal {
            start: self.model.start,
            length: self.model.elapsed(),
            calls: self.calls.get(),
            cut_short: self.cut_short.get(),
            timings: timings.collect(),
            tally: self.model.tally.take(),
        }
    }

    /// Counts one more of `done`, or ends the rehearsal if that would be too many.
    async fn count(&self, done: &Cell<u64>) {
        if done.get() == self.max_calls {
            self.cut_short.set(true);
            self.over.notify_one();
            std::future::pending::<()>().await;
        }
        done.set(done.get() + 1);
    }

    async fn announce_runs(self: Rc<Self>, index: usize) {
        let (task, player) = (&self.demand.tasks[index], &self.players[index]);
        for (run, due) in (0..).map_while(|run| Some((run, due(task, run)?))) {
            self.model.sleep_until(due).await;
            self.count(&self.runs).await;
            let calls = task.steps.iter().map(|step| calls(step, run)).sum::<u64>() as i64;
            player.backlog.set(player.backlog.get() + calls);
            self.model.waiting(calls);
            player.due.add_permits(1);
        }
    }

    /// No more runs go at once than can make headway, so that a backlog takes no memory.
    async fn begin_runs(self: Rc<Self>, index: usize) {
        let (task, player) = (&self.demand.tasks[index], &self.players[index]);
        let most = task.workers + (task.unhindered() / task.period()).ceil() as usize;
        let mut going = JoinSet::new();
        while let Ok(due) = player.due.acquire().await {
            due.forget();
            while going.len() >= most {
                going.join_next().await;
            }
            let (runs, next) = &mut *player.going.borrow_mut();
            runs.insert(*next);
            going.spawn_local(self.clone().play_run(index, *next));
            *next += 1;
        }
    }

    async fn play_run(self: Rc<Self>, index: usize, run: u64) {
        let (task, player) = (&self.demand.tasks[index], &self.players[index]);
        for (place, step) in task.steps.iter().enumerate() {
            let left = Rc::new(Cell::new(calls(step, run)));
            let mut others = JoinSet::new();
            for _ in 1..left.get().min(task.width(step) as u64) {
                let (stage, left) = (self.clone(), left.clone());
                others.spawn_local(async move { stage.work(index, place, &left).await });
            }
            self.work(index, place, &left).await;
            others.join_all().await;
        }
        player.going.borrow_mut().0.remove(&run);
        let took = due(task, run).filter(|due| *due < DAY).map(|due| self.model.elapsed() - due);
        let mut timing = player.timing.borrow_mut();
        timing.longest_run = timing.longest_run.max(took);
        let is_done = |(task, player): (&Task, &Player)| {
            let (going, next) = &*player.going.borrow();
            going.is_empty() && due(task, *next).is_none()
        };
        if self.demand.tasks.iter().zip(&self.players).all(is_done) {
            self.over.notify_one();
        }
    }

    async fn work(&self, index: usize, place: usize, left: &Cell<u64>) {
        let (step, player) = (&self.demand.tasks[index].steps[place], &self.players[index]);
        while let Some(rest) = left.get().checked_sub(1) {
            left.set(rest);
            self.call(step, player).await;
            if left.get() > 0 {
                self.model.sleep_until(self.model.elapsed() + step.interval).await;
            }
        }
    }

    /// The caller is patient: one that is refused is taken to come back when it is told to.
    async fn call(&self, step: &Step, player: &Player) {
        let model = &self.model;
        let _worker = player.workers.acquire().await;
        let down = self.outage.map(|outage| outage.after..outage.after + outage.duration);
        let began = model.elapsed();
        let admitted = loop {
            if let Some(down) = down.as_ref().filter(|down| down.contains(&model.elapsed())) {
                player.timing.borrow_mut().interrupted = true;
                model.sleep_until(down.end).await;
            }
            let admitted = model.admit(&step.budget_request, HORIZON * 100, usize::MAX).await;
            // A turn that comes in the outage is given back, which costs nothing.
            if !down.as_ref().is_some_and(|down| down.contains(&model.elapsed())) {
                break admitted;
            }
        };
        // A call that can never go holds up its run for good.
        let Ok(permit) = admitted else { return std::future::pending().await };
        self.count(&self.calls).await;
        model.waiting(-1);
        player.backlog.set(player.backlog.get() - 1);
        {
            let (mut timing, now) = (player.timing.borrow_mut(), model.elapsed());
            timing.longest_wait = timing.longest_wait.max(now - began);
            timing.over_max_wait += u64::from(now - began > step.max_wait);
            if let (0, None, Some(down)) = (player.backlog.get(), timing.drained, down) {
                timing.drained = now.checked_sub(down.end).filter(|_| timing.interrupted);
            }
        }
        model.send(permit, (&step.provider, &step.budget_request), step.duration, &[]).await;
    }
}
