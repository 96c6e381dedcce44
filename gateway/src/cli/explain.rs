//! `outpace explain`: what the policy says of one call, which is never sent.

use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use serde_json::{Value, json};

use super::table::{self, Cell, Table, Tone};
use super::{PolicyFile, sheet};
use crate::proxy::{self, Wishes};
use outpace_core::model::{CacheRule, Keys, Origin, Reason, Refusal};
use outpace_core::policy::{self, Call, Caller, Policy, Request, RequestBody};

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

/// The call as it was typed.
struct Typed {
    method: Method,
    url: Uri,
    headers: HeaderMap,
    body: Bytes,
    caller: Caller,
}

struct Matched {
    call: Call,
    max_wait: Duration,
    /// `None` where no reply to this call is kept.
    cache: Option<CacheRule>,
}

/// Returns whether the call can go.
pub fn run(args: Args) -> anyhow::Result<bool> {
    let (policy, unset) = policy::load_without_secrets(args.policy.path())?;
    let typed = args.typed(&policy)?;
    let secret =
        policy.server.secret.clone().filter(|_| !unset.iter().any(|key| key == "server.secret"));
    let made = || std::fs::read_to_string(policy.server.state_dir.join("secret")).ok();
    let secret = secret.or_else(|| made().filter(|_| policy.server.secret.is_none()));
    // Never a fixed key, with which anyone could test guesses against the hashes shown.
    let random = fastrand::u128(..).to_string();
    let keys = Keys::new(secret.as_deref().unwrap_or(&random).trim().as_bytes());

    let (matched, refusal) = match typed.matched(&policy, &keys) {
        Ok(Some(matched)) => {
            let refusal = policy::fits(&matched.call.budget_request).err();
            (Some(matched), refusal)
        }
        Ok(None) => (None, None),
        Err(refusal) => (None, Some(refusal)),
    };
    let matching = matched.as_ref().map(|matched| &*matched.call.provider);
    let refusal = refusal.or(proxy::vet_deferral(&typed.headers, matching, typed.body.len()).err());
    let mut warnings = Vec::new();
    let provider = matched.as_ref().map(|matched| &matched.call.provider.name);
    let accounts =
        format!("providers.{}", provider.map_or(String::new(), |name| format!("{name}.")));
    for key in unset.iter().filter(|key| key.starts_with(&accounts)) {
        warnings
            .push(format!("{key} needs a variable that is not set, so it matches no call here"));
    }
    if secret.is_none() && matched.as_ref().is_some_and(|matched| !matched.call.account.listed) {
        warnings.push("without the gateway's secret, a hash here differs from its own".into());
    }
    if policy.has_callers() && !args.names_caller(&typed) {
        warnings.push("the gateway wants a caller's name; give one with --caller".into());
    }
    for warning in &warnings {
        eprintln!("warning: {}", table::harmless(warning));
    }

    let mut facts = matched.as_ref().map_or(json!({ "provider": null }), Matched::json);
    facts["warnings"] = json!(warnings);
    facts["refusal"] = json!(refusal.as_ref().map(|Refusal { reason, detail, .. }| {
        json!({ "reason": reason.name(), "status": reason.status().as_u16(), "detail": detail })
    }));
    let ending = match (&refusal, &matched) {
        (Some(Refusal { reason, detail, .. }), _) => {
            let line =
                format!("Refused with {} ({}): {detail}", reason.status().as_u16(), reason.name());
            format!("{}\n", Cell::new(line).tone(Tone::Bad))
        }
        (None, None) => "No provider has this host, so the call passes untouched.\n".into(),
        (None, Some(_)) => String::new(),
    };
    table::print_if_read(match args.json {
        true => format!("{facts:#}\n"),
        false => matched.as_ref().map(Matched::text).unwrap_or_default() + &ending,
    })?;
    Ok(refusal.is_none())
}

