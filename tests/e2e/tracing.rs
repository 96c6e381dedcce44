//! Following one call: its ids, what held it, and its OpenTelemetry spans.

use outpace_testkit::*;
use serde_json::{Value, json};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";
const PACED: &str = "{ routes: { item: { match: 'GET /items/{id}' } }, retry: { attempts: 2 },
    limits: { hour: { rate: 100, per: 1h }, second: { rate: 1, per: 1s } } }";

fn traceparent(flags: &str) -> String {
    format!("00-{TRACE}-{PARENT}-{flags}")
}

async fn log_of(mut gateway: Gateway) -> Vec<Value> {
    gateway.stop().await;
    let log = std::fs::read_to_string(gateway.path("access.log")).unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn logging(policy: &Policy) -> Setup {
    Setup::new(policy).args(&["--access-log", "access.log"])
}

fn exporting(policy: &Policy, collector: &Mock) -> Setup {
    let setup = logging(policy).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url(""));
    setup.env("OTEL_EXPORTER_OTLP_CERTIFICATE", "mock-ca.pem").env("OTEL_BSP_SCHEDULE_DELAY", "50")
}

/// Stops the gateway, and decodes all that it has exported.
async fn spans_of(gateway: &mut Gateway, collector: &Mock) -> Vec<Value> {
    gateway.stop().await;
    let mut decode = Program::new(project_path("target/tools/python/bin/python"))
        .args([project_path("tests/clients/decode_spans.py")]);
    for export in collector.arrivals() {
        let (path, is_grpc) =
            (gateway.path(&format!("export-{}", export.index)), export.path().ends_with("/Export"));
        std::fs::write(&path, &export.body[if is_grpc { 5 } else { 0 }..]).unwrap();
        decode = decode.args([path]);
    }
    serde_json::from_value(decode.run().await.assert_ok().json()).unwrap()
}

#[tokio::test]
async fn every_reply_has_the_callers_id_or_a_new_one() {
    let answer = |_: &Arrival| {
        MockReply::ok("")
            .header("cache-control", "max-age=60")
            .header("egress-request-id", "theirs")
    };
    let mock = Mock::answering(Wire::Plain, answer).await;
    let gateway = Gateway::before(&mock, "").await;
    let id = async |call: Call| call.await.header("egress-request-id").unwrap();
    let get = || gateway.api().get("/");

    assert_eq!(id(get().header("x-request-id", "b").header("egress-request-id", "a")).await, "a");
    assert_eq!(id(get().header("x-request-id", "b\t\"<>")).await, "b\"<>");
    assert_eq!(id(get().header("x-request-id", "x".repeat(5000))).await.len(), 128);
    let new = [
        id(get()).await,
        id(get().header("x-request-id", "")).await,
        id(gateway.base_url("none").get("/")).await,
    ];
    assert!(new.iter().all(|id| id.len() == 24) && new[0] != new[1], "{new:?}");
    assert_eq!((mock.count(), mock.last().header("egress-request-id")), (1, None));
}

#[tokio::test]
async fn the_log_and_server_timing_name_what_held_a_call() {
    let mock = Mock::start(Wire::Plain, async |call| {
        let (feed, body) = Body::fed();
        tokio::spawn(async move {
            tokio::time::sleep(millis(100)).await;
            feed.send("late");
        });
        let reply = MockReply::status(if call.path() == "/throttle" { 429 } else { 200 });
        reply
            .header("retry-after", 3)
            .header("request-id", format!("req_{}", call.index))
            .stream(body)
    })
    .await;
    let policy = Policy::api(&mock, PACED).provider(
        "api",
        &mock,
        "{ request_id_header: Request-Id, retry: null }",
    );
    let gateway = logging(&policy).start().await;

    gateway.api().get("/").await.assert_ok();
    let timing = gateway.api().get("/").await.header("server-timing").unwrap();
    assert!(timing.starts_with("queue;dur=") && timing.ends_with(";desc=\"second\""), "{timing}");
    let traced = |path| {
        gateway
            .api()
            .get(path)
            .header("traceparent", traceparent("01"))
            .header("x-request-id", "mine")
    };
    traced("/throttle").await.assert_status(429);
    let refusal = traced("/").no_wait().await.assert_refused(429, "paused").json();
    assert!(gateway.api().get("/").await.header("server-timing").unwrap().ends_with("\"pause\""));

    gateway.incidents_reach(1).await;
    let incident = &gateway.admin().get("/v1/incidents").await.json()["incidents"][0];
    let ids = |it: &Value| json!([it["request_id"], it["provider_request_id"], it["trace_id"]]);
    assert_eq!(
        [ids(incident), ids(&refusal)],
        [json!(["mine", "req_2", TRACE]), json!(["mine", null, TRACE])]
    );
    let log = log_of(gateway).await;
    let held_by = Value::from_iter(log.iter().map(|line| line["held_by"].clone()));
    assert_eq!(
        held_by,
        json!([null, "second", "second", "pause:account=default", "pause:account=default"])
    );
    assert_eq!(ids(&log[2]), ids(incident));
    let seconds = |name: &str| log[1][name].as_f64().unwrap();
    assert!(seconds("first_byte_seconds") >= seconds("wait_seconds") + 0.1, "{}", log[1]);
}

