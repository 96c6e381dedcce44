//! The gateway's memory while a gigabyte passes through it, each way.

use std::time::{Duration, Instant};

use outpace_testkit::{Body, Client, Gateway, Mock, MockReply, Way, Wire, secs};
use tokio::time::sleep;

use crate::report::{Report, Target};

const SIZE: u64 = 1 << 30;
const MIB: f64 = (1 << 20) as f64;
/// The receiver reads nothing at first, so a gateway without back-pressure would fill up.
const STALL: Duration = secs(2);

const PATHS: [(&str, Way, Wire); 3] = [
    ("base URL, plain HTTP/1.1", Way::BaseUrl, Wire::Plain),
    ("tunnel, TLS and HTTP/1.1", Way::Tunnel, Wire::TlsH1),
    ("tunnel, TLS and h2", Way::TunnelH2, Wire::Tls),
];

pub async fn run(report: &mut Report) {
    for (name, way, wire) in PATHS {
        report.case(&format!("download: {name}"));
        measure(report, way, wire, download).await;
        report.case(&format!("upload: {name}"));
        measure(report, way, wire, upload).await;
    }
}

async fn measure(report: &mut Report, way: Way, wire: Wire, transfer: impl AsyncFn(Client) -> u64) {
    let mock = Mock::streaming(wire, async |request| {
        if request.method() == "GET" {
            // Cacheable and of undeclared length: the gateway learns only late that it is too large.
            return MockReply::status(200)
                .header("cache-control", "max-age=60")
                .stream(Body::filler(SIZE));
        }
        sleep(STALL).await;
        MockReply::ok(Body::measure(request.into_body()).await.unwrap_or(0).to_string())
    })
    .await;
    let gateway = Gateway::before(&mock, "limits: { second: { rate: 10, per: 1s } }").await;

    let idle = gateway.memory("VmRSS") as f64 / MIB;
    let start = Instant::now();
    let arrived = transfer(gateway.client(way, &mock)).await as f64;
    let seconds = start.elapsed().saturating_sub(STALL).as_secs_f64();

    let peak = gateway.memory("VmHWM") as f64 / MIB;
    report.check("arrived", arrived / MIB, "MiB", Target::Exactly(SIZE as f64 / MIB));
    report.check("peak resident memory", peak, "MiB", Target::Under(50.0));
    report.note("resident memory before", idle, "MiB");
    report.note("speed", (arrived / MIB / seconds).round(), "MiB/s");
}

async fn download(client: Client) -> u64 {
    let reply = client.get("/large").open().await;
    sleep(STALL).await;
    reply.measure().await.unwrap_or(0)
}

async fn upload(client: Client) -> u64 {
    let reply = client.call("PUT", "/large").stream(Body::filler(SIZE)).attempt().await;
    reply.ok().and_then(|reply| reply.text().parse().ok()).unwrap_or(0)
}
