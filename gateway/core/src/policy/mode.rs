//! What `mode` changes in a provider.

use std::sync::Arc;

use super::limits::ScopedLimit;
use super::{Policy, Provider};
use crate::model::Mode;

impl Provider {
    pub fn is_watched(&self) -> bool {
        self.mode == Mode::Watch
    }

    pub(super) fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        let is_watched = self.is_watched();
        if is_watched {
            (self.retry.attempts, self.breaker) = (1, None);
        }
        for variant in self.scoped_limits.iter_mut().flat_map(ScopedLimit::every_variant_mut) {
            let applies = variant.limit.enforce || variant.limit.is_watched;
            // A top-level limit stays the same `Arc` in every provider, unless their modes differ.
            if variant.limit.is_watched != (applies && is_watched) {
                let limit = Arc::make_mut(&mut variant.limit);
                (limit.enforce, limit.is_watched) = (applies && !is_watched, applies && is_watched);
            }
        }
        for (scoped, declared) in self.scoped_limits.iter().zip(&mut self.limits) {
            *declared = scoped.declared.limit.clone();
        }
    }
}

impl Policy {
    /// Enforces the limits of watched providers, for the planner. Call it before any provider is shared.
    pub fn enforce_limits(&mut self) {
        let providers = self.providers.iter_mut().chain(&mut self.shared).filter_map(Arc::get_mut);
        providers.for_each(|provider| provider.set_mode(Mode::Enforce));
    }
}
