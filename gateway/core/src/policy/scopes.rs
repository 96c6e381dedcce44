//! The names that a scope can have, and a call's value for each. Whatever could be a secret
//! leaves this module only as a keyed hash.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::names::{ANONYMOUS, DEFAULT, NONE, SHARED, showable};
use super::places::{Credential, Parts, Place, Places};
use super::raw::Unlisted;
use crate::model::{Label, Name, Pattern, Reason, Refusal, Scope};

/// One name that a provider's scopes use. `account` is always the first.
pub(super) struct Dimension {
    pub name: Name,
    pub reader: Reader,
    /// The values that the policy names.
    pub listed: HashSet<Name>,
}

pub(super) enum Reader {
    Account(Accounts),
    Caller,
    Group,
    Route,
    Value(Declared),
}

#[derive(Default)]
pub(super) struct Accounts {
    pub places: Places,
    pub by_key: HashMap<String, Name>,
    pub by_caller: HashMap<Name, Name>,
    pub unlisted: Unlisted,
}

/// A declared value, a path capture or the host.
pub(super) struct Declared {
    pub places: Places,
    pub show: bool,
    /// The longest pattern first.
    pub aliases: Vec<(Pattern, Name)>,
}

/// The names of one scope in order, each with the index of its [`Dimension`].
#[derive(Clone, Default, PartialEq)]
pub(super) struct Shape(pub Vec<(Name, usize)>);

impl Shape {
    /// `values` has a call's label for each dimension.
    pub fn scope(&self, values: &[Label]) -> Scope {
        Scope::new(self.0.iter().map(|(name, index)| (name.as_str(), values[*index].text.as_str())))
    }

    pub fn is_listed(&self, values: &[Label]) -> bool {
        self.dimensions().all(|index| values[index].listed)
    }

    pub fn dimensions(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|(_, index)| *index)
    }

    pub fn names(&self) -> Vec<Name> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }
}

impl Dimension {
    pub fn label(&self, parts: &Parts<'_>) -> Result<Label, Refusal> {
        let caller = parts.request.caller;
        let text = match &self.reader {
            Reader::Account(accounts) => accounts.name(parts, &self.listed)?,
            Reader::Caller => caller.name.text.clone(),
            Reader::Group => caller.group.clone().unwrap_or(NONE),
            Reader::Route => parts.route.cloned().unwrap_or(NONE),
            Reader::Value(declared) => declared.name(parts, &self.listed)?,
        };
        Ok(Label { listed: self.listed.contains(&text), text })
    }

    pub fn places(&self) -> Option<&Places> {
        match &self.reader {
            Reader::Account(Accounts { places, .. }) | Reader::Value(Declared { places, .. }) => {
                Some(places)
            }
            Reader::Caller | Reader::Group | Reader::Route => None,
        }
    }
}

impl Accounts {
    fn name(&self, parts: &Parts<'_>, listed: &HashSet<Name>) -> Result<Name, Refusal> {
        let of_caller = || self.by_caller.get(&parts.request.caller.name.text).cloned();
        let Some((place, value)) = self.places.read(parts)? else {
            let lacking = if self.places.places.is_empty() { DEFAULT } else { ANONYMOUS };
            return Ok(of_caller().unwrap_or(lacking));
        };
        let credential = match place {
            Place::Header(_) => Credential::parse(&value),
            _ => Credential::Bare(&value),
        };
        let claims = self.places.claims_of(credential.key());
        let mut forms = credential.forms().chain(claims.as_deref());
        if let Some(name) = forms.find_map(|key| self.by_key.get(key)).cloned().or_else(of_caller) {
            return Ok(name);
        }
        match (self.unlisted, place) {
            (_, Place::Host) if listed.contains(&*value) => Ok(value.as_ref().into()),
            (Unlisted::Separate, Place::Host) => Ok(showable(&value)),
            (Unlisted::Separate, _) => {
                Ok(parts.keys.conceal(claims.as_deref().unwrap_or(credential.key()).as_bytes()))
            }
            (Unlisted::Shared, _) => Ok(SHARED),
            (Unlisted::Deny, _) => {
                Err(Refusal::new(Reason::Denied, "The policy does not list this call's account."))
            }
        }
    }
}

impl Declared {
    fn name(&self, parts: &Parts<'_>, listed: &HashSet<Name>) -> Result<Name, Refusal> {
        let Some((place, mut value)) = self.places.read(parts)? else {
            return Ok(NONE);
        };
        if !self.places.jwt_claims.is_empty() {
            // Never the token itself, which `show` would then show.
            match self.places.claims_of(Credential::parse(&value).key()) {
                Some(claims) => value = Cow::Owned(claims),
                None => return Ok(NONE),
            }
        }
        if listed.contains(&*value) {
            return Ok(value.as_ref().into());
        }
        Ok(match self.aliases.iter().find(|(pattern, _)| pattern.fits(&value)) {
            Some((_, alias)) => alias.clone(),
            None if self.show || *place == Place::Host => showable(&value),
            None => parts.keys.conceal(value.as_bytes()),
        })
    }
}
