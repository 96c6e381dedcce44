//! The demo's gateway: this same binary in a child process, started as a user would start it.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::Deserialize;
use tempfile::TempDir;

const SERVER: &str = "server: { listen: '127.0.0.1:0', admin: '127.0.0.1:0' }\n";
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it kills the process and removes its files.
pub struct GatewayProcess {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    _process: KillOnDrop,
    _dir: TempDir,
}

struct KillOnDrop(Child);

/// The log line that gives the ports.
#[derive(Deserialize)]
struct Listening {
    listen: SocketAddr,
    admin: SocketAddr,
}

impl GatewayProcess {
    pub async fn start(providers: &str) -> anyhow::Result<GatewayProcess> {
        let dir =
            TempDir::with_prefix("outpace-demo-").context("cannot make a temporary folder")?;
        let (policy, log) = (dir.path().join("outpace.yaml"), dir.path().join("gateway.log"));
        fs::write(&policy, format!("{SERVER}{providers}"))?;
        let child = Command::new(std::env::current_exe()?)
            .args(["run", "--log-format", "json", "--log-level", "info", "--config"])
            .arg(policy)
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .spawn();
        let mut process = KillOnDrop(child.context("cannot start the gateway")?);

        let start = Instant::now();
        loop {
            let running = process.0.try_wait()?.is_none() && start.elapsed() < START_TIMEOUT;
            let log = fs::read_to_string(&log)?;
            ensure!(running, "the gateway did not start:\n{log}");
            if let Some(Listening { listen, admin }) =
                log.lines().find_map(|line| serde_json::from_str(line).ok())
            {
                return Ok(GatewayProcess { address: listen, admin, _process: process, _dir: dir });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
