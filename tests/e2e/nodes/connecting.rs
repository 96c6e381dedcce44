//! Passwords, TLS, Sentinel and Cluster.

use futures_util::future::join_all;
use outpace_testkit::tls::{LOOPBACK_NAMES, MOCK_CA};
use outpace_testkit::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{HOURLY, spend, spend_all, throttle};

fn with_store(policy: Policy, redis: &RedisServer, keys: &str) -> Policy {
    policy.sharing(redis).with(&format!("server: {{ store: {{ {keys} }} }}"))
}

#[tokio::test]
async fn a_password_goes_in_the_url_or_beside_it_and_is_never_shown() {
    let config = "requirepass planted/#1\nuser gateway on >planted-2 ~outpace:* &outpace:* +@all -@dangerous";
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::configured(config, &[]).await);
    let start = async |keys: &str| {
        Gateway::start(&with_store(Policy::api(&mock, HOURLY), &redis, keys)).await
    };
    let url = |login| format!("url: 'redis://{login}@127.0.0.1:{}'", redis.port);

    let good = [start("password: 'planted/#1'").await, start(&url("gateway:planted-2")).await];
    let bad = [start("").await, start(&url(":planted-3")).await];

    assert_eq!(spend_all(&good).await, 12);
    for node in &bad {
        let refusal = node.api().get("/").await.assert_refused(503, "store_unavailable").text();
        let shown = format!("{refusal} {}", node.readiness().await);
        assert!(
            (shown.contains("AUTH") || shown.contains("WRONGPASS")) && !shown.contains("planted"),
            "{shown}"
        );
    }
    assert!(good.iter().chain(&bad).all(|node| !node.log().contains("planted")));
}

#[tokio::test]
async fn tls_is_verified() {
    let (leaf, key) = MOCK_CA.leaf(LOOPBACK_NAMES);
    let config = "port 0\ntls-port {port}\ntls-cert-file leaf.pem\ntls-key-file key.pem\ntls-auth-clients no";
    let files = [("leaf.pem", &*leaf.pem()), ("key.pem", &*key.serialize_pem())];
    let (mock, redis) =
        (Mock::ok(Wire::Plain).await, RedisServer::configured(config, &files).await);
    let url = format!("url: 'rediss://127.0.0.1:{}'", redis.port);
    let policy = with_store(Policy::api(&mock, HOURLY), &redis, &url);

    let wary = Gateway::start(&policy).await;
    let refusal = wary.api().get("/").await.assert_refused(503, "store_unavailable");
    assert!(refusal.text().contains("certificate"), "{refusal:?}");

    let nodes = Gateway::nodes::<2>(&policy.with("server: { store: { ca: mock-ca.pem } }")).await;
    assert_eq!(spend_all(&nodes).await, 12);
}

#[tokio::test]
async fn each_topology_works_with_a_client_certificate_and_the_documented_acl() {
    let manual = std::fs::read_to_string(project_path("docs/reference/several-nodes.md")).unwrap();
    let acl = manual.split_once("An ACL user needs `").unwrap().1.split('`').next().unwrap();
    let (leaf, key) = MOCK_CA.leaf(LOOPBACK_NAMES);
    let files = [
        ("leaf.pem", &*leaf.pem()),
        ("key.pem", &*key.serialize_pem()),
        ("ca.pem", &*MOCK_CA.pem()),
    ];
    let tls = "tls-port {tls_port}\ntls-cert-file leaf.pem\ntls-key-file key.pem\n\
        tls-ca-cert-file ca.pem\ntls-replication yes";
    let config = format!("{tls}\nuser gateway on >secret {acl}\nmaxmemory-policy volatile-lru");
    let alone = RedisServer::configured(&config, &files).await;
    let watched = RedisServer::configured(&config, &files).await;
    let watching = format!("{tls}\nsentinel monitor main 127.0.0.1 {} 1", watched.tls_port());
    let sentinel = RedisServer::configured(&watching, &files).await;
    let cluster = RedisServer::cluster_with(&format!("{config}\ntls-cluster yes"), &files).await;

    for (server, keys) in
        [(&alone, ""), (&sentinel, "sentinel: { master: main }"), (&cluster[0], "cluster: true")]
    {
        let mock = Mock::ok(Wire::Plain).await;
        let url = format!("url: 'rediss://gateway:secret@127.0.0.1:{}'", server.tls_port());
        let policy = Policy::api(&mock, HOURLY).provider("api", &mock, "defer: true");
        let policy = with_store(policy, server, &format!("{url}, ca: mock-ca.pem, {keys}"));
        let known = policy.clone().with("server: { store: { cert: leaf.pem, key: key.pem } }");
        let start = || {
            files.iter().fold(Setup::new(&known), |it, (name, text)| it.file(name, text)).start()
        };
        let nodes = [start().await, start().await];
        join_all(nodes.iter().map(|node| node.has_peers(2))).await;

        nodes[0].api().get("/").header("egress-defer", 60).await.assert_status(202);
        mock.received(1).await;
        assert_eq!(spend_all(&nodes).await, 11, "{keys}");
        nodes[0].operate(&["usage"]).run().await.assert_ok();
        nodes[0].logged("set its maxmemory-policy to noeviction").await;
        assert!(
            nodes[0].operate(&["status"]).run().await.stdout.contains("volatile-lru"),
            "{keys}"
        );
        Gateway::start(&policy).await.api().get("/").await.assert_refused(503, "store_unavailable");
    }
}

