//! Outpace: an egress gateway that keeps calls to third-party APIs inside their limits.
//! `docs/architecture.md` maps the modules.

mod model;
mod policy;

fn main() {}
