//! Who makes a call.

use std::collections::HashMap;
use std::time::Duration;

use ring::digest::{Digest, SHA256, digest};

use crate::model::{Label, Name, Priority};

/// Who makes a call. Without `callers`, any name stands for itself, and may pick any priority.
#[derive(Clone, Debug)]
pub struct Caller {
    pub name: Label,
    pub group: Option<Name>,
    pub priority: Priority,
    /// The most that `Egress-Priority` can give.
    pub top_priority: Priority,
    pub max_wait: Option<Duration>,
}

/// The policy's `callers` by name, each with the digest of its password.
pub(super) type Callers = HashMap<Name, (Caller, Digest)>;

impl Caller {
    /// One whose name is only a label.
    pub(super) fn labelled(name: Label) -> Caller {
        let (priority, top_priority) = (Priority::Normal, Priority::High);
        Caller { name, group: None, priority, top_priority, max_wait: None }
    }
}

/// Passwords are compared as digests, so that the time it takes does not depend on their lengths.
pub(super) fn password_digest(password: &str) -> Digest {
    digest(&SHA256, password.as_bytes())
}
