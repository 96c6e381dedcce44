//! What it costs to hold a token for each of 100,000 accounts, and to add one to each call.

use outpace_testkit::{Gateway, Policy, Way, secs};

use crate::hammer::{Hammer, Origin, Until, move_to_second_core, on_first_core};
use crate::report::{Report, Target, median};

const ACCOUNTS: u64 = 100_000;
const CONNECTIONS: usize = 16;
/// The two gateways take turns this often, since the machine's speed drifts.
const ROUNDS: usize = 41;

pub async fn run(report: &mut Report) {
    on_first_core(async || measure(report).await);
}

async fn measure(report: &mut Report) {
    let origin = Origin::start(false).await;
    let provider = format!(
        "{{ server: {{ threads: 1 }}, providers: {{ api: {{ base_url: '{}',
            account: {{ header: Egress-Account, show: true }}, limits: {{ daily: {{ rate: 1000000, per: 1d }} }} }} }} }}",
        origin.url
    );
    let credential = format!(
        "providers: {{ api: {{ credential: {{ url: '{}/token/{{account}}' }} }} }}",
        origin.url
    );
    let own_token = format!("Authorization: Bearer {}\r\n", Origin::token());
    let mut all = Vec::new();
    for (policy, header) in [
        (Policy::new(&provider), own_token),
        (Policy::new(&provider).with(&credential), String::new()),
    ] {
        let gateway = Gateway::start(&policy).await;
        move_to_second_core(gateway.pid()).await;
        let request = move |call: u64| {
            format!(
                "GET /api/items HTTP/1.1\r\nHost: localhost\r\nUser-Agent: bench/1.0\r\nAccept: application/json\r\n\
                 Egress-Account: customer-{}\r\n{header}\r\n",
                call % ACCOUNTS
            )
        };
        let mut hammer =
            Hammer::new(&gateway.proxy(Way::BaseUrl, "http://localhost"), CONNECTIONS, request)
                .await;
        let empty = gateway.memory("VmRSS");
        assert_eq!(hammer.strike(Until::Calls(ACCOUNTS), None).await.served, ACCOUNTS);
        // The gateway gives free memory back every five seconds.
        tokio::time::sleep(secs(6)).await;
        let bytes = (gateway.memory("VmRSS") - empty) as f64 / ACCOUNTS as f64;
        all.push((gateway, hammer, bytes, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (gateway, hammer, _, cpu) in &mut all {
            cpu.push(hammer.cpu_per_call(gateway.pid(), Until::Calls(10_000)).await);
        }
    }

    for ((_, _, bytes, cpu), name) in
        all.iter().zip(["Callers send their tokens", "The gateway adds them"])
    {
        report.case(name);
        report.note("Memory for an account", *bytes, "B");
        report.rounds("CPU per call", cpu, "µs", None);
    }
    let added: Vec<_> =
        all[0].3.iter().zip(&all[1].3).map(|(plain, with)| 100.0 * (with / plain - 1.0)).collect();
    report.check("CPU added", median(&added), "%", Target::Under(5.0));
}
