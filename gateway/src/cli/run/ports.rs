//! What the gateway listens on: its two ports, and the private socket for a take-over.

use std::fs::{self, File, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::Context;
use outpace_core::policy::Server;
use tokio::net::TcpSocket;

use crate::cli::files::PRIVATE;

const LISTEN_BACKLOG: u32 = 8192;
const SOCKET: &str = "take-over.sock";
const PID_FILE: &str = "outpace.pid";

pub struct Ports {
    pub proxy: Port,
    pub admin: Port,
    /// `None` where no take-over is possible.
    pub socket: Option<(UnixListener, StateDir)>,
}

pub struct Port {
    /// As the policy gives it, which may be with port 0.
    pub configured: SocketAddr,
    pub address: SocketAddr,
    pub listener: TcpListener,
}

/// An open `state_dir`.
pub struct StateDir {
    path: PathBuf,
    folder: File,
}

impl Ports {
    /// Keeps those of the old process's ports that `server` still names.
    pub fn open(server: &Server, offered: Option<Ports>) -> anyhow::Result<Ports> {
        let (mut ports, socket) = match offered {
            Some(Ports { proxy, admin, socket }) => (vec![proxy, admin], socket),
            None => (Vec::new(), None),
        };
        let mut open = |configured, key| match ports
            .iter()
            .position(|it| [it.configured, it.address].contains(&configured))
        {
            Some(index) => Ok(Port { configured, ..ports.remove(index) }),
            None => bind(configured)
                .and_then(|listener| Port::new(configured, listener))
                .with_context(|| format!("cannot listen on {configured} (server.{key})")),
        };
        Ok(Ports {
            proxy: open(server.listen, "listen")?,
            admin: open(server.admin, "admin")?,
            socket,
        })
    }

    /// Only for the process that has the lock on `state_dir`, since it replaces any earlier socket.
    pub fn open_socket(&mut self, server: &Server) {
        if self.socket.is_some() || server.store.is_some() {
            return;
        }
        let open = || {
            let folder = StateDir::open(&server.state_dir)?;
            let _ = fs::remove_file(folder.socket());
            let listener = UnixListener::bind(folder.socket())?;
            fs::set_permissions(folder.socket(), Permissions::from_mode(PRIVATE))?;
            listener.set_nonblocking(true)?;
            io::Result::Ok((listener, folder))
        };
        self.socket = open().inspect_err(|error| tracing::warn!(%error, "cannot make {SOCKET} in state_dir, so --take-over will not work")).ok();
    }

    /// Says that this process now serves: in the log, and in a file for the service's reload script.
    pub fn announce(&self, revision: &str) {
        if let Some((_, folder)) = &self.socket {
            let _ = fs::write(folder.path.join(PID_FILE), format!("{}\n", std::process::id()));
        }
        let (listen, admin) = (self.proxy.address, self.admin.address);
        tracing::info!(%listen, %admin, %revision, version = env!("CARGO_PKG_VERSION"), "listening");
    }

    /// For a stop that no other process takes over from.
    pub fn close(self) {
        if let Some((_, folder)) = self.socket {
            for name in [SOCKET, PID_FILE] {
                let _ = fs::remove_file(folder.path.join(name));
            }
        }
    }
}

impl Port {
    pub fn new(configured: SocketAddr, listener: TcpListener) -> io::Result<Port> {
        Ok(Port { configured, address: listener.local_addr()?, listener })
    }

    /// The port stays open, with its waiting connections, when this is dropped.
    pub fn share(&self) -> io::Result<tokio::net::TcpListener> {
        tokio::net::TcpListener::from_std(self.listener.try_clone()?)
    }
}

impl StateDir {
    pub fn open(path: &Path) -> io::Result<StateDir> {
        Ok(StateDir { path: path.into(), folder: File::open(path)? })
    }

    /// A socket's path may have only 107 bytes, so on Linux this goes through the open folder. It is
    /// valid for as long as `self` is.
    pub fn socket(&self) -> PathBuf {
        match cfg!(target_os = "linux") {
            true => format!("/proc/self/fd/{}/{SOCKET}", self.folder.as_raw_fd()).into(),
            false => self.path.join(SOCKET),
        }
    }

    pub fn try_clone(&self) -> io::Result<StateDir> {
        Ok(StateDir { path: self.path.clone(), folder: self.folder.try_clone()? })
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Keepalive finds a caller that has vanished without closing its connection, even in a tunnel.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)?.into_std()
}
