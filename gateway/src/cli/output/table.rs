//! Aligned tables.

use std::fmt::Display;

use unicode_width::UnicodeWidthStr;

use super::cell::{Cell, STRONG};

const GAP: &str = "  ";

/// A table that is built a column at a time, from the left. Each column has a heading and a
/// function that gives a row's cell, and is as wide as its widest cell.
pub struct Table<'a, Row> {
    rows: Vec<&'a Row>,
    /// The headings, then a line for each row.
    lines: Vec<String>,
}

impl<'a, Row> Table<'a, Row> {
    pub fn of(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let rows = Vec::from_iter(rows);
        Table { lines: vec![String::new(); rows.len() + 1], rows }
    }

    pub fn text<T: Display>(self, heading: &str, value: impl Fn(&'a Row) -> T) -> Self {
        self.column(heading, |row| Cell::new(value(row)))
    }

    pub fn number<T: Display>(self, heading: &str, value: impl Fn(&'a Row) -> T) -> Self {
        self.column(heading, |row| Cell::number(value(row)))
    }

    pub fn column(mut self, heading: &str, cell: impl Fn(&'a Row) -> Cell) -> Self {
        let mut cells = vec![Cell::new(heading).style(STRONG)];
        cells.extend(self.rows.iter().copied().map(cell));
        let width = cells.iter().map(|cell| cell.text.width()).max().unwrap_or(0);
        let aligns_right = cells.iter().any(|cell| cell.is_number);
        for (line, cell) in self.lines.iter_mut().zip(cells) {
            let padding = " ".repeat(width - cell.text.width());
            *line += &match aligns_right {
                true => format!("{padding}{cell}{GAP}"),
                false => format!("{cell}{padding}{GAP}"),
            };
        }
        self
    }

    pub fn render(self) -> String {
        self.lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }

    pub fn render_without_headings(mut self) -> String {
        self.lines.remove(0);
        self.render()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::output::BAD;

    #[test]
    fn columns_line_up_by_display_width_and_hold_no_control_characters() {
        let table = Table::of(&[("東京", 5, "a\x1b[2J\nb"), ("madrid", 12_000, "")])
            .column("NAME", |row| Cell::new(row.0).style_if(row.1 > 5, BAD))
            .number("USED", |row| row.1)
            .text("NOTE", |row| row.2);
        let shown = anstream::adapter::strip_str(&table.render()).to_string();
        assert_eq!(shown, "NAME     USED  NOTE\n東京        5  a\\u{1b}[2J\\nb\nmadrid  12000\n");
    }
}
