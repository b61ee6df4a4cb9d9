//! The console's connection to one agent. A background task holds it, and moves to another agent
//! when that one is lost.
//!
//! Start at `Connection::open`. Then `next` receives updates, and `send` queues a request. Each
//! subscription has a random *mark*, which the agent repeats, so that updates for an earlier
//! subscription can be dropped.

mod task;

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use zwerm_core::cluster::{Duration, Event};
use zwerm_core::diagnosis::{ClusterState, Patch};
use zwerm_proto::command::{Command, CommandId, CommandResult};
use zwerm_proto::console::Watch;
use zwerm_proto::{Failure, FailureKind};

use self::task::ConnectionTask;
use super::dial::{Access, new_command};
use crate::operation::{AgentRequest, Permission};

/// The most commands that may wait to be sent. Beyond that, [`Connection::send`] fails.
const MAX_QUEUED: usize = 4_096;

/// What arrives on a connection.
pub enum Incoming {
    ClusterState(ClusterState),
    /// A change to the previous cluster state. Only [`Connection::next_raw`] returns patches.
    Patch(Patch),
    /// Each event comes once, even across a change of agent.
    Events(Vec<Event>),
    /// The result of a request, under the id that [`Connection::send`] returned.
    Result(CommandId, CommandResult),
    /// No agent answers at the moment. The connection keeps trying.
    Lost(Failure),
}

/// What the agent is asked to send, and how often.
#[derive(Clone, Copy, PartialEq)]
pub enum Subscription {
    /// Every change of the cluster's state at once, and no events.
    StateOnly,
    /// The state at most four times a second, and the events.
    Screen,
    /// The state at most twice a second, and the events.
    Events,
}

impl Subscription {
    /// The request for this subscription, with a new mark.
    fn to_watch(self) -> Watch {
        Watch {
            events: self != Self::StateOnly,
            pace: Duration::from_millis(match self {
                Self::StateOnly => 0,
                Self::Screen => 250,
                Self::Events => 500,
            }),
            mark: rand::random::<u32>().into(),
        }
    }
}

/// What a [`Connection`] hands its task to send.
enum Outgoing {
    Command(Box<Command>),
    Watch(Watch),
}

/// A handle to the background task. Successive handles may share a task, as the commands of a
/// script do.
#[derive(Clone)]
pub struct Connection {
    pub access: Arc<Access>,
    /// What this console may command.
    pub permission: Permission,
    outgoing: mpsc::Sender<Outgoing>,
    /// Messages from the task, each with the mark of the subscription that it belongs to.
    incoming: Arc<Mutex<mpsc::Receiver<(u64, Incoming)>>>,
    /// A random id of this handle's subscription. Messages with another mark were meant for an
    /// earlier handle, and are dropped.
    mark: u64,
    /// The latest state, to which [`Self::next`] applies patches.
    cluster_state: Option<ClusterState>,
    /// The task is older than this handle, so its first `Lost` may be out of date.
    pub(super) is_reused: bool,
}

impl Connection {
    /// Starts the task that connects and subscribes. It returns at once: a failure to connect
    /// arrives as `Incoming::Lost`.
    pub fn open(access: Access, subscription: Subscription) -> Self {
        let access = Arc::new(access);
        let watch = subscription.to_watch();
        let (outgoing, to_send) = mpsc::channel(MAX_QUEUED);
        let (received, incoming) = mpsc::channel(4);
        tokio::spawn(ConnectionTask::new(access.clone(), watch, to_send, received).run());
        Self {
            permission: access.permission(),
            access,
            outgoing,
            incoming: Arc::new(Mutex::new(incoming)),
            mark: watch.mark,
            cluster_state: None,
            is_reused: false,
        }
    }

    /// A new handle to the same task. It replaces `self`, and first receives a whole, fresh cluster
    /// state.
    pub fn resubscribe(&self, subscription: Subscription) -> Self {
        let watch = subscription.to_watch();
        self.outgoing.try_send(Outgoing::Watch(watch)).ok();
        Self {
            mark: watch.mark,
            cluster_state: None,
            is_reused: true,
            ..self.clone()
        }
    }

    /// The next thing to arrive, with patches as the agent sent them.
    pub async fn next_raw(&mut self) -> Incoming {
        let mut queue = self.incoming.lock().await;
        loop {
            match queue.recv().await {
                Some((mark, incoming)) if mark == self.mark => return incoming,
                Some(_) => {}
                None => return std::future::pending().await,
            }
        }
    }

    /// As [`Self::next_raw`], with the whole patched state in place of each patch.
    pub async fn next(&mut self) -> Incoming {
        match (self.next_raw().await, &mut self.cluster_state) {
            (Incoming::ClusterState(cluster_state), latest) => {
                *latest = Some(cluster_state.clone());
                Incoming::ClusterState(cluster_state)
            }
            (Incoming::Patch(patch), Some(latest)) => {
                latest.apply(patch);
                Incoming::ClusterState(latest.clone())
            }
            (other, _) => other,
        }
    }

    /// Queues a request. Its result will arrive under the id that is returned.
    pub fn send(&self, request: AgentRequest) -> Result<CommandId, Failure> {
        let command = new_command(request);
        let id = command.id;
        match self.outgoing.try_send(Outgoing::Command(command.into())) {
            Ok(()) => Ok(id),
            Err(_) => {
                let text = format!("more than {MAX_QUEUED} commands are waiting");
                Err(FailureKind::Failed.because(text))
            }
        }
    }
}
