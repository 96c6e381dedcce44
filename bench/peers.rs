//! What a user might pick instead, each on one thread, with kept-alive upstream connections, no
//! access log, and a limit for each value of `Authorization` where it can have one.

use std::net::SocketAddr;
use std::path::PathBuf;

use outpace_testkit::project_path;
use tokio::process::Command;

use outpace_testkit::daemon::{self, Daemon, Site};

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Nginx,
    Haproxy,
    Envoy,
    /// `pingora-proxy` passing calls through, with no limit at all.
    Floor,
}

impl Peer {
    /// Those that can limit a rate, with their names. Envoy is among them if it is on the `PATH`.
    pub async fn limiters() -> Vec<(Peer, String)> {
        install().await;
        let mut found = Vec::new();
        for (peer, name, flag) in [
            (Peer::Nginx, "nginx", "-v"),
            (Peer::Haproxy, "HAProxy", "-v"),
            (Peer::Envoy, "Envoy", "--version"),
        ] {
            found.extend(with_version(name, flag).await.map(|name| (peer, name)));
        }
        found
    }

    /// `rate` is in calls a second.
    pub async fn start(self, origin: SocketAddr, rate: u32) -> Daemon {
        Daemon::start(self.command(), |command, site| match self {
            Peer::Nginx => nginx(command, site, origin, rate),
            Peer::Haproxy => haproxy(command, site, origin, rate),
            Peer::Envoy => envoy(command, site, origin, rate),
            Peer::Floor => {
                command.args([site.address, origin].map(|address| address.to_string()));
                String::new()
            }
        })
        .await
    }

    fn command(self) -> Command {
        daemon::command(match self {
            Peer::Nginx => "nginx".into(),
            Peer::Haproxy => "haproxy".into(),
            Peer::Envoy => "envoy".into(),
            Peer::Floor => program("floor"),
        })
    }
}

pub async fn install() {
    let installed = Command::new(project_path("bench/install")).arg("peers").status().await;
    assert!(installed.expect("bash").success(), "a peer is not installed");
}

/// A program's name with its version, or `None` if it is not on the `PATH`.
pub async fn with_version(name: &str, flag: &str) -> Option<String> {
    let line = daemon::first_line(daemon::command(name.to_lowercase()).arg(flag)).await;
    if line.is_none() {
        eprintln!("  {name} is not on the PATH, and is left out");
    }
    Some(format!("{name} {}", version_in(&line?)))
}

/// One of `bench/programs/`, which `bench/run` builds beside the gateway.
pub fn program(name: &str) -> PathBuf {
    PathBuf::from(&outpace_testkit::outpace_path()).with_file_name("examples").join(name)
}

pub fn envoy_address(at: SocketAddr) -> String {
    format!("{{ socket_address: {{ address: {}, port_value: {} }} }}", at.ip(), at.port())
}

fn version_in(line: &str) -> &str {
    let mut words = line.split([' ', '/', '-']);
    words.find(|word| word.contains('.') && word.starts_with(char::is_numeric)).unwrap_or_default()
}

/// `limit_req` delays what is over the rate, and spaces calls evenly.
fn nginx(command: &mut Command, site: &Site<'_>, origin: SocketAddr, rate: u32) -> String {
    let http = format!(
        "limit_req_zone $http_authorization zone=keys:10m rate={rate}r/s;
        keepalive_requests 100000000;
        upstream origin {{ server {origin}; keepalive 256; keepalive_requests 100000000; }}
        server {{
            listen {};
            location / {{
                limit_req zone=keys burst=10000 {};
                proxy_pass http://origin;
                proxy_http_version 1.1;
                proxy_set_header Connection \"\";
            }}
        }}",
        site.address,
        // Its clock has milliseconds, so it would delay calls that are well within a high rate.
        if rate > 1000 { "nodelay" } else { "" },
    );
    daemon::nginx(command, site, &http)
}

/// A stick table counts the calls that were let through. It cannot make a call wait for a rate.
fn haproxy(command: &mut Command, site: &Site<'_>, origin: SocketAddr, rate: u32) -> String {
    command.args(["-db", "-f"]).arg(&site.config);
    format!(
        "global
            nbthread 1
            maxconn 4096
        defaults
            mode http
            timeout connect 10s
            timeout client 60s
            timeout server 60s
        listen api
            bind {}
            stick-table type string len 64 size 100k expire 10s store gpc0,gpc0_rate(1s)
            http-request track-sc0 req.hdr(authorization)
            http-request deny deny_status 429 if {{ sc_gpc0_rate(0) ge {rate} }}
            http-request sc-inc-gpc0(0)
            http-reuse always
            server origin {origin}\n",
        site.address
    )
}

/// The local rate limit is a token bucket, which refuses what is over. Where the rate binds it
/// holds one token, since any more would let a window see more than the rate.
fn envoy(command: &mut Command, site: &Site<'_>, origin: SocketAddr, rate: u32) -> String {
    command.args(["--concurrency", "1", "--disable-hot-restart", "-l", "error", "-c"]);
    command.arg(&site.config);
    let (listen, origin) = (envoy_address(site.address), envoy_address(origin));
    let (types, always) =
        ("type.googleapis.com/envoy.extensions.filters", "{ default_value: { numerator: 100 } }");
    let burst = if rate > 1000 { rate } else { 1 };
    format!(
        "
stats_config: {{ stats_matcher: {{ reject_all: true }} }}
static_resources:
  listeners:
  - address: {listen}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          '@type': {types}.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: api
          generate_request_id: false
          route_config:
            virtual_hosts:
            - {{ name: api, domains: ['*'], routes: [{{ match: {{ prefix: / }}, route: {{ cluster: origin }} }}] }}
          http_filters:
          - name: limit
            typed_config:
              '@type': {types}.http.local_ratelimit.v3.LocalRateLimit
              stat_prefix: limit
              token_bucket: {{ max_tokens: {burst}, tokens_per_fill: {rate}, fill_interval: 1s }}
              filter_enabled: {always}
              filter_enforced: {always}
          - name: router
            typed_config: {{ '@type': {types}.http.router.v3.Router, dynamic_stats: false }}
  clusters:
  - name: origin
    load_assignment:
      cluster_name: origin
      endpoints: [{{ lb_endpoints: [{{ endpoint: {{ address: {origin} }} }}] }}]
"
    )
}
