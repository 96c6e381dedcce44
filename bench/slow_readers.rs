//! The gateway's memory while callers do not read their replies, and what bounding that costs a
//! download from a distant provider.

use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::{Body, Gateway, Mock, MockReply, Policy, Relay, Way, Wire, millis, secs};
use tokio::time::sleep;

use crate::report::{Report, Target};

const CALLERS: usize = 300;
const SIZE: u64 = 64 << 20;
const MIB: f64 = (1 << 20) as f64;

pub async fn run(report: &mut Report) {
    for (name, wire, way) in [
        ("HTTP/1.1 provider", Wire::TlsH1, Way::BaseUrl),
        ("h2 provider", Wire::Tls, Way::BaseUrl),
        ("h2 provider and h2 callers", Wire::Tls, Way::TunnelH2),
    ] {
        report.case(name);
        let mock =
            Mock::answering(wire, |_| MockReply::status(200).stream(Body::filler(SIZE))).await;
        let gateway = Gateway::before(&mock, "").await;
        let _unread =
            join_all((0..CALLERS).map(|_| gateway.client(way, &mock).get("/").open())).await;
        sleep(secs(10)).await;
        let peak = gateway.memory("VmHWM") as f64 / MIB;
        report.check("peak resident memory", peak, "MiB", Target::Under(128.0));

        let relay = Relay::start(mock.address, millis(10)).await;
        let policy = format!("providers: {{ api: {{ base_url: 'https://{}' }} }}", relay.address);
        let gateway = Gateway::start(&Policy::new(&policy)).await;
        let client = match way {
            Way::BaseUrl => gateway.api(),
            _ => gateway.proxy(way, &format!("https://{}", relay.address)),
        };
        let start = Instant::now();
        let arrived = client.get("/").open().await.measure().await.unwrap_or(0) as f64;
        report.note(
            "one download, 20 ms away",
            (arrived / MIB / start.elapsed().as_secs_f64()).round(),
            "MiB/s",
        );
    }
}
