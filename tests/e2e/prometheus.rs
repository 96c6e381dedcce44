//! A real Prometheus over a busy gateway, with the alerts and the dashboard of deploy/.

use std::fs::{self, File};
use std::net::SocketAddr;

use outpace_testkit::*;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::scene::{READ_TOKEN, Scene};

struct Prometheus {
    client: Client,
    _process: Child,
}

impl Prometheus {
    async fn scraping(gateway: &Gateway) -> Prometheus {
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [project_path("deploy/prometheus/alerts.yaml")],
            "scrape_configs": [{
                "job_name": "outpace",
                "authorization": { "credentials": READ_TOKEN },
                "static_configs": [{ "targets": [gateway.admin_address] }],
            }],
        });
        fs::write(gateway.path("prometheus.yaml"), config.to_string()).unwrap();
        let log = gateway.path("prometheus.log");
        let process = Command::new("prometheus")
            .args(["--config.file=prometheus.yaml", "--storage.tsdb.path=samples"])
            .args(["--web.listen-address=127.0.0.1:0", "--log.format=json"])
            .current_dir(gateway.path(""))
            .stderr(File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .expect("prometheus; run tests/run");
        let event = |message: &str| {
            let text = fs::read_to_string(&log).unwrap();
            let mut events = text.lines().filter_map(|line| line.parse::<Value>().ok());
            events.find(|event| event["msg"] == message)
        };
        let is_ready = async || event("Server is ready to receive web requests.").is_some();
        eventually("Prometheus to start", is_ready).await;
        let address = event("Listening on").unwrap()["address"].take();
        let address: SocketAddr = serde_json::from_value(address).unwrap();
        let client = Client::new(Way::BaseUrl, address, &format!("http://{address}/api/v1"));
        Prometheus { client, _process: process }
    }

    /// Waits until `query` gives a series with a number in it.
    async fn has_data(&self, query: &str) {
        let encoded: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        eventually(&format!("data from {query}"), async || {
            let reply = self.client.get(&format!("/query?query={encoded}")).await.assert_ok();
            let all = reply.json()["data"]["result"].take();
            all.as_array().unwrap().iter().any(|series| series["value"][1] != "NaN")
        })
        .await;
    }
}

fn promtool(args: &[&str]) -> Program {
    Program::new("promtool").args(args).dir(project_path("deploy/prometheus"))
}

fn shipped(path: &str) -> Value {
    serde_yaml::from_str(&fs::read_to_string(project_path(path)).unwrap()).unwrap()
}

/// Every text in `value` that is under the key `name`.
fn texts<'a>(value: &'a Value, name: &str) -> Vec<&'a str> {
    let inner: Vec<_> = match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(members) => members.values().collect(),
        _ => Vec::new(),
    };
    value[name].as_str().into_iter().chain(inner.iter().flat_map(|one| texts(one, name))).collect()
}

