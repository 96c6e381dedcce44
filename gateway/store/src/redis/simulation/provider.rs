//! The provider's side: it counts the calls that reach it, with no code of the gateway's.

use std::time::Duration;

use outpace_core::model::{Kind, Time};

const MINUTE: i64 = 60_000_000;

pub struct Provider {
    /// Each limit, with the largest amount that any node has been given for it.
    limits: Vec<(Kind, i64)>,
    calls: Vec<Arrival>,
    throttles: Vec<Throttled>,
    /// Units that may be spent twice, because Redis has lost them before any node heard of them.
    pub forgiven: i64,
    /// Whether an amount has been raised, and how many nodes have been cut off. Each of those but one may
    /// then have a call too many, from rounding.
    is_raised: bool,
    pub cut_off: i64,
    pub violations: Vec<String>,
}

pub struct Arrival {
    pub node: usize,
    pub at: Time,
    pub ends: Time,
    pub cost: i64,
    /// When the node began to admit it.
    pub asked: Time,
    /// If the node admitted it without Redis, since when it may have missed messages.
    pub cut_off_since: Option<Time>,
}

pub struct Throttled {
    pub node: usize,
    /// When the node had dealt with it, and could pass the reply on.
    pub relayed: Time,
    /// From when Redis certainly had it. A node that is cut off gives it to Redis later.
    pub stored: Option<Time>,
    pub until: Time,
}

impl Provider {
    pub fn new(limits: Vec<(Kind, i64)>) -> Provider {
        let (calls, throttles, violations) = (Vec::new(), Vec::new(), Vec::new());
        Provider { limits, calls, throttles, forgiven: 0, is_raised: false, cut_off: 0, violations }
    }

    pub fn allow(&mut self, index: usize, amount: i64) {
        self.is_raised |= amount > self.limits[index].1;
        self.limits[index].1 = self.limits[index].1.max(amount);
    }

    pub fn note_throttle(&mut self, throttle: Throttled) {
        self.throttles.push(throttle);
    }

    /// The node is using Redis, so Redis has all its throttles.
    pub fn note_up(&mut self, node: usize, now: Time) {
        let own = self.throttles.iter_mut().filter(|it| it.node == node);
        own.for_each(|it| it.stored = it.stored.or(Some(now)));
    }

    /// The node's connections close with it.
    pub fn note_crash(&mut self, node: usize, now: Time) {
        self.calls
            .iter_mut()
            .filter(|it| it.node == node)
            .for_each(|it| it.ends = it.ends.min(now));
    }

    pub fn counts(&self) -> (usize, usize, usize) {
        let from_share = self.calls.iter().filter(|it| it.cut_off_since.is_some()).count();
        (self.calls.len(), from_share, self.throttles.len())
    }

    pub fn receive(&mut self, call: Arrival) {
        let (now, node) = (call.at, call.node);
        let at = now - outpace_core::testing::START;
        if self.throttles.iter().any(|throttle| throttle.binds(&call)) {
            self.violations.push(format!("at {at:?} node {node} returned early"));
        }
        self.calls.push(call);
        for (kind, amount) in &self.limits {
            if !self.is_within(kind, *amount, now) {
                self.violations.push(format!("at {at:?} node {node} passed {amount} of {kind:?}"));
            }
        }
    }

    fn is_within(&self, kind: &Kind, amount: i64, now: Time) -> bool {
        let since = |start: Time| {
            self.calls.iter().filter(|it| it.at >= start).map(|it| it.cost).sum::<i64>()
        };
        let amount = amount + if self.is_raised { (self.cut_off - 1).max(0) } else { 0 };
        let most = amount + self.forgiven;
        match kind {
            Kind::Rate { window, .. } => since(now - *window + Duration::from_micros(1)) <= most,
            Kind::Quota(_) => {
                since(Time::from_micros(now.micros() - now.micros() % MINUTE)) <= most
            }
            Kind::Concurrency => {
                let in_flight = self.calls.iter().filter(|it| it.ends > now).count();
                in_flight as i64 <= amount
            }
            Kind::Bucket { refill, per } => {
                let mut spent = 0;
                self.calls.iter().rev().all(|call| {
                    spent += call.cost;
                    let refilled = refill.as_f64() * (now - call.at).div_duration_f64(*per);
                    spent as f64 <= most as f64 + refilled + 1e-3
                })
            }
        }
    }
}

impl Throttled {
    /// A node that is cut off knows only its own throttles, and those from before.
    fn binds(&self, call: &Arrival) -> bool {
        let known = match (self.node == call.node, call.cut_off_since) {
            (true, _) => Some(self.relayed),
            (false, None) => self.stored,
            (false, Some(since)) => {
                self.stored.filter(|stored| *stored + Duration::from_secs(1) < since)
            }
        };
        known.is_some_and(|known| known < call.asked) && call.at < self.until
    }
}
