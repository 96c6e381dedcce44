//! Samples calls, and exports their spans over OTLP from a thread of its own.
//!
//! The SDK's own batching is not used, because it does not say how many spans it has dropped.

use std::time::Duration;

use anyhow::{Context as _, bail};
use opentelemetry::trace::{SpanContext, SpanId, SpanKind, TraceContextExt, TraceFlags, TraceId};
use opentelemetry::{Context, Key, KeyValue};
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{Config, SamplingDecision, ShouldSample, SpanExporter as _};
use outpace_core::model::{ClockReading, long_random_id, random_id};
use prometheus::IntCounter;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::record::{CallRecord, Trace};
use super::spans;

/// How long a stop waits for the last spans to be exported.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Tracer {
    sampler: Box<dyn ShouldSample>,
    queue: mpsc::Sender<Message>,
    dropped: IntCounter,
}

enum Message {
    Ended(Box<CallRecord>, ClockReading),
    Flush(std::sync::mpsc::Sender<()>),
}

impl Tracer {
    /// `None` unless the `OTEL_*` variables ask for traces. A mistake in them is logged and stops
    /// nothing, since they are often set for every program on a machine.
    pub fn from_environment(dropped: IntCounter) -> Option<Tracer> {
        let is = |name, word: &str| {
            variable(name).map(|it| it.split(',').any(|it| it.trim().eq_ignore_ascii_case(word)))
        };
        let is_on =
            is("OTEL_TRACES_EXPORTER", "otlp").unwrap_or(exporter_variable("ENDPOINT").is_some());
        if !is_on || is("OTEL_SDK_DISABLED", "true") == Some(true) {
            return None;
        }
        Tracer::start(dropped)
            .inspect_err(|error| {
                tracing::error!(error = format!("{error:#}"), "no spans are exported")
            })
            .ok()
    }

