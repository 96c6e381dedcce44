//! What one backlog's calls in flight share with its windows, which they may outlast.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, watch};

use outpace_core::model::Name;

/// Well above how many lanes can be in use.
const SWEEP_AT: usize = 4096;

#[derive(Default)]
pub struct Lane {
    /// Under `concurrency: 1`, held by a call until the shelf has its result.
    pub baton: Arc<Mutex<()>>,
    /// Marked when a call that was sent has been put back to wait.
    pub setbacks: watch::Sender<()>,
}

/// By backlog.
#[derive(Default)]
pub struct Lanes(HashMap<Name, Weak<Lane>>);

impl Lanes {
    pub fn of(&mut self, key: &Name) -> Arc<Lane> {
        if self.0.len() >= SWEEP_AT {
            self.0.retain(|_, lane| lane.strong_count() > 0);
        }
        let known = self.0.entry(key.clone()).or_default();
        let lane = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lane);
        lane
    }
}
