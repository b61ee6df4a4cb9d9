//! `zwerm train start` and `stop`: the built-in trainer, which the agents run themselves.
//!
//! `Start::run` and `Stop::run` each send their requests, and wait in `await_trainers`.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Args;
use zwerm_core::cluster::{Duration, NodeId, NodeName, RunName, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_core::training::BuiltinState;
use zwerm_proto::command::{Action, TrainingData, TrainingJob};
use zwerm_proto::units::parse_duration;
use zwerm_proto::{Failure, FailureKind};

use super::list::{builtin_trainers, print_runs};
use crate::client::{Session, combine_failures};
use crate::commands::sending::print_dry_run;
use crate::operation::{AgentRequest, Planner, to_each};
use crate::options::GlobalOptions;
use crate::output;

/// How long to wait for the trainers to start or to end.
const SETTLE_LIMIT: Duration = Duration::from_secs(180);

// The trainers that `start` or `stop` is for.
#[derive(Args)]
pub struct Trainers {
    #[arg(long, value_name = "R")]
    run: RunName,
    /// [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',', num_args = 1..)]
    nodes: Vec<NodeName>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

/// Train a small language model on sums; returns when every node does
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm train start --run sums --rounds 120")]
pub struct Start {
    #[command(flatten)]
    trainers: Trainers,
    /// Each node's checkpoint, under its data.roots; {node} stands for its name [default: {node}/R]
    #[arg(long, value_name = "DIR")]
    out: Option<String>,
    /// A dataset of sums, which the nodes share out unless the path has {node} [default: made-up ones]
    #[arg(long, value_name = "DIR")]
    data: Option<String>,
    /// End after this round [default: never]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    rounds: Option<u64>,
    /// The time from one round to the next
    #[arg(long, value_name = "T", default_value = "1s", value_parser = parse_duration)]
    sync_every: Duration,
}

impl Start {
    /// Starts a trainer on each node, waits until all have started, and prints the run.
    pub async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let run = &self.trainers.run;
        let job = TrainingJob {
            run: run.clone(),
            out: Some(self.out.unwrap_or(format!("{{node}}/{run}"))),
            rounds: self.rounds,
            sync_every: self.sync_every,
            data: self.data.map(TrainingData::whole),
        };
        let requests = start_requests(&session.planner()?, &job, &self.trainers.nodes)?;
        if self.trainers.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        let already_training: BTreeSet<_> = builtin_trainers(&session.cluster_state, Some(run))
            .filter(|(node, trainer)| is_target(&requests, node) && !trainer.state.has_ended())
            .map(|(node, _)| &node.name)
            .collect();
        if !already_training.is_empty() {
            let nodes = list(already_training);
            output::note(format!(
                "Already training, with the earlier options: {nodes}."
            ));
        }
        let has_started =
            |state| !matches!(state, BuiltinState::Starting | BuiltinState::Restarting);
        send_and_print_run(global, session, run, &requests, has_started).await
    }
}

/// Builds the requests that start a trainer: for each named node, or else for all that can take
/// work. If the dataset's path is the same on all nodes, each gets a rank, and reads that share of
/// it.
pub fn start_requests(
    planner: &Planner,
    job: &TrainingJob,
    nodes: &[NodeName],
) -> Result<Vec<AgentRequest>, Failure> {
    check_no_script_uses(planner.cluster_state, &job.run)?;
    let targets = planner.targets_for_new_work(nodes)?;
    let world_size = targets.len() as u64;
    let requests = targets.into_iter().zip(0..).map(|(target, rank)| {
        let mut job = job.clone();
        if let Some(data) = &mut job.data
            && !data.folder.contains("{node}")
        {
            data.rank = rank;
            data.nodes = world_size;
        }
        AgentRequest {
            target,
            action: Action::StartTraining(job),
        }
    });
    Ok(requests.collect())
}

/// Fails if a user's script is a member of the run. If built-in trainers outnumbered its members,
/// those would be refused for having other tensors.
fn check_no_script_uses(cluster_state: &ClusterState, run: &RunName) -> Result<(), Failure> {
    for node in cluster_state.live() {
        let has_member = node
            .averaging
            .members
            .iter()
            .any(|member| member.run == *run);
        let has_builtin = node
            .training
            .builtin
            .iter()
            .any(|trainer| trainer.run == *run);
        if has_member && !has_builtin {
            let text = format!("run \"{run}\" is in use by a script on {}", node.name);
            return Err(FailureKind::Failed
                .because(text)
                .hint("choose another name"));
        }
    }
    Ok(())
}

/// Have the built-in trainers save their checkpoints and end
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm train stop --run sums")]
pub struct Stop {
    #[command(flatten)]
    trainers: Trainers,
}

impl Stop {
    /// Stops the run's built-in trainers, waits until they have ended, and prints the run.
    pub async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let run = &self.trainers.run;
        let mut targets = session.planner()?.targets(&self.trainers.nodes)?;
        targets.retain(|target| {
            builtin_trainers(&session.cluster_state, Some(run))
                .any(|(node, trainer)| node.name == target.name && !trainer.state.has_ended())
        });
        if targets.is_empty() {
            let text = format!("no built-in trainer is at work in run \"{run}\"");
            bail!(
                FailureKind::Failed
                    .because(text)
                    .hint("`zwerm train list` shows them")
            );
        }
        let requests = to_each(targets, &Action::StopTraining { run: run.clone() });
        if self.trainers.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        send_and_print_run(global, session, run, &requests, |state| state.has_ended()).await
    }
}

