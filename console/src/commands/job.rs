//! `zwerm job`: list, show, wait and cancel. Each node reports its own *share* of a job.

use anyhow::Result;
use clap::{Args, Subcommand};
use futures::future::join_all;
use serde::Serialize;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, JobId, NodeName};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::command::Action;
use zwerm_proto::units::parse_duration;
use zwerm_proto::{Failure, FailureKind};

use super::following::unknown_job;
use super::sending::print_dry_run;
use super::{allreduce, data, following};
use crate::client::Session;
use crate::operation::{AgentRequest, Operation, Planner, find_node, target_names, to_each};
use crate::options::GlobalOptions;
use crate::{output, show};

/// List, follow or cancel the jobs of the agents
#[derive(Subcommand)]
pub enum Command {
    List(List),
    Show(Show),
    Wait(Wait),
    Cancel(Cancel),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::List(command) => command.run(global, &session.cluster_state),
            Self::Show(command) => command.run(global, session).await,
            Self::Wait(command) => command.run(global, session).await,
            Self::Cancel(command) => command.run(global, session).await,
        }
    }
}

/// List the jobs under way, and the last 32 of each node
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm job list --node n1")]
pub struct List {
    /// Only those of this node
    #[arg(long)]
    node: Option<NodeName>,
}

impl List {
    fn run(self, global: &GlobalOptions, cluster_state: &ClusterState) -> Result<()> {
        let mut shares = cluster_state.shares();
        if let Some(node) = &self.node {
            find_node(cluster_state, node)?;
            shares.retain(|(share, _)| share.node == *node);
        }
        let row = |&(share, is_down): &(&JobStatus, bool)| {
            let fraction = show::job_fraction(cluster_state, share);
            [
                share.id.to_string(),
                share.node.to_string(),
                show::job_state(share, is_down).to_owned(),
                show::or_dash(fraction.map(|done| format!("{:.0}%", 100.0 * done))),
                show::job_text(share),
            ]
        };
        if global.json {
            let jobs: Value = shares.iter().map(share_document).collect();
            output::print_json(json!({ "jobs": jobs }));
        } else if shares.is_empty() {
            output::note("There are no jobs.");
        } else {
            let header = ["JOB", "NODE", "STATE", "PHASE DONE", "LATEST"];
            output::table(header, shares.iter().map(row));
        }
        Ok(())
    }
}

fn share_document(&(share, is_down): &(&JobStatus, bool)) -> Value {
    let mut share_document = json!(share);
    share_document["node_down"] = is_down.into();
    share_document
}

/// Show how a job goes, or what came of it
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm job show shuffle-0c1f52a9")]
pub struct Show {
    id: JobId,
}

impl Show {
    async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let id = &self.id;
        let mut shares = session.cluster_state.shares();
        shares.retain(|(share, _)| share.id == *id);
        shares.sort_by_key(|(share, _)| &share.node);
        let (first, _) = shares
            .first()
            .ok_or_else(|| unknown_job(&session.cluster_state, id))?;
        let reports = join_all(
            shares
                .iter()
                .map(|(share, _)| data::fetch_report(session, share)),
        )
        .await;
        if global.json {
            let result = |(share, report)| {
                let mut document = share_document(share);
                document["report"] = json!(report);
                document
            };
            let overall = show::most_informative(shares.iter().map(|(share, _)| *share));
            output::print_json(json!({
                "job": id,
                "kind": first.kind,
                "title": first.title,
                "state": overall.map(|share| share.state),
                "results": shares.iter().zip(reports).map(result).collect::<Value>(),
            }));
            return Ok(());
        }
        output::line(format!("job {id}: {}", first.title));
        for (&(share, is_down), report) in shares.iter().zip(reports) {
            let prefix = format!("{}, {}: ", share.node, show::job_state(share, is_down));
            match report {
                Some(report) => data::print_report(&prefix, &report, false),
                None => output::line(format!("{prefix}{}", show::job_text(share))),
            }
            if let Some(hint) = &share.hint {
                output::line(format!("  hint: {hint}"));
            }
        }
        Ok(())
    }
}

/// Follow a job to its end; it fails if the job does
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm job wait shuffle-0c1f52a9 --timeout 1h")]
pub struct Wait {
    id: JobId,
    /// [default: for as long as the job takes]
    #[arg(long, value_name = "T", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Wait {
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let id = &self.id;
        let limit = self.timeout.unwrap_or(Duration::MAX);
        // At least a second, so that `--timeout 0` still prints a job that has ended.
        let allowed = limit.max(Duration::from_secs(1));
        match tokio::time::timeout(allowed.into(), follow_and_print(global, session, id)).await {
            Ok(result) => Ok(result?),
            Err(_) => {
                let text = format!("job {id} has not ended after {limit}");
                Err(FailureKind::TimedOut.because(text).into())
            }
        }
    }
}

/// Follows a job that was started earlier, and prints its result as its own command would have.
pub async fn follow_and_print(
    global: &GlobalOptions,
    session: &mut Session,
    id: &JobId,
) -> Result<(), Failure> {
    if session.cluster_state.job(id).next().is_none() {
        return Err(unknown_job(&session.cluster_state, id));
    }
    let shares = following::follow(session, id).await?;
    if shares.iter().all(JobStatus::is_allreduce) {
        allreduce::print_result(global, id, &shares);
    } else {
        data::print_job_result(global, session, id, &shares).await;
    }
    Ok(())
}

/// Stop a job; its target stays as it was
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm job cancel shuffle-0c1f52a9")]
pub struct Cancel {
    id: JobId,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Operation for Cancel {
    const COMMAND: &str = "job cancel";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let id = &self.id;
        let shares: Vec<_> = planner.cluster_state.job(id).collect();
        if shares.is_empty() {
            return Err(unknown_job(planner.cluster_state, id));
        }
        let running = shares.iter().filter(|share| !share.state.has_ended());
        let mut nodes: Vec<_> = running.map(|share| share.node.clone()).collect();
        if nodes.is_empty() {
            return Err(FailureKind::Failed.because(format!("job {id} has ended already")));
        }
        // A local socket cancels its own node's share. If that node has none, it is denied below.
        if nodes.iter().any(|node| planner.may_command(node)) {
            nodes.retain(|node| planner.may_command(node));
        }
        let action = Action::CancelJob { job: id.clone() };
        Ok(to_each(planner.targets(&nodes)?, &action))
    }
}

impl Cancel {
    pub fn new(id: JobId) -> Self {
        Self { id, dry_run: false }
    }

    /// Cancels the job after a yes, waits until it has ended, and shows it.
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        let id = self.id;
        global.confirm(&format!("cancel job {id} on {}", target_names(&requests)))?;
        let results = session.send_each(&requests).await?;
        // A node whose share has ended meanwhile refuses. That is an error only if all refuse.
        if results.iter().all(Result::is_err)
            && let Some(Err(first)) = results.into_iter().next()
        {
            return Err(first.into());
        }
        let shares = following::await_end(session, &id).await?;
        if shares.iter().all(|share| share.state == JobState::Done) {
            let text = format!("it was too late to cancel job {id}: it is done");
            return Err(FailureKind::Failed.because(text).into());
        }
        Show { id }.run(global, session).await
    }
}
