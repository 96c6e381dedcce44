//! Which credential a call gets, and whether it may have one.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Request;
use super::accounts::{Account, ChosenBy};
use super::allow::{Allowed, asked_methods};
use super::hosts::HostPattern;
use super::locations::{ApiKey, Location};
use super::path::readings;
use crate::model::{CallCredential, Credential, Name, Origin, Reason, Refusal};

/// The longest name of an account for which a token is fetched.
const MAX_ACCOUNT_BYTES: usize = 512;

/// What a provider has if it, or any of its accounts, has a `credential`.
pub struct Credentials {
    pub(super) provider: Name,
    pub(super) base_origin: Option<Origin>,
    pub(super) own: Option<Arc<Credential>>,
    pub(super) by_account: HashMap<Name, Arc<Credential>>,
    /// The headers and query parameters in which a caller would put its API key.
    pub(super) key_locations: Vec<Location>,
    /// The hosts that only the provider can answer for.
    pub(super) trusted_hosts: Vec<HostPattern>,
    /// A request can name an account, and its credential depends on which.
    pub(super) is_chosen_by_request: bool,
    pub(super) has_callers: bool,
}

impl Credentials {
    pub fn is_key_header(&self, name: &str) -> bool {
        self.key_locations.iter().any(|it| matches!(it, Location::Header(own) if own == name))
    }

    pub fn is_key_parameter(&self, name: &str) -> bool {
        self.key_locations.iter().any(|it| matches!(it, Location::Query(own) if own == name))
    }

    /// The `NAME:PASSWORD` that a request has in the place of an API key.
    pub fn login_in(&self, headers: &HeaderMap, query: Option<&str>) -> Option<String> {
        let in_headers = headers
            .iter()
            .filter(|(name, _)| self.is_key_header(name.as_str()) || *name == AUTHORIZATION);
        let in_headers = in_headers.filter_map(|(_, value)| ApiKey::login_in(value.as_bytes()));
        let parameters = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        let in_query =
            parameters.filter(|(name, value)| self.is_key_parameter(name) && value.contains(':'));
        in_headers.chain(in_query.map(|(_, value)| value.into_owned())).next()
    }

    /// Whether a header's value has `login` in it, as it is or in Basic.
    pub fn reveals(value: &[u8], login: &str) -> bool {
        let contains =
            |text: &[u8]| text.windows(login.len().max(1)).any(|it| it == login.as_bytes());
        let is_basic = value.get(..6).is_some_and(|it| it.eq_ignore_ascii_case(b"basic "));
        contains(value)
            || (is_basic && ApiKey::login_in(value).is_some_and(|it| contains(it.as_bytes())))
    }

    /// `None` for an account that has no credential, whose calls keep their own.
    pub(super) fn for_call(
        &self,
        request: &Request<'_>,
        account: &Account<'_>,
        allowed: Option<&Allowed>,
    ) -> Result<Option<CallCredential>, Refusal> {
        let denied = |detail: String| Err(Refusal::new(Reason::Denied, detail));
        let (name, caller) = (&self.provider, &request.caller.name.text);
        if self.is_chosen_by_request && account.chosen_by == ChosenBy::Nobody {
            return denied(format!(
                "the call names no account, and {name} has a credential for each"
            ));
        }
        let Some(credential) = self.by_account.get(&account.label.text).or(self.own.as_ref())
        else {
            return Ok(None);
        };
        let needs_allow =
            self.is_chosen_by_request && self.has_callers && account.chosen_by != ChosenBy::Caller;
        if needs_allow && !allowed.is_some_and(Allowed::has_account) {
            return denied(format!(
                "callers.{caller}.allow.{name}.account is not in the policy, and is needed because the account picks the credential"
            ));
        }
        self.check_request(request, account).or_else(|why| {
            denied(format!("the gateway adds a credential for {name}, so {why}")).map(drop)
        })?;
        let account =
            if credential.is_by_account() { token_account(account)? } else { Name::default() };
        Ok(Some(CallCredential { credential: credential.clone(), account }))
    }

    /// Refuses a call that could show the credential to a stranger, or use it for one.
    fn check_request(
        &self,
        request: &Request<'_>,
        account: &Account<'_>,
    ) -> Result<(), &'static str> {
        let (origin, headers) = (request.origin, request.headers);
        let is_base_url = self.base_origin.as_ref() == Some(origin);
        let is_trusted = self.trusted_hosts.iter().any(|host| host.covers(origin));
        let is_echo =
            |method: &str| ["TRACE", "TRACK"].iter().any(|it| it.eq_ignore_ascii_case(method));
        if !(is_trusted || account.chosen_by == ChosenBy::Host) {
            Err("the host must be the account's own")
        } else if !(origin.tls || is_base_url || (is_trusted && origin.is_loopback())) {
            Err("the call must use https")
        } else if is_echo(request.method.as_str()) || asked_methods(request).any(|it| is_echo(&it))
        {
            Err("TRACE is refused")
        } else if !self.has_callers
            && headers.get("sec-fetch-site").is_some_and(|it| it != "none" && it != "same-origin")
        {
            Err("another site's page may not cause the call")
        } else {
            Ok(())
        }
    }
}

/// The name for which the token service is asked.
fn token_account(account: &Account<'_>) -> Result<Name, Refusal> {
    let bad = |detail: &str| Refusal::new(Reason::BadRequest, detail);
    let name = account.full_name().ok_or_else(|| {
        bad("the gateway fetches a token by the account's name, and this call's account \
             has none; name the account in the call")
    })?;
    if name.len() > MAX_ACCOUNT_BYTES {
        return Err(bad(&format!("an account's name may have {MAX_ACCOUNT_BYTES} bytes")));
    }
    // Some servers decode a path before they resolve its dots, so no escape would keep those as text.
    let path = format!("/{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
    readings(&path)
        .map(|_| name.into())
        .ok_or_else(|| bad("an account's name may not have . or .. between its slashes"))
}
