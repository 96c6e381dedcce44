//! The shelf that several nodes share. Each step is one run of the scripts in `lua/`.
//!
//! A node that sends calls holds a lease, which tending renews. When it lapses, another node takes
//! over the backlogs and deals with the calls that were being sent.

mod wire;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, broadcast};
use tokio::time::timeout;

use self::wire::{Record, Request, Step, Unsent};
use super::shelf::{BATCH, NewCall, OVERHEAD, Submitted, Tended};
use super::{
    Backlog, Change, Front, SMALL, Shelf, StoredCall, Tally, View, Window, other_secret, seal,
};
use outpace_core::model::{Name, Time, hex};
use outpace_store::redis::{Link, Redis, Script, Signal, decode, encode};
use outpace_store::{Store, StoreError};

/// No provider can have this name.
const TAG: &str = "*calls";
const TOPIC: &str = "calls";
const LEASE: Duration = Duration::from_secs(5);
const TEND_EVERY: Duration = Duration::from_secs(1);
/// After the store has been away, the other nodes get this long to renew their leases.
const GRACE: Duration = Duration::from_secs(3);
/// Well within a lease, since a step renews that from when it was asked for.
const BULK_PATIENCE: Duration = Duration::from_secs(2);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        "local Calls = (function()\n",
        include_str!("lua/calls.lua"),
        "end)()\nlocal Nodes = (function()\n",
        include_str!("lua/nodes.lua"),
        "end)()\n",
        include_str!("lua/steps.lua"),
    ))
});

pub struct RedisShelf {
    store: Arc<Redis>,
    /// New on each start.
    node: Name,
    secret: Name,
    /// Tells one `begin` from another.
    tickets: AtomicU64,
    /// Admissions use the same connection, and would time out behind many large bodies. So one at
    /// a time is submitted, and one moved for any other purpose.
    submitting: AsyncMutex<()>,
    serving: AsyncMutex<()>,
    tending: Mutex<Tending>,
    signals: AsyncMutex<broadcast::Receiver<Signal>>,
}

#[derive(Default)]
struct Tending {
    unsent: Vec<Unsent>,
    /// The last round may have taken mail that never arrived.
    has_missed_mail: bool,
    /// Since when, and until when, rounds have succeeded without a long gap.
    in_touch: (Time, Time),
}

/// A step's result, and the sealed contents that came with it.
type Answer<T> = Result<(T, Vec<Vec<u8>>), StoreError>;

impl RedisShelf {
    /// `secret` is [`outpace_core::model::Keys::id`].
    pub fn new(store: Arc<Redis>, secret: Name) -> Result<RedisShelf, StoreError> {
        let node = hex(&seal::random::<8>()?);
        let (tickets, signals) = (AtomicU64::new(1), AsyncMutex::new(store.subscribe()));
        let (submitting, serving, tending) = Default::default();
        Ok(RedisShelf { store, node, secret, tickets, submitting, serving, tending, signals })
    }

