//! Each budget with its forecast, and who spends it.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Budget, BudgetState, Budgets, CallerSpend, LimitKind, Recent, Spender, Spenders};
use super::census::{Level, Sheet};
use super::paging::{Listing, descending};
use super::{Params, Problem, Shared, off_thread};
use crate::model::{Amount, Kind, Limit, Scope, Time};
use crate::proxy::Gateway;
use crate::telemetry::Trail;

/// A limit that comes back this soon is meant to be run up to.
const SHORT_WAIT: Duration = Duration::from_secs(60);

#[derive(Deserialize, JsonSchema)]
pub struct Sorting {
    /// By `name` unless given. Only that order holds still from one page to the next.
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
            sheet.scopes.iter().map(move |(scope, fullness)| (sheet, scope, f64::from(*fullness)))
        });
        let rows = rows.filter(|(sheet, scope, _)| {
            filter.passes(&sheet.provider.name, &[&sheet.declared.name, scope.as_str()])
        });
        let (page, rest) = listing.page(rows, |(sheet, scope, fullness)| {
            let names = [&sheet.provider.name, scope.as_str(), &sheet.declared.name, ""];
            (descending(fullness * weight), names)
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
            Some((limit, spending.trail(&provider, limit, &scope, now)?))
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
    let trail = gateway.metrics.spending.trail(&sheet.provider.name, limit, scope, now);
    let recent = trail.map(|trail| Recent {
        step_seconds: trail.step.as_secs_f64(),
        steps: trail.steps(),
        callers: callers(&trail, now),
    });
    let callers = recent.iter().flat_map(|recent| &recent.callers);
    let pace = callers.fold(0.0, |pace, caller| pace + caller.pace_per_second);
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
        pace_per_second: pace,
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

fn callers(trail: &Trail, now: Time) -> Vec<CallerSpend> {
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

/// When `left` is gone at `pace` units a second, and what that means.
fn forecast(limit: &Limit, left: Amount, reset: Duration, pace: f64) -> (Option<f64>, BudgetState) {
    let (left, capacity) = (left.as_f64(), limit.capacity.as_f64());
    if left <= 0.0 || left < (capacity / 100.0).min(1.0) {
        let state = if reset > SHORT_WAIT { BudgetState::Spent } else { BudgetState::AtLimit };
        return (Some(0.0), state);
    }
    let Some(window) = limit.window() else { return (None, BudgetState::Ok) };
    let steady = capacity / window.as_secs_f64();
    let lasts = match limit.kind {
        Kind::Bucket { .. } => (pace > steady).then(|| left / (pace - steady)),
        // Below the steady pace, only the provider's own count can end a sliding window early.
        Kind::Rate { .. } if pace <= steady => {
            let is_theirs = limit.observe.is_some();
            Some(left / pace).filter(|lasts| is_theirs && *lasts < reset.as_secs_f64())
        }
        _ => (pace > 0.0).then(|| left / pace),
    };
    let before_reset = |lasts: f64| match limit.kind {
        Kind::Quota(_) => lasts < reset.as_secs_f64(),
        _ => true,
    };
    let at_risk = window > SHORT_WAIT && lasts.is_some_and(before_reset);
    (lasts, if at_risk { BudgetState::RunningOut } else { BudgetState::Ok })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Calendar, Period};
    use crate::testing::rate;

    fn check(limit: &Limit, left: i64, reset: u64, pace: f64) -> (Option<f64>, BudgetState) {
        forecast(limit, Amount::whole(left), Duration::from_secs(reset), pace)
    }

    #[test]
    fn the_same_use_of_a_quota_is_fine_late_and_alarming_early() {
        let day = Calendar { period: Period::Day, zone: jiff::tz::TimeZone::UTC };
        let daily = Limit::new("daily", Kind::Quota(day), Amount::whole(12_000));
        assert_eq!(check(&daily, 3600, 3600, 0.5), (Some(7200.0), BudgetState::Ok));
        assert_eq!(check(&daily, 3600, 70_000, 0.5), (Some(7200.0), BudgetState::RunningOut));
        assert_eq!(check(&daily, 3600, 70_000, 0.0), (None, BudgetState::Ok));
        assert_eq!(check(&daily, 0, 70_000, 0.0), (Some(0.0), BudgetState::Spent));
    }

    #[test]
    fn what_comes_back_as_fast_as_it_is_spent_never_runs_out() {
        let hourly = rate("hour", 3600, 3_600_000);
        assert_eq!(check(&hourly, 100, 3600, 0.9), (None, BudgetState::Ok));
        assert_eq!(check(&hourly, 100, 3600, 2.0), (Some(50.0), BudgetState::RunningOut));
        let kind = Kind::Bucket { refill: Amount::ONE, per: Duration::from_secs(1) };
        let bucket = Limit::new("bucket", kind, Amount::whole(600));
        assert_eq!(check(&bucket, 100, 500, 1.0), (None, BudgetState::Ok));
        assert_eq!(check(&bucket, 100, 500, 3.0), (Some(50.0), BudgetState::RunningOut));
    }

    #[test]
    fn running_up_to_a_short_window_is_no_alarm() {
        assert_eq!(check(&rate("second", 10, 1000), 0, 1, 10.0).1, BudgetState::AtLimit);
        assert_eq!(check(&rate("second", 10, 1000), 3, 1, 11.0).1, BudgetState::Ok);
    }
}
