//! A provider's limits as arithmetic alone, so that they work on a real clock or a virtual one. Times
//! are since the start of a run.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub enum HiddenRule {
    /// At most so many calls in any interval of that length.
    Sliding(f64, Duration),
    /// At most so many in each of a row of windows.
    Fixed(f64, Duration),
    /// A size, and a refill in each second.
    Bucket(f64, f64),
    /// At most so many in flight.
    Cap(f64),
}

#[derive(Clone, Debug)]
pub struct Hidden {
    pub rules: Vec<HiddenRule>,
    /// From this time on, every amount is multiplied by this.
    pub change: Option<(Duration, f64)>,
    /// The part of all calls that is throttled for no reason.
    pub strays: f64,
    /// Others use up to this part of every amount. How much changes every 30 s.
    pub others: f64,
    /// When calls came, in order.
    pub accepted: Vec<Duration>,
    pub throttled: Vec<Duration>,
    seed: u64,
    random: fastrand::Rng,
    ends: Vec<Duration>,
    /// What a bucket lacks, and since when.
    lacking: (f64, Duration),
}

impl Hidden {
    pub fn new(rules: &[HiddenRule], seed: u64) -> Hidden {
        Hidden {
            rules: rules.to_vec(),
            change: None,
            strays: 0.0,
            others: 0.0,
            accepted: Vec::new(),
            throttled: Vec::new(),
            seed,
            random: fastrand::Rng::with_seed(seed),
            ends: Vec::new(),
            lacking: (0.0, Duration::ZERO),
        }
    }

    /// A call that would take `latency`. If it is throttled, gives the time until there is room, which
    /// is zero if that is not known.
    pub fn call(&mut self, now: Duration, latency: Duration) -> Result<(), Duration> {
        self.ends.retain(|end| *end > now);
        let is_stray = self.random.f64() < self.strays;
        let waits = (0..self.rules.len()).filter_map(|at| self.wait(self.rules[at], now));
        if let Some(wait) = waits.max().or(is_stray.then_some(Duration::ZERO)) {
            self.throttled.push(now);
            return Err(wait);
        }
        self.accepted.push(now);
        self.ends.push(now + latency);
        self.lacking.0 += 1.0;
        Ok(())
    }

    /// The first rule's amount, what is left of it, and the time until all of it is back.
    pub fn standing(&mut self, now: Duration) -> (f64, f64, Duration) {
        let (rule, factor) = (self.rules[0], self.factor(now));
        self.wait(rule, now);
        let (amount, used, reset) = match rule {
            HiddenRule::Sliding(amount, window) => {
                (amount, self.since(now.checked_sub(window)), window)
            }
            HiddenRule::Fixed(amount, window) => {
                let start = window_start(now, window);
                (
                    amount,
                    self.since(start.checked_sub(Duration::from_nanos(1))),
                    start + window - now,
                )
            }
            HiddenRule::Bucket(size, refill) => {
                (size, self.lacking.0, Duration::from_secs_f64(self.lacking.0 / (refill * factor)))
            }
            HiddenRule::Cap(cap) => (cap, self.ends.len() as f64, Duration::ZERO),
        };
        let amount = (amount * factor).floor();
        (amount, (amount - used).floor().max(0.0), reset)
    }

    /// The percentages of the allowance that was used, and of calls that were throttled. `latency` is
    /// the mean. What a bucket holds counts only in a span from the start, so use can pass 100.
    pub fn score(&self, from: Duration, to: Duration, latency: Duration) -> (f64, f64) {
        let count =
            |times: &[Duration]| times.iter().filter(|at| (from..to).contains(*at)).count() as f64;
        let rates = self.rules.iter().map(|rule| match *rule {
            HiddenRule::Sliding(amount, window) | HiddenRule::Fixed(amount, window) => {
                amount / window.as_secs_f64()
            }
            HiddenRule::Bucket(_, refill) => refill,
            HiddenRule::Cap(cap) => cap / latency.as_secs_f64(),
        });
        let rate = rates.fold(f64::MAX, f64::min);
        let tenths = (from.as_millis() / 100..to.as_millis() / 100)
            .map(|at| Duration::from_millis(at as u64 * 100));
        let allowance: f64 = tenths.map(|at| rate * self.factor(at) / 10.0).sum();
        let held = self
            .rules
            .iter()
            .map(|rule| if let HiddenRule::Bucket(size, _) = rule { *size } else { 0.0 });
        let allowance = allowance + if from.is_zero() { held.sum() } else { 0.0 };
        let (accepted, throttled) = (count(&self.accepted), count(&self.throttled));
        (100.0 * accepted / allowance, 100.0 * throttled / (accepted + throttled).max(1.0))
    }

    fn factor(&self, now: Duration) -> f64 {
        let changed = self.change.filter(|(at, _)| now >= *at).map_or(1.0, |(_, factor)| factor);
        let period = self.seed.wrapping_mul(1_000_003).wrapping_add(now.as_secs() / 30);
        changed * (1.0 - self.others * fastrand::Rng::with_seed(period).f64())
    }

    /// How many calls were accepted after `time`.
    fn since(&self, time: Option<Duration>) -> f64 {
        (self.accepted.len() - self.accepted.partition_point(|at| Some(*at) <= time)) as f64
    }

    fn wait(&mut self, rule: HiddenRule, now: Duration) -> Option<Duration> {
        let factor = self.factor(now);
        match rule {
            HiddenRule::Sliding(amount, window) => {
                let oldest =
                    self.accepted.len().checked_sub(((amount * factor) as usize).max(1))?;
                (self.accepted[oldest] + window).checked_sub(now).filter(|wait| !wait.is_zero())
            }
            HiddenRule::Fixed(amount, window) => {
                let start = window_start(now, window);
                let used = self.since(start.checked_sub(Duration::from_nanos(1)));
                (used + 1.0 > amount * factor).then(|| start + window - now)
            }
            HiddenRule::Bucket(size, refill) => {
                let (lacking, since) = self.lacking;
                let refilled = now.saturating_sub(since).as_secs_f64() * refill * factor;
                self.lacking = ((lacking - refilled).clamp(0.0, size * factor), now);
                let missing = self.lacking.0 + 1.0 - size * factor;
                (missing > 1e-9).then(|| Duration::from_secs_f64(missing / (refill * factor)))
            }
            HiddenRule::Cap(cap) => {
                (self.ends.len() as f64 + 1.0 > cap * factor).then_some(Duration::ZERO)
            }
        }
    }
}

fn window_start(now: Duration, window: Duration) -> Duration {
    window * (now.as_nanos() / window.as_nanos()) as u32
}
