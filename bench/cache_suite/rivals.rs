//! Debian's caches as reverse proxies on loopback, with the settings that the suite's own
//! container gives them.

use std::fs::{self, File, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::support::{Program, eventually, patiently};

#[derive(Clone, Copy)]
pub enum Rival {
    Nginx,
    Squid,
    Varnish,
}

pub struct Server {
    pub address: SocketAddr,
    process: Child,
    _dir: TempDir,
}

impl Rival {
    pub const ALL: [Rival; 3] = [Rival::Nginx, Rival::Squid, Rival::Varnish];

    pub async fn version(self) -> String {
        let flag = if matches!(self, Rival::Varnish) { "-V" } else { "-v" };
        let output = self.command().arg(flag).output().await.expect("an installed cache");
        let text = [output.stdout, output.stderr].concat();
        String::from_utf8_lossy(&text).lines().next().unwrap_or_default().to_owned()
    }

    pub async fn start(self, origin: SocketAddr) -> Server {
        let dir = TempDir::with_prefix("outpace-bench-").expect("a folder");
        // Started as root, each of them carries on as another user.
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).expect("our own folder");
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let address = free.expect("a free port");
        let (root, config, log) =
            (dir.path().display(), dir.path().join("conf"), dir.path().join("log"));

        let mut command = self.command();
        let settings = match self {
            Rival::Nginx => {
                command.args(["-e", "stderr", "-p"]).arg(dir.path()).arg("-c").arg(&config);
                format!(
                    "daemon off; pid pid; events {{ worker_connections 1024; }}
                    http {{
                        access_log off; client_body_temp_path body; proxy_temp_path proxy;
                        fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
                        proxy_cache_path cache levels=1:2 keys_zone=suite:8m inactive=600m;
                        server {{
                            listen {address};
                            location / {{
                                proxy_pass http://{origin};
                                proxy_cache suite;
                                proxy_cache_revalidate on;
                            }}
                        }}
                    }}"
                )
            }
            Rival::Squid => {
                command.args(["-N", "-d", "1", "-f"]).arg(&config);
                let (host, port) = (origin.ip(), origin.port());
                format!(
                    "http_port {address} accel defaultsite={host} no-vhost
                    cache_peer {host} parent {port} 0 no-query no-digest no-netdb-exchange originserver default
                    http_access allow all
                    never_direct allow all
                    connect_retries 3
                    shutdown_lifetime 0 seconds
                    visible_hostname localhost
                    pinger_enable off
                    pid_filename none
                    access_log none
                    cache_log /dev/null\n"
                )
            }
            Rival::Varnish => {
                command.args(["-F", "-T", "none", "-s", "malloc,64M", "-f"]).arg(&config);
                command.args(["-a", &address.to_string(), "-n", &format!("{root}/varnish")]);
                command.args([
                    "-p",
                    "default_ttl=0",
                    "-p",
                    "default_grace=0",
                    "-p",
                    "default_keep=3600",
                ]);
                format!("vcl 4.1; backend default {{ .host = \"{origin}\"; }}\n")
            }
        };
        fs::write(&config, settings).expect("a writable folder");
        let output = File::create(&log).expect("a writable folder");
        command.stdout(output.try_clone().expect("a log")).stderr(output);
        let mut process = command.spawn().expect("an installed cache");
        eventually("a cache to listen", async || {
            let ended = process.try_wait().expect("a child");
            assert!(ended.is_none(), "{}", fs::read_to_string(&log).unwrap_or_default());
            TcpStream::connect(address).await.is_ok()
        })
        .await;
        Server { address, process, _dir: dir }
    }

    fn command(self) -> Command {
        let mut command = Command::new(match self {
            Rival::Nginx => "nginx",
            Rival::Squid => "squid",
            Rival::Varnish => "varnishd",
        });
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
        command.env("PATH", path).stdin(Stdio::null()).kill_on_drop(true);
        command
    }
}

impl Server {
    /// SIGTERM, so that it takes its workers along.
    pub async fn stop(mut self) {
        let kill = format!("kill {}", self.process.id().expect("a running cache"));
        Program::new("sh").args(["-c", &kill]).run().await.assert_ok();
        patiently("a cache to exit", self.process.wait()).await.expect("a child");
    }
}
