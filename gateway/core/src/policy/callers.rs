//! Who makes a call.

use std::collections::HashMap;
use std::time::Duration;

use ring::digest::{Digest, SHA256, digest};

use crate::model::{Label, Name, Priority};

/// Who makes a call. If the policy has no `callers`, any name is accepted and may ask for any
/// priority.
#[derive(Clone, Debug)]
pub struct Caller {
    pub name: Label,
    pub group: Option<Name>,
    pub priority: Priority,
    /// The most that `Egress-Priority` can give.
    pub top_priority: Priority,
    pub max_wait: Option<Duration>,
    /// It may call only what its `allow` lists.
    pub has_allow: bool,
}

/// The policy's `callers` by name, each with the digest of its password.
pub(super) type Callers = HashMap<Name, (Caller, Digest)>;

impl Caller {
    /// A caller that the policy does not declare. Its name only labels its calls.
    pub(super) fn labelled(name: Label) -> Caller {
        let (priority, top_priority) = (Priority::Normal, Priority::High);
        Caller { name, group: None, priority, top_priority, max_wait: None, has_allow: false }
    }
}

/// Passwords are compared as digests, so that the time it takes does not depend on their lengths.
pub(super) fn password_digest(password: &str) -> Digest {
    digest(&SHA256, password.as_bytes())
}
