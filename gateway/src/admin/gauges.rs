//! `/metrics`: the gateway's counters, and gauges of the present state that each scrape reads
//! afresh.
//!
//! A scrape has fewer lines than `server.max_metric_lines`. The counters take about half of those at
//! most. Outages, pauses, queues and backlogs may each take a third of what is left by then. Budgets
//! get the rest, and the zeros of empty queues fill any room after that.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use outpace_core::model::{Label, Name, Scope};
use outpace_core::policy::Policy;
use prometheus::core::Collector;
use prometheus::{IntCounter, TEXT_FORMAT, TextEncoder};

use super::api::{BudgetState, LimitKind, json_name};
use super::budget_series::{self, account_label, labels};
use super::forecast::Forecast;
use super::problem::Result;
use super::scrape::{Gauge, Scrape};
use super::state::{Admin, AdminState, off_thread};
use super::{calls, inventory, pauses, queues};
use crate::deferred;
use crate::proxy::Gateway;
use crate::telemetry::{LabelKind, OTHER};

/// Limits, each by its provider's name and its own.
type LimitNames = HashSet<(Name, Name)>;

/// A queue's provider and account.
type QueueLabels = [Name; 2];

pub async fn metrics(State(admin): AdminState) -> Result<Response> {
    off_thread(admin, async |admin| {
        let (gateway, policy) = (&admin.gateway, &admin.gateway.policy());
        let mut scrape = Scrape::new(counters(gateway)?, policy.server.max_metric_lines);
        outages(&mut scrape, gateway, policy);
        let has_pauses = paused(&mut scrape, gateway, policy).await.is_ok();
        let shown_queues = waiting(&mut scrape, gateway, policy);
        let has_backlogs = backlogs(&mut scrape, admin).await.is_ok();
        let shown_limits = budgets(&mut scrape, admin).await.ok();
        // A store that is down has no state to show, and `store_up` says so.
        let was_read = has_pauses && has_backlogs && shown_limits.is_some();
        limit_info(&mut scrape, policy, &shown_limits.unwrap_or_default());
        empty_queues(&mut scrape, gateway, policy, &shown_queues);
        node(&mut scrape, gateway, was_read);
        Ok(([(CONTENT_TYPE, TEXT_FORMAT)], scrape.finish()).into_response())
    })
    .await
}

fn counters(gateway: &Gateway) -> prometheus::Result<String> {
    let cache = &gateway.cache.local;
    let mut counts =
        vec![("evictions", "Replies dropped to make room", cache.memory.usage().evictions)];
    if let Some(disk) = &cache.disk {
        counts.push(("disk_reads", "Replies read from the disk", disk.state.reads.load(Relaxed)));
        counts.push((
            "disk_errors",
            "Errors that emptied the disk cache",
            disk.state.errors.load(Relaxed),
        ));
    }
    let mut families = gateway.metrics.registry.gather();
    for (name, help, count) in counts {
        let counter = IntCounter::new(format!("outpace_cache_{name}_total"), help)?;
        counter.inc_by(count);
        families.extend(counter.collect());
    }
    TextEncoder::new().encode_to_string(&families)
}

fn node(scrape: &mut Scrape, gateway: &Gateway, was_store_read: bool) {
    let (store, cache) = (gateway.admission.store(), gateway.cache.local.memory.usage());
    let mut set = |name, help, value: f64| scrape.set((name, help), &[], value);
    let is_up = was_store_read && store.trouble().is_none();
    set("store_up", "0 while the store cannot be used", is_up.into());
    if let Some(peers) = store.peers() {
        set("store_nodes", "Nodes that share the store", peers.nodes as f64);
        set("store_policies", "Different policies among those nodes", peers.policies as f64);
        set("store_secrets", "Different secrets among those nodes", peers.secrets as f64);
    }
    set("cache_size_bytes", "Memory that the cache holds", cache.bytes as f64);
    set("cache_capacity_bytes", "The policy's cache_size", cache.capacity as f64);
    set("cache_entries", "Replies stored", cache.entries as f64);
    if let Some(disk) = &gateway.cache.local.disk {
        set(
            "cache_disk_size_bytes",
            "Disk space that the cache's replies take",
            disk.state.size.load(Relaxed) as f64,
        );
        set("cache_disk_capacity_bytes", "The policy's cache_disk", disk.state.capacity as f64);
    }
}

fn outages(scrape: &mut Scrape, gateway: &Gateway, policy: &Policy) {
    const DOWN: Gauge = ("provider_down", "Hosts that this node's breaker takes to be down");
    let guarded = policy.providers.iter().filter(|provider| provider.breaker.is_some());
    let mut down: BTreeMap<_, _> =
        guarded.map(|it| ([it.name.clone(), Name::default()], 0.0)).collect();
    for (host, _) in gateway.breakers.outages(policy, gateway.clock.now()) {
        let label = Label { text: host.origin.host_and_port().into(), listed: host.is_named };
        let label = gateway.metrics.labels.bound(&host.provider, LabelKind::Host, &label).into();
        *down.entry([host.provider, label]).or_default() += 1.0;
    }
    for ([provider, host], hosts) in greatest(scrape, "outages", down) {
        scrape.set(DOWN, &[("host", &host), ("provider", &provider)], hosts);
    }
}

