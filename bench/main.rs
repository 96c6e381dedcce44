//! The benchmarks, which `bench/run` starts. `docs/development/benchmarks.md` gives each one's method.

mod adaptive;
mod allowance;
mod blind_tunnel;
mod cache_hits;
mod cache_memory;
mod cache_suite;
mod contest;
mod cpu;
mod credentials;
mod credit;
mod inferred;
mod inferred_long;
mod instructions;
mod intercepted;
mod stated;
mod streams;
mod take_over;
mod unknown;

mod deferred;
mod distant_store;
mod hammer;
mod hidden_consumer;
mod history;
mod load;
mod many_accounts;
mod nodes;
mod peers;
mod planner;
mod priority;
mod publish;
mod report;
mod rolling;
mod scale;
mod scrape;
mod shared_store;
mod slow_readers;
mod soak;
mod threads;
mod tracing;
mod transfer;
mod waiting;

use std::process::ExitCode;

use clap::Parser;
use futures_util::future::LocalBoxFuture;

use report::Report;

type Benchmark = (&'static str, fn(&mut Report) -> LocalBoxFuture<'_, ()>);

/// A benchmark is a module with a function `async fn run(&mut Report)`.
macro_rules! benchmarks {
    ($($name:ident,)*) => { &[$((stringify!($name), |report| Box::pin($name::run(report))),)*] };
}

const BENCHMARKS: &[Benchmark] = benchmarks! {
    allowance,
    cache_hits,
    cache_memory,
    cache_suite,
    contest,
    cpu,
    intercepted,
    streams,
    blind_tunnel,
    instructions,
    credentials,
    credit,
    history,
    tracing,
    deferred,
    scale,
    scrape,
    threads,
    hidden_consumer,
    stated,
    inferred,
    inferred_long,
    nodes,
    rolling,
    take_over,
    shared_store,
    distant_store,
    priority,
    planner,
    slow_readers,
    soak,
    transfer,
    waiting,
    many_accounts,
};

#[derive(Parser)]
#[command(bin_name = "bench/run")]
struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = BENCHMARKS.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
    names: Vec<String>,
    /// Name the benchmarks
    #[arg(long)]
    list: bool,
    /// Also write the tables and plots into docs/development/benchmarks.md
    #[arg(long)]
    publish: bool,
    /// Given by `cargo bench`, and not by `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let chosen = |name: &str| args.names.is_empty() || args.names.iter().any(|n| n == name);
    let mut reports = Vec::new();
    for (name, run) in BENCHMARKS.iter().filter(|(name, _)| chosen(name)) {
        if args.list || !args.bench {
            println!("{name}");
            continue;
        }
        let mut report = Report::new(name);
        run(&mut report).await;
        report.save()?;
        if args.publish {
            publish::publish(&report)?;
        }
        reports.push(report);
    }
    reports.iter().for_each(Report::print);
    let missed: usize = reports.iter().map(Report::missed).sum();
    if missed > 0 {
        eprintln!("\nTargets missed: {missed}");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}
