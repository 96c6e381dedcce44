//! The metrics of the present state, read afresh for each scrape.

use std::collections::HashMap;

use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, Opts, Registry};

use crate::budget::Gate;
use crate::model::{Label, Limit, Scope, Time};
use crate::policy::Provider;
use crate::proxy::Gateway;
use crate::telemetry::Dimension;

struct Gauges {
    capacity: GaugeVec,
    remaining: GaugeVec,
    reset: GaugeVec,
    in_flight: GaugeVec,
    queue_size: GaugeVec,
    queue_oldest: GaugeVec,
    paused: GaugeVec,
}

/// What the series of one scope shows.
#[derive(Clone, Copy)]
struct Level {
    capacity: f64,
    remaining: f64,
    observed: Option<f64>,
    reset: f64,
}

pub async fn gather(gateway: &Gateway) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::new_custom(Some("outpace".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let by_limit = ["provider", "account", "scope", "limit"];
    let gauges = Gauges {
        capacity: gauge("limit_capacity", "A limit's amount", &by_limit)?,
        remaining: gauge(
            "limit_remaining",
            "What is left of a limit, by our count or the provider's",
            &["provider", "account", "scope", "limit", "source"],
        )?,
        reset: gauge("limit_reset_seconds", "Until what is used now has come back", &by_limit)?,
        in_flight: gauge("in_flight", "Calls admitted and not ended", &["provider"])?,
        queue_size: gauge("queue_size", "Calls waiting", &["provider"])?,
        queue_oldest: gauge("queue_oldest_seconds", "The longest present wait", &["provider"])?,
        paused: gauge("paused_seconds", "Until a pause ends", &["provider", "account", "scope"])?,
    };
    let store = gateway.admission.store();
    let up = gauge("store_up", "0 while the store cannot be used", &[])?;
    up.with_label_values::<&str>(&[]).set(store.trouble().is_none().into());

    let policy = gateway.policy();
    for provider in &policy.providers {
        let (load, name) = (gateway.admission.load(&provider.name), [provider.name.as_str()]);
        gauges.in_flight.with_label_values(&name).set(load.in_flight as f64);
        gauges.queue_size.with_label_values(&name).set(load.waiting as f64);
        gauges.queue_oldest.with_label_values(&name).set(load.oldest.as_secs_f64());
        for limit in &provider.limits {
            gauges.read_limit(gateway, provider, limit).await;
        }
    }
    // A store that is down has no state to show; `store_up` says so.
    for (provider, scope, gate) in store.gates().await.unwrap_or_default() {
        let Some(provider) = policy.provider(&provider) else { continue };
        let (account, scope) = labels(gateway, provider, &scope);
        let gauge = gauges.paused.with_label_values(&[provider.name.as_str(), &account, &scope]);
        gauge.set(gauge.get().max(seconds_paused(&gate, store.now())));
    }
    Ok(registry.gather())
}

impl Gauges {
    /// Where several scopes share the label `other`, it shows the one with the least left.
    async fn read_limit(&self, gateway: &Gateway, provider: &Provider, declared: &Limit) {
        let store = gateway.admission.store();
        let mut levels = HashMap::new();
        let mut visit = |scope: &Scope, meter: &crate::budget::Meter| {
            let limit = provider.limit_for(&declared.name, scope).map_or(declared, |limit| limit);
            let (mut meter, now) = (meter.clone(), store.now());
            meter.advance(limit, now);
            let reading = meter.reading(limit, now);
            let level = Level {
                capacity: limit.capacity.as_f64(),
                remaining: (limit.capacity - reading.used).at_least_zero().as_f64(),
                observed: reading.observed.map(|(remaining, _)| remaining.as_f64()),
                reset: reading.reset.as_secs_f64(),
            };
            let shown = levels.entry(labels(gateway, provider, scope)).or_insert(level);
            if level.remaining < shown.remaining {
                *shown = level;
            }
        };
        let _ = store.meters(&provider.name, &declared.name, None, &mut visit).await;
        for ((account, scope), level) in levels {
            let labels = [provider.name.as_str(), &account, &scope, &declared.name];
            self.capacity.with_label_values(&labels).set(level.capacity);
            self.reset.with_label_values(&labels).set(level.reset);
            for (source, remaining) in
                [("estimated", Some(level.remaining)), ("observed", level.observed)]
            {
                if let Some(remaining) = remaining {
                    self.remaining
                        .with_label_values(&[&labels[..], &[source]].concat())
                        .set(remaining);
                }
            }
        }
    }
}

/// The `account` and `scope` labels.
fn labels(gateway: &Gateway, provider: &Provider, scope: &Scope) -> (String, String) {
    let bound = |dimension, text: &str, whole: &Scope| {
        let label = Label { text: text.into(), listed: provider.lists(whole) };
        gateway.metrics.labels.bound(&provider.name, dimension, &label).to_owned()
    };
    let account = scope.pairs().find(|(name, _)| *name == "account").map(|(_, account)| {
        bound(Dimension::Account, &account, &Scope::new([("account", &*account)]))
    });
    (account.unwrap_or_default(), bound(Dimension::Scope, scope.as_str(), scope))
}

fn seconds_paused(gate: &Gate, now: Time) -> f64 {
    let provider =
        gate.pause.as_ref().map(|pause| if pause.held { Time::NEVER } else { pause.until });
    match provider.max(gate.operator.as_ref().map(|pause| pause.until)) {
        Some(Time::NEVER) => f64::INFINITY,
        until => (until.unwrap_or(now) - now).as_secs_f64(),
    }
}
