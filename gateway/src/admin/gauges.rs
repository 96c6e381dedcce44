//! `/metrics`: the gateway's counters, and gauges of the present state that each scrape reads
//! afresh.

use std::collections::HashMap;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use outpace_core::model::{Label, Name, Scope};
use outpace_core::policy::{ANY, Provider};
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TEXT_FORMAT, TextEncoder};

use super::api::{LimitKind, json_name};
use super::inventory::{LimitScopes, Series};
use super::problem::Result;
use super::state::{Admin, AdminState, off_thread};
use super::{calls, pauses, queues};
use crate::deferred;
use crate::proxy::Gateway;
use crate::telemetry::{LabelKind, OTHER};

struct Gauges(Registry);

pub async fn metrics(State(admin): AdminState) -> Result<Response> {
    off_thread(admin, async |admin| {
        let gateway = &admin.gateway;
        let gauges = Gauges(Registry::new_custom(Some("outpace".into()), None)?);
        gauges.limit_info(gateway)?;
        gauges.queues(gateway)?;
        // A store that is down has no state to show, and `store_up` says so.
        let was_read = gauges.limits(admin).await.is_ok() && gauges.pauses(gateway).await.is_ok();
        let was_read = gauges.backlogs(admin).await.is_ok() && was_read;
        let is_up = was_read && gateway.admission.store().trouble().is_none();
        gauges.set("store_up", "0 while the store cannot be used", is_up.into())?;
        gauges.peers(gateway)?;

        let mut families = gateway.metrics.registry.gather();
        families.extend(gauges.0.gather());
        families.extend(cache_metrics(gateway)?.gather());
        let text = TextEncoder::new().encode_to_string(&families)?;
        Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response())
    })
    .await
}

