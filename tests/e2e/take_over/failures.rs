//! A take-over that is refused, or during which a process dies.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::*;

const SOCKET: &str = ".outpace/take-over.sock";
const LIMITS: &str = "limits: { one: { concurrency: 1 }, hour: { rate: 100, per: 1h } }";

async fn fails_with(gateway: &Gateway, words: &[&str]) {
    gateway.command(&["run", "--take-over"]).run().await.assert_failed(words);
}

/// Plays a new process. Says `line`, and returns the next line that has any text.
async fn say(link: &mut BufReader<UnixStream>, line: &str) -> String {
    link.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    while answer.trim().is_empty() {
        assert_ne!(link.read_line(&mut answer).await.unwrap(), 0);
    }
    answer
}

/// It reads a byte at a time. The byte that carries the ports ends a read early, and after a short
/// read Tokio waits for new bytes, even if some have already come.
async fn connect(gateway: &Gateway) -> BufReader<UnixStream> {
    BufReader::with_capacity(1, UnixStream::connect(gateway.path(SOCKET)).await.unwrap())
}

#[tokio::test]
async fn a_new_process_that_cannot_start_leaves_the_old_one_untouched() {
    let (mock, latch) = slow(Wire::Plain, ok).await;
    let policy = Policy::api(&mock, "defer: true");
    let gateway = Gateway::start(&policy).await;
    gateway.api().post("/slow", "").header("egress-defer", 600).await.assert_status(202);
    for (change, words) in [
        ("server: { thread: 1 }".into(), "thread"),
        (format!("server: {{ listen: '{}' }}", mock.address), "server.listen"),
        ("server: { tls: { cert: mock-ca.pem, key: mock-ca.pem } }".into(), "server.tls.key"),
        ("server: { secret: another secret that is long enough to be used }".into(), "secret"),
    ] {
        gateway.rewrite(&policy.clone().with(&change));
        fails_with(&gateway, &[words]).await;
        gateway.api().get("/a").await.assert_ok();
    }
    assert!(gateway.events("handing over to a new process").is_empty());
    latch.open();
}

#[tokio::test]
async fn it_is_refused_with_redis_and_by_a_process_that_cannot_hand_over() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let node = Gateway::start(&Policy::api(&mock, "{}").sharing(&redis)).await;
    fails_with(&node, &["single node", "server.store"]).await;

    let gateway = Gateway::before(&mock, "{}").await;
    assert_eq!(gateway.path(SOCKET).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let answer = say(&mut connect(&gateway).await, r#"{"take_over":{"version":99}}"#).await;
    assert!(answer.contains("cannot hand over"), "{answer}");
    // The first release has the lock, and no socket.
    fs::remove_file(gateway.path(SOCKET)).unwrap();
    fails_with(&gateway, &["earlier release"]).await;
    gateway.api().get("/a").await.assert_ok();
}

#[tokio::test]
async fn the_old_process_goes_on_if_the_new_one_dies_with_the_state_released() {
    let (mock, latch) = slow(Wire::Plain, ok).await;
    let policy = Policy::api(&mock, LIMITS).with("server: { cache_disk: 64MiB }");
    let mut gateway = Gateway::start(&policy).await;
    let in_flight = gateway.api().get("/slow").spawn();
    mock.received(1).await;
    let waiting = gateway.api().get("/waits").spawn();
    gateway.queued(1).await;
    let mut link = connect(&gateway).await;
    assert!(say(&mut link, r#"{"take_over":{"version":1}}"#).await.contains("offer"));
    assert!(say(&mut link, r#""ready""#).await.contains("released"));
    let meanwhile = gateway.api().get("/meanwhile").spawn();

    drop(link);

    gateway.queued(2).await;
    assert_eq!(mock.count(), 1);
    latch.open();
    for call in [in_flight, waiting, meanwhile] {
        call.await.unwrap().assert_ok();
    }
    exits_cleanly(gateway.take_over().await).await;
    assert_eq!(gateway.api().get("/last").await.remaining("hour"), 96);
}

#[tokio::test]
async fn if_the_new_process_dies_later_the_old_one_ends_too_as_one_gateway_would() {
    let (mock, _latch) = slow(Wire::Plain, ok).await;
    let mut gateway = Gateway::before(&mock, LIMITS).await;
    let in_flight = tokio::spawn(gateway.api().get("/slow").attempt());
    mock.received(1).await;
    let mut old = gateway.take_over().await;

    gateway.kill().await;

    assert!(!with_timeout("the old process", old.wait()).await.unwrap().success());
    assert!(in_flight.await.unwrap().is_err());
    gateway.start_again().await;
    assert_eq!(gateway.api().get("/a").await.remaining("hour"), 98);
}

#[tokio::test]
async fn a_kill_of_either_process_at_any_moment_frees_no_spend() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, "limits: { hour: { rate: 100, per: 1h } }").await;
    for round in 0..12 {
        assert_eq!(gateway.api().get("/a").await.assert_ok().remaining("hour"), 99 - round);
        let handed_over = gateway.events("handing over to a new process").len();
        let mut new = gateway.begin_take_over();
        eventually("the hand-over", async || {
            gateway.events("handing over to a new process").len() > handed_over
        })
        .await;
        tokio::time::sleep(millis(round * round / 2)).await;
        if round % 2 == 0 {
            new.kill().await.unwrap();
        }
        gateway.kill().await;
        let _ = new.kill().await;
        gateway.start_again().await;
    }
}

#[tokio::test]
async fn every_message_of_version_1_is_understood() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::before(&mock, "limits: { hour: { rate: 100, per: 1h } }").await;
    gateway.stop().await;
    let listeners = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let socket = tokio::net::UnixListener::bind(gateway.path(SOCKET)).unwrap();
    let sample = fs::read_to_string(project_path("tests/formats/take-over-1.jsonl")).unwrap();
    let old_process = async {
        let mut link = BufReader::new(socket.accept().await.unwrap().0);
        let mut greeting = String::new();
        link.read_line(&mut greeting).await.unwrap();
        send_sockets(link.get_ref(), &listeners, &socket);
        let mut lines = sample.lines();
        for expected in ["ready", "serving"] {
            assert!(say(&mut link, lines.next().unwrap()).await.contains(expected));
        }
        assert!(say(&mut link, &lines.collect::<Vec<_>>().join("\n")).await.contains("synced"));
    };

    tokio::join!(gateway.take_over(), old_process);

    let pauses = gateway.admin().get("/v1/pauses").await.text();
    assert!(pauses.contains("account=acme"), "{pauses}");
}

fn send_sockets(
    link: &UnixStream,
    ports: &[std::net::TcpListener; 2],
    socket: &tokio::net::UnixListener,
) {
    use std::os::fd::AsFd;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    ports.iter().for_each(|port| port.set_nonblocking(true).unwrap());
    let sockets = [ports[0].as_fd(), ports[1].as_fd(), socket.as_fd()];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(link, &[std::io::IoSlice::new(b"\n")], &mut control, SendFlags::empty()).unwrap();
}
