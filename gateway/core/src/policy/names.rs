//! Which texts may be names, and the names that the gateway gives where a call has none.

use ring::digest::{SHA256, digest};

use crate::model::{Name, hex};

/// The names that every provider's scopes can have.
pub(super) const SCOPE_NAMES: [&str; 5] = ["account", "caller", "group", "route", "host"];
/// A caller without a name, and the account of calls that lack the value.
pub(super) const ANONYMOUS: Name = Name::const_new("anonymous");
/// The one account of a provider without `account`.
pub(super) const DEFAULT: Name = Name::const_new("default");
/// The account of all unlisted values, under `unlisted: shared`.
pub(super) const SHARED: Name = Name::const_new("shared");
/// The value of a call that has no group, route, capture or declared value.
pub(super) const NONE: Name = Name::const_new("none");

const MAX_LABEL_BYTES: usize = 64;

/// Whether `name` may name a provider, a limit or the like. Names go into headers, URLs and metric
/// labels without escaping.
pub(super) fn is_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=64).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(plain)
}

/// Makes any text safe to show: `text` itself if it is short and printable, or else its beginning
/// and a hash that tells it from others.
pub(super) fn showable(text: &str) -> Name {
    let plain =
        |letter: char| letter == ' ' || letter.is_ascii_graphic() || letter.is_alphanumeric();
    if text.len() <= MAX_LABEL_BYTES && text.chars().all(plain) {
        return text.into();
    }
    let hash = short_hash(text);
    let beginning = &text[..text.floor_char_boundary(MAX_LABEL_BYTES - hash.len() - 1)];
    beginning.chars().filter(|letter| plain(*letter)).collect::<Name>() + "~" + &hash
}

/// Twelve hex digits. The hash has no key, so it must not be used to hide a secret.
pub(super) fn short_hash(text: &str) -> Name {
    hex(&digest(&SHA256, text.as_bytes()).as_ref()[..6])
}
