//! YAML text to [`Node`]s and back. No other module uses `serde_yaml`.

use std::collections::HashSet;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::node::{Content, Node};
use super::outline::{Outline, Shape, outline};
use crate::policy::error::{Checked, Mistake};

pub fn parse(text: &str) -> Checked<Node> {
    let Some(outline) = outline(text)? else {
        return Ok(Node::default());
    };
    let document = serde_yaml::Deserializer::from_str(text).next();
    let node = document.map(|document| (&*outline).deserialize(document)).transpose();
    let mut node = node.map(Option::unwrap_or_default).map_err(|error| Mistake {
        line: error.location().map(|place| place.line()),
        ..Mistake::new(format!("not valid YAML: {error}"))
    })?;
    settle_keys(&mut node)?;
    Ok(node)
}

pub fn print(node: &Node) -> Checked<String> {
    serde_yaml::to_string(node).map_err(Mistake::custom)
}

/// Refuses a key that is there twice, and expands `<<`.
fn settle_keys(node: &mut Node) -> Checked<()> {
    let entries = match &mut node.value {
        Content::Map(entries) => entries,
        Content::List(items) => return items.iter_mut().try_for_each(settle_keys),
        Content::Null | Content::Text(_) => return Ok(()),
    };
    let mut seen = HashSet::new();
    for (key, child) in entries.iter_mut() {
        let mistake = |cause| Err(Mistake { line: child.line, ..Mistake::new(cause) });
        if child.is_null() && key.len() == 3 && key.bytes().all(|byte| byte.is_ascii_digit()) {
            return mistake("inside { } a comma ends a number; write it like 12_000".to_owned());
        }
        if !seen.insert(key.clone()) {
            return mistake(format!("the key `{key}` is there twice"));
        }
        if key == "<<" && child.items().iter().any(|item| !matches!(item.value, Content::Map(_))) {
            return mistake("<< takes a map, or a list of maps".to_owned());
        }
        settle_keys(child)?;
    }
    if let Some(index) = entries.iter().position(|(key, _)| key == "<<") {
        let (_, merged) = entries.remove(index);
        let offered = merged.items().iter().flat_map(Node::entries);
        entries.extend(offered.filter(|(key, _)| seen.insert(key.clone())).cloned());
    }
    Ok(())
}

/// Knowing the shape beforehand lets each scalar be asked for as the text that was written.
impl<'de> DeserializeSeed<'de> for &Outline {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Node, D::Error> {
        let value = match self.shape {
            Shape::Null => IgnoredAny::deserialize(yaml).map(|_| Content::Null)?,
            Shape::Scalar => Content::Text(String::deserialize(yaml)?),
            Shape::List(_) => yaml.deserialize_seq(self)?,
            Shape::Map(_) => yaml.deserialize_map(self)?,
        };
        Ok(Node { line: Some(self.line), value })
    }
}

impl<'de> Visitor<'de> for &Outline {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        if let Shape::List(outlines) = &self.shape {
            for outline in outlines {
                items.extend(list.next_element_seed(&**outline)?);
            }
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        if let Shape::Map(outlines) = &self.shape {
            for [key_outline, outline] in outlines.as_chunks().0 {
                let Some(key) = map.next_key()? else { break };
                let node = map.next_value_seed(&**outline)?;
                entries.push((key, Node { line: Some(key_outline.line), ..node }));
            }
        }
        Ok(Content::Map(entries))
    }
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, yaml: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Content::Null => yaml.serialize_unit(),
            // Without quotes wherever that reads back as the same text.
            Content::Text(text) => match (text.parse::<serde_yaml::Number>(), text.parse::<bool>())
            {
                (Ok(number), _) if number.to_string() == *text => number.serialize(yaml),
                (_, Ok(flag)) => flag.serialize(yaml),
                _ => text.serialize(yaml),
            },
            Content::List(items) => items.serialize(yaml),
            Content::Map(entries) => {
                yaml.collect_map(entries.iter().map(|(key, node)| (key, node)))
            }
        }
    }
}
