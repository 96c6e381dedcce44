//! Declared values, and the names and values that scopes refer to.

use std::cmp::Reverse;
use std::collections::HashSet;

use compact_str::format_compact;

use super::accounts;
use super::common::{KnownCallers, each, each_named};
use super::credential::holds_credential;
use crate::model::{CacheRule, Name, Origin, Pattern};
use crate::policy::Credentials;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::hosts::HostPattern;
use crate::policy::locations::{Location, Locations};
use crate::policy::names::{ANONYMOUS, NONE, SCOPE_NAMES};
use crate::policy::plans::RequestedPlans;
use crate::policy::raw::{self, Flag};
use crate::policy::routes::RoutePattern;
use crate::policy::scopes::{DeclaredValue, Dimension, Reader, ScopeNames, Wanted};

/// A provider's host patterns, each with the key that gave it: `hosts` or `base_url`.
pub type Hosts = Vec<(&'static str, HostPattern)>;

/// Collects one provider's dimensions. Each is added when a limit, a pause or a weight first names
/// it.
pub struct ScopeBuilder<'a> {
    pub dimensions: Vec<Dimension>,
    pub callers: &'a mut KnownCallers,
    pub raw: &'a raw::Provider,
    captures: HashSet<Name>,
    exact_hosts: Vec<Name>,
    /// It is for the top-level limits, which take any name and any value. Each provider then looks those up.
    pub is_shared: bool,
}

