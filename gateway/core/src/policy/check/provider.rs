//! Checks one provider.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;

use super::common::{
    KnownCallers, at_least_1ms, at_least_one, attempts, each, each_named, non_empty,
};
use super::scopes::{Hosts, ScopeBuilder};
use super::{accounts, credential, deferral, limit, refusal, route, shared, throttle, usage};
use crate::breaker::{BreakerRule, Trigger};
use crate::model::{Mode, Name, Origin, Partition};
use crate::policy::allow::Allowed;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::hosts::HostPattern;
use crate::policy::limits::ScopedLimit;
use crate::policy::names::ANONYMOUS;
use crate::policy::path::Paths;
use crate::policy::raw::{self, Count, Either, Flag, Percent, Span};
use crate::policy::scopes::ScopeNames;
use crate::policy::{BaseUrl, Docs, Provider, Retry, escapes_root};

pub fn host_patterns(raw: &raw::Provider) -> Checked<Hosts> {
    let listed = each(&raw.hosts, |raw::Text(host)| {
        let forms = "api.example, api.example:8443, \"*.example\" or \"*\"";
        let invalid = || Mistake::new(format!("`{host}` is not a host; write it like {forms}"));
        HostPattern::parse(host).map(|pattern| ("hosts", pattern)).ok_or_else(invalid)
    });
    let mut hosts = listed.at("hosts")?;
    let implied = base_url(raw)?.and_then(|base| HostPattern::parse(&base.origin.authority()));
    hosts.extend(implied.map(|pattern| ("base_url", pattern)));
    ensure(!hosts.is_empty(), "a provider needs `hosts` or a `base_url`")?;
    Ok(hosts)
}

/// What a provider needs of the rest of the policy.
pub struct Context<'a> {
    pub callers: &'a mut KnownCallers,
    pub folder: &'a Path,
    /// The owner of the top-level limits, and their keys. `None` while that owner is itself checked.
    pub shared: Option<(&'a Provider, &'a raw::Provider)>,
}

