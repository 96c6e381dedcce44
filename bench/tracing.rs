//! What OpenTelemetry spans cost each call.

use outpace_testkit::{Mock, Policy, Setup, Way, Wire};

use crate::hammer::{Hammer, Origin, Until, move_to_second_core, on_first_core};
use crate::report::{Report, median};

const CONNECTIONS: usize = 16;
/// The gateways take turns this often, since the machine's speed drifts.
const ROUNDS: usize = 21;

pub async fn run(report: &mut Report) {
    on_first_core(async || measure(report).await);
}

async fn measure(report: &mut Report) {
    let origin = Origin::start(false).await;
    let collector = Mock::streaming(Wire::Plain, async |request| {
        let _ = outpace_testkit::Body::measure(request.into_body()).await;
        outpace_testkit::MockReply::ok("")
    })
    .await;
    let policy = Policy::new(&format!(
        "{{ server: {{ threads: 1 }}, providers: {{ api: {{ base_url: '{}', limits: {{ daily: {{ rate: 100000000, per: 1d }} }} }} }} }}",
        origin.url
    ));
    let sampling = |sampler| {
        Setup::new(&policy)
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url(""))
            .env("OTEL_TRACES_SAMPLER", sampler)
    };
    let mut all = Vec::new();
    for (name, setup) in [
        ("Off", Setup::new(&policy)),
        ("On, with no call sampled", sampling("always_off")),
        ("Every call sampled", sampling("always_on")),
    ] {
        let gateway = setup.start().await;
        move_to_second_core(gateway.pid()).await;
        let request = |_| {
            "GET /api/items HTTP/1.1\r\nHost: localhost\r\nUser-Agent: bench/1.0\r\n\r\n".to_owned()
        };
        let hammer =
            Hammer::new(&gateway.proxy(Way::BaseUrl, "http://localhost"), CONNECTIONS, request)
                .await;
        all.push((name, gateway, hammer, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (_, gateway, hammer, cpu) in &mut all {
            cpu.push(hammer.cpu_per_call(gateway.pid(), Until::Calls(10_000)).await);
        }
    }
    for (name, gateway, _, cpu) in &all {
        let added: Vec<_> =
            all[0].3.iter().zip(cpu).map(|(off, on)| 100.0 * (on / off - 1.0)).collect();
        report.case(name);
        report.rounds("CPU per call", cpu, "µs", None);
        report.note("CPU added", median(&added), "%");
        report.note(
            "Spans dropped",
            gateway.metrics().await.sum("outpace_spans_dropped_total", &[]),
            "",
        );
    }
}
