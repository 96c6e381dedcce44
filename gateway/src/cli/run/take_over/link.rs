//! The connection between the two processes, which carries one JSON message on each line.
//!
//! The two may be of different releases. So a message never changes its meaning, and a new process
//! must speak every earlier [`VERSION`].

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use outpace_core::model::Time;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;

pub const VERSION: u32 = 1;
/// The proxy's port, the admin port and the private socket.
const SOCKETS: usize = 3;

pub type Link = BufReader<UnixStream>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// The addresses are as the old process's policy gives them. The new process keeps the old one's
    /// clock, so that every stored time means the same to both.
    Offer {
        listen: SocketAddr,
        admin: SocketAddr,
        booted_at: Time,
    },
    Refused(String),
    Ready,
    Released,
    Serving,
    /// Answers [`super::changes::Change::Sync`].
    Synced,
}

pub async fn send(
    link: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    link.write_all(line.as_bytes()).await
}

pub async fn receive<T: DeserializeOwned>(link: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = String::new();
    link.read_line(&mut line).await?;
    match line.ends_with('\n') {
        true => Ok(serde_json::from_str(&line).inspect_err(|error| tracing::error!(%error, "the other process of a take-over sent a message that this one cannot read"))?),
        false => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// The sockets travel with one byte, which is the first that the old process sends.
pub async fn send_sockets(link: &UnixStream, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SOCKETS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(sockets));
        Ok(sendmsg(link, &[IoSlice::new(b"\n")], &mut control, SendFlags::empty())?)
    };
    link.async_io(Interest::WRITABLE, send).await.map(drop)
}

pub async fn receive_sockets(link: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SOCKETS))];
        let (mut control, mut sockets) = (RecvAncillaryBuffer::new(&mut space), Vec::new());
        recvmsg(link, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                sockets.extend(received);
            }
        }
        sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::CLOEXEC))?;
        Ok(sockets)
    };
    link.async_io(Interest::READABLE, receive).await
}
