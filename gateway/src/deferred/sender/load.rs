//! Loads the first calls of a backlog from the store, as far as there is memory for them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::context::Context;
use super::memory::Allocation;
use crate::deferred::call::{Backlog, StoredCall};
use crate::deferred::store::{WindowEntry, WindowQuery};

/// Large requests are fetched one by one. After this long, those already fetched go ahead.
const MAX_FETCH_TIME: Duration = Duration::from_millis(100);

pub struct Loaded {
    /// The serials of the calls that the window already had, and that are still among the first.
    pub held: Vec<i64>,
    pub new: Vec<LoadedCall>,
    /// How many calls the store listed, whether or not there was memory for them.
    pub listed: usize,
    /// Subscribed to before the store was read, so it shows whether a call was requeued since.
    pub requeues: watch::Receiver<()>,
}

pub struct LoadedCall {
    pub call: StoredCall,
    pub sealed_request: Vec<u8>,
    pub memory: Vec<Allocation>,
}

/// `None` if the store failed.
pub async fn load(
    context: Arc<Context>,
    backlog: Backlog,
    query: WindowQuery,
    requeues: watch::Receiver<()>,
) -> Option<Loaded> {
    let (store, pools) = (&context.deferred.calls, &context.memory);
    let mut free = pools.calls.take(query.calls.saturating_sub(query.held.len())).await?;
    let window_is_empty = query.held.is_empty();
    let entries = store.window(&backlog, query).await.ok()?;
    let mut loaded = Loaded { held: Vec::new(), new: Vec::new(), listed: entries.len(), requeues };
    let mut new = Vec::new();
    for entry in entries {
        match entry {
            WindowEntry::Held(serial) => loaded.held.push(serial),
            WindowEntry::New(call, small_request) => new.push((*call, small_request)),
        }
    }

    let began = Instant::now();
    for (call, small_request) in new {
        let Some(mut memory) = free.split(1).map(|own| vec![own]) else { break };
        // A window that has other calls to send loads again when they have gone. One that has none
        // must wait for this call.
        let is_needed = window_is_empty && loaded.new.is_empty();
        let sealed_request = match small_request {
            Some(request) => request,
            None if !loaded.new.is_empty() && began.elapsed() > MAX_FETCH_TIME => break,
            None => {
                let mut allocation = pools.requests.try_take(call.size as usize);
                if allocation.is_none() && is_needed {
                    context.note_memory_shortage();
                    allocation = pools.requests.take(call.size as usize).await;
                }
                let Some(allocation) = allocation else { break };
                memory.push(allocation);
                match store.content(&call).await {
                    Ok(request) => request.unwrap_or_default(),
                    Err(_) if is_needed => return None,
                    Err(_) => break,
                }
            }
        };
        loaded.new.push(LoadedCall { call, sealed_request, memory });
    }
    Some(loaded)
}
