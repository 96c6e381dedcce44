//! Finds a call's account.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::locations::{ApiKey, Location, Locations, RequestParts};
use super::names::{ANONYMOUS, DEFAULT, SHARED, showable};
use super::raw::Unlisted;
use crate::model::{Label, Name, Reason, Refusal};

#[derive(Default)]
pub(super) struct Accounts {
    pub locations: Locations,
    pub by_key: HashMap<String, Name>,
    pub by_caller: HashMap<Name, Name>,
    /// The callers whose account has a credential that replaces any key of their own.
    pub with_credential: HashSet<Name>,
    /// The account that has the provider's own credential among its `keys`.
    pub credential_owner: Option<Name>,
    pub unlisted: Unlisted,
    /// The value is the account's name, and no secret.
    pub show: bool,
}

/// One provider's accounts that are stored under other names.
#[derive(Default)]
pub(super) struct AccountNames {
    /// By present name, as the policy gives it.
    pub was: HashMap<Name, Name>,
    /// The provider's fixed credential, under whose hash calls were counted while callers sent it.
    pub default_key: Option<String>,
    /// Stored names by shown name, and the reverse.
    pub stored: HashMap<Name, Name>,
    pub shown: HashMap<Name, Name>,
}

/// One call's account.
pub(super) struct Account<'a> {
    pub label: Label,
    /// The name that the request gave, if the policy does not list it. `label` may be shorter, or
    /// stand for many accounts.
    given_name: Option<Cow<'a, str>>,
    pub chosen_by: ChosenBy,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ChosenBy {
    Nobody,
    /// The account's `callers` have the caller.
    Caller,
    Host,
    /// A value in the request, other than its host.
    Value,
}

impl Account<'_> {
    /// `None` for an account that is known only by a hash, or shares a name with others.
    pub fn full_name(&self) -> Option<&str> {
        let is_own = self.label.listed && self.label.text != SHARED;
        self.given_name.as_deref().or(is_own.then_some(&self.label.text))
    }
}

impl Accounts {
    /// The account of a call that has no value for it.
    pub fn fallback(&self, caller: &str) -> (Name, ChosenBy) {
        match self.by_caller.get(caller) {
            Some(name) => (name.clone(), ChosenBy::Caller),
            None if self.locations.list.is_empty() => {
                (self.credential_owner.clone().unwrap_or(DEFAULT), ChosenBy::Nobody)
            }
            None => (ANONYMOUS, ChosenBy::Nobody),
        }
    }

    pub fn find<'a>(
        &self,
        parts: &RequestParts<'a>,
        listed: &HashSet<Name>,
    ) -> Result<Account<'a>, Refusal> {
        let named = |text, chosen_by| Account {
            label: Label { text, listed: true },
            given_name: None,
            chosen_by,
        };
        let caller = &parts.request.caller.name.text;
        let found = if self.with_credential.contains(caller) {
            None
        } else {
            self.locations.read(parts)?
        };
        let Some((location, value)) = found else {
            let (name, chosen_by) = self.fallback(caller);
            return Ok(named(name, chosen_by));
        };
        let chosen_by = if *location == Location::Host { ChosenBy::Host } else { ChosenBy::Value };
        let reads_names = self.show && self.locations.jwt_claims.is_empty();
        let key = match location {
            Location::Header(_) if !reads_names => ApiKey::parse(&value),
            _ => ApiKey::Bare(&value),
        };
        let claims = self.locations.claims_of(key.key());
        let by_key = key.forms().chain(claims.as_deref()).find_map(|key| self.by_key.get(key));
        match (by_key, self.by_caller.get(caller)) {
            (Some(name), own) if own != Some(name) || chosen_by == ChosenBy::Host => {
                return Ok(named(name.clone(), chosen_by));
            }
            (_, Some(own)) => return Ok(named(own.clone(), ChosenBy::Caller)),
            _ => {}
        }
        // Where claims are to be shown, a token that has none is still hashed.
        let is_name = reads_names || chosen_by == ChosenBy::Host;
        let name = if is_name { Some(&*value) } else { claims.as_deref().filter(|_| self.show) };
        let text = match (self.unlisted, name) {
            (_, Some(name)) if name == ANONYMOUS => return Ok(named(ANONYMOUS, ChosenBy::Nobody)),
            (_, Some(name)) if listed.contains(name) => return Ok(named(name.into(), chosen_by)),
            (Unlisted::Separate, Some(name)) => showable(name),
            (Unlisted::Separate, None) => {
                parts.keys.keyed_hash(claims.as_deref().unwrap_or(key.key()).as_bytes())
            }
            (Unlisted::Shared, _) => SHARED,
            (Unlisted::Deny, _) => {
                return Err(Refusal::new(
                    Reason::Denied,
                    "the policy does not list this call's account; add it to the provider's \
                         `accounts`, or change `unlisted`",
                ));
            }
        };
        let given_name =
            if is_name { Some(value) } else { claims.filter(|_| self.show).map(Cow::from) };
        Ok(Account { label: Label { listed: listed.contains(&text), text }, given_name, chosen_by })
    }
}
