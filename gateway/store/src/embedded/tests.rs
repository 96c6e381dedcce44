use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::budget::{PauseUpdate, Throttle};
use outpace_core::learn::Learned;
use outpace_core::model::{
    Amount, Backoff, BudgetRequest, Decided, Decision, Hint, Incident, Limit, Observed,
};
use outpace_core::testing::{START, account, api, claim, millis, rate, request};

use super::{Embedded, Opening};
use crate::{Store, StoreError, TakeOutcome};

const DAY: u64 = 86_400_000;
const FORMAT_1: &str = include_str!("../../../../tests/formats/state-1.sql");
const FORMAT_2: &str = include_str!("../../../../tests/formats/state-2.sql");

fn open(folder: &Path, limit: &Arc<Limit>, at_millis: u64) -> Result<Arc<Embedded>, StoreError> {
    Embedded::open(folder, Opening::Start, Clock::stopped_at(START + millis(at_millis)), |_| {
        Some(limit.clone())
    })
}

/// Returns how many of `calls` were admitted and recorded.
async fn spend(store: &Embedded, request: &BudgetRequest, calls: usize) -> usize {
    for spent in 0..calls {
        let Ok(TakeOutcome::Granted(mut grant)) = store.take(&Arc::new(request.clone())).await
        else {
            return spent;
        };
        grant.reservation.recorded().await.unwrap();
    }
    calls
}

#[tokio::test]
async fn a_crash_at_any_point_loses_less_than_a_block_and_creates_nothing() {
    let limit = Arc::new(rate("a", 1000, DAY));
    let request = request([claim(&limit, 1)]);
    for before in [1, 9, 10, 11, 500, 999] {
        let folder = tempfile::tempdir().unwrap();
        spend(&open(folder.path(), &limit, 0).unwrap(), &request, before).await;
        let after = spend(&open(folder.path(), &limit, 1000).unwrap(), &request, 2000).await;
        assert!((991..=1000).contains(&(before + after)), "{before} + {after}");
    }
}

#[tokio::test]
async fn a_short_window_is_full_after_a_crash_and_exact_after_a_clean_stop() {
    let limit = Arc::new(rate("a", 10, 10_000));
    let (request, folder) = (request([claim(&limit, 1)]), tempfile::tempdir().unwrap());
    let store = open(folder.path(), &limit, 0).unwrap();
    spend(&store, &request, 3).await;
    store.close().await.unwrap();
    drop(store);
    assert_eq!(spend(&open(folder.path(), &limit, 100).unwrap(), &request, 99).await, 7);

    // That run crashed. A clean stop soon after must not make the window look empty.
    open(folder.path(), &limit, 30_000).unwrap().close().await.unwrap();
    assert_eq!(spend(&open(folder.path(), &limit, 31_000).unwrap(), &request, 99).await, 0);
}

#[tokio::test]
async fn a_pause_is_on_disk_once_it_is_acknowledged() {
    let (limit, folder) = (Arc::new(rate("a", 10, DAY)), tempfile::tempdir().unwrap());
    let backoff = Backoff { first: millis(1), max: millis(1) };
    let throttle =
        Throttle { wait: millis(600_000), backoff, exhausted: false, hold: false, jitter: 0.0 };
    let store = open(folder.path(), &limit, 0).unwrap();
    store
        .update_pause(&api().pause(account("a")), PauseUpdate::Throttle(throttle, None))
        .await
        .unwrap();
    drop(store);
    assert_eq!(spend(&open(folder.path(), &limit, 500_000).unwrap(), &request([]), 1).await, 0);
    assert_eq!(spend(&open(folder.path(), &limit, 700_000).unwrap(), &request([]), 9).await, 1);
}

#[tokio::test]
async fn incidents_are_kept_up_to_a_number_and_an_age() {
    let (limit, folder) = (Arc::new(rate("a", 10, DAY)), tempfile::tempdir().unwrap());
    let store = open(folder.path(), &limit, 0).unwrap();
    let incidents: Vec<_> =
        (0..Incident::MAX_KEPT as u64 + 5).map(|at| incident(millis(at))).collect();
    incidents.iter().for_each(|incident| store.record(incident.clone()));
    let kept = store.incidents(None, usize::MAX).await.unwrap();
    assert!(kept.iter().eq(incidents.iter().skip(5).rev()));
    assert_eq!(store.incidents(Some(&incidents[7].id), 99).await.unwrap().len(), 2);
    drop(store);
    let later = open(folder.path(), &limit, 31 * DAY).unwrap();
    assert_eq!(later.incidents(None, 99).await.unwrap(), []);
}

