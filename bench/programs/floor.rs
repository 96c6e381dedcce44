//! `floor LISTEN ORIGIN`: Pingora's own proxy passing calls through on one thread, with the
//! gateway's allocator. It does nothing else, so it shows what Pingora itself costs.

use std::net::SocketAddr;

use anyhow::Context;
use async_trait::async_trait;
use pingora::server::Server;
use pingora::upstreams::peer::HttpPeer;
use pingora_proxy::{ProxyHttp, Session, http_proxy_service};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct PassThrough(SocketAddr);

#[async_trait]
impl ProxyHttp for PassThrough {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> pingora::Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.0, false, String::new())))
    }
}

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (listen, origin) = args.next().zip(args.next()).context("usage: floor LISTEN ORIGIN")?;
    let mut server = Server::new(None)?;
    server.bootstrap();
    let mut proxy = http_proxy_service(&server.configuration, PassThrough(origin.parse()?));
    proxy.add_tcp(&listen);
    server.add_service(proxy);
    server.run_forever()
}
