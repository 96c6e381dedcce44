//! A credential as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Header, List, Named, Secret, Text};

/// What the gateway adds to each call. It has one of value, oauth2, aws_sigv4 and url.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Credential {
    /// A fixed value, such as an API key.
    pub value: Option<Secret>,
    pub oauth2: Option<OAuth2>,
    pub aws_sigv4: Option<AwsSigV4>,
    /// Your token service. {account} stands for the account's name.
    pub url: Option<Secret>,
    /// Headers for the token service.
    pub headers: Named<Secret>,
    /// The header that it goes in. Default: as send_credential says.
    pub header: Option<Header>,
    /// A word before it in that header, such as Bearer.
    pub scheme: Option<Text>,
    /// The query parameter that it goes in.
    pub query: Option<Text>,
}

/// OAuth 2.0 client credentials.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    pub token_url: Secret,
    pub client_id: Text,
    pub client_secret: Secret,
    #[serde(default)]
    pub scopes: List<Text>,
    /// More fields for the request, such as audience.
    #[serde(default)]
    pub params: Named<Secret>,
    /// How the id and the secret are sent. Default: basic.
    pub client_auth: Option<ClientAuth>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    Basic,
    Body,
}

/// AWS Signature Version 4. Without its own keys, it takes those of the usual AWS_ variables.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsSigV4 {
    pub service: Text,
    pub region: Text,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
    pub session_token: Option<Secret>,
}

/// How a credential is sent, unless it says so itself.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SendCredential {
    /// For a fixed value. Default: Authorization, after Bearer.
    pub value: Option<Place>,
    /// For a token from oauth2 or url. Default: the same.
    pub token: Option<Place>,
    /// Wildcards of hosts under which nobody but the provider can get a name.
    pub trusted_hosts: List<Text>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Place {
    pub header: Option<Header>,
    /// A word before the credential in that header, such as Bearer.
    pub scheme: Option<Text>,
    pub query: Option<Text>,
}
