//! One overload on the mock API, three times: directly, through a gateway that has the limit typed,
//! and through one that must find it.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use http::header::HOST;
use http::{HeaderMap, Request, StatusCode};
use outpace_core::policy::{SuggestedLimit, Suggestion};
use serde::Serialize;

use super::api::{self, CallCounts, MockApi};
use super::gateway::GatewayProcess;
use super::load::Job;
use crate::cli::endpoint::Endpoint;
use crate::cli::fetch::fetch;
use crate::cli::output::{print, print_json};

/// The calls that the API allows in any second.
const LIMIT: usize = 20;
const API: api::Args =
    api::Args { port: 0, limit: LIMIT, per: Duration::from_secs(1), state_limit: false };
const CALLS: u32 = 120;
const CALLS_A_SECOND: u32 = 100;

#[derive(Serialize)]
struct JobResult {
    #[serde(flatten)]
    api: CallCounts,
    failed_for_callers: usize,
    seconds: f64,
}

#[derive(Serialize)]
struct Results {
    direct: JobResult,
    through_gateway: JobResult,
    learning: JobResult,
    found: Vec<SuggestedLimit>,
}

pub async fn run(as_json: bool) -> anyhow::Result<()> {
    // Catch Ctrl-C and return, so that the gateway is stopped and its folder is removed.
    let results = tokio::select! {
        results = run_each_way() => results?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    };
    if as_json { print_json(&results) } else { print(table(&results)) }?;
    let failed = results.through_gateway.failed_for_callers + results.learning.failed_for_callers;
    ensure!(failed == 0, "some calls through the gateway failed");
    Ok(())
}

async fn run_each_way() -> anyhow::Result<Results> {
    eprintln!(
        "A mock API on this machine allows {LIMIT} calls in any second, and does not say so."
    );
    eprintln!("A job sends it {CALLS} calls, at {CALLS_A_SECOND} a second.\n");

    eprintln!("1. Directly:");
    let api = MockApi::start(API).await?;
    let direct = overload(&api, api.address).await?;

    let typed = format!(
        "limits:
      second: {{ rate: {LIMIT}, per: 1s }}
    margin: 10s            # the mock shares this machine, so it may count late
    latency_credit: false  # or answer unevenly"
    );
    let (through_gateway, _) = through("2. With the limit typed", &typed).await?;

    let learn = "learn: true
    retry: { attempts: 10, budget: 100% }  # a call that is throttled goes again
    queue: { max_wait: 1m }";
    let (learning, found) = through("3. With no limit typed", learn).await?;
    Ok(Results { direct, through_gateway, learning, found })
}

/// Runs the job through a gateway whose provider has `keys`. Also returns the limits that it found.
async fn through(title: &str, keys: &str) -> anyhow::Result<(JobResult, Vec<SuggestedLimit>)> {
    let api = MockApi::start(API).await?;
    let provider = format!("providers:\n  demo:\n    hosts: [\"{}\"]\n    {keys}\n", api.address);
    let gateway = GatewayProcess::start(&provider).await?;
    eprintln!(
        "\n{title}, and HTTP_PROXY=http://{}, where Outpace runs this policy:\n",
        gateway.address
    );
    for line in provider.lines() {
        eprintln!("     {line}");
    }
    eprintln!();
    let result = overload(&api, gateway.address).await?;
    let admin = gateway.admin.to_string();
    let request = Request::get("/v1/suggestion").header("host", &admin).body(Default::default())?;
    let suggestion: Suggestion =
        serde_json::from_slice(fetch(&Endpoint::local(gateway.admin)?, request).await?.body())?;
    Ok((result, suggestion.limits))
}

/// Sends the job's calls for `api` to `peer`, which is the API itself or a proxy.
async fn overload(api: &MockApi, peer: SocketAddr) -> anyhow::Result<JobResult> {
    let job = Job {
        target: format!("http://{}/orders/", api.address),
        headers: HeaderMap::from_iter([(HOST, api.address.to_string().parse()?)]),
        calls: CALLS,
        rate: CALLS_A_SECOND,
    };
    let (start, mut calls) = (Instant::now(), job.send_to(&Endpoint::local(peer)?)?);
    let mut successes = Vec::new();
    while let Some(reply) = calls.join_next().await {
        successes.push(reply?.is_ok_and(|status| status == StatusCode::OK));
        show_progress(&successes);
    }
    Ok(JobResult {
        api: api.counts(),
        failed_for_callers: successes.iter().filter(|served| !**served).count(),
        seconds: start.elapsed().as_secs_f64(),
    })
}

/// Redraws a bar on a terminal. Anywhere else, prints a line for each `LIMIT` calls.
fn show_progress(successes: &[bool]) {
    const CALLS_A_MARK: usize = 3;
    let served = successes.iter().filter(|served| **served).count();
    let marks =
        successes.chunks(CALLS_A_MARK).map(|calls| if calls.contains(&false) { 'x' } else { '#' });
    let (bar, width) = (marks.collect::<String>(), CALLS as usize / CALLS_A_MARK);
    let line =
        format!("   [{bar:width$}] {served:3} served, {:3} failed", successes.len() - served);
    if std::io::stderr().is_terminal() {
        eprint!("\r{line}{}", if successes.len() == CALLS as usize { "\n" } else { "" });
    } else if successes.len().is_multiple_of(LIMIT) {
        eprintln!("{line}");
    }
}

fn table(Results { direct, through_gateway, learning, found }: &Results) -> String {
    let row = |title: &str, cell: fn(&JobResult) -> String| {
        format!(
            "{title:32}{:>10}{:>14}{:>14}\n",
            cell(direct),
            cell(through_gateway),
            cell(learning)
        )
    };
    [
        format!(
            "\n{:32}{:>10}{:>14}{:>14}\n",
            "What the API counted", "directly", "limit typed", "learn: true"
        ),
        row("  calls received", |result| result.api.received.to_string()),
        row("  served", |result| result.api.served.to_string()),
        row("  rejected with 429", |result| result.api.rejected.to_string()),
        row("  most received in any second", |result| result.api.busiest_second.to_string()),
        "What the job saw\n".to_owned(),
        row("  calls that failed", |result| result.failed_for_callers.to_string()),
        row("  time taken", |result| format!("{:.1} s", result.seconds)),
        match found.first() {
            Some(limit) => format!("\nThe limit so far, {}.\n", limit.evidence),
            None => "\nThe job ended before a limit was found.\n".to_owned(),
        },
    ]
    .concat()
}
