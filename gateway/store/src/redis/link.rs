//! A connection to one server, to the primary that Sentinels name, or to a cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use outpace_core::model::{Sentinel, SharedStore, Topology};
use redis::aio::{AsyncPushSender, ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    FromRedisValue, IntoConnectionInfo, ProtocolVersion, PushInfo, RedisError, RedisResult,
    ServerErrorKind, TlsCertificates, TlsMode,
};

use crate::{StoreError, StoreResult};

/// In every key, so that a release with another layout keeps apart from this one.
const FORMAT_VERSION: u32 = 1;

/// How to reach the store.
pub struct Address {
    servers: Vec<ConnectionInfo>,
    topology: Topology,
    certificates: Option<TlsCertificates>,
    timeout: Duration,
    prefix: Arc<str>,
}

/// Commands are sent in order and never sent again. Clones share the connection.
#[derive(Clone)]
pub struct Link {
    connection: Connection,
    /// Redis closes a subscribed connection that has over 32 MiB to read, so bodies go on this other one.
    unsubscribed: Connection,
    timeout: Duration,
    prefix: Arc<str>,
}

#[derive(Clone)]
enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub struct Script {
    text: String,
    hash: String,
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
            topology: settings.topology.clone(),
            certificates: is_given.then_some(TlsCertificates { client_tls, root_cert }),
            timeout: settings.timeout,
            prefix: format!("{}:{FORMAT_VERSION}", settings.prefix).into(),
        })
    }

    /// Hosts and ports only.
    pub fn describe(&self) -> String {
        self.servers.iter().map(|server| server.addr().to_string()).collect::<Vec<_>>().join(", ")
    }

    /// The channel that nodes publish on. It names the database, since a server's databases share
    /// its channels.
    pub fn channel(&self) -> String {
        let database = self.servers.first().map_or(0, |server| server.redis_settings().db());
        format!("{}:news:{database}", self.prefix)
    }

    /// `on_push` is given what is published on [`Address::channel`], and is told of a lost connection.
    pub async fn connect(
        &self,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> StoreResult<Link> {
        self.open(Some(self.channel()), on_push).await
    }

    /// A connection that is told of nothing.
    pub async fn connect_for_commands(&self) -> StoreResult<Link> {
        self.open(None, drop).await
    }

    async fn open(
        &self,
        channel: Option<String>,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> StoreResult<Link> {
        let on_push = Arc::new(move |push| {
            on_push(push);
            Ok::<(), ()>(())
        });
        let connect = async {
            let primary = match self.topology {
                Topology::Cluster => None,
                _ => Some(self.primary().await?),
            };
            let open = || self.open_connection(primary.as_ref(), on_push.clone());
            let Some(channel) = channel else {
                return open().await.map(|only| (only.clone(), only));
            };
            let (mut connection, unsubscribed) = tokio::try_join!(open(), open())?;
            match &mut connection {
                Connection::Server(server) => server.subscribe(channel).await?,
                Connection::Cluster(cluster) => cluster.subscribe(channel).await?,
            }
            Ok((connection, unsubscribed))
        };
        // Each listed server may use up a whole timeout before the next is tried.
        let timeout = self.timeout * (1 + self.servers.len() as u32);
        let (connection, unsubscribed) = within(timeout, connect).await?;
        Ok(Link { connection, unsubscribed, timeout: self.timeout, prefix: self.prefix.clone() })
    }

    /// `primary` is `None` for a cluster.
    async fn open_connection(
        &self,
        primary: Option<&Client>,
        on_push: impl AsyncPushSender,
    ) -> RedisResult<Connection> {
        let Some(client) = primary else {
            let cluster = self.cluster().push_sender(on_push).build()?;
            return cluster.get_async_connection().await.map(Connection::Cluster);
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(on_push);
        client.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Server)
    }

    fn cluster(&self) -> ClusterClientBuilder {
        let builder = ClusterClientBuilder::new(self.servers.clone())
            .use_protocol(ProtocolVersion::RESP3)
            .connection_timeout(self.timeout)
            .response_timeout(self.timeout)
            // A script that may have run must not run again.
            .retries(0);
        self.certificates.iter().fold(builder, |builder, given| builder.certs(given.clone()))
    }

    async fn primary(&self) -> RedisResult<Client> {
        let first = self.servers.first().ok_or((ErrorKind::InvalidClientConfig, "no url"))?;
        let mut server = first.clone();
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

impl Link {
    /// The start of a key. Keys with the same `tag` are in one slot of a cluster, so one script
    /// can use them all.
    pub fn key(&self, tag: &str) -> String {
        format!("{}:{{{tag}}}", self.prefix)
    }

    /// The key of something that belongs to no partition. No partition can be named `*`.
    pub(super) fn global_key(&self, name: &str) -> String {
        format!("{}:{name}", self.key("*"))
    }

    /// The same store, on a connection that carries no admissions and no published messages.
    pub(super) fn for_bodies(&self) -> Link {
        Link { connection: self.unsubscribed.clone(), ..self.clone() }
    }

    /// A primary's `maxmemory-policy`, if that lets it drop keys. `None` also if it cannot be read.
    pub(super) async fn eviction_policy(&self) -> Option<String> {
        let mut command = redis::cmd("INFO");
        let reports: Vec<String> = match self.is_cluster() {
            true => self
                .query::<HashMap<String, _>>(command.arg("memory"))
                .await
                .ok()?
                .into_values()
                .collect(),
            false => vec![self.query(command.arg("memory")).await.ok()?],
        };
        let mut policies = reports
            .iter()
            .flat_map(|it| it.lines())
            .filter_map(|it| it.strip_prefix("maxmemory_policy:"));
        policies.find(|policy| *policy != "noeviction").map(String::from)
    }

    /// Whether a script is confined to the keys of one tag.
    pub fn is_cluster(&self) -> bool {
        matches!(self.connection, Connection::Cluster(_))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> StoreResult<T> {
        within(self.timeout, self.send(command)).await
    }

    /// `key` is `KEYS[1]`. The script may use any key with the same tag.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
        arguments: &[Vec<u8>],
    ) -> StoreResult<T> {
        let command = |name, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(1).arg(key).arg(arguments);
            command
        };
        let run = async {
            match self.send(&command("EVALSHA", &script.hash)).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    self.send(&command("EVAL", &script.text)).await
                }
                result => result,
            }
        };
        within(self.timeout, run).await
    }

    async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let value = match self.connection.clone() {
            Connection::Server(mut server) => server.req_packed_command(command).await,
            Connection::Cluster(mut cluster) => cluster.req_packed_command(command).await,
        };
        Ok(redis::from_redis_value(value?.extract_error()?)?)
    }
}

impl Script {
    pub fn new(text: impl Into<String>) -> Script {
        let text = text.into();
        Script { hash: redis::Script::new(&text).get_hash().to_owned(), text }
    }
}

pub fn too_slow(timeout: Duration) -> StoreError {
    StoreError(format!("the store did not answer within {timeout:?}"))
}

async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = RedisResult<T>>,
) -> StoreResult<T> {
    let failed = |error: RedisError| StoreError(format!("the store failed: {error}"));
    tokio::time::timeout(timeout, work).await.map_err(|_| too_slow(timeout))?.map_err(failed)
}
