//! End-to-end tests: the real binary over real sockets, judged by what a mock provider receives.
//! One module for each topic, in one binary so that it is linked once.

#[path = "../support/mod.rs"]
pub mod support;

mod mock_provider;
