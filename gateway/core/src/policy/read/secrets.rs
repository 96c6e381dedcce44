//! Lets a policy be loaded on a machine that does not have its secrets, or be shown without them.

use ring::rand::{SystemRandom, generate};

use super::node::{Content, Node};
use super::variables::{Environment, Variables};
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

const CREDENTIALS: [&str; 2] = ["providers.*.credential", "providers.*.accounts.*.credential"];
/// The same within each of [`CREDENTIALS`].
const IN_CREDENTIAL: [(&str, &str); 9] = [
    ("", ""),
    (".value", ""),
    (".url", "https://tokens.invalid"),
    (".headers.*", ""),
    (".oauth2.client_secret", ""),
    (".oauth2.params.*", ""),
    (".aws_sigv4.access_key_id", ""),
    (".aws_sigv4.secret_access_key", ""),
    (".aws_sigv4.session_token", ""),
];

fn all_secrets() -> impl Iterator<Item = (String, &'static str)> {
    SECRETS.into_iter().map(|(path, url)| (path.to_owned(), url)).chain(credential_secrets())
}

fn credential_secrets() -> impl Iterator<Item = (String, &'static str)> {
    CREDENTIALS
        .into_iter()
        .flat_map(|start| IN_CREDENTIAL.map(|(rest, url)| (format!("{start}{rest}"), url)))
}

/// Has each `aws_sigv4` without keys of its own read the variables that AWS's tools do.
pub fn add_aws_variables(root: &mut Node, environment: Environment<'_>) {
    for path in CREDENTIALS {
        visit(root, &format!("{path}.aws_sigv4"), &mut |_, node| {
            if node.entries().is_empty()
                || node.is_set("access_key_id")
                || node.is_set("secret_access_key")
            {
                return;
            }
            let has_token = !node.is_set("session_token")
                && environment("AWS_SESSION_TOKEN").is_some_and(|it| !it.is_empty());
            for key in ["access_key_id", "secret_access_key"]
                .into_iter()
                .chain(has_token.then_some("session_token"))
            {
                let value = Content::Text(format!("${{AWS_{}}}", key.to_uppercase()));
                *node.entry(key) = Node { line: node.line, value };
            }
        });
    }
}

/// Hides each credential that is written out in the policy.
pub fn hide_credentials(root: &mut Node) {
    for (path, _) in credential_secrets().filter(|(_, url)| url.is_empty()) {
        visit(root, &path, &mut |_, node| {
            if node.text().is_some_and(|text| !is_variable(text)) {
                node.value = Content::Text("${HIDDEN}".into());
            }
        });
    }
}

fn is_variable(text: &str) -> bool {
    text.starts_with("${") && text.find('}') == Some(text.len() - 1)
}

/// Replaces each secret whose variable cannot be filled in, and returns their keys.
pub fn replace_missing_secrets(root: &mut Node, variables: &mut Variables<'_>) -> Vec<String> {
    let mut unset = Vec::new();
    for (path, url) in all_secrets() {
        visit(root, &path, &mut |key, node| {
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

    let mut replace = |_: &str, node: &mut Node| {
        if let Content::Text(text) = &mut node.value
            && !is_variable(text)
        {
            *text = stand_in(text);
        }
    };
    // A token service's URL is no secret, and a placeholder would not load.
    for (path, _) in all_secrets().filter(|(path, _)| !path.ends_with("credential.url")) {
        visit(root, &path, &mut replace);
    }
    // The aliases of a header or a parameter that is not shown may be lists of keys.
    visit(root, "providers.*.values.*", &mut |_, value| {
        let is_shown = value
            .get("show")
            .and_then(Node::text)
            .is_some_and(|it| it.eq_ignore_ascii_case("true"));
        if !is_shown && ["header", "query", "form"].iter().any(|key| value.is_set(key)) {
            visit(value, "aliases.*", &mut replace);
        }
    });
    // Some providers take their token in the path.
    for path in ["providers.*.base_url", "providers.*.routes.*.match"] {
        visit(root, path, &mut |_, node| {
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

/// Calls `found` with each item at `path`, and its own path.
fn visit(node: &mut Node, path: &str, found: &mut impl FnMut(&str, &mut Node)) {
    descend(node, &path.split('.').collect::<Vec<_>>(), "", found);
}

fn descend(node: &mut Node, steps: &[&str], key: &str, found: &mut impl FnMut(&str, &mut Node)) {
    let Some((step, rest)) = steps.split_first() else {
        return node.items_mut().iter_mut().for_each(|item| found(&key[1..], item));
    };
    for (name, child) in node.entries_mut() {
        if *step == "*" {
            descend(child, rest, &format!("{key}.{name}"), found);
        } else if name.eq_ignore_ascii_case(step) {
            descend(child, rest, &format!("{key}.{step}"), found);
        }
    }
}
