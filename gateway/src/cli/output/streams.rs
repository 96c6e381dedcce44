//! Writing to standard output and standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::admin::text::escape_controls;

/// Writes to standard output, with colour only on a terminal and never under `NO_COLOR`. If the
/// reader has closed the pipe, as `head` does, the program exits quietly with 0.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    if !try_print(text)? {
        std::process::exit(0);
    }
    Ok(())
}

/// Like [`print`], but returns `false` if the pipe is closed. This is for a command that must go
/// on to give its result as its exit code.
pub fn try_print(text: impl Display) -> std::io::Result<bool> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {}", escape_controls(warning));
    }
}
