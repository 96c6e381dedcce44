//! What the calls in backlogs need from their limits, and how long they will take.

use std::sync::Arc;

use outpace_admission::Calls;
use outpace_core::model::{BudgetRequest, Timing};

use super::call::{State, StoredCall};
use super::sender::budget_request_of;
use super::service::Deferred;
use super::store::ProviderTotals;
use crate::proxy::stages::Planned;
use crate::proxy::{CalledUrl, Gateway};

/// Estimates go by this many of a provider's largest backlogs.
pub const SAMPLED_BACKLOGS: usize = 16;

pub fn as_deferred(request: &BudgetRequest) -> Arc<BudgetRequest> {
    Arc::new(BudgetRequest { timing: Timing::Deferred, ..request.clone() })
}

impl Deferred {
    /// The seconds until a provider's last waiting call is sent, if no live call uses its limits.
    /// `None` if that cannot be known, as under a pause that only an operator can end.
    pub async fn seconds_to_send(
        &self,
        gateway: &Arc<Gateway>,
        totals: &ProviderTotals,
    ) -> Option<f64> {
        if totals.held > 0 {
            return None;
        }
        let (mut longest, mut earlier) = (0_f64, Vec::new());
        for (count, first) in totals.backlogs.iter().filter(|_| totals.count(State::Waiting) > 0) {
            let Some(calls) = self.calls_like(gateway, first, *count).await else { continue };
            let outlook =
                gateway.admission.outlook(&calls, (&earlier, true), first.eligible - self.now());
            longest = longest.max(outlook.await.ok()?.last_sent?);
            earlier.push(calls);
        }
        Some(longest)
    }

    /// The backlog that `planned` would join if it were deferred, and the largest others that may need its
    /// limits. Those that cannot be read are left out.
    pub async fn waiting_beside(&self, gateway: &Arc<Gateway>, planned: &Planned) -> Vec<Calls> {
        let (Some(call), routed) = (planned.call(), &planned.routed) else { return Vec::new() };
        if !routed.policy.providers.iter().any(|it| it.deferral.enabled) {
            return Vec::new();
        }
        let (request, account) =
            (&call.budget_request, call.provider.stored_account(&call.account.text));
        let own = self.backlog_of(request, account, &CalledUrl::of(&routed.target, &routed.head));

        let count = self.calls.backlog_size(&own).await.unwrap_or_default() as f64;
        let mut waiting = vec![Calls { request: as_deferred(request), count }];
        let all = self.calls.totals(SAMPLED_BACKLOGS).await.unwrap_or_default();
        let sharing =
            all.iter().filter(|it| it.provider == own.provider || request.shared_claims() > 0);
        let others: Vec<_> =
            sharing.flat_map(|it| &it.backlogs).filter(|(_, first)| first.backlog != own).collect();
        for (count, first) in others {
            waiting.extend(self.calls_like(gateway, first, *count).await);
        }
        waiting
    }

    /// `None` if `first` has ended since it was counted, or the policy now refuses it.
    async fn calls_like(
        &self,
        gateway: &Arc<Gateway>,
        first: &StoredCall,
        count: u64,
    ) -> Option<Calls> {
        let stored = self.open_request(first, self.calls.content(first).await.ok()??)?;
        let request = budget_request_of(gateway, first, &stored).await?;
        Some(Calls { request: gateway.admission.as_known(&request), count: count as f64 })
    }
}
