//! A real Redis, as a child process on loopback. `REDIS_SERVER` may name another program, such as
//! `valkey-server`.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::{Client, FromRedisValue, RedisResult};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::TEST_TIMEOUT;
use super::eventually;

/// These are below the ports that the system assigns, so a server's port stays free while the
/// server is down. A cluster's node also takes the port 10,000 above its own.
const PORTS: std::ops::Range<u16> = 11_000..21_000;

/// Keeps nothing on disk unless told to `SAVE`. Killed when dropped.
pub struct RedisServer {
    pub port: u16,
    process: Option<Child>,
    dir: TempDir,
    config: String,
}

/// A primary named `main` with one replica, and a sentinel whose password is `watchword`.
pub struct Sentinel {
    pub primary: RedisServer,
    pub replica: RedisServer,
    pub sentinel: RedisServer,
}

impl Sentinel {
    pub async fn start() -> Sentinel {
        let primary = RedisServer::configured("repl-diskless-sync-delay 0", &[]).await;
        let replica =
            RedisServer::configured(&format!("replicaof 127.0.0.1 {}", primary.port), &[]).await;
        replica.replication_says("master_link_status:up").await;
        let config = format!(
            "requirepass watchword\nsentinel monitor main 127.0.0.1 {} 1\n\
             sentinel down-after-milliseconds main 3000\nsentinel failover-timeout main 5000",
            primary.port
        );
        let sentinel = RedisServer::configured(&config, &[]).await;
        eventually("the replica to be found", async || sentinel.log().contains("+slave")).await;
        Sentinel { primary, replica, sentinel }
    }
}

impl RedisServer {
    pub async fn start() -> RedisServer {
        RedisServer::configured("", &[]).await
    }

    /// `config` is more lines of redis.conf, in which `{port}` is the port. `files` are written
    /// beside it.
    pub async fn configured(config: &str, files: &[(&str, &str)]) -> RedisServer {
        let dir = TempDir::with_prefix("outpace-redis-").expect("a folder");
        for (name, text) in files {
            fs::write(dir.path().join(name), text).expect("a writable folder");
        }
        let mut server = RedisServer { port: 0, process: None, dir, config: config.to_owned() };
        for _ in 0..10 {
            server.port = fastrand::u16(PORTS);
            if server.spawn().await {
                return server;
            }
        }
        panic!("Redis did not start:\n{}", server.log());
    }

    /// Three primaries, each with a third of the slots.
    pub async fn cluster() -> Vec<RedisServer> {
        RedisServer::cluster_with("", &[]).await
    }

    pub async fn cluster_with(config: &str, files: &[(&str, &str)]) -> Vec<RedisServer> {
        let config = &format!("cluster-enabled yes\n{config}");
        let servers = join_all((0..3).map(|_| RedisServer::configured(config, files))).await;
        let first =
            if config.contains("tls-cluster") { servers[0].tls_port() } else { servers[0].port };
        let slots = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        for (epoch, (server, [from, to])) in (1..).zip(servers.iter().zip(slots)) {
            server.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &epoch.to_string()]).await;
            server.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", from, to]).await;
        }
        for server in &servers[1..] {
            server.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &first.to_string()]).await;
        }
        for server in &servers {
            let info = async || server.query::<String>(&["CLUSTER", "INFO"]).await;
            eventually("the cluster to form", async || info().await.contains("cluster_state:ok"))
                .await;
        }
        servers
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// For a configuration that has `tls-port {tls_port}`.
    pub fn tls_port(&self) -> u16 {
        self.port + 1
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().and_then(Child::id).expect("Redis is running")
    }

    /// As `kill -9`.
    pub async fn kill(&mut self) {
        self.process.take().expect("Redis is running").kill().await.expect("a child");
    }

    /// On the same port, once it has been killed. It has only what it last saved.
    pub async fn start_again(&mut self) {
        assert!(self.process.is_none(), "kill Redis first");
        assert!(self.spawn().await, "Redis did not start again:\n{}", self.log());
    }

    /// Connections stay open, but nothing is answered until [`RedisServer::thaw`].
    pub async fn freeze(&self) {
        self.signal("STOP").await;
        // The signal may go to a thread that is not running, and the main one answers until then.
        let (status, start) = (format!("/proc/{}/status", self.pid()), Instant::now());
        while !fs::read_to_string(&status).expect("Linux").contains("(stopped)") {
            assert!(start.elapsed() < TEST_TIMEOUT, "Redis did not stop");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub async fn thaw(&self) {
        self.signal("CONT").await;
    }

    /// Sends one command, without a password or TLS.
    pub async fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.attempt(words).await.unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    pub async fn attempt<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TEST_TIMEOUT))
            .set_response_timeout(Some(TEST_TIMEOUT));
        let client = Client::open(self.url())?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::cmd(words[0]).arg(&words[1..]).query_async(&mut connection).await
    }

    pub async fn replication_says(&self, text: &str) {
        let info = async || self.attempt::<String>(&["INFO", "replication"]).await;
        eventually(text, async || info().await.is_ok_and(|said| said.contains(text))).await;
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    async fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.pid());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.expect("sh").success());
    }

    /// Starts the process. Returns `false` if it exited before it listened, as when its port is
    /// taken.
    async fn spawn(&mut self) -> bool {
        let config = format!("bind 127.0.0.1\nport {{port}}\nsave \"\"\n{}\n", self.config);
        let config = config
            .replace("{port}", &self.port.to_string())
            .replace("{tls_port}", &self.tls_port().to_string());
        let path = self.dir.path().join("redis.conf");
        fs::write(&path, config).expect("a writable folder");
        let log = File::create(self.dir.path().join("log")).expect("a log");
        let program = std::env::var("REDIS_SERVER").unwrap_or_else(|_| "redis-server".into());
        let mut command = Command::new(&program);
        command.arg(path).args(self.config.contains("sentinel monitor").then_some("--sentinel"));
        command.current_dir(&self.dir).stdin(Stdio::null()).kill_on_drop(true);
        command.stdout(log.try_clone().expect("a log")).stderr(log);
        let spawned = command.spawn();
        let mut process =
            spawned.unwrap_or_else(|error| panic!("{program}: {error}; run tests/run"));

        let start = Instant::now();
        while !["Ready to accept", "+monitor"].iter().any(|sign| self.log().contains(sign)) {
            if process.try_wait().expect("a child").is_some() {
                return false;
            }
            assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting for Redis:\n{}", self.log());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.process = Some(process);
        true
    }
}
