//! The network between the gateway and a server: it delays bytes, and can lose connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockFilter, SockRef, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Error, with_timeout};

/// Passes each connection on to one server. Stops when dropped.
pub struct Relay {
    pub address: SocketAddr,
    connections: Connections,
    swallowed: Arc<Notify>,
    _server: AbortOnDropHandle<()>,
}

/// The client's socket, and the signal that the connection is lost.
type Connections = Arc<Mutex<Vec<(Socket, CancellationToken)>>>;

impl Relay {
    /// Bytes take `delay` in each direction.
    pub async fn start(to: SocketAddr, delay: Duration) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let (connections, swallowed) = (Connections::default(), Arc::<Notify>::default());
        let (list, notify) = (connections.clone(), swallowed.clone());
        let server = tokio::spawn(async move {
            let mut tasks = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let lost = CancellationToken::new();
                let socket = SockRef::from(&client).try_clone().expect("a descriptor");
                list.lock().push((socket, lost.clone()));
                tasks.spawn(carry(client, to, delay, lost, notify.clone()));
            }
        });
        Relay { address, connections, swallowed, _server: AbortOnDropHandle::new(server) }
    }

    pub fn connections(&self) -> usize {
        self.connections.lock().len()
    }

    /// The connections that are open now pass nothing more, though TCP still acknowledges the bytes.
    pub fn swallow(&self) {
        for (_, lost) in &*self.connections.lock() {
            lost.cancel();
        }
    }

    /// Waits until a lost connection has been given bytes.
    pub async fn has_swallowed(&self) {
        with_timeout("bytes on a lost connection", self.swallowed.notified()).await;
    }

    /// As [`Relay::swallow`], but the kernel drops each packet unanswered, as a NAT does.
    #[cfg(target_os = "linux")]
    pub fn drop_packets(&self) {
        const RETURN: u16 = 6;
        self.swallow();
        for (socket, _) in &*self.connections.lock() {
            socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)]).expect("a socket filter");
        }
    }
}

async fn carry(
    client: TcpStream,
    to: SocketAddr,
    delay: Duration,
    lost: CancellationToken,
    swallowed: Arc<Notify>,
) -> Result<(), Error> {
    let server = TcpStream::connect(to).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    tokio::join!(
        copy(from_client, to_server, delay, &lost, &swallowed),
        copy(from_server, to_client, delay, &lost, &swallowed)
    );
    Ok(())
}

async fn copy(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
    lost: &CancellationToken,
    swallowed: &Notify,
) {
    let (send, mut on_the_wire) = mpsc::channel(1024);
    let read = async move {
        let mut bytes = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut bytes).await {
            send.send((Instant::now() + delay, bytes[..length].to_vec())).await.ok();
        }
    };
    let write = async move {
        while let Some((due, bytes)) = on_the_wire.recv().await {
            if !delay.is_zero() {
                sleep_until(due).await;
            }
            if lost.is_cancelled() {
                swallowed.notify_one();
            } else {
                to.write_all(&bytes).await.ok();
            }
        }
        // Dropping it would tell the other side that the connection has ended.
        if lost.is_cancelled() {
            to.forget();
        }
    };
    tokio::join!(read, write);
}
