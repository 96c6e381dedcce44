//! Whether a budget will last.

use std::time::Duration;

use outpace_core::model::{Amount, Kind, Limit};

use super::api::BudgetState;
use crate::telemetry::Pace;

/// Using up a limit that comes back within this long is normal, and raises no alarm.
pub const SHORT_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub struct Forecast {
    pub state: BudgetState,
    /// The seconds until nothing is left.
    pub lasts: Option<f64>,
    /// It would run out at the pace so far, but that pace is too new to rely on.
    pub is_too_early: bool,
}

/// What is asked of a budget.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub pace: Pace,
    /// The least that a call costs, as far as the policy says.
    pub least_cost: Amount,
    /// The cost of a call that it is holding back, if there is one.
    pub held_cost: Option<Amount>,
}

/// The first few calls are a poor guide to a whole day. So a budget counts as running out only at
/// the proven pace. The time left is then given at the present pace.
pub fn forecast(limit: &Limit, (left, reset): (Amount, Duration), demand: Demand) -> Forecast {
    let next_to_nothing =
        Amount::from_micros(limit.capacity.micros() / 100).clamp(Amount::LEAST, Amount::ONE);
    if left < next_to_nothing.max(demand.least_cost).max(demand.held_cost.unwrap_or_default()) {
        let state = if reset > SHORT_WAIT { BudgetState::Spent } else { BudgetState::AtLimit };
        return Forecast { state, lasts: Some(0.0), is_too_early: false };
    }
    let at = |pace| at_pace(limit, left.as_f64(), reset, pace);
    let state = match (at(demand.pace.proven).1, demand.held_cost) {
        (true, _) => BudgetState::RunningOut,
        // What is left is kept for other callers.
        (false, Some(_)) => BudgetState::AtLimit,
        (false, None) => BudgetState::Ok,
    };
    let is_too_early = state == BudgetState::Ok && at(demand.pace.highest).1;
    Forecast { state, lasts: at(demand.pace.present).0, is_too_early }
}

/// The seconds until nothing is left if spending goes on at `pace` units a second, and whether that is too soon.
fn at_pace(limit: &Limit, left: f64, reset: Duration, pace: f64) -> (Option<f64>, bool) {
    let Some(window) = limit.window() else { return (None, false) };
    let steady = limit.capacity.as_f64() / window.as_secs_f64();
    let lasts = match limit.kind {
        Kind::Bucket { .. } => (pace > steady).then(|| left / (pace - steady)),
        // Below the steady pace, units come back as fast as they are spent. The budget can then run
        // out only if the provider's own count leaves less than ours.
        Kind::Rate { .. } if pace <= steady => {
            let is_observed = limit.observe.is_some();
            Some(left / pace).filter(|lasts| is_observed && *lasts < reset.as_secs_f64())
        }
        _ => (pace > 0.0).then(|| left / pace),
    };
    let is_quota = matches!(limit.kind, Kind::Quota(_));
    let before_reset = |lasts: f64| !is_quota || lasts < reset.as_secs_f64();
    (lasts, window > SHORT_WAIT && lasts.is_some_and(before_reset))
}

#[cfg(test)]
mod tests {
    use super::*;
    use outpace_core::model::{Calendar, Period};
    use outpace_core::testing::rate;

    fn check(limit: &Limit, left: i64, reset: u64, pace: f64) -> (Option<f64>, BudgetState) {
        let demand = Demand {
            pace: Pace { present: pace, proven: pace, highest: pace },
            ..Demand::default()
        };
        let forecast = forecast(limit, (Amount::whole(left), Duration::from_secs(reset)), demand);
        (forecast.lasts, forecast.state)
    }

    #[test]
    fn the_same_use_of_a_quota_is_fine_late_and_alarming_early() {
        let day = Calendar { period: Period::Day, zone: jiff::tz::TimeZone::UTC };
        let daily = Limit::new("daily", Kind::Quota(day), Amount::whole(12_000));
        assert_eq!(check(&daily, 3600, 3600, 0.5), (Some(7200.0), BudgetState::Ok));
        assert_eq!(check(&daily, 3600, 70_000, 0.5), (Some(7200.0), BudgetState::RunningOut));
        assert_eq!(check(&daily, 3600, 70_000, 0.0), (None, BudgetState::Ok));
        assert_eq!(check(&daily, 0, 70_000, 0.0), (Some(0.0), BudgetState::Spent));
    }

    #[test]
    fn what_comes_back_as_fast_as_it_is_spent_never_runs_out() {
        let hourly = rate("hour", 3600, 3_600_000);
        assert_eq!(check(&hourly, 100, 3600, 0.9), (None, BudgetState::Ok));
        assert_eq!(check(&hourly, 100, 3600, 2.0), (Some(50.0), BudgetState::RunningOut));
        let kind = Kind::Bucket { refill: Amount::ONE, per: Duration::from_secs(1) };
        let bucket = Limit::new("bucket", kind, Amount::whole(600));
        assert_eq!(check(&bucket, 100, 500, 1.0), (None, BudgetState::Ok));
        assert_eq!(check(&bucket, 100, 500, 3.0), (Some(50.0), BudgetState::RunningOut));
    }

    #[test]
    fn a_first_call_is_no_alarm_but_a_first_burst_is() {
        let first_minute = |calls: i64| {
            let (present, proven) = (calls as f64 / 60.0, calls as f64 / 900.0);
            let demand =
                Demand { pace: Pace { present, proven, highest: present }, ..Demand::default() };
            let left = (Amount::whole(40 - calls), Duration::from_secs(3600));
            forecast(&rate("hour", 40, 3_600_000), left, demand)
        };
        assert_eq!((first_minute(1).state, first_minute(1).is_too_early), (BudgetState::Ok, true));
        assert_eq!(
            first_minute(30),
            Forecast { state: BudgetState::RunningOut, lasts: Some(20.0), is_too_early: false }
        );
    }

    #[test]
    fn running_up_to_a_short_window_is_no_alarm() {
        assert_eq!(check(&rate("second", 10, 1000), 0, 1, 10.0).1, BudgetState::AtLimit);
        assert_eq!(check(&rate("second", 10, 1000), 3, 1, 11.0).1, BudgetState::Ok);
    }
}
