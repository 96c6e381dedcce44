//! Replacing a single node's process ten times under overload.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use outpace_testkit::{Gateway, Way, Wire, millis};
use tokio::time::sleep;

use crate::load::overload;
use crate::nodes::{CALLERS, TIGHTEST, single_node};
use crate::report::{Report, Target};

const TAKE_OVERS: u32 = 10;

pub async fn run(report: &mut Report) {
    let (provider, policy) = single_node(Wire::Tls).await;
    let mut gateway = Gateway::start(&policy).await;
    let (clients, number) =
        (Way::ALL.map(|way| gateway.client(way, &provider)), AtomicUsize::new(0));
    let call = move |caller: usize| {
        let path = format!("/items/{}", number.fetch_add(1, Ordering::Relaxed));
        clients[caller % clients.len()].post(&path, "a body").key("a")
    };
    let replace = async {
        let (mut old, mut took) = (Vec::new(), Vec::new());
        for _ in 0..TAKE_OVERS {
            // Out of step with the windows, so that the take-overs fall in every part of them.
            sleep(millis(2_630)).await;
            let began = Instant::now();
            old.push(gateway.take_over().await);
            took.push(began.elapsed().as_secs_f64() * 1e3);
        }
        (old, took)
    };
    let (load, (old, took)) = tokio::join!(overload(CALLERS, 6 * TIGHTEST.1, call), replace);
    for mut process in old {
        assert!(process.wait().await.expect("a child").success(), "a process did not stop cleanly");
    }
    let targets = provider.targets();
    let doubled = targets.len() - targets.iter().collect::<HashSet<_>>().len();
    let used = load.allowance_used(&provider.counts("Bearer a").accepted, TIGHTEST);
    report.case("Ten take-overs");
    report.note("Calls", targets.len() as f64, "");
    report.check("Calls that failed", load.errors as f64, "", Target::Exactly(0.0));
    report.check("Calls sent twice", doubled as f64, "", Target::Exactly(0.0));
    report.check("429s from the provider", provider.rejected() as f64, "", Target::Exactly(0.0));
    report.check("Allowance used", used, "%", Target::AtLeast(90.0));
    report.rounds("Until the new process serves", &took, "ms", None);
    gateway.stop().await;
}
