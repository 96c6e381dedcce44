//! Checks a provider's `throttle` section.

use std::time::Duration;

use compact_str::format_compact;

use super::common::{at_least_1ms, each, known, named, non_empty};
use super::scopes::ScopeBuilder;
use super::source::source;
use crate::model::{
    Backoff, Condition, Outcome, Pattern, Rule, Throttling, Unreadable, WaitSource,
};
use crate::policy::error::{At, Checked, ensure};
use crate::policy::raw::{self, Either, Span};
use crate::policy::scopes::ScopeNames;

/// Also returns the names of every scope that a pause can have.
pub fn throttling(scopes: &mut ScopeBuilder<'_>) -> Checked<(Throttling, Vec<ScopeNames>)> {
    let provider = scopes.raw;
    let raw = &provider.throttle;
    let mut pause_scopes = vec![ScopeNames::default(), ScopeBuilder::account_only()];
    let mut add_scope = |names: Option<&[raw::Text]>| -> Checked<_> {
        let names = scopes.scope_names(names).at("pause")?;
        if !pause_scopes.contains(&names) {
            pause_scopes.push(names.clone());
        }
        Ok(names.to_vec())
    };
    let pause = add_scope(raw.pause.as_deref())?;
    let mut number = 0;
    let rules = each(&raw.rules, |written| {
        number += 1;
        let pause = written.pause.as_deref().map(|names| add_scope(Some(names))).transpose()?;
        Ok(Rule { pause, ..rule(written, number, provider)? })
    });
    let throttling = Throttling {
        rules: rules.at("rules")?,
        pause,
        pause_declared: raw.pause.is_some(),
        backoff: backoff(&raw.backoff).at("backoff")?,
        ramp: Span::or(&raw.ramp, Duration::from_secs(3)),
        unreadable: raw.unreadable.unwrap_or(Unreadable::Backoff),
    };
    Ok((throttling, pause_scopes))
}

pub fn condition(raw: &raw::Condition) -> Checked<Condition> {
    let any_of = match non_empty(&raw.matches).at("matches")? {
        Some(patterns) => patterns.iter().map(|pattern| Pattern::new(&pattern.0)).collect(),
        None => vec![Pattern::new("*")],
    };
    Ok(Condition { source: source(raw.location())?, any_of })
}

/// If only one of `first` and `max` is given, the other's default moves so that `first <= max`.
fn backoff(raw: &raw::Backoff) -> Checked<Backoff> {
    let first = Span::or(&raw.first, Span::or(&raw.max, Duration::MAX).min(Duration::from_secs(1)));
    let max = Span::or(&raw.max, first.max(Duration::from_secs(60)));
    ensure(first <= max, "it is less than `first`; raise it, or lower `first`").at("max")?;
    Ok(Backoff { max: at_least_1ms(max).at("max")?, first: at_least_1ms(first).at("first")? })
}

fn rule(raw: &raw::Rule, number: usize, provider: &raw::Provider) -> Checked<Rule> {
    ensure(raw.status.len() + raw.when.len() > 0, "a rule needs `status` or `when`")?;
    let outcome = match raw.outcome {
        Some(raw::Outcome::Throttled) | None => Outcome::Throttled,
        Some(raw::Outcome::Ignore) => Outcome::Ignore,
        Some(raw::Outcome::Exhausted) => Outcome::Exhausted {
            probe: at_least_1ms(Span::or(&raw.probe, Duration::from_secs(300))).at("probe")?,
        },
    };
    let probes = matches!(outcome, Outcome::Exhausted { .. });
    ensure(probes || raw.probe.is_none(), "it needs `outcome: exhausted`").at("probe")?;
    if outcome == Outcome::Ignore {
        let idle = "a rule that ignores a reply pauses nothing; remove this";
        ensure(raw.pause.is_none(), idle).at("pause")?;
        ensure(raw.wait.is_empty(), idle).at("wait")?;
        ensure(raw.max_pause.is_none(), idle).at("max_pause")?;
    }
    let name = raw.name.as_ref().map(|name| named(&name.0)).transpose().at("name")?;
    let routes = non_empty(&raw.routes).at("routes")?.unwrap_or_default();
    Ok(Rule {
        name: name.unwrap_or_else(|| format_compact!("rule-{number}")),
        statuses: raw.status.iter().map(|statuses| statuses.0.clone()).collect(),
        routes: each(routes, |name| known("route", &name.0, &provider.routes)).at("routes")?,
        conditions: each(&raw.when, condition).at("when")?,
        outcome,
        pause: None,
        wait: each(&raw.wait, |written| wait(written, provider)).at("wait")?,
        max_pause: raw
            .max_pause
            .as_ref()
            .map(|it| at_least_1ms(it.0))
            .transpose()
            .at("max_pause")?,
    })
}

fn wait(raw: &Either<Span, raw::Wait>, provider: &raw::Provider) -> Checked<WaitSource> {
    let raw = match raw {
        Either::Short(span) => return Ok(WaitSource::Fixed(span.0)),
        Either::Long(raw) => raw,
    };
    if let Some(refill) = &raw.refill {
        ensure(raw.format.is_none() && raw.reset.is_none(), "it takes no `format` or `reset`")
            .at("refill")?;
        return Ok(WaitSource::Refill {
            needed: source(raw.location())?,
            left: raw.left.as_ref().map(|left| source(left.location())).transpose().at("left")?,
            each_second: source(refill.location()).at("refill")?,
        });
    }
    ensure(raw.left.is_none(), "it goes with `refill`; add that, or remove it").at("left")?;
    let Some(raw::Text(limit)) = &raw.reset else {
        return Ok(WaitSource::Reply(source(raw.location())?, raw.format.unwrap_or_default()));
    };
    let alone = matches!(
        raw.location(),
        raw::ReplyLocation {
            header: [],
            item: None,
            member: [],
            json: None,
            form: None,
            pattern: None
        }
    ) && raw.format.is_none();
    ensure(alone, "`reset` stands alone; make each other source its own item of the list")?;
    let resets =
        provider.limits.get(limit.as_str()).is_none_or(|limit| limit.concurrency.is_none());
    ensure(resets, "a limit on concurrency never resets; name another limit").at("reset")?;
    known("limit", limit, &provider.limits).map(WaitSource::Reset).at("reset")
}
