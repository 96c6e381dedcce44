//! Running a program to its end: a command of the gateway, or a real client.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

use super::with_timeout;

/// Gets no environment but `PATH` and `HOME`, so the machine's proxy settings never apply.
pub struct Program(pub(super) Command);

#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A path given from the project's root.
pub fn project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this crate is tests/support")
        .join(path)
}

/// The gateway's binary, which Cargo names when it runs a test or a benchmark of the root package.
/// `OUTPACE_UNDER_TEST` names another build in its place.
pub fn outpace_path() -> String {
    std::env::var("OUTPACE_UNDER_TEST")
        .or(std::env::var("CARGO_BIN_EXE_outpace"))
        .expect("CARGO_BIN_EXE_outpace must name the gateway's binary")
}

impl Program {
    pub fn new(program: impl AsRef<OsStr>) -> Program {
        let mut command = Command::new(program);
        let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME");
        command.env_clear().envs(kept).stdin(Stdio::null()).kill_on_drop(true);
        Program(command)
    }

    pub fn outpace() -> Program {
        Program::new(outpace_path())
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Program {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Program {
        self.0.env(name, value);
        self
    }

    pub fn dir(mut self, dir: impl AsRef<Path>) -> Program {
        self.0.current_dir(dir);
        self
    }

    pub async fn run(mut self) -> Ran {
        let name = self.0.as_std().get_program().display().to_string();
        let output = with_timeout(&name, self.0.output()).await;
        let output = output.unwrap_or_else(|error| panic!("{name}: {error}; run tests/run"));
        Ran {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn assert_ok(self) -> Ran {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// It failed without a panic, and its error output has all these words.
    #[track_caller]
    pub fn assert_failed(self, words: &[&str]) -> Ran {
        assert!(!matches!(self.code, None | Some(0 | 101)), "{self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {self:#?}");
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("{error} in {self:#?}"),
        }
    }
}
