//! Who has lately spent each budget. For a limit with a long window, that is read from the history of
//! usage, so it covers all nodes and survives a restart. For any other, this node's own count is used,
//! and the pace of all nodes together comes from [`super::sampling`].

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Amount, ClockReading, Kind, Limit, Name, Partition, Scope, Time};
use outpace_core::policy::{Policy, Provider};
use outpace_usage::{History, RowKey};
use tokio::sync::Mutex;

use crate::proxy::Gateway;
use crate::telemetry::{Pace, SpendHistory, Spending, has_long_history};

const HOUR: Duration = Duration::from_secs(3600);
/// A reading that took less than this is not cached.
const QUICK: Duration = Duration::from_millis(100);
/// Any other is, for this many times as long as it took.
const TTL_FACTOR: u32 = 20;
/// A store that does not answer must not hold up the status.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub struct RecentSpend {
    /// With the time at which it was read. What was spent since is unknown, and must not count as idle.
    recorded: Option<(Spending, ClockReading)>,
    sampled: Arc<Spending>,
}

#[derive(Default)]
pub struct RecentSpendCache {
    cached: Mutex<Option<Cached>>,
    pub sampled: Arc<Spending>,
}

struct Cached {
    until: Time,
    policy: Arc<Policy>,
    spend: Arc<RecentSpend>,
}

/// A limit whose spend the history has.
struct Recorded<'a> {
    owner: &'a Provider,
    limit: &'a Limit,
    by: Vec<Name>,
}

impl RecentSpendCache {
    /// This may be slow, so call it from [`super::state::off_thread`].
    pub async fn get(&self, gateway: &Gateway) -> Arc<RecentSpend> {
        let (mut cached, policy, began) =
            (self.cached.lock().await, gateway.policy(), gateway.clock.now());
        if let Some(cached) =
            cached.as_ref().filter(|it| began < it.until && Arc::ptr_eq(&it.policy, &policy))
        {
            return cached.spend.clone();
        }
        let history =
            gateway.history.as_ref().filter(|_| gateway.admission.store().trouble().is_none());
        let read = async { Box::pin(RecentSpend::read(gateway, &policy, history?)).await.ok() };
        let recorded = tokio::time::timeout(READ_TIMEOUT, read).await.ok().flatten();
        let spend = Arc::new(RecentSpend { recorded, sampled: self.sampled.clone() });
        let now = gateway.clock.now();
        *cached = (now - began > QUICK).then(|| Cached {
            until: now + (now - began) * TTL_FACTOR,
            policy,
            spend: spend.clone(),
        });
        spend
    }
}

impl RecentSpend {
    /// `scope` is as people see it.
    pub fn history(
        &self,
        gateway: &Gateway,
        (owner, limit, scope): (&Provider, &Limit, &Scope),
    ) -> Option<SpendHistory> {
        let stored = owner.stored_scope(scope);
        let mut sources = self.sources(gateway);
        let history =
            sources.find_map(|(it, as_of)| it.history(&owner.name, limit, &stored, as_of))?;
        Some(history.with_scope(scope))
    }

    /// The pace of all callers on all nodes.
    pub fn pace(
        &self,
        gateway: &Gateway,
        (owner, limit, scope): (&Provider, &Limit, &Scope),
    ) -> Pace {
        let (stored, now) = (owner.stored_scope(scope), gateway.clock.read());
        let pace = |(it, as_of): (&Spending, _)| {
            Some(it.history(&owner.name, limit, &stored, as_of)?.pace())
        };
        let own = pace((&gateway.metrics.spending, now)).unwrap_or_default();
        let recorded = self.recorded.as_ref().and_then(|(it, as_of)| pace((it, *as_of)));
        let all = recorded.or_else(|| pace((&self.sampled, now))).unwrap_or(own);
        // Only this node's own count knows the second in which the spending began.
        Pace { highest: all.highest.max(own.highest), ..all }
    }

