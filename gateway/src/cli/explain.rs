//! `outpace explain`: what the policy says of one call, which is never sent.

use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use outpace_core::model::{CacheRule, Credential, Origin, Place, Reason, Refusal, SecretKeys, hex};
use outpace_core::policy::{self, Call, Caller, Policy, Request};
use serde_json::{Value, json};

use super::output::{self, BAD, Cell, STRONG, Table, allowance, amount, enforcement_note};
use super::policy_file::PolicyFile;
use super::run::restore_from_state_dir;
use crate::cipher;
use crate::proxy::{self, CallOptions};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the gateway would always refuse the call, 2 on bad input.")]
pub struct Args {
    method: String,
    /// https://api.example/items, or /PROVIDER/items for a call to a base URL
    url: String,
    /// A header of the request; may be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The request's body, or @FILE
    #[arg(long, short, value_name = "BODY")]
    data: Option<String>,
    /// Who makes the call; no password is needed
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    #[command(flatten)]
    policy: PolicyFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The call as the command line gives it.
struct GivenCall {
    method: Method,
    url: Uri,
    headers: HeaderMap,
    body: Bytes,
    caller: Caller,
}

struct MatchedCall {
    call: Call,
    max_wait: Duration,
    /// `None` if no reply to this call is cached.
    cache: Option<CacheRule>,
}

/// Returns `false` if the gateway would always refuse the call.
pub fn run(args: Args) -> anyhow::Result<bool> {
    let (policy, unset) = policy::load_without_secrets(args.policy.path())?;
    let given = args.given_call(&policy)?;
    let secret = match &policy.server.secret[..] {
        [] => std::fs::read_to_string(policy.server.state_dir.join("secret")).ok(),
        [first, ..] => {
            Some(first.clone()).filter(|_| !unset.iter().any(|key| key == "server.secret"))
        }
    };
    let others = policy.server.secret.get(1..).filter(|_| secret.is_some()).unwrap_or_default();
    // Without the gateway's secret, use a random one. With a fixed one, anyone could test guessed
    // API keys against the hashes that are printed.
    let random = hex(&cipher::random::<16>()?);
    let keys = SecretKeys::of_list(secret.as_deref().unwrap_or(&random).trim().as_bytes(), others);
    restore_from_state_dir(&policy.server, &keys);

    let outcome = given.matched(&policy, &keys);
    let matched = outcome.as_ref().ok().and_then(Option::as_ref);
    let refusal = outcome.as_ref().err().cloned();
    let refusal = refusal.or_else(|| matched?.call.check_price().err());
    let refusal = refusal.or_else(|| policy::fits(&matched?.call.budget_request).err());
    let provider = matched.map(|matched| &*matched.call.provider);
    let refusal =
        refusal.or(crate::deferred::validate(&given.headers, provider, given.body.len()).err());
    let mut warnings = Vec::new();
    let accounts = provider.map_or("providers.".into(), |it| format!("providers.{}.", it.name));
    for key in unset.iter().filter(|key| key.starts_with(&accounts) && key.ends_with(".keys")) {
        warnings
            .push(format!("{key} needs a variable that is not set, so it matches no call here"));
    }
    if secret.is_none() && matched.is_some_and(|matched| !matched.call.account.listed) {
        warnings.push("without the gateway's secret, a hash here differs from its own".into());
    }
    let names_caller = args.caller.is_some() || given.headers.contains_key("egress-caller");
    if policy.has_callers() && !names_caller {
        warnings.push("the gateway wants a caller's name; give one with --caller".into());
    }
    output::print_warnings(&warnings);

    let mut facts = matched.map_or(json!({ "provider": null }), MatchedCall::json);
    facts["warnings"] = json!(warnings);
    facts["refusal"] = json!(refusal.as_ref().map(|Refusal { reason, detail, .. }| {
        json!({ "reason": reason.name(), "status": reason.status().as_u16(), "detail": detail })
    }));
    let ending = match (&refusal, &matched) {
        (Some(Refusal { reason, detail, .. }), _) => {
            let line =
                format!("Refused with {} ({}): {detail}", reason.status().as_u16(), reason.name());
            Cell::new(line).style(BAD).line()
        }
        (None, None) => "No provider has this host, so the call passes untouched.\n".into(),
        (None, Some(_)) => String::new(),
    };
    output::try_print(match args.json {
        true => format!("{facts:#}\n"),
        false => matched.map(MatchedCall::text).unwrap_or_default() + &ending,
    })?;
    Ok(refusal.is_none())
}

impl Args {
    /// No error quotes the URL or a header, since either may hold an API key.
    fn given_call(&self, policy: &Policy) -> anyhow::Result<GivenCall> {
        let method = self.method.to_uppercase().parse().context("give a method, then a URL")?;
        let url = self.url.trim();
        let has_scheme = url.split(['?', '#']).next().unwrap_or(url).contains("://");
        let scheme = if has_scheme || url.starts_with('/') { "" } else { "https://" };
        let url: Uri = format!("{scheme}{url}").parse().context("the URL is not valid")?;
        let is_http = matches!(url.scheme_str(), None | Some("http" | "https"));
        anyhow::ensure!(is_http, "the URL must start with http://, https:// or /");
        let mut headers = HeaderMap::new();
        for (number, line) in (1..).zip(&self.header) {
            let (name, value) = super::fetch::parse_header(line)
                .ok()
                .with_context(|| format!("header {number} is not `Name: value`"))?;
            headers.append(name, value);
        }
        let data = self.data.as_deref().unwrap_or_default();
        let body = match data.strip_prefix('@') {
            Some(file) => std::fs::read(file).with_context(|| format!("cannot read {file}"))?,
            None => data.into(),
        };
        let in_header = headers.get("egress-caller").and_then(|value| value.to_str().ok());
        let in_header = in_header.and_then(|pair| pair.split(':').next());
        let caller = policy.caller_or_anyone(self.caller.as_deref().or(in_header))?;
        Ok(GivenCall { method, url, headers, body: body.into(), caller })
    }
}

impl GivenCall {
    /// Returns `None` if the host is no provider's.
    fn matched(&self, policy: &Policy, keys: &SecretKeys) -> Result<Option<MatchedCall>, Refusal> {
        let GivenCall { method, url, headers, caller, .. } = self;
        let (provider, origin, path) = match url.authority() {
            Some(authority) => {
                let origin = Origin::parse(authority.as_str(), url.scheme_str() == Some("https"));
                let origin = origin.ok_or(Refusal::new(Reason::BadRequest, "invalid host"))?;
                let Some(provider) = proxy::provider_of(policy, &origin, caller)?.0 else {
                    return Ok(None);
                };
                (provider, origin, url.path().to_owned())
            }
            None => {
                let (provider, base, rest) = proxy::base_url_of(policy, url.path(), caller)?;
                (provider.clone(), base.origin.clone(), format!("{}{rest}", base.path))
            }
        };
        let options = CallOptions::of(headers)?;
        let priority = options.priority.unwrap_or(caller.priority).min(caller.top_priority);
        let (origin, path, query) = (&origin, path.as_str(), url.query());
        let routed =
            provider.route(Request { method, origin, path, query, headers, caller, priority });
        let fields = outpace_core::scan::possible_fields(&routed.all_body_fields(), headers);
        let mut body =
            proxy::summarize_body(fields, headers, self.body.len() as u64, [&self.body])?;
        body.whole = self.body.to_vec();
        let call = routed.call(&body, keys)?;
        let allowed = caller.max_wait.unwrap_or(provider.max_wait);
        let allowed = if provider.is_watched() { Duration::ZERO } else { allowed };
        let max_wait = allowed.min(options.max_wait.unwrap_or(allowed));
        let cache = call.cache_rule().filter(|rule| rule.covers(method));
        Ok(Some(MatchedCall { max_wait, cache: cache.cloned(), call }))
    }
}

impl MatchedCall {
    fn json(&self) -> Value {
        let MatchedCall { call, max_wait, cache } = self;
        let limits = call.budget_request.claims.iter().map(|claim| {
            let mut limit = output::limit_json(&claim.limit);
            limit["scope"] = json!(claim.key.scope);
            limit["cost"] = json!(claim.cost.as_f64());
            limit["available"] = json!(claim.ceiling().as_f64());
            limit
        });
        let seconds = |span: Option<Duration>| span.map(|span| span.as_secs_f64());
        json!({
            "provider": call.provider.name,
            "mode": call.provider.mode,
            "account": call.account.text,
            "caller": call.budget_request.caller,
            "credential": call.credential.as_ref().map(|it| it.credential.form_name()),
            "priority": call.budget_request.priority.name(),
            "route": call.route.as_ref().map(|route| &route.name),
            "pattern": call.route.as_ref().map(|route| &route.template),
            "max_wait_seconds": max_wait.as_secs_f64(),
            "idempotent": call.idempotent,
            "breaker": call.provider.breaker.as_ref().map(output::breaker_json),
            "limits": limits.collect::<Value>(),
            "cache": cache.as_ref().map(|rule| json!({
                "ttl_seconds": seconds(rule.ttl),
                "revalidate": rule.revalidate,
                "stale_when_limited_seconds": seconds(rule.stale_when_limited),
        "stale_when_unreachable_seconds": rule.unreachable_window().as_secs_f64(),
            })),
        })
    }

