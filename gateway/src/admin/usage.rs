//! Reports from the history of usage.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use outpace_core::model::{Name, Pattern, Time};
use outpace_core::policy::{Policy, parse_span};
use outpace_usage::{Day, Measure, Query, Report, RowKey, TIME_NAMES, TooManyRows, Totals};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problem::{Problem, Result};
use super::state::{Admin, AdminState, off_thread};
use super::text::{escape_formulas, write_csv};

/// The members of a row that are figures, and so cannot be names.
const FIGURES: [&str; 7] =
    ["calls", "units", "saved", "outcomes", "wait_seconds", "estimated_calls", "unpriced_calls"];

/// Any other parameter is a filter, as in `group=search`.
#[derive(Default, JsonSchema)]
pub struct UsageOptions {
    /// A duration such as `7d`, a month such as `2026-11`, a date or a time. Default: `30d`.
    since: Option<String>,
    /// The same, for the first moment that is left out. Default: now.
    until: Option<String>,
    /// Names with commas between: `provider`, `account`, `caller`, `group`, `route`, any shown value, and
    /// one of `hour`, `day` and `month`. Default: `provider`.
    by: Option<String>,
    /// For `hour`, `day`, `month` and dates, such as `Europe/Madrid`. Default: UTC.
    timezone: Option<String>,
    /// A name in `by`, or else `calls`, `wait_seconds` or a unit, of which the greatest comes first. A
    /// minus before it turns the order round.
    order: Option<String>,
    /// At most this many rows. `total` still covers all.
    limit: Option<String>,
    /// `json` or `csv`.
    format: Option<String>,
    /// `NAME=VALUE`. A row must have one of the values that are given for each name.
    #[schemars(default)]
    filter: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    #[schemars(with = "String")]
    pub since: Timestamp,
    #[schemars(with = "String")]
    pub until: Timestamp,
    pub by: Vec<String>,
    pub usage: Vec<UsageRow>,
    pub total: Figures,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    #[serde(flatten)]
    pub figures: Figures,
    /// Each name in `by`. It is empty where the calls had no such value.
    #[serde(flatten)]
    pub names: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    pub calls: u64,
    pub units: BTreeMap<String, f64>,
    /// What the calls that the cache answered would have used, by unit.
    #[serde(default)]
    pub saved: BTreeMap<String, f64>,
    /// The calls, by how they ended.
    pub outcomes: BTreeMap<String, u64>,
    pub wait_seconds: f64,
    /// Calls whose replies did not state all that they used.
    pub estimated_calls: u64,
    /// Calls to a model that has no price, which add nothing to `usd`.
    pub unpriced_calls: u64,
}

pub async fn show(State(admin): AdminState, RawQuery(query): RawQuery) -> Result<Response> {
    let options = UsageOptions::parse(&query.unwrap_or_default());
    let is_csv = match options.format.as_deref().map(str::to_lowercase).as_deref() {
        None | Some("json") => false,
        Some("csv") => true,
        Some(_) => return Err(Problem::bad("`format` is json or csv")),
    };
    off_thread(admin, async move |admin| {
        let usage = report(admin, &options).await?;
        Ok(match is_csv {
            true => ([(CONTENT_TYPE, "text/csv; charset=utf-8")], usage.csv()).into_response(),
            false => Json(usage).into_response(),
        })
    })
    .await
}

