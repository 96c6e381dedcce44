//! A call that works directly also works through the gateway.

#[cfg(target_os = "linux")]
mod dead_connections;
mod differential;
mod duplex;
mod targets;
mod unprocessed;

use outpace_testkit::daemon::{self, Daemon};
use outpace_testkit::tls::{LOOPBACK_NAMES, MOCK_CA};
use outpace_testkit::*;

/// A policy whose provider `api` is at `url`, and has the keys in `yaml`.
fn provider_at(url: &str, yaml: &str) -> Policy {
    Policy::new(&format!("providers: {{ api: {{ base_url: '{url}', {yaml} }} }}"))
}

/// nginx with TLS. `protocol` is `http2` or empty, and `server` has the directives of its one server.
async fn nginx(protocol: &str, server: &str) -> Daemon {
    Daemon::start(daemon::command("nginx"), |command, site| {
        let (certificate, key) = MOCK_CA.leaf(LOOPBACK_NAMES);
        let pem = site.dir.join("server.pem");
        std::fs::write(&pem, certificate.pem() + &key.serialize_pem()).unwrap();
        let (address, pem) = (site.address, pem.display());
        let tls = format!("ssl_certificate {pem}; ssl_certificate_key {pem};");
        daemon::nginx(
            command,
            site,
            &format!("server {{ listen {address} ssl {protocol}; {tls} {server} }}"),
        )
    })
    .await
}
