//! What the simulated nodes share: the event queue, the network, and the one RNG.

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
    /// A tick of the failure detector. Every fourth one sends a heartbeat.
    Beat(u8),
    Tick,
    Heartbeat(NodeId, Arc<[MemberAnnouncement]>),
    Message(NodeId, Box<Message>),
    Packet(Packet),
    /// The connection to a node that crashed has closed.
    Closed(NodeName),
    /// A node has said that it is stopping.
    Left(NodeId),
    Trainer(usize, TrainerAction),
}

/// An entry of the event queue.
pub enum Event {
    Fault(Fault),
    /// An input for the node of that index. If an incarnation is given, a later one does not get
    /// it.
    Input(usize, Option<NodeId>, Input),
}

/// Everything but the nodes, so that one node can be borrowed beside it.
pub struct Environment {
    pub rng: Rng,
    pub now: Duration,
    pub scenario: Scenario,
    pub network: Network,
    pub queue: BTreeMap<(Duration, u64), Event>,
    pub queued: u64,
    pub invariants: Invariants,
    /// When the last fault is over.
    pub calm_from: Duration,
    /// What each trainer remembers across a restart of its agent, by node and trainer.
    pub resume_states: BTreeMap<(usize, usize), Resume>,
    pub trace: bool,
}

impl Environment {
    pub fn log(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:10.6} {what}", self.now.as_secs_f64());
        }
    }

    /// Queues an event.
    pub fn after(&mut self, delay: Duration, event: Event) {
        self.queued += 1;
        self.queue.insert((self.now + delay, self.queued), event);
    }

    /// Queues an input for this incarnation of `node`.
    pub fn later(&mut self, index: usize, node: &Node, delay: Duration, input: Input) {
        self.after(delay, Event::Input(index, Some(node.id.clone()), input));
    }

    /// Sends a message over the unreliable network.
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

    /// Sends tensors over lanes.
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
