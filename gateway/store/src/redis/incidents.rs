//! Incidents, in one set that sorts by id.

use std::sync::LazyLock;

use super::Redis;
use super::link::{Link, Script};
use super::roster::NODES_TAG;
use crate::StoreError;
use outpace_core::model::Incident;

static RECORD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/incident.lua")));

impl Redis {
    /// Runs for as long as the connection does.
    pub(super) async fn write_incidents(&self, link: &Link) -> StoreError {
        loop {
            if let Err(error) = self.write_waiting_incidents(link).await {
                return error;
            }
            self.has_incidents.notified().await;
        }
    }

    /// Writing one twice changes nothing, so each waits until the store is known to have it.
    pub(super) async fn write_waiting_incidents(&self, link: &Link) -> Result<(), StoreError> {
        loop {
            let Some(incident) = self.state.lock().incidents.front().cloned() else {
                return Ok(());
            };
            let json = serde_json::to_string(&incident).unwrap_or_default();
            let arguments = [
                format!("{} {json}", incident.id),
                self.oldest_id(),
                Incident::MAX_KEPT.to_string(),
                Incident::MAX_AGE.as_secs().to_string(),
            ];
            link.run::<()>(&RECORD, &key(link), &arguments.map(String::into_bytes)).await?;
            self.state.lock().incidents.pop_front_if(|first| first.id == incident.id);
        }
    }

    pub(super) async fn read_incidents(
        &self,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Incident>, StoreError> {
        let link = self.link()?;
        let newest = before.map_or("+".into(), |id| format!("({id}"));
        let mut command = redis::cmd("ZREVRANGEBYLEX");
        command.arg(key(&link)).arg(newest).arg(format!("[{}", self.oldest_id()));
        let found: Vec<String> = link.query(command.arg("LIMIT").arg(0).arg(limit)).await?;
        let read = |entry: &String| serde_json::from_str(entry.split_once(' ')?.1).ok();
        Ok(found.iter().filter_map(read).collect())
    }

    fn oldest_id(&self) -> String {
        Incident::first_id_at(self.clock.now() - Incident::MAX_AGE)
    }
}

fn key(link: &Link) -> String {
    format!("{}:incidents", link.key(NODES_TAG))
}
