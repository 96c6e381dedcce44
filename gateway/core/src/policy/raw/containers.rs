//! The generic forms in which a policy writes values. These types have no doc comments, because
//! those would appear in the JSON Schema wherever the type is used.

use std::collections::BTreeMap;
use std::ops::Deref;

use schemars::JsonSchema;
use serde::Deserialize;

pub type Named<T> = BTreeMap<String, T>;

// `Long` for a map and `Short` for anything else.
#[derive(Deserialize, JsonSchema)]
#[schemars(untagged, inline)]
pub enum Either<S, L> {
    Short(S),
    Long(L),
}

// A list, or one item alone.
#[derive(Clone, Deserialize, JsonSchema)]
#[schemars(inline)]
#[serde(transparent)]
pub struct List<T>(#[schemars(with = "Either<Vec<T>, T>")] Vec<T>);

impl<T> Default for List<T> {
    fn default() -> List<T> {
        List(Vec::new())
    }
}

impl<T> From<Vec<T>> for List<T> {
    fn from(items: Vec<T>) -> List<T> {
        List(items)
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}
