//! The scripted console: one function for each command.

mod allreduce;
mod cluster;
mod data;
mod demo;
mod demo_data;
mod demo_gossip;
mod demo_serving;
mod demo_trainers;
mod demo_training;
mod generate;
mod graph;
mod graph_report;
mod job;
mod local;
mod serve;
mod session;
mod step;
mod store;
mod train;
mod watch;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Cli, Command};
use crate::context::Access;
use crate::ui;

pub async fn run(Cli { global, command }: Cli) -> Result<ExitCode> {
    let global = &global;
    match command {
        None => ui::run(Access::choose(global)?, None, "").await?,
        Some(Command::Status) => return watch::status(global).await,
        Some(Command::Why) => watch::why(global).await?,
        Some(Command::Nodes) => watch::nodes(global).await?,
        Some(Command::Members { run }) => watch::members(global, run).await?,
        Some(Command::Events { follow }) => watch::events(global, follow).await?,
        Some(Command::Wait { condition, timeout }) => {
            watch::wait(global, condition, timeout).await?
        }
        Some(Command::Step(command)) => step::run(global, command).await?,
        Some(Command::Allreduce(arguments)) => allreduce::run(global, arguments).await?,
        Some(Command::Graph(command)) => graph::run(global, command).await?,
        Some(Command::Train(command)) => train::run(global, command).await?,
        Some(Command::Serve(command)) => serve::run(global, command).await?,
        Some(Command::Generate(arguments)) => generate::run(global, arguments).await?,
        Some(Command::Data(command)) => data::run(global, command).await?,
        Some(Command::Job(command)) => job::run(global, command).await?,
        Some(Command::Store(command)) => store::run(global, command).await?,
        Some(Command::Cluster(command)) => cluster::run(global, command).await?,
        Some(Command::Local(command)) => local::run(global, command).await?,
        Some(Command::Demo { nodes, headless }) => demo::run(global, nodes, headless).await?,
    }
    Ok(ExitCode::SUCCESS)
}
