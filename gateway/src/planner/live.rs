//! A running gateway's spend, amounts and pauses, as the state from which a plan starts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Correction, PauseUpdate};
use outpace_core::model::{
    Amount, AmountOrigin, BudgetKey, BudgetRequest, Claim, Kind, Limit, PauseKey, ReserveId, Time,
};
use outpace_core::policy::Demand;
use outpace_store::{Store, TakeOutcome};

/// Empty for a plan that starts with nothing spent.
#[derive(Clone, Default)]
pub struct LiveState {
    pub budgets: BTreeMap<BudgetKey, LiveBudget>,
    /// With how long each still lasts, or `None` if it lasts until it is resumed.
    pub pauses: Vec<(PauseKey, Option<Duration>)>,
}

#[derive(Clone)]
pub struct LiveBudget {
    pub used: f64,
    /// The parts of `used` that are known to be from reserves.
    pub reserved: Vec<(ReserveId, f64)>,
    /// Until all of `used` has come back.
    pub reset: Duration,
    /// The capacity and its window, if the gateway has learned them.
    pub learned: Option<(f64, Option<Duration>)>,
}

impl LiveBudget {
    /// What is used, less the reserves of callers that have no part in the demand, which could never have had those.
    pub(super) fn used_for(&self, key: &BudgetKey, demand: &Demand) -> f64 {
        let claims = || {
            demand
                .tasks
                .iter()
                .flat_map(|task| &task.steps)
                .flat_map(|step| &step.budget_request.claims)
        };
        let others = self
            .reserved
            .iter()
            .filter(|(id, _)| !claims().any(|it| it.key == *key && it.reserve_id == *id));
        (self.used - others.map(|(_, spent)| spent).sum::<f64>()).max(0.0)
    }
}

impl LiveState {
    /// Gives the demand's limits the amounts that have been learned.
    pub fn apply_amounts(&self, demand: &mut Demand) {
        let steps = demand.tasks.iter_mut().flat_map(|task| &mut task.steps);
        for claim in steps.flat_map(|step| &mut Arc::make_mut(&mut step.budget_request).claims) {
            let Some((capacity, window)) = self.budgets.get(&claim.key).and_then(|it| it.learned)
            else {
                continue;
            };
            let capacity = Amount::from_f64(capacity);
            let kind = match (&claim.limit.kind, window) {
                (Kind::Rate { spread, .. }, Some(window)) => Kind::Rate { window, spread: *spread },
                (Kind::Bucket { .. }, Some(per)) => Kind::Bucket { refill: capacity, per },
                (kind, _) => kind.clone(),
            };
            let typed = Limit {
                kind,
                capacity,
                origin: AmountOrigin::Typed,
                auto: None,
                pace: None,
                ..Limit::clone(&claim.limit)
            };
            claim.limit = Arc::new(typed);
        }
    }

    /// Puts the spend and the pauses into a store whose clock is at `start`.
    pub(super) async fn restore(&self, demand: &Demand, store: &dyn Store, start: Time) {
        let mut budgets = self.budgets.clone();
        for request in
            demand.tasks.iter().flat_map(|task| &task.steps).map(|step| &step.budget_request)
        {
            // The calls that are in flight now will soon have ended.
            for claim in request.claims.iter().filter(|it| it.limit.kind != Kind::Concurrency) {
                let Some(budget) = budgets.remove(&claim.key) else { continue };
                let (used, reset) = (budget.used_for(&claim.key, demand), budget.reset);
                let limit =
                    Arc::new(Limit { enforce: false, observe: None, ..Limit::clone(&claim.limit) });
                let claims = [Claim { limit, cost: Amount::from_f64(used), ..claim.clone() }]
                    .into_iter()
                    .collect();
                let spend = Arc::new(BudgetRequest {
                    claims,
                    pause_scopes: Default::default(),
                    ..BudgetRequest::clone(request)
                });
                if let Ok(TakeOutcome::Granted(mut grant)) = store.take(&spend).await {
                    let mut correction = Correction::of(grant.charges[0]);
                    let is_bucket = matches!(claim.limit.kind, Kind::Bucket { .. });
                    correction.to.end =
                        if is_bucket { start } else { correction.to.end.min(start + reset) };
                    grant.reservation.revise(&spend, &[(0, correction)], &[]);
                }
            }
        }
        for (key, span) in &self.pauses {
            let _ = store
                .update_pause(key, PauseUpdate::Pause { span: *span, reason: String::new() })
                .await;
        }
    }
}
