//! The admin port, the logs, starting and stopping.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use outpace_testkit::*;

#[tokio::test]
async fn health_checks_and_the_ca_need_no_token_but_metrics_do() {
    let gateway = Gateway::start(&Policy::new("server: { admin_token: a-long-admin-token }")).await;
    let admin = gateway.admin();

    admin.get("/healthz").await.assert_ok();
    admin.get("/readyz").await.assert_ok();
    let ca = admin.get("/ca.pem").await.assert_ok().text();
    assert_eq!(ca, fs::read_to_string(gateway.ca_path()).unwrap());
    assert!(ca.contains("BEGIN CERTIFICATE") && !ca.contains("PRIVATE KEY"));

    admin.get("/metrics").await.assert_status(401);
    admin.get("/metrics").key("wrong").await.assert_status(401);
    admin.get("/metrics").key("a-long-admin-token").await.assert_ok();
}

#[tokio::test]
async fn the_ca_is_made_once_and_its_key_is_private() {
    let mock = Mock::ok(Wire::Tls).await;
    let mut gateway = Gateway::before(&mock, "").await;
    let ca = fs::read_to_string(gateway.ca_path()).unwrap();
    let key = fs::metadata(gateway.path(".outpace/ca.key")).unwrap();
    assert_eq!(key.permissions().mode() & 0o777, 0o600);

    gateway.stop().await;
    gateway.start_again().await;

    gateway.client(Way::Tunnel, &mock).trusting(ca).get("/").await.assert_ok();
}

#[tokio::test]
async fn the_operators_own_ca_signs_the_leaves() {
    let mock = Mock::ok(Wire::Tls).await;
    let lender = Gateway::start(&Policy::new("")).await;
    let read = |name| fs::read_to_string(lender.path(name)).unwrap();
    let policy = Policy::api(&mock, "").with("server: { ca: { cert: own.pem, key: own.key } }");
    let setup = Setup::new(&policy).file("own.pem", read(".outpace/ca.pem"));
    let gateway = setup.file("own.key", read(".outpace/ca.key")).start().await;

    let client = gateway.client(Way::Tunnel, &mock).trusting(read(".outpace/ca.pem"));
    client.get("/").await.assert_ok();
}

#[tokio::test]
async fn metrics_agree_with_what_the_provider_received() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { hour: { rate: 2, per: 1h } }").await;
    for _ in 0..5 {
        gateway.api().get("/").await;
    }
    assert_eq!(mock.count(), 2);

    for (name, label, value) in [
        ("outpace_requests_total", ("outcome", "forwarded"), 2.0),
        ("outpace_requests_total", ("outcome", "limit"), 3.0),
        ("outpace_upstream_attempts_total", ("status", "200"), 2.0),
        ("outpace_spent_total", ("limit", "hour"), 2.0),
        ("outpace_limit_capacity", ("limit", "hour"), 2.0),
        ("outpace_upstream_seconds_count", ("provider", "api"), 2.0),
    ] {
        gateway.metric_reaches(name, &[("provider", "api"), label], value).await;
    }
}

#[tokio::test]
async fn no_credential_shows_in_logs_or_metrics() {
    let mock = Mock::answering(Wire::Tls, |call| match call.method.as_str() {
        "PUT" => MockReply::reset(),
        "DELETE" => MockReply::status(429).header("retry-after", 600),
        _ => MockReply::ok("").header("set-cookie", "session=planted"),
    })
    .await;
    let policy = Policy::api(&mock, "account: { header: Authorization }");
    let flags = ["--log-level", "trace", "--access-log", "-"];
    let mut gateway = Setup::new(&policy).args(&flags).start().await;

    for method in ["GET", "PUT", "DELETE"] {
        for way in Way::ALL {
            let client = gateway.client(way, &mock).caller("orders", "planted");
            let call = client.call(method, "/hooks/planted?token=planted").key("planted");
            call.header("cookie", "session=planted").await;
        }
    }
    let malformed = "GET /api/planted HTTP/1.1\r\nAuthorization: planted\r\nbad line\r\n\r\n";
    gateway.raw().await.request(malformed).await.assert_status(400);
    let metrics = gateway.metrics().await.0;
    gateway.stop().await;

    assert!(gateway.log().contains("DELETE"), "the calls were not logged");
    for line in gateway.log().lines().chain(metrics.lines()) {
        // The second is the caller's name and password in Basic.
        assert!(!line.contains("planted") && !line.contains("b3JkZXJzOnBsYW50ZWQ"), "{line}");
    }
    for line in gateway.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "not JSON: {line}");
    }
}

#[tokio::test]
async fn sigterm_does_not_wait_for_idle_connections() {
    let mock = Mock::ok(Wire::Tls).await;
    let mut gateway = Gateway::start(&Policy::api(&mock, "").with("server: { drain: 1h }")).await;
    let _silent = gateway.raw().await;
    let clients = Way::ALL.map(|way| gateway.client(way, &mock));
    for client in &clients {
        client.get("/").await.assert_ok();
    }

    gateway.stop().await;
}

