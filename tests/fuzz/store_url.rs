//! Stands in for the `redis` crate, which the policy asks about a store's URL. That parser is not
//! ours, and would bring many crates with it.

pub enum ConnectionAddr {
    Tcp(),
    TcpTls { insecure: bool },
}

pub struct ConnectionInfo(ConnectionAddr);

pub trait IntoConnectionInfo {
    fn into_connection_info(self) -> Result<ConnectionInfo, &'static str>;
}

impl IntoConnectionInfo for &str {
    fn into_connection_info(self) -> Result<ConnectionInfo, &'static str> {
        match self.split_once("://") {
            Some(("redis", _)) => Ok(ConnectionInfo(ConnectionAddr::Tcp())),
            Some(("rediss", _)) => Ok(ConnectionInfo(ConnectionAddr::TcpTls { insecure: false })),
            _ => Err("another scheme"),
        }
    }
}

impl ConnectionInfo {
    pub fn addr(&self) -> &ConnectionAddr {
        &self.0
    }

    pub fn redis_settings(&self) -> &ConnectionInfo {
        self
    }

    pub fn db(&self) -> i64 {
        0
    }
}
