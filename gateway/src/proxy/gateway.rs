use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use outpace_admission::Admission;
use tokio_util::sync::CancellationToken;

use outpace_clock::Clock;
use outpace_core::budget::Meter;
use outpace_core::model::{Limit, Scope, SecretKeys, Time};
use outpace_core::policy::{Policy, Provider};
use outpace_store::{CurrentLimits, Learner, Store, StoreResult};
use outpace_usage::{History, Location};
use pingora::http::RequestHeader;

use super::breakers::Breakers;
use super::credentials::Tokens;
use super::login::WrongLogins;
use super::request_body::BufferPool;
use super::retries::RetryBudgets;
use crate::cache::Caches;
use crate::dial::Dialer;
use crate::telemetry::{AccessLog, CallRecord, Metrics, NewAccounts, Tracer, UnmatchedHosts, ids};

/// All that calls share.
pub struct Gateway {
    policy: ArcSwap<Policy>,
    pub clock: Clock,
    pub keys: SecretKeys,
    pub admission: Arc<Admission>,
    pub cache: Caches,
    pub dialer: Dialer,
    pub metrics: Metrics,
    pub access_log: Option<AccessLog>,
    pub history: Option<History>,
    pub tracer: Option<Tracer>,
    pub unmatched: UnmatchedHosts,
    pub new_accounts: NewAccounts,
    pub buffers: BufferPool,
    pub breakers: Breakers,
    pub(super) retries: RetryBudgets,
    pub(super) tokens: Tokens,
    pub(super) wrong_logins: WrongLogins,
    closed: AtomicBool,
    pub successor: OnceLock<Successor>,
}

/// The process that has taken over, and now admits all calls.
pub struct Successor {
    pub socket: PathBuf,
    /// Is cancelled when this process can wait no longer for its calls.
    pub given_up: CancellationToken,
}

impl Gateway {
    pub fn new(
        policy: Arc<Policy>,
        clock: Clock,
        keys: SecretKeys,
        store: Arc<dyn Store>,
        cache: Caches,
        dialer: Dialer,
        access_log: Option<AccessLog>,
    ) -> anyhow::Result<Arc<Gateway>> {
        store.set_policy(policy.summary(), limits_of(&policy));
        let start =
            |settings| History::start(Location::of(&policy.server)?, settings, clock.clone());
        let metrics = Metrics::new(policy.server.max_metric_lines)?;
        Ok(Arc::new(Gateway {
            tracer: Tracer::from_environment(metrics.dropped_spans.clone()),
            history: policy.server.history.map(start).transpose()?,
            cache,
            metrics,
            policy: ArcSwap::new(policy),
            admission: Admission::new(store, clock.clone()),
            clock,
            keys,
            dialer,
            access_log,
            unmatched: UnmatchedHosts::default(),
            new_accounts: NewAccounts::default(),
            buffers: BufferPool::default(),
            breakers: Breakers::default(),
            retries: RetryBudgets::default(),
            tokens: Tokens::default(),
            wrong_logins: WrongLogins::default(),
            closed: AtomicBool::new(false),
            successor: OnceLock::new(),
        }))
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub fn set_policy(&self, mut policy: Policy) {
        policy.succeed(&self.policy());
        self.cache.local.memory.resize(policy.server.cache_size);
        self.metrics.set_max_lines(policy.server.max_metric_lines);
        self.breakers.reload(&self.policy(), &policy);
        let policy = Arc::new(policy);
        self.admission.store().set_policy(policy.summary(), limits_of(&policy));
        self.policy.store(policy);
        self.admission.replan();
    }

    /// The limit of this name as it applies to `scope`, with the amount that has been learned for it.
    pub fn limit_for(&self, provider: &Provider, name: &str, scope: &Scope) -> Option<Arc<Limit>> {
        let (key, declared) = (provider.budget_key(name, scope), provider.limit_for(name, scope)?);
        Some(self.admission.store().learners().limit(&key, declared))
    }

    /// [`Store::meters`], with the names that people see in place of the stored ones.
    pub async fn meters(
        &self,
        provider: &Provider,
        limit: &str,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()> {
        let only: Option<Vec<_>> =
            only.map(|all| all.iter().map(|it| provider.stored_scope(it)).collect());
        let mut visit = |scope: &Scope, meter: &Meter| visit(&provider.shown_scope(scope), meter);
        self.admission
            .store()
            .meters(&provider.partition, &provider.stored_limit(limit), only.as_deref(), &mut visit)
            .await
    }

    /// The learners of one limit, by the scopes that people see.
    pub fn learners(&self, provider: &Provider, limit: &str) -> Vec<(Scope, Learner)> {
        let all = self
            .admission
            .store()
            .learners()
            .scopes(&provider.partition, &provider.stored_limit(limit));
        all.into_iter().map(|(scope, learner)| (provider.shown_scope(&scope), learner)).collect()
    }

    /// Refuses the calls that still wait, and any that come.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        if let Some(successor) = self.successor.get() {
            successor.given_up.cancel();
        }
        self.admission.replan();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// A new record for a call with this head. `is_deferred` is for one that comes from the store.
    pub fn call_began(&self, head: &RequestHeader, arrived: Time, is_deferred: bool) -> CallRecord {
        let parent = ids::parent_in(&head.headers);
        let from =
            is_deferred.then(|| ids::submitter_in(&head.headers)).flatten().or(parent.clone());
        let trace = self.tracer.as_ref().and_then(|tracer| tracer.sample(from, is_deferred));
        CallRecord {
            request_id: ids::request_id(&head.headers),
            trace_id: trace
                .as_ref()
                .map(|it| &it.context)
                .or(parent.as_ref())
                .map(|it| it.trace_id()),
            trace,
            ..CallRecord::new(head.method.clone(), arrived)
        }
    }

    /// Adds what `record` has used to the history, without counting it as a call.
    pub fn note_usage_only(&self, record: &CallRecord) {
        if let Some(history) = self.history.as_ref().filter(|_| record.all_used().next().is_some())
            && let Some((key, _)) = record.usage()
        {
            history.add(key, record.all_used().cloned());
        }
    }

    /// Counts the call in the metrics and the history, exports its spans, and logs it.
    pub fn call_ended(&self, record: &CallRecord) {
        self.metrics.call_ended(record);
        if let Some(history) = &self.history
            && let Some((key, amounts)) = record.usage()
        {
            history.add(key, amounts);
        }
        if let Some(tracer) = &self.tracer {
            tracer.call_ended(record, self.clock.read());
        }
        if let Some(log) = &self.access_log {
            log.record(record);
        }
        tracing::debug!(
            request_id = %record.request_id, method = %record.method, host = %record.host, provider = %record.provider,
            account = %record.account.text, route = %record.route,
            outcome = record.outcome.name(), status = record.status, "call"
        );
    }
}

fn limits_of(policy: &Arc<Policy>) -> CurrentLimits {
    let policy = policy.clone();
    CurrentLimits::new(move |key| policy.limit_of(key).cloned())
}
