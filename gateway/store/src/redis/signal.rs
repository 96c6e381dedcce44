use outpace_core::model::Name;
use serde::{Deserialize, Serialize};

/// Lets other modules tell every node that something in the store has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Signal {
    /// By any node, this one included.
    Published { topic: Name, text: String },
    /// The store is in use again. What was published meanwhile has been missed.
    Connected,
}
