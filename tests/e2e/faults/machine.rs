//! The machine fails the gateway: no names, no descriptors, no room on the disk.

use futures_util::future::join_all;
use outpace_testkit::*;
use rlimit::{INFINITY, Resource, prlimit};

use super::{assert_unharmed, limited};

/// Only [`FakeResolver`] is ever asked for these names.
fn named(host: &str, mock: &Mock) -> String {
    format!("http://{host}.test:{}", mock.address.port())
}

#[tokio::test]
async fn a_name_that_does_not_resolve_gives_502_and_spends_nothing() {
    for state in [Dns::Unknown, Dns::Down, Dns::Silent] {
        let (mock, resolver) = (Mock::ok(Wire::Plain).await, FakeResolver::new(state));
        let policy = |more| limited(&named("api", &mock), more);
        let setup = Setup::new(&policy("timeout: { connect: 300ms }"));
        let gateway = resolver.start(setup).await;

        for _ in 0..3 {
            let reply = gateway.api().post("/", "").await.assert_refused(502, "dns_error");
            assert_eq!(reply.json()["sent"], false);
        }

        gateway.rewrite(&policy(""));
        gateway.logged("reloaded the policy").await;
        resolver.set(Dns::Works);
        eventually("the name", async || gateway.api().post("/", "").await.status == 200).await;
        assert_unharmed(&gateway, || mock.count()).await;
    }
}

#[tokio::test]
async fn a_known_name_outlasts_the_resolver_by_an_hour_but_only_over_tls() {
    let (secure, plain) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Plain).await);
    let (clock, resolver) = (FakeClock::every(), FakeResolver::new(Dns::Works));
    let policy = Policy::api(&secure, "").provider("plain", &plain, "");
    let gateway = resolver.start(clock.install(Setup::new(&policy)).await).await;
    gateway.api().get("/").await.assert_ok();

    for state in [Dns::Down, Dns::Unknown, Dns::Silent] {
        resolver.set(state);
        clock.step(1000);
        gateway.api().get("/").await.assert_ok();
    }

    resolver.set(Dns::Down);
    gateway.base_url("plain").get("/").await.assert_refused(502, "dns_error");
    clock.step(1000);
    gateway.api().get("/").await.assert_refused(502, "dns_error");
}

#[tokio::test]
async fn names_that_hang_hold_up_neither_reloads_nor_other_providers() {
    let (mock, resolver) = (Mock::ok(Wire::Plain).await, FakeResolver::new(Dns::Silent));
    let hosts = format!("['*.hanging.test:{}']", mock.address.port());
    let policy = limited(&format!("http://{}", mock.address), "").with(&format!(
        "providers: {{ hanging: {{ hosts: {hosts}, timeout: {{ connect: 100ms }} }} }}"
    ));
    let gateway = resolver.start(Setup::new(&policy)).await;

    for batch in 0..6 {
        let call = async |number| {
            let url = named(&format!("{batch}-{number}.hanging"), &mock);
            gateway.proxy(Way::Proxy, &url).get("/").await.assert_refused(502, "dns_error");
        };
        join_all((0..100).map(call)).await;
    }

    gateway.signal("HUP").await;
    gateway.logged("reloaded the policy").await;
    assert_unharmed(&gateway, || mock.count()).await;
}

#[tokio::test]
async fn without_descriptors_calls_are_refused_or_wait_and_then_go() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&limited(&format!("http://{}", mock.address), "")).await;
    let (pid, hard) = (gateway.pid().try_into().unwrap(), Resource::NOFILE.get_hard().unwrap());
    let allow = |files| prlimit(pid, Resource::NOFILE, Some((files, hard)), None).unwrap();
    let call = "POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n";
    let mut open = gateway.raw().await;
    open.request("GET /none HTTP/1.1\r\nHost: localhost\r\n\r\n").await.assert_status(404);

    allow(3);
    let refused = open.request(call).await.assert_refused(503, "overloaded");
    assert!(refused.text().contains("Too many open files"));
    let (late, health) =
        (gateway.api().post("/", "").spawn(), gateway.admin().get("/healthz").spawn());
    gateway.logged("cannot accept connections").await;
    gateway.rewrite(&limited(&format!("http://{}", mock.address), "margin: 90ms"));
    gateway.logged("the policy was not reloaded").await;

    allow(hard);
    late.await.unwrap().assert_ok();
    health.await.unwrap().assert_ok();
    gateway.logged("reloaded the policy").await;
    assert_unharmed(&gateway, || mock.count()).await;
}

/// A limit on file size stands in for a full disk, since it binds root too.
fn limit_files(gateway: &Gateway, size: u64) {
    let pid = gateway.pid().try_into().unwrap();
    prlimit(pid, Resource::FSIZE, Some((size, INFINITY)), None).unwrap();
}

#[tokio::test]
async fn a_full_disk_leaks_no_slot_and_loses_only_lines_of_the_logs() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = limited(&mock.url(""), "").with("server: { allow_private: [127.0.0.0/8] }");
    let gateway = Setup::new(&policy).args(&["--access-log", "access.log"]).start().await;
    let unlisted = Mock::ok(Wire::Plain).await;

    limit_files(&gateway, 0);
    for way in [Way::BaseUrl, Way::Proxy, Way::Tunnel] {
        gateway.client(way, &mock).post("/", "").await.assert_refused(503, "store_unavailable");
        gateway.client(Way::Proxy, &unlisted).get("/").await.assert_ok();
    }

    limit_files(&gateway, INFINITY);
    assert_unharmed(&gateway, || mock.count()).await;
    let logged = || std::fs::read_to_string(gateway.path("access.log")).unwrap();
    eventually("the access log", async || logged().contains(r#""outcome":"limit""#)).await;
}

#[tokio::test]
async fn a_pause_holds_on_a_full_disk_and_is_written_once_there_is_room() {
    let throttle = MockReply::status(429).header("retry-after", 3600);
    let mock = Mock::answering_first(Wire::Plain, throttle).await;
    let mut gateway = Gateway::before(&mock, "").await;

    limit_files(&gateway, 0);
    assert_eq!(gateway.api().get("/").await.assert_status(429).header("proxy-status"), None);
    gateway.api().get("/").await.assert_refused(429, "paused");

    limit_files(&gateway, INFINITY);
    gateway.logged("the state file can be written again").await;
    gateway.kill().await;
    gateway.start_again().await;
    gateway.api().get("/").await.assert_refused(429, "paused");
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_stop_on_a_full_disk_fails_and_creates_no_budget() {
    let mock = Mock::ok(Wire::Plain).await;
    let mut gateway = Gateway::start(&limited(&mock.url(""), "")).await;
    gateway.api().post("/", "").await.assert_ok();

    limit_files(&gateway, 0);
    gateway.signal("TERM").await;
    assert_eq!(gateway.exited().await.code(), Some(1));

    gateway.start_again().await;
    assert_unharmed(&gateway, || mock.count()).await;
}
