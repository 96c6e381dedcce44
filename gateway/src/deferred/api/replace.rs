//! `/.well-known/outpace/calls/credential`: a new credential for the calls that wait with an old one.

use futures_util::{StreamExt, stream};
use http::StatusCode;
use outpace_core::model::{Name, Reason};
use outpace_store::StoreResult;
use serde_json::json;

use super::list::no_owner;
use crate::deferred::call::StoredCall;
use crate::deferred::credential::Replacement;
use crate::deferred::message::Request;
use crate::deferred::service::{Deferred, OwnerKeys, unavailable};
use crate::deferred::store::BATCH;
use crate::proxy::{Downstream, Failure, send_json};

const MAX_BODY: usize = 64 << 10;
const SMALL_CALLS_AT_ONCE: usize = 64;

pub async fn replace(
    deferred: &Deferred,
    caller: Option<&str>,
    downstream: &mut Downstream,
) -> Result<(), Failure> {
    let too_large =
        || Failure::refused(Reason::BodyTooLarge, "the body is too large: it may have 64 KiB");
    downstream.read_body_up_to(MAX_BODY, too_large).await?;
    let new = Replacement::parse(&downstream.body.pieces().flatten().copied().collect::<Vec<_>>())?;
    let keys = deferred.keys_of(downstream.request().ok_or(Failure::CallerLeft)?, caller);
    let old: Vec<Name> = match (&new.call, caller) {
        (Some(id), Some(caller)) => {
            let found = deferred.find_by_id(id).await?.filter(|it| it.call.about.caller == caller);
            let found = found.ok_or_else(|| {
                Failure::refused(Reason::NotFound, "`call` is not the id of a call that is kept")
            })?;
            found.call.credential.into_iter().collect()
        }
        _ if keys.secret.is_none() && caller.is_none() => return Err(no_owner().into()),
        _ if keys.secret.is_none() => {
            let detail = "send the old credential in this request, or the id of a call that has it in `call`";
            return Err(Failure::refused(Reason::BadRequest, detail));
        }
        _ => {
            let providers = deferred.calls.totals(0).await.map_err(unavailable)?;
            providers.iter().map(|it| deferred.credential_key(&keys, &it.provider, "")).collect()
        }
    };
    let mut replaced = 0;
    for credential in old {
        replaced +=
            replace_all(deferred, &credential, (&new, caller, &keys)).await.map_err(unavailable)?;
    }
    send_json(downstream, StatusCode::OK, None, &json!({ "replaced": replaced })).await
}

/// Each call is changed by itself, so after a failure the same request changes the rest.
async fn replace_all(
    deferred: &Deferred,
    credential: &str,
    new: (&Replacement, Option<&str>, &OwnerKeys),
) -> StoreResult<usize> {
    let (mut after, mut replaced) = (0, 0);
    loop {
        let calls = deferred.calls.waiting_with(credential, after, BATCH).await?;
        let Some(last) = calls.last() else { return Ok(replaced) };
        after = last.serial;
        let at_once = if calls.iter().all(StoredCall::is_small) { SMALL_CALLS_AT_ONCE } else { 1 };
        let mut results =
            stream::iter(calls).map(|call| replace_one(deferred, call, new)).buffered(at_once);
        while let Some(result) = results.next().await {
            replaced += usize::from(result?);
        }
    }
}

async fn replace_one(
    deferred: &Deferred,
    call: StoredCall,
    (new, caller, asker): (&Replacement, Option<&str>, &OwnerKeys),
) -> StoreResult<bool> {
    let request =
        deferred.calls.content(&call).await?.and_then(|it| deferred.open_request(&call, it));
    // A call with no credential of its own gets one from the gateway, or needs none.
    let has_own = |request: &Request| {
        let keys = request.head(&call.about.method).map(|head| deferred.keys_of(&head, caller));
        keys.is_ok_and(|keys| keys.secret.is_some() && keys.owner == asker.owner)
    };
    let Some(mut request) = request.filter(has_own) else { return Ok(false) };
    let Ok(head) = new.apply(&mut request, &call.about.method) else { return Ok(false) };
    deferred.rewrite(&call, &request, &deferred.keys_of(&head, caller)).await
}
