//! Sends this node's jobs to Redis in order. Jobs that are waiting together share a run of the script.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::link::{Link, Script, too_slow};
use super::node::Redis;
use super::state::{Job, Then};
use super::wire::{self, Batch};
use crate::StoreResult;

/// While fewer runs than this are in flight, a job starts one at once.
const EAGER_RUNS: usize = 4;
/// Further runs start this far apart. So jobs share runs when Redis is busy, and yet do not wait for
/// others' round trips when it is far away.
const RUN_GAP: Duration = Duration::from_millis(1);
const MAX_RUNS: usize = 256;
/// A run takes no more jobs once it has this many [`Job::steps`], because Redis does nothing else
/// during one.
const STEPS_PER_RUN: usize = 64;
/// How many waiting jobs are searched for those of a run's partition.
const MAX_SEARCHED: usize = 256;

macro_rules! lua {
    ($($module:ident: $file:literal),*) => {
        concat!(
            $("local ", stringify!($module), " = (function()\n", include_str!($file), "end)()\n",)*
            include_str!("lua/operations.lua")
        )
    };
}

static OPERATIONS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(lua!(
        Batch: "lua/batch.lua",
        Usage: "lua/usage.lua",
        Log: "lua/log.lua",
        Bucket: "lua/bucket.lua",
        ProviderCount: "lua/provider_count.lua",
        Meter: "lua/meter.lua",
        Correction: "lua/correction.lua",
        Turns: "lua/turns.lua",
        Notice: "lua/notice.lua",
        Partition: "lua/partition.lua",
        Pause: "lua/pause.lua",
        InOrder: "lua/in_order.lua",
        Learned: "lua/learned.lua"
    ))
});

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
        (!self.waiting.is_empty() && self.sent.len() < MAX_RUNS).then(|| self.last_run + gap)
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
            if self.waiting[index].1.partition == jobs[0].partition {
                steps += self.waiting[index].1.steps;
                jobs.extend(self.waiting.remove(index).map(|(_, job)| job));
            } else {
                index += 1;
            }
        }
        Some((queued, jobs))
    }
}

impl Redis {
    /// Runs until the store fails.
    pub(super) async fn send_jobs(
        &self,
        link: &Link,
        outbox: &mut Outbox,
    ) -> StoreResult<Infallible> {
        let nodes_key = (!link.is_cluster()).then(|| link.global_key("nodes"));
        let mut runs = FuturesOrdered::new();
        loop {
            while let Some((queued, jobs)) = outbox.next_run() {
                let partition = &jobs[0].partition;
                let (key, deadline) = (link.key(partition.as_str()), queued + self.timeout);
                let batch = Batch {
                    node: &self.node,
                    partition,
                    channel: &self.channel,
                    expires: self.clock.now() + deadline.saturating_duration_since(Instant::now()),
                    lease: self.clock.lease().into(),
                    nodes_key: nodes_key.as_deref().filter(|_| !*self.joining.borrow()),
                    now: self.clock.pinned(),
                };
                let operations = jobs.iter().map(|job| job.operation.clone());
                let arguments: Vec<_> =
                    [wire::encode(&batch)].into_iter().chain(operations).collect();
                runs.push_back(async move {
                    let run = link.run::<Vec<Vec<u8>>>(&OPERATIONS, &key, &arguments);
                    timeout_at(deadline, run).await.map_err(|_| too_slow(self.timeout))?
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
