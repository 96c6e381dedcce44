//! Checks a provider's `account` and `accounts`.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::common::{KnownCallers, each, each_named, renames};
use super::credential::{self, holds_credential};
use crate::model::{Name, Origin};
use crate::policy::Credentials;
use crate::policy::accounts::{AccountNames, Accounts};
use crate::policy::error::{At, Checked, ensure};
use crate::policy::locations::{ApiKey, Location, Locations};
use crate::policy::names::{ANONYMOUS, DEFAULT, SHARED};
use crate::policy::raw::{self, Flag, Unlisted};
use crate::policy::scopes::{Dimension, Reader};

/// `locations` are where the policy says that a request has its account.
pub fn dimension(
    raw: &raw::Provider,
    mut locations: Locations,
    credentials: Option<&mut Credentials>,
    callers: &mut KnownCallers,
) -> Checked<Dimension> {
    let mut listed = HashSet::from([if locations.list.is_empty() { DEFAULT } else { ANONYMOUS }]);
    let reads_credential =
        credentials.is_some_and(|it| credential::ignore_key_sources(it, &mut locations));
    let is_ignored = reads_credential && locations.list.is_empty();
    let unlisted = raw.account.as_ref().and_then(|account| account.unlisted).unwrap_or_default();
    listed.extend((unlisted == Unlisted::Shared && !is_ignored).then_some(SHARED));
    let show = raw.account.as_ref().is_some_and(|account| Flag::or(&account.show, false));
    let is_secret =
        show && locations.jwt_claims.is_empty() && locations.list.iter().any(holds_credential);
    ensure(!is_secret, "this source holds a credential, which cannot be shown; remove `show`")
        .at("show")
        .at("account")?;
    let reads_keys = reads_credential && locations.list.iter().all(holds_credential);

    let mut accounts = Accounts { locations, unlisted, show, ..Accounts::default() };
    let own_key = credential::fixed_key(raw).filter(|_| is_ignored);
    let is_own_key = |key: &raw::Secret| own_key.as_deref() == Some(ApiKey::parse(&key.0).key());
    accounts.credential_owner = raw
        .accounts
        .iter()
        .find(|(_, it)| it.keys.iter().any(is_own_key))
        .map(|(name, _)| name.into());
    listed.extend((is_ignored && accounts.credential_owner.is_none()).then_some(DEFAULT));
    each_named(&raw.accounts, |name, account| {
        let has_credential = account.credential.is_some() || raw.credential.is_some();
        if reads_keys && has_credential && !account.keys.is_empty() {
            let cause = "the credential replaces a caller's API key, so no call has these; choose the \
                 account by `callers`";
            ensure(account.keys.iter().any(is_own_key), cause).at("keys")?;
            accounts.by_key.extend(own_key.clone().map(|key| (key, name.into())));
        } else {
            each(&account.keys, |key| add_key(&mut accounts, &key.0, name)).at("keys")?;
        }
        // Callers may go on using the old name for a while.
        if let Some(was) = account.was.as_ref().filter(|_| show) {
            accounts.by_key.entry(was.0.to_string()).or_insert_with(|| name.into());
        }
        let is_reached = (show && !is_ignored) || !account.keys.is_empty() || !account.callers.is_empty();
        ensure(is_reached || listed.contains(name), "an account needs `keys` or `callers`")?;
        listed.insert(name.into());
        let assigned = each(&account.callers, |caller| {
            let caller = callers.resolve(&caller.0)?;
            accounts.with_credential.extend((reads_keys && has_credential).then(|| caller.clone()));
            assign(&mut accounts.by_caller, caller, name)
        });
        assigned.at("callers")
    })
    .at("accounts")?;
    Ok(Dimension { name: "account".into(), reader: Reader::Account(accounts), listed })
}

pub fn names(raw: &raw::Provider, accounts: &Accounts) -> Checked<AccountNames> {
    let was = renames(&raw.accounts, |account| &account.was).at("accounts")?;
    let has_default = accounts.locations.list.is_empty() && accounts.credential_owner.is_none();
    let default_key = credential::fixed_key(raw).filter(|_| has_default);
    Ok(AccountNames { was, default_key, ..AccountNames::default() })
}

/// Lists a key in the form that each of the account's locations gives. From a header, for example,
/// a key comes without `Bearer`.
fn add_key(accounts: &mut Accounts, key: &str, account: &str) -> Checked<()> {
    let locations = &accounts.locations.list;
    ensure(!locations.is_empty(), "`keys` need `account`, to say where a call has its API key")?;
    locations.iter().try_for_each(|location| {
        let form = match location {
            Location::Header(_) if !accounts.show => ApiKey::parse(key).key().to_owned(),
            Location::Host => Origin::parse(key, true).map_or(key.to_owned(), |to| to.host.into()),
            _ => key.to_owned(),
        };
        assign(&mut accounts.by_key, form, account)
    })
}

fn assign<K: Eq + Hash>(owners: &mut HashMap<K, Name>, member: K, account: &str) -> Checked<()> {
    let owner = owners.entry(member).or_insert_with(|| account.into());
    ensure(
        *owner == account,
        &format!("the account `{owner}` has this one too; list it under one account only"),
    )
}
