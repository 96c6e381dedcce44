//! Deferred calls: kept before the 202, sent when there is room, and ended with a stated result.

mod crashes;
mod following;
mod memory;
mod nodes;
mod operating;
mod order;
mod rejected;
mod sending;
mod submitting;

use outpace_testkit::*;
use serde_json::{Value, json};

const SECRET: &str = "a secret for the tests of deferred calls";
const CALLS: &str = "/.well-known/outpace/calls";
const OPEN: [&str; 2] = ["waiting", "running"];

/// Where the calls are kept.
enum Store {
    Embedded,
    Redis(Box<RedisServer>),
}

impl Store {
    async fn redis() -> Store {
        Store::Redis(Box::new(RedisServer::start().await))
    }

    fn policy(&self, mock: &Mock, provider_yaml: &str) -> Policy {
        let policy = Policy::api(mock, "defer: true").provider("api", mock, provider_yaml);
        let policy = policy.with(&format!("server: {{ secret: {SECRET} }}"));
        match self {
            Store::Embedded => policy,
            Store::Redis(server) => policy.sharing(server),
        }
    }

    async fn gateway(&self, mock: &Mock, provider_yaml: &str) -> Gateway {
        Gateway::start(&self.policy(mock, provider_yaml)).await
    }
}

async fn on_each_store(test: impl AsyncFn(Store)) {
    test(Store::Embedded).await;
    eprintln!("The embedded store passed; now with Redis.");
    test(Store::redis().await).await;
}

/// Submits a call that stays valid for an hour, and gives its `Location`.
async fn defer(call: Call) -> String {
    defer_for(call, 3600).await
}

async fn defer_for(call: Call, seconds: u32) -> String {
    call.header("egress-defer", seconds).await.assert_status(202).header("location").unwrap()
}

/// A client for paths on the gateway's own port.
fn own(gateway: &Gateway) -> Client {
    Client::new(Way::BaseUrl, gateway.address, &format!("http://{}", gateway.address))
}

async fn look(gateway: &Gateway, location: &str) -> Value {
    own(gateway).get(location).await.assert_ok().json()
}

/// Waits for the call's final state.
async fn ended(gateway: &Gateway, location: &str) -> Value {
    let has_ended = async || {
        let call = look(gateway, location).await;
        OPEN.iter().all(|state| call["state"] != *state)
    };
    eventually("a deferred call to end", has_ended).await;
    look(gateway, location).await
}

/// Its state, its reason and its attempts.
fn summary(call: &Value) -> (&str, &str, u64) {
    let text = |name| call[name].as_str().unwrap();
    (text("state"), text("reason"), call["attempts"].as_u64().unwrap())
}

/// Until [`resume`].
async fn pause(gateway: &Gateway) {
    let order = json!({ "provider": "api", "reason": "a test" });
    gateway.admin().call("POST", "/v1/pauses").json(order).await.assert_ok();
}

async fn resume(gateway: &Gateway) {
    let order = json!({ "provider": "api", "force": true });
    gateway.admin().call("POST", "/v1/pauses/resume").json(order).await.assert_ok();
}