#[tokio::test]
async fn every_dashboard_query_returns_data_and_real_trouble_raises_its_alert() {
    let mut scene = Scene::start().await;
    let stating = Mock::answering(Wire::Plain, |_| {
        MockReply::ok("").header("ratelimit-policy", "\"a\";q=9;w=60")
    })
    .await;
    scene.policy = scene.policy.clone().provider("api", &scene.mock, "cost: { usd: 0.01 }");
    scene.watch(&stating).await;
    scene.defer_calls("orders").await;
    scene.begin_outage().await;
    let prometheus = Prometheus::scraping(&scene.gateway).await;
    scene.gateway.rewrite(&scene.policy.clone().with("misspelt: true"));
    let load = async {
        for n in 0.. {
            let account = format!("steady-{}", n / 50);
            scene.call("app", &account, &format!("/items/{}", n / 2)).await.assert_ok();
            if n % 20 == 0 {
                scene.call("app", "acme", "/").no_wait().await;
            }
            tokio::time::sleep(millis(50)).await;
        }
    };
    let checks = async {
        let dashboard = shipped("deploy/grafana/dashboard.json");
        let queries = texts(&dashboard, "expr");
        assert!(queries.len() > 10);
        assert!(
            dashboard["uid"].is_null() && dashboard["id"].is_null(),
            "a second import would clash"
        );
        for query in queries {
            let query = query.replace("$__rate_interval", "1m").replace("$__range", "1h");
            let query = query.replace("$job", "outpace").replace("$provider", "api|watched");
            prometheus.has_data(&query.replace("$account", ".*")).await;
        }
        for rule in texts(&shipped("deploy/prometheus/alerts.yaml"), "expr") {
            let words = rule.split(|c: char| !c.is_alphanumeric() && c != '_');
            for metric in words.filter(|word| word.starts_with("outpace_")) {
                prometheus.has_data(metric).await;
            }
        }
        for (alert, labels) in [
            ("BudgetRunningOut", r#"account="acme", limit="daily""#),
            ("UnseenSpend", r#"account="acme", limit="daily""#),
            ("LongPause", r#"account="globex""#),
            ("IncidentNeedsReview", r#"hint="nonstandard""#),
            ("DeferredCallsNeedReview", ""),
            ("ProviderDown", r#"provider="erp""#),
            ("ReloadFailed", ""),
        ] {
            prometheus
                .has_data(&format!(r#"ALERTS{{alertname="Outpace{alert}", {labels}}}"#))
                .await;
        }
    };
    tokio::select! {
        () = load => {}
        () = checks => {}
    }

    let rules = prometheus.client.get("/rules").await.json();
    assert_eq!(texts(&rules, "lastError"), [""; 0]);
    let metrics = scene.gateway.admin().get("/metrics").key(READ_TOKEN).await.assert_ok().text();
    fs::write(scene.gateway.path("metrics"), &metrics).unwrap();
    let lint = Program::new("sh").args(["-c", "promtool check metrics <metrics"]);
    lint.dir(scene.gateway.path("")).run().await.assert_ok();
    let manual = fs::read_to_string(project_path("docs/reference/metrics.md")).unwrap();
    for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE outpace_")) {
        let name = line.split(' ').next().unwrap();
        let is_listed = name.starts_with("cache_") || manual.contains(&format!("`{name}`"));
        assert!(is_listed, "docs/reference/metrics.md lacks `{name}`");
    }
}

#[tokio::test]
async fn a_lost_redis_raises_its_alert_and_status_shows_what_the_node_still_knows() {
    let (mock, mut redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, "limits: { hour: { rate: 10, per: 1h } }").sharing(&redis);
    let [node] = Gateway::nodes(&policy).await;
    let prometheus = Prometheus::scraping(&node).await;
    let admin = node.admin_address.to_string();
    let command = |args| Program::outpace().args(args).env("OUTPACE_ADMIN", &admin).run();
    command(vec!["pause", "api", "--reason", "audit"]).await.assert_ok();
    prometheus.has_data("outpace_store_up == 1").await;

    redis.kill().await;
    node.has_lost_the_store().await;

    prometheus.has_data(r#"ALERTS{alertname="OutpaceStoreLost"}"#).await;
    let status = command(vec!["status", "--check"]).await;
    assert_eq!(status.code, Some(3));
    for words in ["The store cannot be used", "Budgets: not known", "audit"] {
        assert!(status.stdout.contains(words), "{status:#?}");
    }
}

#[tokio::test]
async fn each_alert_passes_its_unit_tests_and_names_its_action() {
    promtool(&["check", "rules", "--lint-fatal", "alerts.yaml"]).run().await.assert_ok();
    promtool(&["test", "rules", "alerts.test.yaml"]).run().await.assert_ok();

    let rules = shipped("deploy/prometheus/alerts.yaml");
    let tests = shipped("deploy/prometheus/alerts.test.yaml").to_string();
    let manual = fs::read_to_string(project_path("docs/reference/metrics.md")).unwrap();
    let alerts = texts(&rules, "alert");
    assert_eq!(texts(&rules, "action").len(), alerts.len());
    for alert in alerts {
        assert!(tests.contains(alert) && manual.contains(alert), "{alert} needs a test and a row");
    }
}

#[tokio::test]
async fn labels_are_bounded_whatever_callers_send() {
    let scene = Scene::start().await;
    let mut series = Vec::new();
    for round in 0..2 {
        for n in 0..100 {
            let name = format!("n{round}-{n}");
            let call = scene.call(&name, &name, &format!("/{name}")).header("x-project", &name);
            call.header("x-throttle", 600).await.assert_status(429);
        }
        let metrics = scene.gateway.admin().get("/metrics").key(READ_TOKEN).await;
        series.push(metrics.assert_ok().text().lines().count());
    }
    assert_eq!(series[0], series[1]);
}
