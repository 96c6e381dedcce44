//! The store that several nodes share: Redis or Valkey.
//!
//! The scripts in `lua/` do what `budget` does, atomically and on the store's clock. `take` and
//! `reservation` turn calls into steps, which `pump` sends over a `link` that `session` keeps up. While
//! it is down, calls are judged on a `share` of what is `known`.

mod clock;
mod incidents;
mod known;
mod link;
mod pump;
mod reservation;
mod roster;
mod session;
mod share;
mod signals;
mod take;
mod wire;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use compact_str::format_compact;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::AbortHandle;

pub use self::link::{Address, Link, Script};
pub use self::signals::Signal;
pub use self::wire::{decode, encode};

use self::clock::StoreClock;
use self::known::Known;
use self::pump::Job;
use self::reservation::Leases;
use self::roster::Roster;
use self::share::Share;
use self::take::{OTHER_SECRET, Wish};
use self::wire::Step;
use super::{Listener, Peers, Store, StoreError, TakeOutcome};
use outpace_clock::Clock;
use outpace_core::budget::{Availability, Meter, PauseState, PauseUpdate};
use outpace_core::model::{
    BudgetRequest, Incident, Name, Partition, PolicySummary, Scope, SharedStore, Time,
};

const MAX_UNWRITTEN_INCIDENTS: usize = 1000;

pub struct Redis {
    me: Weak<Redis>,
    /// Sixteen hex digits, new on each start.
    node: Name,
    channel: String,
    timeout: Duration,
    /// `on_failure: share`.
    shares: bool,
    clock: StoreClock,
    serial: AtomicU64,
    state: Mutex<State>,
    report_now: Notify,
    has_incidents: Notify,
    listener: OnceLock<Listener>,
    signals: broadcast::Sender<Signal>,
    session: OnceLock<AbortHandle>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Down,
    /// Connected, but calls wait until every node's spend is in the store.
    Joining,
    Up,
}

/// Under one lock, so that a step is either sent or applied to the share, never both or neither.
struct State {
    mode: watch::Sender<Mode>,
    /// There unless the mode is `Down`.
    link: Option<Link>,
    failure: Option<StoreError>,
    outbox: VecDeque<Job>,
    has_mail: Arc<Notify>,
    /// To be sent once the store is back.
    kept: Vec<Job>,
    incidents: VecDeque<Incident>,
    roster: Roster,
    leases: Leases,
    known: Known,
    /// There from a failure until the store is up again.
    share: Option<Share>,
    write_backs: u64,
    /// The store has all this node's pauses. Until then, its news of a gate must not replace one.
    has_written_back: bool,
    /// When gates lately changed, in the store or while it was away.
    gates_changed: HashMap<(Partition, Scope), Time>,
    /// The last failure. The store may have come back without its latest writes.
    lost_at: Option<Time>,
    /// The providers and limits that have been warned of.
    overflowing: HashSet<(Partition, Name)>,
}

impl Redis {
    /// Returns after the first try to connect, whether or not that succeeded. `secret` is
    /// [`outpace_core::model::Keys::id`].
    pub async fn open(
        settings: &SharedStore,
        edition: PolicySummary,
        secret: Name,
        clock: Clock,
    ) -> anyhow::Result<Arc<Redis>> {
        let address = Address::new(settings)?;
        let node = format_compact!("{:016x}", fastrand::u64(..));
        let state = State::new(Roster::new(node.clone(), secret, edition));
        let mut mode = state.mode.subscribe();
        let store = Arc::new_cyclic(|me| Redis {
            me: me.clone(),
            node,
            channel: address.channel(),
            timeout: settings.timeout,
            shares: settings.shares,
            clock: StoreClock::new(clock),
            serial: AtomicU64::new(0),
            state: Mutex::new(state),
            report_now: Notify::new(),
            has_incidents: Notify::new(),
            listener: OnceLock::new(),
            signals: broadcast::Sender::new(signals::BACKLOG),
            session: OnceLock::new(),
        });
        store
            .session
            .get_or_init(|| tokio::spawn(store.clone().keep_connected(address)).abort_handle());
        mode.wait_for(|mode| *mode != Mode::Joining).await?;
        Ok(store)
    }

    /// The present connection, for whatever else is kept in the store. An error while that is down.
    pub fn link(&self) -> Result<Link, StoreError> {
        self.state.lock().link().cloned()
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn pin(&self, time: Time) {
        self.clock.pin(time);
    }

    /// Names this node among the others, until it stops.
    pub fn node(&self) -> &str {
        &self.node
    }

    fn providers(&self) -> Vec<Partition> {
        self.state.lock().roster.own.edition.providers.clone()
    }
}

impl State {
    fn new(roster: Roster) -> State {
        State {
            mode: watch::Sender::new(Mode::Joining),
            link: None,
            failure: None,
            outbox: VecDeque::new(),
            has_mail: Arc::default(),
            kept: Vec::new(),
            incidents: VecDeque::new(),
            roster,
            leases: Leases::default(),
            known: Known::default(),
            share: None,
            write_backs: 0,
            has_written_back: false,
            gates_changed: HashMap::new(),
            lost_at: None,
            overflowing: HashSet::new(),
        }
    }