async fn report(admin: &Admin, options: &UsageOptions) -> Result<Usage> {
    let off = || {
        Problem(StatusCode::NOT_FOUND, "no usage is recorded, since server.history is false".into())
    };
    let (history, policy) =
        (admin.gateway.history.as_ref().ok_or_else(off)?, admin.gateway.policy());
    let query = options.query(history.now(), &policy).map_err(Problem::bad)?;
    let mut report = Report::new(&query);
    let rename = |key: &mut RowKey| {
        key.account = policy.shown_account(&key.provider, &key.account);
        key.provider = policy.shown_provider(&key.provider);
    };
    let read = history
        .visit((query.from, query.until), |day, segment| report.add(day, segment, rename))
        .await;
    read.map_err(|error| match error.is::<TooManyRows>() {
        true => Problem::bad(error.to_string()),
        false => Problem(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")),
    })?;
    check_names(&query, &policy, &report.value_names)?;

    let (mut total, by) = (Totals::default(), Vec::from_iter(query.by.iter().map(Name::to_string)));
    let rows = report.rows().into_iter().map(|row| {
        total.add(&row.totals);
        UsageRow {
            figures: Figures::of(&row.totals),
            names: by.iter().cloned().zip(row.names.into_iter().map(String::from)).collect(),
        }
    });
    let mut usage: Vec<_> = rows.collect();
    let total = Figures::of(&total);
    if let Some(order) = &options.order {
        sort(&mut usage, order.trim(), &by, &total)?;
    }
    if let Some(limit) = &options.limit {
        usage
            .truncate(limit.trim().parse().map_err(|_| Problem::bad("`limit` is a whole number"))?);
    }
    Ok(Usage { since: query.from.timestamp(), until: query.until.timestamp(), by, usage, total })
}

impl UsageOptions {
    fn parse(query: &str) -> UsageOptions {
        let mut options = UsageOptions::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let option = match &*name {
                "since" => &mut options.since,
                "until" => &mut options.until,
                "by" => &mut options.by,
                "timezone" => &mut options.timezone,
                "order" => &mut options.order,
                "limit" => &mut options.limit,
                "format" => &mut options.format,
                _ => {
                    options.filter.push(if name == "filter" {
                        value.into()
                    } else {
                        format!("{name}={value}")
                    });
                    continue;
                }
            };
            *option = Some(value.into());
        }
        options
    }

    fn query(&self, now: Time, policy: &Policy) -> std::result::Result<Query, String> {
        let zone =
            self.timezone.as_deref().map_or(Ok(TimeZone::UTC), |name| TimeZone::get(name.trim()));
        let zone = zone.map_err(|_| "`timezone` is a name such as Europe/Madrid")?;
        let read = |name, text| {
            moment(text, now, &zone).ok_or(format!(
                "`{name}` is a duration such as 7d, a month such as 2026-11, a date, or a time"
            ))
        };
        let from = read("since", self.since.as_deref().unwrap_or("30d"))?;
        // Another node's clock may be a little ahead.
        let until = self
            .until
            .as_deref()
            .map_or(Ok(now + std::time::Duration::from_secs(60)), |text| read("until", text))?;
        if until <= from {
            return Err("`since` must be before `until`".into());
        }
        let spelled = |name: &str| {
            let known =
                RowKey::NAMES.into_iter().chain(TIME_NAMES).chain(policy.shown_value_names());
            known
                .filter(|it| it.eq_ignore_ascii_case(name.trim()))
                .max_by_key(|it| *it == name.trim())
                .unwrap_or(name.trim())
                .into()
        };
        let mut by: Vec<Name> = Vec::new();
        for name in self
            .by
            .as_deref()
            .unwrap_or("provider")
            .split(',')
            .filter(|it| !it.trim().is_empty())
            .map(spelled)
        {
            by.extend((!by.contains(&name)).then_some(name));
        }
        if by.iter().filter(|name| TIME_NAMES.contains(&name.as_str())).count() > 1 {
            return Err("`by` takes one of hour, day and month".into());
        }
        let mut filters = BTreeMap::<_, Vec<_>>::new();
        for filter in &self.filter {
            let (name, value) =
                filter.split_once('=').ok_or("a filter is written as in group=search")?;
            // Scopes and tables have these words for a value that a call lacks.
            let values = [value].into_iter().chain(["none", "-"].contains(&value).then_some(""));
            filters.entry(spelled(name)).or_default().extend(values.map(Pattern::with_case));
        }
        Ok(Query { from, until, zone, by, filters })
    }
}

/// A duration goes back to the start of an hour, since that is what the history keeps.
fn moment(text: &str, now: Time, zone: &TimeZone) -> Option<Time> {
    let text = text.trim();
    if let Some(span) = parse_span(text) {
        let (day, minute) = Day::of(now - span);
        return Some(day.at(minute - minute % 60));
    }
    let local = || {
        text.parse::<DateTime>()
            .ok()
            .or_else(|| Some(format!("{text}-01").parse::<Date>().ok()?.into()))
    };
    text.parse::<Timestamp>().ok().or_else(|| zone.to_timestamp(local()?).ok()).map(Time::from)
}

