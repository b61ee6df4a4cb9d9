//! The console's one channel to one agent. When that agent is lost, it moves to another.

mod dial;
mod worker;

use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, mpsc};
use zwerm_core::cluster::{Duration, Event};
use zwerm_core::diagnosis::{ClusterState, Patch};
use zwerm_proto::command::{Command, CommandId, CommandResult};
use zwerm_proto::console::Watch;
use zwerm_proto::{Failure, FailureKind};

pub use self::dial::{Connected, connect, dial_any, issue, request};
use self::worker::Worker;
use crate::cli::Global;
use crate::context::Access;
use crate::orders::{Order, Reach};

const QUEUE: usize = 4_096;

pub enum News {
    ClusterState(ClusterState),
    /// To the cluster state before it. Only [`Link::next_raw`] gives these.
    Patch(Patch),
    /// Each event comes once, even across a change of agent.
    Events(Vec<Event>),
    Result(CommandId, CommandResult),
    /// The link goes on trying.
    Lost(Failure),
}

/// What a link is opened for. All but the first have the events too.
#[derive(Clone, Copy, PartialEq)]
pub enum Wish {
    ClusterStates,
    Screen,
    Events,
    Record,
}

impl Wish {
    fn watch(self) -> Watch {
        Watch {
            events: self != Self::ClusterStates,
            patches: true,
            pace: Duration::from_millis(match self {
                Self::ClusterStates => 0,
                Self::Screen => 250,
                Self::Events | Self::Record => 500,
            }),
            mark: rand::random::<u32>().into(),
        }
    }
}

enum Errand {
    Command(Box<Command>),
    Watch(Watch),
}

/// The link that the commands of a script take turns at.
pub type Kept = Arc<OnceLock<Link>>;

#[derive(Clone)]
pub struct Link {
    pub access: Arc<Access>,
    pub reach: Reach,
    errands: mpsc::Sender<Errand>,
    news: Arc<Mutex<mpsc::Receiver<(u64, News)>>>,
    /// News with another is for an earlier user of the connection.
    mark: u64,
    cluster_state: Option<ClusterState>,
    /// Its connection is older than it is, and may have been lost long ago.
    pub is_second_hand: bool,
}

impl Link {
    pub fn open(access: Access, wish: Wish) -> Self {
        let reach = match &access {
            Access::Context(context) => Reach::Role(context.credential.identity().role),
            Access::Socket(_) => Reach::OwnNode,
        };
        let (access, watch) = (Arc::new(access), wish.watch());
        let (errands, queue) = mpsc::channel(QUEUE);
        let (sender, news) = mpsc::channel(4);
        tokio::spawn(Worker::new(access.clone(), watch, queue, sender).run());
        Self {
            access,
            reach,
            errands,
            news: Arc::new(Mutex::new(news)),
            mark: watch.mark,
            cluster_state: None,
            is_second_hand: false,
        }
    }

    /// To the cluster that the options name.
    pub fn of(global: &Global, wish: Wish) -> anyhow::Result<Self> {
        let mut link = match global.kept.as_ref().and_then(|kept| kept.get()) {
            Some(kept) => kept.again(wish),
            None => Self::open(Access::choose(global)?, wish),
        };
        (global.kept.iter()).for_each(|kept| _ = kept.set(link.clone()));
        if global.read_only {
            link.reach = Reach::ReadOnly;
        }
        Ok(link)
    }

    /// It takes this one's place on the connection, and starts with a fresh cluster state.
    pub fn again(&self, wish: Wish) -> Self {
        let watch = wish.watch();
        self.errands.try_send(Errand::Watch(watch)).ok();
        Self {
            mark: watch.mark,
            cluster_state: None,
            is_second_hand: true,
            ..self.clone()
        }
    }

    pub async fn next_raw(&mut self) -> News {
        let mut queue = self.news.lock().await;
        loop {
            match queue.recv().await {
                Some((mark, news)) if mark == self.mark => return news,
                Some(_) => {}
                None => return std::future::pending().await,
            }
        }
    }

    /// As `next_raw`, with a whole cluster state in place of each patch.
    pub async fn next(&mut self) -> News {
        match (self.next_raw().await, &mut self.cluster_state) {
            (News::ClusterState(cluster_state), kept) => {
                News::ClusterState(kept.insert(cluster_state).clone())
            }
            (News::Patch(patch), Some(cluster_state)) => {
                cluster_state.apply(patch);
                News::ClusterState(cluster_state.clone())
            }
            (news, _) => news,
        }
    }

    /// Its result will come as news, under the id that is returned.
    pub fn send(&self, order: Order) -> Result<CommandId, Failure> {
        let command = issue(order);
        let (id, errand) = (command.id, Errand::Command(command.into()));
        (self.errands.try_send(errand).map(|()| id)).map_err(|_| {
            FailureKind::Failed.because(format!("more than {QUEUE} commands are waiting"))
        })
    }
}
