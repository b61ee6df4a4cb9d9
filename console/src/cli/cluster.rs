//! The arguments of `zwerm cluster` and `zwerm local`.

use std::path::PathBuf;

use clap::{Subcommand, ValueEnum};
use zwerm_core::cluster::{Duration, NodeName, Role};
use zwerm_proto::units::{parse_address, parse_span};

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Make a new authority and an operator's context; needs no running agent
    #[command(after_help = "Example:\n  zwerm cluster init lab --address gpu1:7411 gpu2:7411")]
    Init {
        #[arg(value_parser = parse_cluster_name)]
        name: String,
        /// Where one or more of the agents will be
        #[arg(long, value_name = "HOST:PORT", required = true, num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
        address: Vec<String>,
    },
    /// Print a token that admits any number of nodes or people; needs no running agent
    #[command(after_help = "Example:\n  zwerm cluster invite --role node --expires 1d")]
    Invite {
        #[arg(long, value_enum)]
        role: RoleArgument,
        /// How long it can be used to join; whoever has joined stays
        #[arg(long, value_name = "T", default_value = "7d", value_parser = parse_span)]
        expires: Duration,
        /// Where its holders should dial [default: the addresses given to init]
        #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
        address: Vec<String>,
    },
    /// Write a context for a second person
    #[command(after_help = "Example:\n  zwerm cluster join \"$TOKEN\" --name ada")]
    Join {
        token: String,
        /// The name shown beside your commands [default: your user name]
        #[arg(long, value_name = "N")]
        name: Option<NodeName>,
    },
    /// List the nodes and people that hold a key, and the invitations
    #[command(after_help = "Example:\n  zwerm cluster list")]
    List,
    /// Shut out a node, a person, or an invitation and all who came in on it, for good
    #[command(after_help = "Example:\n  zwerm cluster revoke n2 --dry-run")]
    Revoke {
        /// A name or a key, as `zwerm cluster list` shows them, or a token
        what: String,
        /// Only say who would be shut out
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
pub enum LocalCommand {
    /// Start agents n0, n1, ... on loopback, or restart those that died
    #[command(after_help = "Example:\n  zwerm local up --dir /tmp/lab --nodes 4")]
    Up {
        #[arg(long, value_name = "D")]
        dir: PathBuf,
        /// [default: as many as before, or 4]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
        nodes: Option<u16>,
        /// A setting for the agents, kept for later starts
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
    },
    /// Stop its agents; the folder stays
    #[command(after_help = "Example:\n  zwerm local down --dir /tmp/lab")]
    Down {
        #[arg(long, value_name = "D")]
        dir: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoleArgument {
    Node,
    Operator,
    Viewer,
}

impl From<RoleArgument> for Role {
    fn from(role: RoleArgument) -> Self {
        match role {
            RoleArgument::Node => Self::Node,
            RoleArgument::Operator => Self::Operator,
            RoleArgument::Viewer => Self::Viewer,
        }
    }
}

fn parse_cluster_name(text: &str) -> Result<String, String> {
    let plain = (1..=64).contains(&text.len()) && zwerm_core::cluster::clean(text) == text;
    plain
        .then(|| text.to_owned())
        .ok_or_else(|| "use 1 to 64 bytes of printable text".to_owned())
}
