//! Pieces of YAML, each of which ends with a line break.

use crate::policy::Policy;
use crate::policy::read::{self, Content, Node};

/// Nothing in `text` can end the comment.
pub fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(|letter: char| letter != ' ' && !letter.is_ascii_graphic(), "?"))
}

pub fn entry(key: &str, node: &Node) -> String {
    read::print(&Node { line: None, value: Content::Map(vec![(key.into(), node.clone())]) }) + "\n"
}

pub fn scalar(text: impl ToString) -> Node {
    Node { line: None, value: Content::Text(text.to_string()) }
}

pub fn indented(text: &str) -> String {
    text.lines().flat_map(|line| ["  ", line, "\n"]).collect()
}

/// As in `9,400`.
pub fn grouped(number: f64) -> String {
    let mut text = format!("{:.0}", number.max(0.0).floor());
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// As in `1 call` and `9,400 calls`.
pub fn counted(number: f64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number.floor() == 1.0 { "" } else { "s" })
}

impl Policy {
    /// Whether `seen`, which came from a call, would give away the value of a variable.
    pub(super) fn shows_variable(&self, seen: &str) -> bool {
        // Almost any text holds a shorter value, such as the 10 of `rate: ${RATE}`.
        const SHORTEST_PART: usize = 4;
        let seen = seen.to_lowercase();
        self.variable_values.iter().map(|value| value.trim().to_lowercase()).any(|value| {
            let has = |whole: &str, part: &str| part.len() >= SHORTEST_PART && whole.contains(part);
            seen == value || has(&seen, &value) || has(&value, &seen)
        })
    }
}
