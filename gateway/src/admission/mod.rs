//! Timers and permits over `budget` and `store`: a call goes now, waits its turn or is refused.

mod line;
mod permit;
mod pulse;
mod refusal;
mod room;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;

pub use permit::Permit;
pub use refusal::Refused;
pub use room::{Load, Waiting};

use self::line::Turn;
use self::room::Room;
use crate::budget::{Gate, Order, Outlook, Ticket};
use crate::model::{Ask, Clock, Directory, Handle, Name, Reason, Scope, Time};
use crate::store::{News, Store, StoreError, Verdict};

pub struct Admission {
    store: Arc<dyn Store>,
    clock: Clock,
    rooms: Directory<Room>,
    /// Counts changes of policy.
    generation: AtomicU64,
}

/// How a call may wait.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Keeps its place across attempts and reloads.
    pub arrived: Time,
    /// How much longer it may wait.
    pub patience: Duration,
    pub max_queue: usize,
    /// [`Admission::generation`] from before the call's policy was read.
    pub generation: u64,
}

pub enum Denial {
    Refused(Box<Refused>),
    /// The policy changed while the call waited. It must be matched against the new one.
    Replan,
}

impl Admission {
    pub fn new(store: Arc<dyn Store>, clock: Clock) -> Arc<Admission> {
        let (rooms, generation) = Default::default();
        let admission = Arc::new(Admission { store, clock, rooms, generation });
        let weak = Arc::downgrade(&admission);
        admission.store.listen(Box::new(move |news| {
            if let Some(admission) = weak.upgrade() {
                admission.changed(news);
            }
        }));
        admission
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Dropping the future gives up the call's place, and spends nothing.
    pub async fn admit(&self, ask: &Arc<Ask>, terms: Terms) -> Result<Permit, Denial> {
        if terms.generation != self.generation() {
            return Err(Denial::Replan);
        }
        let room = self.room(&ask.provider);
        // A backlog's calls come together. While the store was asked about one, the next could pass.
        if ask.is_deferred() {
            return Box::pin(self.wait(room, ask, terms)).await;
        }
        let outlook = if room.is_contested(ask) {
            self.store.peek(ask).await?
        } else {
            let asked = self.clock.now();
            match self.store.take(ask).await? {
                Verdict::Granted(grant) => {
                    return Permit::new(room, ask.clone(), grant, asked).recorded().await;
                }
                Verdict::Blocked(outlook) => outlook,
            }
        };
        if let Some(block) = outlook.block(ask)
            && (block.outlasts(terms.patience) || terms.patience.is_zero())
        {
            room.turned_away(terms.arrived);
            return Err(Refused::new(ask, block.reason, outlook).into());
        }
        Box::pin(self.wait(room, ask, terms)).await
    }

    async fn wait(
        &self,
        room: Handle<Room>,
        ask: &Arc<Ask>,
        terms: Terms,
    ) -> Result<Permit, Denial> {
        let ticket = Ticket { arrived: terms.arrived, serial: room.next_serial() };
        let place = room.join(ticket, ask, terms);
        // A reload between reading the policy and joining has not seen this call.
        if terms.generation != self.generation() {
            return Err(Denial::Replan);
        }
        match place.turn().await {
            Turn::Admitted(permit) => permit.recorded().await,
            Turn::Replan => Err(Denial::Replan),
            Turn::Failed(error) => Err(error.into()),
            Turn::Refused(reason) => {
                let outlook = self.store.peek(ask).await.unwrap_or_default();
                let stopped = outlook.block(ask).map(|block| block.reason);
                let reason = match stopped {
                    _ if reason == Reason::Deadline && terms.patience.is_zero() => {
                        stopped.unwrap_or(Reason::Limit)
                    }
                    Some(first @ (Reason::Exhausted | Reason::Paused))
                        if reason != Reason::Deadline =>
                    {
                        first
                    }
                    _ => reason,
                };
                Err(Refused::new(ask, reason, outlook).into())
            }
        }
    }

    pub async fn peek(&self, ask: &Ask) -> Result<Outlook, StoreError> {
        self.store.peek(ask).await
    }

    /// Pauses or resumes a scope, and has the calls that wait on it judged anew.
    pub async fn order(
        &self,
        provider: &Name,
        scope: &Scope,
        order: Order,
    ) -> Result<Gate, StoreError> {
        let gate = self.store.order(provider, scope, order).await;
        self.room(provider).reconsider(scope);
        gate
    }

    fn changed(&self, news: News) {
        match news {
            News::Room(provider, resource) => self
                .room(&provider)
                .unblock_all(|blocked| resource.as_ref().is_none_or(|changed| changed == blocked)),
            News::Gate(provider, scope) => self.room(&provider).reconsider(&scope),
            News::Anything => {
                self.rooms.all().iter().for_each(|(_, room)| room.unblock_all(|_| true))
            }
        }
    }

    /// Marked from now on whenever one of the provider's gates, or the policy, changes.
    pub fn upheavals(&self, provider: &Name) -> watch::Receiver<()> {
        self.room(provider).upheavals.subscribe()
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Sends every waiting call back to be matched against a policy that is now in force.
    pub fn replan(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.rooms.all().iter().for_each(|(_, room)| room.replan());
    }

    pub fn load(&self, provider: &Name) -> Load {
        self.room(provider).load()
    }

    /// This node's waiting live calls, by account and caller.
    pub fn waiting(&self, provider: &Name) -> Vec<Waiting> {
        self.room(provider).waiting()
    }

    fn room(&self, provider: &Name) -> Handle<Room> {
        self.rooms.get(provider, || Room::new(self.store.clone(), self.clock))
    }
}
