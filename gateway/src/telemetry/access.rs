//! The access log, and the format of its lines.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use outpace_core::model::{Claim, Name, Scope};
use outpace_usage::Measure;
use serde::{Deserialize, Serialize};

use super::CallRecord;

/// The most lines that may wait to be written. Further lines are dropped, so that calls never wait
/// for the log.
const MAX_PENDING_LINES: usize = 16_384;

/// One line of JSON for each call, written by a thread of its own.
pub struct AccessLog {
    sender: SyncSender<LogCommand>,
    dropped: AtomicU64,
    /// This is no `LogCommand`, because a command is dropped when the channel is full.
    must_reopen: Arc<AtomicBool>,
}

/// A line of the log, as it is written and as the planner reads it back.
#[derive(Default, Serialize, Deserialize)]
pub struct AccessLine {
    pub version: u32,
    pub time: jiff::Timestamp,
    #[serde(default)]
    pub request_id: Name,
    pub provider_request_id: Option<Name>,
    pub trace_id: Option<String>,
    pub method: Name,
    pub host: Name,
    pub provider: Name,
    pub account: Name,
    pub caller: Name,
    #[serde(default)]
    pub group: Name,
    pub priority: Name,
    pub route: Name,
    pub outcome: Name,
    pub status: Option<u16>,
    pub attempts: u32,
    pub wait_seconds: f64,
    pub held_by: Option<Name>,
    pub upstream_seconds: f64,
    /// From the call's arrival.
    pub first_byte_seconds: Option<f64>,
    /// The caller's `Egress-Max-Wait`.
    pub max_wait_seconds: Option<f64>,
    pub values: BTreeMap<Name, Name>,
    /// By limit.
    pub scopes: BTreeMap<Name, Scope>,
    /// By unit, for one attempt. `None` if the call was never priced.
    pub estimate: Option<BTreeMap<Name, f64>>,
    /// By unit, over all attempts.
    pub cost: BTreeMap<Name, f64>,
    /// By limit, over all attempts.
    pub spent: BTreeMap<Name, f64>,
    /// What it used, as the history has it.
    #[serde(default)]
    pub units: BTreeMap<Name, f64>,
    /// Some of `units` are estimates, or are missing.
    #[serde(default)]
    pub estimated: bool,
    /// Only under `mode: watch`: `sent`, `waited` or `refused`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_have: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_have_reason: Option<Name>,
}

enum LogCommand {
    Call(Box<CallRecord>),
    Flush(SyncSender<()>),
}

struct LogWriter {
    path: PathBuf,
    output: BufWriter<Box<dyn Write + Send>>,
    must_reopen: Arc<AtomicBool>,
}

impl AccessLog {
    /// `-` is standard output.
    pub fn open(path: &Path) -> io::Result<AccessLog> {
        let (output, path) = (open(path)?, path.to_owned());
        let (sender, receiver) = mpsc::sync_channel(MAX_PENDING_LINES);
        let must_reopen = Arc::<AtomicBool>::default();
        let writer =
            LogWriter { path, output: BufWriter::new(output), must_reopen: must_reopen.clone() };
        std::thread::Builder::new().name("access-log".into()).spawn(|| writer.run(receiver))?;
        Ok(AccessLog { sender, dropped: AtomicU64::new(0), must_reopen })
    }

    /// Has the log's path opened again, as is needed once the file has been renamed. Each line goes
    /// whole to the old file or to the new one.
    pub fn reopen(&self) {
        self.must_reopen.store(true, Ordering::SeqCst);
        // Any command wakes the writer. If the channel is full, it is awake already.
        let _ = self.sender.try_send(LogCommand::Flush(mpsc::sync_channel(1).0));
    }

    pub fn record(&self, call: &CallRecord) {
        if self.sender.try_send(LogCommand::Call(Box::new(call.clone()))).is_err() {
            let dropped = self.dropped.fetch_add(1, Ordering::Relaxed) + 1;
            if dropped.is_power_of_two() {
                tracing::warn!(dropped, "the access log cannot keep up, and has lost lines");
            }
        }
    }

    /// Waits, for a second at most, until every line so far is written.
    pub fn flush(&self) {
        let (done, wait) = mpsc::sync_channel(1);
        if self.sender.try_send(LogCommand::Flush(done)).is_ok() {
            let _ = wait.recv_timeout(Duration::from_secs(1));
        }
    }
}

