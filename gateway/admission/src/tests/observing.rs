use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::Observation;
use outpace_core::model::{Amount, BudgetRequest, Kind, Limit, Time};
use outpace_core::testing::{self, START, claim, millis, rate, request};

use super::{Fixture, Permit, on_virtual_clock, sleep};

fn observed(limit: Limit) -> BudgetRequest {
    request([claim(&Arc::new(testing::observed(limit)), 1)])
}

impl Fixture {
    async fn sent(&self, request: &BudgetRequest) -> Box<Permit> {
        let mut permit = self.admit(request, Duration::ZERO).await.unwrap();
        permit.mark_sent();
        permit
    }

    /// The provider's window ends `resets` milliseconds after the start.
    async fn reply(&self, mut permit: Box<Permit>, remaining: i64, resets: u64) {
        sleep(millis(1)).await;
        let resets_at = START + millis(resets);
        let (remaining, lasts) = (Amount::whole(remaining), resets_at - self.clock.now());
        permit.mark_replied(false);
        permit.observe(
            0,
            Some(Observation {
                remaining,
                lasts,
                reset_stated: true,
                resets_at,
                dated: Time::ZERO,
                admitted: Time::ZERO,
            }),
        );
    }
}

#[test]
fn a_lower_count_wins_until_its_reset_less_the_calls_in_flight() {
    on_virtual_clock(async |fixture| {
        let request = observed(rate("a", 100, 60_000));
        let (first, _second, _third) = (
            fixture.sent(&request).await,
            fixture.sent(&request).await,
            fixture.sent(&request).await,
        );
        fixture.reply(first, 10, 5000).await;
        assert_eq!(fixture.spend_all(&request).await, 8);
        sleep(millis(5000)).await;
        assert_eq!(fixture.spend_all(&request).await, 1, "a probe, which brings no count");
        sleep(millis(1000)).await;
        assert_eq!(fixture.spend_all(&request).await, 100 - 3 - 8 - 1);
    });
}

#[test]
fn a_queue_does_not_outrun_the_first_count_of_a_new_window() {
    on_virtual_clock(async |fixture| {
        let request = observed(rate("a", 100, 60_000));
        fixture.reply(fixture.sent(&request).await, 0, 5000).await;
        sleep(millis(5000)).await;
        let probe = fixture.sent(&request).await;
        fixture.flood("waiting", &request, 90).await;
        assert_eq!(fixture.count("waiting"), 0);
        fixture.reply(probe, 59, 10_000).await;
        sleep(millis(1)).await;
        assert_eq!(fixture.count("waiting"), 59);
    });
}

#[test]
fn a_count_that_never_ran_low_calls_for_no_probe() {
    on_virtual_clock(async |fixture| {
        let request = observed(rate("a", 100, 60_000));
        fixture.reply(fixture.sent(&request).await, 70, 5000).await;
        sleep(millis(5000)).await;
        assert_eq!(fixture.spend_all(&request).await, 99);
    });
}

#[test]
fn a_count_never_raises_a_limit() {
    on_virtual_clock(async |fixture| {
        let request = observed(rate("a", 5, 60_000));
        fixture.reply(fixture.sent(&request).await, 1000, 5000).await;
        assert_eq!(fixture.spend_all(&request).await, 4);
    });
}

#[test]
fn an_older_reply_never_overrides_a_newer_one() {
    for (newer, older, left) in [((3, 9000), (50, 9000), 3), ((50, 9000), (0, 4000), 50)] {
        on_virtual_clock(async |fixture| {
            let request = observed(rate("a", 100, 60_000));
            let (slow, fast) = (fixture.sent(&request).await, fixture.sent(&request).await);
            fixture.reply(fast, newer.0, newer.1).await;
            fixture.reply(slow, older.0, older.1).await;
            assert_eq!(fixture.spend_all(&request).await, left);
        });
    }
}

#[test]
fn in_a_bucket_a_count_lowers_the_level_and_the_refill_goes_on() {
    on_virtual_clock(async |fixture| {
        let kind = Kind::Bucket { refill: Amount::whole(2), per: millis(1000) };
        let request = observed(Limit::new("a", kind, Amount::whole(40)));
        fixture.reply(fixture.sent(&request).await, 3, 60_000).await;
        assert_eq!(fixture.spend_all(&request).await, 3);
        sleep(millis(2001)).await;
        assert_eq!(fixture.spend_all(&request).await, 4);
    });
}
