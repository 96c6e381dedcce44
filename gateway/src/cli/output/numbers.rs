//! Short forms of durations, amounts and percentages.

use std::time::Duration;

/// At most two units: `412ms`, `2.5s`, `4m 13s`, `6h`, `3d 2h`.
pub fn duration(span: Duration) -> String {
    let seconds = span.as_secs_f64();
    let (large, large_name, small, small_name) = match seconds {
        0.0 => return "0s".into(),
        ..0.9995 => return format!("{}ms", amount((seconds * 1e3).round().max(1.0))),
        ..59.95 => return format!("{}s", amount((seconds * 10.0).round() / 10.0)),
        ..3_599.5 => (60, "m", 1, "s"),
        ..86_370.0 => (3_600, "h", 60, "m"),
        _ => (86_400, "d", 3_600, "h"),
    };
    let small_units = (seconds / small as f64).round() as u64;
    match (small_units / (large / small), small_units % (large / small)) {
        (whole, 0) => format!("{whole}{large_name}"),
        (whole, rest) => format!("{whole}{large_name} {rest}{small_name}"),
    }
}

/// [`duration`] for a number of seconds.
pub fn seconds(seconds: f64) -> String {
    duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// With commas between thousands, and with decimals only below 100: `12,000`, `2.5`, `0.0042`.
pub fn amount(value: f64) -> String {
    let decimals = match value.abs() {
        ..0.1 => 6,
        ..100.0 => 2,
        _ => 0,
    };
    let text = format!("{:.decimals$}", value.abs());
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let mut shown = String::from(if value < 0.0 { "-" } else { "" });
    for (index, digit) in whole.char_indices() {
        if index > 0 && (whole.len() - index).is_multiple_of(3) {
            shown.push(',');
        }
        shown.push(digit);
    }
    match fraction.trim_end_matches('0') {
        "" => shown,
        fraction => format!("{shown}.{fraction}"),
    }
}

/// An amount with its unit, which is given in the plural: `2 requests`, `1 request`.
pub fn counted(value: f64, unit: &str) -> String {
    let singular = unit.strip_suffix('s').filter(|_| value == 1.0);
    format!("{} {}", amount(value), singular.unwrap_or(unit))
}

/// Shows a share, where 1 is the whole. Rounding never gives `0%` or `100%`: 0.001 is `<1%`, 0.999
/// is `99%` and 1.001 is `101%`.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        ..1.0 => "<1%".into(),
        part @ ..100.0 => format!("{}%", part.round().min(99.0)),
        100.0 => "100%".into(),
        part => format!("{}%", amount(part.round().max(101.0))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_short_forms() {
        let spans = [0.0, 0.412, 2.54, 59.97, 253.0, 3_599.8, 21_600.0, 266_400.0];
        let shown = spans.map(|seconds| duration(Duration::from_secs_f64(seconds)));
        assert_eq!(shown, ["0s", "412ms", "2.5s", "1m", "4m 13s", "1h", "6h", "3d 2h"]);
        let shown = [0.0, 0.0042, 2.5, 100.0, -1_200.0, 1_234_567.4].map(amount);
        assert_eq!(shown, ["0", "0.0042", "2.5", "100", "-1,200", "1,234,567"]);
        let shown = [0.0, 0.001, 0.5, 0.999, 1.0, 1.001].map(percent);
        assert_eq!(shown, ["0%", "<1%", "50%", "99%", "100%", "101%"]);
    }
}
