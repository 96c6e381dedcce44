//! Checks a provider's limits, with their overrides and the accounts' plans.

use std::collections::HashMap;
use std::sync::Arc;

use compact_str::format_compact;
use jiff::civil::Weekday;
use jiff::tz::TimeZone;

use super::common::{at_least_1ms, each, each_named, known, named, non_empty, renames};
use super::observe;
use super::scopes::ScopeBuilder;
use crate::learn::{Learned, POOL, limit_with};
use crate::model::{
    Amount, Auto, Calendar, Kind, Limit, Method, Name, Parts, Period, ReserveId, Scope, Unit,
};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::limits::{RouteFilter, ScopedLimit, Selector, Variant};
use crate::policy::prices::USD;
use crate::policy::raw::{self, Either, Flag, Learns, LimitSettings};
use crate::policy::scopes::{ScopeNames, Wanted};

/// Returns the limits in order of name, each with its overrides and the accounts' plans for it.
pub fn limits(scopes: &mut ScopeBuilder<'_>) -> Checked<Vec<ScopedLimit>> {
    let raw = scopes.raw;
    let limits = each_named(&raw.limits, |name, limit| scoped(name, limit, scopes));
    let mut limits = limits.at("limits")?;
    renames(&raw.limits, |limit| &limit.was).at("limits")?;
    let is_requested = raw.account.as_ref().is_some_and(|account| account.plan.is_some());
    // A plan that no account can have is checked all the same.
    each_named(&raw.plans, |plan, entries| {
        each_named(entries, |name, changes| {
            let (index, _) = planned_limit(&limits, name)?;
            let written = &raw.limits[name];
            let variant = variant(name, written, &changed(written, changes)?, scopes)?;
            limits[index].plans.extend(is_requested.then(|| (plan.into(), variant)));
            Ok(())
        })
    })
    .at("plans")?;
    each_named(&raw.accounts, |account, keys| {
        let plan = keys
            .plan
            .as_ref()
            .map(|name| known("plan", &name.0, &raw.plans))
            .transpose()
            .at("plan")?;
        let mut add = |name: &str, changes: &raw::Plan| {
            let (index, by_account) = planned_limit(&limits, name)?;
            add_variant(
                &mut limits[index],
                &raw.limits[name],
                vec![(by_account, Wanted { text: account.into(), pattern: None })],
                changes,
                scopes,
            )
        };
        each_named(&keys.limits, &mut add).at("limits")?;
        let from_plan = plan.iter().flat_map(|name| &raw.plans[name.as_str()]);
        from_plan
            .filter(|(name, _)| !keys.limits.contains_key(*name))
            .try_for_each(|(name, changes)| add(name, changes))
            .at("plan")
    })
    .at("accounts")?;
    Ok(limits)
}

/// The index of a limit that a plan changes, and `account` in its scope.
fn planned_limit(limits: &[ScopedLimit], name: &str) -> Checked<(usize, (Name, usize))> {
    let names = || limits.iter().map(|it| it.declared.limit.name.as_str());
    let index = limits.binary_search_by(|it| it.declared.limit.name.as_str().cmp(name));
    let index = index.map_err(|_| Mistake::unknown("limit", name, names()))?;
    let by_account = limits[index].by.0.iter().find(|(name, _)| name == "account").cloned();
    Ok((
        index,
        by_account.ok_or_else(|| {
            Mistake::new(
                "this limit's `by` does not have `account`, so it cannot differ from one \
             account to another",
            )
        })?,
    ))
}

pub fn unit(name: &str) -> Checked<Unit> {
    Ok(match named(name)?.to_lowercase() {
        name if name == "requests" => Unit::Requests,
        name if name == "seconds" => Unit::Seconds,
        name => Unit::Named(name),
    })
}

