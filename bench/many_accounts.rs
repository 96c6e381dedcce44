//! What a waiting call costs in CPU as the number of waiting accounts grows.
//!
//! 50,000 connections are more than one machine gives easily, so this runs the gateway's admission
//! code with no sockets. Its clock is virtual, so all the time that passes is CPU time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outpace_admission::{Admission, WaitOptions};
use outpace_clock::Clock;
use outpace_core::model::{BudgetRequest, Claim, Limit, Priority, Scope};
use outpace_core::testing::{START, account, api, claim, rate, request};
use outpace_store::Embedded;

use crate::report::{Report, Target, median};

const ACCOUNTS: [(usize, &str); 3] = [(500, "500"), (5000, "5,000"), (50_000, "50,000")];
/// A size is repeated until about this many accounts have waited.
const ACCOUNTS_IN_ALL: usize = 50_000;
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Shared,
    ByCaller,
    OwnLimits,
    FullQueue,
}

pub async fn run(report: &mut Report) {
    for (name, case) in [
        ("One limit for all", Case::Shared),
        ("A limit by caller, three priorities", Case::ByCaller),
        ("Each account also at its own limit", Case::OwnLimits),
        ("A full queue that sheds", Case::FullQueue),
    ] {
        report.case(name);
        let mut medians = Vec::new();
        for (accounts, label) in ACCOUNTS {
            let rounds =
                move || (0..ACCOUNTS_IN_ALL / accounts).map(|_| play(case, accounts)).collect();
            let micros: Vec<f64> = tokio::task::spawn_blocking(rounds).await.expect("no panic");
            report.note(&format!("A call among {label}"), median(&micros), "µs");
            medians.push(median(&micros));
        }
        report.check("Growth", medians[2] / medians[0], "×", Target::Under(4.0));
    }
}

/// Every account sends two calls at once. Returns the microseconds for each, from its arrival to
/// its end.
fn play(case: Case, accounts: usize) -> f64 {
    let (clock, runtime) = Clock::simulated(START).expect("a runtime");
    // The account's own limit holds its second call until about every first call has gone.
    let limits = [rate("all", 1, 1), rate("own", 1, accounts as u64)].map(Arc::new);
    let requests = (0..2 * accounts).map(|call| Arc::new(request_of(case, call / 2, &limits)));
    let requests: Vec<_> = requests.collect();
    let max_queue = if case == Case::FullQueue { accounts } else { usize::MAX };
    let options = WaitOptions { arrived: START, max_wait: DAY, max_queue, generation: 0 };
    runtime.block_on(async {
        let admission = Admission::new(Embedded::in_memory(clock.clone()), clock);
        let start = Instant::now();
        let calls = requests.into_iter().map(|request| {
            let admission = admission.clone();
            tokio::spawn(async move {
                let Ok(mut permit) = admission.admit(&request, options).await else { return false };
                permit.mark_sent();
                permit.mark_replied(false);
                true
            })
        });
        let mut served = 0;
        for call in calls.collect::<Vec<_>>() {
            served += usize::from(call.await.expect("no panic"));
        }
        assert!(served >= max_queue.min(2 * accounts), "only {served} calls were served");
        start.elapsed().as_secs_f64() * 1e6 / (2 * accounts) as f64
    })
}

fn request_of(case: Case, number: usize, [all, own]: &[Arc<Limit>; 2]) -> BudgetRequest {
    let (account, caller) = (account(&number.to_string()), format!("caller-{}", number % 5));
    let claim = |limit: &Arc<Limit>, scope| Claim {
        key: api().budget(&limit.name, scope),
        ..claim(limit, 1)
    };
    let (queue, priority) = match case {
        Case::ByCaller => (Scope::new([("caller", caller.as_str())]), Priority::ALL[number % 3]),
        _ => (Scope::PROVIDER, Priority::Normal),
    };
    let own = (case == Case::OwnLimits).then(|| claim(own, account.clone()));
    BudgetRequest {
        caller: caller.into(),
        priority,
        pause_scopes: [Scope::PROVIDER, account].into_iter().collect(),
        queue: queue.clone(),
        max_scopes: usize::MAX,
        ..request([claim(all, queue)].into_iter().chain(own))
    }
}
