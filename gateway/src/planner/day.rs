//! Simulates a demand's first day, and times its runs and waits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use outpace_core::model::Time;
use outpace_core::policy::{DAY, Demand, Outage, Step, Task};
use tokio::sync::{Notify, Semaphore};
use tokio::task::{JoinSet, spawn_local};

use super::live::LiveState;
use super::simulator::{Simulator, simulate};
use super::timeline::Timeline;

/// The simulation goes on after the first day while runs of that day are unfinished, but never for
/// longer than this.
const MAX_LENGTH: Duration = Duration::from_secs(32 * 86_400);

pub struct SimulatedDay {
    pub calls: u64,
    /// The simulation stopped early, at `max_calls`.
    pub cut_short: bool,
    /// In the order of the demand's tasks.
    pub tasks: Vec<TaskTimes>,
    pub timeline: Timeline,
}

#[derive(Clone, Copy, Default)]
pub struct TaskTimes {
    /// The longest of the first day's runs that ended.
    pub longest_run: Option<Duration>,
    /// If a run of the first day never ended, the age of the oldest such run.
    pub unfinished: Option<Duration>,
    pub longest_wait: Duration,
    /// Calls that waited for longer than the gateway would let them.
    pub over_max_wait: u64,
    /// A call was held up by the outage.
    pub interrupted: bool,
    /// From the end of the outage until no call was left unsent.
    pub caught_up: Option<Duration>,
}

struct DayRunner {
    simulator: Rc<Simulator>,
    demand: Rc<Demand>,
    outage: Option<Outage>,
    states: Vec<TaskState>,
    max_calls: u64,
    progress: DayProgress,
}

#[derive(Default)]
struct DayProgress {
    calls: Cell<u64>,
    runs: Cell<u64>,
    cut_short: Cell<bool>,
    /// Ends the simulation early.
    stop: Notify,
}

struct TaskState {
    times: RefCell<TaskTimes>,
    workers: Semaphore,
    /// Runs that are due and have not begun.
    due: Semaphore,
    /// Calls that are due and unsent.
    backlog: Cell<i64>,
    /// The runs that have begun and not ended, and the number of the next.
    running: RefCell<(BTreeSet<u64>, u64)>,
}

/// Simulates the day that begins at `start`. No call is sent during `outage`.
pub fn simulate_day(
    (demand, live): (Rc<Demand>, &LiveState),
    start: Time,
    outage: Option<Outage>,
    max_calls: u64,
) -> std::io::Result<SimulatedDay> {
    simulate(start, async |simulator| {
        live.restore(&demand, simulator.store(), start).await;
        let states = demand.tasks.iter().map(|task| TaskState {
            times: RefCell::default(),
            workers: Semaphore::new(task.workers),
            due: Semaphore::new(0),
            backlog: Cell::new(0),
            running: RefCell::default(),
        });
        let (states, progress) = (states.collect(), DayProgress::default());
        let runner = Rc::new(DayRunner { simulator, demand, outage, states, max_calls, progress });
        for index in 0..runner.states.len() {
            spawn_local(runner.clone().schedule_runs(index));
            spawn_local(runner.clone().start_runs(index));
        }
        tokio::select! {
            biased;
            () = runner.progress.stop.notified() => {}
            () = runner.wait_for_end() => {}
        }
        runner.result()
    })
}

/// When the run with this number is due. `None` if the task runs once and this is a later run.
fn due_at(task: &Task, run: u64) -> Option<Duration> {
    let every = task.every.or((run == 0).then_some(0.0))?;
    Some(task.after + Duration::from_secs_f64(every * run as f64))
}

/// An allowance for retries can give a step a fraction of a call. Fractions add up over the runs:
/// with 1.5 calls, the runs make 2, 1, 2, 1 and so on.
fn calls_in_run(step: &Step, run: u64) -> u64 {
    let by = |runs: u64| (step.calls * runs as f64 - 1e-6).ceil() as u64;
    by(run + 1) - by(run)
}

impl DayRunner {
    /// Returns once a day has passed, and each run of that day has ended or is late. After an
    /// outage, tasks get up to a day to catch up.
    async fn wait_for_end(&self) {
        let restored = self.outage.map_or(Duration::ZERO, |outage| outage.after + outage.duration);
        let mut until = DAY.max(restored);
        loop {
            self.simulator.sleep_until(until).await;
            let in_time = |(index, task): (usize, &Task)| {
                self.oldest_run_age(index).is_some_and(|age| age.as_secs_f64() <= task.deadline())
            };
            let behind = |state: &TaskState| {
                let times = state.times.borrow();
                times.interrupted && times.caught_up.is_none() && until < restored + DAY
            };
            let running = self.demand.tasks.iter().enumerate().any(in_time);
            if until >= MAX_LENGTH || !(running || self.states.iter().any(behind)) {
                return;
            }
            until += Duration::from_secs(600);
        }
    }

    /// The age of the oldest run that was due on the first day and has not ended.
    fn oldest_run_age(&self, index: usize) -> Option<Duration> {
        let (running, next) = &*self.states[index].running.borrow();
        let due = due_at(&self.demand.tasks[index], *running.first().unwrap_or(next))?;
        self.simulator.elapsed().checked_sub(due).filter(|_| due < DAY)
    }

