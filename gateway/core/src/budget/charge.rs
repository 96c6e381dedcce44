//! What one call has taken from a meter, and where that is after the limit has changed its shape.

use serde::{Deserialize, Serialize};

use super::log::Entry;
use crate::model::{Amount, Claim, ReserveId, Time};

/// What one call has taken from a meter, and when that stops counting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    /// When it was taken. It is before [`CarryOver::at`] only if it was taken before that change.
    pub at: Time,
    pub end: Time,
    pub reserved: Amount,
    pub shared: Amount,
    /// Set while an observed limit counts the call as in flight.
    #[serde(default)]
    pub in_flight_until: Option<Time>,
}

/// A change of a limit's kind or window, which gave all that was in use one new end.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CarryOver {
    /// A microsecond after the change, so that it sorts after the charges of the same instant.
    pub at: Time,
    /// A charge from before this time may have ended under a shape that the limit had in between.
    pub since: Time,
    /// When the carried amounts leave the log. Zero if the log has none.
    pub end: Time,
}

impl Charge {
    pub fn amount(&self) -> Amount {
        self.reserved + self.shared
    }

    /// The shared part is given back first, since the reserve is spent first.
    pub fn reduced_to(self, amount: Amount) -> Charge {
        let reserved = self.reserved.min(amount);
        Charge { reserved, shared: self.shared.min(amount - reserved), ..self }
    }

    pub(super) fn entries(&self, claim: &Claim) -> [Entry; 2] {
        [(claim.reserve_id, self.reserved), (ReserveId::SHARED, self.shared)]
            .map(|(reserve_id, amount)| Entry { end: self.end, reserve_id, amount })
    }
}

impl CarryOver {
    /// Whether `charge` is certainly among the amounts that end at `self.end`.
    pub fn includes(&self, charge: &Charge, now: Time) -> bool {
        (self.since..self.at).contains(&charge.at) && charge.end >= self.at && now < self.end
    }
}
