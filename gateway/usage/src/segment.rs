//! A part of one day's figures, as it is stored: MessagePack, compressed with zstd.

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::ensure;
use foldhash::HashMap;
use outpace_core::model::Time;
use serde::{Deserialize, Serialize};

use crate::row::{Measure, RowKey};

const FORMAT_VERSION: u8 = 1;
const MINUTE: Duration = Duration::from_secs(60);
const MINUTES_A_DAY: u16 = 1440;
/// A folded day's figures stand at noon, which is the same date in nearly every time zone.
const NOON: u16 = MINUTES_A_DAY / 2;
/// How many rows of overflow may keep their callers.
const MAX_OVERFLOW_ROWS: usize = 1000;

/// A day in UTC, counted from 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(pub i64);

/// How finely a segment keeps its times.
#[derive(Clone, Copy, PartialEq)]
pub enum Resolution {
    /// By the hour. From this minute of the day on, what limits have counted is by the minute, for forecasts.
    Hours {
        minutes_from: u16,
    },
    Day,
}

#[derive(Serialize, Deserialize)]
pub struct Segment {
    pub(crate) measures: Vec<Measure>,
    pub(crate) rows: Vec<(RowKey, Vec<Series>)>,
}

/// One row's figures for one measure.
#[derive(Serialize, Deserialize)]
pub(crate) struct Series {
    /// An index into the segment's `measures`.
    pub measure: usize,
    /// The millionths in each of `values`. Most measures are whole numbers, which this keeps short.
    scale: i64,
    minutes: Vec<u16>,
    values: Vec<i64>,
}

/// A minute of the day, and millionths.
type Point = (u16, i64);

/// One row's points, by the index of their measure.
type Points = Vec<(usize, Vec<Point>)>;

#[derive(Default)]
pub struct SegmentBuilder {
    measures: Vec<Measure>,
    rows: HashMap<RowKey, Points>,
}

impl Day {
    /// With the minute of that day.
    pub fn of(time: Time) -> (Day, u16) {
        let minutes = time.micros().div_euclid(MINUTE.as_micros() as i64);
        (
            Day(minutes.div_euclid(MINUTES_A_DAY.into())),
            minutes.rem_euclid(MINUTES_A_DAY.into()) as u16,
        )
    }

    pub fn at(self, minute: u16) -> Time {
        Time::from_micros(
            (self.0 * i64::from(MINUTES_A_DAY) + i64::from(minute)) * MINUTE.as_micros() as i64,
        )
    }
}

impl Resolution {
    pub const HOURS: Resolution = Resolution::Hours { minutes_from: MINUTES_A_DAY };

    /// `None` for a figure that is no longer kept.
    fn minute(self, measure: &Measure, minute: u16) -> Option<u16> {
        match (self, measure) {
            (Resolution::Day, Measure::Spent(_)) => None,
            (Resolution::Day, _) => Some(NOON),
            (Resolution::Hours { minutes_from }, Measure::Spent(_)) if minute >= minutes_from => {
                Some(minute)
            }
            (Resolution::Hours { .. }, _) => Some(minute - minute % 60),
        }
    }
}

impl Series {
    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.minutes
            .iter()
            .zip(&self.values)
            .map(|(minute, value)| (*minute, value.saturating_mul(self.scale)))
    }

    fn new(measure: usize, mut points: Vec<Point>) -> Series {
        points.sort_unstable();
        let by_minute = || points.chunk_by(|one, next| one.0 == next.0);
        let sums: Vec<_> = by_minute()
            .map(|all| all.iter().fold(0_i64, |sum, it| sum.saturating_add(it.1)))
            .collect();
        let scale = if sums.iter().all(|sum| sum % 1_000_000 == 0) { 1_000_000 } else { 1 };
        Series {
            measure,
            scale,
            minutes: by_minute().map(|all| all[0].0).collect(),
            values: sums.iter().map(|sum| sum / scale).collect(),
        }
    }
}