    async fn budget_request<T: DeserializeOwned>(
        &self,
        step: Step<'_>,
        now: Time,
    ) -> Result<T, StoreError> {
        Ok(self.exchange(step, None, now).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        step: Step<'_>,
        sealed: Option<Vec<u8>>,
        now: Time,
    ) -> Answer<T> {
        read(self.send(&self.store.link()?, step, sealed, now).await?)
    }

    /// After an error, the step may or may not have been taken.
    async fn send(
        &self,
        link: &Link,
        step: Step<'_>,
        sealed: Option<Vec<u8>>,
        now: Time,
    ) -> Result<Vec<Vec<u8>>, StoreError> {
        let (node, secret, lease) = (&self.node, &self.secret, LEASE.as_micros() as u64);
        let request = Request { node, secret, now, lease, overhead: OVERHEAD, batch: BATCH, step };
        let arguments: Vec<_> = [encode(&request)].into_iter().chain(sealed).collect();
        let mut reply: Vec<Vec<u8>> = link.run(&SCRIPT, &link.key(TAG), &arguments).await?;
        let have_mail = String::from_utf8(reply.pop().unwrap_or_default()).unwrap_or_default();
        if !have_mail.is_empty() {
            // If this is lost, they find it in their next round.
            let store = self.store.clone();
            tokio::spawn(async move { store.publish(TOPIC, &have_mail).await });
        }
        Ok(reply)
    }
}

#[async_trait]
impl Shelf for RedisShelf {
    async fn submit(&self, new: NewCall, now: Time) -> Result<Submitted, StoreError> {
        let (call, NewCall { max_calls, max_size, request, .. }) = (&Record::new(&new, now), new);
        let step = Step::Submit { call, max_calls, max_size };
        let _turn = turn(&self.submitting, request.len()).await?;
        let reply = match self.send(&self.store.link()?, step, Some(request), now).await {
            Ok(reply) => reply,
            Err(error) => return Ok(Submitted::Unsure(error.0)),
        };
        Ok(match read(reply)?.0 {
            wire::Submitted::Stored { call, replaced } => {
                let replaced = replaced.map(|older| older.read()).transpose()?;
                Submitted::Stored(call.read()?, replaced.map(|older| older.backlog))
            }
            wire::Submitted::Known(call) => Submitted::Known(call.read()?),
            wire::Submitted::TooMany => Submitted::TooMany,
            wire::Submitted::TooLarge => Submitted::TooLarge,
        })
    }

    async fn find(&self, reference: &str) -> Result<Option<StoredCall>, StoreError> {
        let found: Option<Record> =
            self.budget_request(Step::Find { reference }, self.store.now()).await?;
        found.map(Record::read).transpose()
    }

    async fn content(&self, call: &StoredCall) -> Result<Option<Vec<u8>>, StoreError> {
        let (reference, _turn) = (&*call.reference, turn(&self.serving, call.size as usize).await?);
        let answer = self.exchange(Step::Content { reference }, None, self.store.now());
        let (IgnoredAny, mut contents) = answer.await?;
        Ok(contents.pop().filter(|sealed| !sealed.is_empty()))
    }

    async fn front(&self, backlog: &Backlog, window: Window) -> Result<Vec<Front>, StoreError> {
        let (Backlog { provider, key }, Window { calls, bytes, held }) = (backlog, window);
        let step = Step::Front { provider, backlog: key, calls, bytes, small: SMALL, held: &held };
        let (front, contents): (Vec<_>, _) = self.exchange(step, None, self.store.now()).await?;
        let mut contents = contents.into_iter();
        let entry = |entry| match entry {
            wire::Front::Held(serial) => Ok(Front::Held(serial)),
            wire::Front::New(call) => {
                let call = call.read()?;
                let request = call.is_small().then(|| contents.next().unwrap_or_default());
                Ok(Front::New(call.into(), request))
            }
        };
        front.into_iter().map(entry).collect()
    }

