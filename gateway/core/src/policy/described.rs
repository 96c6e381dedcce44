//! Calls that are only described, in a demand file or an access log, and have no HTTP request.

use std::collections::BTreeMap;

use super::accounts::Accounts;
use super::error::{At, Checked, Mistake};
use super::names::{ANONYMOUS, NONE, SHARED};
use super::raw::Unlisted;
use super::scopes::{Dimension, Reader};
use super::{BodySummary, Call, Caller, Policy, Provider};
use crate::model::{Label, Name, Priority};

/// A call, by the names that the policy would give to its parts.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct CallDescription {
    pub provider: Name,
    pub route: Option<Name>,
    pub account: Option<Name>,
    pub caller: Option<Name>,
    pub priority: Option<Priority>,
    /// Declared values, path captures and the host. Those that no scope uses are ignored.
    pub values: BTreeMap<Name, Name>,
}

impl Policy {
    /// The call and the caller that `described` stands for. Costs are those of a request without a
    /// body.
    pub fn describe(&self, described: &CallDescription) -> Checked<(Call, Caller)> {
        let providers = self.providers.iter().map(|provider| provider.name.as_str());
        let unknown = || Mistake::unknown("provider", &described.provider, providers);
        let provider = self.provider(&described.provider).ok_or_else(unknown).at("provider")?;
        let caller = self.caller_or_anyone(described.caller.as_deref()).at("caller")?;
        if described.caller.is_some() && !provider.serves(&caller) {
            let cause = format!("`{}` does not apply to `{}`", provider.name, caller.name.text);
            return Err(Mistake::new(cause)).at("caller");
        }
        let matcher = described.route.as_ref().map(|name| {
            let routes = provider.patterns.iter().map(|matcher| matcher.route.name.as_str());
            let found = provider.patterns.iter().find(|matcher| matcher.route.name == name);
            found.ok_or_else(|| Mistake::unknown("route", name, routes))
        });
        let matcher = matcher.transpose().at("route")?;
        let values = provider.dimensions.iter().map(|known| described.label(known, &caller));
        let values = values.collect::<Checked<_>>().at("account")?;
        let priority = described.priority.unwrap_or(caller.priority).min(caller.top_priority);
        let model = described.values.get("model").map(Name::as_str);
        let has_model = model.is_some() && provider.usage.is_some();
        let bill = has_model.then(|| provider.bill(model, true, &BodySummary::default())).flatten();
        let call = Call::new(
            provider,
            matcher,
            &caller,
            priority,
            values,
            (&BodySummary::default(), None),
            bill,
        );
        Ok((call, caller))
    }

    /// Looks up a caller by name. Without a name it returns an anonymous caller with no group and
    /// no reserve, even if the running gateway would demand a name.
    pub fn caller_or_anyone(&self, name: Option<&str>) -> Checked<Caller> {
        let Some(name) = name else {
            return Ok(Caller::labelled(Label { text: ANONYMOUS, listed: true }));
        };
        let unknown = || Mistake::unknown("caller", name, self.callers.keys().map(Name::as_str));
        self.caller_named(name).ok_or_else(unknown)
    }
}

impl Provider {
    /// The names that [`CallDescription::values`] can give a value.
    pub(super) fn value_names(&self) -> impl Iterator<Item = &str> {
        let values = self.dimensions.iter().filter(|one| one.declared().is_some());
        values.map(|dimension| dimension.name.as_str()).chain(self.usage.as_ref().map(|_| "model"))
    }
}

impl CallDescription {
    fn label(&self, dimension: &Dimension, caller: &Caller) -> Checked<Label> {
        let text = match &dimension.reader {
            Reader::Account(accounts) => self.account(accounts, dimension, caller)?,
            Reader::Caller => caller.name.text.clone(),
            Reader::Group => caller.group.clone().unwrap_or(NONE),
            Reader::Route => self.route.clone().unwrap_or(NONE),
            Reader::Model => self.values.get("model").cloned().unwrap_or(NONE),
            Reader::Constant(text) => text.clone(),
            Reader::Value(declared) => self.values.get(&dimension.name).map_or(NONE, |value| {
                declared
                    .alias_of(value)
                    .filter(|_| !dimension.listed.contains(value))
                    .unwrap_or(value)
                    .clone()
            }),
        };
        Ok(Label { listed: dimension.listed.contains(&text), text })
    }

    fn account(&self, accounts: &Accounts, known: &Dimension, caller: &Caller) -> Checked<Name> {
        let only_one = accounts.locations.list.is_empty();
        let Some(name) = &self.account else {
            return Ok(accounts.fallback(&caller.name.text).0);
        };
        match accounts.unlisted {
            _ if known.listed.contains(name) => Ok(name.clone()),
            Unlisted::Separate if !only_one => Ok(name.clone()),
            Unlisted::Shared => Ok(SHARED),
            _ => Err(Mistake::unknown("account", name, known.listed.iter().map(Name::as_str))),
        }
    }
}
