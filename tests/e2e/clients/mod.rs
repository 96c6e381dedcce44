//! Real clients, set up by nothing but `outpace env` and what docs/reference/clients.md says.

mod credentials;
mod env;
mod git;
mod libraries;
mod metering;
mod protocols;
mod sdks;
mod tls;

use std::fs;

use outpace_testkit::*;

const CURL: &str = "curl --silent --show-error --fail-with-body";
const JAVA: &str = r#"java "$CLIENTS/WithHttpClient.java""#;
const API_KEY: &str = "a-providers-key";
const CALLERS: &str = "callers: { orders: { password: open-sesame } }";
const AS_CALLER: &str = "--caller orders --password open-sesame";

fn python(library: &str) -> String {
    format!(r#""$PYTHON" "$CLIENTS/with_{library}.py""#)
}

fn node(library: &str) -> String {
    format!(r#"node "$CLIENTS/with_{library}.cjs""#)
}

/// A gateway, and a policy file beside it that states the port it took.
async fn start(policy: Policy) -> Gateway {
    let gateway = Gateway::start(&policy).await;
    let policy = policy.with(&format!("server: {{ listen: '{}' }}", gateway.address));
    fs::write(gateway.path("fixed.yaml"), policy.text()).unwrap();
    fs::create_dir(gateway.path("it's my home")).unwrap();
    gateway
}

/// Allows `calls` to the mock. Whatever else a client calls by itself goes nowhere.
fn allowing(calls: u32, mock: &Mock) -> Policy {
    let limits = format!("limits: {{ hourly: {{ rate: {calls}, per: 1h }} }}");
    Policy::api(mock, &limits).with("unmatched: deny")
}

/// Runs `script` in a shell after `eval "$(outpace env FLAGS)"`.
fn shell(gateway: &Gateway, flags: &str, script: &str) -> Program {
    let script = format!(r#"set -e; vars=$("$OUTPACE" env {flags}); eval "$vars"; {script}"#);
    Program::new("sh")
        .args(["-c", &script])
        .dir(gateway.path(""))
        .env("OUTPACE", env!("CARGO_BIN_EXE_outpace"))
        .env("OUTPACE_CONFIG", gateway.path("fixed.yaml"))
        .env("HOME", gateway.path("it's my home"))
        .env("PYTHON", project_path("target/tools/python/bin/python"))
        .env("NODE_PATH", project_path("target/tools/npm/node_modules"))
        .env("CLIENTS", project_path("tests/clients"))
        .env("API_KEY", API_KEY)
}

/// Runs `script` as [`shell`] does, and opens `latch` once it has printed `first`. Gives its output.
async fn streamed(
    gateway: &Gateway,
    flags: &str,
    script: &str,
    first: &str,
    latch: &Latch,
) -> String {
    let printed = || fs::read_to_string(gateway.path("printed")).unwrap_or_default();
    let running = shell(gateway, flags, &format!("exec >printed 2>&1; {script}")).run();
    let watching = async {
        eventually(&format!("{first:?} from {script}"), async || printed().contains(first)).await;
        latch.open();
        std::future::pending().await
    };
    let ran = tokio::select! {
        ran = running => ran,
        never = watching => never,
    };
    assert_eq!(ran.code, Some(0), "{ran:?} after {}", printed());
    printed()
}

/// A body whose second piece waits for the latch.
fn held_back([first, second]: [impl Into<bytes::Bytes>; 2], latch: &Latch) -> Body {
    let ((feed, body), latch, second) = (Body::fed(), latch.clone(), second.into());
    feed.send(first);
    tokio::spawn(async move {
        latch.opened().await;
        feed.send(second);
    });
    body
}

/// `text` names the gateway, the limit of [`allowing`] and the wait.
#[track_caller]
fn assert_readable(text: &str) {
    let words = ["Outpace: ", "hourly", "try again in "];
    assert!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "{text}");
}
