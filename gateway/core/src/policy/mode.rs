//! What `mode` changes in a provider.

use std::sync::Arc;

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
        for (scoped, declared) in self.scoped_limits.iter_mut().zip(&mut self.limits) {
            let variants = scoped.variants.iter_mut().flat_map(|(_, all)| all.values_mut());
            for variant in variants.chain(scoped.plans.values_mut()).chain([&mut scoped.declared]) {
                let limit = Arc::make_mut(&mut variant.limit);
                let applies = limit.enforce || limit.is_watched;
                (limit.enforce, limit.is_watched) = (applies && !is_watched, applies && is_watched);
            }
            *declared = scoped.declared.limit.clone();
        }
    }
}

impl Policy {
    /// Enforces the limits of watched providers, for the planner. Call it before any provider is shared.
    pub fn enforce_limits(&mut self) {
        let providers = self.providers.iter_mut().filter_map(Arc::get_mut);
        providers.for_each(|provider| provider.set_mode(Mode::Enforce));
    }
}