#[tokio::test]
async fn a_call_has_a_span_under_its_callers_with_children_for_the_wait_and_each_attempt() {
    for protocol in ["http/protobuf", "grpc"] {
        let throttle = MockReply::status(429).header("retry-after", 2);
        let (mock, collector) =
            (Mock::answering_first(Wire::Plain, throttle).await, Mock::ok(Wire::Tls).await);
        let proxy = Mock::ok(Wire::Plain).await;
        let setup = exporting(&Policy::api(&mock, PACED), &collector)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let setup = setup
            .env("HTTPS_PROXY", &proxy.url(""))
            .env("ALL_PROXY", &proxy.url(""))
            .env("NO_PROXY", "");
        let mut gateway = setup.env("OTEL_RESOURCE_ATTRIBUTES", "region=eu").start().await;

        let call = |flags| {
            gateway
                .api()
                .get("/items/planted?q=planted")
                .key("planted")
                .header("traceparent", traceparent(flags))
        };
        call("01").await.assert_ok();
        call("00").await.assert_ok();

        let spans = spans_of(&mut gateway, &collector).await;
        let [own, throttled, wait, served] = &spans[..] else { panic!("{protocol}: {spans:#?}") };
        assert_eq!(
            [&own["name"], &own["kind"], &own["parent"]],
            ["GET /items/{id}", "SPAN_KIND_SERVER", PARENT]
        );
        assert_eq!(
            [&own["resource"]["service.name"], &own["resource"]["region"]],
            ["outpace", "eu"]
        );
        assert!(
            spans.iter().all(|span| span["trace"] == TRACE)
                && spans[1..].iter().all(|span| span["parent"] == own["id"])
        );
        assert!(
            wait["outpace.held_by"] == "pause:account=default"
                && wait["seconds"].as_f64() > Some(1.9),
            "{wait}"
        );
        let attempt = |it: &Value| {
            json!([it["http.response.status_code"], it["failed"], it["http.request.resend_count"]])
        };
        assert_eq!(
            [attempt(throttled), attempt(served)],
            [json!([429, true, null]), json!([200, false, 1])]
        );
        assert_eq!(served["url.full"], mock.url("/items/{id}"));
        assert!(!json!(spans).to_string().contains("planted") && own["failed"] == false);
        assert_eq!(
            (proxy.count(), mock.arrivals()[0].header("traceparent")),
            (0, Some(traceparent("01")))
        );
    }
}

#[tokio::test]
async fn a_deferred_call_to_a_model_links_to_its_submission_and_has_its_tokens() {
    let usage = json!({ "usage": { "input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 7 } });
    let mock =
        Mock::answering(Wire::Plain, move |_| MockReply::status(200).json(usage.clone())).await;
    let (policy, collector) =
        (Policy::api(&mock, "{ preset: anthropic, defer: true }"), Mock::ok(Wire::Plain).await);
    let mut gateway = exporting(&policy, &collector).start().await;

    let call = gateway
        .api()
        .call("POST", "/v1/messages")
        .key("k")
        .json(json!({ "model": "large", "max_tokens": 9 }));
    let id = call
        .header("egress-defer", 60)
        .await
        .assert_status(202)
        .header("egress-request-id")
        .unwrap();
    mock.received(1).await;

    let spans = spans_of(&mut gateway, &collector).await;
    let of_kind = |kind: &str| spans.iter().find(|span| span["kind"] == kind).unwrap();
    let (submitted, sent) = (of_kind("SPAN_KIND_SERVER"), of_kind("SPAN_KIND_CONSUMER"));
    assert_eq!(
        (&sent["links"], &sent["outpace.request_id"]),
        (&json!([submitted["id"]]), &json!(id))
    );
    let names = [
        "provider.name",
        "operation.name",
        "request.model",
        "usage.input_tokens",
        "usage.cache_read.input_tokens",
        "usage.output_tokens",
    ];
    assert_eq!(
        json!(names.map(|name| &sent[format!("gen_ai.{name}")])),
        json!(["anthropic", "chat", "large", 100, 90, 7])
    );
    assert!(
        mock.last()
            .headers
            .keys()
            .all(|name| name != "traceparent" && !name.as_str().starts_with("egress-"))
    );
}

#[tokio::test]
async fn a_collector_that_hangs_or_refuses_costs_only_spans() {
    let (hanging, _latch) = Mock::latched(Wire::Plain).await;
    for collector in [hanging, Mock::answering(Wire::Plain, |_| MockReply::status(400)).await] {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = exporting(&Policy::api(&mock, ""), &collector)
            .env("OTEL_BSP_MAX_QUEUE_SIZE", "5")
            .start()
            .await;
        gateway.api().get("/").await.assert_ok();
        collector.received(1).await;

        for _ in 0..50 {
            gateway.api().get("/").await.assert_ok();
        }

        let dropped =
            async || gateway.metrics().await.sum("outpace_spans_dropped_total", &[]) >= 90.0;
        eventually("spans to be dropped", dropped).await;
    }
}

#[tokio::test]
async fn the_variables_can_turn_spans_off_and_a_mistake_in_them_stops_nothing() {
    for (name, value) in [
        ("OTEL_SDK_DISABLED", "TRUE"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_TRACES_SAMPLER", "always_off"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke"),
    ] {
        let (mock, collector) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
        let mut gateway =
            exporting(&Policy::api(&mock, ""), &collector).env(name, value).start().await;

        gateway.api().get("/").await.assert_ok();
        gateway.stop().await;

        assert_eq!(
            (collector.count(), gateway.log().contains("no spans are exported")),
            (0, value == "smoke"),
            "{name}"
        );
    }
}

#[tokio::test]
async fn tracing_headers_can_be_stripped_unless_they_are_signed() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "strip_tracing: true").await;
    let call = gateway
        .api()
        .get("/")
        .header("authorization", "AWS4-HMAC-SHA256 SignedHeaders=baggage;host, Signature=1");

    call.header("traceparent", traceparent("01"))
        .header("x-b3-traceid", 1)
        .header("baggage", "a=b")
        .await
        .assert_ok();

    assert_eq!(
        ["traceparent", "x-b3-traceid", "baggage"].map(|name| mock.last().header(name).is_some()),
        [false, false, true]
    );
}
