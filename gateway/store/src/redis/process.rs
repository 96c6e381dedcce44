//! Tells whether a node's process has certainly ended, which can be known only on the same machine.
//!
//! Otherwise a node that is restarted after a crash would have to leave its own former share unspent,
//! and the slots that it held.

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    /// The running kernel and the namespace in which `id` is this process.
    namespace: String,
    id: i32,
}

impl Process {
    /// `None` where the system does not say.
    pub fn own() -> Option<Process> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let ids = std::fs::read_link("/proc/self/ns/pid").ok()?;
        let namespace = format!("{} {}", boot.trim(), ids.display());
        Some(Process { namespace, id: Pid::this().as_raw() })
    }

    pub fn knows_ended(&self, other: &Process) -> bool {
        // With no signal, `kill` only looks the process up.
        self.namespace == other.namespace
            && other.id > 0
            && kill(Pid::from_raw(other.id), None) == Err(Errno::ESRCH)
    }
}