fn scoped(name: &str, raw: &raw::Limit, scopes: &mut ScopeBuilder<'_>) -> Checked<ScopedLimit> {
    ensure(
        scopes.is_shared || raw.providers.is_none(),
        "it goes with a limit at the top of the policy, and not with a provider's; \
             move the limit, or remove this",
    )
    .at("providers")?;
    let route = |name: &raw::Text| {
        if scopes.is_shared { named(&name.0) } else { known("route", &name.0, &scopes.raw.routes) }
    };
    each(non_empty(&raw.routes).at("routes")?.unwrap_or_default(), route).at("routes")?;
    each(&raw.except_routes, route).at("except_routes")?;
    let both = raw.routes.is_some() && !raw.except_routes.is_empty();
    ensure(!both, "a limit has `routes` or `except_routes`, not both").at("except_routes")?;

    let only = each_named(&raw.only, |name, values| {
        ensure(!values.is_empty(), "the list is empty, so the limit would apply to no call")?;
        let dimension = scopes.dimension(name)?;
        Ok((dimension, each(values, |value| scopes.wanted(dimension, &value.0))?))
    });
    // A queue knows a budget by its limit's stored name, so a top-level limit's must differ from all others.
    let stored = |name: &str| format_compact!("{}{name}", if scopes.is_shared { "*" } else { "" });
    let (own_name, was) = (
        stored(raw.stored_as.as_deref().unwrap_or(name)),
        raw.was.as_ref().map(|it| stored(&it.0)),
    );
    let mut limit = ScopedLimit {
        only: only.at("only")?,
        by: scopes.scope_names(raw.by.as_deref().or(scopes.is_shared.then_some(&[]))).at("by")?,
        declared: variant(name, raw, &raw.settings(&LimitSettings::default()), scopes)?,
        variants: Vec::new(),
        plans: HashMap::new(),
        wildcards: Vec::new(),
        is_shared: scopes.is_shared,
        routes: RouteFilter {
            names: raw
                .routes
                .as_ref()
                .unwrap_or(&raw.except_routes)
                .iter()
                .map(|it| it.0.clone())
                .collect(),
            only: raw.routes.is_some(),
        },
        stored_name: own_name.clone(),
        own_name,
        was,
    };
    let is_ambiguous =
        limit.declared.limit.learns_pools() && limit.by.0.iter().any(|(name, _)| name == POOL);
    ensure(
        !is_ambiguous,
        "`pool` is the name of the provider's pools in this limit's scopes; choose \
         another name",
    )
    .at("by")?;
    let is_auto = raw.settings(&LimitSettings::default()).amounts().any(|(_, it)| it.0.is_none());
    ensure(
        is_auto || raw.start.is_none(),
        "it goes with an amount of `auto`; remove it, or write `auto` as the amount",
    )
    .at("start")?;
    for (key, plan) in &raw.overrides {
        let selector = selector(key, &limit.by, scopes).at(key).at("overrides")?;
        add_variant(&mut limit, raw, selector, plan, scopes).at(key).at("overrides")?;
    }
    Ok(limit)
}

/// Reads an override's key: `caller=bot,model=large`, or a value alone if `by` has only one name,
/// or only one besides `account`.
fn selector(key: &str, by: &ScopeNames, scopes: &mut ScopeBuilder<'_>) -> Checked<Selector> {
    let mut selector = Selector::new();
    if key.contains('=') {
        for pair in key.split(',') {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let names = by.0.iter().map(|(name, _)| name.as_str());
            let unknown = || Mistake::unknown("name of this limit's scope", name.trim(), names);
            let name = by.0.iter().find(|(known, _)| known == name.trim()).ok_or_else(unknown)?;
            let once = !value.trim().is_empty() && selector.iter().all(|(other, _)| other != name);
            ensure(once, "write it like model=large,group=data, with each name once")?;
            selector.push((name.clone(), scopes.wanted(name.1, value.trim())?));
        }
        selector.sort_by(|(one, _), (other, _)| one.cmp(other));
        return Ok(selector);
    }
    let mut names = by.0.iter().filter(|(name, _)| by.0.len() == 1 || name != "account");
    match (names.next(), names.next()) {
        (Some(name), None) => Ok(vec![(name.clone(), scopes.wanted(name.1, key)?)]),
        (Some((name, _)), Some(_)) => {
            Err(Mistake::new(format!("`by` has several names, so say which, as in {name}={key}")))
        }
        (None, _) => Err(Mistake::new("`by` is empty, so there is no value to override")),
    }
}

