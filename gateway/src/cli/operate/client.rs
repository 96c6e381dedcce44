//! The flags that choose a gateway and filter its lists, and a client for its admin API.

use anyhow::{Context, Result, bail};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::request::Builder;
use http::{Request, StatusCode};
use outpace_core::policy::load_without_secrets;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::admin::api::ProblemDetails;
use crate::cli::endpoint::{ADMIN_PORT, Endpoint};
use crate::cli::fetch::fetch;
use crate::cli::output::escape_controls;
use crate::cli::policy_file::PolicyFile;

#[derive(clap::Args)]
#[command(next_help_heading = "Which gateway")]
pub struct GatewayArgs {
    /// The gateway's admin port. With this, no policy is read [default: the policy's, else 127.0.0.1:8081]
    #[arg(long, env = "OUTPACE_ADMIN", value_name = "[https://]HOST[:PORT]")]
    admin: Option<String>,
    /// The gateway's admin token. Prefer the variable, since other users can see a flag [default: the policy's]
    #[arg(long, env = "OUTPACE_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    pub policy: PolicyFile,
}

#[derive(clap::Args)]
pub struct FilterArgs {
    /// Only rows whose provider, limit, scope or caller has each of these in its name
    #[arg(value_name = "WORD")]
    words: Vec<String>,
    /// Only the rows of this provider
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
}

pub struct AdminClient {
    endpoint: Endpoint,
    token: Option<String>,
}

impl GatewayArgs {
    /// Whether `--admin` was typed, and not just taken from its variable.
    pub fn is_named_by_flag(&self) -> bool {
        self.admin.is_some() && self.admin != std::env::var("OUTPACE_ADMIN").ok()
    }
    pub fn client(&self) -> Result<AdminClient> {
        let has_policy = self.policy.config.is_some() || self.policy.path().exists();
        let (endpoint, token) = match &self.admin {
            None if has_policy => {
                let hint = "cannot read the admin port from the policy. A running gateway keeps its last \
                     good policy; reach it with --admin HOST:PORT. The cause";
                let (policy, unset) = load_without_secrets(self.policy.path()).context(hint)?;
                let has_token = !unset.iter().any(|key| key == "server.admin_token");
                let token = policy.server.admin_token.clone().filter(|_| has_token);
                (Endpoint::of(&policy.server, policy.server.admin).context(hint)?, token)
            }
            given => (Endpoint::parse(given.as_deref().unwrap_or("127.0.0.1"), ADMIN_PORT)?, None),
        };
        let given = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        Ok(AdminClient { endpoint, token: given.map(String::from).or(token) })
    }
}

impl FilterArgs {
    /// For rows that the admin API does not filter.
    pub fn matches(&self, provider: &str, name: &str) -> bool {
        let text = format!("{provider} {name}").to_lowercase();
        self.provider.as_ref().is_none_or(|only| only == provider)
            && self.words.iter().all(|word| text.contains(&word.to_lowercase()))
    }

    /// The query string for a list. Pairs in `more` that have no value are left out.
    pub fn query(&self, limit: usize, more: &[(&str, Option<&str>)]) -> String {
        let (words, limit) = (self.words.join(" "), limit.to_string());
        let own =
            [("q", Some(&*words)), ("limit", Some(&limit)), ("provider", self.provider.as_deref())];
        let given = own.iter().chain(more).filter_map(|(name, value)| Some((name, (*value)?)));
        form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
    }
}

impl AdminClient {
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &str) -> Result<T> {
        self.send(Request::get(format!("{path}?{query}")), Vec::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Request::post(path), serde_json::to_vec(body)?).await
    }

    async fn send<T: DeserializeOwned>(&self, request: Builder, body: Vec<u8>) -> Result<T> {
        let peer = &self.endpoint.authority();
        let mut request = request.header(HOST, peer).header(CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request
            .body(body.into())
            .context("the token or the filter has a character that cannot be sent")?;
        let reply = fetch(&self.endpoint, request).await;
        let reply = reply.with_context(|| format!("cannot reach the admin port at {peer}"))?;
        let not_outpace = || format!("{peer} does not answer as Outpace's admin port does");
        match reply.status() {
            StatusCode::OK => serde_json::from_slice(reply.body()).with_context(not_outpace),
            StatusCode::UNAUTHORIZED => {
                bail!("{peer} needs its admin token in OUTPACE_ADMIN_TOKEN")
            }
            _ if reply.headers().contains_key("proxy-status") => {
                bail!("{peer} is the proxy's port; --admin takes the admin port")
            }
            _ => {
                let problem = serde_json::from_slice::<ProblemDetails>(reply.body());
                let detail = problem.ok().with_context(not_outpace)?.detail;
                bail!(escape_controls(&detail.replace("`force`", "--force")))
            }
        }
    }
}
