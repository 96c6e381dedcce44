//! `/metrics`, with the gauges of the present state, which are read for each scrape.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus::{GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use serde_json::json;

use super::api::Cause;
use super::census::Sheet;
use super::{Admin, Problem, Shared, budgets, cache, calls, off_thread, pauses, queues};
use crate::deferred;
use crate::proxy::Gateway;
use crate::telemetry::{Dimension, OTHER};
use outpace_core::model::{Label, Name, Scope};
use outpace_core::policy::{ANY, Provider};

/// The `account` and `scope` labels, and the scope that is shown under them.
pub type Series = ([Name; 2], Scope);

struct Gauges(Registry);

pub async fn metrics(State(admin): Shared) -> Result<Response, Problem> {
    off_thread(admin, async |admin| {
        let gateway = &admin.gateway;
        let gauges = Gauges(Registry::new_custom(Some("outpace".into()), None)?);
        gauges.terms(gateway)?;
        gauges.queues(gateway)?;
        // A store that is down has no state to show, and `store_up` says so.
        let was_read = gauges.limits(admin).await.is_ok() && gauges.pauses(gateway).await.is_ok();
        let was_read = gauges.backlogs(gateway).await.is_ok() && was_read;
        let is_up = was_read && gateway.admission.store().trouble().is_none();
        let up = gauges.add("store_up", "0 while the store cannot be used", &[])?;
        up.with_label_values::<&str>(&[]).set(is_up.into());
        gauges.peers(gateway)?;

        let mut families = gateway.metrics.registry.gather();
        families.extend(gauges.0.gather());
        families.extend(cache::gather(&gateway.cache)?);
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

    fn terms(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let by = ["provider", "limit", "kind", "unit", "own_budget"];
        let info = self.add("limit_info", "1, with labels that say what a limit is", &by)?;
        for provider in &gateway.policy().providers {
            for limit in &provider.limits {
                let (kind, own) = (json!(budgets::kind(limit)), limit.own_budget.to_string());
                let kind = kind.as_str().unwrap_or_default();
                let labels = [provider.name.as_str(), &limit.name, kind, limit.unit.name(), &own];
                info.with_label_values(&labels).set(1.0);
            }
        }
        Ok(())
    }

    fn peers(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let Some(peers) = gateway.admission.store().peers() else { return Ok(()) };
        for (name, help, count) in [
            ("store_nodes", "Nodes that share the store", peers.nodes),
            ("store_policies", "Different policies among those nodes", peers.policies),
            ("store_secrets", "Different secrets among those nodes", peers.secrets),
        ] {
            self.add(name, help, &[])?.with_label_values::<&str>(&[]).set(count as f64);
        }
        Ok(())
    }

    fn queues(&self, gateway: &Gateway) -> prometheus::Result<()> {
        let by = ["provider", "account"];
        let size = self.add("queue_size", "Calls waiting", &by)?;
        let oldest = self.add("queue_oldest_seconds", "The longest present wait", &by)?;
        for provider in &gateway.policy().providers {
            // An empty queue is a zero, not a gap.
            let unlisted = gateway.metrics.labels.admitted(&provider.name, Dimension::Account);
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

    async fn limits(&self, admin: &Admin) -> Result<(), Problem> {
        let by = ["provider", "account", "scope", "limit", "source"];
        let capacity = self.add("limit_capacity", "A limit's amount", &by[..4])?;
        let help = "What is left of a limit, by our count or the provider's";
        let remaining = self.add("limit_remaining", help, &by)?;
        let help = "Until what is used has come back, by the count that leaves less";
        let reset = self.add("limit_reset_seconds", help, &by[..4])?;

        let gateway = &admin.gateway;
        let census = admin.counter.census(gateway).await?;
        let choose = || census.sheets.iter().map(|sheet| series(gateway, sheet)).collect();
        for (sheet, series) in census.sheets.iter().zip(census.series.get_or_init(choose)) {
            let scopes: Vec<_> = series.iter().map(|(_, scope)| scope.clone()).collect();
            let levels = sheet.read(gateway, &scopes).await?;
            for (([account, scope], _), level) in series.iter().zip(levels) {
                let (provider, limit) = (&sheet.provider.name, &sheet.declared.name);
                let labels = |source| [provider.as_str(), account, scope, limit, source];
                let ours = labels("estimated");
                capacity.with_label_values(&ours[..4]).set(level.limit.capacity.as_f64());
                reset.with_label_values(&ours[..4]).set(level.binding().1.as_secs_f64());
                remaining.with_label_values(&ours).set(level.estimated().as_f64());
                if let Some((left, _)) = level.reading.observed {
                    remaining.with_label_values(&labels("observed")).set(left.as_f64());
                }
            }
        }
        Ok(())
    }

    async fn backlogs(&self, gateway: &Arc<Gateway>) -> Result<(), Problem> {
        let by = ["provider", "state"];
        let calls = self.add("deferred_calls", "Deferred calls that are stored", &by)?;
        let gauge = |name, help| self.add(name, help, &by[..1]);
        let review = gauge("deferred_review", "Deferred calls that need a person")?;
        let oldest = gauge("deferred_oldest_seconds", "The age of the oldest waiting call")?;
        let drain = gauge("deferred_drain_seconds", "Until all have gone; +Inf until resumed")?;
        let size = gauge("deferred_size_bytes", "What stored calls and replies take")?;
        let full = gauge("deferred_full_ratio", "The part used of the nearer cap")?;
        for row in calls::backlogs(gateway).await? {
            let counts = [
                row.waiting,
                row.running,
                row.done,
                row.failed,
                row.expired,
                row.superseded,
                row.cancelled,
                row.unknown,
            ];
            for (state, count) in deferred::State::ALL.into_iter().zip(counts) {
                calls.with_label_values(&[&row.provider, state.name()]).set(count as f64);
            }
            let part =
                |used: u64, cap: Option<u64>| cap.map_or(0.0, |cap| used as f64 / cap as f64);
            let of_calls = part(row.waiting + row.running, row.max_calls);
            for (gauge, value) in [
                (&review, row.review as f64),
                (&oldest, row.oldest_seconds),
                (&drain, row.drain_seconds.unwrap_or(f64::INFINITY)),
                (&size, row.size_bytes as f64),
                (&full, of_calls.max(part(row.size_bytes, row.max_size_bytes))),
            ] {
                gauge.with_label_values(&[&row.provider]).set(value);
            }
        }
        Ok(())
    }

    async fn pauses(&self, gateway: &Gateway) -> Result<(), Problem> {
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
            if pause.cause != Cause::Recovering {
                gauge.set(gauge.get().max(pause.remaining_seconds.unwrap_or(f64::INFINITY)));
            }
        }
        Ok(())
    }
}

/// Of the scopes that share their labels, the worst is shown.
fn series(gateway: &Gateway, sheet: &Sheet) -> Vec<Series> {
    let mut fullest = HashMap::new();
    for row in &sheet.scopes {
        let shown = fullest.entry(labels(gateway, &sheet.provider, &row.0)).or_insert(row);
        if (row.1, &row.0) > (shown.1, &shown.0) {
            *shown = row;
        }
    }
    fullest.into_iter().map(|(labels, (scope, _))| (labels, scope.clone())).collect()
}

fn labels(gateway: &Gateway, provider: &Provider, scope: &Scope) -> [Name; 2] {
    let account = scope.account().map(|account| account_label(gateway, provider, &account));
    let account = account.unwrap_or_default();
    if account == OTHER || scope.pairs().any(|(_, value)| value == ANY) {
        return [account, OTHER.into()];
    }
    let is_bounded = scope.pairs().all(|(name, _)| name == "account") || provider.lists(scope);
    let label = Label { text: scope.as_str().into(), listed: is_bounded };
    [account, gateway.metrics.labels.bound(&provider.name, Dimension::Scope, &label).into()]
}

fn account_label(gateway: &Gateway, provider: &Provider, account: &str) -> Name {
    if account == ANY {
        return OTHER.into();
    }
    let listed = provider.lists(&Scope::new([("account", account)]));
    let label = Label { text: account.into(), listed };
    gateway.metrics.labels.bound(&provider.name, Dimension::Account, &label).into()
}
