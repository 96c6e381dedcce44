//! The amount that a provider has last stated for a scope.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::statement::Statement;
use crate::budget::Micros;
use crate::model::Amount;

/// An amount that falls to under this part of the last one may be a provider's slip.
const STEEP_FALL: f64 = 0.25;
/// With nothing else to support it, such an amount is believed once this many replies in a row state it.
const REPEATS: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatedAmount {
    pub amount: Option<Amount>,
    window: Option<Micros>,
    pub refill: Option<Amount>,
}

impl StatedAmount {
    pub fn window(&self) -> Option<Duration> {
        self.window.map(Duration::from)
    }

    /// What is known after `statement`. `doubts` counts the replies in a row that have stated a steep
    /// fall. If one were believed at once, it could stop all calls for a window, and then no reply
    /// would come to correct it.
    pub fn after(self, statement: &Statement, doubts: &mut u32) -> StatedAmount {
        let falls = |old: Option<Amount>, new: Option<Amount>| {
            old.zip(new).is_some_and(|(old, new)| new.as_f64() < old.as_f64() * STEEP_FALL)
        };
        let is_supported = statement.is_throttle || statement.count.is_some();
        let lengthens = self
            .window()
            .zip(statement.window)
            .is_some_and(|(old, new)| old < new.mul_f64(STEEP_FALL));
        let is_steep = falls(self.amount.or(statement.expected), statement.amount)
            || falls(self.refill, statement.refill)
            || lengthens;
        *doubts = if is_steep && !is_supported { *doubts + 1 } else { 0 };
        if (1..REPEATS).contains(doubts) {
            return self;
        }
        // A change of window carries spend over, so a guess is replaced only by a clearly longer one.
        let known = self.window().unwrap_or_default();
        let guess = statement.least_window.filter(|least| *least > known + known / 4);
        StatedAmount {
            amount: statement.amount.or(self.amount),
            window: statement.window.or(guess).map(Micros::from).or(self.window),
            refill: statement.refill.or(self.refill),
        }
    }
}
