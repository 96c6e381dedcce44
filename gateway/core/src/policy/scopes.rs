//! The names that a scope can have, and a call's value for each. Whatever could be a secret
//! leaves this module only as a keyed hash.

use std::borrow::Cow;
use std::collections::HashSet;

use super::accounts::Accounts;
use super::locations::{Location, Locations, RequestParts};
use super::names::{NONE, showable};
use crate::model::{Label, Name, Pattern, Refusal, Scope};

/// One name that a provider's scopes use, such as `account` or `model`, and how a call's value for
/// it is read. `account` is always the provider's first dimension.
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
    Value(DeclaredValue),
    /// The model that `usage` reads.
    Model,
    /// The same for every call of the provider.
    Constant(Name),
}

/// A value that the policy names, which may have wildcards.
#[derive(Clone)]
pub(super) struct Wanted {
    pub text: Name,
    /// `None` if it has no wildcard.
    pub pattern: Option<Pattern>,
}

impl Wanted {
    pub fn fits(&self, value: &str) -> bool {
        self.text == value || self.pattern.as_ref().is_some_and(|it| it.fits_with_case(value))
    }

    /// Of several that fit a value, the one with the highest rank is meant.
    pub fn rank(&self) -> usize {
        if self.pattern.is_some() {
            self.text.replace('*', "").len()
        } else {
            usize::from(u16::MAX)
        }
    }
}

/// A declared value, a path capture or the host.
pub(super) struct DeclaredValue {
    pub locations: Locations,
    pub show: bool,
    /// Patterns and the names that replace a value which fits them. The longest pattern comes
    /// first.
    pub aliases: Vec<(Pattern, Name)>,
    /// The wildcards that the policy names. A value that fits one is shown, so that it can be matched later.
    pub wildcards: Vec<Pattern>,
}

/// The names of one scope in order, each with the index of its [`Dimension`].
#[derive(Clone, Default, PartialEq)]
pub(super) struct ScopeNames(pub Vec<(Name, usize)>);

impl ScopeNames {
    /// A call's scope. `values` has the call's value for each of the provider's dimensions.
    pub fn scope(&self, values: &[Label]) -> Scope {
        Scope::new(self.0.iter().map(|(name, index)| (name.as_str(), values[*index].text.as_str())))
    }

    pub fn is_listed(&self, values: &[Label]) -> bool {
        self.dimensions().all(|index| values[index].listed)
    }

    pub fn dimensions(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|(_, index)| *index)
    }

    pub fn to_vec(&self) -> Vec<Name> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }
}

impl Dimension {
    pub fn label(&self, parts: &RequestParts<'_>) -> Result<Label, Refusal> {
        let caller = parts.request.caller;
        let text = match &self.reader {
            Reader::Account(accounts) => return Ok(accounts.find(parts, &self.listed)?.label),
            Reader::Caller => caller.name.text.clone(),
            Reader::Group => caller.group.clone().unwrap_or(NONE),
            Reader::Route => parts.route.cloned().unwrap_or(NONE),
            Reader::Value(declared) => declared.name(parts, &self.listed)?,
            Reader::Model => parts.model.map_or(NONE, showable),
            Reader::Constant(text) => text.clone(),
        };
        Ok(Label { listed: self.listed.contains(&text), text })
    }

    /// `Some` for a declared value, a path capture or the host.
    pub fn declared(&self) -> Option<&DeclaredValue> {
        if let Reader::Value(declared) = &self.reader { Some(declared) } else { None }
    }

    pub fn accounts(&self) -> Option<&Accounts> {
        if let Reader::Account(accounts) = &self.reader { Some(accounts) } else { None }
    }

    pub fn locations(&self) -> Option<&Locations> {
        let declared = self.declared().map(|declared| &declared.locations);
        declared.or(self.accounts().map(|accounts| &accounts.locations))
    }
}

impl DeclaredValue {
    /// Whether its values appear as they are, and not as hashes.
    pub fn is_shown(&self) -> bool {
        self.show || self.locations.list == [Location::Host]
    }

    pub fn is_capture(&self) -> bool {
        matches!(self.locations.list[..], [Location::Capture(_)])
    }

    pub fn alias_of(&self, value: &str) -> Option<&Name> {
        self.aliases.iter().find(|(pattern, _)| pattern.fits(value)).map(|(_, alias)| alias)
    }

    fn name(&self, parts: &RequestParts<'_>, listed: &HashSet<Name>) -> Result<Name, Refusal> {
        let Some((location, mut value)) = self.locations.read(parts)? else { return Ok(NONE) };
        if !self.locations.jwt_claims.is_empty() {
            // Use the claims or nothing. Falling back to the token would let `show` reveal it.
            match self.locations.claims_of_key(&value) {
                Some(claims) => value = Cow::Owned(claims),
                None => return Ok(NONE),
            }
        }
        if listed.contains(&*value) {
            return Ok(value.as_ref().into());
        }
        Ok(match self.alias_of(&value) {
            Some(alias) => alias.clone(),
            None if self.wildcards.iter().any(|it| it.fits_with_case(&value)) => showable(&value),
            None if self.show || *location == Location::Host => showable(&value),
            None => parts.keys.keyed_hash(value.as_bytes()),
        })
    }
}
