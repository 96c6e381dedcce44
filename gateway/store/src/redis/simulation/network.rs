//! The connections between the nodes and Redis. Each keeps its order, as TCP does. What is on its way
//! when a connection is cut arrives late, once that is mended, or never.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outpace_core::model::Time;
use outpace_core::testing::START;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::server::Server;
use crate::redis::connection::{Connection, Connector, OnPush, Push};
use crate::redis::scripts::Script;
use crate::{StoreError, StoreResult};

pub const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Both,
    ToRedis,
    FromRedis,
    /// The connection is closed at once, and no other can be made.
    Refused,
}

/// The way between one node and Redis.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub cut: Option<Cut>,
    /// Each way takes up to this long.
    pub delay: Duration,
    /// The node's process does not run.
    pub is_paused: bool,
}

#[derive(Clone)]
pub struct Network {
    server: Server,
    began: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_down: bool,
    /// Each open connection's number, node and way back to that node.
    open: Vec<(u64, usize, Pipe<Down>)>,
    made: u64,
}

enum Down {
    Reply(oneshot::Sender<StoreResult<Vec<Vec<u8>>>>, StoreResult<Vec<Vec<u8>>>),
    Message(Vec<u8>),
    Closed,
}

type Run = (&'static Script, Vec<String>, Vec<Vec<u8>>, oneshot::Sender<StoreResult<Vec<Vec<u8>>>>);

/// One direction of a connection.
struct Pipe<T>(mpsc::UnboundedSender<(Instant, T)>, watch::Receiver<Route>);

pub struct NodeConnector {
    pub network: Network,
    pub node: usize,
    pub route: watch::Receiver<Route>,
}

struct SimulatedConnection(Pipe<Run>, Network, u64);

impl<T: Send + 'static> Pipe<T> {
    fn new(
        route: &watch::Receiver<Route>,
        is_open: fn(&Route) -> bool,
        mut deliver: impl FnMut(T) + Send + 'static,
    ) -> Pipe<T> {
        let ((sender, mut receiver), mut watched) = (mpsc::unbounded_channel(), route.clone());
        tokio::spawn(async move {
            while let Some((due, item)) = receiver.recv().await {
                sleep_until(due).await;
                let _ = watched.wait_for(is_open).await.map(drop).map(|()| deliver(item));
            }
        });
        Pipe(sender, route.clone())
    }

    fn send(&self, item: T) {
        let delay = self.1.borrow().delay.mul_f64(fastrand::f64());
        let _ = self.0.send((Instant::now() + delay, item));
    }
}

impl Network {
    pub fn new(server: Server) -> Network {
        Network { server, began: Instant::now(), state: Arc::default() }
    }

    pub fn now(&self) -> Time {
        START + self.began.elapsed()
    }

    /// While Redis is down it closes every connection, after what it has already sent.
    pub fn set_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
        self.close(|_| is_down);
    }

    pub fn close(&self, is_meant: impl Fn(usize) -> bool) {
        for (.., pipe) in self.state.lock().open.extract_if(.., |(_, node, _)| is_meant(*node)) {
            pipe.send(Down::Closed);
        }
    }

    /// A run that was sent before its connection closed is still run, unless Redis is down.
    fn run(&self, connection: u64, (script, keys, arguments, reply): Run) {
        let state = self.state.lock();
        if state.is_down {
            return;
        }
        let output = self.server.run(script, &keys, &arguments, self.now());
        for message in output.iter().flat_map(|(_, messages)| messages) {
            state.open.iter().for_each(|(.., pipe)| pipe.send(Down::Message(message.clone())));
        }
        if let Some((.., pipe)) = state.open.iter().find(|(number, ..)| *number == connection) {
            pipe.send(Down::Reply(reply, output.map(|(results, _)| results)));
        }
    }
}

#[async_trait]
impl Connector for NodeConnector {
    async fn connect(&self, on_push: OnPush) -> StoreResult<Box<dyn Connection>> {
        let Route { cut, delay, .. } = *self.route.borrow();
        sleep(if cut.is_some_and(|cut| cut != Cut::Refused) { TIMEOUT } else { delay }).await;
        let mut state = self.network.state.lock();
        if cut.is_some() || self.route.borrow().cut.is_some() || state.is_down {
            return Err(StoreError("no connection".into()));
        }
        let reaches_node =
            |it: &Route| !it.is_paused && !matches!(it.cut, Some(Cut::Both | Cut::FromRedis));
        let down = Pipe::new(&self.route, reaches_node, move |item| match item {
            Down::Reply(sender, reply) => drop(sender.send(reply)),
            Down::Message(bytes) => on_push(Push::Message(&bytes)),
            Down::Closed => on_push(Push::Closed),
        });
        state.made += 1;
        let (network, number) = (self.network.clone(), state.made);
        state.open.push((number, self.node, down));
        let reaches_redis = |it: &Route| !matches!(it.cut, Some(Cut::Both | Cut::ToRedis));
        let up = Pipe::new(&self.route, reaches_redis, move |run| network.run(number, run));
        Ok(Box::new(SimulatedConnection(up, self.network.clone(), number)))
    }
}

#[async_trait]
impl Connection for SimulatedConnection {
    async fn run(
        &self,
        script: &'static Script,
        keys: &[String],
        arguments: &[Vec<u8>],
    ) -> StoreResult<Vec<Vec<u8>>> {
        let (sender, reply) = oneshot::channel();
        self.0.send((script, keys.to_vec(), arguments.to_vec(), sender));
        match reply.await {
            Ok(reply) => reply,
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for SimulatedConnection {
    fn drop(&mut self) {
        self.1.state.lock().open.retain(|(number, ..)| *number != self.2);
    }
}
