//! Checks the credentials of a provider and of its accounts.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Uri};
use ring::digest::{SHA256, digest};

use super::common::{each, each_named};
use crate::model::{
    AwsKeys, CacheRule, Credential, CredentialForm, Issuer, Name, OAuth2Client, Origin, PathStep,
    Place,
};
use crate::policy::Credentials;
use crate::policy::accounts::Accounts;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::hosts::HostPattern;
use crate::policy::locations::{ApiKey, Location, Locations};
use crate::policy::raw::{self, Either, Unlisted};

type Written = Either<raw::Secret, raw::Credential>;

/// `None` if neither the provider nor any account has one. [`fit_to_accounts`] completes the result.
pub fn credentials(
    (name, raw): (&str, &raw::Provider),
    base_origin: Option<Origin>,
    has_callers: bool,
) -> Checked<Option<Credentials>> {
    let places = &raw.send_credential;
    let default = |given: &Option<raw::Place>| {
        Ok(given.as_ref().map_or(Ok(None), place)?.unwrap_or(bearer()))
    };
    let value: Checked<_> = default(&places.value);
    let mut defaults = [
        value.at("value").at("send_credential")?,
        default(&places.token).at("token").at("send_credential")?,
    ];
    let trusted = each(&places.trusted_hosts, |raw::Text(text)| {
        let pattern = HostPattern::parse(text).filter(|it| !it.is_every_host());
        pattern.ok_or_else(|| {
            Mistake::new(format!("`{text}` is not a wildcard such as \"*.api.example\""))
        })
    });
    let trusted_hosts = trusted.at("trusted_hosts").at("send_credential")?;

    let own =
        raw.credential.as_ref().map(|it| credential(it, &defaults)).transpose().at("credential")?;
    if let (Some(Either::Long(written)), Some(own)) = (&raw.credential, &own)
        && (written.header.is_some() || written.query.is_some())
    {
        defaults = [own.place.clone(), own.place.clone()];
    }
    let accounts = each_named(&raw.accounts, |name, account| {
        let own = account.credential.as_ref().map(|it| credential(it, &defaults));
        Ok(own.transpose().at("credential")?.map(|own| (Name::from(name), own)))
    });
    let by_account: HashMap<_, _> = accounts.at("accounts")?.into_iter().flatten().collect();
    let mut key_locations = Vec::new();
    for credential in own.iter().chain(by_account.values()) {
        let location = match &credential.place {
            Place::Header(name, _) => Location::Header(name.clone()),
            Place::Query(name) => Location::Query(name.clone()),
        };
        key_locations.extend((!key_locations.contains(&location)).then_some(location));
    }
    let is_chosen_by_request = false;
    Ok((!key_locations.is_empty()).then_some(Credentials {
        provider: name.into(),
        base_origin,
        own,
        by_account,
        key_locations,
        trusted_hosts,
        is_chosen_by_request,
        has_callers,
    }))
}

/// If `account` is read from where a credential goes, it no longer comes from the request's API key,
/// whichever of its sources holds that. Returns whether it is read from there.
pub fn ignore_key_sources(credentials: &mut Credentials, account: &mut Locations) -> bool {
    if !account.list.iter().any(|it| credentials.key_locations.contains(it)) {
        return false;
    }
    let is_key = |it: &Location| holds_credential(it) || credentials.key_locations.contains(it);
    let (keys, others): (Vec<_>, Vec<_>) = account.list.iter().cloned().partition(is_key);
    // If only some accounts have a credential, other callers still bring keys of their own.
    if credentials.own.is_some() || !others.is_empty() {
        *account = Locations { list: others, ..std::mem::take(account) };
        account.jwt_claims.clear();
    }
    credentials.key_locations.extend(keys);
    true
}

/// Refuses a credential that could not be found for an account, or could reach a stranger's host.
pub fn fit_to_accounts<'a>(
    credentials: &mut Credentials,
    accounts: &Accounts,
    hosts: impl Iterator<Item = &'a HostPattern>,
) -> Checked<()> {
    let sources = &accounts.locations.list;
    let own_is_by_account = credentials.own.as_ref().is_some_and(|it| it.is_by_account());
    let reads_keys = sources.iter().any(|it| credentials.key_locations.contains(it));
    credentials.is_chosen_by_request = !sources.is_empty()
        && !reads_keys
        && (own_is_by_account || !credentials.by_account.is_empty());
    let is_by_host = *sources == [Location::Host];
    let has_names =
        sources.is_empty() || accounts.show || is_by_host || accounts.unlisted == Unlisted::Deny;
    let unnamed = "{account} needs each account's name: give `account` a source with `show: true`";
    ensure(has_names || !own_is_by_account, unnamed).at("url").at("credential")?;

    let each_has_its_host = is_by_host && (credentials.own.is_none() || own_is_by_account);
    let wildcards = std::mem::take(&mut credentials.trusted_hosts);
    for host in hosts {
        if host.exact_host().is_some() || wildcards.iter().any(|it| it.includes(host)) {
            credentials.trusted_hosts.push(host.clone());
        } else if !each_has_its_host {
            let cause = "a stranger may get a name under a wildcard, and would then be sent the credential. \
                List the hosts one by one; or set `account: { host: true }`, and give each account its host in `keys` \
                and its own `credential`; or, if only the provider has names there, list the wildcard in \
                `send_credential.trusted_hosts`";
            return Err(Mistake::new(cause).at("hosts"));
        }
    }
    Ok(())
}