impl LogWriter {
    fn run(mut self, receiver: Receiver<LogCommand>) {
        let mut failing = false;
        while let Ok(first) = receiver.recv() {
            let mut batch = [first].into_iter().chain(receiver.try_iter());
            let written = batch.try_for_each(|command| self.obey(command));
            let written = written.and_then(|()| self.output.flush());
            if let (false, Err(error)) =
                (std::mem::replace(&mut failing, written.is_err()), written)
            {
                tracing::error!(%error, "cannot write the access log");
            }
        }
    }

    fn obey(&mut self, command: LogCommand) -> io::Result<()> {
        if self.must_reopen.swap(false, Ordering::SeqCst) {
            self.reopen();
        }
        match command {
            LogCommand::Call(call) => {
                // In one piece, so that no other output lands inside a line.
                let line = serde_json::to_string(&AccessLine::of(*call))? + "\n";
                self.output.write_all(line.as_bytes())
            }
            LogCommand::Flush(done) => self.output.flush().map(|()| drop(done)),
        }
    }

    fn reopen(&mut self) {
        // What the old file does not take stays in the buffer, and goes to the new one.
        let _ = self.output.flush();
        match open(&self.path) {
            Ok(output) => *self.output.get_mut() = output,
            Err(error) => {
                tracing::error!(%error, "cannot reopen the access log; lines still go to the old file");
            }
        }
    }
}

fn open(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    Ok(match path.to_str() {
        Some("-") => Box::new(io::stdout()),
        _ => Box::new(OpenOptions::new().create(true).append(true).open(path)?),
    })
}

impl AccessLine {
    /// Fields may be added within a version; none changes its meaning.
    pub const VERSION: u32 = 1;

    fn of(call: CallRecord) -> AccessLine {
        let (mut units, mut estimated) = (BTreeMap::new(), false);
        for (measure, amount) in call.all_used() {
            match measure {
                Measure::Unit(unit) => *units.entry(unit.clone()).or_default() += amount,
                Measure::Estimated => estimated = true,
                _ => {}
            }
        }
        let spent = call.spent.into_iter().map(|(limit, amount)| (limit, amount.as_f64()));
        let mut line = AccessLine {
            version: AccessLine::VERSION,
            time: call.arrived.timestamp(),
            method: call.method.as_str().into(),
            host: call.host,
            request_id: call.request_id,
            provider_request_id: Some(call.provider_request_id).filter(|it| !it.is_empty()),
            trace_id: call.trace_id.map(|id| id.to_string()),
            held_by: Some(call.held_by).filter(|it| !it.is_empty()),
            first_byte_seconds: call.first_byte.map(|time| (time - call.arrived).as_secs_f64()),
            provider: call.provider,
            account: call.account.text,
            caller: call.caller.text,
            group: call.group,
            units,
            estimated,
            priority: call.priority.name().into(),
            route: call.route,
            outcome: call.outcome.name().into(),
            status: call.status,
            attempts: call.attempts,
            wait_seconds: call.waited.as_secs_f64(),
            upstream_seconds: call.upstream.as_secs_f64(),
            spent: spent.collect(),
            would_have: call
                .is_watched
                .then(|| call.would_have.map_or("sent", |it| it.action()).into()),
            would_have_reason: call.would_have.map(|it| it.reason.name().into()),
            ..AccessLine::default()
        };
        let Some(details) = call.details else { return line };
        line.max_wait_seconds = details.max_wait.map(|wait| wait.as_secs_f64());
        line.values = details.values;
        for (name, value) in call.shown {
            line.values.insert(name, value);
        }
        let estimate = line.estimate.insert(BTreeMap::new());
        for (Claim { limit, cost, .. }, scope) in
            details.budget_request.claims.iter().zip(details.scopes)
        {
            line.scopes.insert(limit.name.clone(), scope);
            estimate.insert(limit.unit.name().into(), cost.as_f64());
            if let Some(spent) = line.spent.get(&limit.name) {
                // Two limits of one unit differ only if one of them refunded the call, as for a
                // free 304. The cost is the larger amount.
                let most = line.cost.entry(limit.unit.name().into()).or_default();
                *most = spent.max(*most);
            }
        }
        line
    }
}
