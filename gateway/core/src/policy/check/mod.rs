//! From the raw types to a [`Policy`]: fills in defaults, resolves names, and refuses what cannot
//! work.

mod cost;
mod deferral;
mod limit;
mod provider;
mod route;
mod scopes;
mod server;
mod store;
mod throttle;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::callers::{Callers, Password};
use super::error::{At, Checked, Mistake, ensure};
use super::hosts::HostTable;
use super::scopes::ANONYMOUS;
use super::{Caller, Policy, raw};
use crate::model::{Label, Name, Priority};

/// What every provider is checked against, and adds to.
struct Context<'a> {
    callers: &'a Callers,
    caller_labels: HashSet<Name>,
}

/// The policy, and what is probably a mistake in it but does no harm.
pub(super) fn policy(raw: &raw::Policy, folder: &Path) -> Checked<(Policy, Vec<Mistake>)> {
    let version = raw.version.as_ref().map_or(1, |version| version.0);
    ensure(version == 1, "this release reads version 1 only").at("version")?;
    let callers: Callers = each_named(&raw.callers, caller).at("callers")?.into_iter().collect();
    let server = server::server(&raw.server, folder, !callers.is_empty()).at("server")?;

    let mut context = Context { callers: &callers, caller_labels: HashSet::from([ANONYMOUS]) };
    let mut hosts = HostTable::default();
    let mut warnings = Vec::from_iter(server::weak_secret(&server).map(|doubt| doubt.at("server")));
    let mut index = 0;
    let providers = each_named(&raw.providers, |name, written| {
        let patterns = provider::host_patterns(written)?;
        let provider = provider::provider(name, written, &patterns, &mut context)?;
        for (key, pattern) in &patterns {
            hosts.insert(pattern, provider.callers.as_deref(), index).map_err(|other| {
                let other = raw.providers.keys().nth(other).map_or("", String::as_str);
                Mistake::new(format!("the provider `{other}` has the same host and port")).at(key)
            })?;
        }
        index += 1;
        let doubts = route::unreachable(&provider).chain(route::foreign_captures(&provider));
        warnings.extend(doubts.map(|doubt| doubt.at(name).at("providers")));
        Ok(Arc::new(provider))
    });

    let policy = Policy {
        revision: Name::default(),
        server,
        deny_unmatched: raw.unmatched == Some(raw::Unmatched::Deny),
        providers: providers.at("providers")?,
        files: Vec::new(),
        warnings: Vec::new(),
        caller_labels: context.caller_labels,
        callers,
        hosts,
    };
    Ok((policy, warnings))
}

fn caller(name: &str, raw: &raw::Caller) -> Checked<(Name, (Caller, Password))> {
    let priority = raw.priority.map_or(Priority::Normal, Priority::from);
    let caller = Caller {
        name: Label { text: name.into(), listed: true },
        group: raw.group.as_ref().map(|group| named(&group.0)).transpose().at("group")?,
        priority,
        top_priority: priority,
        max_wait: raw.max_wait.as_ref().map(|wait| wait.0),
    };
    Ok((name.into(), (caller, Password::new(&raw.password.0))))
}

impl Context<'_> {
    /// Without `callers`, any name will do.
    fn caller(&mut self, name: &str) -> Checked<Name> {
        if self.callers.is_empty() {
            self.caller_labels.insert(name.into());
        } else if !self.callers.contains_key(name) {
            return Err(Mistake::unknown("caller", name, self.callers.keys().map(Name::as_str)));
        }
        Ok(name.into())
    }
}

/// Names go into headers, URLs and labels as they are.
pub(super) fn is_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=64).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(plain)
}

fn named(name: &str) -> Checked<Name> {
    let rule = "1 to 64 of A-Z, a-z, 0-9, -, _ and ., with no dot first";
    let invalid = || Mistake::new(format!("`{name}` cannot be a name; a name is {rule}"));
    is_name(name).then(|| name.into()).ok_or_else(invalid)
}

fn known<T>(thing: &str, name: &str, among: &raw::Named<T>) -> Checked<Name> {
    let unknown = || Mistake::unknown(thing, name, among.keys().map(String::as_str));
    among.contains_key(name).then(|| name.into()).ok_or_else(unknown)
}

fn each<T, U>(items: &[T], mut check: impl FnMut(&T) -> Checked<U>) -> Checked<Vec<U>> {
    items.iter().enumerate().map(|(index, item)| check(item).at(index)).collect()
}

fn each_named<'a, T, U>(
    items: &'a raw::Named<T>,
    mut check: impl FnMut(&'a str, &'a T) -> Checked<U>,
) -> Checked<Vec<U>> {
    items.iter().map(|(name, item)| named(name).and_then(|_| check(name, item)).at(name)).collect()
}

/// A list that narrows something. Empty, it could mean all or none.
fn narrowing<T>(list: &Option<raw::List<T>>) -> Checked<Option<&[T]>> {
    let empty = list.as_ref().is_some_and(|list| list.is_empty());
    ensure(!empty, "the list is empty; leave the key out to mean all")?;
    Ok(list.as_deref())
}

fn at_least_one(count: &Option<raw::Count>) -> Checked<Option<usize>> {
    let count = count.as_ref().map(|count| count.0);
    ensure(count != Some(0), "it must be at least 1").map(|()| count)
}

fn lasting(span: Duration) -> Checked<Duration> {
    ensure(span >= Duration::from_millis(1), "it must be at least 1ms").map(|()| span)
}
