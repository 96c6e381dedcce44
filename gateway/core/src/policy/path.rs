//! Request paths, as routes and `base_url` see them.

use std::borrow::Cow;

use compact_str::format_compact;
use http::Method;
use percent_encoding::{percent_decode, percent_decode_str};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::Name;

// Which spellings of a path a provider takes for the same. A doc comment here would change the
// policy's JSON Schema.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Paths {
    #[default]
    Exact,
    IgnoreCase,
    // Letter case is ignored, and `users('id')` is `users/id`.
    Odata,
}

impl Paths {
    /// `path` with each key in a segment of its own.
    pub(super) fn split_keys(self, path: &str) -> Cow<'_, str> {
        if self != Paths::Odata || !path.contains('(') {
            return path.into();
        }
        let split =
            |segment: &str| match segment.strip_suffix(')').and_then(|it| it.split_once('(')) {
                Some((name, key)) => format!("{name}/{}", key.trim_matches('\'')),
                None => segment.to_owned(),
            };
        path.split('/').map(split).collect::<Vec<_>>().join("/").into()
    }
}

/// The method and the path with `*` for each segment that looks like an id: `GET /repos/a/b/issues/*`.
pub(super) fn endpoint(method: &Method, path: &str) -> Name {
    const MAX_SEGMENTS: usize = 12;
    const LONGEST_NAME: usize = 32;
    let is_version = |text: &str| {
        let number = text.split(['a', 'b']).next().and_then(|it| it.strip_prefix('v'));
        text.len() <= 10 && number.is_some_and(|it| it.parse::<f32>().is_ok())
    };
    let is_id = |text: &str| {
        let has_digit = text.contains(|it: char| it.is_ascii_digit());
        // Such as `cus_NffrFeUfNVxHib`.
        let is_random = text.split_once('_').is_some_and(|(_, it)| it.contains(char::is_uppercase));
        text.len() > LONGEST_NAME || is_random || (has_digit && !is_version(text))
    };
    let mut endpoint = format_compact!("{method} ");
    for segment in path.split('/').filter(|it| !it.is_empty()).take(MAX_SEGMENTS) {
        endpoint.extend(["/", if is_id(segment) { "*" } else { segment }]);
    }
    endpoint
}

/// `path` with unreserved characters decoded, and dot segments resolved.
pub fn normal_path(path: &str) -> Cow<'_, str> {
    if !path.contains('%') && !path.contains("/.") {
        return Cow::Borrowed(path);
    }
    let decoded = decode_unreserved(path);
    let Some(relative) = decoded.strip_prefix('/') else { return Cow::Owned(decoded) };
    let mut kept = Vec::new();
    for segment in relative.split('/') {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    if decoded.ends_with("/.") || decoded.ends_with("/..") {
        kept.push("");
    }
    Cow::Owned(format!("/{}", kept.join("/")))
}

/// `path` as routes see it: normalised, and decoded as a server's router would decode it, so that
/// `/%24batch` is `/$batch`. An encoded slash or percent sign stays as it is.
pub(super) fn routing_path(path: &str) -> Cow<'_, str> {
    let path = normal_path(path);
    if !path.contains('%') {
        return path;
    }
    let shielded = path.replace("%25", "%2525").replace("%2F", "%252F");
    Cow::Owned(percent_decode_str(&shielded).decode_utf8_lossy().into_owned())
}

/// `path` as routes see it, and as a server that decodes everything would. `None` if either has a dot
/// segment, which some servers resolve and some do not.
pub(super) fn readings(path: &str) -> Option<[Cow<'_, str>; 2]> {
    let decoded = fully_decoded(path)?;
    let segments: Vec<_> =
        decoded.split(|byte| matches!(byte, b'/' | b'\\')).map(without_parameters).collect();
    let has_dots = segments.iter().any(|segment| matches!(*segment, b"." | b".."));
    let plain = String::from_utf8_lossy(&segments.join(&b'/')).into_owned();
    (!has_dots).then(|| [routing_path(path), plain.into()])
}

/// `None` if the text is encoded more often than any server would decode it.
fn fully_decoded(text: &str) -> Option<Vec<u8>> {
    const MAX_DECODINGS: usize = 4;
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..MAX_DECODINGS {
        bytes = percent_decode(&bytes).collect();
    }
    (percent_decode(&bytes).count() == bytes.len()).then_some(bytes)
}

/// Whether `path`, however a server decodes it, could climb above its own root.
pub fn escapes_root(path: &str) -> bool {
    if !path.contains('%') && !path.contains("..") {
        return false;
    }
    let mut depth = 0_usize;
    for segment in path.split('/') {
        let Some(bytes) = fully_decoded(segment) else { return true };
        // Some servers split a segment at an encoded slash or a backslash, and some do not. Assume
        // the worst of both: every `..` in it goes up, and it goes down at most once.
        let parts = bytes.split(|byte| matches!(byte, b'/' | b'\\')).map(without_parameters);
        let climbs = parts.clone().filter(|part| *part == b"..").count();
        let descends = climbs == 0 && parts.clone().any(|part| !matches!(part, b"" | b"."));
        let Some(left) = depth.checked_sub(climbs) else { return true };
        depth = left + usize::from(descends);
    }
    false
}

/// Servlet containers read `..;x` as `..`, and others stop at a NUL or trim spaces.
fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.split(|byte| matches!(byte, b';' | 0)).next().unwrap_or_default().trim_ascii()
}

fn decode_unreserved(path: &str) -> String {
    let mut pieces = path.split('%');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let hex = |(digits, _): &(&str, &str)| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (digits, rest) = piece.split_at_checked(2).filter(hex).unwrap_or(("", piece));
        match u8::from_str_radix(digits, 16) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                text.push(char::from(byte));
            }
            _ => text.extend(["%", digits.to_ascii_uppercase().as_str()]),
        }
        text.push_str(rest);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_read_the_same() {
        for (path, normal) in [
            ("/a/b", "/a/b"),
            ("/%61/%7e", "/a/~"),
            ("/a/./b/../c", "/a/c"),
            ("/a/%2e%2E/b", "/b"),
            ("/../../a", "/a"),
            ("/a/b/..", "/a/"),
            ("/a%2fb", "/a%2Fb"),
            ("/%252e%252e/a", "/%252e%252e/a"),
            ("/%/%4/%zz/%+1/%aé", "/%/%4/%zz/%+1/%aé"),
            ("/.well-known/x", "/.well-known/x"),
        ] {
            assert_eq!(normal_path(path), normal);
        }
    }

    #[test]
    fn a_path_that_any_server_would_read_as_climbing_out_escapes() {
        let escaping = [
            "/..",
            "/a/../..",
            "/%2e%2e/x",
            "/%252e%252e/x",
            "/..%2fx",
            "/..\\x",
            "/..;/x",
            "//../x",
            "/./../x",
            "/a%2fb/../..",
            "/%25252525252e",
        ];
        for path in escaping {
            assert!(escapes_root(path), "{path}");
        }
        for path in ["", "/", "/a/..", "/a/../b", "/a..b", "/...", "/group%2Fproject/x", "/100%"] {
            assert!(!escapes_root(path), "{path}");
        }
    }
}
