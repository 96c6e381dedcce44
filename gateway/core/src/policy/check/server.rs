//! Checks the `server` section.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;

use super::common::{at_least_one, each, non_empty};
use super::store::store;
use crate::model::Origin;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw::Either;
use crate::policy::{HistorySettings, KeyPairFiles, Server, UpstreamProxy, raw};

const MAX_THREADS: usize = 1024;
/// Enough for the lines that every scrape has, and a few budgets.
const MIN_METRIC_LINES: usize = 1000;
const MIN_SECRET_LENGTH: usize = 16;

pub fn server(raw: &raw::Server, folder: &Path, has_callers: bool) -> Checked<Server> {
    let address = |given, port| raw::Address::or(given, (Ipv4Addr::LOCALHOST, port).into());
    let secret = |given: &Option<raw::Secret>| given.as_ref().map(|secret| secret.0.clone());
    let path = |text: &raw::Text| folder.join(&text.0);
    let files = |pair: &raw::KeyPair| KeyPairFiles { cert: path(&pair.cert), key: path(&pair.key) };
    let host = |name: &raw::Text| {
        let invalid = || Mistake::new(format!("`{}` is not a host name", name.0));
        Origin::parse(&name.0, false).map(|origin| origin.host).ok_or_else(invalid)
    };
    let upstream_proxy = raw.upstream_proxy.as_ref().map(UpstreamProxy::check);
    let store = raw.store.as_ref().map(|raw| store(raw, folder));
    let max_connections = at_least_one(&raw.max_connections).at("max_connections");
    let server = Server {
        listen: address(&raw.listen, 8080),
        admin: address(&raw.admin, 8081),
        admin_token: secret(&raw.admin_token),
        admin_read_token: secret(&raw.admin_read_token),
        allow_from: networks(non_empty(&raw.allow_from).at("allow_from")?.unwrap_or_default()),
        allow_private: networks(&raw.allow_private),
        names: each(&raw.names, host).at("names")?,
        state_dir: raw.state_dir.as_ref().map_or_else(|| folder.join(".outpace"), path),
        secret: raw.secret.iter().flat_map(|all| all.iter()).map(|it| it.0.clone()).collect(),
        tls: raw.tls.as_ref().map(files),
        ca: raw.ca.as_ref().map(files),
        upstream_ca: raw.upstream_ca.as_ref().map(path),
        upstream_proxy: upstream_proxy.transpose().at("upstream_proxy")?,
        drain: raw::Span::or(&raw.drain, Duration::from_secs(30)),
        threads: at_least_one(&raw.threads).at("threads")?,
        cache_size: raw::Size::or(&raw.cache_size, 256 << 20),
        cache_disk: raw.cache_disk.as_ref().map(|size| size.0).filter(|size| *size > 0),
        max_connections: max_connections?.unwrap_or(50_000),
        max_metric_lines: raw::Count::or(&raw.max_metric_lines, 50_000),
        history: history(&raw.history).at("history")?,
        store: store.transpose().at("store")?,
    };
    let too_many = format!("it can be at most {MAX_THREADS}");
    ensure(server.threads <= Some(MAX_THREADS), &too_many).at("threads")?;
    let too_few = format!("it must be at least {MIN_METRIC_LINES}");
    ensure(server.max_metric_lines >= MIN_METRIC_LINES, &too_few).at("max_metric_lines")?;
    if let Some(size) = server.cache_disk {
        ensure(size >= 1 << 20, "it must be at least 1MiB, or 0 for no disk").at("cache_disk")?;
        let no_memory =
            "a reply on the disk is served through memory, so `cache_size` must be at least 1MiB";
        ensure(server.cache_size >= 1 << 20, no_memory).at("cache_disk")?;
    }
    let no_secret = "nodes that share a store need the same `server.secret`";
    ensure(server.store.is_none() || !server.secret.is_empty(), no_secret).at("store")?;
    ensure(raw.secret.is_none() || !server.secret.is_empty(), "the list is empty").at("secret")?;
    check_listeners(&server, has_callers)?;
    Ok(server)
}

fn history(raw: &Option<Either<raw::Flag, raw::History>>) -> Checked<Option<HistorySettings>> {
    const DAY: Duration = Duration::from_secs(86_400);
    let raw = match raw {
        Some(Either::Short(raw::Flag(false))) => return Ok(None),
        Some(Either::Long(raw)) => raw,
        _ => &raw::History::default(),
    };
    let keep = raw::Span::or(&raw.keep, 400 * DAY);
    ensure(keep >= DAY, "it must be at least 1d").at("keep")?;
    Ok(Some(HistorySettings {
        keep,
        max_rows: at_least_one(&raw.max_rows).at("max_rows")?.unwrap_or(100_000),
    }))
}

pub fn weak_secret(server: &Server) -> Option<Mistake> {
    let warning = format!(
        "a secret of under {MIN_SECRET_LENGTH} characters can be guessed, and it protects API \
         keys and stored calls; `openssl rand -hex 24` makes a sound one"
    );
    let weak = server.secret.first().is_some_and(|secret| secret.len() < MIN_SECRET_LENGTH);
    weak.then(|| Mistake::new(warning).at("secret"))
}

/// Refuses listeners that anyone on the network could use, and addresses or tokens that clash.
fn check_listeners(server: &Server, has_callers: bool) -> Checked<()> {
    let local = |address: SocketAddr| address.ip().to_canonical().is_loopback();
    let guarded = local(server.listen) || has_callers || !server.allow_from.is_empty();
    let open = "an address other than loopback needs `callers` or `server.allow_from`, \
                or anyone could use the gateway";
    ensure(guarded, open).at("listen")?;
    let guarded = local(server.admin) || server.admin_token.is_some();
    ensure(guarded, "an address other than loopback needs `server.admin_token`").at("admin")?;
    let apart = server.listen != server.admin || server.listen.port() == 0;
    ensure(apart, "`listen` and `admin` cannot be the same address; give them different ports")
        .at("admin")?;
    let (full, read) = (&server.admin_token, &server.admin_read_token);
    let valid = read.is_none() || (full.is_some() && full != read);
    ensure(valid, "it needs an `admin_token`, and the two tokens must differ")
        .at("admin_read_token")
}

fn networks(list: &[raw::Network]) -> Vec<IpNet> {
    list.iter().map(|network| network.0.trunc()).collect()
}