/// A misspelt name would otherwise give one row, or none, and look like an answer.
fn check_names(query: &Query, policy: &Policy, seen: &BTreeSet<Name>) -> Result<()> {
    let values = policy
        .shown_value_names()
        .chain(seen.iter().map(Name::as_str))
        .filter(|name| !FIGURES.contains(name));
    let known: BTreeSet<_> = RowKey::NAMES.into_iter().chain(values).collect();
    let by = query.by.iter().filter(|name| !TIME_NAMES.contains(&name.as_str()));
    match by.chain(query.filters.keys()).find(|name| !known.contains(name.as_str())) {
        Some(name) => Err(Problem::bad(format!(
            "usage has no name {name:?}; it has {}",
            Vec::from_iter(known).join(", ")
        ))),
        None => Ok(()),
    }
}

fn sort(rows: &mut [UsageRow], order: &str, by: &[String], total: &Figures) -> Result<()> {
    let name = order.trim_start_matches('-');
    let figure = |it: &Figures| match name {
        "calls" => Some(it.calls as f64),
        "wait_seconds" => Some(it.wait_seconds),
        unit => it.units.get(unit).copied(),
    };
    if by.iter().any(|known| known == name) {
        rows.sort_by(|one, other| one.names[name].cmp(&other.names[name]));
    } else if figure(total).is_some() || name == "usd" || rows.is_empty() {
        rows.sort_by(|one, other| {
            figure(&other.figures).unwrap_or(0.0).total_cmp(&figure(&one.figures).unwrap_or(0.0))
        });
    } else {
        let known = by
            .iter()
            .chain(total.units.keys())
            .map(String::as_str)
            .chain(["calls", "wait_seconds"]);
        return Err(Problem::bad(format!(
            "`order` is one of {}",
            Vec::from_iter(known).join(", ")
        )));
    }
    if order.starts_with('-') {
        rows.reverse();
    }
    Ok(())
}

impl Figures {
    fn of(totals: &Totals) -> Figures {
        let mut figures = Figures::default();
        for (measure, sum) in totals.iter() {
            match measure {
                Measure::Outcome(outcome) => {
                    figures.calls += sum as u64;
                    figures.outcomes.insert(outcome.to_string(), sum as u64);
                }
                Measure::Unit(unit) => drop(figures.units.insert(unit.to_string(), sum)),
                Measure::Saved(unit) => drop(figures.saved.insert(unit.to_string(), sum)),
                Measure::WaitSeconds => figures.wait_seconds = sum,
                Measure::Estimated => figures.estimated_calls = sum as u64,
                Measure::Unpriced => figures.unpriced_calls = sum as u64,
                Measure::Spent(_) => {}
            }
        }
        figures
    }
}

impl Usage {
    pub fn csv(&self) -> String {
        let (units, outcomes) = (|| self.total.units.keys(), || self.total.outcomes.keys());
        let saved = || self.total.saved.keys();
        let fixed = ["wait_seconds", "estimated_calls", "unpriced_calls"].map(String::from);
        let headings =
            self.by.iter().cloned().chain(["calls".into()]).chain(units().cloned()).chain(fixed);
        let headings = headings
            .chain(outcomes().map(|name| format!("outcome_{name}")))
            .chain(saved().map(|unit| format!("saved_{unit}")))
            .map(|it| escape_formulas(&it));
        let rows = self.usage.iter().map(|UsageRow { figures, names }| {
            let numbers = [figures.calls as f64]
                .into_iter()
                .chain(units().map(|it| figures.units.get(it).copied().unwrap_or(0.0)));
            let numbers = numbers.chain([
                figures.wait_seconds,
                figures.estimated_calls as f64,
                figures.unpriced_calls as f64,
            ]);
            let numbers = numbers
                .chain(outcomes().map(|it| figures.outcomes.get(it).copied().unwrap_or(0) as f64))
                .chain(saved().map(|it| figures.saved.get(it).copied().unwrap_or(0.0)));
            self.by
                .iter()
                .map(|name| escape_formulas(&names[name]))
                .chain(numbers.map(|it| it.to_string()))
                .collect()
        });
        write_csv([headings.collect()].into_iter().chain(rows))
    }
}
