//! The public suite `http-cache-tests`, against the gateway and three general caches.

mod rivals;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Stdio;

use outpace_testkit::{Gateway, Policy, project_path, secs, with_timeout};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::report::{Report, Target};
use rivals::Rival;

/// The suite's own server, which would otherwise listen on every interface.
const ORIGIN: &str = "import { Server } from 'http'
    const listen = Server.prototype.listen
    Server.prototype.listen = function () { return listen.call(this, 0, '127.0.0.1') }
    await import('./server/server.mjs')";
/// Every group of tests that the suite's command line runs.
const GROUPS: &str = "import groups from './tests/index.mjs'
    import surrogate from './tests/surrogate-control.mjs'
    console.log(JSON.stringify([...groups, surrogate]))";

#[derive(Deserialize)]
struct Group {
    tests: Vec<Test>,
}

#[derive(Deserialize)]
struct Test {
    id: String,
    kind: Option<String>,
    #[serde(default)]
    depends_on: Vec<String>,
    #[serde(default)]
    browser_only: bool,
}

/// By test: `true`, or why it failed.
type Results = BTreeMap<String, Value>;

pub async fn run(report: &mut Report) {
    let installed = Command::new(project_path("bench/install")).arg("cache_suite").status().await;
    assert!(installed.expect("bash").success(), "the suite or a cache is not installed");
    let groups: Vec<Group> = json(node().args(["--input-type=module", "-e", GROUPS])).await;
    let tests = groups.into_iter().flat_map(|group| group.tests);
    let tests: Vec<Test> = tests.filter(|test| !test.browser_only).collect();
    let (_origin, origin) = start_origin().await;

    let mut best = 0;
    for rival in Rival::ALL {
        report.case(&rival.version().await);
        let server = rival.start(origin).await;
        let results = run_suite(&format!("http://{}", server.address)).await;
        server.stop().await;
        let passed = passed(&tests, &results, "required");
        report.note("required tests passed", passed as f64, "");
        note_optimal(report, &tests, &results);
        best = best.max(passed);
    }

    report.case("Outpace, with Req-Num, Test-ID and Test-Name in ignore_headers");
    let policy = format!(
        "providers:
          suite:
            base_url: http://{origin}
            cache: {{ ignore_headers: [Req-Num, Test-ID, Test-Name] }}"
    );
    let gateway = Gateway::start(&Policy::new(&policy)).await;
    let results = run_suite(&format!("http://{}/suite", gateway.address)).await;
    let score = passed(&tests, &results, "required") as f64;
    report.check("required tests passed", score, "", Target::AtLeast((best + 1) as f64));
    note_optimal(report, &tests, &results);
    report.note("required tests in all", of_kind(&tests, "required").count() as f64, "");
    report.note("optimal tests in all", of_kind(&tests, "optimal").count() as f64, "");
    for test in of_kind(&tests, "required").filter(|test| !passes(&test.id, &tests, &results)) {
        match &results[&test.id] {
            Value::Bool(true) => eprintln!("  fails {}: needs {:?}", test.id, test.depends_on),
            why => eprintln!("  fails {}: {why}", test.id),
        }
    }
}

fn note_optimal(report: &mut Report, tests: &[Test], results: &Results) {
    report.note("optimal tests passed", passed(tests, results, "optimal") as f64, "");
}

fn passed(tests: &[Test], results: &Results, kind: &str) -> usize {
    of_kind(tests, kind).filter(|test| passes(&test.id, tests, results)).count()
}

fn of_kind<'a>(tests: &'a [Test], kind: &str) -> impl Iterator<Item = &'a Test> {
    tests.iter().filter(move |test| test.kind.as_deref().unwrap_or("required") == kind)
}

/// As on the suite's own pages, a test counts only if those that it depends on pass too.
fn passes(id: &str, tests: &[Test], results: &Results) -> bool {
    let mut needed = tests.iter().filter(|test| test.id == id).flat_map(|test| &test.depends_on);
    results.get(id) == Some(&Value::Bool(true)) && needed.all(|id| passes(id, tests, results))
}

async fn start_origin() -> (Child, SocketAddr) {
    let mut command = node();
    command.args(["--input-type=module", "-e", ORIGIN]).stdout(Stdio::piped());
    command.env("npm_config_protocol", "http").env("npm_config_port", "0");
    let mut child = command.env("npm_config_pidfile", "origin.pid").spawn().expect("node");
    let mut line = String::new();
    let mut output = BufReader::new(child.stdout.as_mut().expect("a pipe"));
    with_timeout("the suite's origin", output.read_line(&mut line)).await.expect("a line");
    let address = line.split('/').nth(2).and_then(|address| address.parse().ok());
    (child, address.unwrap_or_else(|| panic!("no address in {line:?}")))
}

async fn run_suite(base: &str) -> Results {
    let mut command = node();
    json(command.arg("cli.mjs").env("npm_config_base", base).env("npm_package_config_id", "")).await
}

fn node() -> Command {
    let mut command = Command::new("node");
    command.current_dir(project_path("target/tools/cache-suite/node_modules/http-cache-tests"));
    command.arg("--no-warnings").stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn json<T: serde::de::DeserializeOwned>(command: &mut Command) -> T {
    let output = tokio::time::timeout(secs(600), command.output()).await;
    let output = output.expect("the suite ends within ten minutes").expect("node");
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&output.stderr)))
}
