//! Quantities of a limit's unit, in fixed point.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

const MICROS_PER_UNIT: i64 = 1_000_000;

/// A quantity of some limit's unit, in millionths, so that sums of fractional costs stay exact.
/// Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Amount(i64);

impl Amount {
    pub const ZERO: Amount = Amount(0);
    /// The least amount that is not zero.
    pub const LEAST: Amount = Amount(1);
    pub const ONE: Amount = Amount::whole(1);
    /// The largest limit or cost.
    pub const MAX: Amount = Amount::whole(500_000_000_000);

    pub const fn whole(units: i64) -> Amount {
        Amount(units.saturating_mul(MICROS_PER_UNIT))
    }

    /// The nearest amount from zero to [`Amount::MAX`].
    pub fn from_f64(units: f64) -> Amount {
        Amount((units * MICROS_PER_UNIT as f64).round() as i64).clamp(Amount::ZERO, Amount::MAX)
    }

    pub const fn from_micros(micros: i64) -> Amount {
        Amount(micros)
    }

    pub const fn micros(self) -> i64 {
        self.0
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / MICROS_PER_UNIT as f64
    }

    /// Whole units, rounded down, and zero for a debt.
    pub fn floor(self) -> u64 {
        (self.at_least_zero().0 / MICROS_PER_UNIT).unsigned_abs()
    }

    pub fn at_least_zero(self) -> Amount {
        self.max(Amount::ZERO)
    }
}

impl Add for Amount {
    type Output = Amount;

    fn add(self, other: Amount) -> Amount {
        Amount(self.0.saturating_add(other.0))
    }
}

impl Sub for Amount {
    type Output = Amount;

    fn sub(self, other: Amount) -> Amount {
        Amount(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Amount) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Amount) {
        *self = *self - other;
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Amount>>(amounts: I) -> Amount {
        amounts.fold(Amount::ZERO, Add::add)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}
