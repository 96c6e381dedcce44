//! The real gateway, as a child process in a folder of its own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Child;

use super::tls::MOCK_CA;
use super::{Client, Metrics, Mock, Policy, Program, Raw, Way, eventually, with_timeout};

const POLICY: &str = "outpace.yaml";
const LOG: &str = "gateway.log";

/// Killed when dropped. If the test is failing, its log is printed.
pub struct Gateway {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    process: Child,
    setup: Setup,
}

/// A gateway's folder, environment and flags, before it starts.
pub struct Setup {
    dir: TempDir,
    env: Vec<(String, String)>,
    args: Vec<String>,
    kept_folders: Vec<Arc<TempDir>>,
    binary: Option<String>,
}

impl Setup {
    pub fn new(policy: &Policy) -> Setup {
        let dir = TempDir::with_prefix("outpace-test-").expect("a folder");
        let setup = Setup {
            dir,
            env: Vec::new(),
            args: Vec::new(),
            kept_folders: Vec::new(),
            binary: None,
        };
        setup.file("mock-ca.pem", MOCK_CA.pem()).file(POLICY, policy.text())
    }

    /// Writes a file beside the policy, which is `outpace.yaml`.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Setup {
        fs::write(self.path(name), content).expect("a writable folder");
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Setup {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Adds to `LD_PRELOAD`.
    pub fn preload(self, library: &Path) -> Setup {
        let earlier = self.env.iter().rfind(|(name, _)| name == "LD_PRELOAD");
        let all = format!("{} {}", earlier.map_or("", |(_, all)| all), library.display());
        self.env("LD_PRELOAD", &all)
    }

    /// Keeps a folder until the gateway has gone, in whatever order a test drops things.
    pub(super) fn keeping(mut self, folder: &Arc<TempDir>) -> Setup {
        self.kept_folders.push(folder.clone());
        self
    }

    /// Another build of the gateway.
    pub fn binary(mut self, path: &str) -> Setup {
        self.binary = Some(path.into());
        self
    }

    /// More flags for `outpace run`.
    pub fn args(mut self, args: &[&str]) -> Setup {
        self.args.extend(args.iter().map(ToString::to_string));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `outpace ARGS` in this folder and environment, where it finds the policy by itself.
    pub fn command(&self, args: &[&str]) -> Program {
        let program = self
            .binary
            .as_ref()
            .map_or_else(Program::outpace, Program::new)
            .args(args)
            .dir(&self.dir);
        self.env.iter().fold(program, |program, (name, value)| program.env(name, value))
    }

    pub async fn start(self) -> Gateway {
        let (process, address, admin_address) = self.spawn(&[]).await;
        Gateway { address, admin_address, process, setup: self }
    }

    fn run(&self, args: &[&str]) -> Child {
        let log = File::options().create(true).append(true).open(self.path(LOG)).expect("a log");
        let mut run = self.command(&["run", "--log-format", "json"]).args(&self.args).args(args).0;
        run.stdout(log.try_clone().expect("a log")).stderr(log);
        run.spawn().expect("the gateway's binary")
    }

    async fn spawn(&self, args: &[&str]) -> (Child, SocketAddr, SocketAddr) {
        let (earlier, mut process) = (self.events("listening").len(), self.run(args));
        eventually("the gateway to listen", async || {
            let ended = process.try_wait().expect("a child");
            assert!(ended.is_none(), "the gateway did not start:\n{}", self.log());
            self.events("listening").len() > earlier
        })
        .await;
        let event = &self.events("listening")[earlier];
        let address = |name| serde_json::from_value(event[name].clone()).expect("an address");
        (process, address("listen"), address("admin"))
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path(LOG)).unwrap_or_default()).into_owned()
    }

    fn events(&self, message: &str) -> Vec<Value> {
        let log = self.log();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter(|event| event["message"] == message).collect()
    }
}

impl Gateway {
    pub async fn start(policy: &Policy) -> Gateway {
        Setup::new(policy).start().await
    }

    /// A gateway with one provider, `api`: see [`Policy::api`].
    pub async fn before(mock: &Mock, provider_yaml: &str) -> Gateway {
        Gateway::start(&Policy::api(mock, provider_yaml)).await
    }

    /// A base-URL client for the provider `api`.
    pub fn api(&self) -> Client {
        self.base_url("api")
    }

    pub fn base_url(&self, provider: &str) -> Client {
        Client::new(Way::BaseUrl, self.address, &format!("http://{}/{provider}", self.address))
    }

    /// A client that reaches the mock by `way`. For [`Way::BaseUrl`], the mock must be the provider
    /// `api`.
    pub fn client(&self, way: Way, mock: &Mock) -> Client {
        match way {
            Way::BaseUrl => self.api(),
            _ => self.proxy(way, &mock.url("")),
        }
    }

    /// A client that asks the gateway for URLs under `root`, and trusts only the gateway's CA.
    pub fn proxy(&self, way: Way, root: &str) -> Client {
        let ca = fs::read_to_string(self.ca_path()).unwrap_or_default();
        Client::new(way, self.address, root).trusting(ca)
    }

