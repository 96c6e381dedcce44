//! What it costs to copy a download through a tunnel that the gateway does not look into.

use std::net::SocketAddr;

use outpace_testkit::daemon::{self, Daemon};
use outpace_testkit::{Client, Gateway, Policy, Way};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::hammer::{cpu_time, move_to_second_core, on_first_core};
use crate::peers;
use crate::report::{ROUNDS, Report, Target, median};

const GIB: usize = 2;
const PIECE: usize = 256 << 10;

pub async fn run(report: &mut Report) {
    peers::install().await;
    on_first_core(async || measure(report).await);
}

async fn measure(report: &mut Report) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let origin = listener.local_addr().expect("a bound port");
    tokio::task::spawn_local(serve(listener));
    let (haproxy, url) = (haproxy(origin).await, format!("http://{origin}"));
    let policy = Policy::new(
        "{ server: { threads: 1, allow_private: [127.0.0.0/8] }, providers: { api: { hosts: [api.example] } } }",
    );
    let mut gateway = Gateway::start(&policy).await;
    let all = [
        (haproxy.pid(), Client::new(Way::BaseUrl, haproxy.address, &url)),
        (gateway.pid(), gateway.proxy(Way::Tunnel, &url)),
    ];
    let mut cpu = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((pid, client), cpu) in all.iter().zip(&mut cpu) {
            move_to_second_core(*pid).await;
            cpu.push(cpu_per_gib(client, *pid).await);
        }
    }
    report.case(&peers::with_version("HAProxy", "-v").await.expect("HAProxy"));
    report.rounds("CPU for a GiB", &cpu[0], "ms", None);
    report.case("Outpace");
    report.rounds("CPU for a GiB", &cpu[1], "ms", None);
    report.check("Against HAProxy", median(&cpu[1]) / median(&cpu[0]), "×", Target::Under(1.25));
    gateway.stop().await;
}

/// Sends the download to each connection that asks for it with one byte.
async fn serve(listener: TcpListener) {
    let piece = vec![b'x'; PIECE];
    while let Ok((mut socket, _)) = listener.accept().await {
        if socket.read_u8().await.is_ok() {
            for _ in 0..(GIB << 30) / PIECE {
                socket.write_all(&piece).await.expect("the proxy reads");
            }
        }
    }
}

/// In milliseconds.
async fn cpu_per_gib(client: &Client, pid: u32) -> f64 {
    let (mut connection, before) = (client.raw().await.expect("a connection"), cpu_time(pid));
    connection.send("?").await;
    let (mut piece, mut received) = (vec![0; PIECE], 0);
    while let read @ 1.. = connection.0.read(&mut piece).await.expect("the download") {
        received += read;
    }
    assert_eq!(received, GIB << 30);
    (cpu_time(pid) - before).as_secs_f64() * 1e3 / GIB as f64
}

async fn haproxy(origin: SocketAddr) -> Daemon {
    Daemon::start(daemon::command("haproxy"), |command, site| {
        command.args(["-db", "-f"]).arg(&site.config);
        format!(
            "global
                nbthread 1
                maxconn 64
            listen tunnel
                mode tcp
                timeout connect 10s
                timeout client 60s
                timeout server 60s
                bind {}
                server origin {origin}\n",
            site.address
        )
    })
    .await
}