    fn link(&self) -> Result<&Link, StoreError> {
        self.link.as_ref().ok_or_else(|| self.down())
    }

    fn down(&self) -> StoreError {
        self.failure.clone().unwrap_or_else(|| StoreError("the store is not connected".into()))
    }
}

#[async_trait]
impl Store for Redis {
    async fn take(&self, request: &Arc<BudgetRequest>) -> Result<TakeOutcome, StoreError> {
        self.judge(request, Wish::Take(None)).await
    }

    async fn take_waiting(
        &self,
        request: &Arc<BudgetRequest>,
        patience: Duration,
    ) -> Result<TakeOutcome, StoreError> {
        self.judge(request, Wish::Take(Some(patience))).await
    }

    async fn peek(&self, request: &BudgetRequest) -> Result<Availability, StoreError> {
        Ok(self.judge(&Arc::new(request.clone()), Wish::Look).await?.into_outlook())
    }

    async fn order(
        &self,
        provider: &Partition,
        scope: &Scope,
        order: PauseUpdate,
    ) -> Result<PauseState, StoreError> {
        let shared = self.request(provider, &Step::Order { scope, order: (&order).into() }).await;
        // The store would undo a resume when it came back.
        if shared.is_ok() || matches!(order, PauseUpdate::Resume { .. }) {
            return shared;
        }
        let (mut state, key) = (self.state.lock(), (provider.clone(), scope.clone()));
        let gate = state.known.gates.entry(key.clone()).or_default();
        gate.apply(&order, self.clock.now());
        let gate = gate.clone();
        if state.link.is_some() {
            let step = Step::Order { scope, order: wire::PauseUpdate::Merge { gate: &gate } };
            state.send(Job::new(provider, &step, pump::Then::Keep));
        }
        state.gates_changed.insert(key, self.clock.now());
        Ok(gate)
    }

    async fn gates(&self) -> Result<Vec<(Partition, Scope, PauseState)>, StoreError> {
        let mut gates = std::collections::BTreeMap::new();
        if self.link().is_err() {
            gates.extend(self.state.lock().known.gates.clone());
        } else {
            for provider in &self.providers() {
                let note = |(scope, gate)| drop(gates.insert((provider.clone(), scope), gate));
                self.each_page(provider, |cursor| Step::Gates { cursor }, note).await?;
            }
        }
        Ok(gates.into_iter().map(|((provider, scope), gate)| (provider, scope, gate)).collect())
    }

    async fn meters(
        &self,
        provider: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> Result<(), StoreError> {
        let show = |(scope, meter): (Scope, Meter)| visit(&scope, &meter);
        self.each_page(provider, |cursor| Step::Meters { limit, only, cursor }, show).await
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn record(&self, incident: Incident) {
        let incidents = &mut self.state.lock().incidents;
        if incidents.len() >= MAX_UNWRITTEN_INCIDENTS {
            incidents.pop_front();
        }
        incidents.push_back(incident);
        self.has_incidents.notify_one();
    }

    async fn incidents(
        &self,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Incident>, StoreError> {
        self.write_waiting_incidents(&self.link()?).await?;
        self.read_incidents(before, limit).await
    }

    fn trouble(&self) -> Option<String> {
        let state = self.state.lock();
        let failure = state.failure.as_ref().map(ToString::to_string);
        failure.or_else(|| state.roster.outranked.then(|| OTHER_SECRET.into()))
    }

    fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
    }

    fn follow(&self, policy: PolicySummary) {
        self.state.lock().roster.set_edition(policy);
        self.report_now.notify_one();
    }

    fn shared(self: Arc<Self>) -> Option<Arc<Redis>> {
        Some(self)
    }

    fn peers(&self) -> Option<Peers> {
        Some(self.state.lock().roster.peers())
    }

    async fn close(&self) -> Result<(), StoreError> {
        let written = async {
            let link = self.link()?;
            self.flush(&self.providers()).await?;
            self.write_waiting_incidents(&link).await.map(|()| link)
        };
        let written = written.await;
        self.session.get().into_iter().for_each(AbortHandle::abort);
        if let Err(error) = async { self.leave(&written?).await }.await {
            tracing::warn!(%error, "what this node spent without the store is not written back");
        }
        Ok(())
    }
}