async fn paused(scrape: &mut Scrape, gateway: &Gateway, policy: &Policy) -> Result<()> {
    const PAUSED: Gauge = ("paused_seconds", "Until a pause ends; +Inf until resumed");
    let whole = |provider: &Name| ([provider.clone(), Name::default(), Name::default()], 0.0_f64);
    let mut paused: BTreeMap<_, _> = policy.providers.iter().map(|it| whole(&it.name)).collect();
    for pause in pauses::all(gateway).await? {
        let Some(provider) = policy.provider(&pause.provider) else { continue };
        let [account, scope] = labels(gateway, provider, &Scope::from_stored(&pause.scope));
        let longest = paused.entry([provider.name.clone(), account, scope]).or_default();
        if pause.stops_calls() && !pause.watched {
            *longest = longest.max(pause.remaining_seconds.unwrap_or(f64::INFINITY));
        }
    }
    for ([provider, account, scope], seconds) in greatest(scrape, "pauses", paused) {
        let labels = [("account", &*account), ("provider", &provider), ("scope", &scope)];
        scrape.set(PAUSED, &labels, seconds);
    }
    Ok(())
}

/// The series with the greatest values that fit in a third of the room.
fn greatest<L>(scrape: &mut Scrape, kind: &'static str, series: BTreeMap<L, f64>) -> Vec<(L, f64)> {
    let mut series = Vec::from_iter(series);
    series.sort_by(|a, b| b.1.total_cmp(&a.1));
    scrape.fit(kind, &mut series, 1, scrape.room() / 3);
    series
}

/// Shows the queues in which calls wait, and each provider's `other`. Returns all that it dealt with.
fn waiting(scrape: &mut Scrape, gateway: &Gateway, policy: &Policy) -> HashSet<QueueLabels> {
    let mut all = BTreeMap::<QueueLabels, (usize, f64)>::new();
    let add =
        |queue: &mut (usize, f64), (size, oldest)| *queue = (queue.0 + size, queue.1.max(oldest));
    for provider in &policy.providers {
        all.entry([provider.name.clone(), OTHER.into()]).or_default();
        for waiting in gateway.admission.waiting(&provider.partition) {
            let account = account_label(gateway, provider, &queues::account(provider, &waiting));
            let queue = all.entry([provider.name.clone(), account]).or_default();
            add(queue, (waiting.count, waiting.oldest.as_secs_f64()));
        }
    }
    let (dealt_with, lines) = (all.keys().cloned().collect(), scrape.room() / 3);

    // The shortest queues go into their provider's `other`, so that the sum of the sizes stays right.
    let own = all.iter().filter(|([_, account], _)| account != OTHER);
    let mut own: Vec<_> = own.map(|(labels, (size, _))| (*size, labels.clone())).collect();
    own.sort();
    own.truncate(all.len().saturating_sub(lines / 2));
    scrape.leave_out("queues", own.len());
    for (_, labels) in own {
        let queue = all.remove(&labels).unwrap_or_default();
        add(all.entry([labels[0].clone(), OTHER.into()]).or_default(), queue);
    }

    let mut all = Vec::from_iter(all);
    all.sort_by_key(|(_, (size, _))| Reverse(*size));
    scrape.fit("queues", &mut all, 2, lines);
    all.iter().for_each(|(labels, queue)| set_queue(scrape, labels, *queue));
    dealt_with
}

/// Shows 0 for an account whose queue is empty, so that its series has no gap.
fn empty_queues(
    scrape: &mut Scrape,
    gateway: &Gateway,
    policy: &Policy,
    shown: &HashSet<QueueLabels>,
) {
    let mut left_out = 0;
    for provider in &policy.providers {
        let mut unlisted = gateway.metrics.labels.admitted(&provider.name, LabelKind::Account);
        unlisted.retain(|account| provider.named_accounts.binary_search(account).is_err());
        for account in unlisted.iter().chain(&provider.named_accounts) {
            let labels = [provider.name.clone(), account.clone()];
            match shown.contains(&labels) {
                true => {}
                false if scrape.room() >= 2 => set_queue(scrape, &labels, (0, 0.0)),
                false => left_out += 1,
            }
        }
    }
    scrape.leave_out("queues", left_out);
}

fn set_queue(scrape: &mut Scrape, [provider, account]: &QueueLabels, (size, oldest): (usize, f64)) {
    let labels = [("account", account.as_str()), ("provider", provider)];
    scrape.set(("queue_size", "Calls waiting"), &labels, size as f64);
    scrape.set(("queue_oldest_seconds", "The longest present wait"), &labels, oldest);
}

