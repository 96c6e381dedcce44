//! How a shard reaches Redis. The simulation puts its own network here.

use std::sync::Arc;

use async_trait::async_trait;

use super::scripts::Script;
use crate::StoreResult;

#[async_trait]
pub trait Connector: Send + Sync {
    /// `on_push` gets each message that is published on the shard's channel, before any later reply.
    async fn connect(&self, on_push: OnPush) -> StoreResult<Box<dyn Connection>>;
}

/// Runs reach Redis in the order in which they are first polled, and none is sent twice.
#[async_trait]
pub trait Connection: Send + Sync {
    async fn run(
        &self,
        script: &'static Script,
        keys: &[String],
        arguments: &[Vec<u8>],
    ) -> StoreResult<Vec<Vec<u8>>>;
}

pub type OnPush = Arc<dyn Fn(Push<'_>) + Send + Sync>;

pub enum Push<'a> {
    Message(&'a [u8]),
    Closed,
}
