//! The old process's side of a take-over, until the new one serves.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use outpace_clock::Clock;
use tokio::net::UnixListener;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::timeout;

use super::link::{self, Link, Step, VERSION};
use crate::cli::run::ports::Ports;
use crate::entry::Entry;
use crate::proxy::Gateway;
use crate::proxy::successor::Greeting;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new process may take over its checks, which read all of `state.db`.
const READY_TIMEOUT: Duration = Duration::from_secs(60);
/// Every call that an old process passes on holds a buffer of this size.
const BUFFER_BYTES: usize = 1024;

/// Serves the requests that an older process passes on, and sends each new process to `successors`
/// with its version. It never returns.
pub async fn accept(
    mut listener: UnixListener,
    entry: Arc<Entry>,
    successors: UnboundedSender<(Link, u32)>,
) {
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        if !socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
            continue;
        }
        let (own_entry, successors) = (entry.clone(), successors.clone());
        entry.connections.spawn(async move {
            let mut link = Link::with_capacity(BUFFER_BYTES, socket);
            match timeout(GREETING_TIMEOUT, link::receive(&mut link)).await {
                Ok(Ok(Greeting::TakeOver { version })) => drop(successors.send((link, version))),
                Ok(Ok(Greeting::Request(request))) => own_entry.serve_passed(link, request).await,
                _ => {}
            }
        });
    }
}

/// Gives a new process the ports. Returns whether it is ready to take the state too.
pub async fn offer(link: &mut Link, version: u32, ports: &Ports, gateway: &Gateway) -> bool {
    let (Some((socket, _)), Clock::System(clock)) = (&ports.socket, &gateway.clock) else {
        return false;
    };
    let (listen, admin, booted_at) =
        (ports.proxy.configured, ports.admin.configured, clock.booted_at());
    let answer = match gateway.admission.store().trouble() {
        _ if version != VERSION => Step::Refused("it is of a release that cannot hand over to this one. Stop it, and then start this one".into()),
        Some(trouble) => Step::Refused(format!("it could not store its budgets for this one: {trouble}")),
        None => Step::Offer { listen, admin, booted_at },
    };
    let exchange = async {
        let sockets = [ports.proxy.listener.as_fd(), ports.admin.listener.as_fd(), socket.as_fd()];
        link::send_sockets(link.get_ref(), &sockets).await?;
        link::send(link, &answer).await?;
        link::receive(link).await
    };
    let is_ready = matches!(timeout(READY_TIMEOUT, exchange).await, Ok(Ok(Step::Ready)));
    if !is_ready {
        tracing::warn!("a new process did not take over; its own log says why");
    }
    is_ready
}

/// Says that the state is closed. Returns whether the new process has opened it, and serves.
pub async fn await_start(link: &mut Link) -> bool {
    let exchange = async {
        link::send(link, &Step::Released).await?;
        link::receive(link).await
    };
    let has_started = matches!(exchange.await, Ok(Step::Serving));
    if has_started && let Err(error) = tell_systemd(link) {
        tracing::error!(%error, "systemd was not told of the new process");
    }
    has_started
}

/// Otherwise systemd would end the whole service when this process exits.
fn tell_systemd(link: &Link) -> io::Result<()> {
    let (address, pid) = (std::env::var_os("NOTIFY_SOCKET"), link.get_ref().peer_cred()?.pid());
    let Some((address, pid)) = address.zip(pid) else { return Ok(()) };
    UnixDatagram::unbound()?.send_to(format!("MAINPID={pid}").as_bytes(), address).map(drop)
}