#[tokio::test]
async fn a_large_reply_is_not_read_on_a_subscribed_connection() {
    let mock = Mock::answering(Wire::Plain, |_| MockReply::ok(vec![b'x'; 3 << 20])).await;
    let redis = RedisServer::configured("client-output-buffer-limit pubsub 1mb 0 0", &[]).await;
    let [node] = Gateway::nodes(&Policy::api(&mock, "defer: true").sharing(&redis)).await;
    let submitted = node.api().get("/").header("egress-defer", 60).await;

    let reply = node.api().get(&(submitted.header("location").unwrap() + "/response"));

    assert_eq!(reply.header("prefer", "wait=30").await.assert_ok().body.len(), 3 << 20);
}

#[tokio::test]
async fn nodes_follow_a_sentinels_failover_and_put_back_what_it_lost() {
    let mock = Mock::ok(Wire::Plain).await;
    let Sentinel { mut primary, replica, sentinel } = Sentinel::start().await;
    let mut dead = RedisServer::start().await;
    dead.kill().await;
    let keys = format!(
        "url: ['{}', '{}'], sentinel: {{ master: main, password: watchword }}",
        dead.url(),
        sentinel.url()
    );
    let nodes =
        Gateway::nodes::<2>(&with_store(Policy::api(&mock, HOURLY), &sentinel, &keys)).await;
    spend(&nodes[0], 3).await;

    // The replica is cut off, and misses what comes next.
    replica.query::<()>(&["CONFIG", "SET", "masterauth", "wrong", "masteruser", "nobody"]).await;
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"]).await;
    spend(&nodes[1], 2).await;
    nodes[0].metrics().await;
    primary.kill().await;
    join_all(nodes.iter().map(Gateway::has_lost_the_store)).await;
    spend(&nodes[0], 1).await;

    replica.replication_says("role:master").await;
    join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    assert_eq!((spend_all([&nodes[1]]).await, mock.count()), (6, 12));
}

#[tokio::test]
async fn scripts_use_only_the_keys_that_they_declare() {
    let (mock, redis) =
        (Mock::answering_first(Wire::Plain, throttle(1)).await, RedisServer::start().await);
    let mut monitor = tokio::net::TcpStream::connect(("127.0.0.1", redis.port)).await.unwrap();
    monitor.write_all(b"MONITOR\r\n").await.unwrap();
    let yaml = "{ defer: { keep: 1s }, limits: { hour: { rate: 12, per: 1h }, parallel: { concurrency: 2 } } }";
    let mut nodes = Gateway::nodes::<2>(&Policy::api(&mock, yaml).sharing(&redis)).await;
    for node in &nodes {
        node.api().get("/").header("egress-defer", 60).await.assert_status(202);
    }
    mock.received(3).await;
    spend(&nodes[0], 3).await;
    for command in ["status", "usage", "budgets"] {
        nodes[0].operate(&[command]).run().await;
    }
    let contents = async || redis.query::<Vec<String>>(&["KEYS", "*:content:*"]).await;
    eventually("the calls to be forgotten", async || contents().await.is_empty()).await;
    join_all(nodes.iter_mut().map(Gateway::stop)).await;

    let mut log = Vec::new();
    monitor.write_all(b"QUIT\r\n").await.unwrap();
    monitor.read_to_end(&mut log).await.unwrap();
    let (log, mut declared, mut used) = (String::from_utf8_lossy(&log), "", 0);
    for line in log.lines().filter(|line| !line.contains("] \"PUBLISH\"")) {
        if !line.contains(" lua] ") {
            declared = line;
            continue;
        }
        for key in line.split('"').filter(|word| word.starts_with("outpace:")) {
            assert!(declared.contains(&format!("\"{key}\"")), "{line}");
            used += 1;
        }
    }
    assert!(used > 100 && log.contains("{*usage}"));
}

#[tokio::test]
async fn a_mistake_in_the_stores_settings_is_named_without_its_password() {
    for (keys, words) in [
        ("url: 'http://:planted@store.invalid'", &["url", "redis://HOST:PORT"][..]),
        ("url: 'rediss://store.invalid/#insecure'", &["url", "redis://HOST:PORT"]),
        ("url: ['redis://a.invalid', 'redis://b.invalid']", &["cluster: true"]),
        ("url: 'redis://store.invalid/2', cluster: true", &["database 0"]),
        ("url: 'redis://store.invalid', cluster: true, sentinel: { master: a }", &["not both"]),
        ("url: 'redis://store.invalid', ca: mock-ca.pem", &["rediss://"]),
        ("url: 'redis://store.invalid', timeout: 1m", &["10ms to 5s"]),
        ("url: 'redis://store.invalid', prefix: 'a{b}'", &["prefix"]),
        ("url: 'redis://store.invalid', on_failure: pass", &["share"]),
    ] {
        let yaml = format!("server: {{ secret: the-secret-of-every-node, store: {{ {keys} }} }}");
        let check = Setup::new(&Policy::new(&yaml));
        let ran = check.command(&["check", "outpace.yaml"]).run().await.assert_failed(words);
        assert!(!ran.stderr.contains("planted"), "{ran:?}");
    }
    let check = Setup::new(&Policy::new("server: { store: { url: 'redis://store.invalid' } }"));
    check.command(&["check", "outpace.yaml"]).run().await.assert_failed(&["server.secret"]);
}
