//! The allowance that each peer, no gateway at all, and Outpace get from one strict contract.

use std::time::Duration;

use futures_util::future::join_all;
use outpace_testkit::{Arrival, Client, Contract, Gateway, Strict, Way, Wire, millis, secs};

use crate::load::overload;
use crate::peers::Peer;
use crate::report::{ROUNDS, Report, Target};

const RATE: u32 = 50;
const ROUND: Duration = secs(15);
const CALLERS: usize = 60;

type Latency = fn(&Arrival) -> Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Between {
    Nothing,
    Peer(Peer, u32),
    Outpace,
}

/// The allowance used, the provider's 429s and the errors that callers saw.
pub type Score = [f64; 3];

pub async fn run(report: &mut Report) {
    let mut all = vec![("no gateway".to_owned(), Between::Nothing)];
    for (peer, name) in Peer::limiters().await {
        all.push((name.clone(), Between::Peer(peer, RATE)));
        all.push((format!("{name} at 98%"), Between::Peer(peer, RATE * 98 / 100)));
    }
    all.push(("Outpace".into(), Between::Outpace));
    let latencies: [(u32, Latency); 3] =
        [(5, |_| millis(5)), (50, |_| millis(50)), (300, |_| millis(300))];
    for (shown, latency) in latencies {
        let mut rounds = Vec::new();
        for round in 1..=ROUNDS {
            eprintln!("  replies after {shown} ms, round {round} of {ROUNDS}");
            rounds.push(join_all(all.iter().map(|(_, between)| play(*between, latency))).await);
        }
        for (at, (name, between)) in all.iter().enumerate() {
            report.case(&format!("{shown} ms: {name}"));
            let scores: Vec<_> = rounds.iter().map(|round| round[at]).collect();
            show(report, &scores, (*between == Between::Outpace).then_some(97.0));
        }
    }
    report.plot("429s from the provider");
}

/// With `least`, the allowance used must reach that, and no round may have a 429 or an error.
pub fn show(report: &mut Report, scores: &[Score], least: Option<f64>) {
    let of = |at: usize| scores.iter().map(|score| score[at]).collect::<Vec<_>>();
    report.rounds("Allowance used", &of(0), "%", least.map(Target::AtLeast));
    report.rounds("429s from the provider", &of(1), "", least.map(|_| Target::Exactly(0.0)));
    report.rounds("Errors to callers", &of(2), "", least.map(|_| Target::Exactly(0.0)));
}

pub async fn play(between: Between, latency: Latency) -> Score {
    let window = (RATE as usize, secs(1));
    let contract =
        Contract { windows: vec![window], jitter: millis(20), latency, ..Contract::default() };
    let provider = Strict::start(Wire::Plain, contract).await;
    let (mut daemon, mut gateway) = (None, None);
    let client = match between {
        Between::Nothing => Client::direct(&provider),
        Between::Peer(peer, rate) => {
            let address = daemon.insert(peer.start(provider.address, rate).await).address;
            Client::new(Way::BaseUrl, address, &format!("http://{address}"))
        }
        Between::Outpace => {
            let policy = format!(
                "{{ account: {{ header: Authorization }}, limits: {{ second: {{ rate: {RATE}, per: 1s }} }} }}"
            );
            gateway.insert(Gateway::before(&provider, &policy).await).api()
        }
    };
    let call = move |caller: usize| {
        client.get(if caller.is_multiple_of(4) { "/fast" } else { "/items" }).key("a")
    };
    let load = overload(CALLERS, ROUND, call).await;
    let used = load.allowance_used(&provider.counts("Bearer a").accepted, window);
    [used, provider.rejected() as f64, load.errors as f64]
}
