//! Logs, metrics, traces and the access log. Whatever is passed to this module must already be safe to
//! show: no credential, path or query value.

mod access;
mod cache;
pub mod ids;
mod labels;
mod logs;
mod metrics;
mod new_accounts;
mod pace;
mod record;
mod registry;
mod series;
mod shortfalls;
mod spans;
mod spending;
mod tracer;
mod unmatched;

pub use access::{AccessLine, AccessLog};
pub use cache::CacheResult;
pub use labels::{LabelKind, Labels, OTHER};
pub use logs::{LogFormat, start_logs};
pub use metrics::Metrics;
pub use new_accounts::NewAccounts;
pub use pace::Pace;
pub use record::{CallRecord, GenAi, Outcome, Progress, RequestDetails, Stage};
pub use registry::GaugeGuard;
pub use shortfalls::Shortfalls;
pub use spending::{SpendHistory, Spending, has_long_history};
pub use tracer::Tracer;
pub use unmatched::UnmatchedHosts;
