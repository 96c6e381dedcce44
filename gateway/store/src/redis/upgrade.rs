//! Takes over from nodes of format 1. They cannot share budgets with this format, so the two never
//! admit at the same time.
//!
//! A node waits until none of them is running, shuts them out, and copies their meters, pauses and
//! incidents. Each copy is made only if there is none yet, so nodes may do this together, and after a
//! crash. Format 1's keys are left to expire.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use futures_util::{StreamExt, TryStreamExt, stream};
use outpace_core::model::{Amount, Partition, ReserveId, Scope, Time};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::keys::{Prefix, meters_table};
use super::limit_spec::{self, LimitSpec};
use super::link::Link;
use super::scripts::{IMPORT, Script};
use super::state::NODE_TIMEOUT;
use super::store::Redis;
use super::{incidents, wire};
use crate::{StoreError, StoreResult};

const COPYING: &str = "being copied to format 2";
const COPIED: &str = "replaced by format 2";
const COPIES_AT_ONCE: usize = 32;

static FENCE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/fence.lua")));

#[derive(Default)]
pub struct Upgrade {
    has_seen_old_nodes: bool,
    /// Old nodes may still be reconnecting after an outage, until this time.
    may_return_until: Option<Instant>,
    has_failed: bool,
}

/// The argument of `lua/import.lua`.
#[derive(Serialize)]
struct Import<'a> {
    scope: Scope,
    /// `None` for a pause.
    limit: Option<limit_spec::Text<&'a LimitSpec>>,
    log: Vec<(Time, ReserveId, Amount)>,
    flying: Vec<(Time, ReserveId, Amount)>,
}

#[derive(Deserialize)]
struct OldMeter {
    limit: LimitSpec,
    scope: Scope,
}

impl Upgrade {
    pub fn note_failure(&mut self) {
        self.has_failed = self.has_seen_old_nodes;
    }

    /// Gives the reason why this node must still wait, if there is one.
    pub async fn run(&mut self, store: &Redis, link: &Link) -> StoreResult<Option<StoreError>> {
        let old = link.prefix_of_format(1);
        let key = old.global_key("nodes");
        if store.is_upgraded.load(Ordering::Relaxed) {
            // Redis may have come back without it.
            return link.query::<()>(redis::cmd("SET").arg(key).arg(COPIED)).await.map(|()| None);
        }
        if std::mem::take(&mut self.has_failed) {
            self.may_return_until = Some(Instant::now() + NODE_TIMEOUT);
        }
        let only_looks = self.may_return_until.is_some_and(|until| Instant::now() < until);
        let text = if only_looks { "" } else { COPYING };
        let (running, stage): (usize, String) =
            link.run(&FENCE, std::slice::from_ref(&key), &[text.into()]).await?;
        self.has_seen_old_nodes |= running > 0;
        store.awaits_upgrade.store(stage.is_empty(), Ordering::Relaxed);
        if stage.is_empty() {
            let error = "nodes of an earlier release are using the store; this node starts when they have stopped";
            return Ok(Some(StoreError(error.into())));
        }
        if stage != COPIED {
            copy_all(store, link, &old).await?;
            link.query::<()>(redis::cmd("SET").arg(key).arg(COPIED)).await?;
        }
        store.is_upgraded.store(true, Ordering::Relaxed);
        Ok(None)
    }
}

async fn copy_all(store: &Redis, link: &Link, old: &Prefix) -> StoreResult<()> {
    let keys = link.scan(&old.pattern("{[^*]*")).await?;
    let copies = stream::iter(keys).map(|key| async move { copy(store, link, old, &key).await });
    copies.buffer_unordered(COPIES_AT_ONCE).try_collect::<()>().await?;
    incidents::copy_from(link, old).await
}

async fn copy(store: &Redis, link: &Link, old: &Prefix, key: &str) -> StoreResult<()> {
    let parts = old.strip(key).and_then(|rest| rest.strip_prefix('{')?.split_once("}:"));
    let Some((partition, rest)) = parts else { return Ok(()) };
    let (partition, pause) = (Partition::new(partition), rest.strip_prefix("gate:"));
    let is_meter =
        rest.starts_with("meter:") && !rest.ends_with(" log") && !rest.ends_with(" flying");
    if pause.is_none() && !is_meter {
        return Ok(());
    }
    let Some(stored) = link.query::<Option<Vec<u8>>>(redis::cmd("GET").arg(key)).await? else {
        return Ok(());
    };
    let meter: Option<OldMeter> = is_meter.then(|| wire::decode(&stored)).transpose()?;
    let import = Import {
        scope: meter
            .as_ref()
            .map_or(Scope::from_stored(pause.unwrap_or_default()), |it| it.scope.clone()),
        limit: meter.as_ref().map(|meter| limit_spec::Text(&meter.limit)),
        log: read_log(link, &format!("{key} log")).await?,
        flying: read_log(link, &format!("{key} flying")).await?,
    };
    let table = meter.as_ref().map(|meter| meters_table(&meter.limit.name));
    for shard in store.shards_with(&partition, &import.scope) {
        let batch = shard.batch(Some(&partition), None);
        let keys = shard.keys.for_run(&partition, &table);
        link.run::<()>(&IMPORT, &keys, &[batch, wire::encode(&import), stored.clone()]).await?;
    }
    Ok(())
}

/// A member is the reserve and the amount as big-endian doubles, and then a tag. Its score is the end.
async fn read_log(link: &Link, key: &str) -> StoreResult<Vec<(Time, ReserveId, Amount)>> {
    let members: Vec<(Vec<u8>, f64)> =
        link.query(redis::cmd("ZRANGE").arg(key).arg(0).arg(-1).arg("WITHSCORES")).await?;
    let entry = |(member, end): &(Vec<u8>, f64)| {
        let (reserve_id, rest) = member.split_first_chunk()?;
        let [reserve_id, amount] =
            [reserve_id, rest.first_chunk()?].map(|it| f64::from_be_bytes(*it));
        Some((
            Time::from_micros(*end as i64),
            ReserveId(reserve_id as u32),
            Amount::from_micros(amount as i64),
        ))
    };
    Ok(members.iter().filter_map(entry).collect())
}
