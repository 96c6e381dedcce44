//! Which budgets there are, and how full. Counting them reads every meter, so a large count is
//! shared for a while. It only picks what to show: the figures shown are always read afresh.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Mutex;

use super::api::BudgetState;
use super::forecast::forecast;
use super::gauges::Series;
use crate::proxy::Gateway;
use crate::telemetry::Pace;
use outpace_core::budget::{Meter, MeterReading};
use outpace_core::model::{Amount, ClockReading, Limit, Name, Scope};
use outpace_core::policy::{ANY, Policy, Provider};
use outpace_store::StoreError;

/// Fewer budgets than this are counted for each request.
const FEW: usize = 1000;
/// A count is kept this many times as long as it took, which bounds its share of one core.
const KEPT_FOR: u32 = 20;
const KEPT_AT_LEAST: Duration = Duration::from_secs(3);
const KEPT_AT_MOST: Duration = Duration::from_secs(120);

pub struct Census {
    policy: Arc<Policy>,
    pub sheets: Vec<Sheet>,
    /// For each sheet, the scopes that the metrics show. Worked out on the first scrape.
    pub series: OnceLock<Vec<Vec<Series>>>,
}

/// The budgets of one limit.
pub struct Sheet {
    pub provider: Arc<Provider>,
    pub declared: Arc<Limit>,
    /// Each with its [`Level::urgency`].
    pub scopes: Vec<(Scope, f32)>,
}

/// One budget at one moment.
pub struct Level {
    pub limit: Arc<Limit>,
    pub reading: MeterReading,
}

#[derive(Default)]
pub struct Counter(Arc<Mutex<Option<Arc<Census>>>>);

impl Counter {
    /// Takes long with many scopes: see [`super::off_thread`].
    pub async fn census(&self, gateway: &Gateway) -> Result<Arc<Census>, StoreError> {
        let mut kept = self.0.lock().await;
        let policy = gateway.policy();
        if let Some(census) = kept.as_ref().filter(|kept| Arc::ptr_eq(&kept.policy, &policy)) {
            return Ok(census.clone());
        }
        *kept = None;
        let began = gateway.clock.now();
        let census = Arc::new(Census::take(gateway, policy).await?);
        if census.sheets.iter().map(|sheet| sheet.scopes.len()).sum::<usize>() >= FEW {
            *kept = Some(census.clone());
            let took = gateway.clock.now() - began;
            let (slot, ours) = (self.0.clone(), Arc::downgrade(&census));
            tokio::spawn(async move {
                tokio::time::sleep((took * KEPT_FOR).clamp(KEPT_AT_LEAST, KEPT_AT_MOST)).await;
                let old = slot.lock().await.take_if(|kept| Arc::as_ptr(kept) == ours.as_ptr());
                tokio::task::spawn_blocking(|| drop(old));
            });
        }
        Ok(census)
    }
}

impl Census {
    async fn take(gateway: &Gateway, policy: Arc<Policy>) -> Result<Census, StoreError> {
        let mut recent: HashMap<(Name, Name), HashSet<Scope>> = HashMap::new();
        let (spending, now) = (&gateway.metrics.spending, gateway.clock.now());
        for (provider, limit, scope) in spending.budgets(now) {
            recent.entry((provider, limit)).or_default().insert(scope);
        }
        let mut sheets = Vec::new();
        for provider in &policy.providers {
            for declared in &provider.limits {
                let (provider, declared) = (provider.clone(), declared.clone());
                let recent = recent.remove(&(provider.name.clone(), declared.name.clone()));
                let mut sheet = Sheet { provider, declared, scopes: Vec::new() };
                let mut scopes = Vec::new();
                let note = |scope: &Scope, level: Level| {
                    let trail = spending.history(
                        &sheet.provider.name,
                        &level.limit,
                        scope,
                        gateway.clock.reading_at(now),
                    );
                    let pace = trail.map(|trail| trail.pace(now)).unwrap_or_default();
                    scopes.push((scope.clone(), level.urgency(pace) as f32));
                };
                sheet.visit(gateway, None, note).await?;
                sheet.scopes = scopes;
                sheet.add_idle(recent.unwrap_or_default());
                sheets.push(sheet);
            }
        }
        Ok(Census { policy, sheets, series: OnceLock::new() })
    }
}

impl Sheet {
    /// The present level of each of `scopes`, in their order.
    pub async fn read(
        &self,
        gateway: &Gateway,
        scopes: &[Scope],
    ) -> Result<Vec<Level>, StoreError> {
        let mut found = HashMap::new();
        let note = |scope: &Scope, level| drop(found.insert(scope.clone(), level));
        self.visit(gateway, Some(scopes), note).await?;
        let now = gateway.clock.reading_at(gateway.admission.store().now());
        let level =
            |scope| found.remove(scope).unwrap_or_else(|| self.level(scope, Meter::default(), now));
        Ok(scopes.iter().map(level).collect())
    }

    async fn visit(
        &self,
        gateway: &Gateway,
        only: Option<&[Scope]>,
        mut note: impl FnMut(&Scope, Level) + Send,
    ) -> Result<(), StoreError> {
        let store = gateway.admission.store();
        let mut visit = |scope: &Scope, meter: &Meter| {
            note(scope, self.level(scope, meter.clone(), gateway.clock.reading_at(store.now())));
        };
        store.meters(&self.provider.partition, &self.declared.name, only, &mut visit).await
    }

    fn level(&self, scope: &Scope, mut meter: Meter, now: ClockReading) -> Level {
        let limit = self.provider.limit_for(&self.declared.name, scope).unwrap_or(&self.declared);
        meter.advance(limit, now);
        Level { limit: limit.clone(), reading: meter.reading(limit, now) }
    }

    /// Adds the budgets that have no meter, but were spent lately or are known from the policy.
    fn add_idle(&mut self, mut recent: HashSet<Scope>) {
        let mut named: HashSet<&str> = self.provider.named_accounts().into_iter().collect();
        for (scope, _) in &self.scopes {
            recent.remove(scope);
            // Those without a meter may have spent from the overflow, and not be idle at all.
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

impl Level {
    pub fn estimated(&self) -> Amount {
        (self.limit.capacity - self.reading.used).at_least_zero()
    }

    /// What is left and until it resets, by the count that leaves less.
    pub fn binding(&self) -> (Amount, Duration) {
        let theirs = self.reading.observed.filter(|(left, _)| *left < self.estimated());
        theirs.unwrap_or((self.estimated(), self.reading.reset))
    }

    /// The share that is used, plus 1 if it is in trouble: busy short windows are always full, and
    /// must not bury a quota that is running out.
    fn urgency(&self, pace: Pace) -> f64 {
        let (left, reset) = self.binding();
        let (_, state) = forecast(&self.limit, left, reset, pace);
        let used = 1.0 - left.as_f64() / self.limit.capacity.max(Amount::LEAST).as_f64();
        used + f64::from(matches!(state, BudgetState::Spent | BudgetState::RunningOut))
    }
}
