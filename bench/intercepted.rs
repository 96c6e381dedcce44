//! What a call costs on the usual real path: `CONNECT`, TLS on both sides, and h2 to the provider.

use std::fs;
use std::net::SocketAddr;

use outpace_testkit::daemon::{self, Daemon, Site};
use outpace_testkit::tls::{LOOPBACK_NAMES, MOCK_CA};
use outpace_testkit::{Client, Gateway, Way, millis};
use tokio::process::Command;

use crate::cpu::{CONNECTIONS, RATE, ROUND, policy_for};
use crate::hammer::{Hammer, Until, get, move_to_second_core, on_first_core};
use crate::peers::{self, envoy_address};
use crate::report::{ROUNDS, Report, Target, median};

type Configure = fn(&mut Command, &Site<'_>, SocketAddr) -> String;

pub async fn run(report: &mut Report) {
    peers::install().await;
    on_first_core(async || measure(report).await);
}

async fn measure(report: &mut Report) {
    let origin = Daemon::start(daemon::command("nginx"), provider).await;
    let host = format!("localhost:{}", origin.address.port());
    let (url, mut daemons, mut all) = (format!("https://{host}"), Vec::new(), Vec::new());
    for (name, flag, configure, way) in [
        ("nginx", "-v", nginx as Configure, Way::BaseUrl),
        ("Squid", "-v", squid, Way::Tunnel),
        ("Envoy", "--version", envoy, Way::Tunnel),
    ] {
        let Some(title) = peers::with_version(name, flag).await else { continue };
        let command = daemon::command(name.to_lowercase());
        let daemon =
            Daemon::start(command, |command, site| configure(command, site, origin.address)).await;
        all.push((title, daemon.pid(), Client::new(way, daemon.address, &url)));
        daemons.push(daemon);
    }
    let mut gateway =
        Gateway::start(&policy_for(&url, &format!("second: {{ rate: {RATE}, per: 1s }}"))).await;
    let client = gateway.proxy(Way::Tunnel, &url);
    assert_eq!(client.get("/").await.header("x-protocol").as_deref(), Some("HTTP/2.0"));
    all.push(("Outpace".into(), gateway.pid(), client));

    let (mut hammers, mut cpu) = (Vec::new(), vec![Vec::new(); all.len()]);
    for (_, pid, client) in &all {
        move_to_second_core(*pid).await;
        let request = get("/items", &host, 0);
        let mut hammer = Hammer::new(client, CONNECTIONS, move |_| request.clone()).await;
        hammer.strike(Until::After(millis(500)), None).await;
        hammers.push(hammer);
    }
    for _ in 0..ROUNDS {
        for (at, hammer) in hammers.iter_mut().enumerate() {
            cpu[at].push(hammer.cpu_per_call(all[at].1, Until::After(ROUND)).await);
        }
    }
    let last = all.len() - 1;
    let best_rival = cpu[1..last].iter().map(|it| median(it)).fold(f64::MAX, f64::min);
    for (at, (name, ..)) in all.iter().enumerate() {
        report.case(name);
        report.rounds(
            "CPU per call",
            &cpu[at],
            "µs",
            (at == last).then_some(Target::Under(best_rival)),
        );
        report.note("Against nginx", median(&cpu[at]) / median(&cpu[0]), "×");
    }
    drop((hammers, all));
    gateway.stop().await;
}

/// Writes a certificate for loopback, its key and their CA, and returns those three paths.
fn certificate(site: &Site<'_>) -> [String; 3] {
    let (leaf, key) = MOCK_CA.leaf(LOOPBACK_NAMES);
    [("cert.pem", leaf.pem()), ("key.pem", key.serialize_pem()), ("ca.pem", MOCK_CA.pem())].map(
        |(name, text)| {
            fs::write(site.dir.join(name), text).expect("a writable folder");
            site.dir.join(name).display().to_string()
        },
    )
}

fn nginx_tls(site: &Site<'_>) -> String {
    let [cert, key, _] = certificate(site);
    format!(
        "ssl_certificate {cert}; ssl_certificate_key {key}; ssl_protocols TLSv1.3; keepalive_requests 100000000;"
    )
}

fn provider(command: &mut Command, site: &Site<'_>) -> String {
    let (tls, address, body) = (nginx_tls(site), site.address, "x".repeat(1024));
    let http = format!(
        "{tls} server {{ listen {address} ssl http2; default_type application/json;
            add_header X-Protocol $server_protocol; return 200 {body}; }}"
    );
    daemon::nginx(command, site, &http)
}