#[tokio::test]
async fn sigterm_lets_calls_in_flight_finish() {
    let (mock, latch) = Mock::latched(Wire::Tls).await;
    let mut gateway = Gateway::start(&Policy::api(&mock, "").with("server: { drain: 1h }")).await;
    let calls = Way::ALL.map(|way| gateway.client(way, &mock).post("/", "").spawn());
    mock.received(calls.len()).await;

    gateway.signal("TERM").await;
    eventually("the gateway to stop being ready", async || {
        !gateway.admin().get("/readyz").attempt().await.is_ok_and(|reply| reply.status == 200)
    })
    .await;
    latch.open();

    for call in calls {
        assert_eq!(call.await.unwrap().assert_ok().text(), "ok");
    }
    assert!(gateway.exited().await.success());
}

#[tokio::test]
async fn a_call_that_outlasts_the_drain_does_not_hold_the_exit() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let mut gateway =
        Gateway::start(&Policy::api(&mock, "").with("server: { drain: 500ms }")).await;
    let _call = tokio::spawn(gateway.api().get("/").attempt());
    mock.received(1).await;

    let start = std::time::Instant::now();
    gateway.stop().await;
    assert!(start.elapsed() >= millis(500));
}

#[tokio::test]
async fn a_port_that_is_taken_is_named() {
    let holder = Mock::ok(Wire::Plain).await;
    let taken = holder.address.to_string();

    for key in ["listen", "admin"] {
        let setup = Setup::new(&Policy::new(&format!("server: {{ {key}: '{taken}' }}")));
        setup.command(&["run"]).run().await.assert_failed(&[&taken, "in use"]);
    }
}

#[tokio::test]
async fn a_call_that_a_stop_cuts_off_is_in_the_access_log() {
    for threads in [1, 2] {
        let (mock, _latch) = Mock::latched(Wire::Plain).await;
        let policy =
            Policy::api(&mock, "").with(&format!("server: {{ drain: 100ms, threads: {threads} }}"));
        let mut gateway = Setup::new(&policy).args(&["--access-log", "access.log"]).start().await;
        let _call = tokio::spawn(gateway.api().post("/", "").attempt());
        mock.received(1).await;

        gateway.stop().await;

        let log = std::fs::read_to_string(gateway.path("access.log")).unwrap();
        let line: serde_json::Value = serde_json::from_str(&log).unwrap();
        assert_eq!(
            (&line["outcome"], &line["attempts"]),
            (&"cancelled_after_sending".into(), &1.into())
        );
    }
}

#[tokio::test]
async fn sighup_reopens_the_access_log_and_no_line_is_lost() {
    let mock = Mock::ok(Wire::Plain).await;
    let setup = Setup::new(&Policy::api(&mock, ""));
    let mut gateway = setup.args(&["--access-log", "access.log"]).start().await;
    let (api, path) = (gateway.api(), gateway.path("access.log"));
    let calls = async |count| {
        for _ in 0..count {
            api.get("/").await.assert_ok();
        }
    };
    let rotate = async |old: &str| {
        fs::rename(&path, gateway.path(old)).unwrap();
        tokio::join!(calls(30), gateway.signal("HUP"));
        eventually("a new log", async || path.exists()).await;
        calls(1).await;
    };
    rotate("1.log").await;
    gateway.rewrite(&Policy::new("misspelt: true"));
    rotate("2.log").await;

    // The new file cannot be opened, so the old one stays in use.
    fs::rename(&path, gateway.path("3.log")).unwrap();
    fs::create_dir(&path).unwrap();
    gateway.signal("HUP").await;
    gateway.logged("cannot reopen the access log").await;
    calls(1).await;
    gateway.stop().await;

    let logs =
        ["1.log", "2.log", "3.log"].map(|name| fs::read_to_string(gateway.path(name)).unwrap());
    assert!(logs[1].lines().count() >= 1 && logs[2].lines().count() >= 2);
    let all = logs.concat();
    assert_eq!(
        all.lines().filter_map(|line| line.parse::<serde_json::Value>().ok()).count(),
        mock.count()
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn keys_are_synced_before_they_get_their_names_and_their_folder_after() {
    let setup = Setup::new(&Policy::new(""));
    let library = shim("syncs", &setup.path("")).await;
    let gateway = setup.preload(&library).start().await;

    let log = gateway.log();
    let syncs: Vec<_> =
        log.lines().filter_map(|line| line.strip_prefix("synced ")?.split_once(' ')).collect();
    let inode = |name| {
        std::os::unix::fs::MetadataExt::ino(&gateway.path(name).metadata().unwrap()).to_string()
    };
    assert!(syncs.iter().any(|(synced, _)| *synced == inode("")), "{log}");
    for name in [".outpace/secret", ".outpace/secret.id", ".outpace/ca.key", ".outpace/ca.pem"] {
        let at = syncs.iter().rposition(|(synced, _)| *synced == inode(name)).expect(name);
        assert!(!syncs[at].1.ends_with(name), "{name} was renamed first: {log}");
        assert_eq!(syncs[at + 1].0, inode(".outpace"), "{name}: {log}");
    }
}
