//! The address of a gateway's port, taken from a flag or from the policy.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, ensure};
use http::Uri;
use outpace_core::model::Name;
use outpace_core::policy::Server;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;

use crate::entry::port_chain;

pub const ADMIN_PORT: u16 = 8081;

/// A host, with brackets if it is an IPv6 address, and a port.
#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub has_tls: bool,
    /// The certificates in the policy's `server.tls`, which are trusted beside the system's roots.
    pub chain: Vec<CertificateDer<'static>>,
}

impl Endpoint {
    pub fn parse(text: &str, default_port: u16) -> anyhow::Result<Endpoint> {
        let endpoint = text.parse::<Uri>().ok().and_then(|uri| {
            let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
            let port = match authority.strip_prefix(host)? {
                "" => default_port,
                _ => uri.port_u16()?,
            };
            let has_tls = uri.scheme_str() == Some("https");
            let is_web = has_tls || uri.scheme_str().is_none_or(|scheme| scheme == "http");
            (is_web && !host.is_empty() && matches!(uri.path(), "" | "/")).then(|| Endpoint {
                host: host.to_owned(),
                port,
                has_tls,
                chain: Vec::new(),
            })
        });
        // The error does not quote the text, since it may hold a password.
        endpoint.context(
            "--gateway and --admin take HOST, HOST:PORT, or either after http:// or https://",
        )
    }

    /// Where to reach a gateway on this machine that listens on `listen`.
    pub fn local(listen: SocketAddr) -> anyhow::Result<Endpoint> {
        ensure!(
            listen.port() != 0,
            "the policy gives the port as 0, so it does not say which port the gateway has"
        );
        let host = match listen {
            SocketAddr::V4(v4) if v4.ip().is_unspecified() => Ipv4Addr::LOCALHOST.to_string(),
            SocketAddr::V6(v6) if v6.ip().is_unspecified() => format!("[{}]", Ipv6Addr::LOCALHOST),
            SocketAddr::V4(v4) => v4.ip().to_string(),
            SocketAddr::V6(v6) => format!("[{}]", v6.ip()),
        };
        Ok(Endpoint { host, port: listen.port(), has_tls: false, chain: Vec::new() })
    }

    /// The same for one of the ports of `server`, which may have TLS.
    pub fn of(server: &Server, listen: SocketAddr) -> anyhow::Result<Endpoint> {
        let chain = server.tls.as_ref().map(port_chain).transpose()?.unwrap_or_default();
        Ok(Endpoint { has_tls: server.tls.is_some(), chain, ..Endpoint::local(listen)? })
    }

    /// Takes the first of its own host, `localhost` and `names` that its certificate is for.
    pub fn with_certified_host(self, names: &[Name]) -> anyhow::Result<Endpoint> {
        let Some(leaf) = self.chain.first() else { return Ok(self) };
        let leaf = ParsedCertificate::try_from(leaf)?;
        let fits = |host: &&str| {
            ServerName::try_from(host.trim_matches(['[', ']']))
                .is_ok_and(|name| verify_server_name(&leaf, &name).is_ok())
        };
        let host =
            [&self.host, "localhost"].into_iter().chain(names.iter().map(Name::as_str)).find(fits);
        let host = host.context("server.tls.cert is not for this machine's address or any of server.names; give its name with --gateway https://NAME")?;
        Ok(Endpoint { host: host.to_owned(), ..self.clone() })
    }

    pub fn scheme(&self) -> &'static str {
        if self.has_tls { "https" } else { "http" }
    }

    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The host without the brackets of an IPv6 address.
    pub fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_endpoint_as_people_type_it() {
        let read = |text| Endpoint::parse(text, 8080).ok().map(|endpoint| endpoint.authority());
        for text in ["gateway", "gateway:8080", "http://gateway", "HTTP://gateway:8080/"] {
            assert_eq!(read(text).as_deref(), Some("gateway:8080"), "{text}");
        }
        assert_eq!(read("[::1]:9").as_deref(), Some("[::1]:9"));
        for text in
            ["", ":80", "a b", "gateway:99999", "ftp://gateway", "http://a:b@c", "http://a/b"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn a_gateway_on_every_address_is_reached_on_loopback() {
        let local = |text: &str| Endpoint::local(text.parse().unwrap()).unwrap().authority();
        assert_eq!(local("0.0.0.0:80"), "127.0.0.1:80");
        assert_eq!(local("[::]:80"), "[::1]:80");
        assert_eq!(local("10.0.0.1:80"), "10.0.0.1:80");
    }
}
