//! A request's way through the gateway, on Pingora's sessions and connectors:
//!
//! `target` (where it goes, for whom) → `exchange` (what the policy says) → `cached` → `fetch`
//! (wait, send, try again) → `settlement` (what the reply means) → `answer` (back to the caller).

mod answer;
mod cached;
mod deferral;
mod downstream;
mod exchange;
mod fetch;
mod grpc;
mod heads;
mod incident;
mod problem;
mod ratelimit;
mod request_body;
mod retries;
mod settlement;
mod site;
mod target;
mod upstream;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use pingora::protocols::http::{ReusableHttpStream, ServerSession};

pub use deferral::{Courier, Delivery, Ending, Loss, ask_of, deliver, vet_deferral};
pub use downstream::CALLER_TIMEOUT;
pub use exchange::{Wishes, body_fields};
pub use problem::{raw_refusal, refuse_unread};
pub use site::refuse_other_sites;
pub use target::{Credentials, Tunnel, base_url_of, destination, identify, provider_of};

use self::downstream::Downstream;
use self::exchange::Exchange;
use self::request_body::BufferPool;
use self::retries::RetryBudgets;
use self::target::Resolved;
use crate::deferred::{Deferred, Shelf};
use crate::dial::Dialer;
use crate::telemetry::{AccessLog, CallRecord, Metrics, Outcome};
use outpace_admission::{Admission, AdmitError, DetailedRefusal};
use outpace_cache::Cache;
use outpace_clock::Clock;
use outpace_core::model::{Keys, Reason, Refusal};
use outpace_core::policy::Policy;
use outpace_store::Store;

/// All that calls share.
pub struct Gateway {
    policy: ArcSwap<Policy>,
    pub clock: Clock,
    pub keys: Keys,
    pub admission: Arc<Admission>,
    pub cache: Cache,
    pub deferred: Deferred,
    pub dialer: Dialer,
    pub metrics: Metrics,
    pub access_log: Option<AccessLog>,
    buffers: BufferPool,
    retries: RetryBudgets,
    closed: AtomicBool,
}

/// Why a call did not end in a whole reply.
pub enum Failure {
    Refused(Box<DetailedRefusal>),
    /// The policy changed while the call waited, so it starts over.
    Replan,
    CallerLeft,
    /// The reply broke off after its head was passed on.
    Truncated,
}

impl Gateway {
    pub fn new(
        policy: Policy,
        clock: Clock,
        keys: Keys,
        store: Arc<dyn Store>,
        shelf: Arc<dyn Shelf>,
        dialer: Dialer,
        access_log: Option<AccessLog>,
    ) -> anyhow::Result<Arc<Gateway>> {
        Ok(Arc::new(Gateway {
            cache: Cache::new(policy.server.cache_size),
            policy: ArcSwap::from_pointee(policy),
            clock: clock.clone(),
            deferred: Deferred::new(shelf, store.clone(), &keys),
            keys,
            admission: Admission::new(store, clock),
            dialer,
            metrics: Metrics::new()?,
            access_log,
            buffers: BufferPool::default(),
            retries: RetryBudgets::default(),
            closed: AtomicBool::new(false),
        }))
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub fn set_policy(&self, policy: Policy) {
        self.cache.resize(policy.server.cache_size);
        self.admission.store().follow(policy.summary());
        self.policy.store(Arc::new(policy));
        self.admission.replan();
    }

    /// Refuses the calls that still wait, and any that come.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.admission.replan();
    }

    pub fn call_ended(&self, record: &CallRecord) {
        self.metrics.call_ended(record);
        if let Some(log) = &self.access_log {
            log.record(record);
        }
        tracing::debug!(
            method = %record.method,
            host = %record.host,
            provider = %record.provider,
            account = %record.account.text,
            route = %record.route,
            outcome = record.outcome.name(),
            status = record.status,
            "call"
        );
    }
}

/// Answers the request that `session` has read. Returns the connection if it can carry another.
pub async fn serve(
    gateway: &Arc<Gateway>,
    session: Box<ServerSession>,
    tunnel: Option<&Tunnel>,
) -> Option<ReusableHttpStream> {
    let method = session.req_header().method.clone();
    let mut record = CallRecord { arrived: gateway.clock.now(), method, ..CallRecord::default() };
    let mut downstream = Downstream::new(session, gateway.buffers.clone());
    let result = loop {
        match carry(gateway, &mut downstream, tunnel, &mut record).await {
            Err(Failure::Replan) => {}
            result => break result,
        }
    };
    let whole = matches!(result, Ok(()) | Err(Failure::Refused(_)));
    match result {
        Ok(()) | Err(Failure::Replan) => {}
        Err(Failure::Refused(refused)) => {
            record.outcome = Outcome::Refused(refused.refusal.reason);
            // A refusal from before the call was planned has no limits to report.
            if !downstream.has_answered() {
                let _ = Box::pin(problem::send(&mut downstream, &refused, None, &record)).await;
            }
        }
        Err(Failure::CallerLeft) => record.cancel(),
        Err(Failure::Truncated) => record.outcome = Outcome::Truncated,
    }
    record.status = downstream.status();
    gateway.call_ended(&record);
    downstream.finish(whole).await
}

/// Records a call that is dropped, which the end of the gateway's drain does.
struct Underway {
    exchange: Exchange,
    has_ended: bool,
}

impl Drop for Underway {
    fn drop(&mut self) {
        if !self.has_ended {
            self.exchange.record.cancel();
            self.exchange.gateway.call_ended(&self.exchange.record);
        }
    }
}

/// One pass under one policy.
async fn carry(
    gateway: &Arc<Gateway>,
    downstream: &mut Downstream,
    tunnel: Option<&Tunnel>,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let generation = gateway.admission.generation();
    let policy = gateway.policy();
    let request = downstream.request().ok_or(Failure::CallerLeft)?;
    let (target, head) = match target::resolve(&policy, request, tunnel, record)? {
        Resolved::Call(target, head) => (target, head),
        Resolved::Lookup(lookup) => {
            let answer = deferral::answer_for_call(gateway, &policy, lookup, downstream, record);
            return Box::pin(answer).await;
        }
    };
    let wishes = Wishes::of(&head.headers)?;
    let mut underway = Underway {
        exchange: Exchange::new(gateway.clone(), policy, generation, target, head, wishes),
        has_ended: false,
    };
    let exchange = &mut underway.exchange;
    std::mem::swap(&mut exchange.record, record);
    let result = match exchange.plan(downstream).await {
        Ok(()) if deferral::is_asked_for(&exchange.head.headers) => {
            Box::pin(deferral::submit(exchange, downstream)).await
        }
        Ok(()) => cached::serve(exchange, downstream).await,
        Err(failure) => Err(failure),
    };
    std::mem::swap(&mut exchange.record, record);
    underway.has_ended = true;
    if let Err(Failure::Refused(refused)) = &result {
        let _ = Box::pin(problem::send(downstream, refused, exchange.call.as_ref(), record)).await;
    }
    result
}

impl Failure {
    fn refused(reason: Reason, detail: impl Into<String>) -> Failure {
        Refusal::new(reason, detail).into()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(Box::new(refusal.into()))
    }
}

impl From<AdmitError> for Failure {
    fn from(denial: AdmitError) -> Failure {
        match denial {
            AdmitError::Refused(refused) => Failure::Refused(refused),
            AdmitError::Replan => Failure::Replan,
        }
    }
}
