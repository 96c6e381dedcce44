//! Parses YAML text into [`Node`]s.
//!
//! The parser's events first become a tree in which an alias shares its anchor's value. That tree
//! is measured before any alias is copied, because a dozen lines of aliases can stand for
//! gigabytes.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle, Span, StrInput};

use super::node::{Content, Node};
use super::spaces;
use crate::policy::error::{Checked, Mistake};

const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

pub fn parse(text: &str) -> Checked<Node> {
    let parser = Parser::new_from_str(text);
    let mut builder =
        TreeBuilder { lines: text.lines().collect(), parser, anchors: HashMap::new(), line: 1 };
    let (document, second) = (builder.value(0)?, builder.value(0)?);
    // The parser lets some control characters through, and nobody can see one that is inside a password.
    if let Some(index) = text.split('\n').position(|line| line.contains(is_forbidden)) {
        return Err(builder.invalid(index + 1, "control characters are not allowed"));
    }
    match (document, second) {
        (_, Some(second)) if !matches!(second.kind, Syntax::Scalar { is_null: true, .. }) => {
            Err(Mistake::on_line(
                second.line,
                "a policy is one YAML document, and another begins here; remove the `---`",
            ))
        }
        (Some(document), _) => builder.expand(&document, document.line),
        (None, _) => Ok(Node::default()),
    }
}

/// Whether YAML allows `letter` only as an escape inside double quotes.
pub fn is_forbidden(letter: char) -> bool {
    letter.is_control() && !"\t\n\r\u{85}".contains(letter) || "\u{fffe}\u{ffff}".contains(letter)
}

/// A value whose aliases have not been copied yet.
struct Unexpanded {
    line: usize,
    kind: Syntax,
    /// The size that the value will have once they are.
    values: usize,
    bytes: usize,
    depth: usize,
}

enum Syntax {
    /// A null keeps its text, because as a key `null` is a name like any other.
    Scalar {
        text: String,
        is_null: bool,
    },
    List(Vec<Rc<Unexpanded>>),
    /// Keys and values alternate.
    Map(Vec<Rc<Unexpanded>>),
}

struct TreeBuilder<'a> {
    lines: Vec<&'a str>,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Rc<Unexpanded>>,
    /// Where the last event began. The parser may notice a mistake some lines after that.
    line: usize,
}

