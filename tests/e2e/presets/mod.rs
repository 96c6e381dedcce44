//! Each preset, on a host of the test's own, against replies shaped as its provider documents them.

mod business;
mod code_hosts;
mod commands;
mod described;
mod extras;
mod language_models;
mod platforms;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use outpace_testkit::*;
use serde_json::{Value, json};

/// A gateway whose provider answered one call in a given way, and all later ones with a 200.
struct Scene {
    mock: Mock,
    gateway: Gateway,
    /// The pause that the answer should have caused.
    wait: Duration,
    reason: &'static str,
}

async fn answered(preset: &str, call: &str, answer: MockReply) -> Scene {
    let mock = Mock::answering_first(Wire::Plain, answer).await;
    let gateway = under(preset, "", &mock).await;
    let scene = Scene { mock, gateway, wait: Duration::ZERO, reason: "paused" };
    let reply = scene.send(call).await;
    assert_eq!((reply.header("proxy-status"), scene.mock.count()), (None, 1), "{reply:?}");
    scene
}

/// `keys` are laid over the preset.
async fn under(preset: &str, keys: &str, mock: &Mock) -> Gateway {
    let provider = format!("{{ preset: {preset}, hosts: ['{}'], {keys} }}", mock.host());
    Gateway::start(&Policy::new(&format!("providers: {{ api: {provider} }}"))).await
}

async fn is_no_throttle(preset: &str, call: &str, answer: MockReply) {
    let scene = answered(preset, call, answer).await;
    assert_eq!(scene.gateway.incidents().await, [Value::Null; 0], "{call}");
    scene.spares(call).await;
}

fn error(status: u16, error: Value) -> MockReply {
    MockReply::status(status).json(json!({ "error": error }))
}

fn epoch_in(seconds: u64) -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + seconds
}

impl Scene {
    async fn pauses_for(self, seconds: f64) -> Scene {
        let pause = pause_of(&self.gateway.incidents_reach(1).await[0]);
        // A point in time was worked out before the gateway started.
        let early = if seconds >= 600.0 { TEST_TIMEOUT.as_secs_f64() } else { 0.0 };
        assert!((seconds - early..seconds * 1.1 + 10.0).contains(&pause), "paused for {pause} s");
        Scene { wait: Duration::from_secs_f64(seconds - early), ..self }
    }

    async fn exhausts(self, probe_seconds: f64) -> Scene {
        Scene { reason: "exhausted", ..self.pauses_for(probe_seconds).await }
    }

    async fn stops(self, call: &str) -> Scene {
        let reply = self.send(call).await;
        // On a slow machine a short pause may be over.
        if reply.status != 200 || self.mock.last().at - self.mock.arrivals()[0].at < self.wait {
            reply.assert_refused(429, self.reason);
        }
        self
    }

    async fn spares(self, call: &str) -> Scene {
        let before = self.mock.count();
        self.send(call).await.assert_ok();
        assert_eq!(self.mock.count(), before + 1, "{call}");
        self
    }

    async fn send(&self, call: &str) -> Reply {
        request(&self.gateway, &self.mock, call).no_wait().await
    }
}

/// `tests/presets/README.md` says how `call` is written.
fn request(gateway: &Gateway, mock: &Mock, call: &str) -> Call {
    let mut parts = call.split(" | ");
    let (method, path) = parts.next().unwrap().split_once(' ').unwrap();
    let add = |request: Call, part: &str| match (serde_json::from_str(part), part.split_once(": "))
    {
        (Ok(body), _) => request.json(body),
        (_, None) => request
            .header("content-type", "application/x-www-form-urlencoded")
            .body(part.to_owned()),
        (_, Some((name, value))) => match value.split_once("jwt") {
            Some((scheme, claims)) => request.header(
                name,
                format!("{scheme}e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims)),
            ),
            None => request.header(name, value),
        },
    };
    parts.fold(gateway.client(Way::Proxy, mock).call(method, path), add)
}

fn preset_names() -> Vec<String> {
    let files = std::fs::read_dir(project_path("config/presets")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> =
        names.filter_map(|name| Some(name.strip_suffix(".yaml")?.to_owned())).collect();
    names.sort();
    names
}
