//! What it costs to meter a language model's streamed reply.

use std::time::Duration;

use futures_util::future::join_all;
use outpace_testkit::daemon::{self, Daemon};
use outpace_testkit::{
    Body, Client, Gateway, Mock, MockReply, Policy, Way, Wire, eventually, millis,
};
use serde_json::{Value, json};

use crate::hammer::{cpu_time, move_to_second_core, on_first_core};
use crate::report::{ROUNDS, Report, Target, median};

const EVENTS: usize = 500;
const AT_ONCE: usize = 16;
const UNMETERED: &str =
    "{ account: { header: Authorization }, limits: { second: { rate: 1000000, per: 1s } } }";
const METERED: &str = "{ preset: openai, prices: { '*': { input: 1, output: 4 } },
    limits: { budget: { quota: 1000000, per: month, unit: usd } } }";

pub async fn run(report: &mut Report) {
    on_first_core(async || {
        measure(report, "1 ms apart", millis(1), 4).await;
        measure(report, "all at once", Duration::ZERO, 40).await;
    });
}

/// Each round has `turns` streams on each of [`AT_ONCE`] connections.
async fn measure(report: &mut Report, case: &str, gap: Duration, turns: usize) {
    let events = &*events().leak();
    let mock = Mock::answering(Wire::Plain, move |_| stream(events, gap)).await;
    let (mut gateways, mut cpu) = (Vec::new(), [Vec::new(), Vec::new()]);
    for yaml in [UNMETERED, METERED] {
        let gateway =
            Gateway::start(&Policy::api(&mock, yaml).with("server: { threads: 1 }")).await;
        move_to_second_core(gateway.pid()).await;
        cpu_per_stream(&gateway.api(), gateway.pid(), 1).await;
        gateways.push(gateway);
    }
    for _ in 0..ROUNDS {
        for (gateway, cpu) in gateways.iter().zip(&mut cpu) {
            cpu.push(cpu_per_stream(&gateway.api(), gateway.pid(), turns).await);
        }
    }
    let (unmetered, tokens) = (median(&cpu[0]), ((1 + ROUNDS * turns) * AT_ONCE * EVENTS) as f64);
    let output = async || {
        gateways[1].admin().get("/v1/usage").await.json()["total"]["units"]["output"].as_f64()
    };
    eventually("every token to be metered", async || output().await == Some(tokens)).await;
    let mut show = |name: &str, cpu: &[f64], target| {
        report.case(&format!("Events {case}: {name}"));
        report.rounds("CPU per stream", cpu, "ms", None);
        report.rounds("Against unmetered", &[median(cpu) / unmetered], "×", target);
    };
    show("Outpace, unmetered", &cpu[0], None);
    show("Outpace, metered", &cpu[1], Some(Target::Under(2.0)));
    if !gap.is_zero()
        && let Some((name, litellm)) = litellm(&mock).await
    {
        move_to_second_core(litellm.pid()).await;
        let client = Client::new(Way::BaseUrl, litellm.address, "http://localhost");
        cpu_per_stream(&client, litellm.pid(), 1).await;
        show(&name, &[cpu_per_stream(&client, litellm.pid(), 1).await], None);
    }
    for mut gateway in gateways {
        gateway.stop().await;
    }
}

/// In milliseconds.
async fn cpu_per_stream(client: &Client, pid: u32, turns: usize) -> f64 {
    let body = json!({ "model": "gpt-4o-mini", "stream": true, "stream_options": { "include_usage": true },
        "messages": [{ "role": "user", "content": "Why do rivers bend?" }] });
    let connection = async || {
        for _ in 0..turns {
            let reply = client
                .call("POST", "/v1/chat/completions")
                .key("sk-bench")
                .json(body.clone())
                .await;
            assert!(
                reply.assert_ok().text().matches(" river").count() == EVENTS,
                "events were lost"
            );
        }
    };
    let before = cpu_time(pid);
    join_all((0..AT_ONCE).map(|_| connection())).await;
    (cpu_time(pid) - before).as_secs_f64() * 1e3 / (turns * AT_ONCE) as f64
}

/// As OpenAI sends them: a token in each, and then the usage.
fn events() -> Vec<String> {
    let event = |choices: Value, usage: Value| {
        let data = json!({ "id": "chatcmpl-9xYzAbCdEfGhIjKlMnOpQrStUvWx", "object": "chat.completion.chunk",
            "created": 1_790_000_000, "model": "gpt-4o-mini-2024-07-18", "service_tier": "default",
            "system_fingerprint": "fp_0123456789", "choices": choices, "usage": usage });
        format!("data: {data}\n\n")
    };
    let choice = |delta, reason: Value| json!([{ "index": 0, "delta": delta, "logprobs": null, "finish_reason": reason }]);
    // LiteLLM ends a stream in which one event keeps repeating.
    let token =
        |n| event(choice(json!({ "content": format!(" river{n}") }), Value::Null), Value::Null);
    let mut all: Vec<_> = (0..EVENTS).map(token).collect();
    let usage =
        json!({ "prompt_tokens": 12, "completion_tokens": EVENTS, "total_tokens": EVENTS + 12 });
    all.extend([
        event(choice(json!({}), json!("stop")), Value::Null),
        event(json!([]), usage),
        "data: [DONE]\n\n".into(),
    ]);
    all
}

fn stream(events: &'static [String], gap: Duration) -> MockReply {
    let (feed, body) = Body::fed();
    tokio::spawn(async move {
        for event in events {
            feed.send(event.as_bytes());
            if !gap.is_zero() {
                tokio::time::sleep(gap).await;
            }
        }
    });
    MockReply::status(200).header("content-type", "text/event-stream").stream(body)
}

/// One worker with no database. `None` unless `litellm` is on the `PATH`.
async fn litellm(mock: &Mock) -> Option<(String, Daemon)> {
    let command = || {
        let mut command = daemon::command("litellm");
        // Otherwise it fetches its list of prices.
        command.env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
        command
    };
    let Some(version) = daemon::first_line(command().arg("--version")).await else {
        eprintln!("  LiteLLM is not on the PATH, and is left out");
        return None;
    };
    let daemon = Daemon::start(command(), |command, site| {
        let port = site.address.port().to_string();
        command.args(["--host", "127.0.0.1", "--port", &port, "--config"]).arg(&site.config);
        let model = json!({ "model": "openai/gpt-4o-mini", "api_base": mock.url("/v1"), "api_key": "sk-bench" });
        json!({ "model_list": [{ "model_name": "gpt-4o-mini", "litellm_params": model }],
            "general_settings": { "master_key": "sk-bench" } })
        .to_string()
    });
    Some((format!("LiteLLM {}", version.rsplit(' ').next()?), daemon.await))
}
