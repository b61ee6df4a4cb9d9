//! A console's conversation with its one agent, over a lane or the local socket.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Event, NodeName};
use zwerm_core::diagnosis::Picture;

use crate::command::{Command, CommandId, CommandResult};
use crate::handshake::Signed;
use crate::serving::Said;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Starts the pictures: a fresh one, then one on every change and at least one a second. With
    /// `events`, the recent events follow the first picture, and then each new one.
    Watch { events: bool },
    /// For the agent `to`, which checks the signer's role.
    Signed {
        id: CommandId,
        to: NodeName,
        signed: Signed,
    },
    /// Only on the local socket, and only for its own agent.
    Local { command: Command },
    /// One of those two, whose answer comes in parts. It stops when the connection closes.
    Stream { request: Box<Request> },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Update {
    Picture {
        picture: Picture,
    },
    Events {
        events: Vec<Event>,
    },
    Result {
        id: CommandId,
        result: CommandResult,
    },
    Said {
        said: Said,
    },
    #[serde(other)]
    Unknown,
}
