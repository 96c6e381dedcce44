use std::time::Duration;

use dashmap::DashMap;
use outpace_core::model::{Name, Time};

/// Calls count as recent for one to two of these.
const PERIOD: Duration = Duration::from_secs(10);
const ALWAYS_ALLOWED: f64 = 10.0;

/// Keeps each provider's retries to a fraction of its recent calls on this node.
#[derive(Default)]
pub struct RetryBudgets(DashMap<Name, RecentCalls>);

#[derive(Default)]
struct RecentCalls {
    began: Time,
    /// In this period and the one before.
    calls: [u32; 2],
    retries: [u32; 2],
}

impl RetryBudgets {
    pub fn note_call(&self, provider: &Name, now: Time) {
        let mut recent = self.0.entry(provider.clone()).or_default();
        recent.advance(now);
        recent.calls[0] = recent.calls[0].saturating_add(1);
    }

    pub fn take_retry(&self, provider: &Name, fraction: f64, now: Time) -> bool {
        let mut recent = self.0.entry(provider.clone()).or_default();
        recent.advance(now);
        let sum = |counts: [u32; 2]| counts.into_iter().map(f64::from).sum::<f64>();
        let allowed = sum(recent.retries) + 1.0 <= ALWAYS_ALLOWED.max(fraction * sum(recent.calls));
        recent.retries[0] += u32::from(allowed);
        allowed
    }
}

impl RecentCalls {
    fn advance(&mut self, now: Time) {
        let age = now - self.began;
        if age >= PERIOD {
            let last = |counts: [u32; 2]| [0, if age < 2 * PERIOD { counts[0] } else { 0 }];
            *self =
                RecentCalls { began: now, calls: last(self.calls), retries: last(self.retries) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use outpace_core::testing::START;

    #[test]
    fn retries_are_a_fraction_of_recent_calls_but_ten_are_always_allowed() {
        let (budgets, provider) = (RetryBudgets::default(), Name::new("api"));
        let allowed = |now| (0..100).filter(|_| budgets.take_retry(&provider, 0.1, now)).count();
        assert_eq!(allowed(START), 10);
        (0..300).for_each(|_| budgets.note_call(&provider, START));
        assert_eq!(allowed(START + PERIOD), 20);
        assert_eq!(allowed(START + 3 * PERIOD), 10);
    }
}
