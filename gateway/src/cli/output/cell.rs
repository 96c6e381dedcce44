//! Text that is safe to show on a terminal, with its colour.

use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};

use crate::admin::text::escape_controls;

/// A table's cell, or a piece of a line. Its control characters are escaped, since it may hold
/// text from a caller or a provider.
#[derive(Default)]
pub struct Cell {
    pub(super) text: String,
    style: Style,
    pub(super) is_number: bool,
}

pub const STRONG: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

impl Cell {
    pub fn new(text: impl Display) -> Cell {
        Cell { text: escape_controls(&text.to_string()), ..Cell::default() }
    }

    /// A cell that aligns its whole column to the right.
    pub fn number(text: impl Display) -> Cell {
        Cell { is_number: true, ..Cell::new(text) }
    }

    pub fn style(self, style: Style) -> Cell {
        Cell { style, ..self }
    }

    pub fn style_if(self, condition: bool, style: Style) -> Cell {
        if condition { self.style(style) } else { self }
    }

    /// The cell as a line of its own.
    pub fn line(self) -> String {
        format!("{self}\n")
    }
}

impl Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{0}{1}{0:#}", self.style, self.text)
    }
}
