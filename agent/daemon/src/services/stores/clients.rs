//! An endpoint's connections, and the replies that wait for each.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use tokio::sync::Notify;
use zwerm_core::cluster::{Duration, Moment};
use zwerm_core::store::{ClientNo, Process, Reply};

use crate::node::clock;

/// A client has one request and one wait under way at most, so a sound home never fills this.
const MAX_REPLIES: usize = 4;
/// For all clients that have stalled for longer than the grace.
const MAX_HELD: usize = 128 << 20;
const GRACE: Duration = Duration::from_secs(1);

pub struct Seat {
    pub number: ClientNo,
    pub since: Moment,
    /// The inode of its own socket, until its process has been looked for, if that is on this machine.
    pub peer_socket: Cell<Option<u64>>,
    pub process: Cell<Process>,
    /// It cannot go on without the home.
    pub is_expecting: Cell<bool>,
    /// Cancels that the endpoint has answered itself, and the home has yet to.
    pub cancels_owed: Cell<usize>,
    /// The bytes of a reply that it does not read or a request that it does not finish, and since when.
    pub held: Cell<Option<(usize, Moment)>>,
    pub evicted: Notify,
    replies: RefCell<VecDeque<Reply>>,
    arrived: Notify,
}

pub struct Holding<'a>(&'a Seat);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.0.held.set(None);
    }
}

impl Seat {
    pub fn hold(&self, bytes: usize) -> Holding<'_> {
        self.held.set(Some((bytes, clock::now())));
        Holding(self)
    }

    /// Dropping it loses nothing.
    pub async fn reply(&self) -> Reply {
        loop {
            if let Some(reply) = self.replies.borrow_mut().pop_front() {
                return reply;
            }
            self.arrived.notified().await;
        }
    }

    pub fn deliver(&self, reply: Reply) {
        let (owed, mut replies) = (self.cancels_owed.get(), self.replies.borrow_mut());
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
    seats: RefCell<BTreeMap<ClientNo, Rc<Seat>>>,
    count: Cell<u64>,
    /// Wakes those who wait until the home can take their requests.
    pub room: Notify,
    /// The endpoint's status should be renewed now.
    pub news: Notify,
}

impl Clients {
    pub fn seat(&self, peer_socket: Option<u64>) -> Rc<Seat> {
        let seat = Rc::new(Seat {
            number: ClientNo(self.count.replace(self.count.get() + 1)),
            since: clock::now(),
            peer_socket: peer_socket.into(),
            process: Cell::default(),
            is_expecting: Cell::default(),
            cancels_owed: Cell::default(),
            held: Cell::default(),
            evicted: Notify::new(),
            replies: RefCell::default(),
            arrived: Notify::new(),
        });
        self.seats.borrow_mut().insert(seat.number, seat.clone());
        seat
    }

    pub fn unseat(&self, client: ClientNo) {
        self.seats.borrow_mut().remove(&client);
    }

    pub fn len(&self) -> usize {
        self.seats.borrow().len()
    }

    pub fn all(&self) -> Vec<Rc<Seat>> {
        self.seats.borrow().values().cloned().collect()
    }

    pub fn deliver(&self, client: ClientNo, reply: Reply) {
        if let Some(seat) = self.seats.borrow().get(&client) {
            seat.deliver(reply);
        }
    }

    /// Closes those that have stalled longest, until the rest hold no more than they may.
    pub fn evict_hoarders(&self) {
        let mut holders: Vec<_> = self
            .all()
            .into_iter()
            .filter_map(|seat| Some((seat.held.get()?, seat)))
            .collect();
        holders.sort_by_key(|((_, since), _)| std::cmp::Reverse(*since));
        let mut total = 0;
        for ((bytes, since), seat) in holders {
            total += bytes;
            if total > MAX_HELD && clock::now() - since > GRACE {
                seat.evicted.notify_one();
            }
        }
    }

    pub fn refuse_all(&self, cause: &str) {
        self.all().iter().for_each(|seat| {
            seat.deliver(Reply::Refused {
                cause: cause.to_owned(),
            })
        });
        self.room.notify_waiters();
    }
}
