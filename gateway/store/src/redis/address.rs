//! Connects to one server, to the primary that Sentinels name, or to a cluster or one of its primaries.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use outpace_core::model::{Sentinel, SharedStore, Topology};
use parking_lot::Mutex;
use redis::aio::AsyncPushSender;
use redis::cluster::ClusterClientBuilder;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, ErrorKind,
    IntoConnectionInfo, ProtocolVersion, PushInfo, PushKind, RedisResult, TlsCertificates, TlsMode,
    Value,
};

use super::connection::{OnPush, Push};
use super::keys::{FORMAT_VERSION, Prefix, ShardKeys};
use super::link::{Link, Linked, within};
use crate::{StoreError, StoreResult};

/// How to reach the store.
pub struct Address {
    servers: Vec<ConnectionInfo>,
    /// A cluster's primaries when it was last asked, for when none of `servers` is left.
    primaries: Mutex<Vec<ConnectionInfo>>,
    topology: Topology,
    certificates: Option<TlsCertificates>,
    timeout: Duration,
    prefix: Arc<str>,
}

impl Address {
    pub fn new(settings: &SharedStore) -> anyhow::Result<Address> {
        let server = |url: &String| {
            let info =
                url.as_str().into_connection_info().ok().context("a bad server.store.url")?;
            // RESP3 carries published messages on the same connection, in order with replies.
            let mut login = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
            if let Some(password) = &settings.password {
                login = login.set_password(password);
            }
            let tcp = info.tcp_settings().clone().set_nodelay(true);
            anyhow::Ok(info.set_redis_settings(login).set_tcp_settings(tcp))
        };
        let read = |key: &str, path: &std::path::PathBuf| {
            let pem = std::fs::read(path)
                .with_context(|| format!("cannot read server.store.{key} {}", path.display()))?;
            let holds_one = pem::parse_many(&pem).is_ok_and(|blocks| !blocks.is_empty());
            anyhow::ensure!(holds_one, "server.store.{key} {} is not PEM", path.display());
            Ok(pem)
        };
        let identity = |(cert, key): &(_, _)| {
            anyhow::Ok(ClientTlsConfig {
                client_cert: read("cert", cert)?,
                client_key: read("key", key)?,
            })
        };
        let client_tls = settings.identity.as_ref().map(identity).transpose()?;
        let root_cert = settings.ca.as_ref().map(|path| read("ca", path)).transpose()?;
        let is_given = client_tls.is_some() || root_cert.is_some();
        Ok(Address {
            servers: settings.urls.iter().map(server).collect::<Result<_, _>>()?,
            primaries: Mutex::default(),
            topology: settings.topology.clone(),
            certificates: is_given.then_some(TlsCertificates { client_tls, root_cert }),
            timeout: settings.timeout,
            prefix: settings.prefix.as_str().into(),
        })
    }

    /// Hosts and ports only.
    pub fn describe(&self) -> String {
        self.servers.iter().map(|server| server.addr().to_string()).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.topology == Topology::Cluster
    }

    pub(super) fn database(&self) -> i64 {
        self.servers.first().map_or(0, |server| server.redis_settings().db())
    }

    /// The channel of what is published for no one shard.
    pub(super) fn signals(&self) -> String {
        Prefix::new(&self.prefix, FORMAT_VERSION).channel(self.database(), "signals")
    }

    /// A connection that is told of nothing.
    pub async fn connect_for_commands(&self) -> StoreResult<Link> {
        self.open(None, None).await
    }

    pub(super) async fn subscribe_to_signals(&self, on_push: OnPush) -> StoreResult<Link> {
        self.open(None, Some((self.signals(), on_push))).await
    }

    /// Connects to the very server that has the shard. Only there do messages keep their order with replies.
    pub(super) async fn subscribe_to_shard(
        &self,
        keys: &ShardKeys,
        on_push: OnPush,
    ) -> StoreResult<Link> {
        let server = if self.is_cluster() { Some(self.primary_of(keys.slot).await?) } else { None };
        self.open(server, Some((keys.channel.clone(), on_push))).await
    }

    /// Asks one of the cluster's nodes after another, until one answers.
    async fn primary_of(&self, slot: u16) -> StoreResult<ConnectionInfo> {
        let mut failure = StoreError(format!("no primary of the cluster has slot {slot}"));
        let mut known = self.known_servers();
        fastrand::shuffle(&mut known);
        for asked in known {
            let ranges = async { self.open(Some(asked.clone()), None).await?.slot_ranges().await };
            let Ok(ranges) = ranges.await.map_err(|error| failure = error) else { continue };
            let primaries: Vec<_> =
                ranges.iter().map(|it| moved(&asked, &it.host, it.port)).collect();
            if let Some(index) = ranges.iter().position(|range| range.slots.contains(&slot)) {
                self.primaries.lock().clone_from(&primaries);
                return Ok(primaries[index].clone());
            }
        }
        Err(failure)
    }

