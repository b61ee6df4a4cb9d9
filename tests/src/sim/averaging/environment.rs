//! What the simulated nodes share: the event queue, the network, and the one RNG.
//!
//! Start at [`Environment`], which queues [`Event`]s. A node is given by its index, so 2 is `n2`.

use std::collections::BTreeMap;
use std::sync::Arc;

use zwerm_core::averaging::{Message, Resume};
use zwerm_core::cluster::{Duration, NodeId, NodeName};

use super::faults::Fault;
use super::invariants::Invariants;
use super::node::{MemberAnnouncement, Node};
use super::scenario::Scenario;
use super::trainer::TrainerAction;
use crate::sim::lanes::Packet;
use crate::sim::network::Network;
use crate::sim::random::Rng;

/// Something that happens to one node.
#[derive(Clone)]
pub enum Input {
    /// The failure detector's periodic timer. The number counts from 0 to 3, and at 0 the node also
    /// sends its heartbeat.
    Beat(u8),
    /// Wakes the node because a deadline of its averaging machine has come.
    Tick,
    /// A heartbeat arrives from that node, with the member lists that it announces.
    Heartbeat(NodeId, Arc<[MemberAnnouncement]>),
    /// A message of the averaging protocol arrives from that node.
    Message(NodeId, Box<Message>),
    /// Tensors arrive on a lane.
    Packet(Packet),
    /// The connection to a node that crashed has closed.
    Closed(NodeName),
    /// A node has said that it is stopping.
    Left(NodeId),
    /// The node's trainer of that index acts.
    Trainer(usize, TrainerAction),
}

/// An entry of the event queue.
pub enum Event {
    Fault(Fault),
    /// An input for the node of that index. If an incarnation is given, the input is dropped when
    /// the node has restarted since.
    Input(usize, Option<NodeId>, Input),
}

/// All of the simulated world but the nodes, so that one node can be borrowed beside it.
pub struct Environment {
    pub rng: Rng,
    /// The *world time*: the true time since the start. Each node reads it through a skewed clock.
    pub now: Duration,
    pub scenario: Scenario,
    pub network: Network,
    /// The events to come, by their time and then by their number from `queued`.
    pub queue: BTreeMap<(Duration, u64), Event>,
    /// How many events have ever been queued. It keeps events of the same time in order.
    pub queued: u64,
    pub invariants: Invariants,
    /// When the last fault is over.
    pub calm_from: Duration,
    /// What each trainer remembers across a restart of its agent, by node and trainer.
    pub resume_states: BTreeMap<(usize, usize), Resume>,
    /// Every event is printed.
    pub trace: bool,
}

impl Environment {
    pub fn log(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:10.6} {what}", self.now.as_secs_f64());
        }
    }

    /// Queues any event, to happen after `delay`.
    pub fn after(&mut self, delay: Duration, event: Event) {
        self.queued += 1;
        self.queue.insert((self.now + delay, self.queued), event);
    }

    /// Queues a node's own timer: as [`Self::after`], for an input that only this incarnation of
    /// `node` gets.
    pub fn later(&mut self, index: usize, node: &Node, delay: Duration, input: Input) {
        self.after(delay, Event::Input(index, Some(node.id.clone()), input));
    }

    /// Sends a control message, which the network may lose or repeat. Tensors go by [`Self::ship`].
    pub fn send(&mut self, from: usize, to: usize, input: &Input) {
        for delay in self.network.datagram(&mut self.rng, from, to) {
            self.after(delay, Event::Input(to, None, input.clone()));
        }
    }

    pub fn broadcast(&mut self, from: usize, input: &Input) {
        for to in (0..self.scenario.trainers.len()).filter(|&to| to != from) {
            self.send(from, to, input);
        }
    }

    /// Sends tensors over lanes. Unlike with [`Self::send`], each packet arrives exactly once,
    /// unless its path is cut or stalled.
    pub fn ship(&mut self, from: usize, packets: Vec<Packet>) {
        for packet in packets {
            let to = index_of(&packet.to.node.name);
            if let Some(delay) = self.network.lane(&mut self.rng, from, to) {
                self.after(delay, Event::Input(to, None, Input::Packet(packet)));
            }
        }
    }
}

pub fn index_of(name: &NodeName) -> usize {
    name.as_str()[1..]
        .parse()
        .expect("simulated nodes are n0, n1, ...")
}
