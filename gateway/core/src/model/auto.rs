//! What a limit needs in order to get its amount from the provider.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Condition, JsonPath, Kind, ReserveId, Source, TimeFormat};

/// Where a limit's amount came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AmountOrigin {
    /// The policy gives it.
    #[default]
    Typed,
    /// It is the limit's `start`, and the provider has not yet stated another.
    Assumed,
    /// The provider's replies state it.
    Stated,
    /// It was worked out from the provider's throttles.
    Inferred,
    /// No amount is known, so the limit stops nothing.
    Open,
}

/// The part of a limit that stays the same whatever is learned.
#[derive(Debug)]
pub struct Auto {
    pub method: Method,
    /// As declared. A bucket's refill is zero if it follows the bucket's size.
    pub kind: Kind,
    /// A typed amount, which nothing raises.
    pub ceiling: Option<Amount>,
    pub start: Option<Amount>,
    pub parts: Parts,
}

/// How an amount is found.
#[derive(Debug)]
pub enum Method {
    /// Replies state it where the policy says.
    Sources(Box<AmountSources>),
    /// Replies may state it in one of the common forms.
    CommonHeaders,
    Throttles,
}

#[derive(Debug, Default)]
pub struct AmountSources {
    pub amount: Option<Source>,
    pub window: Option<(Source, TimeFormat)>,
    /// The longer period that `amount` is stated for, unless `window` states another.
    pub part_of: Option<Duration>,
    /// With a factor.
    pub refill: Option<(Source, f64)>,
    /// The provider's name for the budget that a call fell in.
    pub pool: Option<Source>,
    /// With `pool`, these tell the limit's own pool from the others. Without it, they must hold for
    /// a reply to be about this limit at all.
    pub when: Vec<Condition>,
}

/// A limit's reserves and headroom as they are written, so that percentages can follow its amount.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub reserves: Vec<(ReserveId, Portion)>,
    /// For each priority from low to high.
    pub headroom: [Option<Portion>; 3],
    /// Round down to whole calls. Nobody could spend half a call in a reserve, nor the other half
    /// outside it.
    pub is_whole: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Portion {
    Amount(f64),
    Fraction(f64),
}

impl AmountOrigin {
    pub fn name(self) -> &'static str {
        match self {
            AmountOrigin::Typed => "typed",
            AmountOrigin::Assumed => "assumed",
            AmountOrigin::Stated => "stated",
            AmountOrigin::Inferred => "inferred",
            AmountOrigin::Open => "open",
        }
    }
}

impl AmountSources {
    /// Where the limit's figures and its pool are stated.
    pub fn stated(&self) -> impl Iterator<Item = &Source> {
        let window = self.window.iter().map(|(source, _)| source);
        let refill = self.refill.iter().map(|(source, _)| source);
        self.amount.iter().chain(window).chain(refill).chain(&self.pool)
    }

    pub fn json_paths(&self) -> impl Iterator<Item = &JsonPath> {
        let conditions = self.when.iter().map(|condition| &condition.source);
        self.stated().chain(conditions).filter_map(Source::json_path)
    }
}

impl Parts {
    pub fn reserves(&self, capacity: Amount) -> Vec<(ReserveId, Amount)> {
        self.reserves.iter().map(|(id, portion)| (*id, self.part(*portion, capacity))).collect()
    }

    /// How much of `shared` a call must leave, for each priority from low to high.
    pub fn headroom(&self, shared: Amount) -> [Amount; 3] {
        let [low, normal, high] =
            self.headroom.map(|own| own.map_or(Amount::ZERO, |own| self.part(own, shared)));
        [low.max(normal).max(high), normal.max(high), high]
    }

    pub fn part(&self, portion: Portion, whole: Amount) -> Amount {
        let part = match portion {
            Portion::Amount(amount) => amount,
            Portion::Fraction(fraction) => whole.as_f64() * fraction,
        };
        let part = Amount::from_f64(part);
        if self.is_whole { Amount::whole(part.floor() as i64) } else { part }
    }
}
