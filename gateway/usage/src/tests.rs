use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use outpace_core::model::{Name, Time};
use outpace_core::policy::{HistorySettings, load_text};
use outpace_testkit::RedisServer;
use proptest::prelude::*;

use super::*;

const DAY: Duration = Duration::from_secs(86_400);
const SETTINGS: HistorySettings =
    HistorySettings { keep: Duration::from_secs(400 * 86_400), max_rows: 5 };

fn time(text: &str) -> Time {
    text.parse::<jiff::Timestamp>().unwrap().into()
}

fn key(account: impl ToString) -> RowKey {
    RowKey {
        provider: "api".into(),
        account: account.to_string().into(),
        group: "team".into(),
        ..RowKey::default()
    }
}

fn call(dollars: f64) -> [(Measure, f64); 2] {
    [(Measure::Outcome("forwarded".into()), 1.0), (Measure::Unit("usd".into()), dollars)]
}

fn segment(at: Time, account: impl ToString, dollars: f64) -> NewSegment {
    let ((day, minute), mut builder) = (Day::of(at), SegmentBuilder::default());
    builder.add(key(account), minute, &call(dollars));
    new_segment(day, builder, SETTINGS).unwrap()
}

/// The dollars of each row, over the 500 days before `until`.
async fn report(backend: &Backend, until: Time, by: &str, zone: &str) -> BTreeMap<Name, f64> {
    let (from, zone) = (until - 500 * DAY, TimeZone::get(zone).unwrap());
    let query = Query { from, until, zone, by: vec![by.into()], filters: BTreeMap::new() };
    let mut report = Report::new(&query);
    for day in (Day::of(from).0.0..=Day::of(until).0.0).map(Day) {
        for bytes in backend.read(day, &[]).await.unwrap() {
            report.add(day, Segment::decode(&bytes).unwrap(), |_| {}).unwrap();
        }
    }
    let dollars = |row: &ReportRow| {
        row.totals.iter().find(|(it, _)| matches!(it, Measure::Unit(_))).unwrap().1
    };
    report.rows().iter().map(|row| (row.names[0].clone(), dollars(row))).collect()
}

async fn redis_at(server: &RedisServer) -> Backend {
    let text = format!(
        "{{ server: {{ secret: a-secret-that-is-long, store: {{ url: '{}' }} }} }}",
        server.url()
    );
    Location::of(&load_text(&text).unwrap().server).unwrap().open().await.unwrap()
}

#[tokio::test]
async fn hours_follow_the_time_zone_until_they_are_folded_and_old_days_go() {
    let folder = tempfile::tempdir().unwrap();
    let backend = Location::File(folder.path().join("usage.db")).open().await.unwrap();
    for (at, dollars) in [("2026-11-30T22:30:00Z", 1.0), ("2026-11-30T23:30:00Z", 2.0)] {
        backend.append(&segment(time(at), "a", dollars), ("node", 1)).await.unwrap();
    }
    let after = async |days, by| {
        let now = time("2026-12-01T12:00:00Z") + DAY * days;
        tidy_all(&backend, SETTINGS, now).await.unwrap();
        Vec::from_iter(report(&backend, now, by, "Europe/Madrid").await)
    };

    assert_eq!(
        after(0, "hour").await,
        [("2026-11-30T23:00+01:00".into(), 1.0), ("2026-12-01T00:00+01:00".into(), 2.0)]
    );
    assert_eq!(after(61, "month").await, [("2026-11".into(), 1.0), ("2026-12".into(), 2.0)]);
    assert_eq!(after(70, "day").await, [("2026-11-30".into(), 3.0)]);
    assert_eq!(after(401, "day").await, []);
}

#[tokio::test]
async fn redis_counts_once_what_is_sent_again_or_merged_by_two_nodes() {
    let server = RedisServer::start().await;
    let (one, other, now) =
        (redis_at(&server).await, redis_at(&server).await, Time::from(jiff::Timestamp::now()));
    let segments: Vec<_> = (0..3).map(|_| segment(now - 2 * DAY, "a", 1.0)).collect();
    for (number, new) in (1..).zip(&segments) {
        one.append(new, ("node", number)).await.unwrap();
    }

    let merged = tokio::join!(tidy_all(&one, SETTINGS, now), tidy_all(&other, SETTINGS, now));
    one.append(&segments[2], ("node", 3)).await.unwrap();
    other.replace(&[segments[0].id.clone()], &segments[0]).await.unwrap();

    assert!(merged.0.is_ok() && merged.1.is_ok());
    assert_eq!(one.list(segments[0].day).await.unwrap().len(), 1);
    assert_eq!(report(&one, now, "account", "UTC").await["a"], 3.0);
}

#[tokio::test]
async fn calls_are_kept_while_the_file_cannot_be_made() {
    let folder = tempfile::tempdir().unwrap();
    let location = Location::File(folder.path().join("later/usage.db"));
    let history = Arc::new(
        History::start(location.clone(), SETTINGS, outpace_clock::Clock::system()).unwrap(),
    );
    for account in 0..30 {
        history.add(key(account), call(0.5).into_iter());
        assert!(!history.flush().await);
    }

    std::fs::create_dir(folder.path().join("later")).unwrap();

    assert!(history.flush().await);
    assert_eq!(
        report(&location.open().await.unwrap(), history.now(), "group", "UTC").await["team"],
        15.0
    );
}

#[tokio::test]
async fn the_first_format_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usage.db");
    rusqlite::Connection::open(&path)
        .unwrap()
        .execute_batch(include_str!("../../../tests/formats/usage-1.sql"))
        .unwrap();

    let backend = Location::File(path).open().await.unwrap();

    assert_eq!(
        report(&backend, time("2027-01-02T00:00:00Z"), "model", "UTC").await["large"],
        0.0075
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..ProptestConfig::default() })]

    #[test]
    fn totals_stay_exact_and_rows_bounded_however_days_are_merged(
        calls in prop::collection::vec((0..20_u8, 0..5000_u64, 1..1000_u32, prop::bool::weighted(0.05)), 1..60),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (mut now, mut quarters) = (time("2026-12-01T00:00:00Z"), 0);
        runtime.block_on(async {
            let backend = Location::File(folder.path().join("usage.db")).open().await.unwrap();
            for (account, seconds, cost, tidies) in calls {
                (now, quarters) = (now + Duration::from_secs(seconds), quarters + cost);
                backend.append(&segment(now, account, f64::from(cost) / 4.0), ("node", 1)).await.unwrap();
                if tidies {
                    tidy_all(&backend, SETTINGS, now).await.unwrap();
                }
            }
            for later in [now + 2 * DAY, now + 100 * DAY] {
                tidy_all(&backend, SETTINGS, later).await.unwrap();
                assert_eq!(report(&backend, later, "group", "UTC").await["team"], f64::from(quarters) / 4.0);
                let [bytes] = &backend.read(Day::of(now).0, &[]).await.unwrap()[..] else { panic!("not merged") };
                assert!(Segment::decode(bytes).unwrap().rows.len() <= SETTINGS.max_rows + 1);
            }
        });
    }
}
