//! Load for measuring cost: a client and an origin that do as little as they can, on one core,
//! with the proxy under test on another.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use outpace_testkit::tls::{LOOPBACK_NAMES, MOCK_CA};
use outpace_testkit::{Client, Program, Raw};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::{JoinSet, LocalSet};
use tokio_util::task::AbortOnDropHandle;

const BODY_BYTES: usize = 1024;
/// `USER_HZ`, which is the same on every Linux.
const TICK: Duration = Duration::from_millis(10);

/// Answers every request with 1 KiB. Only replies to `/cached` may be cached.
pub struct Origin {
    pub address: SocketAddr,
    pub url: String,
    _server: AbortOnDropHandle<()>,
}

/// Kept-alive connections that each send one request at a time.
pub struct Hammer {
    connections: Vec<Raw>,
    request: Rc<dyn Fn(u64) -> String>,
    sent: Rc<Cell<u64>>,
}

#[derive(Clone, Copy)]
pub enum Until {
    After(Duration),
    Calls(u64),
}

#[derive(Default)]
pub struct Blows {
    pub served: u64,
    pub refused: u64,
    /// For each call of a paced run, from when it was due.
    pub latencies: Vec<Duration>,
}

/// Runs `work` on a thread of its own, held to the first core.
pub fn on_first_core<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        LocalSet::new().block_on(&runtime.expect("a runtime"), async {
            let thread = std::fs::read_link("/proc/thread-self").expect("Linux");
            let id = thread.file_name().expect("a thread's id");
            Program::new("taskset").args(["-pc", "0"]).args([id]).run().await.assert_ok();
            work().await
        })
    };
    let ended = tokio::task::block_in_place(|| std::thread::scope(|scope| scope.spawn(run).join()));
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub async fn move_to_second_core(pid: u32) {
    Program::new("taskset").args(["-apc", "1", &pid.to_string()]).run().await.assert_ok();
}

/// In user and kernel mode, over all of a process's threads.
pub fn cpu_time(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("Linux");
    let fields = stat.rsplit_once(')').expect("a name").1.split_whitespace();
    TICK * fields.skip(11).take(2).map(|ticks| ticks.parse::<u32>().expect("ticks")).sum::<u32>()
}

/// A GET as an SDK would send it. `target` is a path, or a URL for a forward proxy.
pub fn get(target: &str, host: &str, account: u64) -> String {
    format!(
        "GET {target} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: bench/1.0\r\nAccept: application/json\r\n\
         Authorization: Bearer key-{account:032}\r\n\r\n"
    )
}

impl Origin {
    pub async fn start(tls: bool) -> Origin {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound port");
        let acceptor = tls.then(|| MOCK_CA.acceptor(LOOPBACK_NAMES, &["http/1.1"]));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let acceptor = acceptor.clone();
                connections.spawn(async move {
                    socket.set_nodelay(true)?;
                    match acceptor {
                        Some(acceptor) => {
                            answer(Raw(Box::new(acceptor.accept(socket).await?))).await
                        }
                        None => answer(Raw(Box::new(socket))).await,
                    }
                });
            }
        });
        let url = format!("{}://localhost:{}", if tls { "https" } else { "http" }, address.port());
        Origin { address, url, _server: AbortOnDropHandle::new(server) }
    }

    /// What the origin issues at `/token`. It is as long as a typical access token that is no JWT.
    pub fn token() -> String {
        "t".repeat(200)
    }

    pub fn host(&self) -> String {
        format!("localhost:{}", self.address.port())
    }
}

async fn answer(Raw(mut socket): Raw) -> std::io::Result<()> {
    let [plain, cached] = ["", "Cache-Control: max-age=3600\r\n"].map(|freshness| {
        format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n{freshness}Content-Length: {BODY_BYTES}\r\n\r\n{}",
            "x".repeat(BODY_BYTES)
        )
    });
    let token = format!(r#"{{"access_token":"{}","expires_in":3600}}"#, Origin::token());
    let token = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{token}", token.len());
    let mut request = Vec::with_capacity(1024);
    while socket.read_buf(&mut request).await? > 0 {
        if request.ends_with(b"\r\n\r\n") {
            let reply = match &request {
                it if it.starts_with(b"GET /cached") => &cached,
                it if it.starts_with(b"GET /token") => &token,
                _ => &plain,
            };
            socket.write_all(reply.as_bytes()).await?;
            socket.flush().await?;
            request.clear();
        }
    }
    Ok(())
}

impl Hammer {
    /// `request` is given the number of the call.
    pub async fn new(
        client: &Client,
        connections: usize,
        request: impl Fn(u64) -> String + 'static,
    ) -> Hammer {
        let mut opened = Vec::new();
        for _ in 0..connections {
            opened.push(client.raw().await.expect("a connection"));
        }
        Hammer { connections: opened, request: Rc::new(request), sent: Rc::default() }
    }

    /// With `gap`, calls are due that far apart. Otherwise each follows its connection's last.
    pub async fn strike(&mut self, until: Until, gap: Option<Duration>) -> Blows {
        let (start, first) = (Instant::now(), self.sent.get());
        let mut tasks = JoinSet::new();
        for mut connection in self.connections.drain(..) {
            let (request, sent) = (self.request.clone(), self.sent.clone());
            tasks.spawn_local(async move {
                let (mut blows, mut reply) = (Blows::default(), Vec::with_capacity(2048));
                while match until {
                    Until::After(length) => start.elapsed() < length,
                    Until::Calls(calls) => sent.get() - first < calls,
                } {
                    let number = sent.replace(sent.get() + 1);
                    let due = gap.map(|gap| start + gap * (number - first) as u32);
                    // A timer would round to milliseconds, and send calls in bursts.
                    while due.is_some_and(|due| Instant::now() < due) {
                        tokio::task::yield_now().await;
                    }
                    let served = ask(&mut connection, &request(number), &mut reply).await;
                    *(if served { &mut blows.served } else { &mut blows.refused }) += 1;
                    blows.latencies.extend(due.map(|due| due.elapsed()));
                }
                (connection, blows)
            });
        }
        let mut total = Blows::default();
        for (connection, blows) in tasks.join_all().await {
            self.connections.push(connection);
            total.served += blows.served;
            total.refused += blows.refused;
            total.latencies.extend(blows.latencies);
        }
        total.latencies.sort();
        total
    }

    /// The microseconds of CPU that `pid` spends on each call, all of which must be served.
    pub async fn cpu_per_call(&mut self, pid: u32, until: Until) -> f64 {
        let before = cpu_time(pid);
        let blows = self.strike(until, None).await;
        assert_eq!(blows.refused, 0, "calls were refused");
        (cpu_time(pid) - before).as_secs_f64() * 1e6 / blows.served as f64
    }
}

/// Returns whether the reply was a 200.
async fn ask(Raw(socket): &mut Raw, request: &str, reply: &mut Vec<u8>) -> bool {
    socket.write_all(request.as_bytes()).await.expect("the proxy reads");
    socket.flush().await.expect("the proxy reads");
    reply.clear();
    loop {
        assert_ne!(socket.read_buf(reply).await.expect("a reply"), 0, "the proxy hung up");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(reply).expect("HTTP") else { continue };
        let length =
            head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let length =
            length.and_then(|header| str::from_utf8(header.value).ok()?.parse::<usize>().ok());
        if reply.len() >= start + length.expect("a length") {
            return head.code == Some(200);
        }
    }
}
