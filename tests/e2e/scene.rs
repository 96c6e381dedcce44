//! A gateway on a bad night, for the tests of all that shows one to an operator.
//!
//! | Account | State |
//! |---|---|
//! | `acme` | `export` has spent 30 of `daily` and `orders` 5; the provider says that 20 are left |
//! | `globex` | Throttled for two hours, in a form that is flagged for review |
//! | `initech` | Paused by an operator, with two calls of `billing` waiting |
//! | `hooli` | One call in flight |

use outpace_testkit::*;
use serde_json::{Value, json};

pub const TOKEN: &str = "the-admin-token";
pub const READ_TOKEN: &str = "the-read-token";

pub struct Scene {
    pub mock: Mock,
    pub gateway: Gateway,
    pub policy: Policy,
    _callers: Vec<Raw>,
}

impl Scene {
    pub async fn start() -> Scene {
        let mock = Mock::start(Wire::Plain, async |call| {
            if call.path() == "/slow" {
                std::future::pending::<()>().await;
            }
            match (call.header("x-throttle"), call.header("x-left")) {
                (Some(wait), _) => MockReply::status(429).header("retry-after", wait),
                (_, Some(left)) => {
                    MockReply::ok("ok").header("x-left", left).header("x-reset", 40_000)
                }
                _ => MockReply::ok("ok"),
            }
        })
        .await;
        let policy = Scene::policy(&mock);
        let gateway = Gateway::start(&policy).await;
        let mut scene = Scene { mock, gateway, policy, _callers: Vec::new() };

        for _ in 0..30 {
            scene.call("export", "acme", "/reports").await.assert_ok();
        }
        for item in [1, 2, 3, 4, 4] {
            scene.call("orders", "acme", &format!("/items/{item}")).await.assert_ok();
        }
        scene.call("orders", "acme", "/").header("x-left", 20).await.assert_ok();
        scene.call("orders", "globex", "/").header("x-throttle", "2h").await.assert_status(429);
        scene.call("orders", "globex", "/").await.assert_refused(429, "paused");
        let pause = json!({
            "provider": "api", "scope": "account=initech", "reason": "migration", "seconds": 1800,
        });
        scene.order("/v1/pauses", pause).await.assert_ok();
        // Over bare connections, since they wait for as long as the test lasts.
        for (account, path) in [("initech", "waited"), ("initech", "waited"), ("hooli", "slow")] {
            let mut raw = scene.gateway.raw().await;
            raw.send(format!(
                "POST /api/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\
                 Authorization: {account}-key\r\nEgress-Caller: billing:\r\n\r\n"
            ))
            .await;
            scene._callers.push(raw);
        }
        eventually("the scene to be set", async || {
            let load = &scene.get("/v1/status").await["providers"][0];
            let is_held = scene.mock.targets().contains(&"/slow".into());
            let incidents = &scene.get("/v1/incidents").await["incidents"];
            is_held && load["waiting"] == 2 && load["in_flight"] == 1 && incidents[0].is_object()
        })
        .await;
        scene
    }

    fn policy(mock: &Mock) -> Policy {
        // It is about noon there, so the quota's day does not end during a test.
        let hours = jiff::Timestamp::now().as_second() / 3600 % 24 - 12;
        let provider = format!(
            "
            account: {{ header: Authorization }}
            accounts:
              acme: {{ keys: [acme-key] }}
              globex: {{ keys: [globex-key] }}
              initech: {{ keys: [initech-key] }}
              hooli: {{ keys: [hooli-key] }}
            values: {{ project: {{ header: X-Project, show: true }} }}
            routes: {{ item: {{ match: 'GET /items/{{id}}', cache: {{ ttl: 1h }} }} }}
            queue: {{ max_wait: 1h }}
            defer: true
            breaker: true
            limits:
              daily:
                quota: 100
                per: day
                timezone: Etc/GMT{hours:+}
                observe: {{ remaining: X-Left, reset: X-Reset }}
              projects: {{ rate: 50000, per: 1h, by: [project], own_budget: true }}"
        );
        let tokens = format!("server: {{ admin_token: {TOKEN}, admin_read_token: {READ_TOKEN} }}");
        Policy::api(mock, &provider).with(&tokens)
    }

    pub fn call(&self, caller: &str, account: &str, path: &str) -> Call {
        let call = self.gateway.api().get(path).key(&format!("{account}-key"));
        call.header("egress-caller", format!("{caller}:"))
    }

    /// Adds a deferred call that was throttled and needs a person, and one that waits out that
    /// pause. Returns the reference of the second.
    pub async fn defer_calls(&self, caller: &str) -> Value {
        let defer = async || {
            let call = self.gateway.api().post("/later", "").key("umbrella-key");
            let call =
                call.header("egress-caller", format!("{caller}:")).header("x-throttle", 7000);
            call.header("egress-defer", 86_400).await.assert_status(202).json()["reference"].take()
        };
        defer().await;
        let has_failed = async || self.get("/v1/calls").await["calls"][0].is_object();
        eventually("a deferred call to fail", has_failed).await;
        defer().await
    }

    /// Adds the provider `watched`, which has had a call that a limit would have refused.
    pub async fn watch(&mut self, mock: &Mock) {
        let keys = "{ mode: watch, limits: { none: { rate: 0, per: 1h } } }";
        self.policy = self.policy.clone().provider("watched", mock, keys);
        self.gateway.rewrite(&self.policy);
        let watched = self.gateway.base_url("watched");
        eventually("a watched call", async || watched.get("/").await.status == 200).await;
    }

    /// Adds the provider `erp`, which is down.
    pub async fn begin_outage(&self) {
        let mock = Mock::answering(Wire::Plain, |_| MockReply::status(500)).await;
        self.gateway.rewrite(&self.policy.clone().provider("erp", &mock, "breaker: { after: 1 }"));
        let erp = self.gateway.base_url("erp");
        eventually("an outage", async || erp.get("/").await.status == 500).await;
    }

    pub async fn get(&self, target: &str) -> Value {
        self.gateway.admin().get(target).key(READ_TOKEN).await.assert_ok().json()
    }

    pub fn order(&self, path: &str, order: Value) -> Call {
        self.gateway.admin().call("POST", path).key(TOKEN).json(order)
    }

    /// `outpace ARGS`, aimed at this gateway.
    pub fn command(&self, args: &[&str]) -> Program {
        let program = Program::outpace().args(args).env("OUTPACE_ADMIN_TOKEN", TOKEN);
        program.env("OUTPACE_ADMIN", self.gateway.admin_address.to_string())
    }

    /// Waits until the provider has received the two calls that were waiting.
    pub async fn released(&self) {
        eventually("the waiting calls to go", async || self.waited_calls_sent() == 2).await;
    }

    pub fn waited_calls_sent(&self) -> usize {
        self.mock.targets().iter().filter(|target| *target == "/waited").count()
    }
}
