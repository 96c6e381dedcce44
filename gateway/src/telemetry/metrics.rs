//! The Prometheus metrics that count calls.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use http::StatusCode;
use outpace_core::model::{Amount, Claim, ClockReading, Hint, Name};
use outpace_usage::Measure;
use prometheus::{
    Counter, CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec,
    IntGauge, IntGaugeVec, Opts, Registry,
};

use super::cache::CacheMetrics;
use super::registry::{GaugeGuard, register};
use super::series::{Family, Room};
use super::{CallRecord, LabelKind, Labels, Shortfalls, Spending};

const SECONDS_BUCKETS: [f64; 13] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0];

/// A line for each bucket, and for `+Inf`, the sum and the count.
const HISTOGRAM_LINES: usize = SECONDS_BUCKETS.len() + 3;

/// Counts of what has happened. The gauges of the present state are read when they are scraped.
pub struct Metrics {
    pub registry: Registry,
    pub labels: Labels,
    pub cache: CacheMetrics,
    pub spending: Spending,
    pub shortfalls: Shortfalls,
    pub dropped_spans: IntCounter,
    room: Arc<Room>,
    in_flight: Family<IntGauge, 2>,
    requests: Family<IntCounter, 5>,
    attempts: Family<IntCounter, 3>,
    retries: Family<IntCounter, 2>,
    throttles: Family<IntCounter, 3>,
    spent: Family<Counter, 4>,
    used: Family<Counter, 4>,
    unenforced: Family<IntCounter, 3>,
    watched: Family<IntCounter, 4>,
    /// By provider. The series of `watched` may be merged or cleared, so they cannot give these.
    watched_calls: DashMap<Name, WatchedCalls>,
    ignored_statements: Family<IntCounter, 2>,
    queue_wait: Family<Histogram, 1>,
    upstream: Family<Histogram, 1>,
    reloads: IntCounterVec,
    reload_failed: IntGauge,
}

/// One provider's calls under `mode: watch`, with what enforcing would have done by reason.
#[derive(Clone, Default)]
pub struct WatchedCalls {
    pub calls: u64,
    pub waited: BTreeMap<&'static str, u64>,
    pub refused: BTreeMap<&'static str, u64>,
}

impl Metrics {
    pub fn new(max_lines: usize) -> prometheus::Result<Metrics> {
        let registry = Registry::new_custom(Some("outpace".into()), None)?;
        let room = Room::new(&registry, max_lines)?;
        let histogram = |name, help| {
            let options = HistogramOpts::new(name, help).buckets(SECONDS_BUCKETS.into());
            room.family(&registry, ["provider"], HISTOGRAM_LINES, |by| {
                HistogramVec::new(options, by)
            })
        };
        let reloads = Opts::new("reloads_total", "Reloads of the policy");
        let failed = IntGauge::new("reload_failed", "1 while the policy on disk is not in force");
        let dropped =
            IntCounter::new("spans_dropped_total", "Spans that the collector did not get");
        Ok(Metrics {
            dropped_spans: register(&registry, dropped)?,
            in_flight: room.family(&registry, ["provider", "account"], 1, |by| {
                IntGaugeVec::new(Opts::new("in_flight", "Calls sent whose reply has not ended"), by)
            })?,
            requests: room.counter(
                &registry,
                ("requests_total", "Calls, by how they ended"),
                ["provider", "account", "caller", "route", "outcome"],
            )?,
            used: room.family(&registry, ["provider", "account", "caller", "unit"], 1, |by| {
                CounterVec::new(Opts::new("used_total", "Tokens, money and other units used"), by)
            })?,
            attempts: room.counter(
                &registry,
                (
                    "upstream_attempts_total",
                    "Calls that providers received, by the status of their reply",
                ),
                ["provider", "account", "status"],
            )?,
            retries: room.counter(
                &registry,
                ("retries_total", "Calls sent again"),
                ["provider", "account"],
            )?,
            throttles: room.counter(
                &registry,
                ("throttles_total", "Replies that said stop, by how Retry-After was read"),
                ["provider", "account", "hint"],
            )?,
            spent: room.family(&registry, ["provider", "account", "caller", "limit"], 1, |by| {
                CounterVec::new(Opts::new("spent_total", "Units spent, by limit and caller"), by)
            })?,
            unenforced: room.counter(
                &registry,
                (
                    "unenforced_total",
                    "Calls that a limit which is not enforced would have held back",
                ),
                ["provider", "account", "limit"],
            )?,
            watched: room.counter(
                &registry,
                ("watched_total", "Calls under `mode: watch`, by what enforcing would have done"),
                ["provider", "account", "would_have", "reason"],
            )?,
            watched_calls: DashMap::new(),
            ignored_statements: room.counter(
                &registry,
                (
                    "stated_values_ignored_total",
                    "Replies that stated a limit's amount, window or refill as zero, negative, \
                     absurd or unreadable",
                ),
                ["provider", "limit"],
            )?,
            queue_wait: histogram("queue_wait_seconds", "Waiting, for each call")?,
            upstream: histogram("upstream_seconds", "Time to a reply's head")?,
            reloads: register(&registry, IntCounterVec::new(reloads, &["result"]))?,
            reload_failed: register(&registry, failed)?,
            labels: Labels::default(),
            spending: Spending::default(),
            shortfalls: Shortfalls::default(),
            cache: CacheMetrics::new(&registry, &room)?,
            room,
            registry,
        })
    }

