//! Deserializes the raw types from [`Node`]s, and notes the keys that lead to a mistake.
//!
//! Keys and fixed words may be in any letter case, a key set to `null` counts as absent, and a
//! lone value stands for a list of one. A YAML crate's own deserializer has none of these rules.
//! It also reads straight from the text, whereas presets and variables are applied to the tree
//! first.

use std::iter::once;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, StrDeserializer};
use serde::de::{
    DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};

use super::node::{Content, Node};
use crate::policy::error::{At, Checked, Mistake};

type Words = &'static [&'static str];

impl<'de> Deserializer<'de> for &Node {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Checked<V::Value> {
        visitor.visit_str(self.text().ok_or_else(|| self.expected("a single value"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Checked<V::Value> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Checked<V::Value> {
        visitor.visit_seq(Items(self.items().iter().enumerate()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Checked<V::Value> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        keys: Words,
        visitor: V,
    ) -> Checked<V::Value> {
        match self.value {
            Content::Map(_) | Content::Null => {
                visitor.visit_map(Entries { rest: self.entries(), keys })
            }
            _ if keys.is_empty() => Err(self.expected("a map")),
            _ => Err(self.expected(&format!("a map with settings from {}", keys.join(", ")))),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        words: Words,
        visitor: V,
    ) -> Checked<V::Value> {
        let word = match (words, &self.value) {
            // `raw::Either` takes its long form for a map, and its short form for anything else.
            ([_, long @ "Long"], Content::Map(_)) => long,
            ([short, "Long"], _) => short,
            // `raw::Json` takes whatever is there.
            ([null, text, list, map @ "Map"], content) => match content {
                Content::Null => null,
                Content::Text(_) => text,
                Content::List(_) => list,
                Content::Map(_) => map,
            },
            (_, Content::Text(text)) => known_spelling(text.trim(), words)
                .ok_or_else(|| Mistake::unknown_variant(text, words))?,
            _ => return Err(self.expected(&format!("one of {}", words.join(", ")))),
        };
        visitor.visit_enum(MapAccessDeserializer::new(MapDeserializer::new(once((word, self)))))
    }

    /// Serde asks this of a variant that has no fields, whose word has been read already.
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Checked<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit_struct
        newtype_struct tuple tuple_struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Mistake> for &Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Node {
    fn expected(&self, wanted: &str) -> Mistake {
        let found = match self.value {
            Content::Null => "nothing",
            Content::Text(_) => "a single value",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
        };
        Mistake::new(format!("expected {wanted}, but found {found}"))
    }
}

fn known_spelling(word: &str, known: Words) -> Option<&'static str> {
    known.iter().copied().find(|known| known.eq_ignore_ascii_case(word))
}

struct Items<'a>(std::iter::Enumerate<std::slice::Iter<'a, Node>>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Mistake;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Checked<Option<T::Value>> {
        self.0.next().map(|(index, item)| seed.deserialize(item).at(index)).transpose()
    }
}

struct Entries<'a> {
    rest: &'a [(String, Node)],
    /// The struct's field names. Empty for a map, whose keys the user chooses.
    keys: Words,
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Mistake;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Checked<Option<K::Value>> {
        while let Some(((key, node), rest)) = self.rest.split_first() {
            let known = known_spelling(key, self.keys);
            if known.is_none() || !node.is_null() {
                let spelling = StrDeserializer::new(known.unwrap_or(key));
                return seed.deserialize(spelling).map(Some).at(key);
            }
            self.rest = rest;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Checked<V::Value> {
        let (key, node) = self.rest.split_off_first().ok_or_else(|| Mistake::new("no value"))?;
        seed.deserialize(node).at(key)
    }
}
