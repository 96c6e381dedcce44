//! Applies a provider's throttle rules to a reply.

use std::time::Duration;

use http::StatusCode;
use http::header::RETRY_AFTER;

use super::retry_after::RetryAfter;
use super::times::{LONGEST_WAIT, date_of, stated_time};
use crate::model::{
    Claim, ClockReading, Hint, JsonPath, Kind, Name, Outcome, Reply, Rule, Source, Throttling,
    Unreadable, WaitSource,
};

const GRPC_RESOURCE_EXHAUSTED: &str = "8";
/// A wait in milliseconds. Anything else in it means that the call must not be retried.
const GRPC_PUSHBACK: &str = "grpc-retry-pushback-ms";

/// A provider's throttle rules, as they apply to one call.
#[derive(Clone, Copy)]
pub struct ThrottleDetector<'a> {
    pub throttling: &'a Throttling,
    pub route: Option<&'a str>,
    pub claims: &'a [Claim],
}

/// A reply that is a throttle, and the pause that it calls for.
#[derive(Clone, Debug, PartialEq)]
pub struct DetectedThrottle {
    pub rule: Option<Name>,
    /// The names of the scope to pause.
    pub pause: Vec<Name>,
    pub scope_declared: bool,
    pub exhausted: bool,
    pub hint: Hint,
    /// The wait that the reply itself stated, if any.
    pub stated: Option<Duration>,
    /// The least that the pause lasts. The backoff may make it longer.
    pub wait: Duration,
    /// The pause lasts until an operator resumes the scope.
    pub hold: bool,
    /// The reply asks that the call is not sent again.
    pub forbids_retry: bool,
}

impl<'a> ThrottleDetector<'a> {
    /// The JSON fields that the rules need before they can decide, given the status and headers of
    /// `reply`. Empty if those decide alone.
    pub fn body_fields(&self, reply: Reply<'_>) -> Vec<&'a JsonPath> {
        let mut fields = Vec::new();
        for rule in self.rules_for(reply.status) {
            let mut on_head = rule.conditions.iter().filter(|on| on.source.json_path().is_none());
            if !on_head.all(|condition| condition.holds(reply)) {
                continue;
            }
            let known = fields.len();
            fields.extend(rule.conditions.iter().filter_map(|on| on.source.json_path()));
            let decided_by_head = fields.len() == known;
            fields.extend(
                rule.wait.iter().flat_map(WaitSource::sources).filter_map(Source::json_path),
            );
            if decided_by_head {
                break;
            }
        }
        fields
    }

    /// Returns `None` if the reply is no throttle.
    pub fn detect(&self, reply: Reply<'_>, now: ClockReading) -> Option<DetectedThrottle> {
        let matches = |rule: &&Rule| rule.conditions.iter().all(|condition| condition.holds(reply));
        let rule = self.rules_for(reply.status).find(matches);
        let outcome = rule.map_or_else(|| default_outcome(reply), |rule| rule.outcome);
        if outcome == Outcome::Ignore {
            return None;
        }
        let header = RetryAfter::of(reply.headers, now.time);
        let sources = rule.map_or(&[][..], |rule| &rule.wait);
        let from_rule =
            sources.iter().find_map(|source| self.wait_from(source, reply, header, now));
        let pushback = reply
            .headers
            .get(GRPC_PUSHBACK)
            .map(|it| it.to_str().ok()?.parse().ok().map(Duration::from_millis));
        let from_rule = from_rule
            .or(pushback.flatten().filter(|it| *it <= LONGEST_WAIT).map(|wait| (wait, true)));
        let longest = rule.and_then(|rule| rule.max_pause).unwrap_or(Duration::MAX);
        let from_reply = from_rule.filter(|(_, from_reply)| *from_reply).map(|(wait, _)| wait);
        let from_rule = from_rule.map(|(wait, _)| wait);
        let least = match outcome {
            Outcome::Exhausted { probe } if from_rule.is_none() => Some(probe),
            _ => (header.hint == Hint::OutOfRange).then_some(self.throttling.backoff.max),
        };
        let scope = rule.and_then(|rule| rule.pause.as_ref());
        let holds = self.throttling.unreadable == Unreadable::Hold;
        Some(DetectedThrottle {
            rule: rule.map(|rule| rule.name.clone()),
            pause: scope.unwrap_or(&self.throttling.pause).clone(),
            scope_declared: scope.is_some() || self.throttling.pause_declared,
            exhausted: matches!(outcome, Outcome::Exhausted { .. }),
            hint: header.hint,
            stated: header.wait.max(from_reply),
            wait: header.wait.max(from_rule).max(least).unwrap_or_default().min(longest),
            forbids_retry: pushback == Some(None),
            hold: holds && header.hint.is_unreadable() && from_reply.is_none(),
        })
    }

    fn rules_for(&self, status: StatusCode) -> impl Iterator<Item = &'a Rule> {
        let route = self.route;
        self.throttling.rules.iter().filter(move |rule| {
            let Rule { statuses, routes, .. } = rule;
            (statuses.is_empty() || statuses.iter().any(|range| range.contains(&status.as_u16())))
                && (routes.is_empty() || routes.iter().any(|name| Some(name.as_str()) == route))
        })
    }

    /// Returns the wait, and whether it came from the reply and not from the policy.
    fn wait_from(
        &self,
        source: &WaitSource,
        reply: Reply<'_>,
        header: RetryAfter,
        now: ClockReading,
    ) -> Option<(Duration, bool)> {
        match source {
            WaitSource::Reply(source, format) => {
                let sent = date_of(reply.headers).unwrap_or(now.time);
                Some((stated_time(source, *format, reply, sent)?.wait(sent), true))
            }
            WaitSource::Refill { needed, left, each_second } => {
                let left = left.as_ref().map_or(Some(0.0), |left| left.number(reply))?;
                let seconds =
                    (needed.number(reply)? - left).max(0.0) / each_second.number(reply)?;
                Some((
                    Duration::try_from_secs_f64(seconds).ok().filter(|it| *it <= LONGEST_WAIT)?,
                    true,
                ))
            }
            WaitSource::Reset(name) => {
                let limit = &self.claims.iter().find(|claim| claim.limit.name == *name)?.limit;
                match limit.kind {
                    Kind::Quota(_) => Some((limit.end_of(now) - now.time, false)),
                    _ => Some((limit.window()?, false)),
                }
            }
            WaitSource::Fixed(wait) => header.wait.is_none().then_some((*wait, false)),
        }
    }
}

fn default_outcome(reply: Reply<'_>) -> Outcome {
    let is_throttle = reply.status == StatusCode::TOO_MANY_REQUESTS
        || reply.status == StatusCode::SERVICE_UNAVAILABLE
            && reply.headers.contains_key(RETRY_AFTER)
        || is_grpc_throttle(reply);
    if is_throttle { Outcome::Throttled } else { Outcome::Ignore }
}

/// gRPC's libraries give the same status to one message that is too large.
fn is_grpc_throttle(reply: Reply<'_>) -> bool {
    let text = |name| reply.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let is_too_large = || {
        let message = text("grpc-message").replace("%20", " ");
        ["larger than max", "exceeds maximum size"].iter().any(|words| message.contains(words))
    };
    text("grpc-status") == GRPC_RESOURCE_EXHAUSTED && !is_too_large()
}
