//! Finds the account of an API key. The key comes in a request's body, so no address or log has it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use outpace_core::model::Scope;

use super::api::{FoundAccount, FoundAccounts, LookUpRequest};
use super::filter::Filter;
use super::pauses;
use super::problem::Result;
use super::related::Related;
use super::state::Admin;

pub async fn look_up(
    admin: &Admin,
    _: IpAddr,
    LookUpRequest { key }: LookUpRequest,
) -> Result<FoundAccounts> {
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    // A key that the policy does not list has the same hash at every provider.
    let mut by_account = BTreeMap::<_, Vec<_>>::new();
    for provider in &policy.providers {
        if let Ok(account) = provider.account_of_key(&key, &gateway.keys) {
            by_account.entry(account).or_default().push(&provider.name);
        }
    }
    let (mut accounts, pauses) = (Vec::new(), pauses::all(gateway).await.unwrap_or_default());
    for (account, providers) in by_account {
        let related =
            Related::find(admin, &Filter::new(&policy, None, &[], [("account", account.as_str())]))
                .await;
        let is_paused = |provider: &str| {
            pauses.iter().any(|it| {
                it.provider == provider
                    && Scope::from_stored(&it.scope).account().is_some_and(|it| it == account)
            })
        };
        accounts.extend(providers.into_iter().map(|provider| FoundAccount {
            provider: provider.to_string(),
            account: account.to_string(),
            in_use: related.has_account(provider) || is_paused(provider),
        }));
    }
    Ok(FoundAccounts { accounts, is_name: is_name(admin, key.trim()).await })
}

/// Whether `text` is a part of the name of a provider, a limit, a scope or a caller.
async fn is_name(admin: &Admin, text: &str) -> bool {
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    let filter = Filter::new(&policy, None, &[text], []);
    let has = |name: &str| !filter.text(name).is_empty();
    let inventory = admin.inventory.get(gateway, &admin.recent).await.ok();
    let mut limits = inventory.iter().flat_map(|it| &it.limits);
    let histories = admin.recent.get(gateway).await.histories(gateway, &policy);
    policy.providers.iter().any(|it| has(&it.name) || it.named_accounts.iter().any(|it| has(it)))
        || policy.callers().any(|it| !filter.caller(&it.name.text).is_empty())
        || limits.any(|it| {
            has(&it.declared.name)
                || it.scopes.iter().any(|(scope, _)| !filter.scope(scope).is_empty())
        })
        || histories.iter().flat_map(|(_, it)| &it.spenders).any(|it| has(&it.caller))
}
