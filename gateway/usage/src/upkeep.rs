//! Merges a day's segments, folds old days, and drops those that are no longer kept.

use std::time::Duration;

use outpace_core::model::{Time, random_id};
use outpace_core::policy::HistorySettings;

use crate::backend::{Backend, NewSegment};
use crate::segment::{Day, Resolution, Segment, SegmentBuilder};

/// A day keeps its hours for this many days, so that last month is exact in every time zone.
const DAYS_BY_HOUR: i64 = 63;
/// Forecasts look back one hour, by the minute.
const MINUTES_KEPT: Duration = Duration::from_secs(2 * 3600);
/// A day that is still being written is merged when it has more segments than this.
const MAX_SEGMENTS: usize = 16;
const MAX_MERGED: usize = 1000;

/// The start of an id says what state its segment is in.
const OPEN: char = 'o';
const CLOSED: char = 'h';
const FOLDED: char = 'd';

pub fn first_kept(settings: HistorySettings, now: Time) -> Day {
    Day::of(now - settings.keep).0
}

/// A segment of calls that have just ended.
pub fn new_segment(
    day: Day,
    builder: SegmentBuilder,
    settings: HistorySettings,
) -> anyhow::Result<NewSegment> {
    finish(day, builder, (OPEN, Resolution::Hours { minutes_from: 0 }), settings)
}

pub async fn tidy_all(
    backend: &Backend,
    settings: HistorySettings,
    now: Time,
) -> anyhow::Result<()> {
    let first = first_kept(settings, now);
    backend.drop_before(first)?;
    let mut result = Ok(());
    for day in first.0..=Day::of(now).0.0 {
        // One damaged day must not keep the others from being folded.
        result = result.and(tidy(backend, Day(day), settings, now).await);
    }
    result
}

pub async fn tidy(
    backend: &Backend,
    day: Day,
    settings: HistorySettings,
    now: Time,
) -> anyhow::Result<()> {
    let (recent_day, recent_minute) = Day::of(now - MINUTES_KEPT);
    let (state, resolution) = match recent_day.0 - day.0 {
        ..0 => (OPEN, Resolution::Hours { minutes_from: 0 }),
        0 => (OPEN, Resolution::Hours { minutes_from: recent_minute }),
        1..DAYS_BY_HOUR => (CLOSED, Resolution::HOURS),
        _ => (FOLDED, Resolution::Day),
    };
    let mut segments = backend.list(day).await?;
    segments.sort_by_key(|(_, size)| *size);
    let count = match &segments[..] {
        [(id, _)] if id.starts_with(state) => 0,
        all if state == OPEN => worth_merging(all),
        all => all.len(),
    };
    let ids: Vec<_> = segments.into_iter().take(count.min(MAX_MERGED)).map(|(id, _)| id).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let mut builder = SegmentBuilder::default();
    for bytes in backend.read(day, &ids).await? {
        builder.merge(Segment::decode(&bytes)?);
    }
    backend.replace(&ids, &finish(day, builder, (state, resolution), settings)?).await
}

/// How many of the smallest to merge. A large segment waits until the smaller ones together are nearly
/// its size, so that each figure is rewritten only a few times in a day.
fn worth_merging(by_size: &[(String, i64)]) -> usize {
    if by_size.len() <= MAX_SEGMENTS {
        return 0;
    }
    let mut sum = 0;
    let mut fits = |index: usize, size: i64| {
        sum += size;
        index < MAX_SEGMENTS / 2 || 2 * size <= sum
    };
    by_size.iter().enumerate().take_while(|(index, (_, size))| fits(*index, *size)).count()
}

fn finish(
    day: Day,
    builder: SegmentBuilder,
    (state, resolution): (char, Resolution),
    settings: HistorySettings,
) -> anyhow::Result<NewSegment> {
    let bytes = builder.build(resolution, settings.max_rows).encode()?;
    let expires = Day(Day::of(day.at(0) + settings.keep).0.0 + 2);
    Ok(NewSegment { day, id: format!("{state}{:016x}", random_id()), bytes, expires })
}
