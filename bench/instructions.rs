//! The instructions, allocations and system calls of one call, as Callgrind counts them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use outpace_testkit::{Setup, Way, outpace_path, project_path};
use tokio::process::Command;

use crate::cpu::policy;
use crate::hammer::{Hammer, Origin, Until, get, on_first_core};
use crate::report::Report;

/// The figures are the difference between two runs, which leaves out the start and the stop.
const CALLS: [u64; 2] = [500, 4500];
const FIGURES: [&str; 3] = ["Instructions", "Allocations", "System calls"];

pub async fn run(report: &mut Report) {
    let installed = Command::new(project_path("bench/install")).arg("instructions").status().await;
    assert!(installed.expect("bash").success(), "Valgrind is not installed");
    on_first_core(async || {
        let (origin, secure) = (Origin::start(false).await, Origin::start(true).await);
        for (name, origin, way, target) in [
            ("Plain HTTP", &origin, Way::Proxy, format!("{}/items", origin.url)),
            ("TLS on both sides", &secure, Way::Tunnel, "/items".into()),
            ("A cache hit", &origin, Way::Proxy, format!("{}/cached", origin.url)),
        ] {
            let few = count(origin, way, &target, CALLS[0]).await;
            let many = count(origin, way, &target, CALLS[1]).await;
            report.case(name);
            for (at, figure) in FIGURES.into_iter().enumerate() {
                report.note(figure, (many[at] - few[at]) / (CALLS[1] - CALLS[0]) as f64, "");
            }
        }
    });
}

/// The [`FIGURES`] of a gateway's whole life.
async fn count(origin: &Origin, way: Way, target: &str, calls: u64) -> [f64; 3] {
    let setup = Setup::new(&policy(origin, "second: { rate: 1000000, per: 1s }"));
    let (script, profile) = (setup.path("callgrind"), setup.path("profile"));
    let text = "#!/bin/sh\nexec valgrind --quiet --tool=callgrind --collect-systime=yes \
        --compress-strings=no --callgrind-out-file=profile \"$GATEWAY\" \"$@\"\n";
    fs::write(&script, text).expect("a writable folder");
    fs::set_permissions(&script, Permissions::from_mode(0o755)).expect("our own file");
    let setup = setup.binary(&script.to_string_lossy()).env("GATEWAY", &outpace_path());
    let mut gateway = setup.start().await;
    let request = get(target, &origin.host(), 0);
    let mut hammer =
        Hammer::new(&gateway.proxy(way, &origin.url), 1, move |_| request.clone()).await;
    assert_eq!(hammer.strike(Until::Calls(calls), None).await.served, calls);
    drop(hammer);
    gateway.stop().await;
    totals(&fs::read_to_string(profile).expect("Callgrind's profile"))
}

/// A line of costs is a position, instructions and system calls. It is the last function's own, unless
/// it follows a line of `calls=`.
fn totals(profile: &str) -> [f64; 3] {
    let number =
        |text: &str, at| text.split(' ').nth(at).and_then(|it| it.parse().ok()).unwrap_or(0.0);
    let is_allocator = |name: &str| name.trim_start_matches('_').starts_with("mi_");
    let [mut instructions, mut allocations, mut system_calls] = [0.0; 3];
    let (mut lines, mut function, mut called) = (profile.lines(), "", "");
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("fn", name)) => function = name,
            Some(("cfn", name)) => called = name,
            Some(("calls", times)) => {
                if is_allocator(called) && called.contains("alloc") && !is_allocator(function) {
                    allocations += number(times, 0);
                }
                lines.next();
            }
            None if line.starts_with(|it: char| it.is_ascii_digit() || "+-*".contains(it)) => {
                instructions += number(line, 1);
                // Only under Valgrind does reading the clock enter the kernel.
                if !function.starts_with("clock_gettime") {
                    system_calls += number(line, 2);
                }
            }
            _ => {}
        }
    }
    assert!(allocations > 0.0, "the profile names no function of the allocator");
    [instructions, allocations, system_calls]
}
