//! Sends this node's jobs to Redis in order. Jobs that are waiting together share a run of the script.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use outpace_core::model::{Partition, Time};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::connection::Connection;
use super::link::too_slow;
use super::scripts::{HEARTBEAT, OPERATIONS};
use super::shard::Shard;
use super::state::{Job, SILENT_AFTER, Then};
use super::wire::Batch;
use crate::StoreResult;

/// While fewer runs than this are in flight, a job starts one at once.
const EAGER_RUNS: usize = 2;
/// Further runs start this far apart. So jobs share runs when Redis is busy, and yet do not wait for
/// others' round trips when it is far away.
const RUN_GAP: Duration = Duration::from_millis(1);
const MAX_RUNS: usize = 256;
/// How long a job that [`Job::can_linger`] waits for one that cannot.
const LINGER: Duration = Duration::from_millis(2);
/// A run takes no more jobs once it has this many [`Job::steps`], because Redis does nothing else
/// during one.
const STEPS_PER_RUN: usize = 64;
/// How many waiting jobs are searched for those of a run's partition.
const MAX_SEARCHED: usize = 256;

/// The jobs that have no reply yet. It outlives each connection.
pub struct Outbox {
    new: UnboundedReceiver<(Instant, Job)>,
    waiting: VecDeque<(Instant, Job)>,
    /// The jobs of each run in flight, oldest first.
    sent: VecDeque<Vec<Job>>,
    last_run: Instant,
}

impl Outbox {
    pub fn new(new: UnboundedReceiver<(Instant, Job)>) -> Outbox {
        Outbox { new, waiting: VecDeque::new(), sent: VecDeque::new(), last_run: Instant::now() }
    }

    /// Removes every job, oldest first. Those that were sent may or may not have been run.
    pub fn drain(&mut self) -> impl Iterator<Item = Job> {
        self.receive();
        self.sent.drain(..).flatten().chain(self.waiting.drain(..).map(|(_, job)| job))
    }

    fn receive(&mut self) {
        self.waiting.extend(std::iter::from_fn(|| self.new.try_recv().ok()));
    }

    /// When the waiting jobs may start a run, unless a reply comes first.
    fn next_run_at(&self) -> Option<Instant> {
        let gap = if self.sent.len() < EAGER_RUNS { Duration::ZERO } else { RUN_GAP };
        let (queued, _) = self.waiting.front().filter(|_| self.sent.len() < MAX_RUNS)?;
        let lingers = self.waiting.len() < STEPS_PER_RUN
            && self.waiting.iter().all(|(_, job)| job.can_linger);
        Some((self.last_run + gap).max(*queued + if lingers { LINGER } else { Duration::ZERO }))
    }

    /// The oldest job and those after it in the same partition, since a run covers one partition.
    /// With them comes the time at which the oldest was queued. `None` if no run can start now.
    fn next_run(&mut self) -> Option<(Instant, Vec<Job>)> {
        self.receive();
        let (due, now) = (self.next_run_at()?, Instant::now());
        let (queued, first) = self.waiting.pop_front_if(|_| due <= now)?;
        self.last_run = now;
        let (mut steps, mut jobs, mut index) = (first.steps, vec![first], 0);
        while steps < STEPS_PER_RUN && index < self.waiting.len().min(MAX_SEARCHED) {
            let (job, first) = (&self.waiting[index].1, &jobs[0]);
            if job.partition == first.partition && !job.runs_alone {
                steps += self.waiting[index].1.steps;
                jobs.extend(self.waiting.remove(index).map(|(_, job)| job));
            } else {
                index += 1;
            }
        }
        Some((queued, jobs))
    }
}

impl Shard {
    /// The first argument of a run that must reach Redis by `deadline`.
    pub(super) fn batch(
        &self,
        partition: Option<&Partition>,
        deadline: Option<Instant>,
    ) -> Vec<u8> {
        let (own, has_joined) = {
            let state = self.state.lock();
            (state.nodes.own, state.is_up())
        };
        let batch = Batch {
            node: &self.node.name,
            epoch: own.epoch,
            parts: own.parts,
            has_joined,
            partition,
            prefix: partition.map(|partition| self.keys.partition(partition)),
            channel: &self.keys.channel,
            timeout: self.timeout.into(),
            expires: deadline.map_or(Time::NEVER, |it| {
                self.clock.now() + it.saturating_duration_since(Instant::now())
            }),
            now: self.clock.for_scripts(),
        };
        // It fails only on a failed write, and a `Vec` takes every write.
        rmp_serde::to_vec(&batch).unwrap_or_default()
    }

    /// Runs until the store fails.
    pub(super) async fn send_jobs(
        &self,
        connection: &dyn Connection,
        outbox: &mut Outbox,
    ) -> StoreResult<Infallible> {
        // The first run is the check, whose reply tells this node the store's time.
        let (mut runs, mut knows_time) = (FuturesOrdered::new(), false);
        loop {
            while let Some((queued, jobs)) = outbox.next_run() {
                let (partition, deadline) = (jobs[0].partition.as_ref(), queued + self.timeout);
                let mut tables: Vec<_> = jobs.iter().flat_map(|job| &job.tables).collect();
                tables.sort_unstable();
                tables.dedup();
                let (script, keys) = match partition {
                    Some(partition) => (&*OPERATIONS, self.keys.for_run(partition, tables)),
                    None => (&*HEARTBEAT, self.keys.for_heartbeat()),
                };
                let batch = self
                    .batch(partition, std::mem::replace(&mut knows_time, true).then_some(deadline));
                let operations = jobs.iter().map(|job| job.operation.clone());
                let arguments: Vec<_> = [batch].into_iter().chain(operations).collect();
                runs.push_back(async move {
                    let run = connection.run(script, &keys, &arguments);
                    let results = timeout_at(deadline, run).await.ok();
                    // After a pause of this process a reply may be waiting, whose grants are long out of date.
                    results
                        .filter(|_| Instant::now() < deadline + SILENT_AFTER)
                        .ok_or_else(|| too_slow(self.timeout))?
                });
                outbox.sent.push_back(jobs);
            }
            let next_run_at = outbox.next_run_at();
            let run_is_due = async {
                sleep_until(next_run_at?).await;
                Some(())
            };
            let results = tokio::select! {
                biased;
                Some(results) = runs.next() => results?,
                Some(()) = run_is_due => continue,
                job = outbox.new.recv() => {
                    outbox.waiting.extend(job);
                    continue;
                }
            };
            for (job, result) in outbox.sent.pop_front().into_iter().flatten().zip(results) {
                if let Then::Reply(on_reply) = job.then {
                    on_reply(Ok(&result));
                }
            }
        }
    }
}
