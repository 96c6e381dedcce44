//! One node's learning of one limit in one scope.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::estimator::{Control, Estimator};
use super::learned::{Learned, limit_with};
use super::slow_start::SlowStart;
use super::statement::Statement;
use super::tally::{Tally, Ticket};
use super::watched::Replies;
use crate::model::{Limit, Method, Name, Time};

/// Past this many, the paths must hold names that are not known to be ids, and no more start slowly.
const MAX_ENDPOINTS: usize = 256;
/// What is in use is stored again this often, so that it does not reach [`Learned::MAX_AGE`].
const RENEW_AFTER: Duration = Duration::from_secs(86_400);

/// Methods that return `true` have changed [`ScopeLearner::learned`], which is then to be stored.
#[derive(Default)]
pub struct ScopeLearner {
    learned: Learned,
    /// What `learned` makes of the policy's limit.
    limit: Option<Arc<Limit>>,
    pub last_used: Time,
    start: SlowStart,
    /// Once the provider has named a pool, each new endpoint starts slowly too.
    endpoint_starts: HashMap<Name, SlowStart>,
    doubts: u32,
    tally: Option<Box<Tally>>,
    replies: Replies,
}

impl ScopeLearner {
    pub fn learned(&self) -> &Learned {
        &self.learned
    }

    /// Takes what was stored, or what another node has learned, unless this node knows better.
    pub fn replace(&mut self, learned: Learned) -> bool {
        if learned.at < self.learned.at || learned == self.learned {
            return false;
        }
        if learned.is_empty() {
            (self.start, self.endpoint_starts) = Default::default();
        }
        self.last_used = self.last_used.max(learned.at);
        (self.learned, self.limit) = (learned, None);
        true
    }

    pub fn forget(&mut self, now: Time) -> bool {
        let at = self.next_version(now);
        !self.learned.is_empty() && self.replace(Learned { at, ..Learned::default() })
    }

    /// The limit that applies. `declared` is the policy's.
    pub fn limit(&mut self, declared: &Arc<Limit>) -> Arc<Limit> {
        let auto = |limit: &Limit| limit.auto.as_ref().map(Arc::as_ptr);
        match &self.limit {
            Some(limit) if auto(limit) == auto(declared) => limit.clone(),
            _ if self.learned.is_empty() => declared.clone(),
            _ => self.limit.insert(Arc::new(limit_with(declared, &self.learned))).clone(),
        }
    }

    /// The pool that the endpoint's calls are expected to fall in, unless that is the limit's own.
    pub fn pool_of(&self, endpoint: &str) -> Option<&Name> {
        self.learned.pools.as_ref()?.of(endpoint)
    }

    /// The slow start that a call to `endpoint` is part of, if there is one. `limit` is the one that
    /// applies in this scope.
    pub fn slow_start(&mut self, limit: &Limit, endpoint: &Name) -> Option<&mut SlowStart> {
        let start = if self.learned.pools.is_some() {
            if self.endpoint_starts.len() >= MAX_ENDPOINTS
                && !self.endpoint_starts.contains_key(endpoint)
            {
                return None;
            }
            self.endpoint_starts.entry(endpoint.clone()).or_default()
        } else if limit.is_open() && !is_inferred(limit) {
            &mut self.start
        } else {
            return None;
        };
        Some(start).filter(|start| !start.is_over())
    }

    /// A call has left the slow start. With `statement`, it had a reply from the expected pool.
    pub fn leave_slow_start(
        &mut self,
        limit: &Limit,
        endpoint: &Name,
        statement: Option<&Statement>,
        now: Time,
    ) {
        let has_pools = self.learned.pools.is_some();
        let Some(statement) = statement else {
            return self.slow_start(limit, endpoint).into_iter().for_each(SlowStart::leave);
        };
        // A limit that the policy declares is expected to be stated sooner or later. Any other is not.
        let is_awaited =
            limit.amount_sources().is_some() && statement.amount.is_none() && !has_pools;
        if let Some(start) = self.slow_start(limit, endpoint) {
            start.leave();
            if is_awaited { start.double(now) } else { start.finish() }
        }
    }

    pub fn note_pool(&mut self, endpoint: &str, statement: &Statement, now: Time) -> bool {
        statement.pool.is_some()
            && self.learned.pools.get_or_insert_default().note(endpoint, statement)
            && self.changed(now)
    }

    /// `admitted` is when the statement's call was. One from before the last change may be out of date.
    pub fn note_statement(&mut self, statement: &Statement, admitted: Time, now: Time) -> bool {
        let known = self.learned.stated;
        if !statement.states_anything()
            || (known.amount.is_some()
                && (admitted..=now).contains(&(self.learned.at - Duration::from_micros(1))))
        {
            return false;
        }
        self.learned.stated = known.after(statement, &mut self.doubts);
        (self.learned.stated != known || now >= self.learned.at + RENEW_AFTER) && self.changed(now)
    }

    /// Counts a call for the estimator. See [`Tally::admit`] for `used`, and [`Tally::fill`] for `fills`.
    pub fn admit(&mut self, (used, fills): (f64, bool), nodes: f64, now: Time) -> (Ticket, bool) {
        let tally = self.tally.get_or_insert_default();
        let Some(estimator) = &mut self.learned.estimator else {
            self.replies.follow(Time::ZERO, nodes);
            return (tally.admit(&Estimator::default(), used, nodes, now), false);
        };
        self.replies.follow(estimator.last_episode, nodes);
        let ticket = tally.admit(estimator, used, nodes, now);
        let has_held = fills && estimator.is_searching(now) && tally.fill(estimator, nodes, now);
        if has_held {
            estimator.hold(now);
        }
        (ticket, (has_held || now >= self.learned.at + RENEW_AFTER) && self.changed(now))
    }

    pub fn accept(&mut self, ticket: Ticket) {
        self.replies.accept();
        self.tally.get_or_insert_default().accept(ticket);
    }

    /// Returns whether an episode has begun. See [`Tally::throttle`].
    pub fn throttle(&mut self, ticket: Ticket, resumes: Time, now: Time) -> bool {
        let begins_episode = self.tally.get_or_insert_default().throttle(ticket, resumes, now);
        self.replies.throttle(begins_episode);
        begins_episode
    }

    pub fn end_call(&mut self, was_sent: bool) {
        self.tally.get_or_insert_default().end(was_sent);
    }

    /// Without `is_enforced`, calls were not held to what had been inferred.
    pub fn close_episode(&mut self, is_enforced: bool, now: Time) -> bool {
        let mut estimator = self.learned.estimator.clone().unwrap_or_default();
        let Some(episode) = self.tally.as_mut().and_then(|tally| tally.close(&estimator)) else {
            return false;
        };
        match is_enforced {
            true => estimator.note(&episode, now),
            false => estimator.note_watched(&self.replies.close(&episode), now),
        }
        self.learned.estimator = Some(estimator);
        self.changed(now)
    }

    pub fn control(&self) -> Control {
        self.learned.estimator.as_ref().map_or(Control::None, |estimator| estimator.control)
    }

    fn changed(&mut self, now: Time) -> bool {
        (self.learned.at, self.limit) = (self.next_version(now), None);
        true
    }

    fn next_version(&self, now: Time) -> Time {
        now.max(self.learned.at + Duration::from_micros(1))
    }
}

fn is_inferred(limit: &Limit) -> bool {
    limit.auto.as_ref().is_some_and(|auto| matches!(auto.method, Method::Throttles))
}
