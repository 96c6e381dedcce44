//! What a call costs on one thread, beside the peers: CPU, added latency and memory.

use std::time::{Duration, Instant};

use outpace_testkit::{Client, Gateway, Policy, Way, memory_of, millis, secs};

use crate::hammer::{Hammer, Origin, Until, get, move_to_second_core, on_first_core};
use crate::peers::Peer;
use crate::report::{ROUNDS, Report, Target, median};
use outpace_testkit::daemon::Daemon;

pub const CONNECTIONS: usize = 64;
pub const ROUND: Duration = secs(2);
/// The limit is counted, but never reached.
pub const RATE: u32 = 1_000_000;
const MIB: f64 = (1 << 20) as f64;

struct Contender {
    name: String,
    pid: u32,
    hammer: Hammer,
    cpu: Vec<f64>,
    /// What it adds to the median and to the 99th percentile, in milliseconds.
    added: [Vec<f64>; 2],
}

/// One thread, and otherwise the defaults, with an account and a limit.
pub fn policy(origin: &Origin, limits: &str) -> Policy {
    policy_for(&origin.url, limits)
}

pub fn policy_for(url: &str, limits: &str) -> Policy {
    Policy::new(&format!(
        "{{ server: {{ threads: 1 }}, providers: {{ api: {{
            base_url: '{url}', account: {{ header: Authorization }}, limits: {{ {limits} }} }} }} }}"
    ))
}

pub async fn run(report: &mut Report) {
    on_first_core(async || measure(report).await);
}

async fn measure(report: &mut Report) {
    let (origin, secure) = (Origin::start(false).await, Origin::start(true).await);
    let mut peers = Peer::limiters().await;
    peers.push((Peer::Floor, "Pingora, passing through".into()));
    let mut daemons: Vec<Daemon> = Vec::new();
    let mut all = Vec::new();
    for (peer, name) in &peers {
        let daemon = peer.start(origin.address, RATE).await;
        let client = Client::new(Way::BaseUrl, daemon.address, "http://localhost");
        all.push(Contender::new(name, daemon.pid(), &client, "/items", &origin).await);
        daemons.push(daemon);
    }
    let limit = format!("second: {{ rate: {RATE}, per: 1s }}");
    let mut gateways = Vec::new();
    for (name, origin, way, target) in [
        ("Outpace", &origin, Way::Proxy, format!("{}/items", origin.url)),
        ("Outpace, TLS on both sides", &secure, Way::Tunnel, "/items".into()),
        ("Outpace, a cache hit", &origin, Way::Proxy, format!("{}/cached", origin.url)),
    ] {
        let gateway = Gateway::start(&policy(origin, &limit)).await;
        let client = gateway.proxy(way, &origin.url);
        all.push(Contender::new(name, gateway.pid(), &client, &target, origin).await);
        gateways.push(gateway);
    }
    let [plain, tunnel, hit] = [0, 1, 2].map(|at| peers.len() + at);

    let started = Instant::now();
    let full_load = all[plain].hammer.strike(Until::After(ROUND), None).await.served;
    let gap = 2 * started.elapsed() / full_load as u32;
    let request = get("/items", &origin.host(), 0);
    let direct = Client::new(Way::BaseUrl, origin.address, "http://localhost");
    let mut direct = Hammer::new(&direct, CONNECTIONS, move |_| request.clone()).await;
    for round in 1..=ROUNDS {
        eprintln!("  round {round} of {ROUNDS}");
        let alone = latency(&mut direct, gap).await;
        for (at, contender) in all.iter_mut().enumerate() {
            contender
                .cpu
                .push(contender.hammer.cpu_per_call(contender.pid, Until::After(ROUND)).await);
            if at <= plain {
                let through = latency(&mut contender.hammer, gap).await;
                (0..2).for_each(|at| contender.added[at].push(through[at] - alone[at]));
            }
        }
    }

    let cpu = |at: usize| median(&all[at].cpu);
    let floor = peers.len() - 1;
    for (at, contender) in all.iter().enumerate() {
        report.case(&contender.name);
        let cpu_target = match at {
            _ if at == plain => Some(cpu(floor).min(2.0 * cpu(0))),
            _ if at == tunnel => Some(1.35 * cpu(plain)),
            _ => (at == hit).then(|| cpu(plain)),
        };
        report.rounds("CPU per call", &contender.cpu, "µs", cpu_target.map(Target::Under));
        report.note("Against nginx", cpu(at) / cpu(0), "×");
        if at <= plain {
            let target = (at == plain).then_some(Target::Under(0.2));
            report.rounds("Added to the median", &contender.added[0], "ms", target);
            report.rounds("Added to p99", &contender.added[1], "ms", None);
        }
        let peak = memory_of(contender.pid, "VmHWM") as f64 / MIB;
        report.rounds("Peak memory", &[peak], "MiB", (at >= plain).then_some(Target::Under(40.0)));
    }
    report.case("Half load");
    report.note("Calls a second", 1.0 / gap.as_secs_f64(), "");
    report.plot("CPU per call");
    drop(all);
    // A build that collects a profile writes it only when it exits by itself.
    daemons.pop().expect("Pingora").stop_with("INT").await;
    for mut gateway in gateways {
        gateway.stop().await;
    }
}

/// The median and the 99th percentile, in milliseconds.
async fn latency(hammer: &mut Hammer, gap: Duration) -> [f64; 2] {
    let all = hammer.strike(Until::After(ROUND / 2), Some(gap)).await.latencies;
    [50, 99].map(|percent| all[all.len() * percent / 100].as_secs_f64() * 1e3)
}

impl Contender {
    async fn new(
        name: &str,
        pid: u32,
        client: &Client,
        target: &str,
        origin: &Origin,
    ) -> Contender {
        move_to_second_core(pid).await;
        let request = get(target, &origin.host(), 0);
        let mut hammer = Hammer::new(client, CONNECTIONS, move |_| request.clone()).await;
        hammer.strike(Until::After(millis(500)), None).await;
        Contender { name: name.into(), pid, hammer, cpu: Vec::new(), added: Default::default() }
    }
}
