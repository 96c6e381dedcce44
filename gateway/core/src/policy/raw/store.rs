//! `server.store` as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Flag, List, Secret, Span, Text};
use crate::model::OnFailure;

/// A Redis or Valkey through which several nodes share limits and pauses.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    /// redis://[USER:PASSWORD@]HOST:PORT[/DATABASE], or rediss:// for TLS. With cluster or
    /// sentinel, a list of their nodes.
    pub url: List<Secret>,
    /// In place of one in the URL.
    pub password: Option<Secret>,
    /// A PEM file of the roots to trust for rediss://. Default: the system's.
    pub ca: Option<Text>,
    /// The PEM file of a client certificate, for a store that asks for one.
    pub cert: Option<Text>,
    /// The PEM file of that certificate's key.
    pub key: Option<Text>,
    /// The URLs are nodes of a Redis Cluster. Default: false.
    pub cluster: Option<Flag>,
    /// The URLs are Sentinels.
    pub sentinel: Option<Sentinel>,
    /// Starts every key. Default: outpace.
    pub prefix: Option<Text>,
    /// A store that takes longer than this counts as down. Default: 1s.
    pub timeout: Option<Span>,
    /// What calls get while the store is down: this node's share, that share for share_for and then a
    /// 503, or a 503. Default: share.
    pub on_failure: Option<OnFailure>,
    /// How long the others leave a node its share once it has fallen silent. Default: 1m.
    pub share_for: Option<Span>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sentinel {
    /// The name under which the Sentinels watch the primary.
    pub master: Text,
    /// The Sentinels' own password.
    pub password: Option<Secret>,
}
