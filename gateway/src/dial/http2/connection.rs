//! One h2 connection: what its calls share, and the task that reads and writes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use h2::client::Builder;
use parking_lot::Mutex;
use pingora::connectors::http::v2::ConnectionRef;
use pingora::protocols::http::v2::client::Http2Session;
use pingora::protocols::{Digest, Stream};
use pingora::{ErrorType, OrErr};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, watch};
use tokio::task::unconstrained;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_util::io::InspectReader;

use super::health::{Action, Activity, Health};
use super::window::{MAX_WINDOW, SMALL_WINDOW, SpareWindow};
use crate::dial::idle::IDLE_TIMEOUT;
use crate::dial::socket::{MonitoredSocket, SendQueue};

const MAX_STREAMS: usize = 100;
const TICK: Duration = Duration::from_secs(1);
/// A connection with large windows takes no more calls once it has carried no fast download for
/// this long. Otherwise small calls would keep the spare window from the downloads of others.
const LARGE_WINDOWS_LAST: Duration = Duration::from_secs(30);

pub struct Http2Connection {
    handle: ConnectionRef,
    state: Mutex<State>,
    spare: Arc<SpareWindow>,
    window_grew: Notify,
    /// Since the last tick.
    has_received: Arc<AtomicBool>,
    has_replied: AtomicBool,
}

struct State {
    streams: usize,
    /// Whether a stream was open at any time since the last tick.
    had_calls: bool,
    last_used: Instant,
    is_healthy: bool,
    /// It takes no more calls, and closes when those on it have ended.
    is_retired: bool,
    /// What each stream has of [`SpareWindow`].
    extra_window: usize,
    last_download: Instant,
}

impl Http2Connection {
    /// Also returns the future that must run for as long as the connection is used. That ends with
    /// the error code of the GOAWAY that closed it, if there was one.
    pub async fn handshake(
        stream: Stream,
        spare: Arc<SpareWindow>,
    ) -> pingora::Result<(Arc<Http2Connection>, impl Future<Output = Option<h2::Reason>>)> {
        let (fd, has_received) = (stream.id(), Arc::new(AtomicBool::new(false)));
        let flag = has_received.clone();
        let note_bytes = move |_: &[u8]| flag.store(true, Ordering::Relaxed);
        let (requests, frames) = Builder::new()
            .enable_push(false)
            // Until the provider has said how many it allows.
            .initial_max_send_streams(1)
            .initial_window_size(SMALL_WINDOW as u32)
            // It covers every stream's, so that callers who stop reading cannot block the others.
            .initial_connection_window_size((MAX_STREAMS * MAX_WINDOW) as u32)
            .handshake(InspectReader::new(MonitoredSocket::new(stream, fd), note_bytes))
            .await
            .or_err(ErrorType::HandshakeError, "the h2 handshake")?;
        // Pingora's own flags for a closed connection stay unset, since `State` has them.
        let (closed, timed_out) = (watch::channel(false).1, Arc::default());
        let now = Instant::now();
        let connection = Arc::new(Http2Connection {
            handle: ConnectionRef::new(
                requests,
                closed,
                timed_out,
                fd,
                MAX_STREAMS,
                Digest::default(),
            ),
            state: Mutex::new(State {
                streams: 0,
                had_calls: false,
                last_used: now,
                is_healthy: true,
                is_retired: false,
                extra_window: 0,
                last_download: now,
            }),
            spare,
            window_grew: Notify::new(),
            has_received,
            has_replied: AtomicBool::new(false),
        });
        Ok((connection.clone(), connection.run(frames)))
    }

    /// A session for one more call. [`Http2Connection::close_stream`] must follow it.
    pub fn open_stream(&self) -> Option<Http2Session> {
        let mut state = self.state.lock();
        let is_open = state.is_healthy && !state.is_retired && self.handle.can_accept_streams(1);
        if !is_open || !self.spare.take(state.extra_window) {
            return None;
        }
        // This never waits. It fails if the provider has sent GOAWAY or the connection has broken.
        let Some(Ok(Some(session))) = unconstrained(self.handle.spawn_stream()).now_or_never()
        else {
            self.spare.give_back(state.extra_window);
            state.is_retired = true;
            return None;
        };
        state.streams += 1;
        state.had_calls = true;
        Some(session)
    }

    pub fn close_stream(&self) {
        let mut state = self.state.lock();
        state.streams -= 1;
        self.spare.give_back(state.extra_window);
    }

    pub fn retire(&self) {
        self.state.lock().is_retired = true;
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().streams == 0
    }

    pub fn note_reply(&self) {
        self.has_replied.store(true, Ordering::Relaxed);
    }

    /// A reply is passing so fast that a small window may be slowing it.
    pub fn note_download(&self, now: Instant) {
        let mut state = self.state.lock();
        state.last_download = now;
        if state.extra_window == 0
            && let Some(extra) = self.spare.take_for_each(state.streams)
        {
            state.extra_window = extra;
            self.window_grew.notify_one();
        }
    }

    async fn run(
        self: Arc<Self>,
        mut frames: h2::client::Connection<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Option<h2::Reason> {
        let (mut pings, mut health) = (frames.ping_pong()?, Health::default());
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut extra_window = 0;
        loop {
            tokio::select! {
                biased;
                ended = &mut frames => return ended.err()?.reason(),
                () = self.window_grew.notified() => {}
                now = ticks.tick() => match self.tick(&mut health, now) {
                    Action::Wait => {}
                    Action::Ping => {
                        // The library sends no ping until the last pong has been collected.
                        let _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
                        let _ = pings.send_ping(h2::Ping::opaque());
                    }
                    Action::Close => break,
                },
            }
            // This fails while earlier settings are unacknowledged. The next tick tries again.
            let wanted = self.state.lock().extra_window;
            if wanted != extra_window
                && frames.set_initial_window_size((SMALL_WINDOW + wanted) as u32).is_ok()
            {
                extra_window = wanted;
            }
        }
        if self.is_idle() {
            // The last frames of the last call may still be queued.
            let _ = timeout(TICK, frames).await;
        }
        None
    }

    fn tick(&self, health: &mut Health, now: Instant) -> Action {
        let received = self.has_received.swap(false, Ordering::Relaxed);
        let is_sending = !received && SendQueue::of(self.handle.id()) != SendQueue::Empty;
        let mut state = self.state.lock();
        let has_calls = state.streams > 0;
        let had_calls = std::mem::replace(&mut state.had_calls, has_calls);
        if had_calls {
            state.last_used = now;
        }
        let replied = self.has_replied.swap(false, Ordering::Relaxed);
        let action = health.tick(Activity { received, replied, had_calls, is_sending });
        state.is_healthy = health.is_usable();
        state.is_retired |= action == Action::Close
            || (!has_calls && !state.is_healthy)
            || now - state.last_used >= IDLE_TIMEOUT
            || (state.extra_window > 0 && now - state.last_download >= LARGE_WINDOWS_LAST);
        if state.is_retired && !has_calls { Action::Close } else { action }
    }
}
