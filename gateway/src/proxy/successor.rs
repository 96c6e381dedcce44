//! Passes a request on to the process that has taken over.
//!
//! A caller's connection cannot move to another process, since it may be inside TLS. So the old
//! process relays each request that it has not yet admitted, over a connection of its own to the new
//! one. That connection starts with a [`Greeting`], and then speaks the caller's version of HTTP.

use std::io::{self, ErrorKind};
use std::time::Duration;

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{StatusCode, Version};
use outpace_core::model::{Origin, Reason, Refusal};
use pingora::http::RequestHeader;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::gateway::Successor;
use super::upstream::{RelayError, Upstream};
use super::{Downstream, Failure, Gateway, Login, Peer, Tunnel, WayIn, grpc, heads, problem};
use crate::telemetry::{CallRecord, Progress};

/// The new process applies the policy's timeouts, so the relay needs none of its own.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
/// How soon to connect again while the socket's backlog is full.
const CONNECT_RETRY: Duration = Duration::from_millis(10);

/// The first line on a connection to a gateway's private socket, as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Greeting {
    /// From a new process, with the version of the protocol that it speaks.
    TakeOver { version: u32 },
    /// From an old process. A request follows.
    Request(PassedRequest),
}

/// How a request reached the old process, and how far it got there.
#[derive(Serialize, Deserialize)]
pub struct PassedRequest {
    pub peer: Peer,
    /// The tunnel's host and port, and whether it has TLS.
    tunnel: Option<(String, bool)>,
    login: Option<String>,
    pub is_http2: bool,
    pub progress: Progress,
}

impl PassedRequest {
    pub fn tunnel(&self) -> Option<Tunnel> {
        let (authority, tls) = self.tunnel.as_ref()?;
        Some(Tunnel {
            origin: Origin::parse(authority, *tls)?,
            login: self.login.clone().map(Login),
        })
    }
}

impl Successor {
    /// Has the new process answer the request.
    pub async fn relay(
        &self,
        gateway: &Gateway,
        way_in: WayIn<'_>,
        downstream: &mut Downstream,
        record: &CallRecord,
    ) -> Result<(), Failure> {
        downstream.close_after_reply();
        downstream.body.rewind(false);
        let request = downstream.request().ok_or(Failure::CallerLeft)?;
        let (head, is_grpc) =
            (head_to_pass(request, downstream.has_body())?, grpc::is_call(request));
        let (is_http2, tunnel) = (head.version == Version::HTTP_2, way_in.tunnel);
        let login = tunnel.and_then(|it| it.login.clone().or_else(|| Login::of(&request.headers)));
        let greeting = Greeting::Request(PassedRequest {
            peer: way_in.peer,
            tunnel: tunnel.map(|it| (it.origin.host_and_port().to_string(), it.origin.tls)),
            login: login.map(|login| login.0),
            is_http2,
            progress: Progress::of(record),
        });
        let socket = self.given_up.run_until_cancelled(self.connect(&greeting)).await;
        let socket = socket.and_then(Result::ok).ok_or_else(|| stopping(record.attempts > 0))?;
        let connection = gateway.dialer.over_unix(socket, is_http2).await;
        let mut upstream = Upstream::new(connection.map_err(|_| stopping(true))?, NO_TIMEOUT);

        let sent = upstream.send(Box::new(head), downstream);
        let mut head = match self.given_up.run_until_cancelled(sent).await {
            Some(Ok(head)) => head,
            Some(Err(RelayError::Caller(failure))) => return Err(failure),
            Some(Err(RelayError::Provider(_))) | None => return Err(stopping(true)),
        };
        // It was dropped with the other headers that are meant for one hop.
        if head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            let _ = problem::ask_for_login(&mut head);
        }
        let is_success = head.status.is_success();
        if downstream.may_abort_upload(head.status) {
            downstream.discard_body().await;
        }
        downstream.send_head(head, upstream.has_ended()).await?;
        relay_body(&mut upstream, downstream).await?;
        if is_success && !is_grpc && upstream.is_uploading() {
            upstream.finish_upload(downstream).await;
        }
        Ok(())
    }

    async fn connect(&self, greeting: &Greeting) -> io::Result<UnixStream> {
        let mut socket = loop {
            match UnixStream::connect(&self.socket).await {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                connected => break connected?,
            }
            tokio::time::sleep(CONNECT_RETRY).await;
        };
        socket.write_all((serde_json::to_string(greeting)? + "\n").as_bytes()).await?;
        Ok(socket)
    }
}

/// The request as it came, unless it came by h2 with a target that the h2 library cannot send.
fn head_to_pass(request: &RequestHeader, has_body: bool) -> Result<RequestHeader, Refusal> {
    if request.version != Version::HTTP_2 || !heads::has_escaped_target(request) {
        return Ok(request.clone());
    }
    let path = str::from_utf8(request.raw_path()).unwrap_or_default();
    let host = request.uri.authority().map(|it| it.as_str());
    let host = host.or_else(|| request.headers.get("host")?.to_str().ok());
    let mut head = heads::for_upstream(request, path, host.unwrap_or_default())?;
    if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
        let _ = head.insert_header(TRANSFER_ENCODING, "chunked");
    }
    Ok(head)
}

async fn relay_body(upstream: &mut Upstream, downstream: &mut Downstream) -> Result<(), Failure> {
    while !upstream.has_ended() {
        let chunk = upstream.next_chunk(downstream).await.map_err(|error| match error {
            RelayError::Caller(_) => Failure::CallerLeft,
            RelayError::Provider(_) => Failure::Truncated,
        })?;
        match upstream.has_ended() {
            true => downstream.send_chunk(chunk, upstream.trailers.is_none()).await?,
            false => upstream.pass_on(chunk, downstream).await?,
        }
    }
    match upstream.trailers.take() {
        Some(trailers) => downstream.send_trailers(trailers).await,
        None => Ok(()),
    }
}

fn stopping(may_be_sent: bool) -> Failure {
    Refusal { sent: may_be_sent, ..Refusal::new(Reason::Overloaded, "the gateway is stopping") }
        .into()
}
