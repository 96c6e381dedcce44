//! Debian's caches as reverse proxies on loopback, with the settings that the suite's own
//! container gives them.

use std::net::SocketAddr;

use tokio::process::Command;

use outpace_testkit::daemon::{self, Daemon, Site};

#[derive(Clone, Copy)]
pub enum Rival {
    Nginx,
    Squid,
    Varnish,
}

impl Rival {
    pub const ALL: [Rival; 3] = [Rival::Nginx, Rival::Squid, Rival::Varnish];

    pub async fn version(self) -> String {
        let flag = if matches!(self, Rival::Varnish) { "-V" } else { "-v" };
        daemon::first_line(self.command().arg(flag)).await.expect("an installed cache")
    }

    pub async fn start(self, origin: SocketAddr) -> Daemon {
        Daemon::start(self.command(), |command, site| self.configure(command, site, origin)).await
    }

    fn configure(self, command: &mut Command, site: &Site<'_>, origin: SocketAddr) -> String {
        let (address, config, root) = (site.address, &site.config, site.dir.display());
        match self {
            Rival::Nginx => {
                let http = format!(
                    "proxy_cache_path cache levels=1:2 keys_zone=suite:8m inactive=600m;
                    server {{
                        listen {address};
                        location / {{
                            proxy_pass http://{origin};
                            proxy_cache suite;
                            proxy_cache_revalidate on;
                        }}
                    }}"
                );
                daemon::nginx(command, site, &http)
            }
            Rival::Squid => {
                command.args(["-N", "-d", "1", "-f"]).arg(config);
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
                command.args(["-F", "-T", "none", "-s", "malloc,64M", "-f"]).arg(config);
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
        }
    }

    fn command(self) -> Command {
        daemon::command(match self {
            Rival::Nginx => "nginx",
            Rival::Squid => "squid",
            Rival::Varnish => "varnishd",
        })
    }
}
