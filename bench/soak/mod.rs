//! Ten minutes of mixed traffic, with reloads, throttles, hang-ups and providers that fail.

mod providers;
mod traffic;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outpace_testkit::{Gateway, secs};
use tokio::time::sleep;

use self::providers::Providers;
use self::traffic::{KINDS, Seen};
use crate::report::{Report, Target, median};

const CALLERS_OF_EACH_KIND: u64 = 12;
/// The gateway keeps an idle connection to a provider for 30 s.
const SETTLING: Duration = secs(50);
const MIB: f64 = (1 << 20) as f64;
const NONE: Target = Target::Exactly(0.0);

/// Taken each second.
#[derive(Default)]
struct Samples {
    memory: Vec<f64>,
    descriptors: Vec<f64>,
}

pub async fn run(report: &mut Report) {
    let seconds = std::env::var("SOAK_SECONDS").map_or(Ok(600), |seconds| seconds.parse::<u64>());
    let seconds = seconds.ok().filter(|it| *it >= 10).expect("SOAK_SECONDS is 10 or more");
    let providers = Providers::start().await;
    let gateway = Gateway::start(&providers.policy(0)).await;
    let (sockets, end) = (gateway.sockets(), Instant::now() + secs(seconds));

    report.case(&format!("In {seconds} s"));
    let callers = KINDS.iter().cycle().zip(0..KINDS.len() as u64 * CALLERS_OF_EACH_KIND);
    let callers = callers.map(|(kind, caller)| kind.call_until(end, caller, &gateway, &providers));
    let (seen, samples) = tokio::join!(join_all(callers), operate(&gateway, &providers, seconds));
    let seen = seen.into_iter().fold(Seen::default(), Seen::and);

    // A run in which one of these never happened has shown nothing about it.
    for (name, count) in [
        ("Calls", seen.calls),
        ("Answered from the cache", seen.cache_hits),
        ("Waited 0.1 s or more", seen.waited),
        ("Refused by the gateway", seen.refusals),
        ("Hang-ups", seen.hang_ups),
        ("Throttles", providers.throttles()),
        ("Provider faults", providers.faults()),
        ("Reloads", gateway.events("reloaded the policy").len()),
    ] {
        report.check(name, count as f64, "", Target::AtLeast(1.0));
    }

    report.case("Promises");
    let writes = providers.writes();
    let distinct: HashSet<_> = writes.iter().collect();
    let sent_anyway = seen.said_unsent.iter().filter(|target| distinct.contains(target)).count();
    report.check("Calls beyond a limit", providers.overspend() as f64, "", NONE);
    report.check("Writes received twice", (writes.len() - distinct.len()) as f64, "", NONE);
    report.check("Refused as unsent, yet received", sent_anyway as f64, "", NONE);
    report.check("Calls without a proper answer", seen.unanswered as f64, "", NONE);

    report.case("Resources");
    report.note("Peak memory", gateway.memory("VmHWM") as f64 / MIB, "MiB");
    report.check("Growth in memory", growth(&samples.memory), "MiB", Target::Under(4.0));
    report.check("Growth in descriptors", growth(&samples.descriptors), "", Target::Under(16.0));
    let rest = Instant::now();
    while gateway.sockets() > sockets && rest.elapsed() < SETTLING {
        sleep(secs(1)).await;
    }
    report.check("Sockets left at rest", (gateway.sockets() - sockets) as f64, "", NONE);
    let held = gateway.metrics().await.sum("outpace_in_flight", &[]);
    report.check("Slots held at rest", held, "", NONE);
}

/// Changes the policy, reads the admin port as a dashboard would, and takes samples.
async fn operate(gateway: &Gateway, providers: &Providers, seconds: u64) -> Samples {
    let (mut samples, mut ticks) = (Samples::default(), tokio::time::interval(secs(1)));
    ticks.tick().await;
    for second in 1..=seconds {
        ticks.tick().await;
        let (memory, descriptors) = (gateway.memory("VmRSS") as f64 / MIB, gateway.descriptors());
        samples.memory.push(memory);
        samples.descriptors.push(descriptors.len() as f64);
        match second % 20 {
            15 => gateway.rewrite(&providers.policy(0).with("misspelt: true")),
            0 | 5 | 10 => gateway.rewrite(&providers.policy(second / 5)),
            _ => {}
        }
        if second % 5 == 3 {
            for path in ["/metrics", "/v1/budgets", "/v1/incidents"] {
                gateway.admin().get(path).await.assert_ok();
            }
        }
        if second % 30 == 0 {
            eprintln!("  {second} s: {memory:.1} MiB, {} descriptors", descriptors.len());
        }
    }
    samples
}

/// From the fourth and fifth tenths of the run to the last two.
fn growth(samples: &[f64]) -> f64 {
    let tenths = |from, to| median(&samples[samples.len() * from / 10..samples.len() * to / 10]);
    tenths(8, 10) - tenths(3, 5)
}
