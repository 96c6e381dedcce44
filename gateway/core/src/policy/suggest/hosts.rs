//! The hosts of no provider, each with the provider that it could have.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{comment, counted, indented};
use crate::model::Origin;
use crate::policy::Policy;
use crate::policy::hosts::HostPattern;
use crate::policy::read;

const MAX_HOSTS: usize = 20;
/// Leaves room for a number, under the 64 that a name may have.
const LONGEST_NAME: usize = 56;

/// The counts are this node's. They are too low if it has seen a thousand other hosts.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UnmatchedHost {
    /// With its port, unless that is 80 or 443.
    pub host: String,
    /// Calls that the gateway read.
    pub calls: u64,
    /// Tunnels that it did not open. Each may have carried many calls.
    pub tunnels: u64,
    /// The preset that covers the host.
    pub preset: Option<String>,
}

pub fn busiest(
    policy: &Policy,
    seen: impl IntoIterator<Item = (Origin, u64, u64)>,
) -> Vec<UnmatchedHost> {
    let presets: Vec<_> = read::BUILT_IN.iter().map(|(name, _)| (*name, patterns(name))).collect();
    let (anyone, mut hosts) = (policy.caller_or_anyone(None).ok(), Vec::<UnmatchedHost>::new());
    for (origin, calls, tunnels) in seen {
        let provider =
            anyone.as_ref().and_then(|it| policy.provider_for(&origin.host, origin.port, it));
        // One entry of `hosts` covers both usual ports.
        let host = Origin { tls: origin.port == 443, ..origin.clone() }.authority();
        if let Some(known) = hosts.iter_mut().find(|known| known.host == host) {
            (known.calls, known.tunnels) = (known.calls + calls, known.tunnels + tunnels);
        } else if hosts.len() < MAX_HOSTS
            && provider.is_none()
            && !policy.shows_variable(&origin.host)
        {
            let preset = presets.iter().find(|(_, all)| all.iter().any(|it| it.covers(&origin)));
            hosts.push(UnmatchedHost {
                host,
                calls,
                tunnels,
                preset: preset.map(|(name, _)| (*name).into()),
            });
        }
    }
    hosts
}

/// They are comments, because the gateway ends TLS for a provider's hosts and so could break their callers.
pub fn write(policy: &Policy, hosts: &[UnmatchedHost]) -> String {
    if hosts.is_empty() {
        return String::new();
    }
    let mut text = comment("The busiest hosts of no provider. To add one, remove the # before it.");
    let mut names: HashSet<_> = policy.providers.iter().map(|it| it.name.to_string()).collect();
    for UnmatchedHost { host, calls, tunnels, preset } in hosts {
        let plain = host.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '-' });
        let stem = preset.clone().unwrap_or_else(|| {
            plain.take(LONGEST_NAME).collect::<String>().trim_matches('-').into()
        });
        let numbered = (1..).map(|it| if it == 1 { stem.clone() } else { format!("{stem}-{it}") });
        let name = numbered
            .take(names.len() + 2)
            .find(|it| !it.is_empty() && !names.contains(it))
            .unwrap_or_default();
        let keys = match preset {
            Some(preset) if name == stem => format!("preset: {preset}"),
            Some(preset) => format!("preset: {preset}, hosts: \"{host}\""),
            None => format!("hosts: \"{host}\""),
        };
        let counts =
            [(*calls, "call"), (*tunnels, "tunnel")].into_iter().filter(|(count, _)| *count > 0);
        let counts: Vec<_> = counts.map(|(count, noun)| counted(count as f64, noun)).collect();
        // The first provider with a preset has all of that preset's hosts.
        let is_covered =
            preset.as_ref().is_some_and(|it| name != stem && policy.provider(it).is_none());
        text += &comment(&match is_covered {
            true => format!("  # also {host}, under `{stem}`: {}", counts.join(", ")),
            false => {
                format!("\"{name}\": {{ {keys}, learn: true }}   # {host}: {}", counts.join(", "))
            }
        });
        names.insert(name);
    }
    format!("\n{}", indented(&text))
}

fn patterns(preset: &str) -> Vec<HostPattern> {
    read::whole_preset(preset).iter().flat_map(read::hosts_of).collect()
}
