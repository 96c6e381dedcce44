use std::time::Duration;

use http::HeaderMap;
use outpace_core::model::{Priority, Reason, Refusal, Source};

/// What the caller asks for in `Egress-*` headers.
#[derive(Clone, Copy)]
pub struct CallOptions {
    pub priority: Option<Priority>,
    pub max_wait: Option<Duration>,
}

impl CallOptions {
    pub fn of(headers: &HeaderMap) -> Result<CallOptions, Refusal> {
        let priority = read(headers, "egress-priority", Priority::named);
        let max_wait = read(headers, "egress-max-wait", seconds);
        let bad = |rule| Refusal::new(Reason::BadRequest, rule);
        Ok(CallOptions {
            priority: priority.ok_or_else(|| bad("Egress-Priority must be high, normal or low"))?,
            max_wait: max_wait.ok_or_else(|| bad("Egress-Max-Wait must be a number of seconds"))?,
        })
    }
}

/// `None` if the header is there and cannot be parsed.
fn read<T>(headers: &HeaderMap, name: &str, parse: fn(&str) -> Option<T>) -> Option<Option<T>> {
    let Some(value) = headers.get(name) else { return Some(None) };
    parse(value.to_str().ok()?.trim()).map(Some)
}

fn seconds(text: &str) -> Option<Duration> {
    let seconds = Source::parse_number(text).filter(|_| !text.contains(','))?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
