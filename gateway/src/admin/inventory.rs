//! The list of all budgets, with how full each is.
//!
//! Making the list reads every meter, so a long one is cached for a while. It is used only to
//! choose which budgets to show. The figures that are shown are always read afresh.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outpace_core::budget::{Meter, MeterReading};
use outpace_core::model::{Amount, ClockReading, Limit, Name, Scope};
use outpace_core::policy::{ANY, Policy, Provider};
use tokio::sync::Mutex;

use super::api::BudgetState;
use super::forecast::forecast;
use super::problem::Result;
use crate::proxy::Gateway;
use crate::telemetry::Pace;

/// A list with fewer budgets than this is not cached.
const CACHE_FROM: usize = 1000;
/// A list is cached for this many times as long as it took to make, so that making lists takes
/// about a twentieth of one core.
const TTL_FACTOR: u32 = 20;
const MIN_TTL: Duration = Duration::from_secs(3);
const MAX_TTL: Duration = Duration::from_secs(120);

pub struct Inventory {
    policy: Arc<Policy>,
    pub limits: Vec<LimitScopes>,
    /// For each of `limits`, the scopes that the metrics show. The first scrape works them out.
    pub series: OnceLock<Vec<Vec<Series>>>,
}

/// The budgets of one limit.
pub struct LimitScopes {
    pub provider: Arc<Provider>,
    pub declared: Arc<Limit>,
    /// Each with its [`BudgetReading::urgency`].
    pub scopes: Vec<(Scope, f32)>,
}

/// One budget at one moment.
pub struct BudgetReading {
    pub limit: Arc<Limit>,
    pub meter: MeterReading,
}

/// The `account` and `scope` labels of a metric, and the scope whose figures are shown under them.
pub type Series = ([Name; 2], Scope);

#[derive(Default)]
pub struct InventoryCache(Arc<Mutex<Option<Arc<Inventory>>>>);

impl InventoryCache {
    /// This is slow with many scopes, so call it from [`super::state::off_thread`].
    pub async fn get(&self, gateway: &Gateway) -> Result<Arc<Inventory>> {
        let mut cached = self.0.lock().await;
        let policy = gateway.policy();
        if let Some(inventory) = cached.as_ref().filter(|it| Arc::ptr_eq(&it.policy, &policy)) {
            return Ok(inventory.clone());
        }
        *cached = None;
        let began = gateway.clock.now();
        let inventory = Arc::new(Inventory::build(gateway, policy).await?);
        if inventory.limits.iter().map(|group| group.scopes.len()).sum::<usize>() >= CACHE_FROM {
            *cached = Some(inventory.clone());
            let took = gateway.clock.now() - began;
            let (slot, ours) = (self.0.clone(), Arc::downgrade(&inventory));
            tokio::spawn(async move {
                tokio::time::sleep((took * TTL_FACTOR).clamp(MIN_TTL, MAX_TTL)).await;
                let old = slot.lock().await.take_if(|cached| Arc::as_ptr(cached) == ours.as_ptr());
                tokio::task::spawn_blocking(|| drop(old));
            });
        }
        Ok(inventory)
    }
}

impl Inventory {
    async fn build(gateway: &Gateway, policy: Arc<Policy>) -> Result<Inventory> {
        let mut recent: HashMap<(Name, Name), HashSet<Scope>> = HashMap::new();
        let (spending, now) = (&gateway.metrics.spending, gateway.clock.now());
        for (provider, limit, scope) in spending.budgets(now) {
            recent.entry((provider, limit)).or_default().insert(scope);
        }
        let (time, mut limits) = (gateway.clock.reading_at(now), Vec::new());
        for provider in &policy.providers {
            for declared in provider.limits.iter().cloned() {
                let recent = recent.remove(&(provider.name.clone(), declared.name.clone()));
                let mut group =
                    LimitScopes { provider: provider.clone(), declared, scopes: Vec::new() };
                let mut scopes = Vec::new();
                let on_budget = |scope: &Scope, budget: BudgetReading| {
                    let history = spending.history(&provider.name, &budget.limit, scope, time);
                    let pace = history.map(|history| history.pace(now)).unwrap_or_default();
                    scopes.push((scope.clone(), budget.urgency(pace) as f32));
                };
                group.visit(gateway, None, on_budget).await?;
                group.scopes = scopes;
                group.add_idle(recent.unwrap_or_default());
                limits.push(group);
            }
        }
        Ok(Inventory { policy, limits, series: OnceLock::new() })
    }
}