impl TreeBuilder<'_> {
    /// Reads the next value. Returns `None` at the end of a list, a map or the text.
    fn value(&mut self, depth: usize) -> Checked<Option<Rc<Unexpanded>>> {
        while let Some(next) = self.parser.next() {
            let (event, span) =
                next.map_err(|bad| self.invalid(bad.marker().line(), bad.info()))?;
            let line = span.start.line();
            self.line = line;
            let (anchor, value) = match event {
                Event::Scalar(.., Some(_))
                | Event::SequenceStart(_, Some(_))
                | Event::MappingStart(_, Some(_)) => {
                    return Err(Mistake::on_line(line, "a value that begins with ! needs quotes"));
                }
                Event::Scalar(text, style, anchor, _) => {
                    if style == ScalarStyle::Plain && text.contains(spaces::is_unusual) {
                        self.check_spaces(span)?;
                    }
                    let is_null = style == ScalarStyle::Plain
                        && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                    let bytes = if is_null { 0 } else { text.len() };
                    let kind = Syntax::Scalar { text: text.into(), is_null };
                    (anchor, Unexpanded { line, kind, values: 1, bytes, depth: 0 })
                }
                Event::SequenceStart(anchor, _) => (anchor, self.nest(line, depth, Syntax::List)?),
                Event::MappingStart(anchor, _) => (anchor, self.nest(line, depth, Syntax::Map)?),
                Event::Alias(anchor) => {
                    let circular = || {
                        Mistake::on_line(
                            line,
                            "an alias refers to what holds it, so it would never end; remove it",
                        )
                    };
                    return self.anchors.get(&anchor).cloned().map(Some).ok_or_else(circular);
                }
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
                _ => continue,
            };
            let value = Rc::new(value);
            // The parser numbers anchors from 1.
            if anchor != 0 {
                self.anchors.insert(anchor, value.clone());
            }
            return Ok(Some(value));
        }
        Ok(None)
    }

    /// Reads the rest of a list or a map that starts on `line`, inside `outer` others.
    fn nest(
        &mut self,
        line: usize,
        outer: usize,
        kind: fn(Vec<Rc<Unexpanded>>) -> Syntax,
    ) -> Checked<Unexpanded> {
        let (mut children, mut values, mut bytes, mut depth) = (Vec::new(), 1, 0, 1);
        loop {
            if outer + depth > MAX_DEPTH {
                return Err(Mistake::on_line(line, format!("nested more than {MAX_DEPTH} deep")));
            }
            if values > MAX_VALUES || bytes > MAX_TEXT_BYTES {
                let most = format!("{MAX_VALUES} values or {} MiB", MAX_TEXT_BYTES >> 20);
                return Err(Mistake::on_line(line, format!("over {most} with aliases expanded")));
            }
            let Some(child) = self.value(outer + 1)? else {
                return Ok(Unexpanded { line, kind: kind(children), values, bytes, depth });
            };
            values += child.values;
            bytes += child.bytes;
            depth = depth.max(child.depth + 1);
            children.push(child);
        }
    }

    /// Copies `value` with its aliases. Mistakes in it will be reported on `line`.
    fn expand(&self, value: &Unexpanded, line: usize) -> Checked<Node> {
        let value = match &value.kind {
            Syntax::Scalar { is_null: true, .. } => Content::Null,
            Syntax::Scalar { text, .. } => Content::Text(text.clone()),
            Syntax::List(items) => {
                let items = items.iter().map(|item| self.expand(item, item.line));
                Content::List(items.collect::<Checked<_>>()?)
            }
            Syntax::Map(children) => Content::Map(self.entries(children)?),
        };
        Ok(Node { line: Some(line), value })
    }

    /// Refuses a key that is there twice, and replaces `<<` by the entries that it merges in.
    fn entries(&self, children: &[Rc<Unexpanded>]) -> Checked<Vec<(String, Node)>> {
        let (mut entries, mut seen, mut merged) = (Vec::new(), HashSet::new(), Node::default());
        for [key, value] in children.as_chunks().0 {
            let Syntax::Scalar { text: name, .. } = &key.kind else {
                return Err(
                    self.invalid(key.line, "the name of a setting cannot be a list or a map")
                );
            };
            let mistake = |cause: &str| Err(Mistake::on_line(key.line, cause));
            if !seen.insert(name.as_str()) {
                return mistake(&format!("`{name}` is there twice; remove one of them"));
            }
            let node = self.expand(value, key.line)?;
            // YAML reads `{ rate: 12,000 }` as `rate: 12` and a key `000` with no value.
            if node.is_null() && name.len() == 3 && name.bytes().all(|byte| byte.is_ascii_digit()) {
                return mistake("inside { } a comma ends a number; write it like 12_000");
            }
            if name != "<<" {
                entries.push((name.clone(), node));
            } else if node.items().iter().all(|item| matches!(item.value, Content::Map(_))) {
                merged = node;
            } else {
                return mistake("<< takes a map, or a list of maps");
            }
        }
        let offered = merged.items().iter().flat_map(Node::entries);
        entries.extend(offered.filter(|(name, _)| seen.insert(name)).cloned());
        Ok(entries)
    }

    /// With the wrong kind of space, YAML takes a name, its colon and its value for one piece of text.
    fn check_spaces(&self, span: Span) -> Checked<()> {
        let first = span.start.line();
        let mut mistakes = self.lines(first, span.end.line()).filter_map(|(number, line)| {
            let before: String = line.chars().take(span.start.col()).collect();
            let starts_as_value = number == first && before.trim_end().ends_with(':');
            spaces::misplaced(number, line).filter(|_| !starts_as_value)
        });
        mistakes.next().map_or(Ok(()), Err)
    }

    fn lines(&self, first: usize, last: usize) -> impl Iterator<Item = (usize, &str)> {
        (first..=last).filter_map(|number| Some((number, *self.lines.get(number.checked_sub(1)?)?)))
    }

    fn invalid(&self, line: usize, cause: &str) -> Mistake {
        let written = self.lines.get(line.saturating_sub(1)).unwrap_or(&"");
        let mut unread = self.lines(self.line.min(line), line);
        if let Some(mistake) = unread.find_map(|(number, line)| spaces::misplaced(number, line)) {
            return mistake;
        }
        let hint = match written.contains(['{', '*']) {
            true => " (a value needs quotes if it begins with *, or has braces inside { } or [ ])",
            false => "",
        };
        Mistake::on_line(line, format!("not valid YAML: {cause}{hint}"))
    }
}
