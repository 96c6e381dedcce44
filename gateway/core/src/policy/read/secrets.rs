//! Lets a policy be loaded on a machine that does not have its secrets, or be shown without them.

use ring::rand::{SystemRandom, generate};

use super::node::{Content, Node};
use super::variables::Variables;
use crate::model::hex;

/// A segment of a path that is at least this long and has a digit may be a token.
const SHORTEST_TOKEN: usize = 20;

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

/// Replaces whatever is written out in the policy and may be a credential. A variable is only a name,
/// and stays. Returns whether anything was replaced, or `None` if the system has no random numbers.
pub fn replace_written_secrets(root: &mut Node) -> Option<bool> {
    // It is random so that a policy which is used as it is has no password that others know.
    let random = hex(&generate::<[u8; 12]>(&SystemRandom::new()).ok()?.expose());
    let mut replaced: Vec<String> = Vec::new();
    let mut stand_in = |secret: &str| {
        let known = replaced.iter().position(|known| known == secret);
        let number = known.unwrap_or(replaced.len());
        replaced.extend(known.is_none().then(|| secret.to_owned()));
        format!("replace-me-{number}-{random}")
    };
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let mut replace = |_: &str, node: &mut Node| {
        if let Content::Text(text) = &mut node.value
            && !is_variable(text)
        {
            *text = stand_in(text);
        }
    };
    for (path, _) in SECRETS {
        visit(root, &path.split('.').collect::<Vec<_>>(), "", &mut replace);
    }
    // The aliases of a header or a parameter that is not shown may be lists of keys.
    visit(root, &["providers", "*", "values", "*"], "", &mut |key, value| {
        let is_shown = value
            .get("show")
            .and_then(Node::text)
            .is_some_and(|it| it.eq_ignore_ascii_case("true"));
        if !is_shown && ["header", "query", "form"].iter().any(|key| value.is_set(key)) {
            visit(value, &["aliases", "*"], key, &mut replace);
        }
    });
    // Some providers take their token in the path.
    for path in [&["providers", "*", "base_url"][..], &["providers", "*", "routes", "*", "match"]] {
        visit(root, path, "", &mut |_, node| {
            let Content::Text(text) = &mut node.value else { return };
            let before_path = if text.contains("://") { 3 } else { 1 };
            let segments = text.split('/').enumerate().map(|(index, segment)| {
                let is_token = index >= before_path
                    && segment.len() >= SHORTEST_TOKEN
                    && segment.contains(|it: char| it.is_ascii_digit())
                    && !segment.contains(['{', '}']);
                if is_token { stand_in(segment) } else { segment.to_owned() }
            });
            *text = segments.collect::<Vec<_>>().join("/");
        });
    }
    Some(!replaced.is_empty())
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
