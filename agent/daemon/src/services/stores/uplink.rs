//! An endpoint's connection to a home on another node. It keeps each request until the home has
//! confirmed it, and resends the unconfirmed requests on each new lane.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, Moment};
use zwerm_core::store::{ClientNo, Outbox, Request, Resume};
use zwerm_net::ConnectError;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_proto::store::{Batch, Hello, Replies, Welcome};

use super::clients::Clients;
use super::context::StoreContext;
use super::link;
use crate::node::clock;

/// With this many bytes unconfirmed, clients wait.
const WINDOW: usize = 32 << 20;
/// The first and the longest pause before reconnecting.
const MIN_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
const BACKOFF_GROWTH: f64 = 1.5;

pub struct Uplink {
    context: Arc<StoreContext>,
    clients: Rc<Clients>,
    state: RefCell<State>,
    has_output: Notify,
}

struct State {
    /// A random id for this sequence of request numbers. It changes when the numbering restarts.
    /// This is unrelated to sharing's epochs.
    epoch: u64,
    /// The home has not welcomed this epoch yet.
    is_new: bool,
    /// The requests that the home has not confirmed.
    outbox: Outbox<(ClientNo, Request)>,
    /// The size of the unconfirmed requests.
    bytes: usize,
    /// How many replies have been received.
    heard: u64,
    /// `None` while a lane to the home is open and welcomed.
    disconnected_since: Option<Moment>,
}

impl State {
    fn new() -> Self {
        Self {
            epoch: rand::random(),
            is_new: true,
            outbox: Outbox::default(),
            bytes: 0,
            heard: 0,
            disconnected_since: Some(clock::now()),
        }
    }
}

impl Uplink {
    pub fn start(context: Arc<StoreContext>, clients: Rc<Clients>) -> Rc<Self> {
        let uplink = Rc::new(Self {
            context,
            clients,
            state: State::new().into(),
            has_output: Notify::new(),
        });
        tokio::task::spawn_local(uplink.clone().run());
        uplink
    }

    pub fn has_room(&self) -> bool {
        self.state.borrow().bytes < WINDOW
    }

    pub fn disconnected_since(&self) -> Option<Moment> {
        self.state.borrow().disconnected_since
    }

    /// Queues a request. Returns how many requests the home must confirm to cover it.
    pub fn send(&self, client: ClientNo, request: Request) -> u64 {
        let state = &mut *self.state.borrow_mut();
        state.bytes += request.weight();
        state.outbox.push((client, request));
        self.has_output.notify_one();
        state.outbox.end()
    }

    pub fn confirmed(&self) -> u64 {
        self.state.borrow().outbox.confirmed()
    }

    /// Keeps a lane to the home, and reconnects with a backoff.
    async fn run(self: Rc<Self>) {
        let mut pause = MIN_BACKOFF;
        loop {
            if let Err(error) = self.run_link().await {
                tracing::debug!(
                    "the link to store {} has ended: {error}",
                    self.context.record.spec.name
                );
            }
            if self.disconnected_since().is_none() {
                self.state.borrow_mut().disconnected_since = Some(clock::now());
                pause = MIN_BACKOFF;
            }
            clock::sleep(pause).await;
            pause = (pause * BACKOFF_GROWTH).min(MAX_BACKOFF);
        }
    }

    /// Connects, resumes where the home left off, and runs until the lane fails.
    async fn run_link(&self) -> Result<(), ConnectError> {
        let cluster = &self.context.cluster;
        let record = &self.context.record;
        let home = &record.spec.home;
        let name = record.spec.name.clone();
        let resume = {
            let state = self.state.borrow();
            Resume {
                epoch: state.epoch,
                is_new: state.is_new,
                confirmed: state.outbox.confirmed(),
                taken: state.outbox.end(),
                heard: state.heard,
            }
        };
        let purpose = Purpose::Store(Hello {
            name,
            id: record.id,
            resume,
        });
        let mut channel = cluster
            .network
            .open(home, LaneClass::Control, &purpose)
            .await?;
        let Welcome { applied } = timeout(link::IDLE_TIMEOUT.into(), Cbor.read(&mut channel.lane))
            .await
            .map_err(io::Error::from)??;
        let Some(applied) =
            applied.filter(|applied| self.state.borrow().outbox.can_resume(*applied))
        else {
            self.state.replace(State::new());
            self.clients.refuse_all(&format!("the store's home {home} has lost track of it, through a power cut or a long separation"));
            return Ok(());
        };
        {
            let state = &mut *self.state.borrow_mut();
            state.is_new = false;
            state.disconnected_since = None;
        }
        self.confirm(applied);
        self.clients.status_changed.notify_one();
        let next = |first| {
            let state = self.state.borrow();
            Ok(Batch {
                first,
                messages: state.outbox.batch(first, |(_, request)| request.weight()),
                had: state.heard,
            })
        };
        Ok(link::run_link(
            &mut channel.lane,
            applied,
            &self.has_output,
            next,
            |replies| self.receive_replies(replies),
        )
        .await?)
    }

    /// Hands a batch of the home's replies to their clients, and drops the requests that it
    /// confirms.
    fn receive_replies(
        &self,
        Replies {
            first,
            messages,
            had,
        }: Replies,
    ) -> io::Result<()> {
        if first != self.state.borrow().heard {
            return Err(io::Error::other("its replies are out of order"));
        }
        self.state.borrow_mut().heard += messages.len() as u64;
        self.confirm(had);
        for (client, reply) in messages {
            self.clients.deliver(client, reply);
        }
        Ok(())
    }

    /// Drops the requests up to `count`, which the home has applied, and wakes the clients that
    /// wait for room.
    fn confirm(&self, count: u64) {
        let state = &mut *self.state.borrow_mut();
        state.bytes -= state
            .outbox
            .confirm(count)
            .map(|(_, request)| request.weight())
            .sum::<usize>();
        self.clients.room.notify_waiters();
    }
}
