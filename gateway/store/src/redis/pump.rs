//! Sends this node's steps to the store in order, as many to a run as are waiting.

use std::collections::VecDeque;
use std::sync::LazyLock;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::link::{Link, Script, too_slow};
use super::wire::{self, Batch, Page, Step};
use super::{Mode, Redis, State, roster};
use crate::StoreError;
use outpace_core::model::Partition;

/// Up to this many runs are out at once, so that a take does not wait for others' round trips.
const MAX_RUNS: usize = 4;
/// The store does nothing else during a run.
const MAX_STEPS: usize = 64;

macro_rules! lua {
    ($($module:ident: $file:literal),*) => {
        concat!(
            $("local ", stringify!($module), " = (function()\n", include_str!($file), "end)()\n",)*
            include_str!("lua/steps.lua")
        )
    };
}

static STEPS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(lua!(
        Batch: "lua/batch.lua",
        Usage: "lua/usage.lua",
        Log: "lua/log.lua",
        Bucket: "lua/bucket.lua",
        Watch: "lua/watch.lua",
        Meter: "lua/meter.lua",
        Turns: "lua/turns.lua",
        Notice: "lua/notice.lua",
        Book: "lua/book.lua",
        PauseState: "lua/gate.lua"
    ))
});

pub struct Job {
    provider: Partition,
    step: Vec<u8>,
    queued: Instant,
    then: Then,
}

pub enum Then {
    /// It is safe to lose.
    Nothing,
    /// It is sent again once the store is back, so it must be safe to apply twice.
    Keep,
    /// Called without the lock on the state.
    Call(OnReply),
}

type OnReply = Box<dyn FnOnce(Result<&[u8], StoreError>) + Send>;

impl Job {
    pub fn new(provider: &Partition, step: &Step<'_>, then: Then) -> Job {
        Job { provider: provider.clone(), step: wire::encode(step), queued: Instant::now(), then }
    }

    pub fn is_safe_to_lose(&self) -> bool {
        matches!(self.then, Then::Nothing)
    }
}

impl State {
    /// Steps reach the store in the order of these calls.
    pub fn send(&mut self, mut job: Job) {
        job.queued = Instant::now();
        self.outbox.push_back(job);
        self.has_mail.notify_one();
    }

    /// Until the store is back.
    pub fn send_or_keep(&mut self, job: Job) {
        if self.link.is_some() { self.send(job) } else { self.kept.push(job) }
    }
}

impl Redis {
    pub(super) async fn request<T: DeserializeOwned + Send + 'static>(
        &self,
        provider: &Partition,
        step: &Step<'_>,
    ) -> Result<T, StoreError> {
        let (sender, reply) = oneshot::channel();
        let answer = |result: Result<&[u8], _>| drop(sender.send(result.and_then(wire::decode)));
        let job = Job::new(provider, step, Then::Call(Box::new(answer)));
        {
            let mut state = self.state.lock();
            state.link()?;
            state.send(job);
        }
        reply.await.map_err(|_| too_slow(self.timeout))?
    }

    pub(super) async fn each_page<'a, T: DeserializeOwned + Send + 'static>(
        &self,
        provider: &Partition,
        step: impl Fn(String) -> Step<'a>,
        mut visit: impl FnMut(T),
    ) -> Result<(), StoreError> {
        let mut cursor = "0".to_owned();
        loop {
            let page: Page<T> = self.request(provider, &step(cursor)).await?;
            page.items.into_iter().for_each(&mut visit);
            if page.next == "0" {
                return Ok(());
            }
            cursor = page.next;
        }
    }

    /// Runs until the store fails. `out` then has the jobs that may or may not have been done.
    pub(super) async fn pump(&self, link: &Link, out: &mut VecDeque<Vec<Job>>) -> StoreError {
        let has_mail = self.state.lock().has_mail.clone();
        let mode = self.state.lock().mode.subscribe();
        let roster = (!link.is_cluster()).then(|| roster::key(link));
        let mut runs = FuturesOrdered::new();
        loop {
            while out.len() < MAX_RUNS {
                let jobs = self.next_jobs();
                let Some(first) = jobs.first() else { break };
                let (key, deadline) =
                    (link.key(first.provider.as_str()), first.queued + self.timeout);
                let batch = Batch {
                    node: self.node(),
                    provider: &first.provider,
                    channel: &self.channel,
                    expires: self.clock.now() + deadline.saturating_duration_since(Instant::now()),
                    lease: self.clock.lease().into(),
                    roster: roster.as_deref().filter(|_| *mode.borrow() == Mode::Up),
                    now: self.clock.pinned(),
                };
                let steps = jobs.iter().map(|job| job.step.clone());
                let arguments: Vec<_> = [wire::encode(&batch)].into_iter().chain(steps).collect();
                runs.push_back(async move {
                    let run = link.run::<Vec<Vec<u8>>>(&STEPS, &key, &arguments);
                    timeout_at(deadline, run).await.map_err(|_| too_slow(self.timeout))?
                });
                out.push_back(jobs);
            }
            let results = tokio::select! {
                biased;
                Some(results) = runs.next() => results,
                () = has_mail.notified() => continue,
            };
            let results = match results {
                Ok(results) => results,
                Err(error) => return error,
            };
            for (job, result) in out.pop_front().into_iter().flatten().zip(results) {
                if let Then::Call(then) = job.then {
                    then(Ok(&result));
                }
            }
        }
    }

    /// The oldest job, and those that follow it for the same provider.
    fn next_jobs(&self) -> Vec<Job> {
        let outbox = &mut self.state.lock().outbox;
        let (mut jobs, mut at) = (Vec::<Job>::new(), 0);
        while jobs.len() < MAX_STEPS && at < outbox.len().min(MAX_STEPS * MAX_RUNS) {
            if jobs.first().is_none_or(|first| first.provider == outbox[at].provider) {
                jobs.extend(outbox.remove(at));
            } else {
                at += 1;
            }
        }
        jobs
    }

    pub(super) fn abandon(&self, jobs: impl Iterator<Item = Job>, error: &StoreError) {
        for job in jobs {
            match job.then {
                Then::Nothing => {}
                Then::Keep => self.state.lock().kept.push(job),
                Then::Call(then) => then(Err(error.clone())),
            }
        }
    }
}
