//! The arguments of `zwerm store`.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use zwerm_core::cluster::{Duration, NodeName, StoreName};
use zwerm_core::store::Spec;
use zwerm_proto::units::{parse_size, parse_span};

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Open a store, and print how to launch a job with it
    Open(StoreOpen),
    /// List the stores
    #[command(after_help = "Example:\n  zwerm store list")]
    List,
    /// Show who waits for what, the endpoints and the keys
    #[command(after_help = "Example:\n  zwerm store show job")]
    Show { name: StoreName },
    /// Print a key's value
    #[command(after_help = "Example:\n  zwerm store get job go")]
    Get { name: StoreName, key: OsString },
    /// Set a key, which releases those who wait for it
    #[command(after_help = "Example:\n  zwerm store set job go 1")]
    Set {
        name: StoreName,
        key: OsString,
        #[arg(required_unless_present = "file", allow_negative_numbers = true)]
        value: Option<OsString>,
        /// Take the value from this file, of 1MiB at most
        #[arg(long, value_name = "F", conflicts_with = "value")]
        file: Option<PathBuf>,
    },
    /// Delete every key and queue; clients at a barrier get an error
    #[command(after_help = "Example:\n  zwerm store reset job --yes")]
    Reset(StoreEnd),
    /// Delete a store, and end its connections
    #[command(after_help = "Example:\n  zwerm store close job")]
    Close(StoreEnd),
}

#[derive(Args)]
pub struct StoreEnd {
    pub name: StoreName,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
#[command(after_help = "\
A key may have 8KiB, a value 8MiB, and a whole request or reply 24MiB.

Example:
  zwerm store open job --home n0 --port 29500")]
pub struct StoreOpen {
    name: StoreName,
    /// The node that keeps it. While that is down, the store is unavailable
    #[arg(long, value_name = "NODE")]
    home: NodeName,
    /// The nodes that listen for its clients [default: all]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    on: Vec<NodeName>,
    /// With 0, each node finds a free one, and keeps it
    #[arg(long, value_name = "P", default_value_t = 0)]
    port: u16,
    /// How many CuPy's barrier waits for; PyTorch needs none
    #[arg(long, value_name = "N")]
    world_size: Option<u32>,
    /// Listen on this address and not on loopback. Whoever can reach it may read and write
    #[arg(long, value_name = "ADDRESS")]
    expose: Option<IpAddr>,
    /// Admit every user of a node [default: its agent's user, and socket.group]
    #[arg(long)]
    all_users: bool,
    /// For its keys, values and queues [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The most on each node [default: 4096]
    #[arg(long, value_name = "N")]
    connections: Option<usize>,
    /// How long clients wait for a home that is unavailable [default: 5m]
    #[arg(long, value_name = "T", value_parser = parse_span)]
    patience: Option<Duration>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

impl StoreOpen {
    pub fn spec(&self) -> Spec {
        let usual = Spec::new(self.name.clone(), self.home.clone());
        let mut on = self.on.clone();
        on.sort();
        on.dedup();
        Spec {
            on,
            address: self.expose.unwrap_or(usual.address),
            all_users: self.all_users || self.expose == Some(usual.address),
            port: self.port,
            world_size: self.world_size,
            memory: self.memory.unwrap_or(usual.memory),
            connections: self.connections.unwrap_or(usual.connections),
            patience: self.patience.unwrap_or(usual.patience),
            ..usual
        }
    }
}
