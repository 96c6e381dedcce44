//! The Prometheus metrics that count calls.

use std::time::Duration;

use http::StatusCode;
use outpace_core::model::{Amount, Claim, ClockReading, Hint, Name};
use prometheus::{
    CounterVec, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

use super::cache::CacheMetrics;
use super::registry::{GaugeGuard, register};
use super::{CallRecord, LabelKind, Labels, Spending};

const SECONDS_BUCKETS: [f64; 13] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0];

/// Counts of what has happened. The gauges of the present state are read when they are scraped.
pub struct Metrics {
    pub registry: Registry,
    pub labels: Labels,
    pub cache: CacheMetrics,
    pub spending: Spending,
    in_flight: IntGaugeVec,
    requests: IntCounterVec,
    attempts: IntCounterVec,
    retries: IntCounterVec,
    throttles: IntCounterVec,
    spent: CounterVec,
    unenforced: IntCounterVec,
    queue_wait: HistogramVec,
    upstream: HistogramVec,
    reloads: IntCounterVec,
    reload_failed: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Metrics> {
        let registry = Registry::new_custom(Some("outpace".into()), None)?;
        let counter = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name, help, labels: &[&str]| {
            let options = HistogramOpts::new(name, help).buckets(SECONDS_BUCKETS.into());
            register(&registry, HistogramVec::new(options, labels))
        };
        let spent = Opts::new("spent_total", "Units spent, by limit and caller");
        let spent = CounterVec::new(spent, &["provider", "account", "caller", "limit"]);
        let failed = IntGauge::new("reload_failed", "1 while the policy on disk is not in force");
        let in_flight = Opts::new("in_flight", "Calls sent whose reply has not ended");
        Ok(Metrics {
            in_flight: register(&registry, IntGaugeVec::new(in_flight, &["provider", "account"]))?,
            requests: counter(
                "requests_total",
                "Calls, by how they ended",
                &["provider", "account", "caller", "route", "outcome"],
            )?,
            attempts: counter(
                "upstream_attempts_total",
                "Calls that providers received, by the status of their reply",
                &["provider", "account", "status"],
            )?,
            retries: counter("retries_total", "Calls sent again", &["provider", "account"])?,
            throttles: counter(
                "throttles_total",
                "Replies that said stop, by how Retry-After was read",
                &["provider", "account", "hint"],
            )?,
            spent: register(&registry, spent)?,
            unenforced: counter(
                "unenforced_total",
                "Calls that a limit with `enforce: false` would have held back",
                &["provider", "account", "limit"],
            )?,
            queue_wait: histogram("queue_wait_seconds", "Waiting, for each call", &["provider"])?,
            upstream: histogram("upstream_seconds", "Time to a reply's head", &["provider"])?,
            reloads: counter("reloads_total", "Reloads of the policy", &["result"])?,
            reload_failed: register(&registry, failed)?,
            labels: Labels::default(),
            spending: Spending::default(),
            cache: CacheMetrics::new(&registry)?,
            registry,
        })
    }

    pub fn call_ended(&self, call: &CallRecord) {
        let (provider, account) = self.provider_and_account(call);
        let labels = [provider, account, self.caller(call), &call.route, call.outcome.name()];
        self.requests.with_label_values(&labels).inc();
        if !provider.is_empty() {
            self.queue_wait.with_label_values(&[provider]).observe(call.waited.as_secs_f64());
        }
    }

    /// Counts a call as in flight, until the guard is dropped.
    pub fn track_in_flight(&self, call: &CallRecord) -> GaugeGuard {
        let (provider, account) = self.provider_and_account(call);
        GaugeGuard::new(self.in_flight.with_label_values(&[provider, account]))
    }

    /// `reply` is the status of the reply and how long its head took, if one came.
    pub fn attempted(&self, call: &CallRecord, reply: Option<(StatusCode, Duration)>) {
        let (provider, account) = self.provider_and_account(call);
        let status = reply.as_ref().map_or("none", |(status, _)| status.as_str());
        self.attempts.with_label_values(&[provider, account, status]).inc();
        if call.attempts > 1 {
            self.retries.with_label_values(&[provider, account]).inc();
        }
        if let Some((_, latency)) = reply {
            self.upstream.with_label_values(&[provider]).observe(latency.as_secs_f64());
        }
    }

    pub fn throttled(&self, call: &CallRecord, hint: Hint) {
        let (provider, account) = self.provider_and_account(call);
        self.throttles.with_label_values(&[provider, account, hint.name()]).inc();
    }

    pub fn spent(&self, call: &CallRecord, claim: &Claim, amount: Amount, now: ClockReading) {
        let (provider, account) = self.provider_and_account(call);
        let labels = [provider, account, self.caller(call), &claim.limit.name];
        self.spent.with_label_values(&labels).inc_by(amount.as_f64());
        self.spending.record(call, claim, amount, now);
    }

    pub fn unenforced(&self, call: &CallRecord, limit: &Name) {
        let (provider, account) = self.provider_and_account(call);
        self.unenforced.with_label_values(&[provider, account, limit]).inc();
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