/// A reverse proxy, since nginx has no `CONNECT` and speaks only HTTP/1.1 to an origin.
fn nginx(command: &mut Command, site: &Site<'_>, origin: SocketAddr) -> String {
    let (tls, address) = (nginx_tls(site), site.address);
    let http = format!(
        "{tls} limit_req_zone $http_authorization zone=keys:10m rate={RATE}r/s;
        upstream origin {{ server {origin}; keepalive 256; keepalive_requests 100000000; }}
        server {{ listen {address} ssl; location / {{
            limit_req zone=keys burst=10000 nodelay; proxy_pass https://origin;
            proxy_ssl_protocols TLSv1.3; proxy_http_version 1.1; proxy_set_header Connection \"\"; }} }}"
    );
    daemon::nginx(command, site, &http)
}

/// Squid has neither h2 nor a limit on calls.
fn squid(command: &mut Command, site: &Site<'_>, _: SocketAddr) -> String {
    command.args(["-N", "-d", "1", "-f"]).arg(&site.config);
    let ([cert, key, ca], address) = (certificate(site), site.address);
    let hosts = site.dir.join("hosts");
    fs::write(&hosts, "127.0.0.1 localhost\n").expect("a writable folder");
    format!(
        "http_port {address} ssl-bump tls-cert={cert} tls-key={key} generate-host-certificates=off
        ssl_bump bump all
        tls_outgoing_options cafile={ca}
        hosts_file {}
        http_access allow all
        cache deny all
        visible_hostname localhost
        pinger_enable off
        pid_filename none
        access_log none
        cache_log /dev/null\n",
        hosts.display()
    )
}

/// One listener ends the `CONNECT`, and an internal one ends TLS, counts the call and sends it by h2.
fn envoy(command: &mut Command, site: &Site<'_>, origin: SocketAddr) -> String {
    command
        .args(["--concurrency", "1", "--disable-hot-restart", "-l", "error", "-c"])
        .arg(&site.config);
    let ([cert, key, ca], listen, origin) =
        (certificate(site), envoy_address(site.address), envoy_address(origin));
    let (types, always) =
        ("type.googleapis.com/envoy.extensions", "{ default_value: { numerator: 100 } }");
    let manager = format!(
        "'@type': {types}.filters.network.http_connection_manager.v3.HttpConnectionManager, generate_request_id: false"
    );
    let router = format!(
        "{{ name: router, typed_config: {{ '@type': {types}.filters.http.router.v3.Router, dynamic_stats: false }} }}"
    );
    format!(
        "
stats_config: {{ stats_matcher: {{ reject_all: true }} }}
bootstrap_extensions:
- {{ name: internal, typed_config: {{ '@type': {types}.bootstrap.internal_listener.v3.InternalListener }} }}
static_resources:
  listeners:
  - address: {listen}
    filter_chains:
    - filters:
      - name: http
        typed_config: {{ {manager}, stat_prefix: outer, http_filters: [{router}],
          upgrade_configs: [{{ upgrade_type: CONNECT }}],
          route_config: {{ virtual_hosts: [{{ name: all, domains: ['*'], routes: [{{ match: {{ connect_matcher: {{}} }},
            route: {{ cluster: inner, timeout: 0s, upgrade_configs: [{{ upgrade_type: CONNECT, connect_config: {{}} }}] }} }}] }}] }} }}
  - name: inner
    internal_listener: {{}}
    filter_chains:
    - transport_socket:
        name: tls
        typed_config:
          '@type': {types}.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context: {{ tls_certificates: [{{ certificate_chain: {{ filename: {cert} }}, private_key: {{ filename: {key} }} }}] }}
      filters:
      - name: http
        typed_config: {{ {manager}, stat_prefix: inner,
          route_config: {{ virtual_hosts: [{{ name: all, domains: ['*'], routes: [{{ match: {{ prefix: / }}, route: {{ cluster: origin }} }}] }}] }},
          http_filters: [{{ name: limit, typed_config: {{ '@type': {types}.filters.http.local_ratelimit.v3.LocalRateLimit,
            stat_prefix: limit, token_bucket: {{ max_tokens: {RATE}, tokens_per_fill: {RATE}, fill_interval: 1s }},
            filter_enabled: {always}, filter_enforced: {always} }} }}, {router}] }}
  clusters:
  - name: inner
    load_assignment:
      cluster_name: inner
      endpoints: [{{ lb_endpoints: [{{ endpoint: {{ address: {{ envoy_internal_address: {{ server_listener_name: inner }} }} }} }}] }}]
  - name: origin
    load_assignment:
      cluster_name: origin
      endpoints: [{{ lb_endpoints: [{{ endpoint: {{ address: {origin} }} }}] }}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': {types}.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {{ http2_protocol_options: {{}} }}
    transport_socket:
      name: tls
      typed_config:
        '@type': {types}.transport_sockets.tls.v3.UpstreamTlsContext
        common_tls_context:
          alpn_protocols: [h2]
          tls_params: {{ tls_maximum_protocol_version: TLSv1_3 }}
          validation_context: {{ trusted_ca: {{ filename: {ca} }} }}
"
    )
}
