//! The clients of an endpoint, and the replies that wait for each.
//!
//! A store's thread has one `Clients`. The home or the uplink delivers replies to it, and each
//! connection's task awaits its own.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use tokio::sync::Notify;
use zwerm_core::cluster::{Duration, Moment};
use zwerm_core::store::{ClientNo, Process, Reply};

use crate::node::clock;

/// A client has at most one request and one wait under way, so a correct home never exceeds this.
const MAX_REPLIES: usize = 4;
/// The most bytes that are buffered for all clients that have stalled for longer than [`GRACE`].
const MAX_BUFFERED: usize = 128 << 20;
const GRACE: Duration = Duration::from_secs(1);

/// What the endpoint knows of one connection.
pub struct ClientState {
    pub number: ClientNo,
    /// When the client connected.
    pub since: Moment,
    /// The inode of the client's socket, if it is on this machine and its process is still unknown.
    pub peer_socket: Cell<Option<u64>>,
    pub process: Cell<Process>,
    /// The client is blocked until the home answers.
    pub awaits_home: Cell<bool>,
    /// How many cancels the endpoint has answered itself. The home's answers to those are dropped.
    pub cancels_owed: Cell<usize>,
    /// `None` unless the client is in the middle of a request or a reply.
    pub buffered: Cell<Option<Buffered>>,
    /// Tells its connection to close.
    pub evicted: Notify,
    replies: RefCell<VecDeque<Reply>>,
    arrived: Notify,
}

/// The memory held for a stalled client: a reply that it is not reading, or a request that it has
/// not finished.
#[derive(Clone, Copy)]
pub struct Buffered {
    bytes: usize,
    since: Moment,
}

/// Counts a buffer against [`MAX_BUFFERED`] until it is dropped.
pub struct BufferGuard<'a> {
    client: &'a ClientState,
}

impl Drop for BufferGuard<'_> {
    fn drop(&mut self) {
        self.client.buffered.set(None);
    }
}

impl ClientState {
    pub fn track_buffer(&self, bytes: usize) -> BufferGuard<'_> {
        let since = clock::now();
        self.buffered.set(Some(Buffered { bytes, since }));
        BufferGuard { client: self }
    }

    /// The client's next reply. This is cancel safe.
    pub async fn reply(&self) -> Reply {
        loop {
            if let Some(reply) = self.replies.borrow_mut().pop_front() {
                return reply;
            }
            self.arrived.notified().await;
        }
    }

    /// Queues a reply for the client, unless it belongs to a wait that the endpoint has already
    /// cancelled.
    pub fn deliver(&self, reply: Reply) {
        let owed = self.cancels_owed.get();
        let mut replies = self.replies.borrow_mut();
        match reply {
            Reply::Released if owed > 0 => {}
            Reply::Cancelled if owed > 0 => self.cancels_owed.set(owed - 1),
            _ if replies.len() >= MAX_REPLIES => {}
            reply => replies.push_back(reply),
        }
        self.arrived.notify_one();
    }
}

#[derive(Default)]
pub struct Clients {
    states: RefCell<BTreeMap<ClientNo, Rc<ClientState>>>,
    next_number: Cell<u64>,
    /// Wakes the clients that wait until the home can take their requests.
    pub room: Notify,
    /// Makes the store's thread renew its status at once.
    pub status_changed: Notify,
}

impl Clients {
    pub fn add(&self, peer_socket: Option<u64>) -> Rc<ClientState> {
        let state = Rc::new(ClientState {
            number: ClientNo(self.next_number.replace(self.next_number.get() + 1)),
            since: clock::now(),
            peer_socket: peer_socket.into(),
            process: Cell::default(),
            awaits_home: Cell::default(),
            cancels_owed: Cell::default(),
            buffered: Cell::default(),
            evicted: Notify::new(),
            replies: RefCell::default(),
            arrived: Notify::new(),
        });
        self.states.borrow_mut().insert(state.number, state.clone());
        state
    }

    pub fn remove(&self, client: ClientNo) {
        self.states.borrow_mut().remove(&client);
    }

    pub fn len(&self) -> usize {
        self.states.borrow().len()
    }

    pub fn all(&self) -> Vec<Rc<ClientState>> {
        self.states.borrow().values().cloned().collect()
    }

    pub fn deliver(&self, client: ClientNo, reply: Reply) {
        if let Some(state) = self.states.borrow().get(&client) {
            state.deliver(reply);
        }
    }

    /// Closes the clients that have stalled longest, until the rest are within [`MAX_BUFFERED`].
    pub fn evict_stalled(&self) {
        let mut stalled: Vec<_> = self
            .all()
            .into_iter()
            .filter_map(|state| Some((state.buffered.get()?, state)))
            .collect();
        // Newest first, so that those beyond the limit are the ones that have stalled longest.
        stalled.sort_by_key(|(buffered, _)| std::cmp::Reverse(buffered.since));
        let mut total = 0;
        for (Buffered { bytes, since }, state) in stalled {
            total += bytes;
            if total > MAX_BUFFERED && clock::now() - since > GRACE {
                state.evicted.notify_one();
            }
        }
    }

    pub fn refuse_all(&self, cause: &str) {
        for state in self.all() {
            state.deliver(Reply::Refused {
                cause: cause.to_owned(),
            });
        }
        self.room.notify_waiters();
    }
}
