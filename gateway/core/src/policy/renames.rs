//! What a new policy does to the scopes that spend and pauses are kept under.

use std::borrow::Cow;
use std::collections::HashSet;

use super::raw::Unlisted;
use super::scopes::{Accounts, Dimension, Reader};
use super::{Policy, Provider};
use crate::model::{Keys, Name, Scope};

impl Policy {
    /// Tells whether a pause of a scope would stop any call.
    pub fn heeds(&self, provider: &Provider, keys: &Keys) -> impl Fn(&Scope) -> bool {
        // Once the policy names a value, calls have that name and no longer the value's hash.
        let mut outdated = HashSet::new();
        for dimension in &provider.dimensions {
            let hashes = dimension.named_values().map(|value| keys.conceal(value.as_bytes()));
            outdated.extend(hashes.map(|hash| (dimension.name.as_str(), hash)));
        }
        move |scope| {
            let names = || scope.pairs().map(|(name, _)| name);
            let can_occur = |(name, value): (_, Cow<'_, str>)| {
                provider.dimension(name).is_some_and(|known| self.value_of(known, &value).is_some())
                    && !outdated.contains(&(name, value.into()))
            };
            provider.pause_scopes.iter().any(|known| known.iter().map(Name::as_str).eq(names()))
                && scope.pairs().all(can_occur)
        }
    }

    /// Tells whether calls that a pause of a scope stopped under `old` would go under this policy.
    pub fn lifts(
        &self,
        old: &Policy,
        (before, after): (&Provider, &Provider),
        keys: &Keys,
    ) -> impl Fn(&Scope) -> bool {
        let (was_heeded, is_heeded) = (old.heeds(before, keys), self.heeds(after, keys));
        let both = |name: &str| after.dimension(name).zip(before.dimension(name));
        move |scope| {
            let flips = |(name, value): (_, Cow<'_, str>)| {
                both(name).is_some_and(|(new, old)| new.flips(old, &value))
            };
            let is_shut_out = |(name, value): (_, Cow<'_, str>)| match name {
                "caller" => self.caller_named(&value).is_none(),
                _ => both(name).is_some_and(|(new, old)| new.denies(old, &value, keys)),
            };
            was_heeded(scope)
                && (!is_heeded(scope) || scope.pairs().any(flips))
                && !scope.pairs().any(is_shut_out)
        }
    }
}

impl Provider {
    /// The names in scopes for which some call now has another value than under `old`.
    pub fn renamed_since<'a>(&'a self, old: &'a Provider) -> impl Iterator<Item = &'a Name> {
        let renamed =
            |new: &&Dimension| old.dimension(&new.name).is_some_and(|old| new.renames(old));
        self.dimensions.iter().filter(renamed).map(|dimension| &dimension.name)
    }
}

impl Dimension {
    /// Those that would be known by their hashes, if the policy did not name them.
    fn named_values(&self) -> impl Iterator<Item = &str> {
        let (keys, values) = match &self.reader {
            Reader::Account(accounts) => (Some(&accounts.by_key), None),
            Reader::Value(_) => (None, Some(&self.listed)),
            Reader::Caller | Reader::Group | Reader::Route => (None, None),
        };
        let keys = keys.into_iter().flat_map(|keys| keys.keys()).map(String::as_str);
        keys.chain(values.into_iter().flatten().map(Name::as_str))
    }

    /// Whether `value`, as `old` gave it, is now shown where it was hidden, or the reverse.
    fn flips(&self, old: &Dimension, value: &str) -> bool {
        let shows = |known: &Dimension| matches!(&known.reader, Reader::Value(value) if value.show);
        shows(self) != shows(old) && !self.listed.contains(value)
    }

    /// Whether every call of the account that `old` knew by this name is now denied.
    fn denies(&self, old: &Dimension, account: &str, keys: &Keys) -> bool {
        let (Reader::Account(new), Reader::Account(old)) = (&self.reader, &old.reader) else {
            return false;
        };
        let had_key = |key: &String| match old.by_key.get(key) {
            Some(name) => name == account,
            None => keys.conceal(key.as_bytes()) == account,
        };
        let had_caller = |caller| old.by_caller.get(caller).is_some_and(|name| name == account);
        new.unlisted == Unlisted::Deny
            && !self.listed.contains(account)
            && !new.by_key.keys().any(had_key)
            && !new.by_caller.keys().any(had_caller)
    }

    fn renames(&self, old: &Dimension) -> bool {
        match (&self.reader, &old.reader) {
            (Reader::Account(new), Reader::Account(old)) => new.differ_from(old),
            (Reader::Value(new), Reader::Value(was)) => {
                (&new.places, new.show, &new.aliases) != (&was.places, was.show, &was.aliases)
                    || (!new.show && self.listed != old.listed)
            }
            _ => false,
        }
    }
}

impl Accounts {
    /// A key that joins or leaves an account which stays is a rotation, and changes no budget.
    fn differ_from(&self, old: &Accounts) -> bool {
        let names = |accounts: &Accounts| -> HashSet<Name> {
            accounts.by_key.values().chain(accounts.by_caller.values()).cloned().collect()
        };
        let moved = |(key, name)| old.by_key.get(key).is_some_and(|was| was != name);
        (&self.places, self.unlisted, &self.by_caller)
            != (&old.places, old.unlisted, &old.by_caller)
            || names(self) != names(old)
            || self.by_key.iter().any(moved)
    }
}
