//! Finds every value that any server could take for a field of a JSON body. An access rule needs this,
//! since servers differ: of a repeated key some take the first and some the last, and some ignore a
//! key's letter case.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::model::{JsonPath, PathStep};

/// `None` if `body` is not one valid JSON document, or has an object or an array at `path`.
pub fn every_value(body: &[u8], path: &JsonPath) -> Option<Vec<String>> {
    let (mut reader, mut found) = (serde_json::Deserializer::from_slice(body), Vec::new());
    Search { steps: path.steps(), found: &mut found }.deserialize(&mut reader).ok()?;
    reader.end().ok().map(|()| found)
}

struct Search<'a> {
    steps: &'a [PathStep],
    found: &'a mut Vec<String>,
}

impl Search<'_> {
    fn scalar<E>(self, value: impl ToString) -> Result<(), E> {
        self.found.extend(self.steps.is_empty().then(|| value.to_string()));
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    /// A null may stand for the provider's default, so it counts as an empty value.
    fn visit_unit<E>(self) -> Result<(), E> {
        self.scalar("")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let (step, steps) = self.steps.split_first().ok_or_else(|| Error::custom("an object"))?;
        // Both ways, since some letters fold only one way, as the long s does.
        let fold = |text: &str| text.to_uppercase().to_lowercase();
        while let Some(key) = members.next_key::<String>()? {
            match step {
                PathStep::Key(wanted) if fold(wanted) != fold(&key) => {
                    members.next_value::<IgnoredAny>().map(|_| ())?
                }
                _ => members.next_value_seed(Search { steps, found: self.found })?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (step, steps) = self.steps.split_first().ok_or_else(|| Error::custom("an array"))?;
        for index in 0.. {
            let has_item = match *step == PathStep::Each || *step == PathStep::Index(index) {
                true => items.next_element_seed(Search { steps, found: self.found })?.is_some(),
                false => items.next_element::<IgnoredAny>()?.is_some(),
            };
            if !has_item {
                break;
            }
        }
        Ok(())
    }
}