impl Segment {
    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        let compressed = zstd::bulk::compress(&rmp_serde::to_vec(self)?, 1)?;
        Ok([&[FORMAT_VERSION], &compressed[..]].concat())
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Segment> {
        ensure!(
            bytes.first() == Some(&FORMAT_VERSION),
            "a part of the history is from a later release"
        );
        let segment: Segment = rmp_serde::from_slice(&zstd::decode_all(&bytes[1..])?)?;
        let is_sound = |it: &Series| {
            it.measure < segment.measures.len()
                && it.minutes.iter().all(|minute| *minute < MINUTES_A_DAY)
        };
        ensure!(
            segment.rows.iter().flat_map(|(_, series)| series).all(is_sound),
            "a part of the history is damaged"
        );
        Ok(segment)
    }

    /// Calls `visit` with each row and limit's stored name, and the minutes and millionths spent under it.
    pub fn visit_spent(
        &self,
        mut visit: impl FnMut(&RowKey, &str, &mut dyn Iterator<Item = (u16, i64)>),
    ) {
        for (key, all) in &self.rows {
            for series in all {
                if let Measure::Spent(limit) = &self.measures[series.measure] {
                    visit(key, limit, &mut series.points());
                }
            }
        }
    }
}

impl SegmentBuilder {
    pub fn add<'a>(
        &mut self,
        key: RowKey,
        minute: u16,
        amounts: impl IntoIterator<Item = &'a (Measure, f64)>,
    ) {
        let row = self.rows.entry(key).or_default();
        for (measure, amount) in amounts {
            points_of(row, index_of(&mut self.measures, measure))
                .push((minute, (amount * 1e6).round() as i64));
        }
    }

    pub fn merge(&mut self, segment: Segment) {
        let indexes: Vec<_> =
            segment.measures.iter().map(|it| index_of(&mut self.measures, it)).collect();
        for (key, all) in segment.rows {
            let row = self.rows.entry(key).or_default();
            all.iter()
                .for_each(|series| points_of(row, indexes[series.measure]).extend(series.points()));
        }
    }

    /// The `max_rows` rows with the most calls are kept, and the others are added to rows of overflow.
    pub fn build(self, resolution: Resolution, max_rows: usize) -> Segment {
        let SegmentBuilder { measures, rows } = self;
        let mut rows: Vec<_> = rows.into_iter().collect();
        if rows.len() > max_rows {
            let calls = |row: &Points| {
                let outcomes = row
                    .iter()
                    .filter(|(measure, _)| matches!(measures[*measure], Measure::Outcome(_)));
                outcomes
                    .flat_map(|(_, points)| points)
                    .fold(0_i64, |sum, point| sum.saturating_add(point.1))
            };
            // Rows of overflow come last, so that they take no other row's place.
            rows.sort_by_cached_key(|(key, row)| {
                (*key == key.clone().overflow(true), Reverse(calls(row)))
            });
            let mut overflow = HashMap::<_, Points>::default();
            for (key, row) in rows.split_off(max_rows) {
                let has_room = overflow.len() < MAX_OVERFLOW_ROWS
                    || overflow.contains_key(&key.clone().overflow(true));
                let sums = overflow.entry(key.overflow(has_room)).or_default();
                row.into_iter()
                    .for_each(|(measure, points)| points_of(sums, measure).extend(points));
            }
            rows.extend(overflow);
        }
        // Rows that are alike compress better side by side.
        rows.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        let series = |(measure, points): (usize, Vec<Point>)| {
            let kept = points.into_iter().filter_map(|(minute, value)| {
                Some((resolution.minute(&measures[measure], minute)?, value))
            });
            Some(Series::new(measure, kept.collect())).filter(|series| !series.values.is_empty())
        };
        let rows = rows
            .into_iter()
            .map(|(key, row)| (key, row.into_iter().filter_map(series).collect()))
            .collect();
        Segment { measures, rows }
    }
}

pub(crate) fn index_of<T: Clone + PartialEq>(all: &mut Vec<T>, item: &T) -> usize {
    all.iter().position(|known| known == item).unwrap_or_else(|| {
        all.push(item.clone());
        all.len() - 1
    })
}

fn points_of(row: &mut Points, measure: usize) -> &mut Vec<Point> {
    let index = row.iter().position(|(known, _)| *known == measure).unwrap_or_else(|| {
        row.push((measure, Vec::new()));
        row.len() - 1
    });
    &mut row[index].1
}
