//! Empty. Pingora depends on `tokio-test` in every build, but uses it only in its own tests.
