//! The lists of budgets, each with its forecast, and of the callers that spend them.

use std::time::Duration;

use outpace_core::model::{Amount, Kind, Limit, Scope};
use outpace_core::policy::Provider;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Budget, BudgetState, Budgets, CallerSpend, LimitKind, Recent, Spender, Spenders};
use super::inventory::{self, BudgetReading, LimitScopes};
use super::paging::{ListQuery, NoOptions, descending};
use super::pauses;
use super::problem::Result;
use super::related::Related;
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
    let (filter, related) = (&filter, &Related::find(admin, &filter).await);
    let rows = inventory.limits.iter().flat_map(|group| {
        let (owner, limit) = (&group.provider.name, &group.declared.name);
        group.scopes.iter().filter_map(move |(scope, urgency)| {
            let matched =
                filter.text(limit) | filter.scope(scope) | related.budget(owner, limit, scope);
            Some((
                group,
                scope,
                filter.rank(owner, matched)? + descending(f64::from(*urgency) * weight),
            ))
        })
    });
    let after = query.after()?;
    let after = after.as_ref().map(|(rank, names)| (*rank, names.each_ref().map(String::as_str)));
    // One more than a page, which shows whether there is a next one.
    let unspent = unspent::find(&inventory, filter, after, query.limit() + 1);
    let rows = rows.chain(unspent.rows.iter().map(|(group, scope, rank)| (*group, scope, *rank)));
    let (page, mut page_info) =
        query.page(rows, |(group, scope, rank)| sort_key(*rank, group, scope))?;
    page_info.total += unspent.total - unspent.rows.len();

    let page: Vec<_> = page.into_iter().map(|(group, scope, _)| (group, scope)).collect();
    let readings = page.iter().zip(inventory::read(gateway, &page).await?);
    let mut pauses = pauses::all(gateway).await?;
    pauses.retain(|pause| pause.stops_calls() && !pause.watched);
    let is_paused = |provider: &str, scope: &Scope| {
        pauses
            .iter()
            .any(|it| it.provider == provider && scope.is_within(&Scope::from_stored(&it.scope)))
    };
    let is_paused = |owner: &Provider, scope: &Scope| match owner.is_shared() {
        // A top-level budget stands still only if every provider that may spend it is paused.
        true => {
            !pauses.is_empty()
                && inventory
                    .policy
                    .providers
                    .iter()
                    .filter(|it| it.shared_limits().next().is_some())
                    .all(|it| is_paused(&it.name, scope))
        }
        false => is_paused(&owner.name, scope),
    };
    let budgets = readings.map(|((group, scope), budget)| {
        to_api(gateway, group, scope, &budget, is_paused(&group.provider, scope))
    });
    Ok(Budgets { budgets: budgets.collect(), page_info })
}

pub async fn spenders(admin: &Admin, query: ListQuery, _: NoOptions) -> Result<Spenders> {
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    let (filter, mut rows) = (query.filter(&policy)?, Vec::new());
    for (limit, history) in admin.recent.get(gateway).await.histories(gateway, &policy) {
        let matched = filter.text(&history.limit) | filter.scope(&history.scope);
        let steady = limit.window().map_or(f64::MAX, |window| {
            limit.amount().max(Amount::LEAST).as_f64() / window.as_secs_f64()
        });
        for spend in callers(&history) {
            let Some(rank) = filter.rank(&history.provider, matched | filter.caller(&spend.caller))
            else {
                continue;
            };
            let share = spend.spent / allowed(&limit, history.span());
            // Those that spend now come first, by their part of the pace that the limit can keep up.
            let weight = if spend.pace_per_second > 0.0 {
                (spend.pace_per_second / steady).ln_1p()
            } else {
                -1.0 / (1.0 + share)
            };
            rows.push((
                rank + descending(weight),
                Spender {
                    provider: history.provider.to_string(),
                    limit: history.limit.to_string(),
                    scope: history.scope.to_string(),
                    unit: limit.unit.name().into(),
                    share,
                    spend,
                },
            ));
        }
    }
    admin.ensure_known(rows.is_empty())?;
    let (page, page_info) = query.page(rows.into_iter(), |(rank, row)| {
        (*rank, [&row.provider, &row.scope, &row.limit, &row.spend.caller])
    })?;
    Ok(Spenders { spenders: page.into_iter().map(|(_, row)| row).collect(), page_info })
}

fn to_api(
    gateway: &Gateway,
    group: &LimitScopes,
    scope: &Scope,
    budget: &BudgetReading,
    paused: bool,
) -> Budget {
    let limit = &budget.limit;
    let history = group.recent.history(gateway, (&group.provider, limit, scope));
    let recent = history.as_ref().map(|history| Recent {
        step_seconds: history.step.as_secs_f64(),
        steps: history.steps(),
        callers: callers(history),
    });
    let (forecast, reset) = (budget.forecast(), budget.remaining().1);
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
        pace_per_second: budget.demand.pace.present,
        runs_out_seconds: forecast.lasts,
        state: if paused && forecast.state == BudgetState::Ok {
            BudgetState::AtLimit
        } else {
            forecast.state
        },
        paused,
        too_early: forecast.is_too_early,
        held_cost: budget.demand.held_cost.map(Amount::as_f64),
        recent,
    }
}

/// Each caller's recent spend of one budget, the fastest first.
fn callers(history: &SpendHistory) -> Vec<CallerSpend> {
    let all = history.spenders.iter().map(|spender| CallerSpend {
        caller: spender.caller.to_string(),
        spent: history.spent_by(spender),
        pace_per_second: history.pace_of(spender).present,
    });
    let mut all: Vec<_> = all.filter(|one| one.spent + one.pace_per_second > 0.0).collect();
    all.sort_by(|a, b| {
        b.pace_per_second.total_cmp(&a.pace_per_second).then(b.spent.total_cmp(&a.spent))
    });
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
