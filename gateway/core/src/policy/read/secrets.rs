//! Lets a policy be loaded on a machine that does not have its secrets.

use super::node::{Content, Node};
use super::variables::Variables;

/// The keys that hold secrets, each with its placeholder if that must be a URL. `*` is any name.
const SECRETS: [(&str, &str); 10] = [
    ("server.admin_token", ""),
    ("server.admin_read_token", ""),
    ("server.secret", ""),
    ("server.store.url", "rediss://store.invalid"),
    ("server.store.password", ""),
    ("server.store.sentinel.password", ""),
    ("server.upstream_proxy", "http://proxy.invalid:3128"),
    ("server.upstream_proxy.url", "http://proxy.invalid:3128"),
    ("callers.*.password", ""),
    ("providers.*.accounts.*.keys", ""),
];

/// Replaces each secret whose variable cannot be filled in, and returns their keys.
pub fn replace_missing_secrets(root: &mut Node, variables: &mut Variables<'_>) -> Vec<String> {
    let mut unset = Vec::new();
    for (path, url) in SECRETS {
        let steps: Vec<&str> = path.split('.').collect();
        visit(root, &steps, "", &mut |key, node| {
            if node.text().is_some() && variables.fill(&mut node.clone()).is_err() {
                let unique = format!("a-stand-in-for-the-secret-numbered-{}", unset.len());
                node.value = Content::Text(if url.is_empty() { unique } else { url.to_owned() });
                unset.push(key.to_owned());
            }
        });
    }
    unset.dedup();
    unset
}

fn visit(node: &mut Node, steps: &[&str], key: &str, found: &mut impl FnMut(&str, &mut Node)) {
    let Some((step, rest)) = steps.split_first() else {
        return node.items_mut().iter_mut().for_each(|item| found(&key[1..], item));
    };
    for (name, child) in node.entries_mut() {
        if *step == "*" {
            visit(child, rest, &format!("{key}.{name}"), found);
        } else if name.eq_ignore_ascii_case(step) {
            visit(child, rest, &format!("{key}.{step}"), found);
        }
    }
}
