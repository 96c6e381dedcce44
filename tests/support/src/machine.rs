//! Clocks and a resolver that a test controls, preloaded into its gateway.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use super::{Gateway, Program, Setup, project_path};

/// Moves a gateway's clocks, through libfaketime.
pub struct FakeClock {
    dir: Arc<TempDir>,
    wall_only: bool,
    ahead: AtomicI64,
}

pub struct FakeResolver(Arc<TempDir>);

/// How the fake resolver, `tests/shims/resolver.c`, answers look-ups.
#[derive(Clone, Copy, Debug)]
pub enum Dns {
    Works,
    Unknown,
    Down,
    Silent,
}

impl FakeClock {
    /// Moves only the wall clock, as `date --set` does.
    pub fn wall() -> FakeClock {
        FakeClock::new(true)
    }

    /// Moves every clock, as if time had passed.
    pub fn every() -> FakeClock {
        FakeClock::new(false)
    }

    fn new(wall_only: bool) -> FakeClock {
        let clock = FakeClock { dir: folder(), wall_only, ahead: AtomicI64::new(0) };
        clock.step(0);
        clock
    }

    pub async fn install(&self, setup: Setup) -> Setup {
        let library = format!("/usr/lib/{}-linux-gnu/faketime", std::env::consts::ARCH);
        let library = Path::new(&library).join("libfaketimeMT.so.1");
        assert!(library.exists(), "libfaketime is missing; run tests/run");
        setup
            .keeping(&self.dir)
            .preload(&shim("suspend", self.dir.path()).await)
            .preload(&library)
            .env("SUSPENDED", &self.dir.path().join("suspended").to_string_lossy())
            .env("FAKETIME_TIMESTAMP_FILE", &self.dir.path().join("ahead").to_string_lossy())
            .env("FAKETIME_NO_CACHE", "1")
            .env("NO_FAKE_STAT", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", if self.wall_only { "1" } else { "0" })
    }

    pub fn step(&self, seconds: i64) {
        let ahead = self.ahead.fetch_add(seconds, Ordering::SeqCst) + seconds;
        replace(&self.dir.path().join("ahead"), &format!("{ahead:+}\n"));
    }

    pub fn suspend_for(&self, span: Duration) {
        let path = self.dir.path().join("suspended");
        let file = File::options().create(true).append(true).open(path).expect("a file");
        let so_far = file.metadata().expect("a file").len();
        file.set_len(so_far + span.as_secs()).expect("a writable folder");
    }
}

impl FakeResolver {
    pub fn new(state: Dns) -> FakeResolver {
        let resolver = FakeResolver(folder());
        resolver.set(state);
        resolver
    }

    /// Starts a gateway that has no other resolver.
    pub async fn start(&self, setup: Setup) -> Gateway {
        let (library, state) = (shim("resolver", self.0.path()).await, self.0.path().join("state"));
        let setup = setup
            .keeping(&self.0)
            .preload(&library)
            .env("RESOLVER_STATE", &state.to_string_lossy());
        let gateway = setup.start().await;
        assert!(gateway.log().contains("the resolver is a fake"), "the shim was not loaded");
        gateway
    }

    pub fn set(&self, state: Dns) {
        replace(&self.0.path().join("state"), &format!("{state:?}").to_lowercase());
    }
}

fn folder() -> Arc<TempDir> {
    TempDir::with_prefix("outpace-test-").expect("a folder").into()
}

fn replace(path: &Path, text: &str) {
    let draft = path.with_extension("new");
    fs::write(&draft, text).and_then(|()| fs::rename(draft, path)).expect("a writable folder");
}

/// Builds `tests/shims/NAME.c` into `dir`, for [`Setup::preload`].
pub async fn shim(name: &str, dir: &Path) -> PathBuf {
    let library = dir.join(name).with_extension("so");
    let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"];
    let files = [library.clone(), project_path(&format!("tests/shims/{name}.c"))];
    Program::new("cc").args(flags).args(files).run().await.assert_ok();
    library
}
