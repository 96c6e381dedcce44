//! A connection to one server or to a cluster. Commands are sent in order and never sent again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, ServerErrorKind, Value};

use super::connection::Connection;
use super::keys::{FORMAT_VERSION, Prefix};
use super::scripts::Script;
use crate::{StoreError, StoreResult};

/// Clones share the connection.
#[derive(Clone)]
pub struct Link {
    pub(super) to: Linked,
    pub(super) timeout: Duration,
    /// `server.store.prefix`.
    pub(super) prefix: Arc<str>,
}

#[derive(Clone)]
pub(super) enum Linked {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// A run of a cluster's slots, and where their primary is.
pub(super) struct SlotRange {
    pub slots: std::ops::RangeInclusive<u16>,
    /// Empty or `?` if it is the host that was asked.
    pub host: String,
    pub port: u16,
}

impl Link {
    /// The start of a key. Keys with the same `tag` are in one slot of a cluster, so one script
    /// can use them all.
    pub fn key(&self, tag: &str) -> String {
        self.prefix_of_format(FORMAT_VERSION).key(tag)
    }

    pub(super) fn global_key(&self, name: &str) -> String {
        self.prefix_of_format(FORMAT_VERSION).global_key(name)
    }

    pub fn prefix_of_format(&self, version: u32) -> Prefix {
        Prefix::new(&self.prefix, version)
    }

    /// A primary's `maxmemory-policy`, if that lets it drop keys. `None` also if it cannot be read.
    pub(super) async fn eviction_policy(&self) -> Option<String> {
        let mut command = redis::cmd("INFO");
        command.arg("memory");
        let reports: Vec<String> = match self.to {
            Linked::Cluster(_) => {
                self.query::<HashMap<String, _>>(&command).await.ok()?.into_values().collect()
            }
            Linked::Server(_) => vec![self.query(&command).await.ok()?],
        };
        let mut policies = reports
            .iter()
            .flat_map(|it| it.lines())
            .filter_map(|it| it.strip_prefix("maxmemory_policy:"));
        policies.find(|policy| *policy != "noeviction").map(String::from)
    }

    pub(super) async fn slot_ranges(&self) -> StoreResult<Vec<SlotRange>> {
        let ranges: Vec<Vec<Value>> = self.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let range = |range: &Vec<Value>| {
            let [first, last, Value::Array(primary), ..] = &range[..] else { return None };
            let number = |value| redis::from_redis_value_ref::<u16>(value).ok();
            let host = redis::from_redis_value_ref(primary.first()?).unwrap_or_default();
            Some(SlotRange {
                slots: number(first)?..=number(last)?,
                host,
                port: number(primary.get(1)?)?,
            })
        };
        Ok(ranges.iter().filter_map(range).collect())
    }

    /// Every key that matches `pattern`, on any primary. One may come twice.
    pub async fn scan(&self, pattern: &str) -> StoreResult<Vec<String>> {
        let slots = match self.to {
            Linked::Server(_) => vec![0],
            Linked::Cluster(_) => {
                let ranges = self.slot_ranges().await?.into_iter();
                let by_primary: BTreeMap<_, _> =
                    ranges.map(|it| ((it.host, it.port), *it.slots.start())).collect();
                by_primary.into_values().collect()
            }
        };
        let mut keys = Vec::new();
        for slot in slots {
            let mut cursor = 0;
            loop {
                let mut command = redis::cmd("SCAN");
                command.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(2000);
                let found: Vec<String>;
                (cursor, found) = within(self.timeout, self.send(&command, Some(slot))).await?;
                keys.extend(found);
                if cursor == 0u64 {
                    break;
                }
            }
        }
        Ok(keys)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> StoreResult<T> {
        within(self.timeout, self.send(command, None)).await
    }

    /// `keys` must have every key that the script uses, and one tag.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[Vec<u8>],
    ) -> StoreResult<T> {
        let command = |name, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(keys.len()).arg(keys).arg(arguments);
            command
        };
        let run = async {
            match self.send(&command("EVALSHA", script.hash()), None).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    self.send(&command("EVAL", script.text()), None).await
                }
                result => result,
            }
        };
        within(self.timeout, run).await
    }

    /// In a cluster it goes to the primary of `slot`, or else to that of its key.
    async fn send<T: FromRedisValue>(&self, command: &Cmd, slot: Option<u16>) -> RedisResult<T> {
        let value = match (self.to.clone(), slot) {
            (Linked::Server(mut server), _) => server.req_packed_command(command).await,
            (Linked::Cluster(mut cluster), None) => cluster.req_packed_command(command).await,
            (Linked::Cluster(mut cluster), Some(slot)) => {
                let primary =
                    SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master));
                cluster.route_command(command.clone(), RoutingInfo::SingleNode(primary)).await
            }
        };
        Ok(redis::from_redis_value(value?.extract_error()?)?)
    }
}

#[async_trait]
impl Connection for Link {
    async fn run(
        &self,
        script: &'static Script,
        keys: &[String],
        arguments: &[Vec<u8>],
    ) -> StoreResult<Vec<Vec<u8>>> {
        Link::run(self, script, keys, arguments).await
    }
}

pub fn too_slow(timeout: Duration) -> StoreError {
    StoreError(format!("the store did not answer within {timeout:?}"))
}

pub(super) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = RedisResult<T>>,
) -> StoreResult<T> {
    let failed = |error: RedisError| StoreError(format!("the store failed: {error}"));
    tokio::time::timeout(timeout, work).await.map_err(|_| too_slow(timeout))?.map_err(failed)
}
