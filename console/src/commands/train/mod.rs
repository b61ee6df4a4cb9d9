//! `zwerm train`: the list of its subcommands, and `forget`.

pub mod builtin;
mod list;
mod past;
pub mod safeguard;
mod save;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use zwerm_core::cluster::{NodeState, RunName};
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use super::sending::{print_dry_run, send_and_print};
use crate::client::Session;
use crate::operation::{AgentRequest, Planner, to_each};
use crate::options::GlobalOptions;
use crate::output;

/// List training runs, or start and stop the built-in trainer
#[derive(Subcommand)]
pub enum Command {
    List(list::List),
    Save(save::Save),
    Forget(Forget),
    Start(builtin::Start),
    Stop(builtin::Stop),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::List(command) => command.run(global, session).await,
            Self::Save(command) => command.run(global, session).await?,
            Self::Forget(command) => command.run(global, session).await?,
            Self::Start(command) => command.run(global, session).await?,
            Self::Stop(command) => command.run(global, session).await?,
        }
        Ok(())
    }
}

/// Delete the checkpoints and the loss history of a run, so that its name starts afresh
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm train forget gpt")]
pub struct Forget {
    run: RunName,
    /// Only the states that the run has gone on without
    #[arg(long)]
    set_aside: bool,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Forget {
    /// Asks for confirmation, and then tells every node that is up to delete its data of the run.
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let run = &self.run;
        let checkpoints = session.cluster_state.checkpoints();
        let has_checkpoint = checkpoints
            .iter()
            .any(|copies| copies.checkpoint.run == *run);
        if !has_checkpoint && !past::fetch(session).await.contains_key(run) {
            let failure =
                FailureKind::Failed.because(format!("no agent remembers a run \"{run}\""));
            bail!(failure.hint("`zwerm train list --all` shows the runs"));
        }
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        if let Some(request) = requests.first() {
            global.confirm(&request.action.to_string())?;
        }
        send_and_print(global, session, &requests).await?;
        let absent: Vec<_> = session
            .cluster_state
            .nodes
            .iter()
            .filter(|node| node.state != NodeState::Up)
            .map(|node| &node.name)
            .collect();
        if !absent.is_empty() {
            output::note(format!(
                "warning: what is kept on {} stays: give this again when all are up",
                zwerm_core::cluster::list(absent)
            ));
        }
        Ok(())
    }

    /// One request for each node that is up. Fails if the run still trains, except with
    /// `--set-aside`.
    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let runs = planner.cluster_state.runs();
        let is_running = runs
            .iter()
            .any(|run| *run.name == self.run && run.trainers().next().is_some());
        if is_running && !self.set_aside {
            let text = format!("run \"{}\" still has members", self.run);
            return Err(FailureKind::Failed
                .because(text)
                .hint("end its trainers first"));
        }
        let action = Action::ForgetRun {
            run: self.run.clone(),
            only_set_aside: self.set_aside,
        };
        Ok(to_each(planner.targets(&[])?, &action))
    }
}
