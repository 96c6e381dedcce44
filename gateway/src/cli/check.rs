//! `outpace check`: validates a policy, and lists each limit with its source and review date.

use std::path::PathBuf;

use anyhow::anyhow;
use jiff::{ToSpan, civil::Date};
use outpace_core::policy::{self, LimitSummary, Policy, Provider, Server};
use outpace_store::redis::Address;
use serde_json::{Value, json};

use super::output::{self, Cell, STRONG, Table, WARNING, limit_json};
use super::policy_file::PolicyFile;
use crate::dial::root_bundle;
use crate::entry::{Authority, PortTls};

#[derive(clap::Args)]
pub struct Args {
    /// The policy; the same as --config
    file: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFile,
    /// Print the policy with its presets merged in; variables stay as written
    #[arg(long)]
    merged: bool,
    /// Check on a machine without the secrets: accept their unset variables, and read no certificates
    #[arg(long)]
    without_secrets: bool,
    /// Print the table of limits, or the mistake, as JSON
    #[arg(long, conflicts_with = "merged")]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let path = args.file.as_deref().unwrap_or(args.policy.path());
    let loaded = match args.without_secrets {
        true => policy::load_without_secrets(path).map(|(policy, _)| policy),
        false => policy::load(path),
    };
    if let (true, Err(error)) = (args.json, &loaded) {
        let error =
            json!({ "file": path.to_string_lossy(), "line": error.line, "cause": error.cause });
        output::try_print(format!("{:#}\n", json!({ "valid": false, "error": error })))?;
    }
    let policy = loaded?;
    let today = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).date();
    let mut warnings = policy.warnings.clone();
    warnings.extend(stale_reviews(&policy, today));
    if !args.without_secrets {
        let warning = |error| format!("the gateway would not start here: {error:#}");
        warnings.extend(unusable_files(&policy.server).map(warning));
    }
    output::print_warnings(&warnings);
    if args.merged {
        return output::print(policy::merged_text(path)?);
    }
    if args.json {
        return output::print_json(&json!({
            "valid": true,
            "revision": policy.revision,
            "warnings": warnings,
            "watched": policy.providers.iter().filter(|it| it.is_watched()).map(|it| &it.name).collect::<Vec<_>>(),
            "limits": sheet_json(&policy),
        }));
    }
    let limits: usize = policy.limit_owners().map(|provider| provider.limits.len()).sum();
    let (sheet, providers) = (sheet_text(&policy, today), policy.providers.len());
    let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (providers, limits) = (count(providers, "provider"), count(limits, "limit"));
    output::print(format!("{sheet}{} is valid: {providers}, {limits}\n", path.display()))
}

/// Checks the files and addresses that the gateway reads only when it starts.
fn unusable_files(server: &Server) -> impl Iterator<Item = anyhow::Error> {
    let folder = &server.state_dir;
    let errors = [
        server.upstream_ca.as_deref().and_then(|path| root_bundle(Some(path)).err()),
        server.tls.clone().and_then(|files| PortTls::load(files).err()),
        server.ca.as_ref().and_then(|ca| Authority::load(&ca.cert, &ca.key).err()),
        match &server.store {
            Some(store) => Address::new(store).err(),
            None => folder.is_file().then(|| anyhow!("state_dir {} is a file", folder.display())),
        },
    ];
    errors.into_iter().flatten()
}

fn stale_reviews(policy: &Policy, today: Date) -> impl Iterator<Item = String> {
    policy.providers.iter().filter(move |provider| is_stale(provider, today)).map(|provider| {
        let (name, date) = (&provider.name, provider.docs.reviewed.unwrap_or_default());
        format!(
            "the limits of {name} were reviewed on {date}, over a year ago; \
             compare them with the provider's, then set docs.reviewed"
        )
    })
}

