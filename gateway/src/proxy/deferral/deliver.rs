//! One attempt at a stored call, under the policy of the moment.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::CONTENT_LENGTH;
use pingora::http::RequestHeader;

use super::header_lines;
use super::keeper::keep;
use crate::deferred::{Message, Request, StoredCall};
use crate::proxy::downstream::Downstream;
use crate::proxy::exchange::{Exchange, Wishes};
use crate::proxy::{Failure, Gateway, cached, target};
use crate::telemetry::{CallRecord, Outcome};
use outpace_core::model::{BudgetRequest, Reason, Refusal, Time};
use outpace_core::policy::Provider;

/// Stands where a live call has its caller.
#[async_trait]
pub trait Courier: Send + Sync {
    /// How long the call may wait for a turn.
    fn max_wait(&self) -> Duration;

    fn admitted(&self, budget_request: &BudgetRequest);

    /// The call is connected, and is sent if this returns true.
    async fn hand_over(&self, repeatable: bool) -> bool;

    /// The reply's head has come and has been judged, or none will come.
    fn answered(&self);

    /// Takes memory for so much more of the reply, if that is to be had at once.
    fn find_room(&self, bytes: usize) -> bool;

    /// Waits for memory for all the rest of the reply.
    async fn await_room(&self, bytes: usize);

    /// The provider asked for this wait. `None` while its scope is held for an operator.
    fn throttled(&self, wait: Option<Duration>);
}

pub struct Delivery {
    pub ending: Ending,
    /// It would be safe to send the call once more.
    pub repeatable: bool,
    /// `None` if the policy has none for the call.
    pub provider: Option<Arc<Provider>>,
}

pub enum Ending {
    Replied {
        status: u16,
        throttled: bool,
        reply: Result<Message, Loss>,
    },
    Refused(Refusal),
    /// The courier did not let it go.
    Withheld,
    /// It has been sent before, and the policy does not allow it again.
    NotRepeatable,
}

/// Why a reply is not whole.
#[derive(PartialEq)]
pub enum Loss {
    CutOff,
    TooLarge,
}

/// `turn` is the call's place among its caller's. Nothing waits before the call is in the queue.
pub async fn deliver(
    gateway: &Arc<Gateway>,
    stored: &StoredCall,
    request: Request,
    turn: Time,
    courier: Arc<dyn Courier>,
) -> Delivery {
    loop {
        let mut nobody = Downstream::detached(request.message.body.clone());
        let mut exchange = match planned(gateway, stored, &request, &mut nobody).await {
            Ok(exchange) => exchange,
            Err(failure) => {
                return Delivery { ending: ending_of(failure), repeatable: false, provider: None };
            }
        };
        let provider = exchange.target.provider.clone();
        if stored.attempts > 0 && !exchange.may_follow(stored.attempts) {
            return Delivery { ending: Ending::NotRepeatable, repeatable: false, provider };
        }
        exchange.courier = Some(courier.clone());
        (exchange.record.arrived, exchange.record.attempts) = (turn, stored.attempts);
        let fetched = exchange.fetch(&mut nobody).await;
        courier.answered();
        exchange.record.attempts -= stored.attempts;
        // The figures on waiting are about callers who hold a connection open.
        exchange.record.waited = Duration::ZERO;
        let ending = match cached::pass(fetched, &exchange) {
            Err(Failure::Replan) => continue,
            Ok(answer) => Box::pin(keep(answer, &mut exchange, &mut nobody, &*courier)).await,
            Err(failure) => ending_of(failure),
        };
        if let Ending::Refused(refusal) = &ending {
            exchange.record.outcome = Outcome::Refused(refusal.reason);
        }
        if exchange.record.attempts > 0 {
            gateway.call_ended(&exchange.record);
        }
        return Delivery { ending, repeatable: exchange.may_follow(stored.attempts + 1), provider };
    }
}

/// What the call would need from its limits now, unless the policy refuses it.
pub async fn ask_of(
    gateway: &Arc<Gateway>,
    stored: &StoredCall,
    request: &Request,
) -> Option<Arc<BudgetRequest>> {
    let mut nobody = Downstream::detached(request.message.body.clone());
    Some(planned(gateway, stored, request, &mut nobody).await.ok()?.call?.budget_request)
}

async fn planned(
    gateway: &Arc<Gateway>,
    stored: &StoredCall,
    request: &Request,
    nobody: &mut Downstream,
) -> Result<Box<Exchange>, Failure> {
    let generation = gateway.admission.generation();
    let policy = gateway.policy();
    let caller = policy.caller_named(&stored.about.caller);
    let caller = caller.ok_or_else(|| gone("the call's caller is no longer in the policy"))?;
    let head = head_of(stored, request);
    let head = head.map_err(|_| Refusal::new(Reason::BadRequest, "the request is not valid"))?;
    let (target, head) = target::resolve_stored(&policy, request, &head, caller)?;
    if target.provider.is_none() {
        return Err(gone("the call's host is no longer a provider's").into());
    }
    let wishes = Wishes { max_wait: None, ..Wishes::of(&head.headers)? };
    let method = head.method.clone();
    let mut exchange =
        Box::new(Exchange::new(gateway.clone(), policy, generation, target, head, wishes));
    exchange.record = CallRecord { method, ..CallRecord::default() };
    exchange.plan(nobody).await?;
    if let Some(call) = &mut exchange.call {
        Arc::make_mut(&mut call.budget_request).timing = outpace_core::model::Timing::Deferred;
    }
    Ok(exchange)
}

fn head_of(stored: &StoredCall, request: &Request) -> pingora::Result<RequestHeader> {
    let mut head = RequestHeader::build(stored.about.method.as_str(), b"/", None)?;
    for (name, value) in header_lines(&request.message.headers) {
        head.append_header(name, value)?;
    }
    if !request.message.body.is_empty() {
        head.insert_header(CONTENT_LENGTH, request.message.body.len())?;
    }
    Ok(head)
}

fn ending_of(failure: Failure) -> Ending {
    match failure {
        Failure::Refused(refused) => Ending::Refused(refused.refusal),
        _ => Ending::Withheld,
    }
}

fn gone(detail: &str) -> Refusal {
    Refusal::new(Reason::Denied, detail)
}

impl Exchange {
    /// Whether a deferred call may be sent again after this many attempts.
    pub(in crate::proxy) fn may_follow(&self, attempts: u32) -> bool {
        let call = self.call.as_ref();
        call.is_some_and(|call| call.idempotent && attempts < call.provider.deferral.attempts)
    }
}