/// The provider's fixed credential, in the form in which an account's `keys` would have it.
pub fn fixed_key(raw: &raw::Provider) -> Option<String> {
    let value = match raw.credential.as_ref()? {
        Either::Short(value) => value,
        Either::Long(long) => long.value.as_ref()?,
    };
    Some(ApiKey::parse(&value.0).key().to_owned())
}

pub fn holds_credential(location: &Location) -> bool {
    match location {
        Location::Header(name) => CacheRule::is_credential(name),
        Location::Query(name) | Location::Capture(name) => CacheRule::is_credential_field(name),
        Location::Body(path) => {
            matches!(path.steps().last(), Some(PathStep::Key(name) | PathStep::Form(name)) if CacheRule::is_credential_field(name))
        }
        Location::Endpoint | Location::Host => false,
    }
}

fn bearer() -> Place {
    Place::Header(AUTHORIZATION, Some("Bearer".into()))
}

fn place(raw: &raw::Place) -> Checked<Option<Place>> {
    let scheme = raw.scheme.as_ref().map(|it| it.0.clone());
    match (&raw.header, &raw.query) {
        (Some(_), Some(_)) => {
            Err(Mistake::new("it goes in a `header` or in the `query`, not both"))
        }
        (None, Some(_)) if scheme.is_some() => {
            Err(Mistake::new("it goes with `header`; add that, or remove it").at("scheme"))
        }
        (None, Some(name)) => Ok(Some(Place::Query(name.0.clone()))),
        (None, None) => Ok(scheme.map(|scheme| Place::Header(AUTHORIZATION, Some(scheme)))),
        (Some(raw::Header(name)), None) => {
            let is_for_hop =
                ["host", "connection", "content-length", "transfer-encoding", "te", "upgrade"]
                    .contains(&name.as_str());
            let is_ours =
                name.as_str().starts_with("egress-") || name.as_str().starts_with("proxy-");
            ensure(
                !is_for_hop && !is_ours,
                "this header cannot carry a credential; use another, such as Authorization",
            )
            .at("header")?;
            Ok(Some(Place::Header(name.clone(), scheme)))
        }
    }
}

/// `defaults` are the places of a fixed value and of a token.
fn credential(written: &Written, defaults: &[Place; 2]) -> Checked<Arc<Credential>> {
    let raw = match written {
        Either::Short(value) => {
            &raw::Credential { value: Some(value.clone()), ..Default::default() }
        }
        Either::Long(raw) => raw,
    };
    let own = place(&raw::Place {
        header: raw.header.clone(),
        scheme: raw.scheme.clone(),
        query: raw.query.clone(),
    })?;
    ensure(
        raw.headers.is_empty() || raw.url.is_some(),
        "they go with `url`; add that, or remove them",
    )
    .at("headers")?;
    let token_place = match own.clone() {
        Some(Place::Header(name, None)) if name == AUTHORIZATION => bearer(),
        own => own.unwrap_or(defaults[1].clone()),
    };
    let (place, form) = match (&raw.value, &raw.oauth2, &raw.aws_sigv4, &raw.url) {
        (Some(value), None, None, None) => {
            let place = own.unwrap_or(defaults[0].clone());
            let form = CredentialForm::Fixed(fixed(&value.0, &place)?);
            (place, form)
        }
        (None, Some(client), None, None) => {
            (token_place, CredentialForm::Token(oauth2(client).at("oauth2")?))
        }
        (None, None, Some(keys), None) => {
            ensure(own.is_none(), "a signature always goes in `Authorization`, so remove this")?;
            (
                Place::Header(AUTHORIZATION, None),
                CredentialForm::AwsSigV4(aws_keys(keys).at("aws_sigv4")?),
            )
        }
        (None, None, None, Some(url)) => {
            (token_place, CredentialForm::Token(service(&url.0, &raw.headers)?))
        }
        _ => {
            return Err(Mistake::new(
                "a credential has one of `value`, `oauth2`, `aws_sigv4` and `url`",
            ));
        }
    };
    Ok(Arc::new(Credential { id: id_of(&place, &form), place, form }))
}