impl<'a> ScopeBuilder<'a> {
    pub fn new<'p>(
        raw: &'a raw::Provider,
        hosts: &Hosts,
        patterns: impl Iterator<Item = &'p RoutePattern>,
        callers: &'a mut KnownCallers,
        credentials: Option<&mut Credentials>,
    ) -> Checked<Self> {
        let captures = patterns.flat_map(RoutePattern::captures).cloned().collect();
        let exact_hosts = hosts.iter().filter_map(|(_, host)| host.exact_host()).cloned().collect();
        let mut scopes = ScopeBuilder {
            dimensions: Vec::new(),
            callers,
            raw,
            captures,
            exact_hosts,
            is_shared: false,
        };
        let account =
            scopes.account(hosts.iter().any(|(_, host)| host.is_every_host()), credentials)?;
        let values = each_named(&raw.values, |name, value| scopes.declared(name, value));
        scopes.dimensions = [account].into_iter().chain(values.at("values")?).collect();
        Ok(scopes)
    }

    pub fn account_only() -> ScopeNames {
        ScopeNames(vec![("account".into(), 0)])
    }

    /// The dimension that gives a top-level limit its value for `name`. A provider that has no such
    /// value gets one that is always `none`.
    pub fn shared_dimension(&mut self, name: &str, provider: &str) -> usize {
        let (reader, listed) = match name {
            "provider" => (Reader::Constant(provider.into()), provider.into()),
            "model" if self.raw.usage.is_some() && !self.raw.values.contains_key(name) => {
                (Reader::Model, NONE)
            }
            _ => match self.dimension(name) {
                Ok(index) => return index,
                Err(_) => (Reader::Constant(NONE), NONE),
            },
        };
        // No policy can write such a name, so it hides none of the provider's own.
        let name = format_compact!("*{name}");
        self.dimensions.iter().position(|known| known.name == name).unwrap_or_else(|| {
            self.dimensions.push(Dimension { name, reader, listed: [listed].into() });
            self.dimensions.len() - 1
        })
    }

    /// Resolves the names in a `by` or a `pause`. The default is `[account]`.
    pub fn scope_names(&mut self, names: Option<&[raw::Text]>) -> Checked<ScopeNames> {
        let Some(names) = names else { return Ok(ScopeBuilder::account_only()) };
        let indexes = each(names, |name| self.dimension(&name.0))?;
        let named = indexes.into_iter().map(|index| (self.dimensions[index].name.clone(), index));
        let mut names: Vec<_> = named.collect();
        names.sort();
        names.dedup();
        Ok(ScopeNames(names))
    }

    /// The index of the dimension of this name, which is added if it is new.
    pub fn dimension(&mut self, written: &str) -> Checked<usize> {
        let built_in = SCOPE_NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(written));
        let name = built_in.unwrap_or(written);
        if let Some(index) = self.dimensions.iter().position(|known| known.name == name) {
            return Ok(index);
        }
        let captured = self.captures.contains(name);
        if captured && built_in.is_some() {
            let cause = format!("`{written}` is built in, and also a capture; rename the capture");
            return Err(Mistake::new(cause));
        }
        let value = |location| {
            let locations = Locations { list: vec![location], ..Locations::default() };
            Reader::Value(DeclaredValue {
                locations,
                show: false,
                aliases: Vec::new(),
                wildcards: Vec::new(),
            })
        };
        let callers = self.callers.declared.values().map(|(caller, _)| caller);
        let (reader, listed, fallback): (_, Vec<Name>, _) = match name {
            "caller" => (Reader::Caller, callers.map(|c| c.name.text.clone()).collect(), ANONYMOUS),
            "group" => (Reader::Group, callers.filter_map(|c| c.group.clone()).collect(), NONE),
            _ if self.is_shared => (Reader::Model, Vec::new(), NONE),
            "route" => (Reader::Route, self.raw.routes.keys().map(Name::from).collect(), NONE),
            "host" => (value(Location::Host), self.exact_hosts.clone(), NONE),
            _ if captured => (value(Location::Capture(name.into())), Vec::new(), NONE),
            _ => {
                let values = self.raw.values.keys().map(String::as_str);
                let known = values.chain(self.captures.iter().map(Name::as_str)).chain(SCOPE_NAMES);
                return Err(Mistake::unknown("scope name", written, known));
            }
        };
        let listed = listed.into_iter().chain([fallback]).collect();
        self.dimensions.push(Dimension { name: name.into(), reader, listed });
        Ok(self.dimensions.len() - 1)
    }

    /// As [`ScopeBuilder::list`], for a value in which `*` stands for anything.
    pub fn wanted(&mut self, dimension: usize, value: &str) -> Checked<Wanted> {
        let Dimension { name, reader, listed } = &mut self.dimensions[dimension];
        let pattern = Pattern::with_case(value);
        let fits_listed = listed.iter().any(|it| pattern.fits_with_case(it));
        let is_usable = match reader {
            _ if !value.contains('*') => None,
            // In an endpoint, a star is how an id is written.
            Reader::Value(declared)
                if declared.locations.list.contains(&Location::Endpoint)
                    && declared.locations.capture.is_none() =>
            {
                None
            }
            // To be matched later, the value would have to be shown.
            Reader::Value(declared)
                if !declared.show && declared.locations.list.iter().any(holds_credential) =>
            {
                None
            }
            Reader::Value(declared) => {
                declared.wildcards.push(pattern.clone());
                Some(true)
            }
            Reader::Account(accounts) => Some(
                fits_listed
                    || accounts.show
                    || self.is_shared
                    || accounts.locations.list.contains(&Location::Host),
            ),
            Reader::Caller => Some(fits_listed || self.callers.declared.is_empty()),
            Reader::Group | Reader::Route => Some(fits_listed),
            Reader::Model | Reader::Constant(_) => Some(true),
        };
        match is_usable {
            None => Ok(Wanted { text: self.list(dimension, value)?, pattern: None }),
            Some(true) => Ok(Wanted { text: value.into(), pattern: Some(pattern) }),
            Some(false) => Err(Mistake::new(format!(
                "`{value}` fits no {name} that the policy names; check its spelling"
            ))),
        }
    }

    /// Records that an override or a weight names `value`, and returns it in the form that calls
    /// will have.
    fn list(&mut self, dimension: usize, value: &str) -> Checked<Name> {
        let Dimension { name, reader, listed } = &mut self.dimensions[dimension];
        let host = |locations: &Locations| {
            let origin =
                Origin::parse(value, true).filter(|_| locations.list.contains(&Location::Host));
            origin.filter(|origin| origin.port == 443).map(|origin| origin.host)
        };
        let found = match reader {
            _ if listed.contains(value) => Some(value.into()),
            Reader::Caller => Some(self.callers.resolve(value)?),
            Reader::Account(_) if self.is_shared => Some(value.into()),
            Reader::Account(accounts) => host(&accounts.locations),
            Reader::Value(declared) if declared.locations.list == [Location::Host] => {
                host(&declared.locations)
            }
            Reader::Value(_) | Reader::Model => Some(value.into()),
            Reader::Group | Reader::Route | Reader::Constant(_) => None,
        };
        let named = || listed.iter().map(Name::as_str).filter(|it| *it != NONE);
        let unknown = || Mistake::unknown(name, value, named());
        let value: Name = found.ok_or_else(unknown)?;
        listed.insert(value.clone());
        Ok(value)
    }

    fn account(
        &mut self,
        every_host: bool,
        credentials: Option<&mut Credentials>,
    ) -> Checked<Dimension> {
        let locations = match &self.raw.account {
            Some(account) => self.checked_locations(account.locations()).at("account")?,
            None if every_host => Locations { list: vec![Location::Host], ..Locations::default() },
            None => Locations::default(),
        };
        accounts::dimension(self.raw, locations, credentials, self.callers)
    }

    /// `None` unless `account` has `plan`.
    pub fn requested_plans(&self) -> Checked<Option<RequestedPlans>> {
        let Some(source) = self.raw.account.as_ref().and_then(|it| it.plan.as_ref()) else {
            return Ok(None);
        };
        ensure(!self.raw.plans.is_empty(), "the provider has no `plans`")?;
        let fixed = self.raw.accounts.iter().filter(|(_, account)| account.plan.is_some());
        Ok(Some(RequestedPlans {
            locations: self.checked_locations(source.locations())?,
            names: self.raw.plans.keys().map(Name::from).collect(),
            fixed: fixed.map(|(name, _)| name.into()).collect(),
            last: Default::default(),
        }))
    }

    fn declared(&self, name: &str, raw: &raw::Value) -> Checked<Dimension> {
        ensure(
            !SCOPE_NAMES.contains(&name.to_lowercase().as_str()),
            "this name is built in; choose another",
        )?;
        let locations = self.checked_locations(raw.locations())?;
        let show = Flag::or(&raw.show, false);
        let credential = |location: &Location| matches!(location, Location::Header(name) if CacheRule::is_credential(name));
        let secret = locations.jwt_claims.is_empty() && locations.list.iter().any(credential);
        ensure(
            !(show && secret),
            "this header holds a credential, which cannot be shown; remove `show`",
        )
        .at("show")?;

        let mut patterns = Vec::new();
        for (alias, texts) in &raw.aliases {
            patterns.extend(texts.iter().map(|pattern| (&pattern.0, alias)));
        }
        patterns.sort_by_key(|(pattern, _)| Reverse(pattern.len()));
        let aliases = patterns.into_iter().map(|(text, alias)| (Pattern::new(text), alias.into()));
        let listed = each_named(&raw.aliases, |alias, _| Ok(alias.into())).at("aliases")?;
        Ok(Dimension {
            name: name.into(),
            reader: Reader::Value(DeclaredValue {
                locations,
                show,
                aliases: aliases.collect(),
                wildcards: Vec::new(),
            }),
            listed: listed.into_iter().chain([NONE]).collect(),
        })
    }

    /// Refuses a capture that no route has. A `jwt` alone is read from `Authorization`.
    pub fn checked_locations(&self, mut found: Locations) -> Checked<Locations> {
        for location in &found.list {
            if let Location::Capture(name) = location
                && !self.captures.contains(name)
            {
                let known = self.captures.iter().map(Name::as_str);
                return Err(Mistake::unknown("capture", name, known)).at("path");
            }
        }
        if found.list.is_empty() {
            let needs =
                "it needs `header`, `query`, `path`, `json`, `form`, `endpoint`, `host` or `jwt`";
            ensure(!found.jwt_claims.is_empty(), needs)?;
            found.list.push(Location::Header(http::header::AUTHORIZATION));
        }
        let has_header = found.list.iter().any(|it| matches!(it, Location::Header(_)));
        let picks_part = found.item.is_some() || !found.members.is_empty();
        ensure(has_header || !picks_part, "`item` and `member` go with `header`")?;
        Ok(found)
    }
}