    /// The one that knows most about callers comes first.
    fn sources<'a>(
        &'a self,
        gateway: &'a Gateway,
    ) -> impl Iterator<Item = (&'a Spending, ClockReading)> {
        let (recorded, now) =
            (self.recorded.iter().map(|(it, as_of)| (it, *as_of)), gateway.clock.read());
        recorded.chain([(&gateway.metrics.spending, now), (&*self.sampled, now)])
    }

    /// Every history, with the limit that it is of.
    pub fn histories(&self, gateway: &Gateway, policy: &Policy) -> Vec<(Arc<Limit>, SpendHistory)> {
        let all = self.budgets(gateway, policy).into_iter().filter_map(|(owner, limit, scope)| {
            let limit = gateway.limit_for(owner, &limit, &scope)?;
            Some((limit.clone(), self.history(gateway, (owner, &limit, &scope))?))
        });
        all.collect()
    }

    /// The budgets that have a history, with their scopes as people see them.
    pub fn budgets<'p>(
        &self,
        gateway: &Gateway,
        policy: &'p Policy,
    ) -> Vec<(&'p Arc<Provider>, Name, Scope)> {
        let mut all: Vec<_> =
            self.sources(gateway).flat_map(|(it, as_of)| it.budgets(as_of.time)).collect();
        all.sort_unstable();
        all.dedup();
        let shown = all.into_iter().filter_map(|(owner, limit, scope)| {
            let owner = policy.limit_owner(&owner)?;
            Some((owner, limit, owner.shown_scope(&scope)))
        });
        shown.collect()
    }

    async fn read(
        gateway: &Gateway,
        policy: &Policy,
        history: &History,
    ) -> anyhow::Result<(Spending, ClockReading)> {
        let limits = recorded_limits(policy);
        let clock = gateway.clock.read();
        let mut system_now = clock.time;
        system_now.shift(clock.system_ahead);
        let on_our_clock =
            |time: Time| ClockReading { time: clock.time - (system_now - time), ..clock };
        let longest = limits
            .values()
            .filter(|it| matches!(it.limit.kind, Kind::Quota(_)))
            .filter_map(|it| it.limit.window())
            .max();
        // A month may be a day longer than its usual length, and a day an hour.
        let from = system_now - (longest.unwrap_or_default().mul_f64(1.1) + 2 * HOUR);

        // By budget, minute and caller. All that is over an hour old goes under one minute.
        let mut spent = HashMap::<_, BTreeMap<_, Amount>>::new();
        let (old, mut is_current) = (system_now - HOUR, HashMap::new());
        let add = |day: outpace_usage::Day, segment: outpace_usage::Segment| {
            segment.visit_spent(|row, stored, points| {
                let partition = if stored.starts_with('*') {
                    Partition::SHARED
                } else {
                    Partition::new(&row.provider)
                };
                let Some((key, recorded)) = limits.get_key_value(&(partition, stored.into()))
                else {
                    return;
                };
                let sums = spent.entry((key, scope_of(policy, row, &recorded.by))).or_default();
                let (mut early, limit) = (Amount::ZERO, recorded.limit);
                for (time, amount) in
                    points.map(|(minute, micros)| (day.at(minute), Amount::from_micros(micros)))
                {
                    let in_period = || {
                        matches!(limit.kind, Kind::Quota(_))
                            && limit.end_of(on_our_clock(time)) == limit.end_of(clock)
                    };
                    if time > old {
                        *sums.entry((time, row.caller.clone())).or_default() += amount;
                    } else if *is_current.entry((key, time)).or_insert_with(in_period) {
                        early += amount;
                    }
                }
                if early > Amount::ZERO {
                    *sums.entry((old, row.caller.clone())).or_default() += early;
                }
            });
            Ok(())
        };
        if !limits.is_empty() {
            history.visit((from, system_now), add).await?;
        }

        let spending = Spending::default();
        for ((key, scope), sums) in spent {
            let Recorded { owner, limit, .. } = limits[key];
            for ((time, caller), amount) in sums {
                spending.add((&owner.name, limit, &scope), &caller, amount, on_our_clock(time));
            }
        }

        Ok((spending, clock))
    }
}

/// The names in the limit's scope, if the history of usage has what each of its budgets spends.
pub fn recorded_by(policy: &Policy, owner: &Provider, limit: &Limit) -> Option<Vec<Name>> {
    has_long_history(limit).then(|| owner.recorded_scope_names(&limit.name, &policy.providers))?
}

/// By their stored names.
fn recorded_limits(policy: &Policy) -> HashMap<(Partition, Name), Recorded<'_>> {
    let all = policy
        .limit_owners()
        .flat_map(|owner| owner.limits.iter().map(move |limit| (owner, limit)));
    let recorded = all.filter_map(|(owner, limit)| {
        let by = recorded_by(policy, owner, limit)?;
        Some((
            (owner.partition.clone(), owner.stored_limit(&limit.name)),
            Recorded { owner, limit, by },
        ))
    });
    recorded.collect()
}

fn scope_of(policy: &Policy, row: &RowKey, by: &[Name]) -> Scope {
    let provider = policy.shown_provider(&row.provider);
    Scope::new(by.iter().map(|name| match row.get(name) {
        _ if name == "provider" => (name.as_str(), provider.as_str()),
        "" => (name.as_str(), "none"),
        value => (name.as_str(), value),
    }))
}
