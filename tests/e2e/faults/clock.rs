//! A wall clock that is set, and a machine that is suspended.

use outpace_testkit::*;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const STEPS: [i64; 3] = [400 * DAY, -800 * DAY, 2 * HOUR];
const NOTICED: &str = "the system's clock was set; until";
/// Each route has one call in ten hours. So has `/paused`, by its provider's word.
const ROUTES: [&str; 4] = ["/rate", "/bucket", "/quota", "/paused"];
const POLICY: &str = "
routes: { rate: { match: POST /rate }, bucket: { match: POST /bucket },
          quota: { match: POST /quota }, paused: { match: POST /paused } }
throttle: { pause: [route] }
limits:
  rate: { rate: 1, per: 10h, routes: [rate] }
  bucket: { bucket: 1, refill: 1, per: 10h, routes: [bucket] }
  quota: { quota: 1, per: day, routes: [quota] }";

/// A gateway whose clock starts at this hour, in UTC.
async fn start_at(hour: i64) -> (Mock, FakeClock, Gateway) {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/paused" => MockReply::status(429).header("retry-after", 10 * HOUR),
        _ => MockReply::ok("ok"),
    });
    let (mock, clock) = (mock.await, FakeClock::wall());
    clock.step(hour * HOUR - jiff::Timestamp::now().as_second() % DAY);
    let gateway = clock.install(Setup::new(&Policy::api(&mock, POLICY))).await.start().await;
    (mock, clock, gateway)
}

/// Tries each route twice, and returns how many calls reached the provider.
async fn try_all(gateway: &Gateway, mock: &Mock) -> usize {
    let before = mock.count();
    for route in ROUTES.iter().chain(&ROUTES) {
        gateway.api().post(route, "").no_wait().await;
    }
    mock.count() - before
}

/// All that was spent at 14:00 stays so for ten hours, and no longer.
async fn assert_ten_hours_left(gateway: &Gateway, mock: &Mock, clock: &FakeClock) {
    assert_eq!(try_all(gateway, mock).await, 0);
    clock.suspend_for(secs(9 * 3600));
    assert_eq!(try_all(gateway, mock).await, 0);
    clock.suspend_for(secs(3660));
    assert_eq!(try_all(gateway, mock).await, 4);
}

#[tokio::test]
async fn a_step_either_way_changes_no_wait() {
    let (mock, clock, gateway) = start_at(14).await;
    assert_eq!(try_all(&gateway, &mock).await, 4);

    for (seen, step) in STEPS.into_iter().enumerate() {
        clock.step(step);
        eventually("the step", async || gateway.log().matches(NOTICED).count() > seen).await;
        assert_eq!(try_all(&gateway, &mock).await, 0);
    }

    assert_ten_hours_left(&gateway, &mock, &clock).await;
}

#[tokio::test]
async fn nor_does_a_restart_or_a_crash_after_a_step() {
    let (mock, clock, mut gateway) = start_at(14).await;
    assert_eq!(try_all(&gateway, &mock).await, 4);

    for step in STEPS {
        clock.step(step);
        gateway.kill().await;
        gateway.start_again().await;
        assert_eq!(try_all(&gateway, &mock).await, 0);

        gateway.stop().await;
        clock.step(step);
        gateway.start_again().await;
        assert_eq!(try_all(&gateway, &mock).await, 0);
    }

    assert_ten_hours_left(&gateway, &mock, &clock).await;
}

#[tokio::test]
async fn nor_does_a_reboot_after_a_step_that_the_gateway_saw() {
    let (mock, clock, mut gateway) = start_at(14).await;
    assert_eq!(try_all(&gateway, &mock).await, 4);
    clock.step(3 * DAY);
    gateway.logged(NOTICED).await;
    gateway.kill().await;

    let state = rusqlite::Connection::open(gateway.path(".outpace/state.db")).unwrap();
    state.execute("UPDATE clock SET boot = 'an earlier one', booted_at = 1", []).unwrap();
    drop(state);
    gateway.start_again().await;

    assert_ten_hours_left(&gateway, &mock, &clock).await;
}

#[tokio::test]
async fn after_a_step_a_quota_waits_for_midnight_on_both_clocks() {
    // Either way, one clock has midnight in an hour and the other in 23.
    for (hour, step) in [(23, 2 * HOUR), (1, -2 * HOUR)] {
        let (mock, clock, gateway) = start_at(hour).await;
        clock.step(step);
        gateway.logged(NOTICED).await;
        let call = || gateway.api().post("/quota", "").no_wait();
        call().await.assert_ok();

        clock.suspend_for(secs(22 * 3600));
        call().await.assert_refused(429, "limit");
        clock.suspend_for(secs(3660));
        call().await.assert_ok();
        assert_eq!(mock.count(), 2);
    }
}

#[tokio::test]
async fn a_quota_keeps_to_the_calendar_after_a_suspend() {
    let (mock, clock, gateway) = start_at(23).await;
    let call = || gateway.api().post("/quota", "").no_wait();
    call().await.assert_ok();

    clock.suspend_for(secs(9 * 3600));
    call().await.assert_ok();

    let wait = call().await.assert_refused(429, "limit").number("retry-after");
    assert!((15 * 3600..=16 * 3600 + 1).contains(&wait), "{wait}");
    assert_eq!(mock.count(), 2);
    assert!(!gateway.log().contains(NOTICED));
}
