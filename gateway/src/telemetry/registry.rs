//! Helpers for making and using Prometheus metrics.

use std::borrow::Borrow;

use prometheus::core::Collector;
use prometheus::{IntGauge, Registry, Result};

/// Adds one to a gauge until it is dropped. `G` is the gauge, or a reference to it.
pub struct GaugeGuard<G: Borrow<IntGauge> = IntGauge>(G);

impl<G: Borrow<IntGauge>> GaugeGuard<G> {
    pub(super) fn new(gauge: G) -> GaugeGuard<G> {
        gauge.borrow().inc();
        GaugeGuard(gauge)
    }
}

impl<G: Borrow<IntGauge>> Drop for GaugeGuard<G> {
    fn drop(&mut self) {
        self.0.borrow().dec();
    }
}

pub fn register<C: Collector + Clone + 'static>(registry: &Registry, new: Result<C>) -> Result<C> {
    let collector = new?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}
