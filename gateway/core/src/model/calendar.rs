//! The calendar periods of quotas, in any time zone.

use std::time::Duration;

use jiff::ToSpan;
use jiff::civil::{Date, Weekday};
use jiff::tz::TimeZone;
use strum::IntoStaticStr;

use super::{ClockReading, Time};

/// When a quota resets.
#[derive(Clone, Debug, PartialEq)]
pub struct Calendar {
    pub period: Period,
    pub zone: TimeZone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    Minute,
    Hour,
    Day,
    Week(Weekday),
    /// Starts on this day of the month (1 to 31), or on the last day of a shorter month.
    Month(i8),
}

impl Calendar {
    /// When the current period ends. If the gateway's clock and the system's differ, this is when
    /// it has ended on both.
    pub fn end_of(&self, ClockReading { time, system_ahead }: ClockReading) -> Time {
        let after = |time| self.next_boundary(time).unwrap_or(Time::NEVER);
        if system_ahead.is_zero() {
            return after(time);
        }
        let mut by_system = time;
        by_system.shift(system_ahead);
        after(time).max(time + (after(by_system) - by_system))
    }

    /// A hash of the period and the zone. It is stored as part of [`super::Limit::shape`].
    pub(super) fn fingerprint(&self) -> u32 {
        let start = self.period.start();
        let text = self.period.name().bytes().chain(self.zone.iana_name().unwrap_or("").bytes());
        text.fold(start as u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()))
    }

    fn next_boundary(&self, time: Time) -> Result<Time, jiff::Error> {
        let today = || self.zone.to_datetime(time.timestamp()).date();
        let first_day = match self.period {
            Period::Minute | Period::Hour => return Ok(self.next_minute_or_hour(time)),
            Period::Day => today().tomorrow()?,
            Period::Week(start) => today().nth_weekday(1, start)?,
            Period::Month(start) => next_month_start(today(), start)?,
        };
        let boundary = Time::from(first_day.to_zoned_datetime(self.zone.clone())?.timestamp());
        if boundary > time {
            return Ok(boundary);
        }
        // Where clocks go back over midnight, the first midnight is already past. Look again from
        // an hour later.
        self.next_boundary(time + Period::Hour.usual_length())
    }

    /// The next full minute or hour. It is computed from the zone's offset, so an hour that
    /// daylight saving repeats counts as a new hour.
    fn next_minute_or_hour(&self, time: Time) -> Time {
        let length = self.period.usual_length().as_micros() as i64;
        let offset = i64::from(self.zone.to_offset(time.timestamp()).seconds()) * 1_000_000;
        Time::from_micros(time.micros() + length - (time.micros() + offset).rem_euclid(length))
    }
}

fn next_month_start(today: Date, start: i8) -> Result<Date, jiff::Error> {
    let start_in = |month: Date| month.with().day(start.min(month.days_in_month())).build();
    let this_month = start_in(today)?;
    if this_month > today {
        return Ok(this_month);
    }
    start_in(today.first_of_month().checked_add(1.month())?)
}

impl Period {
    /// The day on which a week (Monday is 1) or a month starts, or 0 for a shorter period.
    pub fn start(self) -> i8 {
        match self {
            Period::Week(day) => day.to_monday_one_offset(),
            Period::Month(day) => day,
            Period::Minute | Period::Hour | Period::Day => 0,
        }
    }

    /// The length to advertise; a real day or month may differ.
    pub fn usual_length(self) -> Duration {
        Duration::from_secs(match self {
            Period::Minute => 60,
            Period::Hour => 3_600,
            Period::Day => 86_400,
            Period::Week(_) => 7 * 86_400,
            Period::Month(_) => 30 * 86_400,
        })
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(period: Period, zone: &str, now: &str, boundary: &str) {
        let calendar = Calendar { period, zone: TimeZone::get(zone).unwrap() };
        let time = |text: &str| text.parse::<jiff::Timestamp>().unwrap();
        assert_eq!(calendar.end_of(Time::from(time(now)).into()).timestamp(), time(boundary));
    }

    #[test]
    fn a_month_that_starts_on_day_31_starts_on_the_last_day_of_a_shorter_one() {
        check(Period::Month(31), "UTC", "2027-01-30T23:59:59Z", "2027-01-31T00:00:00Z");
        check(Period::Month(31), "UTC", "2027-01-31T00:00:00Z", "2027-02-28T00:00:00Z");
        check(Period::Month(31), "UTC", "2027-02-28T00:00:00Z", "2027-03-31T00:00:00Z");
        check(Period::Month(1), "UTC", "2027-12-31T12:00:00Z", "2028-01-01T00:00:00Z");
    }

    #[test]
    fn a_leap_day_is_a_day_of_february() {
        check(Period::Day, "UTC", "2028-02-28T12:00:00Z", "2028-02-29T00:00:00Z");
        check(Period::Month(1), "UTC", "2028-02-29T12:00:00Z", "2028-03-01T00:00:00Z");
        check(Period::Month(30), "UTC", "2028-02-01T00:00:00Z", "2028-02-29T00:00:00Z");
    }

    #[test]
    fn daylight_saving_makes_days_of_23_and_25_hours() {
        check(Period::Day, "Europe/Madrid", "2027-03-27T23:00:00Z", "2027-03-28T22:00:00Z");
        check(Period::Day, "Europe/Madrid", "2027-10-30T22:00:00Z", "2027-10-31T23:00:00Z");
        check(Period::Hour, "Europe/Madrid", "2027-10-31T00:30:00Z", "2027-10-31T01:00:00Z");
    }

    #[test]
    fn a_day_without_a_midnight_starts_at_its_first_instant() {
        check(Period::Day, "America/Havana", "2024-03-09T12:00:00Z", "2024-03-10T05:00:00Z");
    }

    #[test]
    fn hours_and_weeks_follow_the_zone() {
        check(Period::Hour, "Asia/Kolkata", "2027-01-05T10:00:00Z", "2027-01-05T10:30:00Z");
        let week = Period::Week(Weekday::Monday);
        check(week, "UTC", "2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z");
    }
}
