//! Reads the provider and the scope that an operator's request names.

use outpace_core::model::{Name, Scope};
use percent_encoding::percent_decode_str;

use super::problem::{Problem, Result, find_provider};
use crate::proxy::Gateway;

/// In place of a provider's name.
pub const EVERY_PROVIDER: &str = "*";

/// As [`requested_scope`], for one provider or for [`EVERY_PROVIDER`] that is enforced and has such a scope.
/// The result is never empty.
pub fn requested_scopes(
    gateway: &Gateway,
    provider: &str,
    text: Option<&str>,
    key: Option<&str>,
) -> Result<Vec<(Name, Scope)>> {
    if provider != EVERY_PROVIDER {
        return Ok(vec![(provider.into(), requested_scope(gateway, provider, text, key)?)]);
    }
    let (mut scopes, mut problem) =
        (Vec::new(), Problem::bad("no provider is enforced, so no pause would stop a call"));
    for provider in gateway.policy().providers.iter().filter(|it| !it.is_watched()) {
        match requested_scope(gateway, &provider.name, text, key) {
            Ok(scope) => scopes.push((provider.name.clone(), scope)),
            Err(own) => problem = own,
        }
    }
    if scopes.is_empty() { Err(problem) } else { Ok(scopes) }
}

/// The scope that a request names, by `name=value` pairs, by an account's API key, or by both.
pub fn requested_scope(
    gateway: &Gateway,
    provider: &str,
    text: Option<&str>,
    key: Option<&str>,
) -> Result<Scope> {
    let policy = gateway.policy();
    let provider = find_provider(&policy, provider)?;
    let mut pairs: Vec<(Name, Name)> = Vec::new();
    for part in text.into_iter().filter(|text| !text.is_empty()).flat_map(|text| text.split(',')) {
        let malformed = || Problem::bad("a scope is written as in `account=acme,route=search`");
        let (name, value) = part.split_once('=').ok_or_else(malformed)?;
        let mut known =
            provider.pause_scopes.iter().flatten().map(Name::as_str).chain(["caller", "group"]);
        let name = known.find(|known| known.eq_ignore_ascii_case(name.trim()));
        let value = percent_decode_str(value.trim()).decode_utf8_lossy();
        pairs.push((name.unwrap_or_default().into(), value.into()));
    }
    if let Some(key) = key {
        if key.trim().is_empty() || pairs.iter().any(|(name, _)| name == "account") {
            let detail = "name the account once: in the scope, or by a key that is not empty";
            return Err(Problem::bad(detail));
        }
        let account = provider.account_of_key(key, &gateway.keys).map_err(Problem::bad)?;
        pairs.push(("account".into(), account));
    }
    policy.pause_scope(provider, pairs).map_err(Problem::bad)
}
