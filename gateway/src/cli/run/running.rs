//! The parts of a running gateway, and the order in which they start and stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::FutureExt;
use futures_util::future::join;
use outpace_clock::Clock;
use outpace_core::policy::{Policy, Server};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::pauses;
use super::ports::{Ports, StateDir};
use super::reload::Reloader;
use super::state::{LocalStores, StoredState};
use super::take_over::changes::{Change, Follower, Outbox, Unsent};
use super::take_over::{self, Link};
use crate::admin::Admin;
use crate::deferred::{Deferred, Sender};
use crate::dial::Dialer;
use crate::entry::Entry;
use crate::proxy::{Gateway, Successor};
use crate::telemetry::AccessLog;

/// When `server.drain` has passed, calls that still wait are refused. This is how long those
/// refusals may take to reach their callers.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a take-over waits for the requests on the admin port, some of which need the state.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long idle connections stay open after a take-over. Closing one could fail a request that is
/// just being sent. A caller that uses its connection in this time is told in the reply to open another.
const IDLE_GRACE: Duration = Duration::from_secs(5);

/// What stays the same when a process goes on after a failed take-over.
pub struct Process {
    pub clock: Clock,
    pub acceptor: Option<TlsAcceptor>,
    pub access_log: Option<PathBuf>,
    pub reloader: Reloader,
}

/// The parts that need no state, and whose making can fail.
pub struct Prepared {
    dialer: Dialer,
    access_log: Option<AccessLog>,
}

pub struct Running {
    pub gateway: Arc<Gateway>,
    deferred: Arc<Deferred>,
    /// `None` with a shared store.
    stores: Option<LocalStores>,
    /// Keeps the path of the private socket valid.
    state_dir: Option<StateDir>,
    sender: Sender,
    may_send_deferred: CancellationToken,
    /// Callers' connections, the accepting of them, and the link from an older process.
    connections: TaskTracker,
    port_closed: CancellationToken,
    stopping: watch::Sender<bool>,
    admin: (JoinHandle<()>, CancellationToken),
    /// The reloading of the policy.
    tasks: JoinSet<()>,
    successors: mpsc::UnboundedReceiver<(Link, u32)>,
}

impl Process {
    pub fn prepare(&self, server: &Server, ports: &Ports) -> anyhow::Result<Prepared> {
        let dialer = Dialer::new(
            server.upstream_ca.as_deref(),
            vec![ports.proxy.address, ports.admin.address],
        )?;
        let access_log = self.access_log.as_deref().map(|path| {
            AccessLog::open(path)
                .with_context(|| format!("cannot open the access log {}", path.display()))
        });
        Ok(Prepared { dialer, access_log: access_log.transpose()? })
    }
}

impl Running {
    /// `predecessor` leads to the process that has released `state`.
    pub async fn start(
        process: &Process,
        Prepared { dialer, access_log }: Prepared,
        policy: Arc<Policy>,
        state: StoredState,
        ports: &Ports,
        predecessor: Option<Link>,
    ) -> anyhow::Result<Running> {
        let StoredState { store, call_store, local, cache, keys, authority, names, lacks_names } =
            state;
        let (port, admin_port, hangup) =
            (ports.proxy.share()?, ports.admin.share()?, signal(SignalKind::hangup())?);
        let socket = ports.socket.as_ref().map(|(listener, folder)| {
            anyhow::Ok((UnixListener::from_std(listener.try_clone()?)?, folder.try_clone()?))
        });
        let (socket, state_dir) = socket.transpose()?.unzip();
        let deferred = Arc::new(Deferred::new(call_store, store.clone(), &keys));
        let gateway =
            Gateway::new(policy, process.clock.clone(), keys, store, cache, dialer, access_log)?;
        pauses::warn_of_ineffective(&gateway).await;

        let (connections, may_send_deferred) = (TaskTracker::new(), CancellationToken::new());
        match predecessor.zip(local.clone()) {
            Some((mut link, stores)) => {
                take_over::say_serving(&mut link).await;
                let (gateway, deferred, may_send_deferred) =
                    (gateway.clone(), deferred.clone(), may_send_deferred.clone());
                connections
                    .spawn(Follower { gateway, deferred, stores, may_send_deferred }.follow(link));
            }
            None => may_send_deferred.cancel(),
        }
        let sender = Sender::start(gateway.clone(), deferred.clone(), may_send_deferred.clone());
        let (stopping, admin_closed, port_closed) =
            (watch::Sender::new(false), CancellationToken::new(), CancellationToken::new());
        let ca_pem = authority.as_ref().map(|authority| authority.certificate_pem.clone());
        let admin = Admin::new(gateway.clone(), deferred.clone(), ca_pem, stopping.subscribe());
        let admin =
            tokio::spawn(admin.serve(admin_port, process.acceptor.clone(), admin_closed.clone()));
        let entry = Arc::new(Entry {
            gateway: gateway.clone(),
            deferred: deferred.clone(),
            authority,
            acceptor: process.acceptor.clone(),
            stopping: stopping.subscribe(),
            connections: connections.clone(),
            accepted: TaskTracker::new(),
        });
        connections.spawn(entry.clone().serve(port, port_closed.clone()));
        let (found, successors) = mpsc::unbounded_channel();
        if let Some(socket) = socket {
            connections.spawn(
                port_closed
                    .clone()
                    .run_until_cancelled_owned(take_over::accept(socket, entry, found)),
            );
        }
        connections.close();
        let mut tasks = JoinSet::new();
        tasks.spawn(process.reloader.clone().watch(gateway.clone(), (names, lacks_names), hangup));
        Ok(Running {
            gateway,
            deferred,
            stores: local,
            state_dir,
            sender,
            may_send_deferred,
            connections,
            port_closed,
            stopping,
            admin: (admin, admin_closed),
            tasks,
            successors,
        })
    }

