//! Counts the calls to hosts of no provider, for `outpace suggest`.

use std::cmp::Reverse;

use foldhash::HashMap;
use outpace_core::model::Origin;
use parking_lot::Mutex;

/// A full table drops its less busy half.
const MAX_HOSTS: usize = 1024;

#[derive(Default)]
pub struct UnmatchedHosts(Mutex<HashMap<Origin, Counts>>);

#[derive(Clone, Copy, Default)]
struct Counts {
    calls: u64,
    tunnels: u64,
    /// Their sum, halved whenever the table is full, so that hosts which were busy long ago make room.
    recent: u64,
}

impl UnmatchedHosts {
    pub fn note(&self, origin: &Origin, is_tunnel: bool) {
        let mut hosts = self.0.lock();
        if hosts.len() >= MAX_HOSTS && !hosts.contains_key(origin) {
            let mut all: Vec<_> = hosts.drain().collect();
            all.select_nth_unstable_by_key(MAX_HOSTS / 2, |(_, counts)| Reverse(counts.recent));
            let kept = all.into_iter().take(MAX_HOSTS / 2);
            hosts.extend(kept.map(|(host, it)| (host, Counts { recent: it.recent / 2, ..it })));
        }
        let counts = hosts.entry(origin.clone()).or_default();
        *(if is_tunnel { &mut counts.tunnels } else { &mut counts.calls }) += 1;
        counts.recent += 1;
    }

    /// Each host with its plain calls and its tunnels, busiest first.
    pub fn busiest(&self) -> Vec<(Origin, u64, u64)> {
        let mut all: Vec<_> =
            self.0.lock().iter().map(|(host, it)| (host.clone(), it.calls, it.tunnels)).collect();
        all.sort_by_cached_key(|(origin, calls, tunnels)| {
            (Reverse(calls + tunnels), origin.host_and_port())
        });
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_host_outlasts_any_number_of_rare_ones() {
        let (hosts, origin) =
            (UnmatchedHosts::default(), |host: &str| Origin::parse(host, true).unwrap());
        for number in 0..20_000 {
            hosts.note(&origin(&format!("{number}.example")), false);
            if number % 100 == 0 {
                hosts.note(&origin("busy.example"), true);
            }
        }
        assert!(hosts.busiest().len() <= MAX_HOSTS);
        assert_eq!(hosts.busiest()[0], (origin("busy.example"), 0, 200));
    }
}
