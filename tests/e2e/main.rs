//! End-to-end tests: the real binary over real sockets, judged by what a mock provider receives.
//! One module for each topic, in one binary so that it is linked once.

// clippy.toml allows it in a test's own body; this extends that to the tests' functions.
#![allow(clippy::unwrap_used)]

mod accounts;
mod admin_api;
mod admin_commands;
mod admission;
mod allowing;
mod asking;
#[cfg(target_os = "linux")]
mod bounds;
mod breaker;
mod cache;
mod cache_disk;
mod cache_posts;
mod cache_sharing;
mod clients;
mod commands;
mod costs;
mod credentials;
mod deferred;
mod durability;
mod examples;
mod explaining;
#[cfg(target_os = "linux")]
mod faults;
mod finding;
mod forecasts;
mod guards;
mod incidents;
mod learning;
mod lockouts;
mod mock_provider;
mod money;
mod nodes;
mod operating;
mod pauses;
mod pausing_callers;
mod planning;
mod presets;
mod prometheus;
mod relay;
mod reload;
mod reload_spend;
mod renaming;
mod replies;
mod retries;
mod scene;
mod secret_rotation;
mod secrets;
mod sources;
mod stated;
mod status_page;
mod streaming;
mod suggesting;
mod take_over;
mod throttle_rules;
mod tokens;
mod tracing;
mod upstream;
mod upstream_proxy;
mod watching;
mod ways_in;
