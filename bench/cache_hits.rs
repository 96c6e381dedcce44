//! The CPU for a hit from memory and from disk, beside nginx's `proxy_cache`, and what a large disk
//! cache costs at a start.

use std::time::{Duration, Instant};

use outpace_testkit::daemon::{self, Daemon};
use outpace_testkit::{Client, Gateway, Way, millis, secs};

use crate::cpu::policy;
use crate::hammer::{Hammer, Origin, Until, get, move_to_second_core, on_first_core};
use crate::peers::Peer;
use crate::report::{ROUNDS, Report, Target, median};

const CONNECTIONS: usize = 64;
const ROUND: Duration = secs(2);
const LIMIT: &str = "second: { rate: 1000000, per: 1s }";
/// Many times what 1 MiB of memory holds.
const URLS: u64 = 10_000;
const MILLION: u64 = 1_000_000;
const MIB: f64 = (1 << 20) as f64;

pub async fn run(report: &mut Report) {
    on_first_core(async || {
        let origin = Origin::start(false).await;
        cpu(report, &origin).await;
        large(report, &origin).await;
    });
}

/// Asks for `urls` different URLs in turn. `root` is empty for a reverse proxy.
async fn hammer(client: &Client, root: &str, origin: &Origin, urls: u64) -> Hammer {
    let (root, host) = (root.to_owned(), origin.host());
    // A large step, so that calls that follow each other are far apart on the disk.
    let request =
        move |number: u64| get(&format!("{root}/cached/{}", number * 7919 % urls), &host, 0);
    Hammer::new(client, CONNECTIONS, request).await
}

async fn gateway(origin: &Origin, server: &str) -> Gateway {
    Gateway::start(&policy(origin, LIMIT).with(&format!("server: {{ {server} }}"))).await
}

async fn cpu(report: &mut Report, origin: &Origin) {
    let (_, nginx_name) = Peer::limiters().await.swap_remove(0);
    let nginx = nginx(origin).await;
    let memory = gateway(origin, "cache_disk: 1GiB").await;
    let disk = gateway(origin, "cache_disk: 1GiB, cache_size: 1MiB").await;
    let to_nginx = Client::new(Way::BaseUrl, nginx.address, "http://localhost");
    let mut all = Vec::new();
    for (name, pid, client, root) in [
        (nginx_name.as_str(), nginx.pid(), to_nginx, ""),
        ("Outpace, from memory", memory.pid(), memory.proxy(Way::Proxy, &origin.url), &origin.url),
        ("Outpace, from disk", disk.pid(), disk.proxy(Way::Proxy, &origin.url), &origin.url),
    ] {
        move_to_second_core(pid).await;
        let mut hammer = hammer(&client, root, origin, URLS).await;
        hammer.strike(Until::Calls(URLS), None).await;
        hammer.strike(Until::After(millis(1000)), None).await;
        all.push((name, pid, hammer, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (_, pid, hammer, cpu) in &mut all {
            cpu.push(hammer.cpu_per_call(*pid, Until::After(ROUND)).await);
        }
    }
    let of_nginx = median(&all[0].3);
    for (at, (name, _, _, cpu)) in all.iter().enumerate() {
        report.case(name);
        report.rounds("CPU per hit", cpu, "µs", (at == 1).then_some(Target::Under(2.0 * of_nginx)));
        report.note("Against nginx", median(cpu) / of_nginx, "×");
        if let Some(gateway) = [None, Some(&memory), Some(&disk)][at] {
            report.note("Read from disk", disk_share(gateway, URLS).await, "%");
        }
    }
}

/// The share of calls that were read from the disk, leaving out the first `filling`.
async fn disk_share(gateway: &Gateway, filling: u64) -> f64 {
    let metrics = gateway.metrics().await;
    let calls = metrics.sum("outpace_cache_requests_total", &[]) - filling as f64;
    100.0 * metrics.sum("outpace_cache_disk_reads_total", &[]) / calls
}

async fn large(report: &mut Report, origin: &Origin) {
    let mut gateway = gateway(origin, "cache_disk: 4GiB, cache_size: 1MiB").await;
    let connect = async |gateway: &Gateway| {
        hammer(&gateway.proxy(Way::Proxy, &origin.url), &origin.url, origin, MILLION).await
    };
    connect(&gateway).await.strike(Until::Calls(MILLION), None).await;
    tokio::time::sleep(secs(2)).await;
    gateway.kill().await;

    let began = Instant::now();
    gateway.start_again().await;
    let mut hammer = connect(&gateway).await;
    hammer.strike(Until::Calls(1), None).await;
    report.case("Outpace, a million replies on disk");
    report.note("Start to first hit", began.elapsed().as_secs_f64() * 1e3, "ms");
    move_to_second_core(gateway.pid()).await;
    let cpu = hammer.cpu_per_call(gateway.pid(), Until::Calls(100_000)).await;
    report.rounds("CPU per hit", &[cpu], "µs", None);
    report.check("Read from disk", disk_share(&gateway, 0).await, "%", Target::AtLeast(99.0));
    report.note("Peak memory", gateway.memory("VmHWM") as f64 / MIB, "MiB");
    let size = gateway.metrics().await.sum("outpace_cache_disk_size_bytes", &[]);
    report.note("On disk", size / MIB, "MiB");
}

/// As in Outpace, the key has the credential.
async fn nginx(origin: &Origin) -> Daemon {
    Daemon::start(daemon::command("nginx"), |command, site| {
        let http = format!(
            "proxy_cache_path cache keys_zone=replies:10m inactive=1h;
            keepalive_requests 100000000;
            upstream origin {{ server {}; keepalive 256; }}
            server {{
                listen {};
                location / {{
                    proxy_cache replies;
                    proxy_cache_key $request_uri$http_authorization;
                    proxy_pass http://origin;
                    proxy_http_version 1.1;
                    proxy_set_header Connection \"\";
                }}
            }}",
            origin.address, site.address,
        );
        daemon::nginx(command, site, &http)
    })
    .await
}
