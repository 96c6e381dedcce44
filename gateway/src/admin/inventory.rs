//! The list of all budgets, with how full each is.
//!
//! Making the list goes through every meter, so a long one is cached for a while. It is used only to
//! choose which budgets to show. The figures that are shown are always read afresh.
//!
//! A named account has a budget under each limit even before it spends. Those budgets are not in the
//! list, which would otherwise grow as accounts times limits.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use outpace_core::budget::{Meter, MeterReading};
use outpace_core::learn::{INFERRED, STATED};
use outpace_core::model::{Amount, ClockReading, Limit, Name, Scope};
use outpace_core::policy::{ANY, Policy, Provider};
use tokio::sync::Mutex;

use super::api::BudgetState;
use super::forecast::{Demand, Forecast, forecast};
use super::problem::Result;
use super::recent::{RecentSpend, RecentSpendCache};
use crate::proxy::Gateway;

/// A list with fewer budgets than this is not cached.
const CACHE_FROM: usize = 1000;
/// A list is cached for this many times as long as it took to make, so that making lists takes
/// about a twentieth of one core.
const TTL_FACTOR: u32 = 20;
const MIN_TTL: Duration = Duration::from_secs(3);
const MAX_TTL: Duration = Duration::from_secs(120);

/// Where the store gives estimates, about this many of the fullest budgets are then read exactly.
const EXACT_READINGS: usize = 2000;
/// Redis serves no call while it reads meters, so they are read a few at a time.
const METERS_PER_READ: usize = 64;
const READS_AT_ONCE: usize = 4;
/// A store has no estimate for a window this short, so this node's own pace stands in.
const SHORT_WINDOW: Duration = Duration::from_secs(10);

pub struct Inventory {
    pub policy: Arc<Policy>,
    pub limits: Vec<LimitScopes>,
    /// The budgets that the metrics may show. The first scrape works them out.
    pub fullest: OnceLock<Fullest>,
}

/// The budgets of one limit.
pub struct LimitScopes {
    pub provider: Arc<Provider>,
    pub declared: Arc<Limit>,
    /// Each with its [`BudgetReading::urgency`].
    pub scopes: Vec<(Scope, f32)>,
    /// The named accounts that are in `scopes`, by index in the provider's `named_accounts`.
    pub spent_accounts: HashSet<usize>,
    is_by_account: bool,
    least_cost: Amount,
    pub recent: Arc<RecentSpend>,
    /// The urgencies are from estimates of the meters.
    is_estimated: bool,
}

/// One budget at one moment.
pub struct BudgetReading {
    pub limit: Arc<Limit>,
    pub meter: MeterReading,
    pub demand: Demand,
}

/// The most urgent budgets that have labels of their own, and how many such budgets there are.
pub struct Fullest {
    pub series: Vec<Series>,
    pub total: usize,
}

/// A budget as the metrics show it.
#[derive(Clone)]
pub struct Series {
    /// An index into [`Inventory::limits`].
    pub limit: usize,
    pub scope: Scope,
    /// `account` and `scope`.
    pub labels: [Name; 2],
}

#[derive(Default)]
pub struct InventoryCache(Arc<Mutex<Option<Arc<Inventory>>>>);

