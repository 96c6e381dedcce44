//! What 10,000 waiting calls hold, and whether that is given back.

use std::time::{Duration, Instant};

use outpace_testkit::{Gateway, Policy, Way, secs};
use tokio::time::sleep;

use crate::hammer::{Origin, cpu_time, get};
use crate::report::{Report, Target};

const CALLS: u32 = 10_000;
const IDLE: Duration = secs(5);
const RELEASE: Duration = secs(30);
const MIB: f64 = (1 << 20) as f64;

pub async fn run(report: &mut Report) {
    for (name, tls, most_kib) in [("Plain", false, 12.0), ("Inside TLS", true, 20.0)] {
        report.case(name);
        let origin = Origin::start(tls).await;
        let policy = |rate: u32| {
            Policy::new(&format!(
                "providers: {{ api: {{ base_url: '{}', queue: {{ max_wait: 2h }},
                    limits: {{ hour: {{ rate: {rate}, per: 1h }}, parallel: {{ concurrency: 32 }} }} }} }}",
                origin.url
            ))
        };
        let gateway = Gateway::start(&policy(1)).await;
        let client = gateway.proxy(if tls { Way::Tunnel } else { Way::Proxy }, &origin.url);
        client.get("/spends-the-limit").await.assert_ok();

        let before = gateway.memory("VmRSS");
        let mut waiting = Vec::new();
        for call in 0..CALLS {
            let mut connection = client.raw().await.expect("a connection");
            let target = format!("{}/items/{call}", if tls { "" } else { &origin.url });
            connection.send(get(&target, &origin.host(), 0)).await;
            waiting.push(connection);
        }
        gateway.queued(CALLS).await;
        let each = (gateway.memory("VmRSS") - before) as f64 / f64::from(CALLS) / 1024.0;
        report.check("Memory for each", each, "KiB", Target::Under(most_kib));

        sleep(secs(1)).await;
        let before = cpu_time(gateway.pid());
        sleep(IDLE).await;
        let busy = 100.0 * (cpu_time(gateway.pid()) - before).div_duration_f64(IDLE);
        report.check("CPU while they wait", busy, "%", Target::Under(0.5));

        gateway.rewrite(&policy(2 * CALLS));
        for mut connection in waiting {
            connection.reply().await.assert_ok();
        }
        let ended = Instant::now();
        let resident = || gateway.memory("VmRSS") as f64 / MIB;
        while resident() >= 64.0 && ended.elapsed() < RELEASE {
            sleep(secs(1)).await;
        }
        report.check("Memory afterwards", resident(), "MiB", Target::Under(64.0));
        report.note("Reached after", ended.elapsed().as_secs_f64().floor(), "s");
    }
}
