//! A connection for bytes that no HTTP library would send.

use std::net::SocketAddr;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Error, Reply, secs, tls, with_timeout};

pub struct Raw(pub Box<dyn Socket>);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Raw {
    pub async fn connect(address: SocketAddr) -> Result<Raw, Error> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Raw(Box::new(stream)))
    }

    /// A connection that is reset when it is dropped, as when its program is killed.
    pub async fn abrupt(address: SocketAddr) -> Raw {
        let stream = TcpStream::connect(address).await.expect("the peer accepts");
        stream.set_zero_linger().expect("a socket");
        Raw(Box::new(stream))
    }

    /// Starts TLS with `host`, trusting only the PEM certificates in `roots`.
    pub async fn secure(self, host: &str, roots: &str, protocol: &str) -> Result<Raw, Error> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        Ok(Raw(Box::new(tls::connector(roots, protocol).connect(name, self.0).await?)))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.expect("the peer takes the bytes");
        self.0.flush().await.expect("the peer takes the bytes");
    }

    /// Sends `bytes` over and over, until the peer takes no more for a second or closes.
    pub async fn fill(&mut self, bytes: &[u8]) {
        let sending =
            async { while let Ok(Ok(())) = timeout(secs(1), self.0.write_all(bytes)).await {} };
        with_timeout("the peer to stop reading", sending).await;
    }

    /// Sends a request and reads its reply.
    pub async fn request(&mut self, request: impl AsRef<[u8]>) -> Reply {
        self.send(request).await;
        self.reply().await
    }

    /// Reads a head, and a body if it has a `Content-Length`, and not a byte more.
    pub async fn reply(&mut self) -> Reply {
        let head = self.read_until("\r\n\r\n").await;
        let mut reply = Reply::parse_head(&head);
        if let Some(length) = reply.header("content-length") {
            let mut body = vec![0; length.parse().expect("a length")];
            with_timeout("a body", self.0.read_exact(&mut body)).await.expect("the whole body");
            reply.body = body.into();
        }
        reply
    }

    /// Reads up to and including `end`.
    pub async fn read_until(&mut self, end: &str) -> String {
        let mut bytes = Vec::new();
        while !bytes.ends_with(end.as_bytes()) {
            match with_timeout(end, self.0.read_u8()).await {
                Ok(byte) => bytes.push(byte),
                Err(error) => panic!("{error} after {:?}", String::from_utf8_lossy(&bytes)),
            }
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Reads until the peer closes or resets the connection.
    pub async fn rest(mut self) -> String {
        let mut bytes = Vec::new();
        with_timeout("the connection to close", self.0.read_to_end(&mut bytes)).await.ok();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
