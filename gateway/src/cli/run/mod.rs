//! `outpace run`: builds and starts the parts of the gateway, and stops them in order.

mod names;
mod pauses;
mod reload;
mod state;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join;
use outpace_clock::Clock;
use outpace_core::policy::{self, Policy};
use pingora_timeout::fast_timeout::set_fast_timeout_to_tokio_threshold;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::level_filters::LevelFilter;

use self::reload::Reloader;
use self::state::StoredState;
use super::policy_file::PolicyFile;
use crate::admin::Admin;
use crate::cache::Caches;
use crate::deferred::{Deferred, Sender};
use crate::dial::Dialer;
use crate::entry::{Entry, PortTls};
use crate::proxy::Gateway;
use crate::telemetry::{AccessLog, LogFormat, start_logs};

pub use self::names::restore_from_state_dir;
pub use self::state::make_ca;

const LISTEN_BACKLOG: u32 = 8192;
/// When `server.drain` has passed, calls that still wait are refused. This is how long those
/// refusals may take to reach their callers.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(250);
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
    /// error, warn, info or debug
    #[arg(long, default_value = "info", env = "OUTPACE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: LevelFilter,
    /// Append a line of JSON for each call to this file, or with - to standard output
    #[arg(long, env = "OUTPACE_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,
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
    let result = runtime.block_on(serve(args, policy, reloader));
    // This drops the calls that are left, and each goes into the access log and the history.
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    let gateway = result?;
    if let Some(access_log) = &gateway.access_log {
        access_log.flush();
    }
    if let Some(tracer) = &gateway.tracer {
        tracer.flush();
    }
    if let Some(history) = &gateway.history
        && !tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()?
            .block_on(history.flush())
    {
        tracing::error!("the usage of the last calls was not stored");
    }
    Ok(())
}

async fn serve(args: Args, mut policy: Policy, reloader: Reloader) -> anyhow::Result<Arc<Gateway>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;
    // With a handler for SIGXFSZ, a write past `ulimit -f` fails as on a full disk. Without one, it
    // would end the process.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let server = &policy.server;
    let (port, admin_port) = (bind(server.listen, "listen")?, bind(server.admin, "admin")?);
    let (listen, admin) = (port.local_addr()?, admin_port.local_addr()?);
    let tls = server.tls.clone().map(PortTls::load).transpose()?;
    let dialer = Dialer::new(server.upstream_ca.as_deref(), vec![listen, admin])?;
    let access_log = args.access_log.as_deref().map(|path| {
        AccessLog::open(path)
            .with_context(|| format!("cannot open the access log {}", path.display()))
    });
    let access_log = access_log.transpose()?;
    let clock = Clock::system();
    let StoredState { store, call_store, keys, authority, names, lacks_names } =
        StoredState::open(&mut policy, clock.clone()).await?;
    let cache = match Caches::open(&policy.server, &keys, &store).await {
        Ok(cache) => cache,
        // Close the store cleanly, or the next start would take this failure for a crash.
        Err(error) => return store.close().await.map_err(Into::into).and(Err(error)),
    };
    let revision = policy.revision.clone();
    let deferred = Arc::new(Deferred::new(call_store, store.clone(), &keys));
    let gateway = Gateway::new(policy, clock, keys, store.clone(), cache, dialer, access_log)?;
    pauses::warn_of_ineffective(&gateway).await;
    let sender = Sender::start(gateway.clone(), deferred.clone());

    let (stop, stopping) = watch::channel(false);
    let ca_pem = authority.as_ref().map(|authority| authority.certificate_pem.clone());
    let admin_server = Admin::new(gateway.clone(), deferred.clone(), ca_pem, stopping.clone());
    tokio::spawn(admin_server.serve(admin_port, tls.as_ref().map(PortTls::acceptor)));
    let acceptor = tls.as_ref().map(PortTls::acceptor);
    tokio::spawn(reload::watch_certificate(tls));
    let entry = Entry {
        gateway: gateway.clone(),
        deferred: deferred.clone(),
        authority,
        acceptor,
        stopping,
    };
    let mut entry = tokio::spawn(entry.serve(port));
    tokio::spawn(release_memory());
    tokio::spawn(reloader.watch(gateway.clone(), (names, lacks_names), hangup));
    tracing::info!(%listen, %admin, %revision, version = env!("CARGO_PKG_VERSION"), "listening");

    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    stop_signal().await;
    stop.send_replace(true);
    let drain = gateway.policy().server.drain;
    tracing::info!(seconds = drain.as_secs_f64(), "draining");
    let drained = tokio::select! {
        drained = timeout(drain, join(&mut entry, sender.drain())) => drained.is_ok(),
        () = stop_signal() => false,
    };
    gateway.close();
    if !drained {
        tracing::warn!("calls that are still in flight are cut off");
        if !entry.is_finished() {
            let _ = timeout(REFUSAL_TIMEOUT, entry).await;
        }
    }
    if let Some(access_log) = &gateway.access_log {
        access_log.flush();
    }
    drop(sender);
    gateway.cache.close().await;
    let calls_closed = deferred.calls.close().await;
    store.close().await.and(calls_closed)?;
    tracing::info!("stopped");
    Ok(gateway)
}

/// Returns free memory to the system. The allocator does so only while it is in use, so an idle
/// gateway would otherwise stay at its peak size.
async fn release_memory() {
    loop {
        tokio::time::sleep(RELEASE_MEMORY_EVERY).await;
        mimalloc::collect(true);
    }
}

fn bind(address: SocketAddr, key: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Keepalive finds a caller that has vanished without closing its connection, even in a
        // tunnel.
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address} (server.{key})"))
}