    pub async fn raw(&self) -> Raw {
        Raw::connect(self.address).await.expect("the gateway accepts")
    }

    pub fn admin(&self) -> Client {
        Client::new(Way::BaseUrl, self.admin_address, &format!("http://{}", self.admin_address))
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.admin().get("/metrics").await.assert_ok().text())
    }

    /// Waits until the sum of the series of `name` with these labels is `value`.
    pub async fn metric_reaches(&self, name: &str, labels: &[(&str, &str)], value: f64) {
        let what = format!("{name}{labels:?} to be {value}");
        eventually(&what, async || self.metrics().await.sum(name, labels) == value).await;
    }

    /// Waits until exactly `calls` are waiting.
    pub async fn queued(&self, calls: u32) {
        self.metric_reaches("outpace_queue_size", &[], calls.into()).await;
    }

    /// All that it has printed, over every start.
    pub fn log(&self) -> String {
        self.setup.log()
    }

    /// The log's lines that have this `message`.
    pub fn events(&self, message: &str) -> Vec<Value> {
        self.setup.events(message)
    }

    /// Waits until the log contains `text`.
    pub async fn logged(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), async || self.log().contains(text)).await;
    }

    /// A path in its folder. The state is in `.outpace`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.setup.path(name)
    }

    pub fn ca_path(&self) -> PathBuf {
        self.path(".outpace/ca.pem")
    }

    /// See [`Setup::command`].
    pub fn command(&self, args: &[&str]) -> Program {
        self.setup.command(args)
    }

    /// A command that asks this gateway's admin port.
    pub fn operate(&self, args: &[&str]) -> Program {
        self.command(args).env("OUTPACE_ADMIN", self.admin_address.to_string())
    }

    /// Replaces the policy file in one step, as an editor does.
    pub fn rewrite(&self, policy: &Policy) {
        let draft = self.path("outpace.yaml.new");
        fs::write(&draft, policy.text()).expect("a writable folder");
        fs::rename(draft, self.path(POLICY)).expect("a writable folder");
    }

    pub fn pid(&self) -> u32 {
        self.process.id().expect("the gateway is running")
    }

    /// `name` is as for `kill -s`: `TERM`, `HUP`, `KILL`.
    pub async fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.pid());
        Program::new("sh").args(["-c", &kill]).run().await.assert_ok();
    }

    pub async fn exited(&mut self) -> ExitStatus {
        with_timeout("the gateway to exit", self.process.wait()).await.expect("a child")
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn stop(&mut self) {
        self.signal("TERM").await;
        let status = self.exited().await;
        assert!(status.success(), "the gateway ended with {status}");
    }

    /// Stops it, and starts it again with `policy`.
    pub async fn restart_with(&mut self, policy: &Policy) {
        self.stop().await;
        self.rewrite(policy);
        self.start_again().await;
    }

    /// Replaces the policy, and waits until the new one is in force.
    pub async fn reload(&self, policy: &Policy) {
        let before = self.events("reloaded the policy").len();
        self.rewrite(policy);
        eventually("a reload", async || self.events("reloaded the policy").len() > before).await;
    }

    /// As `kill -9`.
    pub async fn kill(&mut self) {
        self.process.kill().await.expect("a child");
    }

    /// Starts it again on the same folder, once it has exited. Its ports are new.
    pub async fn start_again(&mut self) {
        assert!(self.process.id().is_none(), "stop or kill the gateway first");
        (self.process, self.address, self.admin_address) = self.setup.spawn(&[]).await;
    }

    /// Starts a new process with `--take-over`, which this then stands for. Returns the old one.
    pub async fn take_over(&mut self) -> Child {
        let process;
        (process, self.address, self.admin_address) = self.setup.spawn(&["--take-over"]).await;
        std::mem::replace(&mut self.process, process)
    }

    /// Starts a process with `--take-over`, and does not wait for it.
    pub fn begin_take_over(&self) -> Child {
        self.setup.run(&["--take-over"])
    }

    /// What each of its descriptors is open on, from Linux's `/proc`.
    pub fn descriptors(&self) -> Vec<String> {
        let all = fs::read_dir(format!("/proc/{}/fd", self.pid())).expect("Linux");
        let links = all.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        links.map(|link| link.display().to_string()).collect()
    }

    pub fn sockets(&self) -> usize {
        self.descriptors().iter().filter(|link| link.starts_with("socket:")).count()
    }

    /// See [`memory_of`].
    pub fn memory(&self, field: &str) -> u64 {
        memory_of(self.pid(), field)
    }
}

/// A line of Linux's `/proc/PID/status` in bytes: `VmRSS` now, or `VmHWM` at its peak.
pub fn memory_of(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("Linux");
    let line = status.lines().find(|line| line.starts_with(field)).expect("a known field");
    let kib = line.split_whitespace().nth(1).and_then(|kib| kib.parse::<u64>().ok());
    kib.expect("a size") * 1024
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.process.start_kill().ok();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("The gateway's log:\n{log}");
        } else {
            assert!(!log.contains("panicked at"), "the gateway panicked:\n{log}");
        }
    }
}
