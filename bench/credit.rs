//! The credit for steady latency, on providers whose latency is not steady.

use futures_util::future::join_all;
use outpace_testkit::{Arrival, millis};

use crate::contest::{Between, play, show};
use crate::report::{ROUNDS, Report};

pub async fn run(report: &mut Report) {
    let drops = |call: &Arrival| millis(if call.index < 375 { 300 } else { 5 });
    let by_route = |call: &Arrival| millis(if call.path() == "/fast" { 5 } else { 300 });
    for (name, latency) in [
        ("Replies drop from 300 ms to 5 ms half-way", drops as fn(&Arrival) -> _),
        ("One route takes 5 ms, another 300 ms", by_route),
    ] {
        report.case(name);
        // Here the provider's count matters, not the last percent of its allowance.
        show(
            report,
            &join_all((0..ROUNDS).map(|_| play(Between::Outpace, latency))).await,
            Some(90.0),
        );
    }
}
