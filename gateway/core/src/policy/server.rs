//! The gateway's own settings: the policy's `server` section, once it is checked.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::UpstreamProxy;
use crate::model::{Name, SharedStore};

/// Defaults are filled in, and paths are absolute.
#[derive(Clone, PartialEq)]
pub struct Server {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub admin_token: Option<String>,
    pub admin_read_token: Option<String>,
    /// If it is empty, anyone may connect.
    pub allow_from: Vec<IpNet>,
    pub allow_private: Vec<IpNet>,
    /// Names by which callers and browsers may address the gateway, in lower case.
    pub names: Vec<Name>,
    pub state_dir: PathBuf,
    /// The first is for new data. Empty if the gateway is to make one.
    pub secret: Vec<String>,
    pub tls: Option<KeyPairFiles>,
    pub ca: Option<KeyPairFiles>,
    pub upstream_ca: Option<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub drain: Duration,
    pub threads: Option<usize>,
    pub cache_size: u64,
    pub cache_disk: Option<u64>,
    pub max_connections: usize,
    /// A scrape of `/metrics` has fewer lines than this.
    pub max_metric_lines: usize,
    /// `None` if no usage is recorded.
    pub history: Option<HistorySettings>,
    /// `None` for the embedded store.
    pub store: Option<SharedStore>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct HistorySettings {
    pub keep: Duration,
    /// For one day.
    pub max_rows: usize,
}

#[derive(Clone, PartialEq)]
pub struct KeyPairFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Server {
    pub fn admits(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.allow_from.is_empty() || self.allow_from.iter().any(|net| net.contains(&peer))
    }
}
