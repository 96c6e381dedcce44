//! Lets other modules tell every node that something in the store has changed.

use serde_json::json;
use tokio::sync::broadcast;

use super::{Redis, wire};
use crate::StoreError;
use outpace_core::model::Name;

/// A subscriber that is further behind than this is told that it has lagged.
pub const BACKLOG: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Signal {
    /// By any node, this one included.
    Published { topic: Name, text: String },
    /// The store is in use again. What was published meanwhile has been missed.
    Connected,
}

impl Redis {
    pub fn subscribe(&self) -> broadcast::Receiver<Signal> {
        self.signals.subscribe()
    }

    pub async fn publish(&self, topic: &str, text: &str) -> Result<(), StoreError> {
        let message = wire::encode(&json!({ "signal": { "topic": topic, "text": text } }));
        self.link()?.query(redis::cmd("PUBLISH").arg(&self.channel).arg(message)).await
    }
}