impl Args {
    /// No error quotes the URL or a header, which may hold a key.
    fn typed(&self, policy: &Policy) -> anyhow::Result<Typed> {
        let method = self.method.to_uppercase().parse().context("give a method, then a URL")?;
        let url = match self.url.trim() {
            url if url.starts_with('/')
                || url.split(['?', '#']).next().unwrap_or(url).contains("://") =>
            {
                url.parse::<Uri>()
            }
            url => format!("https://{url}").parse(),
        };
        let url = url.context("the URL is not valid")?;
        let web = matches!(url.scheme_str(), None | Some("http" | "https"));
        anyhow::ensure!(web, "the URL must start with http://, https:// or /");
        let mut headers = HeaderMap::new();
        for (number, line) in (1..).zip(&self.header) {
            let pair = line.split_once(':').and_then(|(name, value)| {
                Some((
                    name.trim().parse::<HeaderName>().ok()?,
                    value.trim().parse::<HeaderValue>().ok()?,
                ))
            });
            let (name, value) =
                pair.ok_or_else(|| anyhow!("header {number} is not `Name: value`"))?;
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
        Ok(Typed { method, url, headers, body: body.into(), caller })
    }

    fn names_caller(&self, typed: &Typed) -> bool {
        self.caller.is_some() || typed.headers.contains_key("egress-caller")
    }
}

impl Typed {
    fn matched(&self, policy: &Policy, keys: &Keys) -> Result<Option<Matched>, Refusal> {
        let Typed { method, url, headers, caller, .. } = self;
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
        let wishes = Wishes::of(headers)?;
        let priority = wishes.priority.unwrap_or(caller.priority).min(caller.top_priority);
        let (origin, path, query) = (&origin, path.as_str(), url.query());
        let routed =
            provider.route(Request { method, origin, path, query, headers, caller, priority });
        let fields = proxy::body_fields(routed.body_fields(), headers, [&self.body])?;
        let call = routed.call(&RequestBody { size: self.body.len() as u64, fields }, keys)?;
        let allowed = caller.max_wait.unwrap_or(provider.max_wait);
        Ok(Some(Matched {
            max_wait: allowed.min(wishes.max_wait.unwrap_or(allowed)),
            cache: call
                .cache_rule()
                .filter(|_| [Method::GET, Method::HEAD].contains(method))
                .cloned(),
            call,
        }))
    }
}

impl Matched {
    fn json(&self) -> Value {
        let Matched { call, max_wait, cache } = self;
        let limits = call.budget_request.claims.iter().map(|claim| {
            let mut limit = sheet::limit_json(&claim.limit);
            limit["scope"] = json!(claim.key.scope);
            limit["cost"] = json!(claim.cost.as_f64());
            limit["available"] = json!(claim.ceiling().as_f64());
            limit
        });
        let seconds = |span: Option<Duration>| span.map(|span| span.as_secs_f64());
        json!({
            "provider": call.provider.name,
            "account": call.account.text,
            "caller": call.budget_request.caller,
            "priority": call.budget_request.priority.name(),
            "route": call.route.as_ref().map(|route| &route.name),
            "pattern": call.route.as_ref().map(|route| &route.template),
            "max_wait_seconds": max_wait.as_secs_f64(),
            "idempotent": call.idempotent,
            "limits": limits.collect::<Value>(),
            "cache": cache.as_ref().map(|rule| json!({
                "ttl_seconds": seconds(rule.ttl),
                "revalidate": rule.revalidate,
                "stale_when_limited_seconds": seconds(rule.stale_when_limited),
            })),
        })
    }

    fn text(&self) -> String {
        let Matched { call, max_wait, cache } = self;
        let route = call.route.as_ref().map(|route| format!("{} ({})", route.name, route.template));
        let (caller, priority) = (&call.budget_request.caller, call.budget_request.priority.name());
        let mut facts = Table::plain();
        for (name, value) in [
            ("Provider", call.provider.name.to_string()),
            ("Account", call.account.text.to_string()),
            ("Route", route.unwrap_or("none".into())),
            ("Caller", format!("{caller}, at {priority} priority")),
            ("May wait", table::duration(*max_wait)),
            ("Idempotent", if call.idempotent { "yes" } else { "no" }.into()),
            ("Cache", cache.as_ref().map_or("not kept".into(), cache_text)),
        ] {
            facts.row([Cell::new(name).tone(Tone::Strong), Cell::new(value)]);
        }
        if call.budget_request.claims.is_empty() {
            return format!("{facts}\nNo limit counts this call.\n");
        }
        let mut limits = Table::new(["LIMIT", "COST", "OF", "CALLER MAY USE", "SCOPE"]);
        for claim in &call.budget_request.claims {
            let unenforced = if claim.limit.enforce { "" } else { " (not enforced)" };
            limits.row([
                Cell::new(&claim.limit.name),
                Cell::number(table::amount(claim.cost.as_f64())),
                Cell::new(sheet::allowance(&claim.limit) + unenforced),
                Cell::number(table::amount(claim.ceiling().as_f64())),
                Cell::new(sheet::scope(&claim.key.scope)),
            ]);
        }
        format!("{facts}\n{limits}")
    }
}

fn cache_text(rule: &CacheRule) -> String {
    let kept = match rule.ttl {
        _ if rule.revalidate => "kept, and revalidated on every call".into(),
        Some(ttl) => format!("kept as the reply says, else for {}", table::duration(ttl)),
        None => "kept as the reply says".into(),
    };
    match rule.stale_when_limited {
        Some(span) => {
            format!("{kept}; up to {} stale in place of a refusal", table::duration(span))
        }
        None => kept,
    }
}
