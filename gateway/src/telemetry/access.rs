use std::fs::OpenOptions;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use serde_json::json;

use super::CallRecord;

/// Past this many lines that wait for the disk, more are dropped: calls never wait for the log.
const BACKLOG: usize = 16_384;

/// One line of JSON for each call, written by a thread of its own.
pub struct AccessLog {
    sender: SyncSender<Message>,
    dropped: AtomicU64,
}

enum Message {
    Call(Box<CallRecord>),
    Flush(SyncSender<()>),
}

impl AccessLog {
    /// `-` is standard output.
    pub fn open(path: &Path) -> io::Result<AccessLog> {
        let output: Box<dyn Write + Send> = match path.to_str() {
            Some("-") => Box::new(io::stdout()),
            _ => Box::new(OpenOptions::new().create(true).append(true).open(path)?),
        };
        let (sender, receiver) = mpsc::sync_channel(BACKLOG);
        std::thread::Builder::new().name("access-log".into()).spawn(|| write(receiver, output))?;
        Ok(AccessLog { sender, dropped: AtomicU64::new(0) })
    }

    pub fn record(&self, call: &CallRecord) {
        if self.sender.try_send(Message::Call(Box::new(call.clone()))).is_err() {
            let dropped = self.dropped.fetch_add(1, Ordering::Relaxed) + 1;
            if dropped.is_power_of_two() {
                tracing::warn!(dropped, "the access log cannot keep up, and has lost lines");
            }
        }
    }

    /// Waits, for a second at most, until every line so far is written.
    pub fn flush(&self) {
        let (done, wait) = mpsc::sync_channel(1);
        if self.sender.try_send(Message::Flush(done)).is_ok() {
            let _ = wait.recv_timeout(std::time::Duration::from_secs(1));
        }
    }
}

fn write(receiver: Receiver<Message>, output: Box<dyn Write + Send>) {
    let mut output = BufWriter::new(output);
    let mut failing = false;
    while let Ok(first) = receiver.recv() {
        let mut batch = [first].into_iter().chain(receiver.try_iter());
        let written = batch.try_for_each(|message| match message {
            Message::Call(call) => writeln!(output, "{}", line(&call)),
            Message::Flush(done) => output.flush().map(|()| drop(done)),
        });
        let written = written.and_then(|()| output.flush());
        if let (false, Err(error)) = (std::mem::replace(&mut failing, written.is_err()), written) {
            tracing::error!(%error, "cannot write the access log");
        }
    }
}

fn line(call: &CallRecord) -> serde_json::Value {
    let spent =
        call.spent.iter().map(|(limit, amount)| (limit.to_string(), amount.as_f64().into()));
    json!({
        "time": call.arrived.timestamp(),
        "method": call.method.as_str(),
        "host": call.host,
        "provider": call.provider,
        "account": call.account.text,
        "caller": call.caller.text,
        "priority": call.priority.name(),
        "route": call.route,
        "outcome": call.outcome.name(),
        "status": call.status,
        "attempts": call.attempts,
        "wait_seconds": call.waited.as_secs_f64(),
        "upstream_seconds": call.upstream.as_secs_f64(),
        "spent": spent.collect::<serde_json::Map<_, _>>(),
    })
}