    fn known_servers(&self) -> Vec<ConnectionInfo> {
        let mut known = [&self.servers[..], &self.primaries.lock()].concat();
        known.sort_by_cached_key(|server| server.addr().to_string());
        known.dedup_by(|one, other| one.addr().to_string() == other.addr().to_string());
        known
    }

    /// Without a `server`, it connects to the cluster as a whole, or else to the one primary.
    async fn open(
        &self,
        server: Option<ConnectionInfo>,
        subscription: Option<(String, OnPush)>,
    ) -> StoreResult<Link> {
        // Each listed server may use up a whole timeout before the next is tried.
        let tries = if server.is_some() { 1 } else { 1 + self.servers.len() as u32 };
        let (channel, on_push) = subscription.unzip();
        let connect = async {
            let mut to = match server {
                None if self.is_cluster() => {
                    let cluster = self.cluster().push_sender(push_sender(on_push)).build()?;
                    Linked::Cluster(cluster.get_async_connection().await?)
                }
                server => {
                    let config = AsyncConnectionConfig::new()
                        .set_connection_timeout(None)
                        .set_response_timeout(None)
                        .set_push_sender(push_sender(on_push));
                    let client = self.client(server).await?;
                    Linked::Server(
                        client.get_multiplexed_async_connection_with_config(&config).await?,
                    )
                }
            };
            match (&mut to, channel) {
                (_, None) => {}
                (Linked::Server(server), Some(channel)) => server.subscribe(channel).await?,
                (Linked::Cluster(cluster), Some(channel)) => cluster.subscribe(channel).await?,
            }
            Ok(to)
        };
        let to = within(self.timeout * tries, connect).await?;
        Ok(Link { to, timeout: self.timeout, prefix: self.prefix.clone() })
    }

    fn cluster(&self) -> ClusterClientBuilder {
        let builder = ClusterClientBuilder::new(self.known_servers())
            .use_protocol(ProtocolVersion::RESP3)
            .connection_timeout(self.timeout)
            .response_timeout(self.timeout)
            // A script that may have run must not run again.
            .retries(0);
        self.certificates.iter().fold(builder, |builder, given| builder.certs(given.clone()))
    }

    async fn client(&self, server: Option<ConnectionInfo>) -> RedisResult<Client> {
        let first = self.servers.first().ok_or((ErrorKind::InvalidClientConfig, "no url"))?;
        let mut server = server.unwrap_or_else(|| first.clone());
        if let Topology::Sentinel(sentinel) = &self.topology {
            let found = self.sentinels(sentinel, first)?.build()?.async_get_client().await?;
            server = server.set_addr(found.get_connection_info().addr().clone());
        }
        match &self.certificates {
            Some(given) => Client::build_with_tls(server, given.clone()),
            None => Client::open(server),
        }
    }

    fn sentinels(
        &self,
        sentinel: &Sentinel,
        first: &ConnectionInfo,
    ) -> RedisResult<SentinelClientBuilder> {
        let addresses = self.servers.iter().map(|server| server.addr().clone());
        let mut builder =
            SentinelClientBuilder::new(addresses, &sentinel.master, SentinelServerType::Master)?;
        if let Some(name) = first.redis_settings().username() {
            builder = builder.set_client_to_redis_username(name);
        }
        if let Some(password) = first.redis_settings().password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(password) = &sentinel.password {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if matches!(first.addr(), ConnectionAddr::TcpTls { .. }) {
            builder = builder
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_sentinel_tls_mode(TlsMode::Secure);
        }
        if let Some(given) = &self.certificates {
            builder = builder
                .set_client_to_redis_certificates(given.clone())
                .set_client_to_sentinel_certificates(given.clone());
        }
        Ok(builder)
    }
}

/// `server` at another host and port, with the same login and the same use of TLS.
fn moved(server: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = server.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
        &mut address
    {
        *port = new_port;
        if !["", "?"].contains(&new_host) {
            *host = new_host.into();
        }
    }
    server.clone().set_addr(address)
}

fn push_sender(on_push: Option<OnPush>) -> impl AsyncPushSender {
    move |push: PushInfo| {
        match (&on_push, &push.kind, &push.data[..]) {
            (Some(on_push), PushKind::Disconnection, _) => on_push(Push::Closed),
            (Some(on_push), PushKind::Message, [_, Value::BulkString(bytes)]) => {
                on_push(Push::Message(bytes))
            }
            _ => {}
        }
        Ok::<(), ()>(())
    }
}