impl InventoryCache {
    /// This is slow with many scopes, so call it from [`super::state::off_thread`].
    pub async fn get(
        &self,
        gateway: &Gateway,
        recent: &RecentSpendCache,
    ) -> Result<Arc<Inventory>> {
        let mut cached = self.0.lock().await;
        let policy = gateway.policy();
        for waiting in
            policy.providers.iter().flat_map(|it| gateway.admission.waiting(&it.partition))
        {
            gateway.metrics.shortfalls.note_waiting(&waiting.first, gateway.clock.now());
        }
        if let Some(inventory) = cached.as_ref().filter(|it| Arc::ptr_eq(&it.policy, &policy)) {
            return Ok(inventory.clone());
        }
        *cached = None;
        let began = gateway.clock.now();
        let inventory =
            Arc::new(Inventory::build(gateway, policy, recent.get(gateway).await).await?);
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
    async fn build(
        gateway: &Gateway,
        policy: Arc<Policy>,
        spend: Arc<RecentSpend>,
    ) -> Result<Inventory> {
        let mut recent: HashMap<(Name, Name), HashSet<Scope>> = HashMap::new();
        for (owner, limit, scope) in spend.budgets(gateway, &policy) {
            recent.entry((owner.name.clone(), limit)).or_default().insert(scope);
        }
        let declared = policy
            .limit_owners()
            .flat_map(|provider| provider.limits.iter().map(move |limit| (provider, limit)));
        let listed = stream::iter(declared)
            .map(|(provider, limit)| LimitScopes::list(gateway, provider, limit, spend.clone()));
        let mut limits: Vec<_> = listed.buffered(READS_AT_ONCE).try_collect().await?;
        correct_estimates(gateway, &mut limits).await?;
        for limit in &mut limits {
            let key = (limit.provider.name.clone(), limit.declared.name.clone());
            let mut idle = recent.remove(&key).unwrap_or_default();
            if limit.declared.auto.is_some() {
                idle.extend(gateway.learners(&limit.provider, &key.1).into_iter().map(|it| it.0));
                idle.retain(|scope| limit.shows(gateway, scope));
            }
            limit.add_idle(idle);
        }
        Ok(Inventory { policy, limits, fullest: OnceLock::new() })
    }
}

/// Reads the present state of each budget, in their order.
pub async fn read(
    gateway: &Gateway,
    budgets: &[(&LimitScopes, &Scope)],
) -> Result<Vec<BudgetReading>> {
    let mut order: Vec<_> = (0..budgets.len()).collect();
    let limit_of = |at: &usize| std::ptr::from_ref(budgets[*at].0);
    order.sort_by_key(limit_of);
    let batches = order
        .chunk_by(|a, b| limit_of(a) == limit_of(b))
        .flat_map(|all| all.chunks(METERS_PER_READ));
    let reads = stream::iter(batches).map(|batch| {
        let scopes = batch.iter().map(|at| budgets[*at].1.clone()).collect();
        budgets[batch[0]].0.read(gateway, scopes)
    });
    let readings: Vec<_> = reads.buffered(READS_AT_ONCE).try_concat().await?;
    let mut readings: Vec<_> = order.iter().zip(readings).collect();
    readings.sort_by_key(|(at, _)| **at);
    Ok(readings.into_iter().map(|(_, reading)| reading).collect())
}

/// Replaces the highest estimates of each limit by exact readings. The limits get equal shares of
/// [`EXACT_READINGS`], and what a small one does not need goes to the larger ones.
async fn correct_estimates(gateway: &Gateway, limits: &mut [LimitScopes]) -> Result<()> {
    let mut limits: Vec<_> = limits.iter_mut().filter(|limit| limit.is_estimated).collect();
    limits.sort_by_key(|limit| limit.scopes.len());
    let (mut chosen, count) = (Vec::new(), limits.len());
    for (index, limit) in limits.iter_mut().enumerate() {
        let share = (EXACT_READINGS.saturating_sub(chosen.len()) / (count - index)).max(1);
        if share < limit.scopes.len() {
            limit.scopes.select_nth_unstable_by(share, |a, b| b.1.total_cmp(&a.1));
        }
        chosen.extend((0..share.min(limit.scopes.len())).map(|row| (index, row)));
    }
    let budgets =
        chosen.iter().map(|(index, row)| (&*limits[*index], &limits[*index].scopes[*row].0));
    let readings = read(gateway, &budgets.collect::<Vec<_>>()).await?;
    for ((index, row), budget) in chosen.into_iter().zip(readings) {
        limits[index].scopes[row].1 = budget.urgency() as f32;
    }
    Ok(())
}

impl LimitScopes {
    /// How many named accounts have a budget under this limit that is not in `scopes`.
    pub fn unspent_count(&self) -> usize {
        if self.is_by_account {
            self.provider.named_accounts.len() - self.spent_accounts.len()
        } else {
            0
        }
    }

    /// Those accounts, in order, if the limit is counted by account.
    pub fn unspent_accounts(&self) -> impl Iterator<Item = &Name> {
        let named = self.provider.named_accounts.iter().enumerate();
        named.filter(|(at, _)| !self.spent_accounts.contains(at)).map(|(_, account)| account)
    }

    pub fn unspent_scope(&self, account: &str) -> Scope {
        self.provider.unspent_scope(&self.declared.name, account)
    }

    async fn list(
        gateway: &Gateway,
        provider: &Arc<Provider>,
        declared: &Arc<Limit>,
        recent: Arc<RecentSpend>,
    ) -> Result<LimitScopes> {
        let mut limit = LimitScopes {
            provider: provider.clone(),
            declared: declared.clone(),
            scopes: Vec::new(),
            spent_accounts: HashSet::new(),
            is_by_account: !provider.is_shared()
                && !declared.is_added_and_open()
                && provider.unspent_scope(&declared.name, ANY).account().is_some(),
            is_estimated: false,
            least_cost: provider.least_cost(&declared.name),
            recent,
        };
        let (store, mut scopes, mut floors) = (gateway.admission.store(), Vec::new(), Vec::new());
        let mut visit = |scope: &Scope, meter: &Meter| {
            let scope = &provider.shown_scope(scope);
            if !limit.shows(gateway, scope) {
                return;
            }
            let budget = limit.reading_of(
                gateway,
                scope,
                meter.clone(),
                gateway.clock.reading_at(store.now()),
            );

            scopes.push((scope.clone(), budget.urgency() as f32));
            floors.push(budget.least_estimate() as f32);
        };
        limit.is_estimated = store
            .estimate_meters(
                &provider.partition,
                (&provider.stored_limit(&declared.name), declared),
                &mut visit,
            )
            .await?;
        if limit.is_estimated {
            scopes.iter_mut().zip(floors).for_each(|(row, floor)| row.1 = row.1.max(floor));
        }
        Ok(LimitScopes { scopes, ..limit })
    }

