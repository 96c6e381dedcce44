//! Another server, as a child process on a free loopback port.

use std::fs::{self, File, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::{Program, eventually, with_timeout};

/// Killed when dropped.
pub struct Daemon {
    pub address: SocketAddr,
    process: Child,
    _dir: TempDir,
}

/// Where a server is to listen and keep its files.
pub struct Site<'a> {
    pub address: SocketAddr,
    pub dir: &'a Path,
    pub config: PathBuf,
}

/// Also finds a program that only root has on its `PATH`.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
    command.env("PATH", path).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// The first line that `command` prints, or `None` if it is not installed.
pub async fn first_line(command: &mut Command) -> Option<String> {
    let output = command.output().await.ok()?;
    let text = [output.stdout, output.stderr].concat();
    String::from_utf8_lossy(&text).trim().lines().next().map(str::to_owned)
}

/// An nginx configuration around the directives of its `http` block.
pub fn nginx(command: &mut Command, site: &Site<'_>, http: &str) -> String {
    command.args(["-e", "stderr", "-p"]).arg(site.dir).arg("-c").arg(&site.config);
    format!(
        "daemon off; master_process off; pid pid; error_log stderr crit;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; client_body_temp_path body; proxy_temp_path proxy;
            fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
            {http}
        }}"
    )
}

impl Daemon {
    /// `configure` adds the command's arguments, and gives the text of its configuration file.
    pub async fn start(
        mut command: Command,
        configure: impl FnOnce(&mut Command, &Site<'_>) -> String,
    ) -> Daemon {
        let dir = TempDir::with_prefix("outpace-server-").expect("a folder");
        // Started as root, most servers carry on as another user.
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).expect("our own folder");
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let address = free.expect("a free port");
        let site = Site { address, dir: dir.path(), config: dir.path().join("conf.yaml") };
        fs::write(&site.config, configure(&mut command, &site)).expect("a writable folder");
        let log = dir.path().join("log");
        let output = File::create(&log).expect("a writable folder");
        command.stdout(output.try_clone().expect("a log")).stderr(output);
        let mut process = command.spawn().expect("an installed server");
        eventually("a server to listen", async || {
            let ended = process.try_wait().expect("a child");
            assert!(ended.is_none(), "{}", fs::read_to_string(&log).unwrap_or_default());
            TcpStream::connect(address).await.is_ok()
        })
        .await;
        Daemon { address, process, _dir: dir }
    }

    pub fn pid(&self) -> u32 {
        self.process.id().expect("a running server")
    }

    /// SIGTERM, so that it takes its workers along.
    pub async fn stop(self) {
        self.stop_with("TERM").await
    }

    pub async fn stop_with(mut self, signal: &str) {
        Program::new("sh")
            .args(["-c", &format!("kill -s {signal} {}", self.pid())])
            .run()
            .await
            .assert_ok();
        with_timeout("a server to exit", self.process.wait()).await.expect("a child");
    }
}
