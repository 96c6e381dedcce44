//! Checks `server.store`.

use std::path::Path;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::Url;

use super::common::each;
use crate::model::{OnFailure, Sentinel, SharedStore, Topology};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw;

/// A node counts as gone after ten seconds. It must be heard from, or notice that the store is down,
/// well before then.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A node that only misses a heartbeat or two must not lose its share and its slots.
const SHORTEST_SHARE: Duration = Duration::from_secs(5);

pub fn store(raw: &raw::Store, folder: &Path) -> Checked<SharedStore> {
    let secret = |given: &Option<raw::Secret>| given.as_ref().map(|secret| secret.0.clone());
    let cluster = raw::Flag::or(&raw.cluster, false);
    ensure(!cluster || raw.sentinel.is_none(), "a store has `cluster` or `sentinel`, not both")?;
    let topology = match &raw.sentinel {
        Some(sentinel) => Topology::Sentinel(Sentinel {
            master: sentinel.master.0.to_string(),
            password: secret(&sentinel.password),
        }),
        None if cluster => Topology::Cluster,
        None => Topology::Server,
    };

    let servers = each(&raw.url, server).at("url")?;
    let &(tls, database) = servers.first().ok_or_else(|| Mistake::new("it is empty")).at("url")?;
    let several = "several URLs need `cluster: true` or `sentinel`";
    ensure(servers.len() == 1 || topology != Topology::Server, several).at("url")?;
    let alike = servers.iter().all(|server| *server == (tls, database));
    ensure(alike, "the URLs must have the same scheme and database").at("url")?;
    ensure(!cluster || database == 0, "a cluster has only database 0").at("url")?;
    ensure(tls || raw.ca.is_none(), "it needs a rediss:// URL").at("ca")?;

    ensure(tls || raw.cert.is_none(), "it needs a rediss:// URL").at("cert")?;
    ensure(raw.cert.is_some() == raw.key.is_some(), "`cert` and `key` go together")?;
    let on_failure = raw.on_failure.unwrap_or(OnFailure::Share);
    let shares = on_failure != OnFailure::Refuse;
    ensure(
        shares || raw.share_for.is_none(),
        "under `on_failure: refuse` no node has a share, so remove this",
    )
    .at("share_for")?;
    let share_for = raw::Span::or(&raw.share_for, Duration::from_secs(60));
    ensure(share_for >= SHORTEST_SHARE, "it must be at least 5s").at("share_for")?;

    let prefix = raw.prefix.as_ref().map_or("outpace".into(), |prefix| prefix.0.to_string());
    ensure(!prefix.contains(['{', '}']), "it cannot hold { or }").at("prefix")?;
    let timeout = raw::Span::or(&raw.timeout, Duration::from_secs(1));
    let valid = (Duration::from_millis(10)..=LONGEST_TIMEOUT).contains(&timeout);
    ensure(valid, "it must be from 10ms to 5s").at("timeout")?;
    Ok(SharedStore {
        urls: raw.url.iter().map(|url| url.0.clone()).collect(),
        password: secret(&raw.password),
        ca: raw.ca.as_ref().map(|ca| folder.join(&ca.0)),
        topology,
        prefix,
        timeout,
        on_failure,
        share_for,
        identity: raw
            .cert
            .as_ref()
            .zip(raw.key.as_ref())
            .map(|(cert, key)| (folder.join(&cert.0), folder.join(&key.0))),
    })
}

/// Returns whether the URL uses TLS, and its database.
///
/// It accepts the TCP URLs that the `redis` crate accepts, which the core cannot depend on. No
/// error quotes the URL, which may hold a password.
fn server(url: &raw::Secret) -> Checked<(bool, i64)> {
    let form = "it must be redis://HOST:PORT or rediss://HOST:PORT; \
                a password with special characters goes in `password`";
    let url = Url::parse(&url.0).map_err(|_| Mistake::new(form))?;
    let tls = matches!(url.scheme(), "rediss" | "valkeys");
    let protocol = url.query_pairs().filter(|(name, _)| name == "protocol").last();
    let is_utf8 = |text| percent_decode_str(text).decode_utf8().is_ok();
    let valid = (tls || matches!(url.scheme(), "redis" | "valkey"))
        // The Redis client takes the fragment `#insecure` to mean that any certificate will do.
        && !(tls && url.fragment().is_some())
        && url.host_str().is_some_and(|host| !matches!(host, "0.0.0.0" | "[::]"))
        && protocol.is_none_or(|(_, version)| matches!(&*version, "2" | "3" | "resp2" | "resp3"))
        && url.password().into_iter().chain([url.username()]).all(is_utf8);
    let database = match url.path().trim_matches('/') {
        "" => Some(0),
        number => number.parse().ok(),
    };
    Ok((tls, database.filter(|_| valid).ok_or_else(|| Mistake::new(form))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each result is that of `into_connection_info` in redis 1.8, less Unix sockets and
    /// `#insecure`.
    #[test]
    fn a_url_is_read_as_the_redis_client_reads_it() {
        let read = |url: &str| server(&raw::Secret(url.into())).ok();
        for (url, tls, database) in [
            ("redis://store", false, 0),
            ("REDIS://store:6380/", false, 0),
            ("valkey://[::1]/3/", false, 3),
            ("rediss://ann:p%40ss@store/2", true, 2),
            ("valkeys://:p@ss@store", true, 0),
            ("redis://store#insecure", false, 0),
            ("redis://store/?protocol=resp3&other=1", false, 0),
            ("redis://store?protocol=9&protocol=2", false, 0),
        ] {
            assert_eq!(read(url), Some((tls, database)), "{url}");
        }
        for url in [
            "store:6379",
            "http://store",
            "redis://",
            "redis:store",
            "unix:///run/redis.sock",
            "redis+unix:///run/redis.sock",
            "redis://0.0.0.0",
            "redis://[0::0]:6379",
            "redis://store:65536",
            "redis://store/one",
            "redis://store/1/2",
            "redis://:p/ss@store",
            "redis://:%ff@store",
            "redis://%ff:p@store",
            "redis://store?protocol=2&protocol=9",
            "rediss://store#insecure",
            "rediss://store#",
        ] {
            assert_eq!(read(url), None, "{url}");
        }
    }
}
