//! What commands print: aligned tables, short forms of numbers, and standard output itself.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

const GAP: &str = "  ";

/// Columns as wide as their widest cell. Show it with [`print`].
pub struct Table {
    rows: Vec<Vec<Cell>>,
}

/// Text that is safe on a terminal, whoever wrote it. Displays with its colour.
#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    style: Style,
    right: bool,
}

#[derive(Clone, Copy)]
pub enum Tone {
    Strong,
    Good,
    Warning,
    Bad,
}

impl Table {
    pub fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Table {
        let mut table = Table::plain();
        table.row(headings.into_iter().map(|heading| Cell::new(heading).tone(Tone::Strong)));
        table
    }

    /// A table without headings, such as a list of names and values.
    pub fn plain() -> Table {
        Table { rows: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// Each column's width, and whether it holds numbers.
    fn columns(&self) -> Vec<(usize, bool)> {
        let mut columns = vec![(0, false); self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &self.rows {
            for ((width, right), cell) in columns.iter_mut().zip(row) {
                *width = cell.text.width().max(*width);
                *right |= cell.right;
            }
        }
        columns
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.columns();
        for row in &self.rows {
            let mut line = String::new();
            for (cell, (width, right)) in row.iter().zip(&columns) {
                let padding = " ".repeat(width - cell.text.width());
                match right {
                    true => write!(line, "{padding}{cell}{GAP}")?,
                    false => write!(line, "{cell}{padding}{GAP}")?,
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

impl Cell {
    pub fn new(text: impl fmt::Display) -> Cell {
        Cell { text: harmless(&text.to_string()), ..Cell::default() }
    }

    /// A cell that aligns its whole column to the right.
    pub fn number(text: impl fmt::Display) -> Cell {
        Cell { right: true, ..Cell::new(text) }
    }

    pub fn tone(self, tone: Tone) -> Cell {
        let style = match tone {
            Tone::Strong => Style::new().bold(),
            Tone::Good => AnsiColor::Green.on_default(),
            Tone::Warning => AnsiColor::Yellow.on_default(),
            Tone::Bad => AnsiColor::Red.on_default(),
        };
        Cell { style, ..self }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{0}{1}{0:#}", self.style, self.text)
    }
}

/// Writes to standard output, with colour only on a terminal and never under `NO_COLOR`.
/// A reader that has gone, like `head`, ends the program quietly.
pub fn print(text: impl fmt::Display) -> io::Result<()> {
    if !print_if_read(text)? {
        std::process::exit(0);
    }
    Ok(())
}

/// For a command whose exit code is its answer. Returns whether the reader is still there.
pub fn print_if_read(text: impl fmt::Display) -> io::Result<bool> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

/// Spells out the characters that would move a terminal's cursor or reorder its line.
pub fn harmless(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}

/// At most two units: `412ms`, `2.5s`, `4m 13s`, `6h`, `3d 2h`.
pub fn duration(span: Duration) -> String {
    let seconds = span.as_secs_f64();
    let (large, large_name, small, small_name) = match seconds {
        0.0 => return "0s".into(),
        ..0.9995 => return format!("{}ms", amount((seconds * 1e3).round().max(1.0))),
        ..59.95 => return format!("{}s", amount((seconds * 10.0).round() / 10.0)),
        ..3_599.5 => (60, "m", 1, "s"),
        ..86_370.0 => (3_600, "h", 60, "m"),
        _ => (86_400, "d", 3_600, "h"),
    };
    let smalls = (seconds / small as f64).round() as u64;
    match (smalls / (large / small), smalls % (large / small)) {
        (whole, 0) => format!("{whole}{large_name}"),
        (whole, rest) => format!("{whole}{large_name} {rest}{small_name}"),
    }
}

/// Thousands set apart, and a fraction only where it matters: `12,000`, `2.5`, `0.0042`.
pub fn amount(value: f64) -> String {
    let decimals = match value.abs() {
        ..0.1 => 6,
        ..100.0 => 2,
        _ => 0,
    };
    let text = format!("{:.decimals$}", value.abs());
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let mut shown = String::from(if value < 0.0 { "-" } else { "" });
    for (place, digit) in whole.char_indices() {
        if place > 0 && (whole.len() - place).is_multiple_of(3) {
            shown.push(',');
        }
        shown.push(digit);
    }
    match fraction.trim_end_matches('0') {
        "" => shown,
        fraction => format!("{shown}.{fraction}"),
    }
}

/// A share, where 1 is the whole. Only none is `0%` and only all is `100%`.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        ..1.0 => "<1%".into(),
        part @ ..100.0 => format!("{}%", part.round().min(99.0)),
        100.0 => "100%".into(),
        part => format!("{}%", amount(part.round().max(101.0))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width_and_hold_no_control_characters() {
        let mut table = Table::new(["NAME", "USED", "NOTE"]);
        table.row([Cell::new("東京"), Cell::number(5), Cell::new("a\x1b[2J\nb")]);
        table.row([Cell::new("madrid").tone(Tone::Bad), Cell::number(12_000), Cell::new("")]);
        let shown = anstream::adapter::strip_str(&table.to_string()).to_string();
        assert_eq!(shown, "NAME     USED  NOTE\n東京        5  a\\u{1b}[2J\\nb\nmadrid  12000\n");
    }

    #[test]
    fn numbers_have_short_forms() {
        let spans = [0.0, 0.412, 2.54, 59.97, 253.0, 3_599.8, 21_600.0, 266_400.0];
        let shown = spans.map(|seconds| duration(Duration::from_secs_f64(seconds)));
        assert_eq!(shown, ["0s", "412ms", "2.5s", "1m", "4m 13s", "1h", "6h", "3d 2h"]);
        let shown = [0.0, 0.0042, 2.5, 100.0, -1_200.0, 1_234_567.4].map(amount);
        assert_eq!(shown, ["0", "0.0042", "2.5", "100", "-1,200", "1,234,567"]);
        let shown = [0.0, 0.001, 0.5, 0.999, 1.0, 1.001].map(percent);
        assert_eq!(shown, ["0%", "<1%", "50%", "99%", "100%", "101%"]);
    }
}
