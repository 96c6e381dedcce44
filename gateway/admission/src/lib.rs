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
use outpace_clock::Clock;
use outpace_core::budget::{Availability, PauseState, PauseUpdate, Ticket};
use outpace_core::model::{BudgetRequest, Directory, Handle, Partition, Reason, Scope, Time};
use outpace_store::{News, Store, StoreError, TakeOutcome};

pub struct Admission {
    store: Arc<dyn Store>,
    clock: Clock,
    rooms: Directory<Partition, Room>,
    /// Counts changes of policy.
    generation: AtomicU64,
}

/// How a call may wait.
#[derive(Clone, Copy, Debug)]
pub struct WaitOptions {
    /// Keeps its place across attempts and reloads.
    pub arrived: Time,
    /// How much longer it may wait.
    pub max_wait: Duration,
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
    pub async fn admit(
        &self,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> Result<Permit, Denial> {
        if options.generation != self.generation() {
            return Err(Denial::Replan);
        }
        let room = self.room(&request.partition);
        // A backlog's calls come together. While the store was asked about one, the next could pass.
        if request.is_deferred() {
            return Box::pin(self.wait(room, request, options)).await;
        }
        let availability = if room.is_contested(request) {
            self.store.peek(request).await?
        } else {
            let asked = self.clock.now();
            match self.store.take(request).await? {
                TakeOutcome::Granted(grant) => {
                    return Permit::new(room, request.clone(), grant, asked).recorded().await;
                }
                TakeOutcome::Blocked(availability) => availability,
            }
        };
        if let Some(block) = availability.block(request)
            && (block.outlasts(options.max_wait) || options.max_wait.is_zero())
        {
            room.turned_away(options.arrived);
            return Err(Refused::new(request, block.reason, availability).into());
        }
        Box::pin(self.wait(room, request, options)).await
    }

    async fn wait(
        &self,
        room: Handle<Room>,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> Result<Permit, Denial> {
        let ticket = Ticket { arrived: options.arrived, serial: room.next_serial() };
        let place = room.join(ticket, request, options);
        // A reload between reading the policy and joining has not seen this call.
        if options.generation != self.generation() {
            return Err(Denial::Replan);
        }
        match place.turn().await {
            Turn::Admitted(permit) => permit.recorded().await,
            Turn::Replan => Err(Denial::Replan),
            Turn::Failed(error) => Err(error.into()),
            Turn::Refused(reason) => {
                let availability = self.store.peek(request).await.unwrap_or_default();
                let stopped = availability.block(request).map(|block| block.reason);
                let reason = match stopped {
                    _ if reason == Reason::Deadline && options.max_wait.is_zero() => {
                        stopped.unwrap_or(Reason::Limit)
                    }
                    Some(first @ (Reason::Exhausted | Reason::Paused))
                        if reason != Reason::Deadline =>
                    {
                        first
                    }
                    _ => reason,
                };
                Err(Refused::new(request, reason, availability).into())
            }
        }
    }

    pub async fn peek(&self, request: &BudgetRequest) -> Result<Availability, StoreError> {
        self.store.peek(request).await
    }

    /// Pauses or resumes a scope, and has the calls that wait on it judged anew.
    pub async fn order(
        &self,
        provider: &Partition,
        scope: &Scope,
        order: PauseUpdate,
    ) -> Result<PauseState, StoreError> {
        let gate = self.store.order(provider, scope, order).await;
        self.room(provider).reconsider(scope);
        gate
    }

    fn changed(&self, news: News) {
        match news {
            News::Room(provider, resource) => self
                .room(&provider)
                .unblock_all(|blocked| resource.as_ref().is_none_or(|changed| changed == blocked)),
            News::Pause(provider, scope) => self.room(&provider).reconsider(&scope),
            News::Anything => {
                self.rooms.all().iter().for_each(|(_, room)| room.unblock_all(|_| true))
            }
        }
    }

    /// Marked from now on whenever one of the provider's gates, or the policy, changes.
    pub fn pause_or_policy_changes(&self, provider: &Partition) -> watch::Receiver<()> {
        self.room(provider).pause_or_policy_changes.subscribe()
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Sends every waiting call back to be matched against a policy that is now in force.
    pub fn replan(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.rooms.all().iter().for_each(|(_, room)| room.replan());
    }

    pub fn load(&self, provider: &Partition) -> Load {
        self.room(provider).load()
    }

    /// This node's waiting live calls, by account and caller.
    pub fn waiting(&self, provider: &Partition) -> Vec<Waiting> {
        self.room(provider).waiting()
    }

    fn room(&self, provider: &Partition) -> Handle<Room> {
        self.rooms.get(provider, || Room::new(self.store.clone(), self.clock.clone()))
    }
}
