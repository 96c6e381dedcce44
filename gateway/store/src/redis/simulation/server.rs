//! A real Redis, which runs the scripts on the simulation's time and hands back what they publish.

use std::collections::HashMap;
use std::sync::Arc;

use outpace_core::model::Time;
use outpace_testkit::RedisServer;
use parking_lot::Mutex;
use redis::Value;
use tokio::runtime::{Builder, Runtime};

use crate::redis::scripts::Script;
use crate::{StoreError, StoreResult};

/// The last key is the time. Keys expire in real time, so here they do not. A script that uses a key
/// which it has not declared fails.
const BEFORE: &str = r#"
local messages, declared, real = {}, {}, redis
for _, key in ipairs(KEYS) do declared[key] = true end
local redis = { error_reply = real.error_reply }
function redis.call(command, key, ...)
    if command == "TIME" then return { 0, KEYS[#KEYS] } end
    if command == "PUBLISH" then messages[#messages + 1] = ... return 1 end
    if not declared[key] then error("the key is not declared: " .. key) end
    return command == "PEXPIRE" or real.call(command, key, ...)
end
local results = (function()
"#;
const AFTER: &str = "end)()\nreturn results.err and results or { results, messages }";

#[derive(Clone)]
pub struct Server(Arc<Mutex<Running>>);

struct Running {
    connection: redis::Connection,
    /// The hash of each script as it is run here, by its own.
    hashes: HashMap<String, String>,
    /// A text in the scripts, and what to put in its place.
    fault: Option<(&'static str, &'static str)>,
    /// The errors of scripts that did not mean to fail.
    failures: Vec<String>,
    _process: (RedisServer, Runtime),
}

/// Every key, with its value as `DUMP` gives it.
#[derive(Clone, Default)]
pub struct Snapshot(Vec<(String, Vec<u8>)>);

/// Each operation's result, and what the run published.
pub type Output = (Vec<Vec<u8>>, Vec<Vec<u8>>);

impl Server {
    pub fn start(fault: Option<(&'static str, &'static str)>) -> Server {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let server = runtime.block_on(RedisServer::start());
        let connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
        let running = Running {
            connection,
            hashes: HashMap::new(),
            fault,
            failures: Vec::new(),
            _process: (server, runtime),
        };
        Server(Arc::new(Mutex::new(running)))
    }

    pub fn run(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[Vec<u8>],
        now: Time,
    ) -> StoreResult<Output> {
        let Running { connection, hashes, fault, failures, .. } = &mut *self.0.lock();
        let hash = hashes.entry(script.hash().into()).or_insert_with(|| {
            let text = fault
                .iter()
                .fold(script.text().to_owned(), |text, (good, bad)| text.replace(good, bad));
            redis::cmd("SCRIPT")
                .arg("LOAD")
                .arg([BEFORE, &text, AFTER].concat())
                .query(connection)
                .unwrap()
        });
        let mut command = redis::cmd("EVALSHA");
        command.arg(&*hash).arg(keys.len() + 1).arg(keys).arg(now.micros()).arg(arguments);
        command.query(connection).map_err(|error| {
            if !matches!(error.code(), Some("LATE" | "LOST")) {
                failures.push(format!("a script failed: {error}"));
            }
            StoreError(error.to_string())
        })
    }

    pub fn take_failures(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().failures)
    }

    pub fn snapshot(&self) -> Snapshot {
        let connection = &mut self.0.lock().connection;
        let keys: Vec<String> = redis::cmd("KEYS").arg("*").query(connection).unwrap();
        let dump = |key: String| {
            let value = redis::cmd("DUMP").arg(&key).query(connection).unwrap();
            (key, value)
        };
        Snapshot(keys.into_iter().map(dump).collect())
    }

    pub fn restore(&self, snapshot: &Snapshot) {
        let mut commands = redis::pipe();
        commands.cmd("FLUSHALL");
        for (key, value) in &snapshot.0 {
            commands.cmd("RESTORE").arg(key).arg(0).arg(value);
        }
        commands.query::<Value>(&mut self.0.lock().connection).unwrap();
    }
}
