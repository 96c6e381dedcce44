//! Finds characters that look like a space, or like nothing, where YAML needs an ordinary space.
//! They come with text that is copied from a web page or a chat.

use crate::policy::error::Mistake;

pub fn is_unusual(letter: char) -> bool {
    letter.is_whitespace() && !letter.is_ascii() || "\u{200b}\u{2060}\u{feff}".contains(letter)
}

/// The mistake on this line, if such a character indents it or stands next to a setting's name.
pub fn misplaced(number: usize, line: &str) -> Option<Mistake> {
    let line = line.split('#').next()?;
    let is_in_name = |letter: char| letter.is_alphanumeric() || "_-.".contains(letter);
    line.char_indices().filter(|(_, letter)| is_unusual(*letter)).find_map(|(at, letter)| {
        let (before, after) = (&line[..at], &line[at..]);
        let what = match letter {
            '\u{a0}' | '\u{202f}' => format!("a no-break space (U+{:04X})", u32::from(letter)),
            _ => format!("an invisible character (U+{:04X})", u32::from(letter)),
        };
        let name = before.trim_end_matches(':').rsplit(|it| !is_in_name(it)).next()?;
        let cause = if before.trim_matches([' ', '-']).is_empty() {
            format!("this line is indented with {what}; use ordinary spaces")
        } else if before.ends_with(':') {
            format!("the colon after `{name}` is followed by {what}; replace that with an ordinary space")
        } else if after.trim_start_matches(is_unusual).starts_with(':') {
            format!("`{name}` is followed by {what}; delete that")
        } else if before.trim_end().ends_with(['{', ',']) {
            format!("a name on this line begins with {what}; replace that with an ordinary space")
        } else {
            return None;
        };
        Some(Mistake::on_line(number, cause))
    })
}