/// Sends the requests, waits until every trainer `has_settled`, and prints the run.
async fn send_and_print_run(
    global: &GlobalOptions,
    session: &mut Session,
    run: &RunName,
    requests: &[AgentRequest],
    has_settled: impl Fn(BuiltinState) -> bool,
) -> Result<()> {
    session.send_all(requests).await?;
    session.refresh().await?;
    await_trainers(session, run, requests, has_settled).await?;
    for node in session.cluster_state.live() {
        if is_target(requests, node)
            && let Some(devices) = &node.training.devices
            && let Some(trouble) = &devices.trouble
        {
            output::note(format!(
                "warning: {} cannot use a GPU: {trouble}",
                node.name
            ));
        }
    }
    print_runs(global, &session.cluster_state, Some(run), None);
    Ok(())
}

/// Waits until the trainers on the requests' nodes have all settled. Fails if a trainer fails, or
/// its node goes down.
pub async fn await_trainers(
    session: &mut Session,
    run: &RunName,
    requests: &[AgentRequest],
    has_settled: impl Fn(BuiltinState) -> bool,
) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let cluster_state = &session.cluster_state;
        let trainers: Vec<_> = builtin_trainers(cluster_state, Some(run))
            .filter(|(node, _)| is_target(requests, node))
            .collect();
        let is_pending = |target: &&NodeId| {
            let mut on_node = trainers
                .iter()
                .filter(|(node, _)| node.name == target.name)
                .peekable();
            on_node.peek().is_none() || on_node.any(|(_, trainer)| !has_settled(trainer.state))
        };
        let pending: Vec<_> = requests
            .iter()
            .map(|request| &request.target)
            .filter(is_pending)
            .collect();
        let failed = trainers
            .iter()
            .filter(|(_, trainer)| trainer.state == BuiltinState::Failed)
            .map(|(node, trainer)| {
                format!("the trainer on {} failed: {}", node.name, trainer.text)
            });
        let lost = pending
            .iter()
            .filter(|id| {
                cluster_state
                    .live()
                    .all(|node| node.id().as_ref() != Some(id))
            })
            .map(|id| format!("{} went down", id.name));
        combine_failures(
            failed
                .chain(lost)
                .map(|text| FailureKind::Failed.because(text)),
        )?;
        if pending.is_empty() {
            return Ok(());
        }
        if Duration::from(began.elapsed()) > SETTLE_LIMIT {
            let nodes = list(pending.iter().map(|id| &id.name));
            let text = format!("waited {SETTLE_LIMIT} for the trainers on {nodes}");
            return Err(FailureKind::TimedOut.because(text));
        }
        session.next_cluster_state().await?;
    }
}

fn is_target(requests: &[AgentRequest], node: &NodeInfo) -> bool {
    requests
        .iter()
        .any(|request| request.target.name == node.name)
}
