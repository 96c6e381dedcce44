//! Replacing three nodes one by one under load.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outpace_testkit::{Client, Error, Gateway, RedisServer, millis, secs};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::load::Load;
use crate::nodes::{CALLERS, TIGHTEST, strict_provider};
use crate::report::{Report, Target};

const BETWEEN: Duration = secs(4);
/// How long the balancer goes on sending calls to a node that has been told to stop.
const LAG: Duration = millis(200);

type Balancer = Arc<Mutex<Vec<Client>>>;

pub async fn run(report: &mut Report) {
    let redis = RedisServer::start().await;
    let (provider, policy) = strict_provider(&redis).await;
    let old = Gateway::nodes::<3>(&policy).await;
    let balancer = Balancer::new(Mutex::new(old.iter().map(Gateway::api).collect()));
    let (start, done) = (Instant::now(), CancellationToken::new());
    let callers: JoinSet<_> =
        (0..CALLERS).map(|caller| call(caller, balancer.clone(), done.clone())).collect();

    let mut new = Vec::new();
    for mut node in old {
        sleep(BETWEEN).await;
        eprintln!("  replacing node {} of 3", new.len() + 1);
        let next = Gateway::start(&policy).await;
        next.has_peers(4).await;
        balancer.lock().push(next.api());
        new.push(next);
        node.signal("TERM").await;
        sleep(LAG).await;
        balancer.lock().remove(0);
        assert!(node.exited().await.success(), "a node did not stop cleanly");
    }
    // The run ends with a window, since the count of what was allowed is by whole windows.
    let length =
        TIGHTEST.1 * (start.elapsed() + BETWEEN).div_duration_f64(TIGHTEST.1).ceil() as u32;
    sleep(length.saturating_sub(start.elapsed())).await;
    done.cancel();
    let errors = callers.join_all().await.into_iter().sum();

    let targets = provider.targets();
    let doubled = targets.len() - targets.iter().collect::<HashSet<_>>().len();
    let used = Load { start, length, errors }
        .allowance_used(&provider.counts("Bearer a").accepted, TIGHTEST);
    report.case("Three nodes replaced");
    report.note("Calls", targets.len() as f64, "");
    report.check("Accepted calls that failed", errors as f64, "", Target::Exactly(0.0));
    report.check("Calls sent twice", doubled as f64, "", Target::Exactly(0.0));
    report.check("429s from the provider", provider.rejected() as f64, "", Target::Exactly(0.0));
    report.check("Allowance used", used, "%", Target::AtLeast(90.0));
}

/// Returns how many calls failed. Only one whose connection was refused goes to another node.
async fn call(caller: usize, balancer: Balancer, done: CancellationToken) -> usize {
    let (mut failed, mut number) = (0, 0);
    for turn in (caller..).take_while(|_| !done.is_cancelled()) {
        let client = {
            let nodes = balancer.lock();
            nodes[turn % nodes.len()].clone()
        };
        match client.post(&format!("/items/{caller}-{number}"), "").key("a").attempt().await {
            Err(error) if was_refused(&error) => continue,
            Ok(reply) if reply.status == 200 => {}
            other => {
                eprintln!("  a call failed: {other:?}");
                failed += 1;
            }
        }
        number += 1;
    }
    failed
}

fn was_refused(error: &Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|io| io.kind() == ErrorKind::ConnectionRefused)
}