    /// `max_lines` is `server.max_metric_lines`.
    pub fn set_max_lines(&self, max_lines: usize) {
        self.room.set_max_lines(max_lines);
    }

    pub fn call_ended(&self, call: &CallRecord) {
        let (provider, account) = self.provider_and_account(call);
        let labels = [provider, account, self.caller(call), &call.route, call.outcome.name()];
        self.requests.with(labels).inc();
        for (measure, amount) in call.all_used() {
            if let Measure::Unit(unit) = measure {
                self.used.with([provider, account, self.caller(call), unit]).inc_by(*amount);
            }
        }
        if !provider.is_empty() {
            self.queue_wait.with([provider]).observe(call.waited.as_secs_f64());
        }
    }

    /// Counts a call as in flight, until the guard is dropped.
    pub fn track_in_flight(&self, call: &CallRecord) -> GaugeGuard {
        let (provider, account) = self.provider_and_account(call);
        GaugeGuard::new(self.in_flight.with([provider, account]))
    }

    /// `reply` is the status of the reply and how long its head took, if one came.
    pub fn attempted(&self, call: &CallRecord, reply: Option<(StatusCode, Duration)>) {
        let (provider, account) = self.provider_and_account(call);
        let status = reply.as_ref().map_or("none", |(status, _)| status.as_str());
        self.attempts.with([provider, account, status]).inc();
        if call.attempts > 1 {
            self.retries.with([provider, account]).inc();
        }
        if let Some((_, latency)) = reply {
            self.upstream.with([provider]).observe(latency.as_secs_f64());
        }
    }

    pub fn throttled(&self, call: &CallRecord, hint: Hint) {
        let (provider, account) = self.provider_and_account(call);
        self.throttles.with([provider, account, hint.name()]).inc();
    }

    pub fn spent(&self, call: &CallRecord, claim: &Claim, amount: Amount, now: ClockReading) {
        let (provider, account) = self.provider_and_account(call);
        let labels = [provider, account, self.caller(call), &claim.limit.name];
        self.spent.with(labels).inc_by(amount.as_f64());
        self.spending.record(call, claim, amount, now);
    }

    pub fn unenforced(&self, call: &CallRecord, limit: &Name) {
        let (provider, account) = self.provider_and_account(call);
        self.unenforced.with([provider, account, limit]).inc();
    }

    pub fn watched(&self, call: &CallRecord) {
        let (provider, account) = self.provider_and_account(call);
        let (action, reason) =
            call.would_have.map_or(("sent", ""), |it| (it.action(), it.reason.name()));
        self.watched.with([provider, account, action, reason]).inc();
        let mut counts = self.watched_calls.entry(call.provider.clone()).or_default();
        counts.calls += 1;
        if let Some(would_have) = call.would_have {
            let by_reason =
                if would_have.refused { &mut counts.refused } else { &mut counts.waited };
            *by_reason.entry(reason).or_default() += 1;
        }
    }

    pub fn watched_calls(&self, provider: &Name) -> WatchedCalls {
        self.watched_calls.get(provider).map(|counts| counts.clone()).unwrap_or_default()
    }

    pub fn ignored_statement(&self, call: &CallRecord, limit: &Name) {
        self.ignored_statements.with([self.provider_and_account(call).0, limit]).inc();
    }

    pub fn reloaded(&self, succeeded: bool) {
        self.reloads.with_label_values(&[if succeeded { "ok" } else { "failed" }]).inc();
        self.reload_failed.set((!succeeded).into());
    }

    pub fn reload_failed(&self) -> bool {
        self.reload_failed.get() != 0
    }

    fn provider_and_account<'a>(&self, call: &'a CallRecord) -> (&'a str, &'a str) {
        (&call.provider, self.labels.bound(&call.provider, LabelKind::Account, &call.account))
    }

    fn caller<'a>(&self, call: &'a CallRecord) -> &'a str {
        self.labels.bound(&call.provider, LabelKind::Caller, &call.caller)
    }
}
