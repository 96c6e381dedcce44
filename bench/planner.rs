//! The planner's predicted duration of a short job, against the same job through a real gateway.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use outpace_testkit::{Mock, MockReply, Policy, Setup, Way, Wire, millis};

use crate::report::{Report, Target};

const PAGE_SIZE: usize = 25;
const LATENCY: Duration = millis(200);

pub async fn run(report: &mut Report) {
    report.case("bound by a rate");
    measure(report, "second: { rate: 20, per: 1s }", 250, 8).await;
    report.case("bound by two windows");
    measure(report, "second: { rate: 30, per: 1s }, longer: { rate: 90, per: 5s }", 250, 16).await;
    report.case("bound by concurrency");
    measure(report, "parallel: { concurrency: 4 }", 200, 16).await;
    report.case("bound by its workers");
    measure(report, "second: { rate: 100, per: 1s }", 150, 3).await;
}

/// The job reads its records page by page, then writes each.
async fn measure(report: &mut Report, limits: &str, records: usize, workers: usize) {
    let mock = Mock::start(Wire::TlsH1, |_| async {
        tokio::time::sleep(LATENCY).await;
        MockReply::ok("")
    })
    .await;
    let demand = format!(
        "tasks: {{ job: {{ provider: api, workers: {workers}, duration: {LATENCY:?}, \
         steps: [{{ records: {records}, page_size: {PAGE_SIZE} }}, {{ records: {records} }}] }} }}"
    );
    let policy = Policy::api(&mock, &format!("limits: {{ {limits} }}"));
    let gateway = Setup::new(&policy).file("demand.yaml", demand).start().await;
    let plan = gateway.command(&["plan", "demand.yaml", "--json"]).run().await.assert_ok().json();
    let figure = |name: &str| plan["tasks"]["job"][name].as_f64().expect("a number");

    let (client, began) = (gateway.client(Way::BaseUrl, &mock), Instant::now());
    for page in 0..records.div_ceil(PAGE_SIZE) {
        client.get(&format!("/records?page={page}")).await.assert_ok();
    }
    let write = async |_| drop(client.post("/records", "{}").await.assert_ok());
    stream::iter(0..records).for_each_concurrent(workers, write).await;
    let (real, predicted) = (began.elapsed().as_secs_f64(), figure("run_seconds"));

    let received = mock.count() as f64;
    report.check("calls received", received, "", Target::Exactly(figure("calls_per_run")));
    report.note("predicted", predicted, "s");
    report.note("real", real, "s");
    report.check("error", (predicted / real - 1.0).abs() * 100.0, "%", Target::Under(5.0));
}
