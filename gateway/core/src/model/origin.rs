//! Hosts and ports, normalised so that two spellings of one origin compare equal.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::Name;

const MAX_HOST_BYTES: usize = 253;

/// Where a call goes. The host is in lower case, without a trailing dot or IPv6 brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub host: Name,
    pub port: u16,
    pub tls: bool,
}

impl Origin {
    /// Reads `host`, `host:port` or `[::1]:port`.
    pub fn parse(authority: &str, tls: bool) -> Option<Origin> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.contains(']') => (host, Some(port)),
            _ => (authority, None),
        };
        let port = match port {
            None | Some("") => default_port(tls),
            Some(digits) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                digits.parse().ok().filter(|port| *port != 0)?
            }
            Some(_) => return None,
        };
        Some(Origin { host: normal_host(host)?, port, tls })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    /// As in a `Host` header: without the scheme's own port.
    pub fn authority(&self) -> String {
        let mut authority = self.host_and_port();
        if self.port == default_port(self.tls) {
            authority.truncate(authority.rfind(':').unwrap_or(authority.len()));
        }
        authority
    }

    pub fn host_and_port(&self) -> String {
        match self.host.contains(':') {
            true => format!("[{}]:{}", self.host, self.port),
            false => format!("{}:{}", self.host, self.port),
        }
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

fn normal_host(host: &str) -> Option<Name> {
    if let Some(address) = host.strip_prefix('[') {
        let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
        return Some(address.to_canonical().to_string().into());
    }
    let host = host.strip_suffix('.').unwrap_or(host);
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let label = |label: &str| !label.is_empty() && label.bytes().all(allowed);
    (host.len() <= MAX_HOST_BYTES && host.split('.').all(label)).then(|| {
        let mut host = Name::new(host);
        host.make_ascii_lowercase();
        host
    })
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(authority: &str) -> Option<String> {
        Origin::parse(authority, true).map(|origin| origin.to_string())
    }

    #[test]
    fn spellings_of_one_host_read_the_same() {
        for authority in ["api.example", "API.Example.", "api.example:443", "api.example.:0443"] {
            assert_eq!(read(authority).as_deref(), Some("https://api.example"));
        }
        assert_eq!(read("[0:0::1]:8443").as_deref(), Some("https://[::1]:8443"));
        assert_eq!(read("[::1]").as_deref(), Some("https://[::1]"));
        assert_eq!(read("[::ffff:127.0.0.1]").as_deref(), Some("https://127.0.0.1"));
    }

    #[test]
    fn what_is_no_host_is_refused() {
        for authority in ["", ".", "a..b", "a b", "u@a", "a:0", "a:+1", "a:65536", "::1", "[x]"] {
            assert_eq!(read(authority), None, "{authority}");
        }
    }
}
