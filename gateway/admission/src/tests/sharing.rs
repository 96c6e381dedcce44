use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Limit, Priority, Reason, ReserveId};
use outpace_core::testing::{claim, claim_of, millis, rate, request};

use super::{FOREVER, Fixture, on_virtual_clock, sleep};

fn by(caller: &str, priority: Priority, request: &BudgetRequest) -> BudgetRequest {
    BudgetRequest { caller: caller.into(), priority, ..request.clone() }
}

/// One call a second, with the first second's spent.
async fn one_a_second(fixture: &Fixture) -> BudgetRequest {
    let request = request([claim(&Arc::new(rate("a", 1, 1000)), 1)]);
    fixture.spend_all(&request).await;
    request
}

#[test]
fn priorities_share_turns_16_to_4_to_1_however_many_callers_each_has() {
    on_virtual_clock(async |fixture| {
        let request = one_a_second(&fixture).await;
        for caller in 0..50 {
            fixture.flood("low", &by(&format!("low-{caller}"), Priority::Low, &request), 2).await;
        }
        fixture.flood("normal", &by("n", Priority::Normal, &request), 100).await;
        fixture.flood("high", &by("h", Priority::High, &request), 100).await;
        sleep(millis(63_500)).await;
        assert_eq!(["high", "normal", "low"].map(|name| fixture.count(name)), [48, 12, 3]);
    });
}

#[test]
fn callers_take_turns_and_each_keeps_its_order() {
    on_virtual_clock(async |fixture| {
        let request = one_a_second(&fixture).await;
        for name in ["a1", "a2", "a3", "a4", "b1", "b2", "c1"] {
            fixture.queue(name, &by(&name[..1], Priority::Normal, &request), FOREVER).await;
        }
        sleep(millis(10_000)).await;
        assert_eq!(fixture.served(), ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]);
    });
}

#[test]
fn a_call_blocked_on_one_limit_holds_up_none_that_does_not_need_it() {
    on_virtual_clock(async |fixture| {
        let (all, searches) = (Arc::new(rate("a", 3, 1000)), Arc::new(rate("b", 1, 60_000)));
        fixture.flood("search", &request([claim(&all, 1), claim(&searches, 1)]), 5).await;
        fixture.flood("plain", &request([claim(&all, 1)]), 8).await;
        sleep(millis(2_500)).await;
        assert_eq!([fixture.count("search"), fixture.count("plain")], [1, 8]);
    });
}

#[test]
fn cheap_calls_do_not_starve_a_costly_one() {
    on_virtual_clock(async |fixture| {
        let kind = Kind::Bucket { refill: Amount::whole(10), per: millis(1000) };
        let limit = Arc::new(Limit::new("a", kind, Amount::whole(10)));
        fixture.flood("cheap", &by("c", Priority::High, &request([claim(&limit, 1)])), 1000).await;
        fixture
            .queue("costly", &by("e", Priority::Low, &request([claim(&limit, 10)])), FOREVER)
            .await;
        sleep(millis(3_000)).await;
        assert_eq!(fixture.count("costly"), 1);
    });
}

#[test]
fn a_call_that_needs_two_limits_is_not_starved_by_floods_on_each() {
    on_virtual_clock(async |fixture| {
        let (a, b) = (Arc::new(rate("a", 1, 1000)), Arc::new(rate("b", 1, 1000)));
        fixture.flood("a", &by("a", Priority::Normal, &request([claim(&a, 1)])), 100).await;
        sleep(millis(500)).await;
        fixture.flood("b", &by("b", Priority::Normal, &request([claim(&b, 1)])), 100).await;
        fixture.queue("both", &request([claim(&a, 1), claim(&b, 1)]), FOREVER).await;
        sleep(millis(6_000)).await;
        assert_eq!(fixture.count("both"), 1);
    });
}

#[test]
fn a_reserve_is_its_callers_alone_and_headroom_stops_low_first() {
    on_virtual_clock(async |fixture| {
        let reserve_id = ReserveId::of("orders");
        let limit = Arc::new(Limit {
            reserves: vec![(reserve_id, Amount::whole(60))],
            ..rate("a", 120, 60_000)
        });
        let low = request([Claim { headroom: Amount::whole(12), ..claim(&limit, 1) }]);
        let orders =
            by("orders", Priority::Normal, &request([Claim { reserve_id, ..claim(&limit, 1) }]));
        for _ in 0..10 {
            fixture.call(&orders, Duration::ZERO).await.unwrap();
        }
        assert_eq!(fixture.spend_all(&by("export", Priority::Low, &low)).await, 48);
        // Neither call that waits may hold up those with more rights than it has.
        fixture.queue("low", &by("export", Priority::Low, &low), FOREVER).await;
        assert_eq!(fixture.spend_all(&request([claim(&limit, 1)])).await, 12);
        fixture.queue("normal", &request([claim(&limit, 1)]), FOREVER).await;
        assert_eq!(fixture.spend_all(&orders).await, 50);
    });
}

#[test]
fn a_spread_limit_spaces_calls_evenly() {
    on_virtual_clock(async |fixture| {
        let kind = Kind::Rate { window: millis(1000), spread: true };
        fixture
            .flood(
                "call",
                &request([claim(&Arc::new(Limit::new("a", kind, Amount::whole(20))), 1)]),
                50,
            )
            .await;
        sleep(millis(3_000)).await;
        let times: Vec<_> = fixture.served.lock().iter().map(|(_, at)| at.as_millis()).collect();
        assert_eq!(times, (0..50).map(|call| call * 50).collect::<Vec<_>>());
    });
}

#[test]
fn a_full_queue_sheds_the_lowest_priority_of_the_scope_with_the_most_waiting() {
    on_virtual_clock(async |fixture| {
        let fixture = Fixture { max_queue: 4, ..fixture };
        let busy = one_a_second(&fixture).await;
        let quiet = request([claim_of("quiet", &busy.claims[0].limit, 1)]);
        fixture.spend_all(&quiet).await;
        fixture.queue("quiet", &by("q", Priority::Low, &quiet), FOREVER).await;
        let shed = fixture.queue("shed", &by("l", Priority::Low, &busy), FOREVER).await;
        fixture.flood("busy", &busy, 3).await;
        assert_eq!(shed.await.unwrap().unwrap_err().reason, Reason::QueueFull);
        assert_eq!(fixture.call(&busy, FOREVER).await.unwrap_err().reason, Reason::QueueFull);
        sleep(millis(5_000)).await;
        assert_eq!([fixture.count("quiet"), fixture.count("busy")], [1, 3]);
    });
}

#[test]
fn a_limit_that_is_not_enforced_stops_nothing() {
    on_virtual_clock(async |fixture| {
        let watched = Arc::new(Limit { enforce: false, ..rate("a", 1, 60_000) });
        let request = request([claim(&watched, 1), claim(&Arc::new(rate("b", 5, 60_000)), 1)]);
        assert_eq!(fixture.spend_all(&request).await, 5);
    });
}
