//! The breaker's part in a call: stopping it while its host is down, and reporting how each attempt
//! ended. Nothing here does anything for a provider without `breaker`.

use std::future::pending;
use std::pin::Pin;

use outpace_admission::{AdmitError, Permit};
use outpace_core::breaker::{BreakerRule, Ending, Outage, Probe};
use outpace_core::model::{Reason, Refusal, Time, Timing};

use super::plan::Planned;
use super::route::Routed;
use crate::proxy::breakers::{Host, HostBreaker};
use crate::proxy::{Downstream, Failure};
use crate::telemetry::CallRecord;

impl Planned {
    /// Waits for `admission`, but refuses the call as soon as an outage stops it.
    ///
    /// A call becomes the probe only once it has its permit. If it did so earlier, the calls of an
    /// account that has no budget left could take every probe, and none would be sent.
    pub(super) async fn unless_down(
        &self,
        admission: Pin<&mut impl Future<Output = Result<Box<Permit>, AdmitError>>>,
        record: &mut CallRecord,
    ) -> Result<Box<Permit>, Failure> {
        let Some((breaker, _)) = self.breaker() else { return Ok(admission.await?) };
        // A probe that met a dead pooled connection is sent again as the same probe.
        if record.attempts > 0
            && breaker.outage().is_some_and(|it| it.is_probed_by(record.attempt_began))
        {
            return Ok(admission.await?);
        }
        let (clock, probe) = (&self.routed.gateway.clock, self.probe());
        let stopped = Box::pin(self.outage_that(|outage| clock.now() < outage.next_probe(probe)));
        let permit = tokio::select! {
            biased;
            outage = stopped => return Err(self.refusal(&outage, clock.now())),
            permit = admission => permit?,
        };
        let now = clock.now();
        record.attempt_began = now;
        breaker.begin(probe, now).map_err(|outage| self.refusal(&outage, now))?;
        Ok(permit)
    }

    /// Waits until the call's host has an outage for which `matters` holds.
    pub async fn outage_that(&self, matters: impl Fn(&Outage) -> bool) -> Outage {
        let Some((breaker, _)) = self.breaker() else { return pending().await };
        loop {
            let changed = breaker.changed();
            if let Some(outage) = breaker.outage().filter(&matters) {
                return outage;
            }
            changed.await;
        }
    }

    /// Reports an attempt that got no reply, and is not to be made again on another connection.
    pub fn note_failure(
        &self,
        failure: &Failure,
        downstream: &mut Downstream,
        record: &CallRecord,
    ) {
        let Failure::Refused(refused) = failure else { return };
        let reason = refused.refusal.reason;
        // The provider may have been silent only because it waited for the rest of the body. If
        // that counted, one slow caller could stop the calls of all the others.
        let is_uploading = downstream.has_body() && !downstream.has_no_more_pieces();
        if !(reason == Reason::UpstreamTimeout && is_uploading) {
            self.note_ending(Ending::NoReply(reason), record);
        }
    }

    pub(super) fn note_ending(&self, ending: Ending, record: &CallRecord) {
        let Some((breaker, rule)) = self.breaker() else { return };
        let Routed { gateway, target, .. } = &self.routed;
        let host = || Host {
            provider: record.provider.clone(),
            origin: target.origin.clone(),
            is_named: target.named,
        };
        breaker.end(host, rule, ending, (record.attempt_began, gateway.clock.now()));
    }

    /// Whether the host is down, and this deferred call is to wait for it even though it was sent.
    pub fn waits_out_outage(&self) -> bool {
        let is_down = self.breaker().is_some_and(|(breaker, _)| breaker.outage().is_some());
        is_down && self.probe() == Probe::Free
    }

    fn breaker(&self) -> Option<(HostBreaker<'_>, &BreakerRule)> {
        let (Routed { gateway, target, .. }, provider) = (&self.routed, &self.call()?.provider);
        let rule = provider.breaker.as_ref()?;
        Some((gateway.breakers.of(&provider.name, &target.origin), rule))
    }

    fn probe(&self) -> Probe {
        let repeats =
            self.call().is_some_and(|call| call.idempotent && call.provider.deferral.attempts > 1);
        if self.routed.timing == Timing::Deferred && !repeats { Probe::Costly } else { Probe::Free }
    }

    fn refusal(&self, outage: &Outage, now: Time) -> Failure {
        let (host, last) = (self.routed.target.origin.host_and_port(), outage.last_failure.name());
        let detail =
            format!("{host} is down (its last failure was {last}), so calls to it are not sent");
        let retry_after = Some(outage.next_probe(self.probe()) - now);
        Refusal { retry_after, ..Refusal::new(Reason::ProviderDown, detail) }.into()
    }
}
