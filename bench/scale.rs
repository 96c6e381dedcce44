//! Whether a call costs more when there are many accounts, routes, recorded calls or waiting calls.

use std::time::Duration;

use outpace_testkit::{Gateway, Policy, Way, secs};

use crate::cpu::policy;
use crate::hammer::{Hammer, Origin, Until, get, move_to_second_core, on_first_core};
use crate::report::{ROUNDS, Report, Target, median};

const ROUND: Duration = secs(1);
const FLAT: f64 = 1.3;
const MILLION: u64 = 1_000_000;
/// Long enough that nothing spent ages out during a run. It is therefore written to disk.
const LONG: &str = "hour: { rate: 100000000, per: 1h }";
const SHORT: &str = "second: { rate: 1000000, per: 1s }";

struct Case {
    name: String,
    gateway: Gateway,
    hammer: Hammer,
    cpu: Vec<f64>,
}

pub async fn run(report: &mut Report) {
    on_first_core(async || {
        let origin = Origin::start(false).await;
        accounts(report, &origin).await;
        long_window(report, &origin).await;
        large_policies(report, &origin).await;
        long_queues(report, &origin).await;
    });
}

async fn accounts(report: &mut Report, origin: &Origin) {
    let policy = policy(origin, LONG).with("providers: { api: { max_scopes: 2000000 } }");
    let mut cases = Vec::new();
    let mut bytes_each = Vec::new();
    for accounts in [10, 100_000, MILLION] {
        eprintln!("  making {accounts} accounts");
        // A prime step visits every account once, in no helpful order.
        let call = move |number| ("/items".into(), number * 7919 % accounts);
        let mut case = Case::new(&format!("{accounts} accounts"), &policy, origin, 256, call).await;
        let warm = accounts / 10;
        case.hammer.strike(Until::Calls(warm), None).await;
        let before = case.gateway.memory("VmRSS");
        case.hammer.strike(Until::Calls(accounts - warm), None).await;
        bytes_each.push(case.gateway.memory("VmRSS").saturating_sub(before) / (accounts - warm));
        cases.push(case);
    }
    compare(report, &mut cases).await;
    report.check("Memory for an account", bytes_each[2] as f64, "bytes", Target::Under(500.0));
}

async fn long_window(report: &mut Report, origin: &Origin) {
    let policy = policy(origin, &format!("window: {{ rate: {MILLION}, per: 10m }}"));
    let mut case = Case::new("", &policy, origin, 64, |_| ("/items".into(), 0)).await;
    let (pid, step) = (case.gateway.pid(), Until::Calls(MILLION / 20));
    let mut memory = Vec::new();
    for _ in 0..20 {
        case.cpu.push(case.hammer.cpu_per_call(pid, step).await);
        memory.push(case.gateway.memory("VmRSS") as f64 / f64::from(1 << 20));
    }
    report.case("A window of a million calls, its first quarter");
    report.rounds("CPU per call", &case.cpu[..5], "µs", None);
    report.case("The same, its last quarter");
    report.rounds(
        "CPU per call",
        &case.cpu[15..],
        "µs",
        Some(Target::Under(FLAT * median(&case.cpu[..5]))),
    );
    report.check("Growth in memory", memory[19] - memory[0], "MiB", Target::Under(8.0));
    let over = case.hammer.strike(Until::Calls(1000), None).await.served;
    report.check("Calls over the limit", over as f64, "", Target::Exactly(0.0));
}

async fn large_policies(report: &mut Report, origin: &Origin) {
    let thousand =
        |entry: &dyn Fn(usize) -> String| (0..1000).map(entry).collect::<Vec<_>>().join(", ");
    let routes = thousand(&|at| format!("r{at}: {{ match: 'GET /things{at}/{{id}}' }}"));
    let providers = thousand(&|at| {
        format!("p{at}: {{ hosts: [p{at}.example, '*.p{at}.example'], limits: {{ {SHORT} }} }}")
    });
    let mut cases = Vec::new();
    for (name, more) in [
        ("One provider", String::new()),
        ("1,000 providers", format!("providers: {{ {providers} }}")),
        ("1,000 routes", format!("providers: {{ api: {{ routes: {{ {routes} }} }} }}")),
    ] {
        let call = |number| (format!("/things{}/7", number % 1000), 0);
        cases.push(Case::new(name, &policy(origin, SHORT).with(&more), origin, 64, call).await);
    }
    compare(report, &mut cases).await;
}

async fn long_queues(report: &mut Report, origin: &Origin) {
    let policy = policy(origin, "parallel: { concurrency: 32 }");
    let mut cases = Vec::new();
    for waiting in [500, 5000] {
        let name = format!("{waiting} calls waiting");
        cases.push(Case::new(&name, &policy, origin, waiting + 32, |_| ("/items".into(), 0)).await);
    }
    compare(report, &mut cases).await;
}

/// Holds every case against the first, in alternating rounds.
async fn compare(report: &mut Report, cases: &mut [Case]) {
    for _ in 0..ROUNDS {
        for case in cases.iter_mut() {
            case.cpu.push(case.hammer.cpu_per_call(case.gateway.pid(), Until::After(ROUND)).await);
        }
    }
    for (at, case) in cases.iter().enumerate() {
        report.case(&case.name);
        let target = (at > 0).then(|| Target::Under(FLAT * median(&cases[0].cpu)));
        report.rounds("CPU per call", &case.cpu, "µs", target);
    }
}

impl Case {
    /// `call` gives the path and the account for the number of a call.
    async fn new(
        name: &str,
        policy: &Policy,
        origin: &Origin,
        connections: usize,
        call: impl Fn(u64) -> (String, u64) + 'static,
    ) -> Case {
        let gateway = Gateway::start(policy).await;
        move_to_second_core(gateway.pid()).await;
        let (url, host) = (origin.url.clone(), origin.host());
        let request = move |number| {
            let (path, account) = call(number);
            get(&format!("{url}{path}"), &host, account)
        };
        let hammer =
            Hammer::new(&gateway.proxy(Way::Proxy, &origin.url), connections, request).await;
        Case { name: name.into(), gateway, hammer, cpu: Vec::new() }
    }
}