#[tokio::test]
async fn a_file_that_is_damaged_or_too_new_is_an_error_and_is_left_as_it_is() {
    let limit = Arc::new(rate("a", 10, DAY));
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, &str); 5] = [
        (Vec::clear, "damaged"),
        (|file| file.truncate(5000), "damaged"),
        (|file| file[..16].fill(b'x'), "damaged"),
        (|file| file[4096..].fill(0), "damaged"),
        (|file| file[63] = 3, "from a later release"),
    ];
    for (damage, expected) in damages {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        std::fs::write(&path, released_format(folder.path(), FORMAT_1)).unwrap();
        let mut file = std::fs::read(&path).unwrap();
        damage(&mut file);
        std::fs::write(&path, &file).unwrap();
        let error = open(folder.path(), &limit, 0).err().unwrap().to_string();
        assert!(error.contains(expected) && error.contains("state.db"), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), file);
    }
}

/// Every later release must pass this as it stands.
#[tokio::test]
async fn each_released_format_opens_whole() {
    for sql in [FORMAT_1, FORMAT_2] {
        let (limit, folder) = (Arc::new(rate("a", 10, DAY)), tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("state.db"), released_format(folder.path(), sql))
            .unwrap();
        let store = open(folder.path(), &limit, 1000).unwrap();
        assert_eq!(spend(&store, &request([claim(&limit, 1)]), 99).await, 10 - 3 - 1);
        let pauses = store.pauses().await.unwrap();
        let [(key, state)] = &pauses[..] else { panic!("{pauses:?}") };
        assert_eq!(key.scope, account("b"));
        assert_eq!(state.pause.as_ref().unwrap().until, START + millis(600_000));
        assert_eq!(state.operator.as_ref().unwrap().reason, "migration");
        assert_eq!(store.incidents(None, 9).await.unwrap()[0].observed.retry_after, ["600"]);
        if sql == FORMAT_2 {
            crate::tests::assert_knows_the_sample(&*store);
        }
    }
}

#[tokio::test]
async fn a_file_in_format_1_keeps_what_is_learned_afterwards() {
    let (limit, folder) = (Arc::new(rate("a", 10, DAY)), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("state.db"), released_format(folder.path(), FORMAT_1))
        .unwrap();
    let (key, mut learned) = (api().budget(&limit.name, account("a")), Learned::default());
    (learned.at, learned.stated.amount) = (START, Some(Amount::whole(7)));
    let store = open(folder.path(), &limit, 1000).unwrap();
    store.save_learned(&key, learned.clone(), 10);
    store.close().await.unwrap();
    drop(store);

    let store = open(folder.path(), &limit, 2000).unwrap();
    assert_eq!(store.learners().find(&key).unwrap().lock().learned(), &learned);
}

fn released_format(folder: &Path, sql: &str) -> Vec<u8> {
    let path = folder.join("made.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    std::fs::read(path).unwrap()
}

fn incident(after: Duration) -> Incident {
    Incident {
        request_id: None,
        provider_request_id: None,
        trace_id: None,
        id: Incident::new_id(START + after),
        received_at: (START + after).timestamp(),
        policy_revision: "r".into(),
        provider: "api".into(),
        account: "a".into(),
        caller: "app".into(),
        method: "GET".into(),
        route: None,
        query: Vec::new(),
        observed: Observed {
            status: 429,
            retry_after: Vec::new(),
            read_as: Hint::Absent,
            wait_seconds: None,
            date: None,
            calls_per_second: 0.0,
            in_flight: 1,
            queue_oldest_seconds: 0.0,
        },
        decided: Decided {
            rule: None,
            exhausted: false,
            scope: "account=a".into(),
            scope_declared: false,
            decision: Decision::Defer,
            review: false,
            resume_at: None,
        },
    }
}
