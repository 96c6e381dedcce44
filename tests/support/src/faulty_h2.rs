//! An h2 provider that writes its own frames, to refuse requests in each way that RFC 9113 has.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use http::{Request, Response, Version};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{Error, Socket, Wire};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const STATUS_200: u8 = 0x88;

/// Answers 200 to every request that its script has no fault for, and to all over HTTP/1.1.
pub struct FaultyH2 {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

/// Each has an error code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum H2Fault {
    /// RST_STREAM, as soon as the head has come.
    Reset(u32),
    /// RST_STREAM, once all of the body has come.
    ResetAfterBody(u32),
    /// GOAWAY that leaves this stream out, and then the connection closes.
    GoAwayBefore(u32),
    /// GOAWAY that includes this stream, and then the connection closes with no reply.
    GoAwayAfter(u32),
}

struct State {
    script: Box<dyn Fn(usize) -> Option<H2Fault> + Send>,
    streams: usize,
    answered: Vec<(Version, Bytes)>,
}

impl FaultyH2 {
    /// `script` is given the number of h2 requests that came before.
    pub async fn start(script: impl Fn(usize) -> Option<H2Fault> + Send + 'static) -> FaultyH2 {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let state = State { script: Box::new(script), streams: 0, answered: Vec::new() };
        let state = Arc::new(Mutex::new(state));
        let (shared, tls) = (state.clone(), Wire::Tls.acceptor().expect("TLS"));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve(socket, tls.clone(), shared.clone()));
            }
        });
        FaultyH2 { address, state, _server: AbortOnDropHandle::new(server) }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// How many h2 requests have come, answered or not.
    pub fn streams(&self) -> usize {
        self.state.lock().streams
    }

    /// The body of each request that was answered.
    pub fn answered(&self) -> Vec<(Version, Bytes)> {
        self.state.lock().answered.clone()
    }
}

async fn serve(tcp: TcpStream, tls: TlsAcceptor, state: Arc<Mutex<State>>) -> Result<(), Error> {
    tcp.set_nodelay(true)?;
    let socket = tls.accept(tcp).await?;
    if socket.get_ref().1.alpn_protocol() == Some(b"h2") {
        return serve_h2(socket, &state).await;
    }
    let service = service_fn(move |request: Request<Incoming>| {
        let state = state.clone();
        async move {
            let body = request.collect().await?.to_bytes();
            state.lock().answered.push((Version::HTTP_11, body));
            Ok::<_, Error>(Response::new(Empty::<Bytes>::new()))
        }
    });
    Ok(http1::Builder::new().serve_connection(TokioIo::new(socket), service).await?)
}

async fn serve_h2(mut socket: impl Socket, state: &Mutex<State>) -> Result<(), Error> {
    socket.read_exact(&mut [0; 24]).await?;
    socket.write_all(&frame(SETTINGS, 0, 0, &[])).await?;
    let mut open = HashMap::<u32, (Option<H2Fault>, Vec<u8>)>::new();
    loop {
        socket.flush().await?;
        let mut head = [0; 9];
        socket.read_exact(&mut head).await?;
        let (kind, flags, id) = (head[3], head[4], (&head[5..]).get_u32());
        let mut payload = vec![0; (&head[..3]).get_uint(3) as usize];
        socket.read_exact(&mut payload).await?;

        let mut out = Vec::new();
        match kind {
            SETTINGS if flags & ACK == 0 => out = frame(SETTINGS, ACK, 0, &[]),
            PING if flags & ACK == 0 => out = frame(PING, ACK, 0, &payload),
            HEADERS => {
                let fault = state.lock().next_fault();
                let (last, code) = match fault {
                    Some(H2Fault::GoAwayBefore(code)) => (Some(id.saturating_sub(2)), code),
                    Some(H2Fault::GoAwayAfter(code)) => (Some(id), code),
                    _ => (None, 0),
                };
                if let Some(last) = last {
                    let payload = [last.to_be_bytes(), code.to_be_bytes()].concat();
                    socket.write_all(&frame(GOAWAY, 0, 0, &payload)).await?;
                    return Ok(socket.flush().await?);
                }
                match fault {
                    Some(H2Fault::Reset(code)) => {
                        out = frame(RST_STREAM, 0, id, &code.to_be_bytes())
                    }
                    _ => drop(open.insert(id, (fault, Vec::new()))),
                }
            }
            DATA if !payload.is_empty()
                && let Some((_, body)) = open.get_mut(&id) =>
            {
                body.extend(&payload);
                let more = (payload.len() as u32).to_be_bytes();
                out = [0, id].map(|id| frame(WINDOW_UPDATE, 0, id, &more)).concat();
            }
            _ => {}
        }
        if [HEADERS, DATA].contains(&kind) && flags & END_STREAM != 0 {
            match open.remove(&id) {
                Some((Some(H2Fault::ResetAfterBody(code)), _)) => {
                    out.extend(frame(RST_STREAM, 0, id, &code.to_be_bytes()));
                }
                Some((_, body)) => {
                    state.lock().answered.push((Version::HTTP_2, body.into()));
                    out.extend(frame(HEADERS, END_STREAM | END_HEADERS, id, &[STATUS_200]));
                }
                None => {}
            }
        }
        socket.write_all(&out).await?;
    }
}

impl State {
    fn next_fault(&mut self) -> Option<H2Fault> {
        self.streams += 1;
        (self.script)(self.streams - 1)
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
