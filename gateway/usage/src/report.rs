//! Adds segments up by the names that a report asks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use foldhash::HashMap;
use jiff::tz::TimeZone;
use outpace_core::model::{Name, Pattern, Time};

use crate::row::{Measure, RowKey};
use crate::segment::{Day, Segment, index_of};

/// The names that divide a report by time.
pub const TIME_NAMES: [&str; 3] = ["hour", "day", "month"];
const MAX_ROWS: usize = 200_000;

pub struct Query {
    pub from: Time,
    pub until: Time,
    pub zone: TimeZone,
    /// At most one is of [`TIME_NAMES`].
    pub by: Vec<Name>,
    /// A row must fit one of the patterns of each name.
    pub filters: BTreeMap<Name, Vec<Pattern>>,
}

pub struct Report<'q> {
    query: &'q Query,
    measures: Vec<Measure>,
    /// The number of each combination of names, in which the time is left empty.
    groups: HashMap<Vec<Name>, usize>,
    periods: Vec<Name>,
    /// Millionths by measure, for a group and a period.
    sums: HashMap<(usize, usize), Vec<i128>>,
    /// The names of all the values that rows have had.
    pub value_names: BTreeSet<Name>,
}

pub struct ReportRow {
    /// One for each name in `by`.
    pub names: Vec<Name>,
    pub totals: Totals,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals(BTreeMap<Measure, i128>);

impl Totals {
    pub fn iter(&self) -> impl Iterator<Item = (&Measure, f64)> {
        self.0.iter().map(|(measure, millionths)| (measure, *millionths as f64 / 1e6))
    }

    pub fn add(&mut self, other: &Totals) {
        other
            .0
            .iter()
            .for_each(|(measure, sum)| *self.0.entry(measure.clone()).or_default() += sum);
    }
}

impl<'q> Report<'q> {
    pub fn new(query: &'q Query) -> Report<'q> {
        let (groups, sums) = (HashMap::default(), HashMap::default());
        Report {
            query,
            measures: Vec::new(),
            groups,
            periods: Vec::new(),
            sums,
            value_names: BTreeSet::new(),
        }
    }

    /// `rename` gives a row the names that people see.
    pub fn add(
        &mut self,
        day: Day,
        segment: Segment,
        rename: impl Fn(&mut RowKey),
    ) -> anyhow::Result<()> {
        let Query { by, filters, .. } = self.query;
        let periods = self.periods_of(day);
        let measure =
            |it| (!matches!(it, &Measure::Spent(_))).then(|| index_of(&mut self.measures, it));
        let measures: Vec<_> = segment.measures.iter().map(measure).collect();
        for (mut key, all) in segment.rows {
            rename(&mut key);
            self.value_names.extend(key.values.iter().map(|(name, _)| name.clone()));
            if !filters
                .iter()
                .all(|(name, values)| values.iter().any(|it| it.fits_with_case(key.get(name))))
            {
                continue;
            }
            let next = self.groups.len();
            let group = *self
                .groups
                .entry(by.iter().map(|name| key.get(name).into()).collect())
                .or_insert(next);
            for (measure, series) in all.iter().filter_map(|it| Some((measures[it.measure]?, it))) {
                let mut points = series
                    .points()
                    .filter_map(|(minute, value)| {
                        Some((periods[usize::from(minute)]?, i128::from(value)))
                    })
                    .peekable();
                while let Some((period, mut sum)) = points.next() {
                    while let Some((_, more)) = points.next_if(|(next, _)| *next == period) {
                        sum += more;
                    }
                    let sums = self.sums.entry((group, period)).or_default();
                    sums.resize(sums.len().max(measure + 1), 0);
                    sums[measure] += sum;
                }
            }
            ensure!(self.sums.len() <= MAX_ROWS, TooManyRows);
        }
        Ok(())
    }

    /// In order of their names.
    pub fn rows(&self) -> Vec<ReportRow> {
        let groups: HashMap<_, _> =
            self.groups.iter().map(|(names, number)| (*number, names)).collect();
        let time = self.query.by.iter().position(|name| TIME_NAMES.contains(&name.as_str()));
        let rows = self.sums.iter().map(|((group, period), sums)| {
            let mut names = groups[group].clone();
            time.into_iter().for_each(|index| names[index] = self.periods[*period].clone());
            let totals = self
                .measures
                .iter()
                .cloned()
                .zip(sums.iter().copied())
                .filter(|(_, sum)| *sum != 0);
            ReportRow { names, totals: Totals(totals.collect()) }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable_by(|one, other| one.names.cmp(&other.names));
        rows
    }

    /// For each minute of `day`, the index of its period. `None` if it is outside the report.
    fn periods_of(&mut self, day: Day) -> Vec<Option<usize>> {
        let Query { from, until, zone, by, .. } = self.query;
        let format = by.iter().find_map(|name| match name.as_str() {
            "hour" => Some("%Y-%m-%dT%H:%M%:z"),
            "day" => Some("%Y-%m-%d"),
            "month" => Some("%Y-%m"),
            _ => None,
        });
        let mut periods = vec![None; 24 * 60];
        for minute in
            (0..24 * 60).step_by(60).filter(|minute| (*from..*until).contains(&day.at(*minute)))
        {
            let label = format.map(|format| {
                day.at(minute)
                    .timestamp()
                    .to_zoned_datetime(zone.clone())
                    .strftime(format)
                    .to_string()
            });
            periods[usize::from(minute)] =
                Some(index_of(&mut self.periods, &label.unwrap_or_default().into()));
        }
        periods
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the report would have over {MAX_ROWS} rows; ask for a shorter time or fewer names, or add a filter"
)]
pub struct TooManyRows;
