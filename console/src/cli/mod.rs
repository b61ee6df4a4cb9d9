//! The top-level `zwerm` command line, and the dispatch to its subcommands.
//!
//! Most subcommands are in `crate::commands`. This folder has the ones that need the terminal UI or
//! the command line's own definition, such as `replay`, `script` and `man`.

mod manual;
mod record;
mod replay;
mod script;
mod snapshot;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::client::Subscription;
use crate::commands::{ClusterCommand, SetupCommand};
use crate::demo::Demo;
use crate::options::GlobalOptions;
use crate::ui;

/// Watch and steer a zwerm cluster. With no command, this opens the terminal UI.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Exit status: 0 done, 1 failed, 2 wrong usage, 3 unhealthy, 4 denied, 5 timed out, 6 unreachable.

New here? Try `zwerm demo`."
)]
pub struct Cli {
    #[command(flatten)]
    pub global: GlobalOptions,
    #[command(subcommand)]
    command: Option<Command>,
}

// `--help` lists the commands in this order.
#[derive(Subcommand)]
enum Command {
    Demo(Demo),
    #[command(flatten)]
    OnCluster(Box<ClusterCommand>),
    Script(script::Script),
    Snapshot(snapshot::Snapshot),
    Record(record::Record),
    Replay(replay::Replay),
    #[command(flatten)]
    Setup(SetupCommand),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Cli {
    /// Runs the command that was given, or with none opens the terminal UI.
    pub async fn run(self) -> Result<ExitCode> {
        let global = &self.global;
        match self.command {
            None => {
                let connection = global.connection(Subscription::Screen)?;
                ui::run(global.theme(), Self::command(), connection, None).await?
            }
            Some(Command::Demo(command)) => command.run(global, Self::command()).await?,
            Some(Command::OnCluster(command)) => return command.run(global).await,
            Some(Command::Script(command)) => return command.run(global).await,
            Some(Command::Snapshot(command)) => command.run(global).await?,
            Some(Command::Record(command)) => command.run(global).await?,
            Some(Command::Replay(command)) => command.run(global).await?,
            Some(Command::Setup(command)) => command.run(global).await?,
            Some(Command::Completions(command)) => command.run(global),
            Some(Command::Man(command)) => command.run(global)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
