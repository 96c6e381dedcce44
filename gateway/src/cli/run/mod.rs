//! `outpace run`: starts the gateway, and runs it until it is stopped or taken over.

mod names;
mod pauses;
mod ports;
mod reload;
mod running;
mod state;
mod take_over;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use outpace_clock::Clock;
use outpace_core::policy::{self, Policy};
use outpace_store::Opening;
use pingora_timeout::fast_timeout::set_fast_timeout_to_tokio_threshold;
use tokio::net::UnixStream;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;

use self::ports::Ports;
use self::reload::Reloader;
use self::running::{Process, Running};
use self::state::StoredState;
use self::take_over::{Link, Predecessor};
use super::policy_file::PolicyFile;
use crate::entry::PortTls;
use crate::proxy::Gateway;
use crate::telemetry::{LogFormat, start_logs};

pub use self::names::restore_from_state_dir;
pub use self::state::make_ca;

/// How long the runtime may take to drop the calls that are left.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);
const RELEASE_MEMORY_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFile,
    /// How to write the log, which goes to standard error
    #[arg(long, value_enum, default_value = "text", env = "OUTPACE_LOG_FORMAT")]
    log_format: LogFormat,
    /// How much to log: error, warn, info or debug
    #[arg(long, default_value = "info", env = "OUTPACE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: LevelFilter,
    /// Append a line of JSON for each call to this file, or with - to standard output
    #[arg(long, env = "OUTPACE_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,
    /// Replace the gateway that runs on the same state_dir, without failing a call
    #[arg(long)]
    take_over: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    start_logs(args.log_format, args.log_level);
    let reloader = Reloader::new(args.policy.path());
    let policy = policy::load(args.policy.path())?;
    policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // Each call that waits holds a descriptor, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    // Pingora's own timers need a thread that wakes every 10 ms, and each stays in memory until it
    // is due, long after its call has ended. This makes Pingora use Tokio's timers for every
    // timeout of a second or more.
    set_fast_timeout_to_tokio_threshold(Some(Duration::ZERO));
    let mut runtime = match policy.server.threads {
        Some(1) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    if let Some(threads) = policy.server.threads {
        runtime.worker_threads(threads);
    }
    let runtime = runtime.enable_all().build().context("cannot start the gateway's threads")?;

    let mut started = Vec::new();
    let result = runtime.block_on(serve(args, policy, reloader, &mut started));
    // This drops the calls that are left, and each goes into the access log and the history.
    let gateways: Vec<_> = started.iter().filter_map(Weak::upgrade).collect();
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    gateways.iter().for_each(|gateway| runtime.block_on(running::flush(gateway)));
    result.map(drop)
}

/// Notes in `started` each gateway that it starts. There is a second one only if a take-over fails.
async fn serve(
    args: Args,
    mut policy: Policy,
    reloader: Reloader,
    started: &mut Vec<Weak<Gateway>>,
) -> anyhow::Result<Arc<Gateway>> {
    let mut stop =
        StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    // Without a handler, either would end the process. With one for SIGXFSZ, a write past `ulimit -f`
    // fails as on a full disk.
    let _ignored = [signal(SignalKind::hangup())?, signal(SignalKind::from_raw(libc::SIGXFSZ))?];

    let server = policy.server.clone();
    let (predecessor, offered) = match args.take_over {
        true => Predecessor::find(&server).await?.unzip(),
        false => (None, None),
    };
    let mut ports = Ports::open(&server, offered)?;
    let tls = server.tls.clone().map(PortTls::load).transpose()?;
    let process = Process {
        clock: predecessor.as_ref().map_or_else(Clock::system, Predecessor::clock),
        acceptor: tls.as_ref().map(PortTls::acceptor),
        access_log: args.access_log,
        reloader,
    };
    let prepared = process.prepare(&server, &ports)?;
    let link = match predecessor {
        Some(predecessor) => {
            StoredState::check(&server).await?;
            predecessor.ask_for_state().await?
        }
        None => None,
    };
    let opening = if link.is_some() { Opening::TakeOver } else { Opening::Start };
    let state = StoredState::open(&mut policy, opening, process.clock.clone()).await?;
    ports.open_socket(&server);
    let mut running =
        Running::start(&process, prepared, Arc::new(policy), state, &ports, link).await?;
    tokio::spawn(reload::watch_certificate(tls));
    tokio::spawn(release_memory());
    ports.announce(&running.gateway.policy().revision);

    loop {
        let gateway = running.gateway.clone();
        started.push(Arc::downgrade(&gateway));
        let mut link = tokio::select! {
            () = stop.next() => break,
            link = running.next_successor(&ports) => link,
        };
        let changes = running.hand_over().await?;
        let has_started = tokio::select! {
            has_started = take_over::await_start(&mut link) => has_started,
            () = stop.next() => true,
        };
        if has_started {
            drop(ports);
            let second_signal = async {
                stop.next().await;
                stop.next().await;
            };
            return running.finish_calls(link, changes, second_signal).await.map(|()| gateway);
        }
        // The stores have been closed, so this process goes on by taking over from itself.
        tracing::error!("the new process did not start, so this one goes on");
        let (policy, (ours, theirs)) = (gateway.policy(), UnixStream::pair()?);
        tokio::spawn(running.retire(Link::new(ours), changes));
        let prepared = process.prepare(&server, &ports)?;
        let state = StoredState::reopen(&policy, process.clock.clone()).await?;
        running =
            Running::start(&process, prepared, policy, state, &ports, Some(Link::new(theirs)))
                .await?;
    }
    ports.close();
    let gateway = running.gateway.clone();
    running.stop(stop.next()).await.map(|()| gateway)
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Returns free memory to the system. The allocator does so only while it is in use, so an idle
/// gateway would otherwise stay at its peak size.
async fn release_memory() {
    loop {
        tokio::time::sleep(RELEASE_MEMORY_EVERY).await;
        mimalloc::collect(true);
    }
}
