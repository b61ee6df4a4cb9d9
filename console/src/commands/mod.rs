//! The subcommands that need no terminal UI.
//!
//! A command is one struct: its fields are its arguments, its doc comment is its help, and its
//! `run` sends its requests and prints the result. A group such as `store` is an enum of such
//! structs. `following`, `parsing` and `sending` hold what several commands share.

pub mod allreduce;
mod cluster;
pub mod data;
mod doctor;
pub mod events;
mod evict;
pub mod following;
mod generate;
pub mod graph;
pub mod heat;
mod hosts;
pub mod job;
mod launch;
mod local;
mod logs;
mod members;
pub mod node;
mod nodes;
pub mod parsing;
mod sending;
pub mod serve;
mod stack;
mod status;
pub mod step;
pub mod store;
pub mod task;
pub mod train;
mod wait;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::options::GlobalOptions;

/// The exit status of `status` and `doctor` when they find a fault.
const UNHEALTHY: u8 = 3;

// The commands that use a running cluster. `--help` lists them in this order.
#[derive(Subcommand)]
pub enum ClusterCommand {
    Launch(launch::Launch),
    #[command(subcommand)]
    Task(task::Command),
    Status(status::Status),
    Why(status::Why),
    Doctor(doctor::Doctor),
    Nodes(nodes::Nodes),
    #[command(subcommand)]
    Node(node::Command),
    Heat(heat::Heat),
    Members(members::Members),
    Stack(stack::Stack),
    Events(events::Events),
    Logs(logs::Logs),
    #[command(subcommand)]
    Step(step::Command),
    Evict(evict::Evict),
    Allreduce(allreduce::Allreduce),
    #[command(subcommand)]
    Graph(graph::Command),
    #[command(subcommand)]
    Train(train::Command),
    #[command(subcommand)]
    Serve(serve::Command),
    Generate(generate::Generate),
    #[command(subcommand)]
    Data(data::Command),
    #[command(subcommand)]
    Job(job::Command),
    #[command(subcommand)]
    Store(store::Command),
    Wait(wait::Wait),
    Watch(watch::Watch),
}

impl ClusterCommand {
    pub async fn run(self, global: &GlobalOptions) -> Result<ExitCode> {
        match self {
            Self::Launch(command) => command.run(global).await?,
            Self::Task(command) => command.run(global).await?,
            Self::Status(command) => return command.run(global).await,
            Self::Why(command) => command.run(global).await?,
            Self::Doctor(command) => return command.run(global).await,
            Self::Nodes(command) => command.run(global).await?,
            Self::Node(command) => command.run(global).await?,
            Self::Heat(command) => command.run(global).await?,
            Self::Members(command) => command.run(global).await?,
            Self::Stack(command) => command.run(global).await?,
            Self::Events(command) => command.run(global).await?,
            Self::Logs(command) => command.run(global).await?,
            Self::Step(command) => command.run(global).await?,
            Self::Evict(command) => command.run(global).await?,
            Self::Allreduce(command) => command.run(global).await?,
            Self::Graph(command) => command.run(global).await?,
            Self::Train(command) => command.run(global).await?,
            Self::Serve(command) => command.run(global).await?,
            Self::Generate(command) => command.run(global).await?,
            Self::Data(command) => command.run(global).await?,
            Self::Job(command) => command.run(global).await?,
            Self::Store(command) => command.run(global).await?,
            Self::Wait(command) => command.run(global).await?,
            Self::Watch(command) => command.run(global).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

// The commands that make a cluster. They are a list of their own because `--help` puts them last.
#[derive(Subcommand)]
pub enum SetupCommand {
    Up(hosts::up::Up),
    Down(hosts::down::Down),
    #[command(subcommand)]
    Cluster(cluster::Command),
    #[command(subcommand)]
    Local(local::Command),
}

impl SetupCommand {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        match self {
            Self::Up(command) => command.run(global).await,
            Self::Down(command) => command.run(global).await,
            Self::Cluster(command) => command.run(global).await,
            Self::Local(command) => command.run(global).await,
        }
    }
}
