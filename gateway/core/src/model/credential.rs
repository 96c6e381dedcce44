//! The credentials that the gateway adds to calls. No type here that holds a secret has `Debug`.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};

use super::Name;

pub struct Credential {
    /// A hash of all that defines it, which therefore stays the same across a reload.
    pub id: [u8; 16],
    pub place: Place,
    pub form: CredentialForm,
}

/// Where in a request a credential goes.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// With the word that comes before the credential, such as `Bearer`.
    Header(HeaderName, Option<Name>),
    Query(Name),
}

pub enum CredentialForm {
    /// As [`Place::encode`] gives it.
    Fixed(HeaderValue),
    Token(Issuer),
    AwsSigV4(AwsKeys),
}

/// Where tokens come from.
pub enum Issuer {
    OAuth2(OAuth2Client),
    /// The company's own token service. `url` may hold [`Issuer::ACCOUNT`].
    Service {
        url: String,
        headers: Vec<(HeaderName, HeaderValue)>,
    },
}

pub struct OAuth2Client {
    pub token_url: String,
    pub id: String,
    pub secret: String,
    pub scopes: Vec<String>,
    pub params: Vec<(String, String)>,
    /// The id and the secret go in the request's body, and not in `Authorization`.
    pub logs_in_by_body: bool,
}

pub struct AwsKeys {
    pub service: Name,
    pub region: Name,
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

/// The credential of one call.
#[derive(Clone)]
pub struct CallCredential {
    pub credential: Arc<Credential>,
    /// The account's full name if each account has its own token, and otherwise empty.
    pub account: Name,
}

impl Place {
    /// The whole header, or the query parameter with its name. `None` if `secret` cannot be sent there.
    pub fn encode(&self, secret: &str) -> Option<HeaderValue> {
        let text = match self {
            Place::Header(_, Some(scheme)) => format!("{scheme} {secret}"),
            Place::Header(_, None) => secret.to_owned(),
            Place::Query(name) => {
                form_urlencoded::Serializer::new(String::new()).append_pair(name, secret).finish()
            }
        };
        let mut value = HeaderValue::try_from(text).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

impl Issuer {
    pub const ACCOUNT: &str = "{account}";
}

impl Credential {
    pub fn is_by_account(&self) -> bool {
        matches!(&self.form, CredentialForm::Token(Issuer::Service { url, .. }) if url.contains(Issuer::ACCOUNT))
    }

    /// The policy's key for its form.
    pub fn form_name(&self) -> &'static str {
        match &self.form {
            CredentialForm::Fixed(_) => "value",
            CredentialForm::Token(Issuer::OAuth2(_)) => "oauth2",
            CredentialForm::Token(Issuer::Service { .. }) => "url",
            CredentialForm::AwsSigV4(_) => "aws_sigv4",
        }
    }
}
