//! Checks a provider's `defer`.

use std::time::Duration;

use super::common::{at_least_1ms, at_least_one, attempts};
use crate::policy::Deferral;
use crate::policy::error::{At, Checked, ensure};
use crate::policy::raw::{self, Count, Either, Size, Span};

const DAY: Duration = Duration::from_secs(86_400);
/// A body is held in memory on its way to and from the store.
const MAX_BODY: u64 = 32 << 20;

pub fn deferral(provider: &raw::Provider) -> Checked<Deferral> {
    let (enabled, raw) = match &provider.defer {
        Some(Either::Long(raw)) => (true, raw),
        Some(Either::Short(on)) => (on.0, &raw::Defer::default()),
        None => (false, &raw::Defer::default()),
    };
    let attempts = attempts(Count::or(&raw.attempts, Count::or(&provider.retry.attempts, 10)))?;
    let body = |size: &Option<Size>| {
        let size = Size::or(size, 4 << 20);
        ensure(size <= MAX_BODY, "it can be at most 32MiB").map(|()| size as usize)
    };
    let max_size = Size::or(&raw.max_size, 1 << 30);
    ensure((1 << 10..=1 << 50).contains(&max_size), "it must be from 1KiB to 1,048,576GiB")
        .at("max_size")?;
    Ok(Deferral {
        enabled,
        attempts,
        max_calls: at_least_one(&raw.max_calls).at("max_calls")?.unwrap_or(1_000_000) as u64,
        max_size,
        max_body: body(&raw.max_body).at("max_body")?,
        max_reply: body(&raw.max_reply).at("max_reply")?,
        max_age: at_least_1ms(Span::or(&raw.max_age, 35 * DAY)).at("max_age")?,
        keep: at_least_1ms(Span::or(&raw.keep, 7 * DAY)).at("keep")?,
    })
}