fn fixed(value: &str, place: &Place) -> Checked<HeaderValue> {
    let encoded = match place {
        Place::Header(name, Some(scheme)) => match value.split_once(' ') {
            // The value has been written with a scheme of its own.
            Some((word, _))
                if [scheme, "Bearer", "Basic"].iter().any(|it| it.eq_ignore_ascii_case(word)) =>
            {
                Place::Header(name.clone(), None).encode(value)
            }
            _ if !scheme.eq_ignore_ascii_case("basic") => place.encode(value),
            _ if value.contains(':') => place.encode(&STANDARD.encode(value)),
            _ => bearer().encode(value),
        },
        _ => place.encode(value),
    };
    encoded.ok_or_else(|| {
        Mistake::new("it has a line break or a control character, which no header can hold")
    })
}

fn oauth2(raw: &raw::OAuth2) -> Checked<Issuer> {
    ensure(
        !raw.token_url.0.contains(Issuer::ACCOUNT),
        "only a token service's `url` can have {account}",
    )
    .at("token_url")?;
    check_url(&raw.token_url.0).at("token_url")?;
    Ok(Issuer::OAuth2(OAuth2Client {
        token_url: raw.token_url.0.clone(),
        id: raw.client_id.0.to_string(),
        secret: raw.client_secret.0.clone(),
        scopes: raw.scopes.iter().map(|scope| scope.0.to_string()).collect(),
        params: raw.params.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect(),
        logs_in_by_body: raw.client_auth == Some(raw::ClientAuth::Body),
    }))
}

fn service(url: &str, headers: &raw::Named<raw::Secret>) -> Checked<Issuer> {
    let [one, other] =
        ["a", "b"].map(|name| check_url(&url.replace(Issuer::ACCOUNT, name)).at("url"));
    ensure(one? == other?, "{account} may stand in the path or the query, and not in the host")
        .at("url")?;
    let headers = headers.iter().map(|(name, value)| {
        let header = name
            .parse::<HeaderName>()
            .ok()
            .zip(Place::Header(AUTHORIZATION, None).encode(&value.0));
        header.ok_or_else(|| Mistake::new("this is not a valid header").at(name).at("headers"))
    });
    Ok(Issuer::Service { url: url.into(), headers: headers.collect::<Checked<_>>()? })
}

/// The URL is not quoted, since it may hold a secret.
fn check_url(url: &str) -> Checked<Origin> {
    let origin =
        url.parse::<Uri>().ok().filter(|_| !url.contains(['{', '}', '#'])).and_then(|uri| {
            let tls = uri.scheme_str().filter(|it| ["http", "https"].contains(it))? == "https";
            Origin::parse(uri.authority()?.as_str(), tls)
        });
    origin.ok_or_else(|| Mistake::new("write it like https://tokens.example/path, with no user and no placeholder but {account}"))
}

fn aws_keys(raw: &raw::AwsSigV4) -> Checked<AwsKeys> {
    let secret = |given: &Option<raw::Secret>| given.as_ref().map(|it| it.0.clone());
    let keys = secret(&raw.access_key_id).zip(secret(&raw.secret_access_key));
    let (access_key_id, secret_access_key) =
        keys.ok_or_else(|| Mistake::new("`access_key_id` and `secret_access_key` go together"))?;
    let (service, region) = (raw.service.0.to_lowercase(), raw.region.0.to_lowercase());
    let keys = AwsKeys {
        service,
        region,
        access_key_id,
        secret_access_key,
        session_token: secret(&raw.session_token),
    };
    let sent = [
        &keys.service,
        &keys.region,
        keys.access_key_id.as_str(),
        keys.session_token.as_deref().unwrap_or_default(),
    ];
    let is_plain = sent.iter().all(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
    ensure(is_plain, "a value has a space, a line break or a letter that is not ASCII")
        .map(|()| keys)
}

fn id_of(place: &Place, form: &CredentialForm) -> [u8; 16] {
    let parts = match form {
        CredentialForm::Fixed(value) => format!("{:?}", value.as_bytes()),
        CredentialForm::Token(Issuer::OAuth2(it)) => format!(
            "{:?}",
            (&it.token_url, &it.id, &it.secret, &it.scopes, &it.params, it.logs_in_by_body)
        ),
        CredentialForm::Token(Issuer::Service { url, headers }) => {
            format!(
                "{:?}",
                (url, Vec::from_iter(headers.iter().map(|(name, value)| (name, value.as_bytes()))))
            )
        }
        CredentialForm::AwsSigV4(it) => format!(
            "{:?}",
            (&it.service, &it.region, &it.access_key_id, &it.secret_access_key, &it.session_token)
        ),
    };
    digest(&SHA256, format!("{place:?} {parts}").as_bytes())
        .as_ref()
        .first_chunk()
        .copied()
        .unwrap_or_default()
}
