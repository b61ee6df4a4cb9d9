//! What the parts of the averaging machine share while they handle one input.

use std::collections::VecDeque;

use super::directory::Directory;
use super::{Config, Message, Output};
use crate::cluster::{Moment, NodeId};

pub(super) struct Context {
    pub now: Moment,
    pub node: NodeId,
    pub config: Config,
    pub directory: Directory,
    pub outputs: VecDeque<Output>,
    /// Messages from this agent to itself, handled before the input returns.
    pub loopback: VecDeque<Message>,
    serial: u64,
}

impl Context {
    pub fn new(now: Moment, node: NodeId, config: Config) -> Self {
        Self {
            now,
            node,
            config,
            directory: Directory::default(),
            outputs: VecDeque::new(),
            loopback: VecDeque::new(),
            serial: 0,
        }
    }

    pub fn send(&mut self, to: &NodeId, message: Message) {
        if to.name == self.node.name {
            self.loopback.push_back(message);
        } else {
            self.outputs.push_back(Output::Send {
                to: to.name.clone(),
                message,
            });
        }
    }

    /// A number that this life of the agent has not used, for an id or a ticket.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
