//! Prints [`Node`]s as YAML in block style, for `outpace check --merged`.

use super::node::{Content, Node};
use super::yaml::{is_forbidden, parse};

/// Returns the text without a final line break.
pub fn print(node: &Node) -> String {
    let indented = |child| print(child).replace('\n', "\n  ");
    let lines: Vec<String> = match &node.value {
        Content::Null => return "null".into(),
        Content::Text(text) => return value(text),
        Content::List(items) if items.is_empty() => return "[]".into(),
        Content::Map(entries) if entries.is_empty() => return "{}".into(),
        Content::List(items) => items.iter().map(|item| format!("- {}", indented(item))).collect(),
        Content::Map(entries) => Vec::from_iter(entries.iter().map(|(key, child)| {
            let rest = match &child.value {
                Content::List(items) if !items.is_empty() => format!("\n{}", print(child)),
                Content::Map(entries) if !entries.is_empty() => format!("\n  {}", indented(child)),
                _ => format!(" {}", indented(child)),
            };
            format!("{}:{rest}", string(key))
        })),
    };
    lines.join("\n")
}

/// A number or a boolean needs no quotes if any YAML reader would spell it the same way again:
/// `10` does not, but `007` does.
fn value(text: &str) -> String {
    let is_number = text.parse::<serde_json::Number>().is_ok_and(|read| read.to_string() == text);
    let is_plain_line =
        |line: &str| !line.is_empty() && line.trim() == line && !line.contains(char::is_control);
    match text.strip_suffix('\n').map_or(("|-", text), |lines| ("|", lines)) {
        _ if is_number || matches!(text, "true" | "false") => text.into(),
        (header, lines) if text.contains('\n') && lines.split('\n').all(is_plain_line) => {
            format!("{header}\n{lines}")
        }
        _ => string(text),
    }
}

/// `text` on one line, in quotes unless every YAML reader would take it as this very string.
fn string(text: &str) -> String {
    if text.contains(|letter: char| letter.is_control() || is_forbidden(letter)) {
        let escape = |letter| match is_forbidden(letter) {
            true => format!("\\u{:04X}", u32::from(letter)),
            false => letter.to_string(),
        };
        return serde_json::Value::from(text).to_string().chars().map(escape).collect();
    }
    let has_other_type = text.parse().is_ok_and(f64::is_finite)
        || text.strip_prefix("0x").is_some_and(|hex| u128::from_str_radix(hex, 16).is_ok())
        || matches!(text, "true" | "True" | "TRUE" | "false" | "False" | "FALSE");
    let read_back = parse(&format!("key: {text}")).unwrap_or_default();
    match !has_other_type && read_back.get("key").and_then(Node::text) == Some(text) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', "''")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn as_json(node: &Node) -> Value {
        match &node.value {
            Content::Null => Value::Null,
            Content::Text(text) => json!(text),
            Content::List(items) => items.iter().map(as_json).collect(),
            Content::Map(entries) => entries.iter().map(|(key, n)| (key, as_json(n))).collect(),
        }
    }

    #[test]
    fn only_what_needs_quotes_has_them() {
        let text = "a:\n  b: 10\n  '429': '007'\n  c:\n  - - 0.000015\n    - true\n  - d: '*.example'\n    \
                    e: GET /{id}\n  f: |\n    two\n    lines\ng: {}\nh: []\ni: null\nj: 'null'\nk: \"\\t\"";
        assert_eq!(print(&parse(text).unwrap()), text);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_text_reads_back_the_same(text in "[-?:,\\[\\]{}#&*!|>'\"%@`~. \t\r\n\\\\0a\0\u{7f}\u{85}é]{0,6}") {
            let node = |value| Node { line: None, value };
            let list = node(Content::List(vec![node(Content::Text(text.clone()))]));
            let inner = node(Content::Map(vec![(text.clone(), list), ("z".into(), Node::default())]));
            let root = node(Content::Map(vec![("a".into(), inner)]));
            let printed = print(&root) + "\n";
            prop_assert_eq!(parse(&printed).map(|read| as_json(&read)).ok(), Some(as_json(&root)), "{}", printed);
        }
    }
}
