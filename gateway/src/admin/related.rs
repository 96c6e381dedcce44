//! Finds the rows that apply to an account, a caller or a group without naming it.
//!
//! Someone who asks about an account must see the pause of its whole provider, since that is what stops its calls.

use std::collections::HashMap;
use std::hash::Hash;

use outpace_core::model::{Name, Scope};

use super::filter::{Filter, Matched};
use super::queues;
use super::state::Admin;

/// What the terms of one filter have turned out to name. Only the whole of a name counts.
#[derive(Default)]
pub struct Related {
    /// By provider: the terms that name one of its accounts.
    accounts: HashMap<Name, Matched>,
    /// By provider: the terms that name a caller of it, or that caller's group.
    callers: HashMap<Name, Matched>,
    /// By group: the terms that name one of its callers.
    members: HashMap<Name, Matched>,
    /// By owner, limit and scope: the terms that name a caller which spends that budget or is held by it.
    spenders: HashMap<(Name, Name, Scope), Matched>,
}

impl Related {
    /// This is slow with many scopes, so call it from [`super::state::off_thread`].
    pub async fn find(admin: &Admin, filter: &Filter) -> Related {
        let mut related = Related::default();
        if filter.has_terms() {
            related.add_policy(admin, filter);
            related.add_traffic(admin, filter).await;
        }
        related
    }

    pub fn has_account(&self, provider: &str) -> bool {
        self.accounts.contains_key(provider)
    }

    /// For a row that applies to all of a provider's calls in `scope`, such as a pause.
    pub fn applying(&self, provider: &str, scope: &Scope) -> Matched {
        let of =
            |map: &HashMap<Name, Matched>, key: &str| map.get(key).copied().unwrap_or_default();
        match scope.pairs().find(|(name, _)| *name == "group") {
            Some((_, group)) => of(&self.members, &group),
            None if *scope == Scope::PROVIDER => {
                of(&self.accounts, provider) | of(&self.callers, provider)
            }
            None => Matched::default(),
        }
    }

    pub fn budget(&self, owner: &Name, limit: &Name, scope: &Scope) -> Matched {
        let key = || (owner.clone(), limit.clone(), scope.clone());
        let spent =
            (!self.spenders.is_empty()).then(|| self.spenders.get(&key()).copied()).flatten();
        self.applying(owner, scope) | spent.unwrap_or_default()
    }

    /// For a pause, which also holds the callers that spend a budget inside its scope.
    pub fn pause(&self, provider: &str, scope: &Scope) -> Matched {
        let inside = self
            .spenders
            .iter()
            .filter(|((owner, _, own), _)| owner == provider && own.is_within(scope));
        inside.fold(self.applying(provider, scope), |all, (_, matched)| all | *matched)
    }

    fn add_policy(&mut self, admin: &Admin, filter: &Filter) {
        let policy = admin.gateway.policy();
        let named =
            policy.callers().map(|caller| (caller, filter.caller(&caller.name.text).exact()));
        let named: Vec<_> = named.filter(|(_, matched)| !matched.is_empty()).collect();
        for (caller, matched) in &named {
            caller.group.iter().for_each(|group| add(&mut self.members, group, *matched));
        }
        for provider in &policy.providers {
            for account in &provider.named_accounts {
                add(&mut self.accounts, &provider.name, filter.value("account", account));
            }
            for (_, matched) in named.iter().filter(|(caller, _)| provider.serves(caller)) {
                add(&mut self.callers, &provider.name, *matched);
            }
        }
        // An account that was asked for together with its provider need not have left any trace.
        if let Some(provider) = filter.provider() {
            add(&mut self.accounts, &provider.into(), filter.given("account"));
        }
    }

    async fn add_traffic(&mut self, admin: &Admin, filter: &Filter) {
        let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
        // Without the store, what this node has seen is still worth using.
        let inventory = admin.inventory.get(gateway, &admin.recent).await.ok();
        for limit in inventory.iter().flat_map(|it| &it.limits) {
            for account in limit.scopes.iter().filter_map(|(scope, _)| scope.account()) {
                add(&mut self.accounts, &limit.provider.name, filter.value("account", &account));
            }
        }
        let mut spends = |budget: (Name, Name, Scope), caller: &str| {
            add(&mut self.callers, &budget.0, filter.caller(caller));
            add(&mut self.spenders, &budget, filter.caller(caller));
        };
        for (_, history) in admin.recent.get(gateway).await.histories(gateway, &policy) {
            for spender in &history.spenders {
                spends(
                    (history.provider.clone(), history.limit.clone(), history.scope.clone()),
                    &spender.caller,
                );
            }
        }
        for ((owner, limit, stored), shortfall) in
            gateway.metrics.shortfalls.all(gateway.clock.now())
        {
            let Some(scope) = policy.limit_owner(&owner).map(|it| it.shown_scope(&stored)) else {
                continue;
            };
            shortfall
                .callers
                .iter()
                .for_each(|it| spends((owner.clone(), limit.clone(), scope.clone()), it));
        }
        for provider in &policy.providers {
            for waiting in gateway.admission.waiting(&provider.partition) {
                add(&mut self.callers, &provider.name, filter.caller(&waiting.first.caller));
                let account = queues::account(provider, &waiting);
                add(&mut self.accounts, &provider.name, filter.value("account", &account));
            }
        }
    }
}

fn add<Key: Clone + Eq + Hash>(all: &mut HashMap<Key, Matched>, key: &Key, matched: Matched) {
    if !matched.exact().is_empty() {
        let known = all.entry(key.clone()).or_default();
        *known = *known | matched.exact();
    }
}