    async fn read(&self, gateway: &Gateway, scopes: Vec<Scope>) -> Result<Vec<BudgetReading>> {
        let (store, mut found) = (gateway.admission.store(), HashMap::new());
        let mut visit =
            |scope: &Scope, meter: &Meter| drop(found.insert(scope.clone(), meter.clone()));
        gateway.meters(&self.provider, &self.declared.name, Some(&scopes), &mut visit).await?;
        let now = gateway.clock.reading_at(store.now());
        let budget =
            |scope| self.reading_of(gateway, scope, found.remove(scope).unwrap_or_default(), now);
        Ok(scopes.iter().map(budget).collect())
    }

    fn reading_of(
        &self,
        gateway: &Gateway,
        scope: &Scope,
        mut meter: Meter,
        now: ClockReading,
    ) -> BudgetReading {
        let limit = gateway.limit_for(&self.provider, &self.declared.name, scope);
        let mut limit = limit.unwrap_or_else(|| self.declared.clone());
        meter.advance(&limit, now);
        let mut meter = meter.reading(&limit, now);
        if let Some(pace) = limit.pace {
            (Arc::make_mut(&mut limit).capacity, meter.used) = (pace, meter.used.min(pace));
        }
        let pace = self.recent.pace(gateway, (&self.provider, &limit, scope));
        let demand = Demand { pace, least_cost: self.least_cost, held_cost: None };
        let mut budget = BudgetReading { limit, meter, demand };
        let (stored, now) = (self.provider.stored_scope(scope), gateway.clock.now());
        let shortfall =
            gateway.metrics.shortfalls.get(&self.provider.name, &self.declared.name, &stored, now);
        let shortfall = shortfall.filter(|it| it.lasts(&budget.limit, budget.remaining().0, now));
        budget.demand.held_cost = shortfall.map(|it| it.cost);
        budget
    }

    /// Whether the scope has a row under this limit. Of the two limits that `learn` adds, only those
    /// that have an amount do. If neither has, the first shows that the scope is open.
    fn shows(&self, gateway: &Gateway, scope: &Scope) -> bool {
        let is_open =
            |name| gateway.limit_for(&self.provider, name, scope).is_none_or(|it| it.is_open());
        !self.declared.is_added_and_open()
            || !is_open(&self.declared.name)
            || (self.declared.name == STATED && is_open(INFERRED))
    }

    /// Adds the budgets that have no meter but were spent lately or have a learner, and notes which named
    /// accounts have spent. A limit that would show nothing gets one budget that stands for any.
    fn add_idle(&mut self, mut recent: HashSet<Scope>) {
        for (scope, _) in &self.scopes {
            recent.remove(scope);
            // Once there is an overflow, a scope without a meter may have spent from that. Showing
            // it as unspent would be wrong.
            if *scope == Scope::OVERFLOW {
                recent.clear();
            }
        }
        self.scopes.extend(recent.into_iter().map(|scope| (scope, 0.0)));
        let named = &self.provider.named_accounts;
        let accounts = self.scopes.iter().filter_map(|(scope, _)| scope.account());
        let spent = accounts
            .filter_map(|account| named.binary_search_by(|it| it.as_str().cmp(&account)).ok());
        self.spent_accounts = spent.collect();
        if self.scopes.is_empty() && self.unspent_count() == 0 && !self.declared.is_added_and_open()
        {
            self.scopes.push((self.unspent_scope(ANY), 0.0));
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

    pub fn forecast(&self) -> Forecast {
        forecast(&self.limit, self.remaining(), self.demand)
    }

    /// The least urgency of a budget whose meter is only estimated: what this node has spent of it in
    /// the last few seconds, and more than that of a budget that has no meter.
    fn least_estimate(&self) -> f64 {
        let span = self.limit.window().unwrap_or_default().min(SHORT_WINDOW);
        let spent = self.demand.pace.present * span.as_secs_f64();
        (spent / self.limit.capacity.max(Amount::LEAST).as_f64()).clamp(1e-6, 1.0)
    }

    /// What `order=fullest` sorts by: the share that is used, plus 1 if the budget is spent or
    /// running out. A busy limit with a short window is always full, and must not rank above a
    /// quota that is running out.
    fn urgency(&self) -> f64 {
        let (left, state) = (self.remaining().0, self.forecast().state);
        let used = 1.0 - left.as_f64() / self.limit.capacity.max(Amount::LEAST).as_f64();
        used + f64::from(matches!(state, BudgetState::Spent | BudgetState::RunningOut))
    }
}
