//! Who makes a call.

use std::collections::HashMap;
use std::time::Duration;

use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

use super::Policy;
use super::scopes::{ANONYMOUS, showable};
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

pub(super) type Callers = HashMap<Name, (Caller, Password)>;

/// Kept as a digest, so that comparing takes the same time whatever the lengths.
pub(super) struct Password(Digest);

impl Caller {
    /// One whose name is only a label.
    pub(super) fn labelled(name: Label) -> Caller {
        let (priority, top_priority) = (Priority::Normal, Priority::High);
        Caller { name, group: None, priority, top_priority, max_wait: None }
    }
}

impl Password {
    pub fn new(text: &str) -> Password {
        Password(digest(&SHA256, text.as_bytes()))
    }

    fn is(&self, other: &Password) -> bool {
        self.0.as_ref().ct_eq(other.0.as_ref()).into()
    }
}

impl Policy {
    /// `credentials` are a name and a password. `None` means that the call gets a 407.
    pub fn caller(&self, credentials: Option<(&str, &str)>) -> Option<Caller> {
        if !self.has_callers() {
            return self.caller_named(credentials.map_or("", |(name, _)| name));
        }
        let (name, password) = credentials?;
        let offered = Password::new(password);
        let (caller, password) = self.callers.get(name)?;
        password.is(&offered).then(|| caller.clone())
    }

    /// A caller that was authenticated earlier, as it stands in this policy.
    pub fn caller_named(&self, name: &str) -> Option<Caller> {
        if self.has_callers() {
            return self.callers.get(name).map(|(caller, _)| caller.clone());
        }
        let text = if name.is_empty() { ANONYMOUS } else { showable(name) };
        Some(Caller::labelled(Label { listed: self.caller_labels.contains(&text), text }))
    }

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}
