//! Reads an access log back into calls, each matched against the policy that is to be tried.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use outpace_core::model::{Amount, AmountOrigin, Name, Priority, Reason, Time, Unit};
use outpace_core::policy::{Call, CallDescription, DAY, Policy};
use smallvec::SmallVec;

use crate::telemetry::AccessLine;

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_CALLS: usize = 10_000_000;
const MAX_DAYS: u32 = 92;
/// The refusals that depend on the limits, so that another policy might have let the call through.
const REFUSALS_BY_LIMITS: [Reason; 5] =
    [Reason::Limit, Reason::Deadline, Reason::QueueFull, Reason::CostTooHigh, Reason::Denied];

#[derive(Default)]
pub struct ImportedLog {
    /// In order of arrival.
    pub calls: Vec<ImportedCall>,
    pub kinds: Vec<CallKind>,
    /// Counts, by outcome, of the calls that no limit decided, such as cache hits. They are not
    /// replayed.
    pub left_out: BTreeMap<Name, u64>,
    pub warnings: Vec<String>,
    /// A warning says that some calls may have escaped a limit of the policy.
    pub may_miss_limits: bool,
    /// By provider, the routes that any line names.
    routes: BTreeMap<Name, BTreeSet<Name>>,
    /// By provider, the limits that had calls but no amount.
    open_limits: BTreeMap<Name, BTreeSet<Name>>,
    /// By provider, the limits that had calls and only an assumed amount.
    assumed_limits: BTreeMap<Name, BTreeSet<Name>>,
    kind_indexes: HashMap<CallDescription, usize>,
}

/// What calls of one route, account, caller and priority share.
pub struct CallKind {
    pub call: Call,
    pub max_wait: Duration,
}

pub struct ImportedCall {
    /// An index into [`ImportedLog::kinds`].
    pub kind: usize,
    pub arrived: Time,
    pub waited: Duration,
    pub refused: bool,
    pub attempts: u32,
    /// How long each attempt took. A call that was never sent gets the mean of its route.
    pub duration: Duration,
    pub max_wait: Duration,
    /// For each claim: the estimate on admission, and the final cost of one attempt.
    pub costs: SmallVec<[(Amount, Amount); 2]>,
}

impl ImportedLog {
    /// `name` is what errors and warnings call the input.
    pub fn read(name: &str, mut input: impl BufRead, policy: &Policy) -> anyhow::Result<Self> {
        let (mut log, mut text) = (ImportedLog::default(), String::new());
        for number in 1_u64.. {
            text.clear();
            let location = || format!("{name}:{number}");
            let size = input.by_ref().take(MAX_LINE_BYTES).read_line(&mut text);
            let size = size.with_context(|| {
                format!("{}: a log must be plain text, not compressed", location())
            })?;
            if size == 0 {
                break;
            }
            ensure!((size as u64) < MAX_LINE_BYTES, "{}: the line is over 1 MiB", location());
            match parse(text.trim_start_matches('\u{feff}').trim()) {
                Ok(Some(line)) => log.add(line, policy).with_context(location)?,
                Ok(None) => {}
                Err(error) if !text.ends_with('\n') && is_cut_off(&error) => {
                    let warning =
                        format!("{}: the last line is cut off, and is left out", location());
                    log.warnings.push(warning);
                }
                Err(error) => return Err(error.context(location())),
            }
        }
        log.calls.sort_by_key(|call| call.arrived);
        let (Some(first), Some(last)) = (log.calls.first(), log.calls.last()) else {
            bail!("{name} has no call that a provider's limits applied to");
        };
        let span = last.arrived - first.arrived;
        ensure!(span <= DAY * MAX_DAYS, "{name} spans over {MAX_DAYS} days");
        log.fill_in_durations();
        log.warn_of_missed_limits(policy);
        Ok(log)
    }

    fn add(&mut self, line: AccessLine, policy: &Policy) -> anyhow::Result<()> {
        if policy.provider(&line.provider).is_some() {
            self.routes.entry(line.provider.clone()).or_default().insert(line.route.clone());
        }
        let refused = REFUSALS_BY_LIMITS.iter().any(|reason| reason.name() == line.outcome);
        let Some(estimate) = line.estimate.filter(|_| refused || line.attempts > 0) else {
            *self.left_out.entry(line.outcome).or_default() += 1;
            return Ok(());
        };
        ensure!(self.calls.len() < MAX_CALLS, "a replay takes at most 10 million calls");
        ensure!(line.attempts <= 1_000, "`attempts` is over 1,000");
        let mut values = line.values;
        values.entry("host".into()).or_insert(line.host);
        let real_name = |name: Name, placeholders: &[&str]| {
            (!placeholders.contains(&name.as_str())).then_some(name)
        };
        let described = CallDescription {
            provider: line.provider,
            route: real_name(line.route, &[""]),
            account: real_name(line.account, &["", "default", "anonymous"]),
            caller: real_name(line.caller, &["", "anonymous"]),
            priority: Some(Priority::named(&line.priority).context("`priority` is unknown")?),
            values,
        };
        let kind = self.kind_index(described, policy)?;
        let CallKind { call, max_wait } = &self.kinds[kind];
        let attempts = line.attempts.max(1);
        let costs = call.budget_request.claims.iter().map(|claim| {
            let logged = claim.limit.unit.cost_names().find(|name| estimate.contains_key(*name));
            let unit = logged.unwrap_or(claim.limit.unit.name());
            let estimate = estimate.get(unit).map_or(claim.cost, |cost| Amount::from_f64(*cost));
            let spent = line.spent.get(&claim.limit.name).filter(|_| line.cost.contains_key(unit));
            let spent = spent.or(line.cost.get(unit)).filter(|_| claim.limit.unit != Unit::Seconds);
            let each = spent.map(|spent| Amount::from_f64(spent / f64::from(attempts)));
            (estimate, each.filter(|_| claim.limit.window().is_some()).unwrap_or(estimate))
        });
        let requested =
            line.max_wait_seconds.map(|requested| requested.min(max_wait.as_secs_f64()));
        self.calls.push(ImportedCall {
            kind,
            arrived: line.time.into(),
            waited: checked_duration(line.wait_seconds, "wait_seconds")?,
            refused,
            attempts: line.attempts,
            duration: checked_duration(line.upstream_seconds, "upstream_seconds")? / attempts,
            max_wait: requested.map_or(Ok(*max_wait), |requested| {
                checked_duration(requested, "max_wait_seconds")
            })?,
            costs: costs.collect(),
        });
        Ok(())
    }

