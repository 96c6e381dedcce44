//! A client-side limiter like that of AWS's "adaptive" retry mode, for comparison. All callers share it.
//!
//! It is off until a throttle. The rate then drops to 70% of what was being sent, and grows back along
//! a cubic curve. It does not read `Retry-After`.

use std::time::Duration;

const DROP_TO: f64 = 0.7;
const GROWTH: f64 = 0.4;
const LEAST_RATE: f64 = 0.5;
/// The rate of replies is measured in slots of this many seconds, and the newest has this weight.
const SLOT: f64 = 0.5;
const WEIGHT: f64 = 0.8;

/// Times are in seconds since the start.
#[derive(Default)]
pub struct Adaptive {
    /// The rate at the last throttle, and its time.
    last_throttle: Option<(f64, f64)>,
    rate: f64,
    tokens: f64,
    filled_at: f64,
    measured: f64,
    slot_began: f64,
    in_slot: f64,
}

impl Adaptive {
    /// Takes a token, or says how long to wait before asking again.
    pub fn take(&mut self, now: Duration) -> Result<(), Duration> {
        if self.last_throttle.is_none() {
            return Ok(());
        }
        let elapsed = now.as_secs_f64() - std::mem::replace(&mut self.filled_at, now.as_secs_f64());
        self.tokens = (self.tokens + elapsed * self.rate).min(self.rate.max(1.0));
        if self.tokens < 1.0 {
            return Err(Duration::from_secs_f64((1.0 - self.tokens) / self.rate));
        }
        self.tokens -= 1.0;
        Ok(())
    }

    pub fn note_reply(&mut self, is_throttle: bool, now: Duration) {
        let now = now.as_secs_f64();
        let slot = (now / SLOT).floor() * SLOT;
        self.in_slot += 1.0;
        if slot > self.slot_began {
            let rate = std::mem::take(&mut self.in_slot) / (slot - self.slot_began);
            (self.measured, self.slot_began) =
                (WEIGHT * rate + (1.0 - WEIGHT) * self.measured, slot);
        }
        let rate = match self.last_throttle {
            _ if is_throttle => {
                let sent =
                    self.last_throttle.map_or(self.measured, |_| self.measured.min(self.rate));
                self.filled_at = if self.last_throttle.is_none() { now } else { self.filled_at };
                self.last_throttle = Some((sent, now));
                sent * DROP_TO
            }
            Some((sent, at)) => {
                let back_after = (sent * (1.0 - DROP_TO) / GROWTH).cbrt();
                GROWTH * (now - at - back_after).powi(3) + sent
            }
            None => return,
        };
        self.rate = rate.min(2.0 * self.measured).max(LEAST_RATE);
    }
}
