//! The new process's side of a take-over, until it serves.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use outpace_clock::Clock;
use outpace_core::model::Time;
use outpace_core::policy::Server;
use outpace_store::Embedded;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::link::{self, Link, Step, VERSION};
use crate::cli::run::ports::{Port, Ports, StateDir};
use crate::proxy::successor::Greeting;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The old process writes every budget to disk in this time.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

/// The running process, which has agreed to hand over.
pub struct Predecessor {
    link: Link,
    booted_at: Time,
}

impl Predecessor {
    /// Also returns its ports. `None` if no gateway runs on this `state_dir`.
    pub async fn find(server: &Server) -> anyhow::Result<Option<(Predecessor, Ports)>> {
        ensure!(
            server.store.is_none(),
            "--take-over is for a single node, and this policy has server.store. Start the new node \
             on another port or machine, and then stop the old one"
        );
        let name = server.state_dir.display();
        let found = timeout(ANSWER_TIMEOUT, Predecessor::ask(server)).await;
        let found = found.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        let found =
            found.with_context(|| format!("cannot take over from the gateway in {name}"))?;
        ensure!(
            found.is_some() || !Embedded::is_in_use(&server.state_dir),
            "the gateway in {name} cannot hand over, because it is of an earlier release or is \
             stopping. Stop it, and then start this one"
        );
        if found.is_none() {
            tracing::info!("no gateway is running, so there is nothing to take over");
        }
        Ok(found)
    }

    async fn ask(server: &Server) -> anyhow::Result<Option<(Predecessor, Ports)>> {
        let is_absent = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
        };
        loop {
            let connect = async {
                let folder = StateDir::open(&server.state_dir)?;
                Ok((UnixStream::connect(folder.socket()).await?, folder))
            };
            let (socket, folder) = match connect.await {
                Err(error) if is_absent(&error) => return Ok(None),
                connected => connected?,
            };
            // Even root is refused, since it would leave files that the usual user cannot write.
            let owner = folder.socket().metadata()?.uid();
            ensure!(
                owner == rustix::process::geteuid().as_raw(),
                "it runs as another user; run this command as the user with id {owner}"
            );
            let mut link = Link::new(socket);
            match greet(&mut link).await {
                Ok((sockets, Step::Offer { listen, admin, booted_at })) => {
                    let [proxy, admin_port, socket] =
                        sockets.try_into().map_err(|_| anyhow!("its ports did not arrive"))?;
                    let ports = Ports {
                        proxy: Port::new(listen, proxy.into())?,
                        admin: Port::new(admin, admin_port.into())?,
                        socket: Some((socket.into(), folder)),
                    };
                    return Ok(Some((Predecessor { link, booted_at }, ports)));
                }
                Ok((_, Step::Refused(why))) => bail!(why),
                Ok((_, other)) => bail!("it answered {other:?}"),
                // It has just ended or been taken over, so another process may answer now.
                Err(_) => tokio::time::sleep(ANSWER_TIMEOUT / 100).await,
            }
        }
    }

    pub fn clock(&self) -> Clock {
        Clock::system_booted_at(self.booted_at)
    }

    /// Has it stop admitting calls and close the state. `None` if it has died instead.
    pub async fn ask_for_state(mut self) -> anyhow::Result<Option<Link>> {
        let ask = async {
            link::send(&mut self.link, &Step::Ready).await?;
            link::receive::<Step>(&mut self.link).await
        };
        let answer = timeout(RELEASE_TIMEOUT, ask)
            .await
            .context("the running gateway did not release its state")?;
        Ok(matches!(answer, Ok(Step::Released)).then_some(self.link))
    }
}

async fn greet(link: &mut Link) -> io::Result<(Vec<OwnedFd>, Step)> {
    link::send(link, &Greeting::TakeOver { version: VERSION }).await?;
    Ok((link::receive_sockets(link.get_ref()).await?, link::receive(link).await?))
}

/// From here on the old process does not take the state back.
pub async fn say_serving(link: &mut Link) {
    // If it has died, the next read shows that.
    let _ = link::send(link, &Step::Serving).await;
}
