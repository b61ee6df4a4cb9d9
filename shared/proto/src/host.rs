//! What `zwerm up` asks of `zwermd host`, over ssh: one request as JSON on standard input, and one
//! line of JSON in reply. The program that answers has just been copied there, so it is of the same
//! release.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;

use crate::Failure;

/// Starts the line of the reply. A login's scripts may print other lines.
pub const REPLY_MARK: &str = "zwerm-reply ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostRequest {
    /// The name of the agent's state folder, within `~/.local/state/zwerm`.
    pub folder: String,
    pub action: HostAction,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum HostAction {
    /// Enrol the node if it is new, and have its agent run with this program and these settings.
    Start {
        node: NodeName,
        token: String,
        /// `KEY=VALUE` pairs, which are added to those of earlier starts.
        settings: Vec<String>,
    },
    /// Have the agent dial these addresses, and the near ends of its tunnels.
    Introduce { addresses: Vec<String> },
    /// Return the public key with which this host opens tunnels.
    TunnelKey,
    /// Let the holder of that key open tunnels to this host's agent, and do nothing else.
    Authorize { owner: NodeName, key: String },
    /// Take that right away again.
    Unauthorize { owner: NodeName },
    /// Keep these tunnels open, in place of any others.
    OpenTunnels { tunnels: Vec<Tunnel> },
}

/// An ssh connection that leads to another host's agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tunnel {
    pub login: Login,
    /// The agent's address, as that host dials it.
    pub target: String,
}

/// Where ssh connects to, with no config file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum HostReply {
    Started(Started),
    Introduced {
        dials: Vec<Dial>,
    },
    TunnelKey {
        key: String,
    },
    /// `tasks` counts those that had not ended.
    Stopped {
        tasks: usize,
    },
    Done,
    Failed(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Started {
    pub node: NodeName,
    pub change: Change,
    pub autostart: Autostart,
    pub state_dir: String,
    /// The agent's address, as its own host dials it.
    pub local_address: String,
    /// Its addresses on the host's networks.
    pub addresses: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Started,
    /// It ran another program, or with other settings.
    Restarted,
    Unchanged,
}

/// What starts the agent after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Autostart {
    Systemd,
    Cron,
    None,
}

/// One address, with the node that answered there or the failure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dial {
    pub address: String,
    pub result: Result<NodeName, Failure>,
}
