//! A provider that misbehaves below the level of HTTP.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::raw::Socket;
use super::{Error, Wire};

/// Reads each head, though no body, and sends the bytes that its script gives for the target.
pub struct Faulty {
    pub address: SocketAddr,
    wire: Wire,
    targets: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

/// What a [`Faulty`] provider does after it has sent the bytes of its script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    NextCall,
    Close,
    Reset,
    /// Neither reads nor writes again.
    Stall,
    /// Sends the same bytes over and over.
    Repeat,
}

type Script = Arc<dyn Fn(&str) -> (Vec<u8>, Then) + Send + Sync>;

impl Faulty {
    pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

    /// On [`Wire::Tls`], h2's preface is read as a head, so the script gets the target `*`.
    pub async fn start(
        wire: Wire,
        script: impl Fn(&str) -> (Vec<u8>, Then) + Send + Sync + 'static,
    ) -> Faulty {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let targets = Arc::new(Mutex::new(Vec::new()));
        let (record, tls) = (targets.clone(), wire.acceptor());
        let script: Script = Arc::new(move |target| {
            record.lock().push(target.to_owned());
            script(target)
        });
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve(socket, tls.clone(), script.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Faulty { address, wire, targets, _server: AbortOnDropHandle::new(server) }
    }

    pub fn url(&self) -> String {
        let scheme = if self.wire == Wire::Plain { "http" } else { "https" };
        format!("{scheme}://{}", self.address)
    }

    pub fn targets(&self) -> Vec<String> {
        self.targets.lock().clone()
    }
}

async fn serve(mut tcp: TcpStream, tls: Option<TlsAcceptor>, script: Script) -> Result<(), Error> {
    tcp.set_nodelay(true)?;
    let socket: Box<dyn Socket + '_> = match tls {
        Some(tls) => Box::new(tls.accept(&mut tcp).await?),
        None => Box::new(&mut tcp),
    };
    if serve_requests(BufReader::new(socket), script).await? == Then::Reset {
        tcp.set_zero_linger()?;
    }
    Ok(())
}

async fn serve_requests(mut socket: BufReader<impl Socket>, script: Script) -> Result<Then, Error> {
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            anyhow::ensure!(socket.read_line(&mut head).await? > 0, "closed");
        }
        let (bytes, then) = script(head.split(' ').nth(1).unwrap_or_default());
        loop {
            socket.write_all(&bytes).await?;
            socket.flush().await?;
            match then {
                Then::NextCall => break,
                Then::Repeat => {}
                Then::Stall => std::future::pending().await,
                Then::Close | Then::Reset => return Ok(then),
            }
        }
    }
}