    fn result(&self) -> SimulatedDay {
        let times = self.states.iter().enumerate().map(|(index, state)| TaskTimes {
            unfinished: self.oldest_run_age(index),
            ..state.times.take()
        });
        SimulatedDay {
            calls: self.progress.calls.get(),
            cut_short: self.progress.cut_short.get(),
            tasks: times.collect(),
            timeline: self.simulator.take_timeline(),
        }
    }

    /// Adds one to `counter`. If it has reached `max_calls`, stops the simulation and never
    /// returns.
    async fn count(&self, counter: &Cell<u64>) {
        if counter.get() == self.max_calls {
            self.progress.cut_short.set(true);
            self.progress.stop.notify_one();
            std::future::pending::<()>().await;
        }
        counter.set(counter.get() + 1);
    }

    /// Marks each run as due at its time, and adds its calls to the task's backlog.
    async fn schedule_runs(self: Rc<Self>, index: usize) {
        let (task, state) = (&self.demand.tasks[index], &self.states[index]);
        for (run, due) in (0..).map_while(|run| Some((run, due_at(task, run)?))) {
            self.simulator.sleep_until(due).await;
            self.count(&self.progress.runs).await;
            let calls = task.steps.iter().map(|step| calls_in_run(step, run)).sum::<u64>() as i64;
            state.backlog.set(state.backlog.get() + calls);
            self.simulator.record_waiting(calls);
            state.due.add_permits(1);
        }
    }

    /// Starts runs as they fall due, but no more at once than can make progress. The others are
    /// only a count, so a growing backlog takes no memory.
    async fn start_runs(self: Rc<Self>, index: usize) {
        let (task, state) = (&self.demand.tasks[index], &self.states[index]);
        let max_running =
            task.workers + (task.seconds_without_waiting() / task.period()).ceil() as usize;
        let mut running = JoinSet::new();
        while let Ok(due) = state.due.acquire().await {
            due.forget();
            while running.len() >= max_running {
                running.join_next().await;
            }
            let (runs, next) = &mut *state.running.borrow_mut();
            runs.insert(*next);
            running.spawn_local(self.clone().do_run(index, *next));
            *next += 1;
        }
    }

    async fn do_run(self: Rc<Self>, index: usize, run: u64) {
        let (task, state) = (&self.demand.tasks[index], &self.states[index]);
        for (step_index, step) in task.steps.iter().enumerate() {
            let left = Rc::new(Cell::new(calls_in_run(step, run)));
            let mut others = JoinSet::new();
            for _ in 1..left.get().min(task.workers_for(step) as u64) {
                let (runner, left) = (self.clone(), left.clone());
                let worker = async move { runner.make_calls(index, step_index, &left).await };
                others.spawn_local(worker);
            }
            self.make_calls(index, step_index, &left).await;
            others.join_all().await;
        }
        state.running.borrow_mut().0.remove(&run);
        let took =
            due_at(task, run).filter(|due| *due < DAY).map(|due| self.simulator.elapsed() - due);
        let mut times = state.times.borrow_mut();
        times.longest_run = times.longest_run.max(took);
        let is_done = |(task, state): (&Task, &TaskState)| {
            let (running, next) = &*state.running.borrow();
            running.is_empty() && due_at(task, *next).is_none()
        };
        if self.demand.tasks.iter().zip(&self.states).all(is_done) {
            self.progress.stop.notify_one();
        }
    }

    /// One worker's part of a step: makes calls until none is `left`.
    async fn make_calls(&self, index: usize, step_index: usize, left: &Cell<u64>) {
        let (step, state) = (&self.demand.tasks[index].steps[step_index], &self.states[index]);
        while let Some(rest) = left.get().checked_sub(1) {
            left.set(rest);
            self.call(step, state).await;
            if left.get() > 0 {
                self.simulator.sleep_until(self.simulator.elapsed() + step.interval).await;
            }
        }
    }

    /// Makes one call, which waits as long as it must. That stands for a caller that retries after
    /// each 429 at the time that it is told.
    async fn call(&self, step: &Step, state: &TaskState) {
        let simulator = &self.simulator;
        let _worker = state.workers.acquire().await;
        let outage = self.outage.map(|it| it.after..it.after + it.duration);
        let present_outage = || outage.as_ref().filter(|it| it.contains(&simulator.elapsed()));
        let began = simulator.elapsed();
        let admitted = loop {
            if let Some(outage) = present_outage() {
                state.times.borrow_mut().interrupted = true;
                simulator.sleep_until(outage.end).await;
            }
            let admitted =
                simulator.admit(&step.budget_request, MAX_LENGTH * 100, usize::MAX).await;
            // A permit that is granted during the outage is dropped unsent, which spends nothing.
            if present_outage().is_none() {
                break admitted;
            }
        };
        // A call that can never be admitted holds up its run for good.
        let Ok(permit) = admitted else { return std::future::pending().await };
        self.count(&self.progress.calls).await;
        simulator.record_waiting(-1);
        state.backlog.set(state.backlog.get() - 1);
        {
            let (mut times, now) = (state.times.borrow_mut(), simulator.elapsed());
            times.longest_wait = times.longest_wait.max(now - began);
            times.over_max_wait += u64::from(now - began > step.max_wait);
            if let (0, None, Some(outage)) = (state.backlog.get(), times.caught_up, outage) {
                times.caught_up = now.checked_sub(outage.end).filter(|_| times.interrupted);
            }
        }
        simulator.send(permit, &step.provider, &step.budget_request, step.duration, &[]).await;
    }
}
