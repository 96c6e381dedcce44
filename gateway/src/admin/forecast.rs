//! Whether a budget will last.

use std::time::Duration;

use outpace_core::model::{Amount, Kind, Limit};

use super::api::BudgetState;
use crate::telemetry::Pace;

/// Using up a limit that comes back within this long is normal, and raises no alarm.
const SHORT_WAIT: Duration = Duration::from_secs(60);

/// The seconds until nothing is left, and the budget's state.
type Forecast = (Option<f64>, BudgetState);

/// The first few calls are a poor guide to a whole day. So a budget counts as running out only at
/// the proven pace, which takes the time before its first call as idle. The time left is then given
/// at the present pace.
pub fn forecast(limit: &Limit, left: Amount, reset: Duration, pace: Pace) -> Forecast {
    match at_pace(limit, left, reset, pace.proven) {
        (_, BudgetState::RunningOut) => at_pace(limit, left, reset, pace.present),
        other => other,
    }
}

/// The forecast if spending goes on at `pace` units a second.
fn at_pace(limit: &Limit, left: Amount, reset: Duration, pace: f64) -> Forecast {
    let (left, capacity) = (left.as_f64(), limit.capacity.as_f64());
    if left <= 0.0 || left < (capacity / 100.0).min(1.0) {
        let state = if reset > SHORT_WAIT { BudgetState::Spent } else { BudgetState::AtLimit };
        return (Some(0.0), state);
    }
    let Some(window) = limit.window() else { return (None, BudgetState::Ok) };
    let steady = capacity / window.as_secs_f64();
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
    let at_risk = window > SHORT_WAIT && lasts.is_some_and(before_reset);
    (lasts, if at_risk { BudgetState::RunningOut } else { BudgetState::Ok })
}

#[cfg(test)]
mod tests {
    use super::*;
    use outpace_core::model::{Calendar, Period};
    use outpace_core::testing::rate;

    fn check(limit: &Limit, left: i64, reset: u64, pace: f64) -> Forecast {
        let pace = Pace { present: pace, proven: pace };
        forecast(limit, Amount::whole(left), Duration::from_secs(reset), pace)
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
            let pace = Pace { present: calls as f64 / 60.0, proven: calls as f64 / 900.0 };
            let left = Amount::whole(40 - calls);
            forecast(&rate("hour", 40, 3_600_000), left, Duration::from_secs(3600), pace)
        };
        assert_eq!(first_minute(1), (None, BudgetState::Ok));
        assert_eq!(first_minute(30), (Some(20.0), BudgetState::RunningOut));
    }

    #[test]
    fn running_up_to_a_short_window_is_no_alarm() {
        assert_eq!(check(&rate("second", 10, 1000), 0, 1, 10.0).1, BudgetState::AtLimit);
        assert_eq!(check(&rate("second", 10, 1000), 3, 1, 11.0).1, BudgetState::Ok);
    }
}