fn add_variant(
    limit: &mut ScopedLimit,
    raw: &raw::Limit,
    selector: Selector,
    plan: &raw::Plan,
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<()> {
    let variant = variant(&limit.declared.limit.name, raw, &changed(raw, plan)?, scopes)?;
    if selector.iter().any(|(_, wanted)| wanted.pattern.is_some()) {
        limit.wildcards.push((selector, variant));
        return Ok(());
    }
    let scope = Scope::new(selector.iter().map(|((name, _), value)| (&**name, &*value.text)));
    let names = ScopeNames(selector.into_iter().map(|(name, _)| name).collect());
    let index = limit.variants.iter().position(|(known, _)| *known == names).unwrap_or_else(|| {
        limit.variants.push((names, HashMap::new()));
        limit.variants.len() - 1
    });
    let earlier = limit.variants[index].1.insert(scope, variant);
    ensure(
        earlier.is_none(),
        "the limit's `overrides` give this scope an amount already; keep only one of \
         the two",
    )
}

/// The settings of `limit` for a scope that has `plan`.
fn changed(limit: &raw::Limit, plan: &raw::Plan) -> Checked<LimitSettings> {
    let mut base = limit.settings(&LimitSettings::default());
    match plan {
        Either::Short(amount) => {
            for given in [&mut base.rate, &mut base.bucket, &mut base.quota, &mut base.concurrency]
            {
                *given = given.take().and(Some(amount.clone()));
            }
            Ok(base)
        }
        Either::Long(changes) => {
            for (kind, _) in changes.amounts() {
                let same = base.amounts().any(|(declared, _)| declared == kind);
                ensure(same, "the limit is of another kind, so this setting does not apply to it")
                    .at(kind)?;
            }
            let mut settings = limit.settings(changes);
            // What replies state is not for this pace, so `start` is taken as typed.
            let has_own_pace = changes.per.is_some() || changes.refill.is_some();
            if has_own_pace && changes.amounts().next().is_none() && changes.start.is_none() {
                let start = settings.start.as_ref().map(|start| start.0);
                let amounts = [&mut settings.rate, &mut settings.bucket, &mut settings.quota];
                amounts.into_iter().flatten().for_each(|amount| amount.0 = amount.0.or(start));
            }
            Ok(settings)
        }
    }
}

fn variant(
    name: &str,
    raw: &raw::Limit,
    settings: &LimitSettings,
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<Variant> {
    let mut given = settings.amounts();
    let (Some((key, amount)), None) = (given.next(), given.next()) else {
        return Err(Mistake::new("a limit has one of `rate`, `bucket`, `quota` and `concurrency`"));
    };
    let (typed, start) = (amount.0, settings.start.as_ref().map(|start| start.0));
    let (amount_key, amount) = if typed.is_some() { (key, typed) } else { ("start", start) };
    let capacity = amount.map_or(Amount::MAX, Amount::from_f64);
    let mut limit = Limit::new(name, kind(key, settings, typed.is_none())?, capacity);
    let refunds = raw.refund.as_deref().unwrap_or_default();
    if limit.kind == Kind::Concurrency {
        let unfit = "concurrency counts calls in flight, so this does not apply; remove it";
        ensure(raw.unit.is_none(), unfit).at("unit")?;
        ensure(refunds.is_empty(), unfit).at("refund")?;
    }
    limit.unit = raw.unit.as_ref().map_or(Ok(Unit::Requests), |name| unit(&name.0)).at("unit")?;
    let counts_calls = limit.unit == Unit::Requests;
    let whole = match limit.kind {
        Kind::Rate { .. } => {
            "calls are whole; for one call in two seconds, write `rate: 1, per: 2s`"
        }
        _ => "calls are whole, so this must be a whole number",
    };
    ensure(!counts_calls || amount.unwrap_or(0.0).fract() == 0.0, whole).at(amount_key)?;
    ensure(typed.is_some() || capacity > Amount::ZERO, "it must be more than 0").at("start")?;
    let count = raw.observe.as_ref().map(|observe| observe::count(observe, &limit.kind));
    limit.observe = count.transpose().at("observe")?.flatten();
    limit.enforce = Flag::or(&settings.enforce, true);
    limit.is_money_cap =
        limit.unit.name() == USD && (scopes.is_shared || scopes.raw.prices.is_some());
    limit.own_budget = Flag::or(&raw.own_budget, scopes.is_shared || limit.is_money_cap);
    if limit.is_money_cap && raw.refund.is_none() {
        (limit.free_statuses, limit.free_throttled) = (vec![400..=599], true);
    }
    for raw::Refund(refund) in refunds {
        match refund {
            Some(statuses) => limit.free_statuses.push(statuses.clone()),
            None => limit.free_throttled = true,
        }
    }

    let (mut parts, mut reserve_ids) =
        (Parts { is_whole: counts_calls, ..Parts::default() }, HashMap::new());
    for (caller, reserve) in settings.reserve.iter().flatten() {
        let reserve_id = ReserveId::of(caller);
        reserve_ids.insert(scopes.callers.resolve(caller).at(caller).at("reserve")?, reserve_id);
        parts.reserves.push((reserve_id, reserve.0));
    }
    limit.reserves = parts.reserves(limit.capacity);
    let shared = limit.shared();
    ensure(shared >= Amount::ZERO, "the reserves come to more than the limit; lower them")
        .at("reserve")?;

    if let Some(all) = &settings.headroom {
        parts.headroom = [&all.low, &all.normal, &all.high].map(|own| Some(own.as_ref()?.0));
    }
    let headroom = parts.headroom(shared);
    let fits = headroom[0] <= shared || limit.capacity == Amount::ZERO;
    ensure(
        fits,
        "it is more than the limit's shared amount, which is what the reserves leave; \
         lower it",
    )
    .at("headroom")?;

    if let Some(method) = method(key, raw, settings, &limit)? {
        let (ceiling, start) = (typed.map(Amount::from_f64), start.map(Amount::from_f64));
        limit.auto =
            Some(Arc::new(Auto { method, kind: limit.kind.clone(), ceiling, start, parts }));
        limit = limit_with(&limit, &Learned::default());
    }
    Ok(Variant { limit: Arc::new(limit), reserve_ids, headroom })
}

/// How the provider has a say in the amount under `key`. `None` if it has none.
fn method(
    key: &str,
    raw: &raw::Limit,
    settings: &LimitSettings,
    limit: &Limit,
) -> Checked<Option<Method>> {
    let is_auto = settings.amounts().any(|(_, amount)| amount.0.is_none());
    let observe = match (raw.learns, &raw.observe) {
        (Some(_), _) if !is_auto => {
            return Err(Mistake::new(
                "`learn` finds this limit's amount; add a limit of your own to set one",
            ));
        }
        (Some(Learns::FromCommonHeaders), _) => return Ok(Some(Method::CommonHeaders)),
        (Some(Learns::FromThrottles), _) => return Ok(Some(Method::Throttles)),
        (None, observe) => observe.as_ref(),
    };
    let has_source = observe.is_some_and(|it| {
        it.limit.is_some() || it.used.is_some() || (it.refill.is_some() && settings.start.is_some())
    });
    let needs = "`auto` needs `observe.limit`, to say where replies state the amount; \
                 where they state none, use `learn: true` on the provider";
    ensure(has_source || !is_auto, needs).at(key)?;
    let Some(observe) = observe.filter(|it| is_auto || observe::states_amounts(it)) else {
        return Ok(None);
    };
    let mut sources = observe::amounts(observe, &limit.kind).at("observe")?;
    // What replies state is for the declared `per`, and says nothing of an override with another.
    let per = |per: &Option<raw::Text>| {
        per.as_ref().map(|per| raw::span(&per.0).ok_or(per.0.to_lowercase()))
    };
    if !is_auto && per(&settings.per) != per(&raw.per) {
        (sources.amount, sources.window, sources.refill) = (None, None, None);
    }
    // An amount that is typed in place of `auto` covers all the limit's calls, if `when` can tell
    // which replies are about it.
    let replaces_auto =
        !is_auto && raw.settings(&LimitSettings::default()).amounts().any(|(_, it)| it.0.is_none());
    sources.pool.take_if(|_| replaces_auto && !sources.when.is_empty());
    Ok(Some(Method::Sources(Box::new(sources))))
}

fn kind(key: &str, settings: &LimitSettings, is_auto: bool) -> Checked<Kind> {
    for (other, given, applies) in [
        ("per", settings.per.is_some(), key != "concurrency"),
        ("spread", settings.spread.is_some(), key == "rate"),
        ("refill", settings.refill.is_some(), key == "bucket"),
        ("timezone", settings.timezone.is_some(), key == "quota"),
        ("start_day", settings.start_day.is_some(), key == "quota"),
    ] {
        ensure(!given || applies, &format!("it does not go with `{key}`; remove one of the two"))
            .at(other)?;
    }
    let needs = |other: &str| Mistake::new(format!("`{key}` needs `{other}`"));
    let per = || settings.per.as_ref().map(|per| per.0.as_str()).ok_or_else(|| needs("per"));
    let window = || {
        let text = per()?;
        let hint = "such as 1s, 5m or 1d (for a calendar month, use a quota)";
        let invalid = || Mistake::new(format!("`{text}` is not a duration {hint}"));
        raw::span(text).ok_or_else(invalid).and_then(at_least_1ms).at("per")
    };
    Ok(match key {
        "rate" => Kind::Rate { window: window()?, spread: Flag::or(&settings.spread, false) },
        "bucket" if is_auto && settings.refill.is_none() => {
            Kind::Bucket { refill: Amount::ZERO, per: window()? }
        }
        "bucket" => {
            let refill = settings.refill.as_ref().ok_or_else(|| needs("refill"))?.amount();
            ensure(refill > Amount::ZERO, "it must be more than 0").at("refill")?;
            Kind::Bucket { refill, per: window()? }
        }
        "quota" => Kind::Quota(Calendar {
            period: period(per()?, settings.start_day.as_ref().map(|day| day.0.as_str()))?,
            zone: raw::Zone::or(&settings.timezone, TimeZone::UTC),
        }),
        _ => Kind::Concurrency,
    })
}

fn period(per: &str, start_day: Option<&str>) -> Checked<Period> {
    use Period::{Day, Hour, Minute, Month, Week};
    let all = [Minute, Hour, Day, Week(Weekday::Monday), Month(1)];
    let unknown = || Mistake::unknown("calendar period", per, all.map(Period::name)).at("per");
    let period = all.into_iter().find(|period| period.name().eq_ignore_ascii_case(per));
    let started = match (period.ok_or_else(unknown)?, start_day) {
        (period, None) => Ok(period),
        (Week(_), Some(day)) => weekday(day).map(Week),
        (Month(_), Some(day)) => {
            let number = day.parse().ok().filter(|day| (1..=31).contains(day));
            number.map(Month).ok_or_else(|| Mistake::new("it must be from 1 to 31"))
        }
        _ => Err(Mistake::new("only a week or a month has a start day; remove this")),
    };
    started.at("start_day")
}

fn weekday(name: &str) -> Checked<Weekday> {
    let names = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
    let mut days = names.into_iter().zip(Weekday::Monday.cycle_forward());
    let found = days.find(|(known, _)| known.eq_ignore_ascii_case(name));
    found.map(|(_, day)| day).ok_or_else(|| Mistake::unknown("weekday", name, names))
}
