//! Checks that several sections of a policy share.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::model::Name;
use crate::policy::callers::Callers;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::names::is_name;
use crate::policy::raw;

/// The callers that a provider's keys may name.
pub struct KnownCallers {
    /// The policy's `callers`.
    pub declared: Callers,
    /// If none are declared, every name that the policy has used so far.
    pub mentioned: HashSet<Name>,
}

impl KnownCallers {
    /// Checks the name of a caller. If the policy declares none, any name is accepted.
    pub fn resolve(&mut self, name: &str) -> Checked<Name> {
        if self.declared.is_empty() {
            self.mentioned.insert(name.into());
        } else if !self.declared.contains_key(name) {
            return Err(Mistake::unknown("caller", name, self.declared.keys().map(Name::as_str)));
        }
        Ok(name.into())
    }
}

pub fn named(name: &str) -> Checked<Name> {
    let rule = "1 to 64 of A-Z, a-z, 0-9, -, _ and ., with no dot first";
    let invalid = || Mistake::new(format!("`{name}` cannot be a name; a name is {rule}"));
    is_name(name).then(|| name.into()).ok_or_else(invalid)
}

pub fn known<T>(thing: &str, name: &str, among: &raw::Named<T>) -> Checked<Name> {
    let unknown = || Mistake::unknown(thing, name, among.keys().map(String::as_str));
    among.contains_key(name).then(|| name.into()).ok_or_else(unknown)
}

/// Checks each item, and adds its index to the path of a mistake.
pub fn each<T, U>(items: &[T], mut check: impl FnMut(&T) -> Checked<U>) -> Checked<Vec<U>> {
    items.iter().enumerate().map(|(index, item)| check(item).at(index)).collect()
}

/// Checks each entry and its name, and adds the name to the path of a mistake.
pub fn each_named<'a, T, U>(
    items: &'a raw::Named<T>,
    mut check: impl FnMut(&'a str, &'a T) -> Checked<U>,
) -> Checked<Vec<U>> {
    items.iter().map(|(name, item)| named(name).and_then(|_| check(name, item)).at(name)).collect()
}

/// Checks a list that restricts something, such as a limit's `routes`. An empty one is refused,
/// because it could mean all or none.
pub fn non_empty<T>(list: &Option<raw::List<T>>) -> Checked<Option<&[T]>> {
    let empty = list.as_ref().is_some_and(|list| list.is_empty());
    ensure(!empty, "the list is empty; leave the setting out to mean all")?;
    Ok(list.as_deref())
}

pub fn at_least_one(count: &Option<raw::Count>) -> Checked<Option<usize>> {
    let count = count.as_ref().map(|count| count.0);
    ensure(count != Some(0), "it must be at least 1").map(|()| count)
}

pub fn at_least_1ms(span: Duration) -> Checked<Duration> {
    ensure(span >= Duration::from_millis(1), "it must be at least 1ms").map(|()| span)
}

pub fn supported_version(version: &Option<raw::Count>) -> Checked<()> {
    ensure(raw::Count::or(version, 1) == 1, "this release reads version 1 only").at("version")
}

pub fn attempts(count: usize) -> Checked<u32> {
    let range = "it counts the first attempt too, and must be from 1 to 100";
    ensure((1..=100).contains(&count), range).map(|()| count as u32).at("attempts")
}

/// The `was` of each entry that has one, by the entry's name.
pub fn renames<T>(
    items: &raw::Named<T>,
    was: impl Fn(&T) -> &Option<raw::Text>,
) -> Checked<HashMap<Name, Name>> {
    let mut owners = HashMap::new();
    for (name, old) in items.iter().filter_map(|(name, item)| Some((name, &was(item).as_ref()?.0)))
    {
        let cause = match owners.insert(old.clone(), Name::from(name)) {
            Some(other) => format!(
                "`{other}` has the same `was`, and the old name's spend cannot be divided; \
                 keep `was` on one of them"
            ),
            None if items.contains_key(old.as_str()) => format!(
                "`{old}` is still in the policy, but `was` is for a name that has gone; remove \
                 one of the two"
            ),
            None => continue,
        };
        return Err(Mistake::new(cause).at("was").at(name));
    }
    Ok(owners.into_iter().map(|(old, name)| (name, old)).collect())
}
