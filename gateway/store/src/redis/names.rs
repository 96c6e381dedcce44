//! The names and hash keys under which nodes store things. A node needs them before it joins, so they
//! are read and written on a connection of their own.

use std::collections::BTreeMap;

use super::address::Address;
use crate::StoreResult;

impl Address {
    pub async fn read_names(&self) -> StoreResult<BTreeMap<String, String>> {
        let link = self.connect_for_commands().await?;
        link.query(redis::cmd("HGETALL").arg(link.global_key("names"))).await
    }

    /// Adds or replaces `entries`, and keeps the others.
    pub async fn write_names(&self, entries: &BTreeMap<String, String>) -> StoreResult<()> {
        let link = self.connect_for_commands().await?;
        link.query(redis::cmd("HSET").arg(link.global_key("names")).arg(entries)).await
    }
}