pub fn provider(
    name: &str,
    raw: &raw::Provider,
    hosts: &Hosts,
    Context { callers: known_callers, folder, shared }: Context<'_>,
    allowed: impl FnOnce(&mut ScopeBuilder<'_>) -> HashMap<Name, Allowed>,
) -> Checked<Provider> {
    let callers = non_empty(&raw.callers).at("callers")?;
    let callers = callers.map(|names| each(names, |name| known_callers.resolve(&name.0)));
    let callers = callers.transpose().at("callers")?.map(BTreeSet::from_iter);

    let patterns = each_named(&raw.routes, |_, route| route::patterns(route)).at("routes")?;
    let base_origin = base_url(raw)?.map(|base| base.origin);
    let mut credentials =
        credential::credentials((name, raw), base_origin, !known_callers.declared.is_empty())?;
    let mut scopes = ScopeBuilder::new(
        raw,
        hosts,
        patterns.iter().flatten(),
        known_callers,
        credentials.as_mut(),
    )?;
    let mut account_names = Default::default();
    if let Some(known) = scopes.dimensions[0].accounts() {
        account_names = accounts::names(raw, known)?;
        let hosts = hosts.iter().map(|(_, host)| host);
        credentials.as_mut().map(|it| credential::fit_to_accounts(it, known, hosts)).transpose()?;
    }
    let requested_plans = scopes.requested_plans().at("plan").at("account")?;
    scopes.is_shared = shared.is_none();
    let mut limits = limit::limits(&mut scopes)?;
    let declared = limits.iter().map(|limit| limit.declared.limit.clone()).collect();
    limits
        .extend(shared.into_iter().flat_map(|shared| shared::covering(name, shared, &mut scopes)));
    let usage =
        raw.usage.as_ref().map(|it| usage::rules(it, &mut scopes)).transpose().at("usage")?;
    let prices =
        raw.prices.as_ref().map(|it| usage::prices(it, folder)).transpose().at("prices")?;
    let uncounted =
        "prices need `usage`, to say where replies state their tokens; the LLM presets have it";
    ensure(prices.is_none() || usage.is_some(), uncounted).at("prices")?;
    let (throttling, pause_scopes) = throttle::throttling(&mut scopes).at("throttle")?;
    let allowed = allowed(&mut scopes);
    let queue = common_names(&limits).unwrap_or_else(ScopeBuilder::account_only);
    let (routed, unrouted) = route::route_rules(
        &limits,
        pause_scopes.iter().chain([&queue]),
        requested_plans.as_ref().map(|it| &it.locations),
        &mut scopes,
    )?;
    let (tree, patterns) = route::matchers(raw, patterns, routed).at("routes")?;

    let paths = raw.paths.unwrap_or_default();
    let accounts = scopes.dimensions.iter().take(1).flat_map(|account| &account.listed);
    let mut named_accounts: Vec<_> = accounts.filter(|name| **name != ANONYMOUS).cloned().collect();
    named_accounts.sort_unstable();
    let timeout = |span, seconds| at_least_1ms(Span::or(span, Duration::from_secs(seconds)));
    Ok(Provider {
        partition: if shared.is_some() { Partition::new(name) } else { Partition::SHARED },
        name: name.into(),
        mode: Mode::Enforce,
        credentials,
        was: raw.was.as_ref().map(|it| it.0.clone()),
        account_names,
        requested_plans,
        base_url: base_url(raw)?,
        docs: raw.docs.as_ref().map(docs).transpose().at("docs")?.unwrap_or_default(),
        named_accounts,
        limits: declared,
        usage: usage.map(Arc::new),
        prices,
        pause_scopes: pause_scopes.iter().map(ScopeNames::to_vec).collect(),
        max_wait: Span::or(&raw.queue.max_wait, Duration::from_secs(10)),
        max_queue: Count::or(&raw.queue.max_size, 10_000),
        max_scopes: at_least_one(&raw.max_scopes).at("max_scopes")?.unwrap_or(100_000),
        connect_timeout: timeout(&raw.timeout.connect, 10).at("connect").at("timeout")?,
        idle_timeout: timeout(&raw.timeout.idle, 600).at("idle").at("timeout")?,
        margin: Span::or(&raw.margin, Duration::from_millis(100)),
        latency_credit: Flag::or(&raw.latency_credit, true),
        retry: retry(&raw.retry).at("retry")?,
        throttling,
        breaker: breaker(&raw.breaker).at("breaker")?,
        deferral: deferral::deferral(raw).at("defer")?,
        x_ratelimit: Flag::or(&raw.x_ratelimit_headers, false),
        request_id_headers: raw.request_id_header.as_ref().map_or_else(
            || vec![http::HeaderName::from_static("x-request-id")],
            |all| all.iter().map(|it| it.0.clone()).collect(),
        ),
        strips_tracing: Flag::or(&raw.strip_tracing, false),
        hosts: hosts.iter().map(|(_, pattern)| pattern.clone()).collect(),
        callers,
        allowed,
        dimensions: scopes.dimensions,
        scoped_limits: limits,
        pause_names: pause_scopes,
        queue,
        refusals: each(&raw.refusals, refusal::rule).at("refusals")?,
        paths,
        caseless_tree: (paths != Paths::Exact).then(|| route::caseless(&patterns)),
        tree,
        patterns,
        unrouted,
    })
}

/// The scope names that all the limits have in their `by`. Calls that differ in one of these share
/// no budget, so they can wait in separate queues.
fn common_names(limits: &[ScopedLimit]) -> Option<ScopeNames> {
    let mut common = limits.first()?.by.clone();
    common.0.retain(|name| limits.iter().all(|limit| limit.by.0.contains(name)));
    Some(common)
}

fn base_url(raw: &raw::Provider) -> Checked<Option<BaseUrl>> {
    // The URL is not quoted, since one that is refused may well hold a password.
    let form = "write it like https://api.example/v1, with no user, query or dot segments";
    let invalid = || Mistake::new(form);
    let parse = |url: &raw::Text| web_address(&url.0).filter(|_| !url.0.contains(['?', '#']));
    raw.base_url.as_ref().map(|url| parse(url).ok_or_else(invalid)).transpose().at("base_url")
}

/// Uses `http::Uri`, which keeps the path as written. The `url` crate would resolve `/a/../b` and
/// turn the host `127.1` into `127.0.0.1`, and so change what is refused and what is sent.
fn web_address(url: &str) -> Option<BaseUrl> {
    let uri: Uri = url.parse().ok()?;
    let tls = match uri.scheme_str()?.to_lowercase().as_str() {
        "https" => true,
        "http" => false,
        _ => return None,
    };
    let origin = Origin::parse(uri.authority()?.as_str(), tls)?;
    let path = uri.path().trim_end_matches('/');
    (!path.split('/').any(escapes_root)).then(|| BaseUrl { origin, path: path.to_owned() })
}

fn docs(raw: &raw::Docs) -> Checked<Docs> {
    let url = raw.url.as_ref().map(|url| url.0.clone());
    let valid = url.as_ref().is_none_or(|url| web_address(url).is_some());
    ensure(valid, "it must be an http or https URL").at("url")?;
    Ok(Docs { url, reviewed: raw.reviewed.as_ref().map(|date| date.0) })
}

fn breaker(raw: &Option<Either<Flag, raw::Breaker>>) -> Checked<Option<BreakerRule>> {
    let raw = match raw {
        None | Some(Either::Short(Flag(false))) => return Ok(None),
        Some(Either::Short(Flag(true))) => &raw::Breaker::default(),
        Some(Either::Long(raw)) => raw,
    };
    let after = at_least_one(&raw.after).at("after")?.unwrap_or(5);
    let on = match non_empty(&raw.on).at("on")? {
        Some(failures) => failures.iter().map(|failure| failure.0.clone()).collect(),
        None => vec![Trigger::Connect, Trigger::Timeout, Trigger::Statuses(500..=599)],
    };
    Ok(Some(BreakerRule { after: after.try_into().unwrap_or(u32::MAX), on }))
}

fn retry(raw: &raw::Retry) -> Checked<Retry> {
    Ok(Retry {
        attempts: attempts(Count::or(&raw.attempts, 1))?,
        budget: Percent::or(&raw.budget, 0.1),
        idempotency_header: raw.idempotency_header.as_ref().map(|header| header.0.clone()),
    })
}
