//! Which addresses a call may be sent to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use ipnet::IpNet;
use outpace_core::model::Origin;
use outpace_core::policy::UpstreamProxy;

/// Where a call goes, and what the policy allows on the way there.
pub struct Destination<'a> {
    pub origin: &'a Origin,
    /// The policy names exactly this host and port, so it may have a private address.
    pub named: bool,
    pub allow_private: &'a [IpNet],
    pub timeout: Duration,
    /// `None` to go directly.
    pub proxy: Option<&'a UpstreamProxy>,
}

/// The error tells the caller why the destination is refused.
pub type GuardResult = Result<(), &'static str>;

pub fn check(address: SocketAddr, to: &Destination<'_>, own_ports: &[SocketAddr]) -> GuardResult {
    check_not_own(address, own_ports)?;
    let ip = address.ip().to_canonical();
    if to.named || is_public(ip) || to.allow_private.iter().any(|net| net.contains(&ip)) {
        return Ok(());
    }
    Err("its address is private; name the host in the policy, or add to server.allow_private")
}

pub fn check_not_own(address: SocketAddr, own_ports: &[SocketAddr]) -> GuardResult {
    let ip = address.ip().to_canonical();
    match own_ports.iter().any(|own| own.port() == address.port() && reaches(ip, own.ip())) {
        true => Err("that is the gateway's own port"),
        false => Ok(()),
    }
}

/// Checks a name that the upstream proxy will resolve. Some resolvers read names such as `127.1`
/// and `0x7f000001` as addresses, and they disagree on which, so those are refused.
pub fn check_name(host: &str) -> GuardResult {
    let last = host.rsplit('.').next().unwrap_or_default();
    let (digits, radix) = last.strip_prefix("0x").map_or((last, 10), |digits| (digits, 16));
    match digits.chars().all(|digit| digit.is_digit(radix)) {
        true => Err("write an IPv4 address as four decimal numbers"),
        false => Ok(()),
    }
}

/// Whether dialling `ip` can arrive at a listener bound to `listener`.
fn reaches(ip: IpAddr, listener: IpAddr) -> bool {
    // A listener on `0.0.0.0` is reached by any address of this machine. Binding a socket to `ip`
    // succeeds only if it is one.
    ip == listener.to_canonical()
        || ip.is_unspecified()
        || (listener.is_unspecified() && (ip.is_loopback() || UdpSocket::bind((ip, 0)).is_ok()))
}

fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => is_public_v4(ip),
        IpAddr::V6(ip) => is_public_v6(ip),
    }
}

fn is_public_v4(ip: Ipv4Addr) -> bool {
    let special = matches!(
        ip.octets(),
        [0, ..] // "this network", which reaches this machine
            | [100, 64..=127, ..] // carrier-grade NAT
            | [192, 0, 0, _] // protocol assignments
            | [198, 18..=19, ..] // benchmarking
            | [224..=255, ..] // multicast, reserved and broadcast
    );
    !(special || ip.is_loopback() || ip.is_private() || ip.is_link_local())
}

fn is_public_v6(ip: Ipv6Addr) -> bool {
    let v4 = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match ip.segments() {
        // NAT64 and 6to4 lead to the IPv4 address inside them.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_public_v4(v4(high, low))
        }
        [0x2001, 0, ..] => false, // Teredo
        [first, ..] => (0x2000..=0x3fff).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check_public(addresses: &str, public: bool) {
        for address in addresses.split_whitespace() {
            assert_eq!(is_public(address.parse().unwrap()), public, "{address}");
        }
    }

    #[test]
    fn addresses_inside_a_network_are_not_public() {
        check_public("127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1", false);
        check_public("172.31.255.255 192.168.0.1 169.254.169.254 100.64.0.1 100.127.0.1", false);
        check_public("192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255", false);
        check_public(":: ::1 fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 64:ff9b:1::1", false);
    }

    #[test]
    fn an_ipv4_address_inside_an_ipv6_one_is_judged_as_itself() {
        check_public("::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a9fe:a9fe 2002:c0a8:1:: 2001::1", false);
        check_public("::ffff:203.0.113.7 64:ff9b::cb00:7107 2002:cb00:7107::", true);
    }

    fn allowed(address: &str, named: bool, allow_private: &str, own: &str) -> bool {
        let origin = &Origin::parse("api.example", true).unwrap();
        let allow_private = &[allow_private.parse().unwrap()];
        let to =
            Destination { origin, named, allow_private, timeout: Default::default(), proxy: None };
        check(address.parse().unwrap(), &to, &[own.parse().unwrap()]).is_ok()
    }

    #[test]
    fn a_private_address_must_be_named_or_allowed() {
        for (address, named, expected) in [
            ("203.0.113.7:443", false, true),
            ("10.2.255.255:443", false, true),
            ("[::ffff:10.2.0.1]:443", false, true),
            ("10.3.0.0:443", false, false),
            ("10.3.0.0:443", true, true),
            ("169.254.0.1:80", false, false),
            ("[fd00::1]:443", false, false),
        ] {
            assert_eq!(
                allowed(address, named, "10.2.0.0/16", "127.0.0.1:1"),
                expected,
                "{address}"
            );
        }
    }

    #[test]
    fn nothing_allows_an_address_that_leads_to_our_own_port() {
        for (own, address, expected) in [
            ("203.0.113.7:8080", "203.0.113.7:8080", false),
            ("203.0.113.7:8080", "203.0.113.7:8081", true),
            ("203.0.113.7:8080", "203.0.113.8:8080", true),
            ("127.0.0.1:8080", "0.0.0.0:8080", false),
            ("127.0.0.1:8080", "[::ffff:127.0.0.1]:8080", false),
            ("0.0.0.0:8080", "127.0.0.9:8080", false),
            ("[::]:8080", "127.0.0.1:8080", false),
            ("[::]:8080", "[::1]:8080", false),
        ] {
            assert_eq!(allowed(address, true, "0.0.0.0/0", own), expected, "{address} on {own}");
        }
    }

    #[test]
    fn a_number_in_any_spelling_is_no_name() {
        for host in ["127.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.0.0.0x1"] {
            assert!(check_name(host).is_err(), "{host}");
        }
        for host in ["api.example", "1.2.3.example", "cafe", "0xford"] {
            assert!(check_name(host).is_ok(), "{host}");
        }
    }

    #[test]
    fn the_addresses_beside_those_ranges_are_public() {
        check_public("9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.63.255.255", true);
        check_public("100.128.0.0 169.253.0.1 192.169.0.1 223.255.255.255 2001:db8::1", true);
    }
}
