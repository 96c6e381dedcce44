//! Compares two policies on a reload: which pauses still stop calls, and which scopes get other
//! values.

use std::borrow::Cow;
use std::collections::HashSet;

use super::accounts::Accounts;
use super::raw::Unlisted;
use super::scopes::{Dimension, Reader};
use super::{Policy, Provider};
use crate::model::{Name, Scope, SecretKeys};

impl Policy {
    /// Returns a test of whether pausing a scope would stop any call under this policy. The scope is as it
    /// is stored.
    pub fn pause_applies(&self, provider: &Provider, keys: &SecretKeys) -> impl Fn(&Scope) -> bool {
        // Once the policy names a value, calls have that name and no longer the value's hash.
        let mut outdated = HashSet::new();
        for dimension in &provider.dimensions {
            let hashes = dimension.named_values().map(|value| keys.keyed_hash(value.as_bytes()));
            outdated.extend(hashes.map(|hash| (dimension.name.as_str(), hash)));
        }
        move |scope| {
            let scope = &provider.shown_scope(scope);
            let names = || scope.pairs().map(|(name, _)| name);
            let can_occur = |(name, value): (_, Cow<'_, str>)| {
                provider.dimension(name).is_some_and(|known| self.value_of(known, &value).is_some())
                    && !outdated.contains(&(name, value.into()))
            };
            if provider.pause_scopes.iter().any(|known| known.iter().map(Name::as_str).eq(names()))
            {
                return scope.pairs().all(can_occur);
            }
            let is_known = |(name, value): (_, Cow<'_, str>)| {
                self.operator_scope(name, &value).is_some_and(|it| it.is_ok())
            };
            names().count() == 1 && scope.pairs().all(is_known)
        }
    }

    /// Returns a test of whether the calls that a paused scope stopped under `old` would be sent
    /// under this policy. That happens when their scope changes, unless they are now denied.
    pub fn pause_is_lifted(
        &self,
        old: &Policy,
        (before, after): (&Provider, &Provider),
        keys: &SecretKeys,
    ) -> impl Fn(&Scope) -> bool {
        let (applied, applies) = (old.pause_applies(before, keys), self.pause_applies(after, keys));
        let both = |name: &str| after.dimension(name).zip(before.dimension(name));
        move |stored| {
            let scope = &before.shown_scope(stored);
            // An account that the policy names may go on under the hash that it had.
            let is_named = after
                .shown_scope(stored)
                .account()
                .is_some_and(|it| after.dimensions[0].listed.contains(&*it));
            let visibility_changed = |(name, value): (_, Cow<'_, str>)| {
                !(name == "account" && is_named)
                    && both(name).is_some_and(|(new, old)| new.visibility_changed(old, &value))
            };
            let is_denied = |(name, value): (_, Cow<'_, str>)| match name {
                "caller" => self.caller_named(&value).is_none(),
                "group" => old.callers().all(|it| {
                    it.group.as_deref() != Some(&value)
                        || self.caller_named(&it.name.text).is_none()
                }),
                _ => both(name).is_some_and(|(new, old)| new.denies(old, &value, keys)),
            };
            applied(stored)
                && (!applies(stored) || scope.pairs().any(visibility_changed))
                && !scope.pairs().any(is_denied)
        }
    }
}

impl Provider {
    /// The scope names, such as `account`, for which some call now has another value than under
    /// `old`.
    pub fn renamed_since<'a>(&'a self, old: &'a Provider) -> impl Iterator<Item = &'a Name> {
        let renamed = |new: &&Dimension| {
            old.dimension(&new.name).is_some_and(|was| match (&new.reader, &was.reader) {
                (Reader::Account(new), Reader::Account(was)) => {
                    self.moves_accounts(new, (old, was))
                }
                (Reader::Value(now), Reader::Value(before)) => {
                    (&now.locations, now.show, &now.aliases)
                        != (&before.locations, before.show, &before.aliases)
                        || (!now.show && new.listed != was.listed)
                }
                _ => false,
            })
        };
        self.dimensions.iter().filter(renamed).map(|dimension| &dimension.name)
    }

    /// Whether some call would now get another stored account. Adding a key to an account, or removing
    /// one, is a key rotation and does not count.
    fn moves_accounts(&self, new: &Accounts, (before, old): (&Provider, &Accounts)) -> bool {
        let differs =
            |now: &Name, was: &Name| self.stored_account(now) != before.stored_account(was);
        let moved = |(key, name)| old.by_key.get(key).is_some_and(|was| differs(name, was));
        let reassigned =
            |(caller, name)| old.by_caller.get(caller).is_none_or(|was| differs(name, was));
        (&new.locations, new.unlisted, new.show, new.by_caller.len())
            != (&old.locations, old.unlisted, old.show, old.by_caller.len())
            || new.by_key.iter().any(moved)
            || new.by_caller.iter().any(reassigned)
    }
}

impl Dimension {
    /// The keys and values that would appear as hashes if the policy did not name them.
    fn named_values(&self) -> impl Iterator<Item = &str> {
        let keys = self.accounts().into_iter().flat_map(|accounts| accounts.by_key.keys());
        let values = self.declared().into_iter().flat_map(|_| &self.listed);
        keys.map(String::as_str).chain(values.map(Name::as_str))
    }

    /// Whether `value`, as it was under `old`, is now shown where it was hashed, or the reverse.
    fn visibility_changed(&self, old: &Dimension, value: &str) -> bool {
        let shows = |known: &Dimension| {
            known.declared().is_some_and(|value| value.show)
                || known.accounts().is_some_and(|it| it.show)
        };
        shows(self) != shows(old) && !self.listed.contains(value)
    }

    /// Whether every call of the account that `old` knew by this name is now denied.
    fn denies(&self, old: &Dimension, account: &str, keys: &SecretKeys) -> bool {
        let Some((new, old)) = self.accounts().zip(old.accounts()) else { return false };
        let had_key = |key: &String| match old.by_key.get(key) {
            Some(name) => name == account,
            None => keys.keyed_hash(key.as_bytes()) == account,
        };
        let had_caller = |caller| old.by_caller.get(caller).is_some_and(|name| name == account);
        new.unlisted == Unlisted::Deny
            && !self.listed.contains(account)
            && !new.by_key.keys().any(had_key)
            && !new.by_caller.keys().any(had_caller)
    }
}
