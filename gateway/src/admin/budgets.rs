//! The lists of budgets, each with its forecast, and of the callers that spend them.

use std::time::Duration;

use outpace_core::model::{Amount, Kind, Limit, Scope, Time};
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Budget, Budgets, CallerSpend, LimitKind, Recent, Spender, Spenders};
use super::forecast::forecast;
use super::inventory::{self, BudgetReading, LimitScopes};
use super::paging::{ListQuery, NoOptions, descending};
use super::problem::Result;
use super::state::Admin;
use super::unspent::{self, sort_key};
use crate::proxy::Gateway;
use crate::telemetry::SpendHistory;

#[derive(Deserialize, JsonSchema)]
pub struct BudgetOptions {
    /// By `name` unless given. `fullest` begins with those that are spent or running out. Only
    /// `name` holds still from one page to the next.
    order: Option<SortOrder>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum SortOrder {
    Name,
    Fullest,
}

pub async fn list(admin: &Admin, query: ListQuery, options: BudgetOptions) -> Result<Budgets> {
    let gateway = &admin.gateway;
    let filter = query.filter(&gateway.policy())?;
    let inventory = admin.inventory.get(gateway, &admin.recent).await?;
    let weight = f64::from(options.order == Some(SortOrder::Fullest));
    let rows = inventory.limits.iter().flat_map(|group| {
        group.scopes.iter().map(move |(scope, urgency)| (group, scope, f64::from(*urgency)))
    });
    let rows = rows.filter(|(group, scope, _)| {
        filter.matches(&group.provider.name, &[&group.declared.name, scope.as_str()])
    });
    let after = query.after()?;
    let after = after.as_ref().map(|(rank, names)| (*rank, names.each_ref().map(String::as_str)));
    // One more than a page, which shows whether there is a next one.
    let unspent = unspent::find(&inventory, &filter, after, query.limit() + 1);
    let rows = rows.chain(unspent.rows.iter().map(|(group, scope)| (*group, scope, 0.0)));
    let (page, mut page_info) = query.page(rows, |(group, scope, urgency)| {
        sort_key(descending(urgency * weight), group, scope)
    })?;
    page_info.total += unspent.total - unspent.rows.len();

    let page: Vec<_> = page.into_iter().map(|(group, scope, _)| (group, scope)).collect();
    let readings = page.iter().zip(inventory::read(gateway, &page).await?);
    let budgets = readings.map(|((group, scope), budget)| to_api(gateway, group, scope, &budget));
    Ok(Budgets { budgets: budgets.collect(), page_info })
}

pub async fn spenders(admin: &Admin, query: ListQuery, _: NoOptions) -> Result<Spenders> {
    let (policy, now) = (admin.gateway.policy(), admin.gateway.clock.now());
    let (gateway, filter) = (&admin.gateway, query.filter(&policy)?);
    let recent = admin.recent.get(gateway).await;
    let histories =
        recent.budgets(gateway, &policy).into_iter().filter_map(|(owner, limit, scope)| {
            let limit = gateway.limit_for(owner, &limit, &scope)?;
            Some((limit.clone(), recent.history(gateway, (owner, &limit, &scope))?))
        });
    let rows = histories.flat_map(|(limit, history)| {
        callers(&history, now).into_iter().map(move |spend| Spender {
            provider: history.provider.to_string(),
            limit: history.limit.to_string(),
            scope: history.scope.to_string(),
            unit: limit.unit.name().into(),
            share: spend.spent / allowed(&limit, history.span(now)),
            spend,
        })
    });
    let rows = rows
        .filter(|row| filter.matches(&row.provider, &[&row.limit, &row.scope, &row.spend.caller]));
    let (spenders, page_info) = query.page(rows, |row| {
        (descending(row.share), [&row.provider, &row.scope, &row.limit, &row.spend.caller])
    })?;
    Ok(Spenders { spenders, page_info })
}

fn to_api(gateway: &Gateway, group: &LimitScopes, scope: &Scope, budget: &BudgetReading) -> Budget {
    let (limit, now) = (&budget.limit, gateway.clock.now());
    let history = group.recent.history(gateway, (&group.provider, limit, scope));
    let recent = history.as_ref().map(|history| Recent {
        step_seconds: history.step.as_secs_f64(),
        steps: history.steps(),
        callers: callers(history, now),
    });
    let pace = history.map(|history| history.pace(now)).unwrap_or_default();
    let (left, reset) = budget.remaining();
    let (runs_out_seconds, state) = forecast(limit, left, reset, pace);
    Budget {
        provider: group.provider.name.to_string(),
        limit: limit.name.to_string(),
        scope: scope.to_string(),
        kind: LimitKind::of(limit),
        unit: limit.unit.name().into(),
        capacity: limit.capacity.as_f64(),
        origin: limit.origin,
        window_seconds: limit.window().map(|window| window.as_secs_f64()),
        own_budget: limit.own_budget,
        enforce: limit.enforce,
        used: budget.meter.used.as_f64(),
        remaining: budget.remaining_by_our_count().as_f64(),
        observed_remaining: budget.meter.observed.map(|(left, _)| left.as_f64()),
        probe_seconds: budget.meter.next_probe.map(|wait| wait.as_secs_f64()),
        reset_seconds: reset.as_secs_f64(),
        pace_per_second: pace.present,
        runs_out_seconds,
        state,
        recent,
    }
}

/// Each caller's recent spend of one budget, the greatest first.
fn callers(history: &SpendHistory, now: Time) -> Vec<CallerSpend> {
    let all = history.spenders.iter().map(|spender| CallerSpend {
        caller: spender.caller.to_string(),
        spent: history.spent_by(spender),
        pace_per_second: history.pace_of(spender, now),
    });
    let mut all: Vec<_> = all.filter(|one| one.spent + one.pace_per_second > 0.0).collect();
    all.sort_by(|a, b| b.spent.total_cmp(&a.spent));
    all
}

/// The most that `limit` allows in `span`. For a quota, that is the amount of one period.
fn allowed(limit: &Limit, span: Duration) -> f64 {
    let windows = span.div_duration_f64(limit.window().unwrap_or(span));
    let times = match limit.kind {
        Kind::Rate { .. } => windows.ceil().max(1.0),
        Kind::Bucket { .. } => windows + 1.0,
        Kind::Quota(_) | Kind::Concurrency => 1.0,
    };
    limit.amount().max(Amount::LEAST).as_f64() * times
}
