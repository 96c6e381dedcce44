//! An HTTP/1.1 server that accepts any target, records each request, and sends the bytes that it is
//! told to.

use std::net::SocketAddr;
use std::sync::Arc;

use outpace_testkit::tls::{LOOPBACK_NAMES, MOCK_CA};
use outpace_testkit::{Error, Socket, Then};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::cases::Case;
use super::curl::{Digest, Fields, fields};

pub struct Server {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    case: Option<Case>,
    received: Vec<Received>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Received {
    pub request_line: String,
    pub headers: Fields,
    pub body: Digest,
}

type Reader = BufReader<Box<dyn Socket>>;

impl Server {
    pub async fn start(has_tls: bool) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default());
        let (shared, tls) = (state.clone(), MOCK_CA.acceptor(LOOPBACK_NAMES, &["http/1.1"]));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((tcp, _)) = listener.accept().await {
                let (tls, state) = (tls.clone(), shared.clone());
                connections.spawn(async move {
                    tcp.set_nodelay(true)?;
                    let socket: Box<dyn Socket> =
                        if has_tls { Box::new(tls.accept(tcp).await?) } else { Box::new(tcp) };
                    serve(BufReader::new(socket), &state).await
                });
            }
        });
        Server { address, state, _server: AbortOnDropHandle::new(server) }
    }

    pub fn expect(&self, case: &Case) {
        self.state.lock().case = Some(case.clone());
    }

    pub fn take_received(&self) -> Vec<Received> {
        std::mem::take(&mut self.state.lock().received)
    }
}

async fn serve(mut socket: Reader, state: &Mutex<State>) -> Result<(), Error> {
    loop {
        let request_line = line(&mut socket).await?.escape_ascii().to_string();
        let headers = fields(block(&mut socket).await?.iter().map(Vec::as_slice));
        let header = |name| headers.iter().find(|(it, _)| it == name).map(|(_, value)| value);
        let case = state.lock().case.clone().unwrap();
        let mut body = Vec::new();
        if case.then != Then::Stall {
            if header("expect").is_some() {
                socket.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
                socket.flush().await?;
            }
            if header("transfer-encoding").is_some() {
                read_chunks(&mut socket, &mut body).await?;
            } else if let Some(length) = header("content-length") {
                (&mut socket).take(length.parse()?).read_to_end(&mut body).await?;
            }
        }
        state.lock().received.push(Received { request_line, headers, body: Digest::of(&body) });

        socket.write_all(&case.reply).await?;
        socket.flush().await?;
        match case.then {
            Then::NextCall => {}
            Then::Stall => std::future::pending().await,
            // Dropped, so TLS sends no `close_notify`.
            _ => return Ok(()),
        }
    }
}

async fn read_chunks(socket: &mut Reader, body: &mut Vec<u8>) -> Result<(), Error> {
    loop {
        let size = u64::from_str_radix(str::from_utf8(&line(socket).await?)?, 16)?;
        (&mut *socket).take(size).read_to_end(body).await?;
        block(socket).await?;
        if size == 0 {
            return Ok(());
        }
    }
}

/// The lines before the next empty one.
async fn block(socket: &mut Reader) -> Result<Vec<Vec<u8>>, Error> {
    let mut lines = Vec::new();
    loop {
        match line(socket).await? {
            line if line.is_empty() => return Ok(lines),
            line => lines.push(line),
        }
    }
}

async fn line(socket: &mut Reader) -> Result<Vec<u8>, Error> {
    let mut line = Vec::new();
    anyhow::ensure!(socket.read_until(b'\n', &mut line).await? > 0, "closed");
    Ok(line.trim_ascii_end().to_vec())
}
