//! A first pass over the YAML, which finds each value's line and refuses what is too big to build.

use std::collections::HashMap;
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use crate::policy::error::{Checked, Mistake};

const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

pub struct Outline {
    pub line: usize,
    pub shape: Shape,
    /// These three count every alias as what it stands for.
    values: usize,
    bytes: usize,
    depth: usize,
}

pub enum Shape {
    Null,
    Scalar,
    List(Vec<Rc<Outline>>),
    /// Keys and values in turn.
    Map(Vec<Rc<Outline>>),
}

/// `None` if the text has no document.
pub fn outline(text: &str) -> Checked<Option<Rc<Outline>>> {
    let mut reader = Reader { text, parser: Parser::new_from_str(text), anchors: HashMap::new() };
    let document = reader.value(0)?;
    match reader.value(0)? {
        Some(second) if !matches!(second.shape, Shape::Null) => {
            Err(Mistake::on_line(second.line, "a policy is one YAML document, and this is another"))
        }
        _ => Ok(document),
    }
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Rc<Outline>>,
}

impl Reader<'_> {
    /// `None` at the end of a list, a map or the text.
    fn value(&mut self, depth: usize) -> Checked<Option<Rc<Outline>>> {
        while let Some(next) = self.parser.next() {
            let (event, span) = next.map_err(|error| self.syntax(&error))?;
            let line = span.start.line();
            let leaf = |shape, bytes| Outline { line, shape, values: 1, bytes, depth: 0 };
            let (anchor, outline) = match event {
                Event::Scalar(.., Some(_))
                | Event::SequenceStart(_, Some(_))
                | Event::MappingStart(_, Some(_)) => {
                    return Err(Mistake::on_line(line, "a value that begins with ! needs quotes"));
                }
                Event::Scalar(text, ScalarStyle::Plain, anchor, _) if is_null(&text) => {
                    (anchor, leaf(Shape::Null, 0))
                }
                Event::Scalar(text, _, anchor, _) => (anchor, leaf(Shape::Scalar, text.len())),
                Event::SequenceStart(anchor, _) => (anchor, self.nest(line, depth, Shape::List)?),
                Event::MappingStart(anchor, _) => (anchor, self.nest(line, depth, Shape::Map)?),
                Event::Alias(anchor) => {
                    let circular = || Mistake::on_line(line, "an alias refers to what holds it");
                    return self.anchors.get(&anchor).cloned().map(Some).ok_or_else(circular);
                }
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
                _ => continue,
            };
            let outline = Rc::new(outline);
            if anchor != 0 {
                self.anchors.insert(anchor, outline.clone());
            }
            return Ok(Some(outline));
        }
        Ok(None)
    }

    fn nest(
        &mut self,
        line: usize,
        depth: usize,
        shape: fn(Vec<Rc<Outline>>) -> Shape,
    ) -> Checked<Outline> {
        let too_deep = || Mistake::on_line(line, format!("nested more than {MAX_DEPTH} deep"));
        if depth >= MAX_DEPTH {
            return Err(too_deep());
        }
        let mut whole = Outline { line, shape: Shape::Null, values: 1, bytes: 0, depth: 1 };
        let mut children = Vec::new();
        while let Some(child) = self.value(depth + 1)? {
            whole.values += child.values;
            whole.bytes += child.bytes;
            whole.depth = whole.depth.max(child.depth + 1);
            if depth + whole.depth > MAX_DEPTH {
                return Err(too_deep());
            }
            if whole.values > MAX_VALUES || whole.bytes > MAX_TEXT_BYTES {
                let most = format!("{MAX_VALUES} values or {} MiB", MAX_TEXT_BYTES >> 20);
                return Err(Mistake::on_line(line, format!("over {most} with aliases expanded")));
            }
            children.push(child);
        }
        Ok(Outline { shape: shape(children), ..whole })
    }

    fn syntax(&self, error: &ScanError) -> Mistake {
        let line = error.marker().line();
        let written = self.text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
        let hint = match written.contains(['{', '*']) {
            true => " (a value needs quotes if it begins with *, or has braces inside { } or [ ])",
            false => "",
        };
        Mistake::on_line(line, format!("not valid YAML: {}{hint}", error.info()))
    }
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}
