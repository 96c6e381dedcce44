//! Finds the pace of all nodes together, for the limits whose spend the history of usage does not have.
//!
//! Those limits' meters are read from the shared store every few seconds. What a meter has gained since the
//! last reading was spent in between, on some node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::Meter;
use outpace_core::model::{Amount, Limit, Name, Scope};
use outpace_core::policy::Provider;

use super::forecast::SHORT_WAIT;
use super::problem::Result;
use super::recent::recorded_by;
use super::state::{Admin, off_thread};
use crate::telemetry::OTHER;

const EVERY: Duration = Duration::from_secs(5);
/// The next round comes after this many times as long as the last one took, if that is longer.
const REST_FACTOR: u32 = 50;
/// Of each limit, the meters of this many of the fullest budgets are kept.
const BUDGETS: usize = 1000;

/// One limit's meters at the last reading, by stored scope.
struct Sample {
    meters: HashMap<Scope, Meter>,
    /// No meter was left out, so one that is not here was empty.
    is_whole: bool,
}

/// By the names of the owner and the limit.
type Samples = HashMap<(Name, Name), Sample>;

/// This returns at once on a single node, and otherwise never.
pub async fn keep_sampling(admin: Arc<Admin>) {
    let mut samples = Samples::new();
    while admin.gateway.policy().server.store.is_some() {
        let began = admin.gateway.clock.now();
        let round = off_thread(admin.clone(), async move |admin| sample_all(admin, samples).await);
        // After an outage it starts afresh, or all that was spent meanwhile would look like one burst.
        samples = round.await.unwrap_or_default();
        tokio::time::sleep(
            EVERY.max((admin.gateway.clock.now() - began) * REST_FACTOR).min(SHORT_WAIT),
        )
        .await;
    }
}

async fn sample_all(admin: &Admin, mut before: Samples) -> Result<Samples> {
    let (policy, mut samples) = (admin.gateway.policy(), Samples::new());
    for owner in policy.limit_owners() {
        for limit in &owner.limits {
            let is_recorded =
                policy.server.history.is_some() && recorded_by(&policy, owner, limit).is_some();
            if !is_recorded && limit.window().is_some_and(|window| window > SHORT_WAIT) {
                let key = (owner.name.clone(), limit.name.clone());
                let sample = sample(admin, owner, limit, before.remove(&key)).await?;
                samples.insert(key, sample);
            }
        }
    }
    Ok(samples)
}

async fn sample(
    admin: &Admin,
    owner: &Provider,
    declared: &Arc<Limit>,
    mut before: Option<Sample>,
) -> Result<Sample> {
    let (gateway, store) = (&admin.gateway, admin.gateway.admission.store());
    let (mut fullest, mut is_whole) = (Vec::new(), true);
    let mut visit = |scope: &Scope, meter: &Meter| {
        let limit =
            gateway.limit_for(owner, &declared.name, scope).unwrap_or_else(|| declared.clone());
        let (stored, now) = (owner.stored_scope(scope), gateway.clock.reading_at(store.now()));
        // Both meters are brought up to now, so what has come back meanwhile cancels out.
        let used = |mut meter: Meter| {
            meter.advance(&limit, now);
            meter.reading(&limit, now).used
        };
        let earlier = before
            .as_mut()
            .and_then(|it| it.meters.remove(&stored).or(it.is_whole.then(Meter::default)));
        let used_now = used(meter.clone());
        if let Some(spent) =
            earlier.map(|earlier| used_now - used(earlier)).filter(|it| *it > Amount::ZERO)
        {
            admin.recent.sampled.add(
                (&owner.name, &limit, &stored),
                &OTHER.into(),
                spent,
                gateway.clock.read(),
            );
        }
        fullest.push((
            used_now.as_f64() / limit.capacity.max(Amount::LEAST).as_f64(),
            stored,
            meter.clone(),
        ));
        if fullest.len() == 2 * BUDGETS {
            fullest.select_nth_unstable_by(BUDGETS, |a, b| b.0.total_cmp(&a.0));
            fullest.truncate(BUDGETS);
            is_whole = false;
        }
    };
    gateway.meters(owner, &declared.name, None, &mut visit).await?;
    Ok(Sample {
        meters: fullest.into_iter().map(|(_, scope, meter)| (scope, meter)).collect(),
        is_whole,
    })
}