    /// An ordinary stop. The calls in flight get `server.drain`, or until `cut_short`.
    pub async fn stop(mut self, cut_short: impl Future<Output = ()>) -> anyhow::Result<()> {
        self.port_closed.cancel();
        self.stopping.send_replace(true);
        self.successors.close();
        self.drain(join(self.connections.wait(), self.sender.drain()).map(drop), cut_short).await;
        if let Some(access_log) = &self.gateway.access_log {
            access_log.flush();
        }
        drop(self.sender);
        self.gateway.cache.close().await;
        let calls_closed = self.deferred.calls.close().await;
        self.gateway.admission.store().close().await.and(calls_closed)?;
        tracing::info!("stopped");
        Ok(())
    }

    /// Waits for a new process that is ready to take over.
    pub async fn next_successor(&mut self, ports: &Ports) -> Link {
        while let Some((mut link, version)) = self.successors.recv().await {
            if take_over::offer(&mut link, version, ports, &self.gateway).await {
                return link;
            }
        }
        std::future::pending().await
    }

    /// Stops accepting and admitting, and closes the state.
    pub async fn hand_over(&mut self) -> anyhow::Result<(Outbox, Unsent)> {
        let (stores, state_dir) = self
            .stores
            .as_ref()
            .zip(self.state_dir.as_ref())
            .context("a shared store cannot be handed over")?;
        tracing::info!("handing over to a new process");
        self.admin.1.cancel();
        let _ = timeout(ADMIN_TIMEOUT, &mut self.admin.0).await;
        self.tasks.shutdown().await;
        self.port_closed.cancel();
        // Any other new process that waits here then asks again, and the next process answers it.
        self.successors = mpsc::unbounded_channel().1;
        self.sender.hand_over();
        self.gateway.successor.get_or_init(|| Successor {
            socket: state_dir.socket(),
            given_up: CancellationToken::new(),
        });
        self.gateway.admission.replan();
        Ok(Outbox::replace_state(&self.gateway, &self.deferred, stores).await)
    }

    /// After a take-over. The calls in flight get `server.drain`, or until `cut_short`.
    pub async fn finish_calls(
        self,
        link: Link,
        (outbox, unsent): (Outbox, Unsent),
        cut_short: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let finish = async {
            self.drain(self.handed_over_calls(&outbox), cut_short).await;
            let _ =
                timeout(self.gateway.policy().server.drain.max(ADMIN_TIMEOUT), outbox.sync()).await;
        };
        tokio::select! {
            // Whatever starts next would not know of this process's calls, and could exceed a limit.
            () = unsent.send_to(link) => bail!("the new process has ended, so the calls of this one are cut off"),
            () = finish => tracing::info!("stopped"),
        }
        Ok(())
    }

    /// As [`Running::finish_calls`], with no limit on the time, for a process that goes on.
    pub async fn retire(self, link: Link, (outbox, unsent): (Outbox, Unsent)) {
        let finish = async {
            self.handed_over_calls(&outbox).await;
            outbox.sync().await;
        };
        tokio::select! {
            () = unsent.send_to(link) => {}
            () = finish => flush(&self.gateway).await,
        }
    }

    /// Ends when all that this gateway still has to do after a take-over has ended.
    async fn handed_over_calls(&self, outbox: &Outbox) {
        let deferred = async {
            self.sender.drain().await;
            self.may_send_deferred.cancelled().await;
            outbox.send(Change::DeferredEnded);
        };
        let live = async {
            let grace = IDLE_GRACE.min(self.gateway.policy().server.drain / 2);
            let _ = timeout(grace, self.connections.wait()).await;
            self.stopping.send_replace(true);
            self.connections.wait().await;
        };
        tokio::join!(deferred, live);
    }

    async fn drain(&self, calls: impl Future<Output = ()>, cut_short: impl Future<Output = ()>) {
        let drain = self.gateway.policy().server.drain;
        tracing::info!(seconds = drain.as_secs_f64(), "draining");
        let is_drained = tokio::select! {
            biased;
            () = calls => true,
            () = sleep(drain) => false,
            () = cut_short => false,
        };
        self.gateway.close();
        if !is_drained {
            tracing::warn!("calls that are still in flight are cut off");
            let _ = timeout(REFUSAL_TIMEOUT, self.connections.wait()).await;
        }
    }
}

/// Writes out the last log lines, spans and usage.
pub async fn flush(gateway: &Gateway) {
    if let Some(access_log) = &gateway.access_log {
        access_log.flush();
    }
    if let Some(tracer) = &gateway.tracer {
        tracer.flush();
    }
    if let Some(history) = &gateway.history
        && !history.flush().await
    {
        tracing::error!("the usage of the last calls was not stored");
    }
}
