//! The text of one scrape, and the room that is left in it.
//!
//! Gauges are written straight to text. Made as Prometheus metrics first, they would take many times
//! the memory of their lines.

use std::collections::BTreeMap;
use std::fmt::Write;

/// Kept for each gauge's two lines of heading, and for the gauges of the node itself.
const FIXED_LINES: usize = 82;

/// A gauge's name without `outpace_`, and its help text.
pub type Gauge = (&'static str, &'static str);

const LEFT_OUT: Gauge = ("metrics_left_out", "What this scrape had no room for, by kind");

pub struct Scrape {
    counters: String,
    /// The lines of each gauge, by its name.
    gauges: BTreeMap<&'static str, String>,
    room: usize,
    left_out: BTreeMap<&'static str, usize>,
}

impl Scrape {
    pub fn new(counters: String, max_lines: usize) -> Scrape {
        let room = max_lines.saturating_sub(counters.lines().count() + FIXED_LINES);
        Scrape { counters, gauges: BTreeMap::new(), room, left_out: BTreeMap::new() }
    }

    /// How many more series fit.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Adds a series. `labels` are in order of name, as the counters' are.
    pub fn set(&mut self, (name, help): Gauge, labels: &[(&str, &str)], value: f64) {
        let heading = || format!("# HELP outpace_{name} {help}\n# TYPE outpace_{name} gauge\n");
        let text = self.gauges.entry(name).or_insert_with(heading);
        text.extend(["outpace_", name]);
        for (index, (label, value)) in labels.iter().enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            push_escaped(text, value);
            text.push('"');
        }
        let _ = writeln!(text, "{} {value}", if labels.is_empty() { "" } else { "}" });
        self.room = self.room.saturating_sub(1);
    }

    /// Keeps as many of the first `rows` as fit in `lines`, and counts the others as left out.
    pub fn fit<T>(
        &mut self,
        kind: &'static str,
        rows: &mut Vec<T>,
        lines_each: usize,
        lines: usize,
    ) {
        self.leave_out(kind, rows.len().saturating_sub(lines / lines_each));
        rows.truncate(lines / lines_each);
    }

    pub fn leave_out(&mut self, kind: &'static str, count: usize) {
        *self.left_out.entry(kind).or_default() += count;
    }

    pub fn finish(mut self) -> String {
        for (kind, count) in std::mem::take(&mut self.left_out) {
            self.set(LEFT_OUT, &[("kind", kind)], count as f64);
        }
        self.counters.extend(self.gauges.into_values());
        self.counters
    }
}

fn push_escaped(text: &mut String, value: &str) {
    if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
        text.push_str(&value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    } else {
        text.push_str(value);
    }
}