impl Gauges {
    fn add(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    /// Adds a gauge that has no labels.
    fn set(&self, name: &str, help: &str, value: f64) -> prometheus::Result<()> {
        self.add(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    }

    fn limit_info(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let by = ["provider", "limit", "kind", "unit", "own_budget"];
        let info = self.add("limit_info", "1, with labels that say what a limit is", &by)?;
        for provider in &gateway.policy().providers {
            for limit in &provider.limits {
                let (kind, own) = (json_name(LimitKind::of(limit)), limit.own_budget.to_string());

                let labels = [&*provider.name, &limit.name, &kind, limit.unit.name(), &own];
                info.with_label_values(&labels).set(1.0);
            }
        }
        Ok(())
    }

    fn peers(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let Some(peers) = gateway.admission.store().peers() else { return Ok(()) };
        self.set("store_nodes", "Nodes that share the store", peers.nodes as f64)?;
        self.set("store_policies", "Different policies among those nodes", peers.policies as f64)?;
        self.set("store_secrets", "Different secrets among those nodes", peers.secrets as f64)
    }

    fn queues(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let by = ["provider", "account"];
        let size = self.add("queue_size", "Calls waiting", &by)?;
        let oldest = self.add("queue_oldest_seconds", "The longest present wait", &by)?;
        for provider in &gateway.policy().providers {
            // Export 0 for an empty queue, so that its series has no gap.
            let unlisted = gateway.metrics.labels.admitted(&provider.name, LabelKind::Account);
            let mut accounts = provider.named_accounts();
            accounts.extend(unlisted.iter().map(Name::as_str));
            for account in accounts.into_iter().chain([OTHER]) {
                size.with_label_values(&[&provider.name, account]).set(0.0);
                oldest.with_label_values(&[&provider.name, account]).set(0.0);
            }
            for waiting in gateway.admission.waiting(&provider.partition) {
                let account = account_label(gateway, provider, &queues::account(&waiting));
                let labels = [&provider.name, &account];
                size.with_label_values(&labels).add(waiting.count as f64);
                let oldest = oldest.with_label_values(&labels);
                oldest.set(oldest.get().max(waiting.oldest.as_secs_f64()));
            }
        }
        Ok(())
    }

    async fn limits(&self, admin: &Admin) -> Result<()> {
        let by = ["provider", "account", "scope", "limit", "source"];
        let capacity = self.add("limit_capacity", "A limit's amount", &by[..4])?;
        let help = "What is left of a limit, by our count or the provider's";
        let remaining = self.add("limit_remaining", help, &by)?;
        let help = "Until what is used has come back, by the count that leaves less";
        let reset = self.add("limit_reset_seconds", help, &by[..4])?;

        let gateway = &admin.gateway;
        let inventory = admin.inventory.get(gateway).await?;
        let choose = || inventory.limits.iter().map(|group| series(gateway, group)).collect();
        for (group, series) in inventory.limits.iter().zip(inventory.series.get_or_init(choose)) {
            let scopes: Vec<_> = series.iter().map(|(_, scope)| scope.clone()).collect();
            let readings = group.read(gateway, &scopes).await?;
            for (([account, scope], _), budget) in series.iter().zip(readings) {
                let (provider, limit) = (&group.provider.name, &group.declared.name);
                let labels = |source| [provider.as_str(), account, scope, limit, source];
                let ours = labels("estimated");
                capacity.with_label_values(&ours[..4]).set(budget.limit.capacity.as_f64());
                reset.with_label_values(&ours[..4]).set(budget.remaining().1.as_secs_f64());
                remaining.with_label_values(&ours).set(budget.remaining_by_our_count().as_f64());
                if let Some((left, _)) = budget.meter.observed {
                    remaining.with_label_values(&labels("observed")).set(left.as_f64());
                }
            }
        }
        Ok(())
    }

    async fn backlogs(&self, admin: &Admin) -> Result<()> {
        let by = ["provider", "state"];
        let calls = self.add("deferred_calls", "Deferred calls that are stored", &by)?;
        let gauge = |name, help| self.add(name, help, &by[..1]);
        let review = gauge("deferred_review", "Deferred calls that need a person")?;
        let oldest = gauge("deferred_oldest_seconds", "The age of the oldest waiting call")?;
        let drain = gauge("deferred_drain_seconds", "Until all have gone; +Inf until resumed")?;
        let size = gauge("deferred_size_bytes", "What stored calls and replies take")?;
        let full = gauge("deferred_full_ratio", "The part used of the nearer cap")?;
        for row in calls::backlogs(admin).await? {
            for (state, count) in deferred::State::ALL.into_iter().zip(row.by_state) {
                calls.with_label_values(&[&row.provider, state.name()]).set(count as f64);
            }
            let part =
                |used: u64, cap: Option<u64>| cap.map_or(0.0, |cap| used as f64 / cap as f64);
            let of_calls = part(row.waiting + row.running, row.max_calls);
            let set =
                |gauge: &GaugeVec, value| gauge.with_label_values(&[&row.provider]).set(value);
            set(&review, row.review as f64);
            set(&oldest, row.oldest_seconds);
            set(&drain, row.drain_seconds.unwrap_or(f64::INFINITY));
            set(&size, row.size_bytes as f64);
            set(&full, of_calls.max(part(row.size_bytes, row.max_size_bytes)));
        }
        Ok(())
    }

    async fn pauses(&self, gateway: &Gateway) -> Result<()> {
        let by = ["provider", "account", "scope"];
        let paused = self.add("paused_seconds", "Until a pause ends; +Inf until resumed", &by)?;
        let policy = gateway.policy();
        for provider in &policy.providers {
            paused.with_label_values(&[&provider.name, "", ""]).set(0.0);
        }
        for pause in pauses::all(gateway).await? {
            let Some(provider) = policy.provider(&pause.provider) else { continue };
            let [account, scope] = labels(gateway, provider, &Scope::from_stored(&pause.scope));
            let gauge = paused.with_label_values(&[&provider.name, &account, &scope]);
            if pause.stops_calls() {
                gauge.set(gauge.get().max(pause.remaining_seconds.unwrap_or(f64::INFINITY)));
            }
        }
        Ok(())
    }
}

fn cache_metrics(gateway: &Gateway) -> prometheus::Result<Registry> {
    let gauges = Gauges(Registry::new_custom(Some("outpace_cache".into()), None)?);
    let usage = gateway.cache.usage();
    gauges.set("size_bytes", "Memory that the cache holds", usage.bytes as f64)?;
    gauges.set("capacity_bytes", "The policy's cache_size", usage.capacity as f64)?;
    gauges.set("entries", "Replies stored", usage.entries as f64)?;
    let evictions = IntCounter::new("evictions_total", "Replies dropped to make room")?;
    evictions.inc_by(usage.evictions);
    gauges.0.register(Box::new(evictions))?;
    Ok(gauges.0)
}

/// Chooses the scopes to show. Labels are bounded, so several scopes may share theirs. The most
/// urgent of those is shown.
fn series(gateway: &Gateway, group: &LimitScopes) -> Vec<Series> {
    let mut fullest = HashMap::new();
    for row in &group.scopes {
        let shown = fullest.entry(labels(gateway, &group.provider, &row.0)).or_insert(row);
        if (row.1, &row.0) > (shown.1, &shown.0) {
            *shown = row;
        }
    }
    fullest.into_iter().map(|(labels, (scope, _))| (labels, scope.clone())).collect()
}

/// The `account` and `scope` labels of a scope. Values beyond a label's bound become `other`.
fn labels(gateway: &Gateway, provider: &Provider, scope: &Scope) -> [Name; 2] {
    let account = scope.account().map(|account| account_label(gateway, provider, &account));
    let account = account.unwrap_or_default();
    if account == OTHER || scope.pairs().any(|(_, value)| value == ANY) {
        return [account, OTHER.into()];
    }
    let is_bounded = scope.pairs().all(|(name, _)| name == "account") || provider.lists(scope);
    let label = Label { text: scope.as_str().into(), listed: is_bounded };
    [account, gateway.metrics.labels.bound(&provider.name, LabelKind::Scope, &label).into()]
}

fn account_label(gateway: &Gateway, provider: &Provider, account: &str) -> Name {
    if account == ANY {
        return OTHER.into();
    }
    let listed = provider.lists(&Scope::new([("account", account)]));
    let label = Label { text: account.into(), listed };
    gateway.metrics.labels.bound(&provider.name, LabelKind::Account, &label).into()
}