    fn text(&self) -> String {
        let MatchedCall { call, max_wait, cache } = self;
        let route = call.route.as_ref().map(|route| format!("{} ({})", route.name, route.template));
        let (caller, priority) = (&call.budget_request.caller, call.budget_request.priority.name());
        let mut facts = vec![
            ("Provider", call.provider.name.to_string()),
            ("Account", call.account.text.to_string()),
            ("Route", route.unwrap_or("none".into())),
            ("Caller", format!("{caller}, at {priority} priority")),
            ("May wait", output::duration(*max_wait)),
            ("Idempotent", if call.idempotent { "yes" } else { "no" }.into()),
            ("Cache", cache.as_ref().map_or("not kept".into(), cache_text)),
        ];
        facts.extend(
            call.credential.as_ref().map(|it| ("Credential", credential_text(&it.credential))),
        );
        facts.extend(call.provider.is_watched().then(|| ("Mode", output::ONLY_WATCHED.into())));
        facts.extend(
            call.provider.breaker.as_ref().map(|rule| ("Breaker", output::breaker_text(rule))),
        );
        let facts = Table::of(&facts)
            .column("", |(name, _)| Cell::new(name).style(STRONG))
            .text("", |(_, value)| value)
            .render_without_headings();
        if call.budget_request.claims.is_empty() {
            return format!("{facts}\nNo limit counts this call.\n");
        }
        let limits = Table::of(&call.budget_request.claims)
            .text("LIMIT", |claim| &claim.limit.name)
            .number("COST", |claim| amount(claim.cost.as_f64()))
            .text("OF", |claim| allowance(&claim.limit) + enforcement_note(claim.limit.enforce))
            .text("ORIGIN", |claim| claim.limit.origin.name())
            .number("CALLER MAY USE", |claim| {
                output::amount_under(&claim.limit, claim.ceiling().as_f64())
            })
            .text("SCOPE", |claim| output::scope_name(&claim.key.scope));
        format!("{facts}\n{}", limits.render())
    }
}

fn credential_text(credential: &Credential) -> String {
    match &credential.place {
        Place::Header(name, _) => format!("`{}`, in the header {name}", credential.form_name()),
        Place::Query(name) => {
            format!("`{}`, in the query parameter {name}", credential.form_name())
        }
    }
}

fn cache_text(rule: &CacheRule) -> String {
    let kept = match rule.ttl {
        _ if rule.revalidate => "kept, and revalidated on every call".into(),
        Some(ttl) => format!("kept as the reply says, else for {}", output::duration(ttl)),
        None => "kept as the reply says".into(),
    };
    let Some(span) = rule.stale_when_limited else { return kept };
    format!("{kept}; up to {} stale in place of a refusal", output::duration(span))
}
