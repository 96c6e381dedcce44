//! A route's cache settings, once they are checked.

use std::time::Duration;

use http::{HeaderName, Method};

use super::Name;

/// How one route's replies are cached. A setting of the route replaces the provider's.
#[derive(Clone, Debug, Default)]
pub struct CacheRule {
    /// Freshness for a 200 that states none.
    pub ttl: Option<Duration>,
    /// Ask the provider every time, conditionally.
    pub revalidate: bool,
    /// Request headers to leave out of the key, in addition to those that are always left out.
    pub ignore_headers: Vec<HeaderName>,
    /// How long after it has gone stale a copy may still be served in place of a refusal.
    pub stale_when_limited: Option<Duration>,
    /// The same, for when the provider gives no reply. See [`CacheRule::unreachable_window`].
    pub stale_when_unreachable: Option<Duration>,
    /// The route's POSTs are reads, and their replies are kept.
    pub posts: bool,
    /// `Set-Cookie` is taken out of replies, so that they can be kept.
    pub drop_cookies: bool,
    /// The provider's validators cover only the body, so a 304 does not prove that the stored
    /// `Link` header is still right.
    pub unvalidated_links: bool,
    /// The headers and query parameters that the account is read from.
    pub account_fields: Vec<Name>,
}

impl CacheRule {
    /// Whether calls of this method may be answered from the cache.
    pub fn covers(&self, method: &Method) -> bool {
        matches!(*method, Method::GET | Method::HEAD) || (self.posts && method == Method::POST)
    }

    pub fn unreachable_window(&self) -> Duration {
        self.stale_when_unreachable.unwrap_or(Duration::from_mins(10))
    }

    /// Whether a parameter or a field of this name is likely to hold a credential.
    pub fn is_credential_field(name: &str) -> bool {
        name.eq_ignore_ascii_case("key")
            || name.parse().is_ok_and(|name| CacheRule::is_credential(&name))
    }

    /// Request headers that carry a credential or choose whose data is returned. They are part
    /// of the key whatever the policy says.
    pub fn is_credential(name: &HeaderName) -> bool {
        const NAMES: [&str; 6] = [
            "sudo",
            "stripe-account",
            "stripe-context",
            "openai-organization",
            "openai-project",
            "x-goog-user-project",
        ];
        NAMES.contains(&name.as_str()) || CacheRule::is_secret(name)
    }

    /// Those of them whose value only its holder knows.
    pub fn is_secret(name: &HeaderName) -> bool {
        const WORDS: [&str; 8] =
            ["auth", "token", "api-key", "apikey", "api_key", "secret", "password", "session"];
        name == "cookie" || WORDS.iter().any(|word| name.as_str().contains(word))
    }
}