    async fn begin(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> Result<bool, StoreError> {
        let (link, ticket) = (self.store.link()?, self.tickets.fetch_add(1, Ordering::Relaxed));
        let StoredCall { reference, attempts, .. } = call;
        let step = Step::Begin { reference, attempts: *attempts, repeatable, ticket };
        let reply = self.send(&link, step, None, now).await.inspect_err(|_| {
            self.tending.lock().unsent.push(Unsent { reference: reference.clone(), ticket });
        });
        Ok(read(reply?)?.0)
    }

    async fn change(&self, change: Change, now: Time) -> Result<Option<StoredCall>, StoreError> {
        let Change { reference, from, attempts, to, cause, status, eligible, reply, room } = change;
        let (reference, reason, detail) = (&*reference, &*cause.reason, &*cause.detail);
        let step =
            Step::Change { reference, from, attempts, to, reason, detail, status, eligible, room };
        let _turn = turn(&self.serving, reply.as_ref().map_or(0, Vec::len)).await?;
        let (changed, _): (Option<Record>, _) = self.exchange(step, reply, now).await?;
        changed.map(Record::read).transpose()
    }

    async fn hasten(&self, provider: &Name, now: Time) -> Result<(), StoreError> {
        while self.budget_request::<usize>(Step::Hasten { provider }, now).await? == BATCH {}
        Ok(())
    }

    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> Result<usize, StoreError> {
        self.budget_request(Step::Dismiss { provider, only }, self.store.now()).await
    }

    async fn tend(&self, now: Time) -> Result<Tended, StoreError> {
        let next = now + TEND_EVERY;
        // The store tells of its own absence.
        let Ok(link) = self.store.link() else { return Ok(Tended { backlogs: Vec::new(), next }) };
        let (unsent, has_missed_mail, since) = {
            let tending = &mut *self.tending.lock();
            let (since, until) = tending.in_touch;
            let has_missed_mail = std::mem::replace(&mut tending.has_missed_mail, true);
            (
                tending.unsent.clone(),
                has_missed_mail,
                if now - until < LEASE / 2 { since } else { now },
            )
        };
        let judges_others = now - since >= GRACE;
        let step = Step::Tend { unsent: &unsent, has_missed_mail, judges_others };
        let (tended, _): (wire::Tended, _) = read(self.send(&link, step, None, now).await?)?;
        let mut tending = self.tending.lock();
        tending.unsent.drain(..unsent.len());
        (tending.has_missed_mail, tending.in_touch) = (false, (since, now));
        let names = tended.mail.iter().filter_map(|name| name.split_once(' '));
        let backlogs =
            names.map(|(provider, key)| Backlog { provider: provider.into(), key: key.into() });
        Ok(Tended {
            backlogs: backlogs.collect(),
            next: tended.next.map_or(next, |due| due.min(next)),
        })
    }

    async fn summoned(&self) {
        let mut signals = self.signals.lock().await;
        while let Ok(Signal::Published { topic, text }) = signals.recv().await
            && !(topic == TOPIC && text.contains(self.node.as_str()))
        {}
    }

    async fn tallies(&self, backlogs: usize) -> Result<Vec<Tally>, StoreError> {
        let tallies: Vec<_> =
            self.budget_request(Step::Tallies { backlogs }, self.store.now()).await?;
        let tally = |wire::Tally { provider, by_state, review, bytes, oldest, backlogs }| {
            let backlogs = backlogs.into_iter().map(|(size, first)| Ok((size, first.read()?)));
            let backlogs = backlogs.collect::<Result<_, StoreError>>()?;
            Ok(Tally { provider, by_state, review, bytes, oldest, backlogs })
        };
        tallies.into_iter().map(tally).collect()
    }

    async fn list(
        &self,
        provider: &Name,
        view: View,
        after: i64,
        limit: usize,
    ) -> Result<Vec<StoredCall>, StoreError> {
        let state = match view {
            View::State(state) => Some(state),
            View::Review => None,
        };
        let step = Step::List { provider, state, after, limit };
        self.budget_request::<Vec<_>>(step, self.store.now())
            .await?
            .into_iter()
            .map(Record::read)
            .collect()
    }

    async fn close(&self) -> Result<(), StoreError> {
        let unsent = self.tending.lock().unsent.clone();
        // Without the store, the lease lapses in its own time.
        let _ = self
            .budget_request::<IgnoredAny>(Step::Leave { unsent: &unsent }, self.store.now())
            .await;
        Ok(())
    }
}

/// To be held through a step that carries so many bytes.
async fn turn(
    lane: &AsyncMutex<()>,
    bytes: usize,
) -> Result<Option<MutexGuard<'_, ()>>, StoreError> {
    if bytes <= SMALL {
        return Ok(None);
    }
    let turn = timeout(BULK_PATIENCE, lane.lock()).await;
    turn.map(Some).map_err(|_| StoreError("the store is busy with large bodies".into()))
}

fn read<T: DeserializeOwned>(reply: Vec<Vec<u8>>) -> Answer<T> {
    let mut parts = reply.into_iter();
    let locked = parts.next().and_then(|digits| String::from_utf8(digits).ok()?.parse().ok());
    match locked {
        Some(calls @ 1..) => Err(StoreError(other_secret(calls))),
        _ => Ok((decode(&parts.next().unwrap_or_default())?, parts.collect())),
    }
}
