//! Each budget with its forecast, and who spends it.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Budget, Budgets, CallerSpend, LimitKind, Recent, Spender, Spenders};
use super::census::{Level, Sheet};
use super::forecast::forecast;
use super::paging::{Listing, descending};
use super::{Params, Problem, Shared, off_thread};
use crate::proxy::Gateway;
use crate::telemetry::SpendHistory;
use outpace_core::model::{Amount, Kind, Limit, Scope, Time};

#[derive(Deserialize, JsonSchema)]
pub struct Sorting {
    /// By `name` unless given. `fullest` begins with those that are spent or running out. Only
    /// `name` holds still from one page to the next.
    order: Option<Order>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Order {
    Name,
    Fullest,
}

pub async fn list(
    State(admin): Shared,
    Params(listing): Params<Listing>,
    Params(sorting): Params<Sorting>,
) -> Result<Json<Budgets>, Problem> {
    off_thread(admin, async move |admin| {
        let gateway = &admin.gateway;
        let filter = listing.filter(&gateway.policy())?;
        let census = admin.counter.census(gateway).await?;
        let weight = f64::from(sorting.order == Some(Order::Fullest));
        let rows = census.sheets.iter().flat_map(|sheet| {
            sheet.scopes.iter().map(move |(scope, urgency)| (sheet, scope, f64::from(*urgency)))
        });
        let rows = rows.filter(|(sheet, scope, _)| {
            filter.passes(&sheet.provider.name, &[&sheet.declared.name, scope.as_str()])
        });
        let (page, rest) = listing.page(rows, |(sheet, scope, urgency)| {
            let names = [&sheet.provider.name, scope.as_str(), &sheet.declared.name, ""];
            (descending(urgency * weight), names)
        })?;

        let mut budgets = Vec::new();
        for sheet in &census.sheets {
            let own = page.iter().enumerate().filter(|(_, row)| std::ptr::eq(row.0, sheet));
            let (places, scopes): (Vec<_>, Vec<_>) =
                own.map(|(at, row)| (at, row.1.clone())).unzip();
            if !scopes.is_empty() {
                let levels = scopes.iter().zip(sheet.read(gateway, &scopes).await?);
                let own = levels.map(|(scope, level)| budget(gateway, sheet, scope, &level));
                budgets.extend(places.into_iter().zip(own));
            }
        }
        budgets.sort_by_key(|(at, _)| *at);
        Ok(Json(Budgets { budgets: budgets.into_iter().map(|(_, row)| row).collect(), rest }))
    })
    .await
}

pub async fn spenders(
    State(admin): Shared,
    Params(listing): Params<Listing>,
) -> Result<Json<Spenders>, Problem> {
    off_thread(admin, async move |admin| {
        let (policy, now) = (admin.gateway.policy(), admin.gateway.clock.now());
        let (filter, spending) = (listing.filter(&policy)?, &admin.gateway.metrics.spending);
        let trails = spending.budgets(now).into_iter().filter_map(|(provider, limit, scope)| {
            let limit = policy.provider(&provider)?.limit_for(&limit, &scope)?;
            Some((
                limit,
                spending.history(&provider, limit, &scope, admin.gateway.clock.reading_at(now))?,
            ))
        });
        let rows = trails.flat_map(|(limit, trail)| {
            callers(&trail, now).into_iter().map(move |spend| Spender {
                provider: trail.provider.to_string(),
                limit: trail.limit.to_string(),
                scope: trail.scope.to_string(),
                unit: limit.unit.name().into(),
                share: spend.spent / allowed(limit, trail.span(now)),
                spend,
            })
        });
        let rows = rows.filter(|row| {
            filter.passes(&row.provider, &[&row.limit, &row.scope, &row.spend.caller])
        });
        let (spenders, rest) = listing.page(rows, |row| {
            (descending(row.share), [&row.provider, &row.scope, &row.limit, &row.spend.caller])
        })?;
        Ok(Json(Spenders { spenders, rest }))
    })
    .await
}

fn budget(gateway: &Gateway, sheet: &Sheet, scope: &Scope, level: &Level) -> Budget {
    let (limit, now) = (&level.limit, gateway.clock.now());
    let trail = gateway.metrics.spending.history(
        &sheet.provider.name,
        limit,
        scope,
        gateway.clock.reading_at(now),
    );
    let recent = trail.as_ref().map(|trail| Recent {
        step_seconds: trail.step.as_secs_f64(),
        steps: trail.steps(),
        callers: callers(trail, now),
    });
    let pace = trail.map(|trail| trail.pace(now)).unwrap_or_default();
    let (left, reset) = level.binding();
    let (runs_out_seconds, state) = forecast(limit, left, reset, pace);
    Budget {
        provider: sheet.provider.name.to_string(),
        limit: limit.name.to_string(),
        scope: scope.to_string(),
        kind: kind(limit),
        unit: limit.unit.name().into(),
        capacity: limit.capacity.as_f64(),
        window_seconds: limit.window().map(|window| window.as_secs_f64()),
        own_budget: limit.own_budget,
        enforce: limit.enforce,
        used: level.reading.used.as_f64(),
        remaining: level.estimated().as_f64(),
        observed_remaining: level.reading.observed.map(|(left, _)| left.as_f64()),
        reset_seconds: reset.as_secs_f64(),
        pace_per_second: pace.present,
        runs_out_seconds,
        state,
        recent,
    }
}

pub fn kind(limit: &Limit) -> LimitKind {
    match limit.kind {
        Kind::Rate { .. } => LimitKind::Rate,
        Kind::Bucket { .. } => LimitKind::Bucket,
        Kind::Quota(_) => LimitKind::Quota,
        Kind::Concurrency => LimitKind::Concurrency,
    }
}

fn callers(trail: &SpendHistory, now: Time) -> Vec<CallerSpend> {
    let all = trail.spenders.iter().map(|spender| CallerSpend {
        caller: spender.caller.to_string(),
        spent: trail.spent_by(spender),
        pace_per_second: trail.pace_of(spender, now),
    });
    let mut all: Vec<_> = all.filter(|one| one.spent + one.pace_per_second > 0.0).collect();
    all.sort_by(|a, b| b.spent.total_cmp(&a.spent));
    all
}

/// What `limit` allows in `span`, or a quota in its period.
fn allowed(limit: &Limit, span: Duration) -> f64 {
    let windows = span.div_duration_f64(limit.window().unwrap_or(span));
    let times = match limit.kind {
        Kind::Rate { .. } => windows.ceil().max(1.0),
        Kind::Bucket { .. } => windows + 1.0,
        Kind::Quota(_) | Kind::Concurrency => 1.0,
    };
    limit.capacity.max(Amount::LEAST).as_f64() * times
}
