use std::path::Path;
use std::time::Duration;

use url::Url;

use super::each;
use crate::model::{Sentinel, SharedStore, Topology};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw::{self, OnFailure};

/// A lease must be renewed, and a failure noticed, well within its ten seconds.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(5);

pub fn store(raw: &raw::Store, folder: &Path) -> Checked<SharedStore> {
    let secret = |given: &Option<raw::Secret>| given.as_ref().map(|secret| secret.0.clone());
    let cluster = raw.cluster.as_ref().is_some_and(|cluster| cluster.0);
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

    let prefix = raw.prefix.as_ref().map_or("outpace".into(), |prefix| prefix.0.to_string());
    ensure(!prefix.contains(['{', '}']), "it cannot hold { or }").at("prefix")?;
    let timeout = raw::Span::or(&raw.timeout, Duration::from_secs(1));
    let sound = (Duration::from_millis(10)..=LONGEST_TIMEOUT).contains(&timeout);
    ensure(sound, "it must be from 10ms to 5s").at("timeout")?;
    Ok(SharedStore {
        urls: raw.url.iter().map(|url| url.0.clone()).collect(),
        password: secret(&raw.password),
        ca: raw.ca.as_ref().map(|ca| folder.join(&ca.0)),
        topology,
        prefix,
        timeout,
        shares: raw.on_failure != Some(OnFailure::Refuse),
    })
}

/// Whether it uses TLS, and its database. No error quotes the URL, which may hold a password.
fn server(url: &raw::Secret) -> Checked<(bool, i64)> {
    let malformed = || {
        Mistake::new(
            "it must be redis://HOST:PORT or rediss://HOST:PORT; \
             a password with special characters goes in `password`",
        )
    };
    let url = Url::parse(&url.0).map_err(|_| malformed())?;
    let tls = match url.scheme() {
        "redis" | "valkey" => false,
        // The Redis client takes the fragment `#insecure` to mean that any certificate will do.
        "rediss" | "valkeys" if url.fragment().is_none() => true,
        _ => return Err(malformed()),
    };
    let is_wildcard = |host: &str| matches!(host, "0.0.0.0" | "[::]");
    let is_protocol = |value: &str| matches!(value, "2" | "3" | "resp2" | "resp3");
    if url.host_str().is_none_or(is_wildcard)
        || url.query_pairs().any(|(name, value)| name == "protocol" && !is_protocol(&value))
    {
        return Err(malformed());
    }
    match url.path().trim_matches('/') {
        "" => Ok((tls, 0)),
        database => Ok((tls, database.parse().map_err(|_| malformed())?)),
    }
}
