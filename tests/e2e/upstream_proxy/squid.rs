//! A real Squid on loopback.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use outpace_testkit::*;
use tempfile::TempDir;
use tokio::net::TcpSocket;

pub const LOGIN: &str = "gateway:pl@nted/word";
/// `LOGIN` as htpasswd keeps it.
const PASSWORDS: &str = "gateway:$apr1$6/Sj.M2J$VR.Vd1UkKlYrQKwNxoTwS0\n";
/// All the names that it is asked for, so that it needs no DNS. Only Squid knows the second.
const HOSTS: &str = "127.0.0.1 localhost behind.test\n";

/// Wants `LOGIN`. Stops when dropped.
pub struct Squid {
    pub address: SocketAddr,
    process: Child,
    dir: TempDir,
}

impl Squid {
    /// `rules` are lines of squid.conf that come before the one that allows every call.
    pub async fn start(rules: &str) -> Squid {
        // Squid cannot pick a port, so this keeps one for it.
        let reserved = TcpSocket::new_v4().unwrap();
        reserved.set_reuseaddr(true).unwrap();
        reserved.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = reserved.local_addr().unwrap();
        let dir = TempDir::with_prefix("outpace-squid-").unwrap();
        // Started as root, it becomes another user.
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        let path = dir.path().display();
        let config = format!(
            "http_port {address}
            visible_hostname squid.test
            hosts_file {path}/hosts
            pid_filename none
            netdb_filename none
            pinger_enable off
            shutdown_lifetime 0 seconds
            cache deny all
            cache_log {path}/cache.log
            logformat short %rm %ru %>Hs
            access_log stdio:{path}/access.log short
            auth_param basic program /usr/lib/squid/basic_ncsa_auth {path}/passwords
            acl known proxy_auth REQUIRED
            http_access deny !known
            {rules}
            http_access allow all\n"
        );
        for (name, text) in [("squid.conf", &*config), ("hosts", HOSTS), ("passwords", PASSWORDS)] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        // The name keeps its shared memory apart from any other Squid's.
        let name = format!("outpace{}", address.port());
        let mut command = Command::new("/usr/sbin/squid");
        command.args(["-N", "-n", &name, "-f", &format!("{path}/squid.conf")]).stdin(Stdio::null());
        let process = command.spawn().expect("squid; run tests/run");
        let mut squid = Squid { address, process, dir };
        eventually("Squid to listen", async || {
            let log = squid.read("cache.log");
            assert!(squid.process.try_wait().unwrap().is_none(), "Squid ended:\n{log}");
            log.contains("Accepting HTTP")
        })
        .await;
        squid
    }

    /// Waits until its log is these lines, in any order. A tunnel is logged when it closes.
    pub async fn carried(&self, expected: &[String]) {
        let enough = async || self.read("access.log").lines().count() >= expected.len();
        eventually(&format!("Squid to log {expected:?}"), enough).await;
        let mut lines: Vec<_> = self.read("access.log").lines().map(str::to_owned).collect();
        let mut expected = expected.to_vec();
        lines.sort();
        expected.sort();
        assert_eq!(lines, expected);
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap_or_default()
    }
}

impl Drop for Squid {
    /// Killed outright, it would leave its shared memory behind.
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            let stop = format!("kill -s INT {}", self.process.id());
            Command::new("sh").args(["-c", &stop]).status().ok();
            self.process.wait().ok();
        }
    }
}
