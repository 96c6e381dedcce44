//! Who is calling: a caller's name and password, and what happens after wrong ones.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dashmap::DashMap;
use http::HeaderMap;
use http::header::PROXY_AUTHORIZATION;
use outpace_core::model::{Name, Reason, Refusal, Time};

use super::heads::EGRESS_CALLER;

/// One address may get a caller's password wrong this often before it is slowed.
const FREE_TRIES: u32 = 5;
/// After that, it gets one try in this long.
const TRY_EVERY: Duration = Duration::from_millis(500);
/// A try that would wait longer is refused unchecked.
const MAX_WAIT: Duration = Duration::from_secs(5);
const MAX_ADDRESSES: usize = 100_000;

/// A caller's `name:password`.
#[derive(Clone)]
pub struct Login(pub String);

/// By address and caller, so that one program's wrong password slows no other's.
#[derive(Default)]
pub struct WrongLogins(DashMap<(IpAddr, Name), Tries>);

#[derive(Default)]
struct Tries {
    /// When the wrong tries so far will have been paid for, at one in [`TRY_EVERY`].
    clear_at: Time,
    /// The address has given the right password, so it need not wait to give it again.
    is_proven: bool,
}

impl Login {
    pub fn from_proxy_authorization(value: &[u8]) -> Option<Login> {
        let (scheme, encoded) = str::from_utf8(value).ok()?.trim().split_once(' ')?;
        let decoded = STANDARD.decode(encoded.trim()).ok()?;
        scheme.eq_ignore_ascii_case("basic").then_some(Login(String::from_utf8(decoded).ok()?))
    }

    /// The login in the headers that are meant for the gateway.
    pub fn of(headers: &HeaderMap) -> Option<Login> {
        let basic = headers.get(PROXY_AUTHORIZATION);
        let basic = basic.and_then(|value| Login::from_proxy_authorization(value.as_bytes()));
        let plain = || str::from_utf8(headers.get(EGRESS_CALLER)?.as_bytes()).ok();
        basic.or_else(|| Some(Login(plain()?.into())))
    }

    pub fn name_and_password(&self) -> (&str, &str) {
        self.0.split_once(':').unwrap_or((&self.0, ""))
    }
}

impl WrongLogins {
    /// How long a try must wait for its answer. A right one waits as a wrong one would, or the speed
    /// of the answer would tell them apart. `caller` is empty for a name that the policy lacks.
    pub fn wait(
        &self,
        address: IpAddr,
        caller: Name,
        is_right: bool,
        now: Time,
    ) -> Result<Duration, Refusal> {
        let key = (network_of(address), caller);
        if is_right && self.0.get(&key).is_some_and(|tries| tries.is_proven) {
            return Ok(Duration::ZERO);
        }
        if !self.0.contains_key(&key) && self.0.len() >= MAX_ADDRESSES {
            self.0.retain(|_, _| fastrand::bool());
        }
        let mut tries = self.0.entry(key).or_default();
        let wait = (tries.clear_at - now).saturating_sub(TRY_EVERY * (FREE_TRIES - 1));
        if wait > MAX_WAIT {
            let refusal = Refusal::new(
                Reason::TooManyLogins,
                "too many wrong passwords have come from this address",
            );
            return Err(Refusal { retry_after: Some(MAX_WAIT), ..refusal });
        }
        match is_right {
            true => tries.is_proven = true,
            false => tries.clear_at = tries.clear_at.max(now) + TRY_EVERY,
        }
        Ok(wait)
    }
}

/// One machine often has a whole IPv6 /64 to choose from.
fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use outpace_core::testing::START;

    use super::*;

    #[test]
    fn guesses_are_slowed_and_then_refused_but_a_known_caller_and_other_addresses_are_not() {
        let logins = WrongLogins::default();
        let wait = |address: &str, is_right, now| {
            logins.wait(address.parse().unwrap(), "a".into(), is_right, now).ok()
        };
        assert_eq!(wait("2001:db8::1", true, START), Some(Duration::ZERO));

        for address in ["2001:db8::2", "10.0.0.1"] {
            let waits: Vec<_> = (0..100).map_while(|_| wait(address, false, START)).collect();
            assert_eq!(
                (waits.len(), waits[4], waits[5], waits[14]),
                (15, Duration::ZERO, TRY_EVERY, MAX_WAIT)
            );
        }

        assert_eq!(wait("2001:db8::1", true, START), Some(Duration::ZERO));
        assert_eq!(wait("2001:db8::3", false, START), None);
        assert_eq!(wait("10.0.0.1", true, START), None);
        assert_eq!(wait("10.0.0.2", true, START), Some(Duration::ZERO));
        assert_eq!(wait("10.0.0.1", true, START + 2 * MAX_WAIT), Some(Duration::ZERO));
    }
}
