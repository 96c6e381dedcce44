//! Keeps users' text as text in a terminal and in a spreadsheet.

/// Escapes the characters that would move a terminal's cursor or reorder its line.
pub fn escape_controls(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. Some spreadsheets
/// split cells at semicolons, so the text after each semicolon is checked too.
pub fn escape_formulas(text: &str) -> String {
    let guard = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    escape_controls(text).split_inclusive(';').map(guard).collect()
}

pub fn write_csv(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // A `Vec` takes every write.
    rows.for_each(|row| drop(writer.write_record(row)));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_starts_a_formula() {
        let cells = ["=1+1", " +1", "-5", "@A1", "\t=1", "a;=1", "a=b", "30"].map(escape_formulas);
        assert_eq!(cells, ["'=1+1", "' +1", "'-5", "'@A1", "\\t=1", "a;'=1", "a=b", "30"]);
    }
}
