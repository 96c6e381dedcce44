//! Takes calls, and runs the thread that stores them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use outpace_clock::Clock;
use outpace_core::model::{Time, random_id};
use outpace_core::policy::HistorySettings;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::backend::{Backend, Location, NewSegment};
use crate::pending::Pending;
use crate::row::{Measure, RowKey};
use crate::segment::{Day, Resolution, Segment, SegmentBuilder};
use crate::upkeep;

const STORE_EVERY: Duration = Duration::from_secs(5);
const FIRST_TIDY: Duration = Duration::from_secs(60);
const TIDY_EVERY: Duration = Duration::from_secs(3600);
/// How long a report or a stop waits for this node's latest calls to be stored.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct History {
    location: Location,
    settings: HistorySettings,
    clock: Clock,
    pending: Arc<Pending>,
    /// Each message asks the thread to store what is pending, and to answer when it has tried.
    flushes: mpsc::UnboundedSender<oneshot::Sender<bool>>,
}

struct Writer {
    location: Location,
    settings: HistorySettings,
    clock: Clock,
    pending: Arc<Pending>,
    backend: Option<Backend>,
    node: String,
    /// The segments that have been stored.
    stored: u64,
    /// It may have been stored without an answer, so it is sent again unchanged.
    unsure: Option<NewSegment>,
    /// What has come while the store could not be used.
    waiting: BTreeMap<Day, SegmentBuilder>,
}

impl History {
    pub fn start(
        location: Location,
        settings: HistorySettings,
        clock: Clock,
    ) -> anyhow::Result<History> {
        let (pending, (flushes, asked)) =
            (Arc::new(Pending::new(settings.max_rows)), mpsc::unbounded_channel());
        let writer = Writer {
            location: location.clone(),
            settings,
            clock: clock.clone(),
            pending: pending.clone(),
            backend: None,
            node: format!("{:016x}", random_id()),
            stored: 0,
            unsure: None,
            waiting: BTreeMap::new(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new()
            .name("history".into())
            .spawn(move || runtime.block_on(writer.run(asked)))?;
        Ok(History { location, settings, clock, pending, flushes })
    }

    pub fn add(&self, key: RowKey, amounts: impl Iterator<Item = (Measure, f64)>) {
        self.pending.add(key, amounts, self.now());
    }

    /// The system's time, by which hours and days go.
    pub fn now(&self) -> Time {
        system_time(&self.clock)
    }

    /// Returns whether all calls so far are stored.
    pub async fn flush(&self) -> bool {
        let (answer, answered) = oneshot::channel();
        self.flushes.send(answer).is_ok()
            && matches!(timeout(FLUSH_TIMEOUT, answered).await, Ok(Ok(true)))
    }

    /// Calls `visit` with every segment of the days that have a part of this time. It blocks its thread.
    pub async fn visit(
        &self,
        (from, until): (Time, Time),
        mut visit: impl FnMut(Day, Segment) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.flush().await;
        if self.location.is_unused() {
            return Ok(());
        }
        let (backend, now) = (self.location.open().await?, self.now());
        // Another node's clock may be past midnight already.
        let (first, last) = (
            Day::of(from).0.max(upkeep::first_kept(self.settings, now)),
            Day::of(until).0.0.min(Day::of(now).0.0 + 1),
        );
        for day in (first.0..=last).map(Day) {
            for bytes in backend.read(day, &[]).await? {
                visit(
                    day,
                    Segment::decode(&bytes).with_context(|| {
                        format!(
                            "cannot read the usage of {:.10}",
                            day.at(0).timestamp().to_string()
                        )
                    })?,
                )?;
            }
        }
        Ok(())
    }
}

impl Writer {
    async fn run(mut self, mut asked: mpsc::UnboundedReceiver<oneshot::Sender<bool>>) {
        let (mut next_tidy, mut is_failing) = (Instant::now() + FIRST_TIDY, false);
        loop {
            let mut answers = Vec::new();
            if let Ok(0) = timeout(STORE_EVERY, asked.recv_many(&mut answers, usize::MAX)).await {
                return;
            }
            let (before, result) = (self.stored, self.store().await);
            if let Err(error) = &result {
                self.backend = None;
                if !is_failing {
                    tracing::error!(
                        error = format!("{error:#}"),
                        "usage cannot be stored, and is kept in memory meanwhile"
                    );
                }
            }
            is_failing = result.is_err();
            for answer in answers {
                answer.send(!is_failing).ok();
            }
            let is_due = Instant::now() >= next_tidy && !is_failing && !self.location.is_unused();
            if is_due {
                next_tidy = Instant::now() + TIDY_EVERY;
            }
            if (is_due || self.stored > before)
                && let Err(error) = self.tidy(is_due).await
            {
                self.backend = None;
                tracing::warn!(error = format!("{error:#}"), "the history of usage was not merged");
            }
        }
    }

    async fn store(&mut self) -> anyhow::Result<()> {
        self.pending.drain_into(&mut self.waiting);
        let result = self.store_waiting().await;
        // Building bounds the rows, and adds up each row's figures.
        for builder in self.waiting.values_mut() {
            let so_far = std::mem::take(builder).build(Resolution::HOURS, self.settings.max_rows);
            builder.merge(so_far);
        }
        result
    }

    async fn store_waiting(&mut self) -> anyhow::Result<()> {
        loop {
            if self.unsure.is_none()
                && let Some((day, builder)) = self.waiting.pop_first()
            {
                self.unsure = Some(upkeep::new_segment(day, builder, self.settings)?);
            }
            let Some(new) = &self.unsure else { return Ok(()) };
            open(&mut self.backend, &self.location)
                .await?
                .append(new, (&self.node, self.stored + 1))
                .await?;
            self.unsure = None;
            self.stored += 1;
        }
    }

    async fn tidy(&mut self, all_days: bool) -> anyhow::Result<()> {
        let (backend, now) =
            (open(&mut self.backend, &self.location).await?, system_time(&self.clock));
        match all_days {
            true => upkeep::tidy_all(backend, self.settings, now).await,
            false => upkeep::tidy(backend, Day::of(now).0, self.settings, now).await,
        }
    }
}

async fn open<'a>(
    backend: &'a mut Option<Backend>,
    location: &Location,
) -> anyhow::Result<&'a Backend> {
    Ok(match backend {
        Some(open) => open,
        None => backend.insert(location.open().await?),
    })
}

fn system_time(clock: &Clock) -> Time {
    let reading = clock.read();
    let mut time = reading.time;
    time.shift(reading.system_ahead);
    time
}
