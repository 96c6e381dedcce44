//! How much of a limit a standing queue gets when Redis is some milliseconds away.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outpace_testkit::{Contract, Gateway, Policy, RedisServer, Strict, Way, Wire, millis, secs};

use crate::hammer::{Hammer, Until, get};
use crate::load::Load;
use crate::report::{Report, Target};

const CALLS_A_SECOND: usize = 2000;
const CALLERS: usize = 400;
const WARM_UP: Duration = secs(3);
const LENGTH: Duration = secs(10);
const RATE: &str = "all: { rate: 2000, per: 1s, by: [] }";
const SPREAD: &str = "all: { rate: 2000, per: 1s, by: [], spread: true }";
const BUCKET: &str = "all: { bucket: 200, refill: 2000, per: 1s, by: [] }";
const WITH_OWN: &str = "all: { rate: 2000, per: 1s, by: [] }, own: { rate: 10, per: 1s }";

pub async fn run(report: &mut Report) {
    for (case, round_trip, limits, accounts, nodes) in [
        ("A rate", 5, RATE, 1, 1),
        ("A rate", 20, RATE, 1, 1),
        ("A spread rate", 20, SPREAD, 1, 1),
        ("A bucket", 20, BUCKET, 1, 1),
        ("A rate, and 1,000 accounts' own", 20, WITH_OWN, 1000, 1),
        ("A rate, two nodes", 20, RATE, 1, 2),
    ] {
        report.case(&format!("{case}, {round_trip} ms"));
        let redis = RedisServer::start().await;
        let provider = Strict::start(Wire::Plain, Contract::default()).await;
        let yaml = format!("{{ account: {{ header: X-Account }}, limits: {{ {limits} }} }}");
        let url = format!("redis://127.0.0.1:{}", relay(redis.port, millis(round_trip) / 2));
        let policy = Policy::api(&provider, &yaml).sharing(&redis);
        let policy = policy.with(&format!("server: {{ store: {{ url: '{url}' }} }}"));
        let gateways = join_all((0..nodes).map(|_| Gateway::start(&policy))).await;
        join_all(gateways.iter().map(|gateway| gateway.has_peers(nodes))).await;

        let host = provider.host();
        let mut hammers = Vec::new();
        for gateway in &gateways {
            let host = host.clone();
            let request = move |call| {
                let request = get(&format!("http://{host}/items"), &host, call % accounts);
                request.replace("Authorization", "X-Account")
            };
            let client = gateway.client(Way::Proxy, &provider);
            hammers.push(Hammer::new(&client, CALLERS / nodes, request).await);
        }
        let start = Instant::now() + WARM_UP;
        let strikes = hammers.iter_mut().map(|it| it.strike(Until::After(WARM_UP + LENGTH), None));
        let blows = tokio::task::LocalSet::new().run_until(join_all(strikes)).await;

        let mut accepted = provider.counts("").accepted;
        accepted.retain(|at| *at >= start);
        let load = Load { start, length: LENGTH, errors: 0 };
        let used = load.allowance_used(&accepted, (CALLS_A_SECOND, secs(1)));
        report.check("Limit used", used, "%", Target::AtLeast(95.0));
        if limits != BUCKET {
            let early = accepted.windows(CALLS_A_SECOND + 1);
            let early = early.filter(|run| run[CALLS_A_SECOND] - run[0] < secs(1)).count();
            report.check("Calls over the limit", early as f64, "", Target::Exactly(0.0));
        }
        let refused: u64 = blows.iter().map(|it| it.refused).sum();
        report.check("Calls refused", refused as f64, "", Target::Exactly(0.0));
        if nodes > 1 {
            let served = blows.iter().map(|it| it.served as f64);
            let least = 100.0 * served.clone().fold(f64::MAX, f64::min) / served.sum::<f64>();
            report.check("The slower node's share", least, "%", Target::AtLeast(35.0));
        }
    }
}

/// Relays connections to `port`, and holds every byte back for `delay` in each direction. Returns
/// its own port. It uses threads, since Tokio's timers would add a millisecond each way.
fn relay(port: u16, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let own = listener.local_addr().expect("a bound port").port();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { return };
            let copy = |socket: &TcpStream| socket.try_clone().expect("a descriptor");
            forward(copy(&near), copy(&far), delay);
            forward(far, near, delay);
        }
    });
    own
}

fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    to.set_nodelay(true).expect("a TCP socket");
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&chunk);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
