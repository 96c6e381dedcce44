//! Works out what one attempt has used, from as much of its reply as has passed.

use http::StatusCode;
use outpace_core::model::{Fields, Kind, Limit, Reply};
use outpace_core::policy::{Call, Metered, Tokens, USD};
use outpace_core::scan::{self, Scanner};
use outpace_usage::Measure;
use pingora::http::ResponseHeader;

/// The reply's fields, with any token counts that it lacked filled in, and the call's tokens.
pub fn read(
    call: &Call,
    head: &ResponseHeader,
    scanner: &Scanner,
    is_whole: bool,
) -> (Fields, Option<Metered>) {
    let mut fields = scanner.fields().clone();
    let Some(bill) = &call.bill else { return (fields, None) };
    // A stream stops being made when it is cut off. Any other reply was whole before its first byte came.
    let is_stream = scan::is_event_stream(&head.headers) || scanner.is_array();
    let shows_output = head.status.is_success() && !scanner.failed() && (is_whole || is_stream);
    let metered = match bill.meter(&fields, shows_output.then(|| scanner.generated())) {
        // It has neither counts nor text, so the work may go on in the background.
        Some(it) if !is_stream && it.is_estimated && it.tokens.output == 0.0 => None,
        None if head.status.is_redirection() => Some(Metered::default()),
        None if shows_output && !bill.is_listed => {
            Some(Metered { is_estimated: true, ..Metered::default() })
        }
        metered => metered,
    };
    for metered in metered.iter().filter(|it| it.tokens != Tokens::default()) {
        bill.fill_in(&mut fields, metered.tokens);
    }
    (fields, metered)
}

/// What the history records for an attempt. Without a reply, that is the least that it can have used.
pub fn used(
    call: &Call,
    reply: Option<Reply<'_>>,
    metered: Option<Metered>,
) -> Vec<(Measure, f64)> {
    let mut used = Vec::new();
    if reply.is_some_and(|reply| is_free(call, reply.status)) {
        return used;
    }
    let input = call
        .bill
        .as_ref()
        .filter(|it| it.is_listed)
        .map(|it| Tokens { output: 0.0, ..it.estimate });
    let metered =
        metered.or(input.map(|tokens| Metered { tokens, is_estimated: true })).unwrap_or_default();
    let lacks_a_cost = call.used(reply, metered.tokens, |unit, amount| {
        used.extend((amount > 0.0).then(|| (Measure::Unit(unit.into()), amount)));
    });
    used.extend((lacks_a_cost || metered.is_estimated).then_some((Measure::Estimated, 1.0)));
    used.extend(
        call.bill.as_ref().filter(|bill| bill.is_unpriced).map(|_| (Measure::Unpriced, 1.0)),
    );
    used
}

/// Errors cost nothing, unless a cap on money has a `refund` that says otherwise.
fn is_free(call: &Call, status: StatusCode) -> bool {
    let limits = || call.budget_request.claims.iter().map(|claim| &*claim.limit);
    let by_cap =
        limits().find(|limit| limit.is_money_cap).map(|limit| limit.refunds(status.as_u16()));
    let is_refunded = |limit: &Limit| {
        limit.unit.name() == USD
            && limit.kind != Kind::Concurrency
            && limit.refunds(status.as_u16())
    };
    by_cap.unwrap_or_else(|| status.as_u16() >= 400 || limits().any(is_refunded))
}
