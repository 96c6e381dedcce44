//! Writes the policy that `outpace suggest` prints: the one in force, set to enforce what was learned.
//!
//! It starts from the policy as it is written, so no variable is filled in. Whatever came from a call
//! goes only into comments.

mod hosts;
mod limits;
mod text;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::hosts::UnmatchedHost;
pub use self::limits::SuggestedLimit;
use self::text::{comment, entry, indented};
use super::read::{self, Content};
use super::{Policy, Provider};
use crate::learn::Finding;
use crate::model::{Limit, Origin};

/// A policy that enforces what this node has seen.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Suggestion {
    /// As YAML, without `server` and without any credential.
    pub policy: String,
    /// The limits for which an amount was stated or inferred.
    pub limits: Vec<SuggestedLimit>,
    /// The busiest hosts of no provider, busiest first.
    pub hosts: Vec<UnmatchedHost>,
}

impl Policy {
    /// `unmatched` has hosts that were of no provider when they were called, busiest first, each with
    /// its plain calls and its tunnels. `None` if the system has no random numbers.
    pub fn suggest(
        &self,
        finding: impl Fn(&Provider, &Limit) -> Finding,
        unmatched: impl IntoIterator<Item = (Origin, u64, u64)>,
    ) -> Option<Suggestion> {
        let mut root = read::parse(&self.text).ok()?;
        let mut text = comment("The policy in force, set to enforce what the gateway has seen.");
        if root.remove("server").is_some() {
            text += &comment("`server` is left out. Copy it from your own policy.");
        }
        if read::replace_written_secrets(&mut root)? {
            text +=
                &comment("Each `replace-me` stands for a secret of your policy. Put those back.");
        }
        root.remove("mode");
        let written = root.remove("providers").unwrap_or_default();
        text.extend(root.entries().iter().map(|(key, node)| entry(key, node)));
        text += "providers:\n";

        let mut found = Vec::new();
        for (name, node) in written.entries() {
            let Some(provider) = self.provider(name) else { continue };
            let mut node = node.clone();
            node.remove("mode");
            let (limits, learns) = limits::write(self, provider, &mut node, &finding, &mut found);
            if let (true, Content::Map(keys)) = (learns, &mut node.value) {
                keys.retain(|(key, _)| !key.eq_ignore_ascii_case("learn"));
                keys.push(("learn".into(), text::scalar("true")));
            }
            text += &indented(&(entry(name, &node) + &indented(&limits)));
        }
        let hosts = hosts::busiest(self, unmatched);
        text += &hosts::write(self, &hosts);
        Some(Suggestion { policy: text, limits: found, hosts })
    }
}