    fn kind_index(&mut self, described: CallDescription, policy: &Policy) -> anyhow::Result<usize> {
        if let Some(index) = self.kind_indexes.get(&described) {
            return Ok(*index);
        }
        let (mut call, caller) = policy.describe(&described)?;
        let has_amount = call.budget_request.claims.iter().any(|it| !it.limit.is_open());
        // No reply comes to give an open limit its amount, so its slow start would never end.
        Arc::make_mut(&mut call.budget_request).claims.retain(|claim| {
            let noted = match claim.limit.origin {
                // Beside a limit that has an amount, `learn` only stands by in case that is too high.
                AmountOrigin::Open if has_amount && claim.limit.is_added_and_open() => {
                    return false;
                }
                AmountOrigin::Open => &mut self.open_limits,
                AmountOrigin::Assumed => &mut self.assumed_limits,
                _ => return true,
            };
            noted.entry(described.provider.clone()).or_default().insert(claim.limit.name.clone());
            !claim.limit.is_open()
        });
        let max_wait = caller.max_wait.unwrap_or(call.provider.max_wait);
        self.kind_indexes.insert(described, self.kinds.len());
        self.kinds.push(CallKind { call, max_wait });
        Ok(self.kinds.len() - 1)
    }

    fn warn_of_missed_limits(&mut self, policy: &Policy) {
        let earlier = self.warnings.len();
        for provider in &policy.providers {
            let Some(logged) = self.routes.get(&provider.name) else { continue };
            let name = &provider.name;
            let unseen =
                provider.routes_counted_apart().into_iter().filter(|it| !logged.contains(*it));
            self.warnings.extend(listed(unseen).map(|routes| format!(
                "no logged call of {name} has the route {routes}. A log has no paths, so if a route is \
                 newer than the log, its calls are replayed without its limits and costs. Run with \
                 the route first, and replay that log"
            )));
            self.warnings.extend(listed(self.open_limits.get(name).into_iter().flatten()).map(|limits| format!(
                "the policy has no amount for {name}'s limit {limits}, and a replay learns none, so \
                 no call waits for it. Type an amount; `outpace suggest` prints those that were found"
            )));
            self.warnings.extend(listed(self.assumed_limits.get(name).into_iter().flatten()).map(|limits| format!(
                "{name}'s limit {limits} is replayed at its `start`, whatever the provider has stated"
            )));
        }
        self.may_miss_limits = self.warnings.len() > earlier;
    }

    fn fill_in_durations(&mut self) {
        let route = |logged: &ImportedCall| {
            let call = &self.kinds[logged.kind].call;
            (&call.provider.name, call.route.as_ref().map(|route| &route.name))
        };
        let mut sums: HashMap<_, (Duration, u32)> = HashMap::new();
        for sent in self.calls.iter().filter(|call| call.attempts > 0) {
            let (total, count) = sums.entry(route(sent)).or_default();
            (*total, *count) = (*total + sent.duration, *count + 1);
        }
        for unsent in self.calls.iter_mut().filter(|call| call.attempts == 0) {
            let mean = sums.get(&route(unsent)).map(|(total, count)| *total / *count);
            unsent.duration = mean.unwrap_or_default();
        }
    }
}

/// Returns `None` for an empty line, and for a line of the gateway's own log, which may be written
/// to the same stream.
fn parse(text: &str) -> anyhow::Result<Option<AccessLine>> {
    #[derive(serde::Deserialize)]
    struct LineKind {
        version: Option<serde_json::Value>,
        level: Option<Name>,
    }
    if text.is_empty() {
        return Ok(None);
    }
    let not_access_log = "not a line of an access log";
    let LineKind { version, level } = serde_json::from_str(text).context(not_access_log)?;
    match version {
        _ if level.is_some() => Ok(None),
        Some(version) if version != AccessLine::VERSION => {
            bail!("the line is of version {version}; this release reads {}", AccessLine::VERSION)
        }
        _ => serde_json::from_str(text).map(Some).context(not_access_log),
    }
}

/// As in "`a` or `b`". `None` without any.
fn listed<'a>(names: impl Iterator<Item = &'a Name>) -> Option<String> {
    names.map(|name| format!("`{name}`")).reduce(|all, one| all + " or " + &one)
}

fn is_cut_off(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(serde_json::Error::is_eof)
}

fn checked_duration(seconds: f64, field: &str) -> anyhow::Result<Duration> {
    let span = Duration::try_from_secs_f64(seconds).ok().filter(|span| *span <= DAY * MAX_DAYS);
    span.ok_or_else(|| anyhow!("`{field}` is out of range"))
}
