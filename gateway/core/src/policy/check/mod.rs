//! From the raw types to a [`Policy`]: fills in defaults, resolves names, and refuses what cannot
//! work.

mod accounts;
mod allow;
mod cache;
mod common;
mod cost;
mod credential;
mod deferral;
mod learn;
mod limit;
mod observe;
mod pauses;
mod provider;
mod refusal;
mod route;
mod scopes;
mod server;
mod shared;
mod source;
mod store;
mod throttle;
mod unused;
mod usage;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use ring::digest::Digest;

use self::common::{KnownCallers, each_named, named, renames};
use self::provider::Context;
use self::scopes::ScopeBuilder;
use super::callers::{Callers, password_digest};
use super::error::{At, Checked, Mistake, ensure};
use super::hosts::HostTable;
use super::names::ANONYMOUS;
use super::{Caller, Policy, Provider, raw};
use crate::model::{Label, Name, Partition};

pub use self::common::{at_least_one, supported_version};

/// Returns the policy, and warnings about what is allowed but probably a mistake.
pub(super) fn policy(mut raw: raw::Policy, folder: &Path) -> Checked<(Policy, Vec<Mistake>)> {
    for (name, provider) in &mut raw.providers {
        provider.mode = provider.mode.or(raw.mode);
        learn::add_limits(provider).at(name).at("providers")?;
    }
    supported_version(&raw.version)?;
    let top = shared::take(&mut raw)?;
    let callers: Callers = each_named(&raw.callers, caller).at("callers")?.into_iter().collect();
    let server = server::server(&raw.server, folder, !callers.is_empty()).at("server")?;

    allow::providers_are_known(&raw)?;
    renames(&raw.providers, |provider| &provider.was).at("providers")?;
    let mut callers = KnownCallers { declared: callers, mentioned: HashSet::from([ANONYMOUS]) };
    let mut hosts = HostTable::default();
    let mut warnings = Vec::from_iter(server::weak_secret(&server).map(|weak| weak.at("server")));
    let context = Context { callers: &mut callers, folder, shared: None };
    let mut shared =
        provider::provider(Partition::SHARED_OWNER, &top, &Vec::new(), context, |_| {
            HashMap::new()
        })?;
    raw.mode.into_iter().for_each(|mode| shared.set_mode(mode));
    let mut index = 0;
    let mut mistake_in_allow = None;
    let providers = each_named(&raw.providers, |name, written| {
        let patterns = provider::host_patterns(written)?;
        // Such a mistake is in `callers`, and so must not get this provider's path.
        let allowed = |scopes: &mut ScopeBuilder<'_>| {
            allow::at_provider(name, &raw.callers, scopes)
                .map_err(|it| mistake_in_allow = Some(it))
                .unwrap_or_default()
        };
        let context = Context { callers: &mut callers, folder, shared: Some((&shared, &top)) };
        let mut provider = provider::provider(name, written, &patterns, context, allowed)?;
        let is_guarded =
            !callers.declared.is_empty() || server.listen.ip().to_canonical().is_loopback();
        let unguarded = "a credential needs top-level `callers` unless `server.listen` is on loopback, or whoever reaches the port could use it";
        ensure(is_guarded || provider.credentials.is_none(), unguarded).at("credential")?;
        written.mode.into_iter().for_each(|mode| provider.set_mode(mode));
        for (key, pattern) in &patterns {
            hosts.insert(pattern, provider.callers.as_ref(), index).map_err(|other| {
                let other = raw.providers.keys().nth(other).map_or("", String::as_str);
                Mistake::new(format!(
                    "the provider `{other}` has the same host and port; remove the host from one, \
                     or give each its own `callers`"
                ))
                .at(key)
            })?;
        }
        index += 1;
        let suspects = route::outside_base_url(&provider)
            .chain(route::misspelt_captures(&provider))
            .chain(pauses::wider_than_their_limits(&provider))
            .chain(unused::in_provider(written, &provider));
        warnings.extend(suspects.map(|warning| warning.at(name).at("providers")));
        Ok(Arc::new(provider))
    });

    mistake_in_allow.map_or(Ok(()), Err)?;
    let providers: Vec<Arc<Provider>> = providers.at("providers")?;
    shared::check_names(&shared, providers.iter().map(|it| &**it)).at("limits")?;
    warnings.extend(unused::elsewhere(&raw, (&top, &shared), &providers));
    let policy = Policy {
        revision: Name::default(),
        server,
        deny_unmatched: raw.unmatched == Some(raw::Unmatched::Deny),
        files: providers.iter().filter_map(|it| it.prices.as_ref()?.file.clone()).collect(),
        providers,
        shared: (!shared.limits.is_empty()).then(|| Arc::new(shared)),
        warnings: Vec::new(),
        caller_labels: callers.mentioned,
        callers: callers.declared,
        hosts,
        renamed: Default::default(),
        former_names: Default::default(),
        text: String::new(),
        variable_values: Vec::new(),
    };
    Ok((policy, warnings))
}

fn caller(name: &str, raw: &raw::Caller) -> Checked<(Name, (Caller, Digest))> {
    let priority = raw.priority.unwrap_or_default();
    let caller = Caller {
        name: Label { text: name.into(), listed: true },
        group: raw.group.as_ref().map(|group| named(&group.0)).transpose().at("group")?,
        priority,
        top_priority: priority,
        max_wait: raw.max_wait.as_ref().map(|wait| wait.0),
        has_allow: raw.allow.is_some(),
    };
    Ok((name.into(), (caller, password_digest(&raw.password.0))))
}
