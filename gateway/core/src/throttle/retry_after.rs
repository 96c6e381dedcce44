//! Reads `Retry-After`, in the standard forms and in those that providers send anyway.

use std::time::Duration;

use http::HeaderMap;
use http::header::RETRY_AFTER;

use super::times::{LONGEST_WAIT, Stated, date_of};
use crate::model::{Hint, Time, TimeFormat};

/// All of a reply's `Retry-After` lines, taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryAfter {
    pub hint: Hint,
    /// The longest wait that could be read.
    pub wait: Option<Duration>,
}

impl RetryAfter {
    pub fn of(headers: &HeaderMap, now: Time) -> RetryAfter {
        let sent = date_of(headers).unwrap_or(now);
        let lines = headers.get_all(RETRY_AFTER).iter().map(|line| line.to_str().unwrap_or("?"));
        let values: Vec<_> = lines.flat_map(values).map(|value| read(value, sent)).collect();
        let longest =
            values.iter().max_by_key(|value| (value.hint == Hint::OutOfRange, value.wait));
        RetryAfter {
            hint: longest.map_or(Hint::Absent, |value| value.hint),
            wait: values.iter().filter_map(|value| value.wait).max(),
        }
    }
}

/// Splits at each comma that does not follow a day's name, as it does in a date.
fn values(line: &str) -> Vec<&str> {
    let mut values = Vec::new();
    let mut start = 0;
    for (comma, _) in line.match_indices(',') {
        let before = line[start..comma].trim();
        let days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];
        if before.contains(' ') || !days.iter().any(|day| before.starts_with(day)) {
            values.push(before);
            start = comma + 1;
        }
    }
    values.push(line[start..].trim());
    values
}

/// Reads one value. A number within a year of `sent`, as seconds or milliseconds since 1970, is
/// taken as a point in time.
fn read(value: &str, sent: Time) -> RetryAfter {
    let read_as = |format| Stated::read(value, format);
    let distance = |time: Time| (time - sent).max(sent - time);
    let near =
        |time: &Stated| matches!(*time, Stated::Until(time) if distance(time) <= LONGEST_WAIT);
    let (hint, stated) = if is_plain_number(value) {
        let epochs = [TimeFormat::Epoch, TimeFormat::EpochMilliseconds];
        // A plain number fails to parse only if it has too many digits for a float.
        let seconds = read_as(TimeFormat::Seconds).or(Some(Stated::For(Duration::MAX)));
        let epoch = epochs.into_iter().filter_map(read_as).find(near);
        if epoch.is_some() { (Hint::Nonstandard, epoch) } else { (Hint::Seconds, seconds) }
    } else if let Some(date) = read_as(TimeFormat::HttpDate) {
        (Hint::Date, Some(date))
    } else {
        (Hint::Nonstandard, read_as(TimeFormat::Duration))
    };
    match stated.map(|stated| stated.wait(sent)) {
        None => RetryAfter { hint: Hint::Malformed, wait: None },
        Some(wait) if wait > LONGEST_WAIT => RetryAfter { hint: Hint::OutOfRange, wait: None },
        wait => RetryAfter { hint, wait },
    }
}

fn is_plain_number(value: &str) -> bool {
    let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let (whole, fraction) = value.split_once('.').unwrap_or((value, ""));
    digits(whole) && digits(fraction) && whole.len() + fraction.len() > 0
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;
    use proptest::prelude::*;

    use super::*;

    /// Tue, 05 Jan 2027 11:00:00 GMT.
    const NOW: Time = Time::from_micros(1_799_146_800_000_000);

    fn headers(lines: &[&str], date: Option<&str>) -> HeaderMap {
        let value = |text: &str| HeaderValue::from_bytes(text.as_bytes()).unwrap();
        let lines = lines.iter().map(|line| (RETRY_AFTER, value(line)));
        lines.chain(date.map(|date| (http::header::DATE, value(date)))).collect()
    }

    #[track_caller]
    fn check(lines: &[&str], hint: Hint, seconds: Option<f64>) {
        let read = RetryAfter::of(&headers(lines, None), NOW);
        assert_eq!((read.hint, read.wait.map(|wait| wait.as_secs_f64())), (hint, seconds));
    }

    #[test]
    fn numbers_are_seconds() {
        check(&["120"], Hint::Seconds, Some(120.0));
        check(&["2.5"], Hint::Seconds, Some(2.5));
        check(&[".5"], Hint::Seconds, Some(0.5));
        check(&["0"], Hint::Seconds, Some(0.0));
        check(&["31622400"], Hint::Seconds, Some(31_622_400.0));
    }

    #[test]
    fn all_three_dates_are_read() {
        check(&["Tue, 05 Jan 2027 11:01:00 GMT"], Hint::Date, Some(60.0));
        check(&["Tuesday, 05-Jan-27 11:01:00 GMT"], Hint::Date, Some(60.0));
        check(&["Tue Jan  5 11:01:00 2027"], Hint::Date, Some(60.0));
        check(&["Tue, 05 Jan 2027 11:00:60 GMT"], Hint::Date, Some(60.0));
        check(&["Thu, 01 Jan 1970 00:00:00 GMT"], Hint::Date, Some(0.0));
    }

    #[test]
    fn a_time_is_read_against_the_providers_own_clock() {
        for line in ["Tue, 05 Jan 2027 09:00:30 GMT", "1799139630"] {
            let headers = headers(&[line], Some("Tue, 05 Jan 2027 09:00:00 GMT"));
            assert_eq!(RetryAfter::of(&headers, NOW).wait, Some(Duration::from_secs(30)));
        }
    }

    #[test]
    fn durations_and_epochs_are_followed_but_flagged() {
        check(&["1m0s"], Hint::Nonstandard, Some(60.0));
        check(&["1799146890"], Hint::Nonstandard, Some(90.0));
        check(&["1799146890000"], Hint::Nonstandard, Some(90.0));
        check(&["1799146000"], Hint::Nonstandard, Some(0.0));
    }

    #[test]
    fn of_several_values_the_longest_counts() {
        check(&["5", "30", "7"], Hint::Seconds, Some(30.0));
        check(&["5, 30"], Hint::Seconds, Some(30.0));
        check(&["5, Tue, 05 Jan 2027 11:01:00 GMT, 7"], Hint::Date, Some(60.0));
        check(&["soon", "30"], Hint::Seconds, Some(30.0));
        check(&["99999999999", "300"], Hint::OutOfRange, Some(300.0));
    }

    #[test]
    fn the_rest_gives_no_wait() {
        check(&[], Hint::Absent, None);
        for line in ["", "-5", "-5s", "+5", "soon", "1e3", "NaN", "inf", ".", "1.2.3", "é"] {
            check(&[line], Hint::Malformed, None);
        }
        for line in ["31622401", &"9".repeat(400), "Fri, 31 Dec 9999 23:59:59 GMT", "9000h"] {
            check(&[line], Hint::OutOfRange, None);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn nothing_beside_a_valid_wait_shortens_it(junk in "[ -~]{0,40}", seconds in 0..100_000u64) {
            let read = RetryAfter::of(&headers(&[&junk, &seconds.to_string()], None), NOW);
            prop_assert!(read.wait >= Some(Duration::from_secs(seconds)));
        }
    }
}
