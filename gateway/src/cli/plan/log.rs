//! Reads an access log back into calls, matched against the policy to be tried.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use smallvec::SmallVec;

use crate::telemetry::AccessLine;
use outpace_core::model::{Amount, Name, Priority, Reason, Time, Unit};
use outpace_core::policy::{Call, DAY, Described, Policy};

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_CALLS: usize = 10_000_000;
const MAX_DAYS: u32 = 92;
/// The refusals that other limits might have spared a call.
const BY_LIMITS: [Reason; 5] =
    [Reason::Limit, Reason::Deadline, Reason::QueueFull, Reason::CostTooHigh, Reason::Denied];

#[derive(Default)]
pub struct Log {
    /// In order of arrival.
    pub calls: Vec<Logged>,
    pub kinds: Vec<CallKind>,
    /// The calls that no limit had a say in, by outcome.
    pub left_out: BTreeMap<Name, u64>,
    pub warnings: Vec<String>,
    places: HashMap<Described, usize>,
}

/// What calls of one route, account, caller and priority share.
pub struct CallKind {
    pub call: Call,
    pub max_wait: Duration,
}

pub struct Logged {
    /// Its place in [`Log::kinds`].
    pub kind: usize,
    pub arrived: Time,
    pub waited: Duration,
    pub refused: bool,
    pub attempts: u32,
    /// Of each attempt. For a call that was never sent, the mean of its route.
    pub duration: Duration,
    pub max_wait: Duration,
    /// For each claim: on admission, and as settled.
    pub costs: SmallVec<[(Amount, Amount); 2]>,
}

impl Log {
    pub fn read(file: &Path, policy: &Policy) -> anyhow::Result<Log> {
        let name = file.display();
        let mut input: Box<dyn BufRead> = match file.to_str() {
            Some("-") => Box::new(io::stdin().lock()),
            _ => Box::new(BufReader::new(
                File::open(file).with_context(|| format!("cannot read {name}"))?,
            )),
        };
        let (mut log, mut text) = (Log::default(), String::new());
        for number in 1_u64.. {
            text.clear();
            let place = || format!("{name}:{number}");
            let size = input.by_ref().take(MAX_LINE_BYTES).read_line(&mut text);
            let size = size.with_context(|| {
                format!("{}: a log must be plain text, not compressed", place())
            })?;
            if size == 0 {
                break;
            }
            ensure!((size as u64) < MAX_LINE_BYTES, "{}: the line is over 1 MiB", place());
            match parse(text.trim_start_matches('\u{feff}').trim()) {
                Ok(Some(line)) => log.add(line, policy).with_context(place)?,
                Ok(None) => {}
                Err(error) if !text.ends_with('\n') && is_cut_off(&error) => {
                    log.warnings
                        .push(format!("{}: the last line is cut off, and is left out", place()));
                }
                Err(error) => return Err(error.context(place())),
            }
        }
        log.calls.sort_by_key(|call| call.arrived);
        let (Some(first), Some(last)) = (log.calls.first(), log.calls.last()) else {
            bail!("{name} has no call that a provider's limits applied to");
        };
        ensure!(
            last.arrived - first.arrived <= DAY * MAX_DAYS,
            "{name} spans over {MAX_DAYS} days"
        );
        log.guess_durations();
        Ok(log)
    }

    fn add(&mut self, line: AccessLine, policy: &Policy) -> anyhow::Result<()> {
        let refused = BY_LIMITS.iter().any(|reason| reason.name() == line.outcome);
        let Some(estimate) = line.estimate.filter(|_| refused || line.attempts > 0) else {
            *self.left_out.entry(line.outcome).or_default() += 1;
            return Ok(());
        };
        ensure!(self.calls.len() < MAX_CALLS, "a replay takes at most 10 million calls");
        ensure!(line.attempts <= 1_000, "`attempts` is over 1,000");
        let mut values = line.values;
        values.entry("host".into()).or_insert(line.host);
        let unless =
            |name: Name, lacking: &[&str]| (!lacking.contains(&name.as_str())).then_some(name);
        let described = Described {
            provider: line.provider,
            route: unless(line.route, &[""]),
            account: unless(line.account, &["", "default", "anonymous"]),
            caller: unless(line.caller, &["", "anonymous"]),
            priority: Some(Priority::named(&line.priority).context("`priority` is unknown")?),
            values,
        };
        let kind = self.kind(described, policy)?;
        let CallKind { call, max_wait } = &self.kinds[kind];
        let attempts = line.attempts.max(1);
        let costs = call.budget_request.claims.iter().map(|claim| {
            let unit = claim.limit.unit.name();
            let estimate = estimate.get(unit).map_or(claim.cost, |cost| Amount::from_f64(*cost));
            let spent = line.spent.get(&claim.limit.name).filter(|_| line.cost.contains_key(unit));
            let spent = spent.or(line.cost.get(unit)).filter(|_| claim.limit.unit != Unit::Seconds);
            let each = spent.map(|spent| Amount::from_f64(spent / f64::from(attempts)));
            (estimate, each.filter(|_| claim.limit.window().is_some()).unwrap_or(estimate))
        });
        let wish = line.max_wait_seconds.map(|wish| wish.min(max_wait.as_secs_f64()));
        self.calls.push(Logged {
            kind,
            arrived: line.time.into(),
            waited: span(line.wait_seconds, "wait_seconds")?,
            refused,
            attempts: line.attempts,
            duration: span(line.upstream_seconds, "upstream_seconds")? / attempts,
            max_wait: wish.map_or(Ok(*max_wait), |wish| span(wish, "max_wait_seconds"))?,
            costs: costs.collect(),
        });
        Ok(())
    }

    fn kind(&mut self, described: Described, policy: &Policy) -> anyhow::Result<usize> {
        if let Some(place) = self.places.get(&described) {
            return Ok(*place);
        }
        let (call, caller) = policy.describe(&described)?;
        let max_wait = caller.max_wait.unwrap_or(call.provider.max_wait);
        self.places.insert(described, self.kinds.len());
        self.kinds.push(CallKind { call, max_wait });
        Ok(self.kinds.len() - 1)
    }

    fn guess_durations(&mut self) {
        let route = |logged: &Logged| {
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

/// `None` for an empty line, or one of the gateway's other log, which may share the stream.
fn parse(text: &str) -> anyhow::Result<Option<AccessLine>> {
    #[derive(serde::Deserialize)]
    struct Head {
        version: Option<serde_json::Value>,
        level: Option<Name>,
    }
    if text.is_empty() {
        return Ok(None);
    }
    let foreign = "not a line of an access log";
    let Head { version, level } = serde_json::from_str(text).context(foreign)?;
    match version {
        _ if level.is_some() => Ok(None),
        Some(version) if version != AccessLine::VERSION => {
            bail!("the line is of version {version}; this release reads {}", AccessLine::VERSION)
        }
        _ => serde_json::from_str(text).map(Some).context(foreign),
    }
}

fn is_cut_off(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(serde_json::Error::is_eof)
}

fn span(seconds: f64, field: &str) -> anyhow::Result<Duration> {
    let span = Duration::try_from_secs_f64(seconds).ok().filter(|span| *span <= DAY * MAX_DAYS);
    span.ok_or_else(|| anyhow!("`{field}` is out of range"))
}
