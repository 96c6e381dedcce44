//! This node's circuit breakers: one for each host that has lately failed, under each provider.

use std::hash::BuildHasher;
use std::num::NonZeroUsize;

use foldhash::quality::RandomState;
use lru::LruCache;
use outpace_core::breaker::{Breaker, BreakerRule, Ending, Outage, Probe};
use outpace_core::model::{Name, Origin, Time};
use outpace_core::policy::Policy;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// Under a wildcard, callers choose the hosts. Past this many, the one called longest ago is dropped.
const MAX_HOSTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// Hosts share this many signals, so that a call can wait on a host that has no breaker yet.
const SIGNALS: usize = 256;

pub struct Breakers {
    hasher: RandomState,
    /// By the hash of provider and origin, so that a look-up allocates nothing.
    hosts: Mutex<LruCache<u64, (Host, Breaker)>>,
    signals: Box<[Notify]>,
}

#[derive(Clone)]
pub struct Host {
    pub provider: Name,
    pub origin: Origin,
    /// The policy names exactly this host, and not a wildcard that covers it.
    pub is_named: bool,
}

/// One host's breaker, whether or not it exists yet.
pub struct HostBreaker<'a> {
    breakers: &'a Breakers,
    key: u64,
}

impl Default for Breakers {
    fn default() -> Breakers {
        Breakers {
            hasher: RandomState::default(),
            hosts: Mutex::new(LruCache::sparse(MAX_HOSTS)),
            signals: (0..SIGNALS).map(|_| Notify::new()).collect(),
        }
    }
}

impl Breakers {
    pub fn of(&self, provider: &Name, origin: &Origin) -> HostBreaker<'_> {
        HostBreaker { breakers: self, key: self.hasher.hash_one((provider, origin)) }
    }

    /// The outages to show, the oldest first.
    pub fn outages(&self, policy: &Policy, now: Time) -> Vec<(Host, Outage)> {
        let hosts = self.hosts.lock();
        let down = hosts
            .iter()
            .filter_map(|(_, (host, breaker))| Some((host.clone(), *breaker.outage()?)));
        let mut down: Vec<_> = down.collect();
        drop(hosts);
        // A call that was in flight during a reload still reports under the old policy.
        down.retain(|(host, outage)| outage.is_shown(now) && host.has_breaker_in(policy));
        down.sort_by_key(|(_, outage)| outage.since);
        down
    }

    /// Forgets the hosts that do not have a breaker under both policies.
    pub fn reload(&self, old: &Policy, new: &Policy) {
        let mut hosts = self.hosts.lock();
        let is_kept = |host: &Host| host.has_breaker_in(old) && host.has_breaker_in(new);
        let dropped = hosts.iter().filter(|(_, (host, _))| !is_kept(host)).map(|(key, _)| *key);
        for key in dropped.collect::<Vec<_>>() {
            hosts.pop(&key);
        }
    }
}

impl Host {
    fn has_breaker_in(&self, policy: &Policy) -> bool {
        let provider = policy.provider(&self.provider);
        provider.is_some_and(|provider| provider.breaker.is_some() && provider.covers(&self.origin))
    }
}

impl HostBreaker<'_> {
    pub fn outage(&self) -> Option<Outage> {
        self.breakers.hosts.lock().get(&self.key)?.1.outage().copied()
    }

    /// Ends when an outage or a probe begins, at this host or at one that shares its signal.
    pub fn changed(&self) -> Notified<'_> {
        self.signal().notified()
    }

    /// See [`Breaker::begin`].
    pub fn begin(&self, probe: Probe, now: Time) -> Result<(), Outage> {
        let mut hosts = self.breakers.hosts.lock();
        let Some((_, breaker)) = hosts.get_mut(&self.key) else { return Ok(()) };
        breaker.begin(probe, now)?;
        let is_probe = breaker.outage().is_some();
        drop(hosts);
        if is_probe {
            self.signal().notify_waiters();
        }
        Ok(())
    }

    /// See [`Breaker::end`]. `host` is called only if this is the host's first failure.
    pub fn end(
        &self,
        host: impl FnOnce() -> Host,
        rule: &BreakerRule,
        ending: Ending,
        (began, now): (Time, Time),
    ) {
        let mut hosts = self.breakers.hosts.lock();
        if !rule.is_failure(ending) && !hosts.contains(&self.key) {
            return;
        }
        let (host, breaker) = hosts.get_or_insert_mut(self.key, || (host(), Breaker::default()));
        let was_down = breaker.outage().is_some();
        breaker.end(rule, ending, began, now);
        if breaker.outage().is_some() == was_down {
            return;
        }
        let (provider, host) = (host.provider.clone(), host.origin.host_and_port());
        drop(hosts);
        if was_down {
            tracing::info!(%provider, host, "an outage ended");
        } else {
            self.signal().notify_waiters();
            tracing::warn!(%provider, host, last_failure = ending.name(), "an outage began");
        }
    }

    fn signal(&self) -> &Notify {
        &self.breakers.signals[self.key as usize % SIGNALS]
    }
}

#[cfg(test)]
mod tests {
    use outpace_core::breaker::Trigger;
    use outpace_core::model::Reason;
    use outpace_core::testing::START;

    use super::*;

    #[test]
    fn a_host_that_is_still_called_stays_down_among_more_hosts_than_are_kept() {
        let (breakers, provider) = (Breakers::default(), Name::new("any"));
        let rule = BreakerRule { after: 1, on: vec![Trigger::Connect] };
        let origin = |number: usize| Origin::parse(&format!("{number}.test"), true).unwrap();
        let is_down = |number| breakers.of(&provider, &origin(number)).outage().is_some();
        for number in 0..2 * MAX_HOSTS.get() {
            let host =
                || Host { provider: provider.clone(), origin: origin(number), is_named: false };
            let ending = Ending::NoReply(Reason::Dns);
            breakers.of(&provider, &origin(number)).end(host, &rule, ending, (START, START));
            assert!(is_down(0));
        }
        assert!(!is_down(1));
        assert_eq!(breakers.hosts.lock().len(), MAX_HOSTS.get());
    }
}
