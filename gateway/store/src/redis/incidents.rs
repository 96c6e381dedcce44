//! Incidents, in one set that sorts by id.

use std::convert::Infallible;
use std::sync::LazyLock;

use outpace_core::model::Incident;

use super::keys::Prefix;
use super::link::Link;
use super::scripts::Script;
use super::store::Redis;
use crate::{Store, StoreResult};

const KEY: &str = "incidents";

static RECORD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/incident.lua")));

impl Redis {
    /// Runs for as long as the connection does.
    pub(super) async fn write_incidents(&self, link: &Link) -> StoreResult<Infallible> {
        loop {
            self.write_waiting_incidents(link).await?;
            self.has_incidents.notified().await;
        }
    }

    /// An incident stays in the queue until Redis has confirmed it. Writing one twice is harmless.
    pub(super) async fn write_waiting_incidents(&self, link: &Link) -> StoreResult<()> {
        loop {
            let Some(incident) = self.unwritten_incidents.lock().front().cloned() else {
                return Ok(());
            };
            let json = serde_json::to_string(&incident).unwrap_or_default();
            let arguments = [
                format!("{} {json}", incident.id),
                self.oldest_id(),
                Incident::MAX_KEPT.to_string(),
                Incident::MAX_AGE.as_secs().to_string(),
            ];
            link.run::<()>(&RECORD, &[link.global_key(KEY)], &arguments.map(String::into_bytes))
                .await?;
            self.unwritten_incidents.lock().pop_front_if(|first| first.id == incident.id);
        }
    }

    pub(super) async fn read_incidents(
        &self,
        before: Option<&str>,
        limit: usize,
    ) -> StoreResult<Vec<Incident>> {
        let link = self.link()?;
        let newest = before.map_or("+".into(), |id| format!("({id}"));
        let mut command = redis::cmd("ZREVRANGEBYLEX");
        command.arg(link.global_key(KEY)).arg(newest).arg(format!("[{}", self.oldest_id()));
        let found: Vec<String> = link.query(command.arg("LIMIT").arg(0).arg(limit)).await?;
        let read = |entry: &String| serde_json::from_str(entry.split_once(' ')?.1).ok();
        Ok(found.iter().filter_map(read).collect())
    }

    fn oldest_id(&self) -> String {
        Incident::first_id_at(self.now() - Incident::MAX_AGE)
    }
}

/// Adds the incidents of an earlier format, whose entries are the same.
pub(super) async fn copy_from(link: &Link, old: &Prefix) -> StoreResult<()> {
    let key = link.global_key(KEY);
    let mut union = redis::cmd("ZUNIONSTORE");
    link.query::<u64>(union.arg(&key).arg(2).arg(&key).arg(old.global_key(KEY))).await?;
    link.query::<bool>(redis::cmd("EXPIRE").arg(key).arg(Incident::MAX_AGE.as_secs()))
        .await
        .map(drop)
}
