//! Turns the accounts and scopes that operators type into those that calls have, and lists the ones
//! to show before any call is made.

use std::collections::BTreeSet;

use super::accounts::Accounts;
use super::locations::{ApiKey, Location};
use super::names::showable;
use super::raw::Unlisted;
use super::scopes::{Dimension, Reader};
use super::{Caller, Policy, Provider};
use crate::model::{Name, Origin, Scope, SecretKeys};

/// Stands for any value that has spent nothing, in a scope that is only displayed.
pub const ANY: &str = "*";

impl Provider {
    /// The scopes of `caller` and of its group. An operator can pause these under any policy. One that
    /// a throttle can pause too is left out, since the call has that scope already.
    pub(super) fn operator_scopes(&self, caller: &Caller) -> impl Iterator<Item = Scope> {
        let both = [("caller", Some(&caller.name.text)), ("group", caller.group.as_ref())];
        both.into_iter().filter_map(|(name, value)| {
            let is_new = !self.pause_scopes.iter().any(|names| *names == [name]);
            Some(Scope::new([(name, value.filter(|_| is_new)?.as_str())]))
        })
    }

    /// The scope of `limit` for `account`, with [`ANY`] for its other values.
    pub fn unspent_scope(&self, limit: &str, account: &str) -> Scope {
        let by = self.scoped_limit(limit).map(|scoped| &scoped.by);
        let names = by.into_iter().flat_map(|by| &by.0).map(|(name, _)| name.as_str());
        Scope::new(names.map(|name| (name, if name == "account" { account } else { ANY })))
    }

    /// The account of the calls that carry `key`, unless their caller decides it.
    pub fn account_of_key(&self, key: &str, keys: &SecretKeys) -> Result<Name, String> {
        let accounts = self.dimensions.first().and_then(Dimension::accounts);
        let accounts = accounts.ok_or("this provider has no accounts")?;
        if accounts.show
            || accounts.locations.list.iter().all(|location| *location == Location::Host)
        {
            return Err(
                "this provider's accounts do not go by an API key; name the account instead".into(),
            );
        }
        let key = ApiKey::parse(key.trim());
        let claims = accounts.locations.claims_of(key.key());
        let mut forms = key.forms().chain(claims.as_deref());
        match (forms.find_map(|key| accounts.by_key.get(key)), accounts.unlisted) {
            (Some(name), _) => Ok(name.clone()),
            (None, Unlisted::Separate) => {
                Ok(keys.keyed_hash(claims.as_deref().unwrap_or(key.key()).as_bytes()))
            }
            (None, _) => Err("this API key is unlisted, and has no account of its own".into()),
        }
    }
}

impl Policy {
    /// The scope that an operator means by these names and values. It fails if pausing that scope
    /// would stop no call. No error repeats a value, which may be a key that was pasted by mistake.
    pub fn pause_scope(
        &self,
        provider: &Provider,
        mut pairs: Vec<(Name, Name)>,
    ) -> Result<Scope, String> {
        pairs.sort();
        let fits = |names: &Vec<Name>| names.iter().eq(pairs.iter().map(|(name, _)| name));
        if !provider.pause_scopes.iter().any(fits) {
            if let [(name, value)] = &pairs[..]
                && let Some(scope) = self.operator_scope(name, value)
            {
                return scope;
            }
            let forms = provider.pause_scopes.iter().filter(|names| !names.is_empty());
            let mut forms: BTreeSet<_> = forms.map(|names| names.join("=...,") + "=...").collect();
            forms.extend(["caller=...".into(), "group=...".into()]);
            return Err(format!(
                "{} can be paused as a whole or by {}; other scopes need its `throttle.pause`",
                provider.name,
                Vec::from_iter(forms).join(" or ")
            ));
        }
        for dimension in &provider.dimensions {
            if let Some((_, value)) = pairs.iter_mut().find(|(name, _)| *name == dimension.name) {
                *value = self.value_of(dimension, value).ok_or_else(|| unknown(dimension))?;
            }
        }
        Ok(Scope::new(pairs.iter().map(|(name, value)| (name.as_str(), value.as_str()))))
    }

    /// The scope of one caller or one group. `None` for any other name.
    pub(super) fn operator_scope(&self, name: &str, value: &str) -> Option<Result<Scope, String>> {
        let (found, known): (_, BTreeSet<_>) = match name {
            "caller" => (
                self.caller_named(value).filter(|_| !value.is_empty()).map(|it| it.name.text),
                self.callers().map(|it| it.name.text.as_str()).collect(),
            ),
            "group" => {
                let groups: BTreeSet<_> =
                    self.callers().filter_map(|it| it.group.as_deref()).collect();
                (groups.contains(value).then(|| value.into()), groups)
            }
            _ => return None,
        };
        Some(
            found
                .map(|value| Scope::new([(name, value.as_str())]))
                .ok_or_else(|| no_such(name, known)),
        )
    }

    /// `value` in the form that it has in a call's scope, or `None` if no call can have it.
    pub(super) fn value_of(&self, dimension: &Dimension, value: &str) -> Option<Name> {
        let hash = || SecretKeys::is_keyed_hash(value).then(|| value.to_ascii_lowercase().into());
        let locations = dimension.locations().map_or(&[][..], |locations| &locations.list);
        let is_host = locations.contains(&Location::Host);
        match &dimension.reader {
            _ if dimension.listed.contains(value) => Some(value.into()),
            Reader::Account(accounts) if accounts.unlisted != Unlisted::Separate => None,
            _ if is_host => Origin::parse(value, true).map(|origin| showable(&origin.host)),
            Reader::Caller => self.caller_named(value).map(|caller| caller.name.text),
            Reader::Account(accounts) if accounts.show => Some(showable(value)),
            Reader::Value(declared) if declared.show => Some(showable(value)),
            _ if !locations.is_empty() => hash(),
            _ => None,
        }
    }
}

fn unknown(dimension: &Dimension) -> String {
    let by_key =
        |all: &Accounts| all.unlisted == Unlisted::Separate && !all.locations.list.is_empty();
    let hashed = dimension.declared().is_some() || dimension.accounts().is_some_and(by_key);
    let others = if hashed { "; give any other as `outpace status` shows it" } else { "" };
    no_such(&dimension.name, dimension.listed.iter().map(Name::as_str).collect()) + others
}

fn no_such(name: &str, known: BTreeSet<&str>) -> String {
    let more = if known.len() > 20 { ", ..." } else { "" };
    let known = if known.is_empty() { vec!["none"] } else { known.into_iter().take(20).collect() };
    format!("no such {name}: the policy names {}{more}", known.join(", "))
}
