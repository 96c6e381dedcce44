//! Bounds the series that calls make, which would otherwise grow as accounts times callers times
//! routes or limits.
//!
//! A series is made on its first use, while there is room. After that its counts go to a series with
//! `other` for some labels, so that sums stay right.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::{Mutex, RwLock};
use prometheus::core::{MetricVec, MetricVecBuilder};
use prometheus::{IntCounter, IntCounterVec, Opts, Registry, Result};

use super::labels::OTHER;
use super::registry::register;

/// Any series is made while calls' series take less than this percentage of
/// `server.max_metric_lines`.
const PERCENT_FOR_ANY: usize = 40;
/// Up to this percentage, a series is made with `other` for the labels in [`MERGED_FIRST`].
const PERCENT_FOR_MERGED: usize = 50;
const MERGED_FIRST: [&str; 3] = ["account", "caller", "route"];
/// Past that, only these labels keep their values. They have a few dozen in all.
const ALWAYS_KEPT: [&str; 5] = ["outcome", "hint", "result", "would_have", "reason"];

/// The lines that all families share.
pub struct Room {
    max_lines: AtomicUsize,
    used: AtomicUsize,
    merged: IntCounter,
    /// Each removes all the series of one family.
    clears: Mutex<Vec<Box<dyn Fn() + Send>>>,
}

/// A metric with `N` labels. `M` is the type of one series.
pub struct Family<M, const N: usize> {
    room: Arc<Room>,
    labels: [&'static str; N],
    lines_each: usize,
    hasher: RandomState,
    /// By the hash of their labels. The Prometheus crate cannot look a series up without making it.
    series: Arc<RwLock<HashMap<u64, M>>>,
    make: Make<M>,
}

type Make<M> = Box<dyn Fn(&[&str]) -> M + Send + Sync>;

impl Room {
    pub fn new(registry: &Registry, max_lines: usize) -> Result<Arc<Room>> {
        let help = "Counts that went to a series with `other`, for lack of room";
        Ok(Arc::new(Room {
            max_lines: max_lines.into(),
            used: 0.into(),
            merged: register(registry, IntCounter::new("metrics_merged_total", help))?,
            clears: Mutex::default(),
        }))
    }

    /// `new` makes the metric from the names of its labels.
    pub fn family<T: MetricVecBuilder + 'static, const N: usize>(
        self: &Arc<Room>,
        registry: &Registry,
        labels: [&'static str; N],
        lines_each: usize,
        new: impl FnOnce(&[&str]) -> Result<MetricVec<T>>,
    ) -> Result<Family<T::M, N>> {
        let metric = register(registry, new(&labels))?;
        let series = Arc::new(RwLock::new(HashMap::default()));
        let (own_metric, own_series) = (metric.clone(), series.clone());
        self.clears.lock().push(Box::new(move || {
            let mut series = own_series.write();
            series.clear();
            own_metric.reset();
        }));
        let make = Box::new(move |values: &[&str]| metric.with_label_values(values));
        Ok(Family {
            room: self.clone(),
            labels,
            lines_each,
            hasher: RandomState::default(),
            series,
            make,
        })
    }

    pub fn counter<const N: usize>(
        self: &Arc<Room>,
        registry: &Registry,
        (name, help): (&str, &str),
        labels: [&'static str; N],
    ) -> Result<Family<IntCounter, N>> {
        self.family(registry, labels, 1, |labels| IntCounterVec::new(Opts::new(name, help), labels))
    }

    /// If the present series do not fit a lower bound, all start again from zero, as on a restart.
    pub fn set_max_lines(&self, max_lines: usize) {
        let is_lower = max_lines < self.max_lines.swap(max_lines, Relaxed);
        if is_lower && self.used.load(Relaxed) > max_lines * PERCENT_FOR_MERGED / 100 {
            self.used.store(0, Relaxed);
            self.clears.lock().iter().for_each(|clear| clear());
        }
    }
}

impl<M: Clone, const N: usize> Family<M, N> {
    pub fn with(&self, values: [&str; N]) -> M {
        self.find(values, PERCENT_FOR_ANY).unwrap_or_else(|| self.merged(values))
    }

    fn merged(&self, values: [&str; N]) -> M {
        let merge = |is_merged: fn(&str) -> bool| -> [&str; N] {
            std::array::from_fn(|at| if is_merged(self.labels[at]) { OTHER } else { values[at] })
        };
        let partly = merge(|label| MERGED_FIRST.contains(&label));
        let found = self.find(partly, PERCENT_FOR_MERGED);
        if found.is_none() || partly != values {
            self.room.merged.inc();
        }
        found.unwrap_or_else(|| self.add(merge(|label| !ALWAYS_KEPT.contains(&label))))
    }

    /// The series, if it exists or fits in `percent` of the lines.
    fn find(&self, values: [&str; N], percent: usize) -> Option<M> {
        if let Some(series) = self.series.read().get(&self.hasher.hash_one(values)) {
            return Some(series.clone());
        }
        let most = self.room.max_lines.load(Relaxed) * percent / 100;
        (self.room.used.load(Relaxed) + self.lines_each <= most).then(|| self.add(values))
    }

    fn add(&self, values: [&str; N]) -> M {
        let mut series = self.series.write();
        let new = || {
            self.room.used.fetch_add(self.lines_each, Relaxed);
            (self.make)(&values)
        };
        series.entry(self.hasher.hash_one(values)).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use prometheus::TextEncoder;

    use super::*;

    #[test]
    fn series_past_the_room_are_merged_and_no_count_is_lost() {
        let registry = Registry::new();
        let room = Room::new(&registry, 2000).unwrap();
        let calls = room
            .counter(&registry, ("calls", "Calls"), ["provider", "account", "outcome"])
            .unwrap();
        let scrape = || {
            let text = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
            text.lines()
                .filter(|line| line.starts_with("calls"))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        for number in (0..3000).chain(0..3000) {
            calls.with([&format!("p{}", number / 2), &format!("a{number}"), "ok"]).inc();
        }

        let lines = scrape();
        let count = |line: &String| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
        assert_eq!((lines.len(), lines.iter().map(count).sum::<u64>()), (1001, 6000));
        assert_eq!(room.merged.get(), 2 * (3000 - 800));
        for series in [
            r#"calls{account="a799",outcome="ok",provider="p399"} 2"#,
            r#"calls{account="other",outcome="ok",provider="p400"} 4"#,
            r#"calls{account="other",outcome="ok",provider="other"} 3600"#,
        ] {
            assert!(lines.iter().any(|line| line == series), "{series}");
        }

        room.set_max_lines(2000);
        assert_eq!(scrape(), lines);
        room.set_max_lines(1000);
        calls.with(["p", "a", "ok"]).inc();
        assert_eq!(scrape(), [r#"calls{account="a",outcome="ok",provider="p"} 1"#]);
    }
}