    fn start(dropped: IntCounter) -> anyhow::Result<Tracer> {
        let (queue, calls) = mpsc::channel(number("OTEL_BSP_MAX_QUEUE_SIZE", 2048));
        let (tracer, (report, started)) = (
            Tracer { sampler: Config::default().sampler, queue, dropped: dropped.clone() },
            std::sync::mpsc::channel(),
        );
        let run = move || -> anyhow::Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let exporter = runtime.block_on(async { exporter() })?;
            report.send(())?;
            runtime.block_on(export(exporter, calls, dropped));
            Ok(())
        };
        let thread = std::thread::Builder::new().name("spans".into()).spawn(run)?;
        if started.recv().is_err() {
            thread.join().ok().context("the exporter did not start")??;
        }
        Ok(tracer)
    }

    /// Starts a call's trace, if it is sampled. With `is_deferred`, `from` is the span that submitted the
    /// call, and the call gets a trace of its own that links to it. Otherwise `from` is its parent.
    pub fn sample(&self, from: Option<SpanContext>, is_deferred: bool) -> Option<Box<Trace>> {
        let parent = from.as_ref().filter(|_| !is_deferred);
        let id =
            parent.map_or_else(|| TraceId::from(long_random_id().max(1)), SpanContext::trace_id);
        let context = from.clone().map(|it| Context::new().with_remote_span_context(it));
        let result =
            self.sampler.should_sample(context.as_ref(), id, "", &SpanKind::Server, &[], &[]);
        let span = SpanId::from(random_id().max(1));
        (result.decision == SamplingDecision::RecordAndSample).then(|| {
            Box::new(Trace {
                context: SpanContext::new(id, span, TraceFlags::SAMPLED, false, result.trace_state),
                parent: parent.map(SpanContext::span_id),
                link: from.clone().filter(|_| is_deferred),
                is_deferred,
                origin: None,
                template: None,
                gen_ai: None,
                stages: Vec::new(),
            })
        })
    }

    /// Never waits.
    pub fn call_ended(&self, call: &CallRecord, now: ClockReading) {
        let Some(trace) = &call.trace else { return };
        match self.queue.try_reserve() {
            Ok(place) => place.send(Message::Ended(Box::new(call.clone()), now)),
            Err(_) => self.dropped.inc_by(1 + trace.stages.len() as u64),
        }
    }

    /// Blocks until all spans have been exported, or a short time has passed.
    pub fn flush(&self) {
        let (done, is_done) = std::sync::mpsc::channel();
        if self.queue.try_send(Message::Flush(done)).is_ok() {
            let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

fn exporter() -> anyhow::Result<SpanExporter> {
    #[expect(deprecated, reason = "rustls prefers aws-lc, which this project does not build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let read = |path: String| std::fs::read(&path).with_context(|| format!("cannot read {path}"));
    let root = exporter_variable("CERTIFICATE").map(read).transpose()?;
    let mut exporter = match exporter_variable("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => {
            let roots = root.map(|pem| reqwest::Certificate::from_pem_bundle(&pem)).transpose()?;
            let limit = exporter_variable("TIMEOUT").and_then(|it| it.parse().ok());
            // `HTTPS_PROXY` may well name this very gateway.
            let client =
                reqwest::Client::builder().no_proxy().tls_certs_merge(roots.unwrap_or_default());
            let client = client.timeout(Duration::from_millis(limit.unwrap_or(10_000))).build()?;
            SpanExporter::builder().with_http().with_http_client(client).build()?
        }
        Some("grpc") => {
            let mut builder = SpanExporter::builder().with_tonic();
            if exporter_variable("ENDPOINT").is_some_and(|it| it.starts_with("https:")) {
                let tls = ClientTlsConfig::new().with_enabled_roots();
                builder =
                    builder.with_tls_config(tls.ca_certificates(root.map(Certificate::from_pem)));
            }
            builder.build()?
        }
        Some(other) => {
            bail!("OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}, and not http/protobuf or grpc")
        }
    };
    let given = Resource::builder().build().get(&Key::new("service.name"));
    let name = given.map(|it| it.to_string()).filter(|it| !it.starts_with("unknown_service"));
    let resource = Resource::builder().with_service_name(name.unwrap_or("outpace".into()));
    let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
    exporter.set_resource(&resource.with_attribute(version).build());
    Ok(exporter)
}

async fn export(exporter: SpanExporter, mut calls: mpsc::Receiver<Message>, dropped: IntCounter) {
    let millis = |name, default| Duration::from_millis(number(name, default) as u64);
    let (delay, limit) =
        (millis("OTEL_BSP_SCHEDULE_DELAY", 5000), millis("OTEL_BSP_EXPORT_TIMEOUT", 30_000));
    let (batch_size, mut is_failing) = (number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512), false);
    loop {
        let (mut batch, mut flush, due) = (Vec::new(), None, Instant::now() + delay);
        while batch.len() < batch_size && flush.is_none() {
            match timeout_at(due, calls.recv()).await {
                Ok(Some(Message::Ended(call, ended))) => batch.extend(spans::of(&call, ended)),
                Ok(Some(Message::Flush(done))) => flush = Some(done),
                Ok(None) => return,
                Err(_) => break,
            }
        }
        if let count @ 1.. = batch.len() as u64 {
            let exported = timeout(limit, exporter.export(batch)).await;
            let error = exported
                .map_or(Some("it took too long".into()), |it| it.err().map(|it| it.to_string()));
            if let Some(error) = &error {
                dropped.inc_by(count);
                if !is_failing {
                    tracing::warn!(
                        error,
                        "spans are dropped, since the collector does not take them"
                    );
                }
            }
            is_failing = error.is_some();
        }
        flush.map(|done| done.send(()));
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The variable for traces, or else the one for all signals.
fn exporter_variable(ending: &str) -> Option<String> {
    ["TRACES_", ""]
        .iter()
        .find_map(|signal| variable(&format!("OTEL_EXPORTER_OTLP_{signal}{ending}")))
}

fn number(name: &str, default: usize) -> usize {
    let given = variable(name).and_then(|text| text.parse::<u32>().ok()).filter(|it| *it > 0);
    given.map_or(default, |number| number as usize)
}