impl LimitScopes {
    /// Reads the present state of each of `scopes`, in their order.
    pub async fn read(&self, gateway: &Gateway, scopes: &[Scope]) -> Result<Vec<BudgetReading>> {
        let mut found = HashMap::new();
        let on_budget = |scope: &Scope, budget| drop(found.insert(scope.clone(), budget));
        self.visit(gateway, Some(scopes), on_budget).await?;
        let now = gateway.clock.reading_at(gateway.admission.store().now());
        let budget = |scope| {
            found.remove(scope).unwrap_or_else(|| self.reading_of(scope, Meter::default(), now))
        };
        Ok(scopes.iter().map(budget).collect())
    }

    async fn visit(
        &self,
        gateway: &Gateway,
        only: Option<&[Scope]>,
        mut on_budget: impl FnMut(&Scope, BudgetReading) + Send,
    ) -> Result<()> {
        let store = gateway.admission.store();
        let mut visit = |scope: &Scope, meter: &Meter| {
            let now = gateway.clock.reading_at(store.now());
            on_budget(scope, self.reading_of(scope, meter.clone(), now));
        };
        Ok(store.meters(&self.provider.partition, &self.declared.name, only, &mut visit).await?)
    }

    fn reading_of(&self, scope: &Scope, mut meter: Meter, now: ClockReading) -> BudgetReading {
        let limit = self.provider.limit_for(&self.declared.name, scope).unwrap_or(&self.declared);
        meter.advance(limit, now);
        BudgetReading { limit: limit.clone(), meter: meter.reading(limit, now) }
    }

    /// Adds the budgets that have no meter, but were spent lately or are known from the policy.
    fn add_idle(&mut self, mut recent: HashSet<Scope>) {
        let mut named: HashSet<&str> = self.provider.named_accounts().into_iter().collect();
        for (scope, _) in &self.scopes {
            recent.remove(scope);
            // Once there is an overflow, a scope without a meter may have spent from that. Showing
            // it as unspent would be wrong.
            if *scope == Scope::OVERFLOW {
                recent.clear();
            }
        }
        self.scopes.extend(recent.into_iter().map(|scope| (scope, 0.0)));
        let unspent = |account| self.provider.unspent_scope(&self.declared.name, account);
        if unspent(ANY).account().is_some() && !named.is_empty() {
            for account in self.scopes.iter().filter_map(|(scope, _)| scope.account()) {
                named.remove(&*account);
            }
            self.scopes.extend(named.into_iter().map(|account| (unspent(account), 0.0)));
        }
        if self.scopes.is_empty() {
            self.scopes.push((unspent(ANY), 0.0));
        }
    }
}

impl BudgetReading {
    pub fn remaining_by_our_count(&self) -> Amount {
        (self.limit.capacity - self.meter.used).at_least_zero()
    }

    /// What is left, and how long until it resets: by our count or the provider's, whichever leaves
    /// less.
    pub fn remaining(&self) -> (Amount, Duration) {
        let theirs = self.meter.observed.filter(|(left, _)| *left < self.remaining_by_our_count());
        theirs.unwrap_or((self.remaining_by_our_count(), self.meter.reset))
    }

    /// What `order=fullest` sorts by: the share that is used, plus 1 if the budget is spent or
    /// running out. A busy limit with a short window is always full, and must not rank above a
    /// quota that is running out.
    fn urgency(&self, pace: Pace) -> f64 {
        let (left, reset) = self.remaining();
        let (_, state) = forecast(&self.limit, left, reset, pace);
        let used = 1.0 - left.as_f64() / self.limit.capacity.max(Amount::LEAST).as_f64();
        used + f64::from(matches!(state, BudgetState::Spent | BudgetState::RunningOut))
    }
}