fn sheet_text(policy: &Policy, today: Date) -> String {
    let sheets = policy.limit_owners().map(|provider| {
        if provider.is_shared() {
            return format!(
                "{}\n{}\n",
                Cell::new("Across providers").style(STRONG),
                limit_table(provider)
            );
        }
        let shared: Vec<_> = provider.shared_limits().map(|limit| limit.name.as_str()).collect();
        let shared = if shared.is_empty() {
            String::new()
        } else {
            format!("also under: {}\n", shared.join(", "))
        };
        let source = provider.docs.url.as_deref().map(|url| Cell::new(url).to_string());
        let reviewed = provider.docs.reviewed.map(|date| {
            Cell::new(format!("reviewed {date}"))
                .style_if(is_stale(provider, today), WARNING)
                .to_string()
        });
        let docs = [source, reviewed].into_iter().flatten().collect::<Vec<_>>().join(", ");
        let docs = if docs.is_empty() { docs } else { format!(" ({docs})") };
        let name = Cell::new(&provider.name).style(STRONG);
        let breaker = provider.breaker.as_ref().map(output::breaker_text);
        let breaker = breaker.map(|text| format!("breaker: {text}\n")).unwrap_or_default();
        let mode =
            provider.is_watched().then(|| Cell::new(output::ONLY_WATCHED).style(WARNING).line());
        let mode = mode.unwrap_or_default();
        format!("{name}{docs}\n{mode}{}{shared}{breaker}\n", limit_table(provider))
    });
    sheets.collect()
}

fn sheet_json(policy: &Policy) -> Value {
    let entries = policy.limit_owners().flat_map(|provider| {
        provider.limit_summaries().map(move |entry| {
            let variants = entry.variants.iter().map(|(scope, limit)| {
                let mut variant = limit_json(limit);
                variant["scope"] = json!(scope);
                variant
            });
            let mut row = limit_json(&entry.limit);
            row["overrides"] = variants.collect();
            row["provider"] = json!(provider.name);
            row["by"] = json!(entry.by);
            row["routes"] = json!((!entry.counts_unrouted).then_some(&entry.routes));
            row["except_routes"] = json!(entry.counts_unrouted.then_some(&entry.routes));
            row["only"] = json!(entry.only);
            row["source"] = json!(provider.docs.url);
            row["reviewed"] = json!(provider.docs.reviewed);
            row
        })
    });
    entries.collect()
}

/// Each override and each account's plan has a row of its own, under its limit's.
fn limit_table(provider: &Provider) -> String {
    if provider.limits.is_empty() {
        return "no limits\n".into();
    }
    let mut rows = Vec::new();
    for entry in provider.limit_summaries() {
        let by = if entry.by.is_empty() {
            if provider.is_shared() { "all" } else { "provider" }.into()
        } else {
            entry.by.join(", ")
        };
        rows.push((entry.limit.clone(), by, routes(&entry)));
        for (scope, limit) in &entry.variants {
            rows.push((limit.clone(), scope.to_string(), routes(&entry)));
        }
    }
    Table::of(&rows)
        .text("LIMIT", |(limit, ..)| &limit.name)
        .number("AMOUNT", |(limit, ..)| output::amount_under(limit, limit.capacity.as_f64()))
        .text("UNIT", |(limit, ..)| limit.unit.name())
        .text("WINDOW", |(limit, ..)| output::window_text(limit))
        .text("RESET", |(limit, ..)| output::reset_text(limit))
        .text("SCOPE", |(_, scope, _)| scope)
        .text("ROUTES", |(.., routes)| routes)
        .text("ORIGIN", |(limit, ..)| limit.origin.name())
        .text("WHOSE", |(limit, ..)| {
            let whose = if limit.own_budget { "ours" } else { "provider's" };
            format!("{whose}{}", if limit.enforce { "" } else { ", not enforced" })
        })
        .render()
}

fn routes(entry: &LimitSummary) -> String {
    let names = entry.routes.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    let routes = match (entry.counts_unrouted, entry.routes.is_empty()) {
        (true, true) => "all".into(),
        (true, false) => format!("all but {names}"),
        (false, true) => "none".into(),
        (false, false) => names,
    };
    entry.only.iter().fold(routes, |text, (name, values)| {
        format!("{text}, if {name} is {}", values.join(" or "))
    })
}

fn is_stale(provider: &Provider, today: Date) -> bool {
    provider.docs.reviewed.is_some_and(|date| date.saturating_add(1.year()) < today)
}
