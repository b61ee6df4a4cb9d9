//! The scripted console: one function for each command.

mod alarm;
mod allreduce;
mod cluster;
mod data;
mod demo;
mod doctor;
mod evict;
mod generate;
mod graph;
mod graph_report;
mod heat;
mod history;
mod job;
mod keys;
mod local;
mod look;
mod manual;
mod node;
mod script;
mod serve;
mod session;
mod step;
mod store;
mod train;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Cli, Command};
use crate::link::{Link, Wish};
use crate::orders::read_only_denial;
use crate::ui;

pub async fn run(Cli { global, command }: Cli) -> Result<ExitCode> {
    let global = &global;
    if global.read_only && command.as_ref().is_some_and(Command::changes_this_machine) {
        return Err(read_only_denial().into());
    }
    match command {
        None => ui::run(global, Link::of(global, Wish::Screen)?, None).await?,
        Some(Command::Node(command)) => node::run(global, command).await?,
        Some(Command::Heat(arguments)) => heat::run(global, arguments).await?,
        Some(Command::Logs(arguments)) => history::logs(global, arguments).await?,
        Some(Command::Record { file, length }) => history::record(global, &file, length).await?,
        Some(Command::Replay(arguments)) => history::replay(global, arguments).await?,
        Some(Command::Snapshot(arguments)) => ui::snapshot(global, arguments).await?,
        Some(Command::Watch(arguments)) => alarm::run(global, arguments).await?,
        Some(Command::Script { file }) => return script::run(global, &file).await,
        Some(Command::Completions { shell }) => manual::completions(global, shell),
        Some(Command::Man { folder }) => manual::man(global, folder.as_deref())?,
        Some(Command::Status) => return look::status(global).await,
        Some(Command::Doctor) => return doctor::run(global).await,
        Some(Command::Why) => look::why(global).await?,
        Some(Command::Nodes) => look::nodes(global).await?,
        Some(Command::Members { run }) => look::members(global, run).await?,
        Some(Command::Events(which)) => history::events(global, which).await?,
        Some(Command::Wait { condition, timeout }) => {
            look::wait(global, condition, timeout).await?
        }
        Some(Command::Step(command)) => step::run(global, command).await?,
        Some(Command::Evict(arguments)) => evict::run(global, arguments).await?,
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