async fn backlogs(scrape: &mut Scrape, admin: &Admin) -> Result<()> {
    const CALLS: Gauge = ("deferred_calls", "Deferred calls that are stored");
    let mut rows = calls::backlogs(admin).await?;
    rows.sort_by_key(|row| Reverse((row.review, row.waiting)));
    scrape.fit("backlogs", &mut rows, deferred::State::ALL.len() + 5, scrape.room() / 3);
    for row in rows {
        let provider = ("provider", row.provider.as_str());
        for (state, count) in deferred::State::ALL.into_iter().zip(row.by_state) {
            scrape.set(CALLS, &[provider, ("state", state.name())], count as f64);
        }
        let part = |used: u64, cap: Option<u64>| cap.map_or(0.0, |cap| used as f64 / cap as f64);
        let full = part(row.waiting + row.running, row.max_calls)
            .max(part(row.size_bytes, row.max_size_bytes));
        let drain = row.drain_seconds.unwrap_or(f64::INFINITY);
        let mut set = |name, help, value| scrape.set((name, help), &[provider], value);
        set("deferred_review", "Deferred calls that need a person", row.review as f64);
        set("deferred_oldest_seconds", "The age of the oldest waiting call", row.oldest_seconds);
        set("deferred_drain_seconds", "Until all have gone; +Inf until resumed", drain);
        set("deferred_size_bytes", "What stored calls and replies take", row.size_bytes as f64);
        set("deferred_full_ratio", "The part used of the nearer cap", full);
    }
    Ok(())
}

/// Returns the limits of the budgets that it showed.
async fn budgets(scrape: &mut Scrape, admin: &Admin) -> Result<LimitNames> {
    const CAPACITY: Gauge = ("limit_capacity", "A limit's amount");
    const REMAINING: Gauge =
        ("limit_remaining", "What is left of a limit, by our count or the provider's");
    const RESET: Gauge =
        ("limit_reset_seconds", "Until what is used has come back, by the count that leaves less");
    const ORIGIN: Gauge =
        ("limit_origin", "1, with a label that says where a learned amount came from");
    const RUNS_OUT: Gauge =
        ("limit_runs_out_seconds", "Until a budget that is running out is spent; 0 once it is");
    let gateway = &admin.gateway;
    let inventory = admin.inventory.get(gateway, &admin.recent).await?;
    // Alerts need the `limit_info` of each budget's limit. A budget has at least three lines, so a
    // quarter of the room is always enough for those.
    let lines = scrape.room() - inventory.limits.len().min(scrape.room().div_ceil(4));
    // The most urgent budgets come first, so they get the lines that are kept for forecasts.
    let mut forecasts = lines / 20;
    let (chosen, left_out) = budget_series::choose(gateway, &inventory, lines - forecasts);
    let budgets: Vec<_> =
        chosen.iter().map(|it| (&inventory.limits[it.limit], &it.scope)).collect();
    let readings = inventory::read(gateway, &budgets).await?;
    scrape.leave_out("budgets", left_out);

    let mut shown = LimitNames::new();
    for (series, budget) in chosen.iter().zip(readings) {
        let (group, [account, scope]) = (&inventory.limits[series.limit], &series.labels);
        let (provider, limit) = (&group.provider.name, &group.declared.name);
        shown.insert((provider.clone(), limit.clone()));
        let labels = |source| -> [(&str, &str); 5] {
            [
                ("account", account),
                ("limit", limit),
                ("provider", provider),
                ("scope", scope),
                ("source", source),
            ]
        };
        let ours = labels("estimated");
        if budget.limit.auto.is_some() {
            let origin =
                [ours[0], ours[1], ("origin", budget.limit.origin.name()), ours[2], ours[3]];
            scrape.set(ORIGIN, &origin, 1.0);
        }
        if budget.limit.is_open() {
            continue;
        }
        scrape.set(CAPACITY, &ours[..4], budget.limit.capacity.as_f64());
        scrape.set(RESET, &ours[..4], budget.remaining().1.as_secs_f64());
        scrape.set(REMAINING, &ours, budget.remaining_by_our_count().as_f64());
        if let Forecast {
            state: BudgetState::Spent | BudgetState::RunningOut,
            lasts: Some(lasts),
            ..
        } = budget.forecast()
            && forecasts > 0
        {
            forecasts -= 1;
            scrape.set(RUNS_OUT, &ours[..4], lasts);
        }
        if let Some((left, _)) = budget.meter.observed {
            scrape.set(REMAINING, &labels("observed"), left.as_f64());
        }
    }
    Ok(shown)
}

fn limit_info(scrape: &mut Scrape, policy: &Policy, first: &LimitNames) {
    let limits =
        policy.limit_owners().flat_map(|it| it.limits.iter().map(move |limit| (&it.name, limit)));
    let mut limits: Vec<_> = limits.collect();
    limits.sort_by_cached_key(|(provider, limit)| {
        !first.contains(&((*provider).clone(), limit.name.clone()))
    });
    scrape.fit("limits", &mut limits, 1, scrape.room());
    for (provider, limit) in limits {
        let (kind, own) = (json_name(LimitKind::of(limit)), limit.own_budget.to_string());
        let labels = [
            ("kind", kind.as_str()),
            ("limit", &limit.name),
            ("origin", limit.origin.name()),
            ("own_budget", &own),
            ("provider", provider),
            ("unit", limit.unit.name()),
        ];
        scrape.set(("limit_info", "1, with labels that say what a limit is"), &labels, 1.0);
    }
}
