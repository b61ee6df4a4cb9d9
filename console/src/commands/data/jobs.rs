//! The subcommands of `zwerm data` that start a job. Each turns its arguments into a [`Job`], which
//! then runs in this process, or with `--node` on agents.
//!
//! Start at `JobCommand::run`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use futures::future::join_all;
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{JobId, NodeName};
use zwerm_core::jobs::JobStatus;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::data::{self, Answer, DataJob, Report, Task};

use super::arguments::{Job, JobMode, JobOptions, if_target_exists, means_all};
use super::rewrite::{Convert, Shuffle};
use super::{in_process, query, report};
use crate::client::Session;
use crate::commands::following;
use crate::operation::{AgentRequest, Operation, Planner, new_job_id, to_each};
use crate::options::GlobalOptions;
use crate::output;

#[derive(Subcommand)]
pub enum JobCommand {
    Convert(Convert),
    Shuffle(Shuffle),
    Scatter(Scatter),
    Merge(Merge),
    Mask(Mask),
    Unmask(Unmask),
    /// Drop the files that are gone from the index; saved reading positions are void afterwards
    #[command(after_help = "Example:\n  zwerm data compact corpus")]
    Compact(Dataset),
    /// Read every record, and name any damage
    #[command(after_help = "Example:\n  zwerm data verify corpus --node n1")]
    Verify(Dataset),
    /// Add checksums to a dataset that another program or an earlier version wrote
    #[command(after_help = "Example:\n  zwerm data checksum corpus")]
    Checksum(Dataset),
}

impl JobCommand {
    /// Checks the subcommand's arguments, and turns them into a job.
    pub fn into_job(self) -> Result<Job, Failure> {
        match self {
            Self::Convert(command) => command.into_job(),
            Self::Shuffle(command) => command.into_job(),
            Self::Scatter(command) => command.into_job(),
            Self::Merge(Merge {
                target,
                source,
                options,
            }) => options.with_task(Task::Merge { target, source }),
            Self::Mask(Mask { file }) => file.to_job(true),
            Self::Unmask(Unmask { file }) => file.to_job(false),
            Self::Compact(Dataset { folder, options }) => {
                options.with_task(Task::Compact { folder })
            }
            Self::Verify(Dataset { folder, options }) => options.with_task(Task::Verify { folder }),
            Self::Checksum(Dataset { folder, options }) => {
                options.with_task(Task::Checksum { folder })
            }
        }
    }

    /// Runs the job in this process, or on the nodes that the arguments name.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        if !matches!(self, Self::Verify(_)) {
            global.check_writable()?;
        }
        let Job { task, nodes, mode } = self.into_job()?;
        match nodes {
            Some(nodes) => run_on_nodes(global, task, &nodes, mode).await,
            None => in_process::run(global, task, mode.dry_run).await,
        }
    }
}

/// Send each of some nodes its share of a dataset; run again, it resumes
#[derive(Args)]
#[command(after_help = "Example:\n  \
        zwerm data scatter corpus '{node}/shard' --from n0 --to n1,n2 --weights 8,1")]
pub struct Scatter {
    #[arg(value_name = "DIR")]
    source: PathBuf,
    #[arg(value_name = "DST")]
    target: PathBuf,
    #[arg(long, value_name = "NODE")]
    from: NodeName,
    /// These nodes, or all
    #[arg(long, value_name = "NODE", required = true, value_delimiter = ',')]
    to: Vec<NodeName>,
    /// Each node's share of the records [default: equal]
    #[arg(long, value_name = "W", value_delimiter = ',', value_parser = parse_weight)]
    weights: Vec<f64>,
    /// Replace a target that exists
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    mode: JobMode,
}

impl Scatter {
    fn into_job(self) -> Result<Job, Failure> {
        let to_all = means_all(&self.to);
        let has_weight_for_each = !to_all && self.weights.len() == self.to.len();
        if !self.weights.is_empty() && !has_weight_for_each {
            return Err(Failure::usage(
                "--weights needs one weight for each node that --to names",
            ));
        }
        if BTreeSet::from_iter(&self.to).len() < self.to.len() {
            return Err(Failure::usage("--to names a node twice"));
        }
        let weights = self.weights.into_iter().chain(std::iter::repeat(1.0));
        let scatter = data::Scatter {
            source: self.source,
            target: self.target,
            existing: if_target_exists(false, self.replace),
            from: self.from,
            to: match to_all {
                true => Vec::new(),
                false => self.to.into_iter().zip(weights).collect(),
            },
        };
        // `plan_job` takes a scatter's nodes from its sender and receivers.
        Ok(Job {
            task: Task::Scatter(scatter),
            nodes: Some(Vec::new()),
            mode: self.mode,
        })
    }
}

fn parse_weight(text: &str) -> Result<f64, String> {
    let weight = text
        .trim()
        .parse()
        .ok()
        .filter(|weight| (1e-9..=1e9).contains(weight));
    weight.ok_or_else(|| "a weight is a number from 1e-9 to 1e9".to_owned())
}

/// Add copies of one dataset's files to another
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm data merge corpus more")]
pub struct Merge {
    #[arg(value_name = "DST")]
    target: PathBuf,
    #[arg(value_name = "SRC")]
    source: PathBuf,
    #[command(flatten)]
    options: JobOptions,
}

/// Have readers leave a file out
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm data mask corpus data")]
pub struct Mask {
    #[command(flatten)]
    #[serde(flatten)]
    pub file: DatasetFile,
}

impl Operation for Mask {
    const COMMAND: &str = "data mask";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        self.file.requests(planner, true)
    }
}

/// Have readers take a file again
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm data unmask corpus data")]
pub struct Unmask {
    #[command(flatten)]
    #[serde(flatten)]
    pub file: DatasetFile,
}

impl Operation for Unmask {
    const COMMAND: &str = "data unmask";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        self.file.requests(planner, false)
    }
}

// The arguments of `mask` and `unmask`.
#[derive(Args, Debug, PartialEq, Serialize)]
pub struct DatasetFile {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// As `zwerm data info` names it
    file: String,
    #[command(flatten)]
    #[serde(flatten)]
    options: JobOptions,
}

impl DatasetFile {
    pub fn new(node: NodeName, folder: &str, file: &str) -> Self {
        let mut options = JobOptions::default();
        options.nodes.named.push(node);
        Self {
            folder: folder.into(),
            file: file.to_owned(),
            options,
        }
    }

    fn to_job(&self, masked: bool) -> Result<Job, Failure> {
        self.options.with_task(Task::Mask {
            folder: self.folder.clone(),
            file: self.file.clone(),
            masked,
        })
    }

    fn requests(&self, planner: &Planner, masked: bool) -> Result<Vec<AgentRequest>, Failure> {
        let job = self.to_job(masked)?;
        let (_, requests) = plan_job(planner, job.task, &job.nodes.unwrap_or_default())?;
        Ok(requests)
    }
}

// The arguments of a job on one whole dataset.
#[derive(Args)]
pub struct Dataset {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    options: JobOptions,
}

/// Plans a new job for `task`, and returns its id and the request for each node. If no nodes are
/// named (for a scatter, no receivers), the job runs on all nodes that can take work.
pub fn plan_job(
    planner: &Planner,
    mut task: Task,
    nodes: &[NodeName],
) -> Result<(JobId, Vec<AgentRequest>), Failure> {
    let mut nodes = nodes.to_vec();
    if let Task::Scatter(scatter) = &mut task {
        if scatter.to.is_empty() {
            // On a local socket, "all" must be denied below, and not shrink to the socket's node.
            let all = planner.unrestricted().targets_for_new_work(&[])?;
            scatter.to = all.into_iter().map(|node| (node.name, 1.0)).collect();
        }
        let receivers = scatter.to.iter().map(|(node, _)| node);
        nodes = receivers.chain([&scatter.from]).cloned().collect();
    }
    let id = new_job_id(task.verb());
    let targets = planner.targets_for_new_work(&nodes)?;
    let job = DataJob {
        id: id.clone(),
        nodes: targets.iter().map(|node| node.name.clone()).collect(),
        task,
    };
    Ok((id, to_each(targets, &Action::Data(job.into()))))
}

/// Starts the job on agents, and unless detached follows it and prints its result. For a dry run,
/// it only asks each agent what it would do.
async fn run_on_nodes(
    global: &GlobalOptions,
    task: Task,
    nodes: &[NodeName],
    mode: JobMode,
) -> Result<()> {
    let is_for_all = match &task {
        Task::Scatter(scatter) => scatter.to.is_empty(),
        _ => nodes.is_empty(),
    };
    if serde_json::to_value(&task).is_err() {
        bail!(Failure::usage("a path on a node must be UTF-8"));
    }
    let mut session = global.session().await?;
    let (id, mut requests) = plan_job(&session.planner()?, task, nodes)?;
    if mode.dry_run {
        if is_for_all {
            following::warn_of_absent_nodes(&session.cluster_state);
        }
        for request in &mut requests {
            if let Some(query) = query::dry_run_query(request) {
                request.action = Action::AskData { query };
            }
        }
        let answers = query::ask_each(&session, requests).await?;
        report::print_answers(global, &answers, json!({ "dry_run": true }));
        return Ok(());
    }
    if is_for_all {
        following::confirm_absent_nodes(global, &session.cluster_state)?;
    }
    following::start(&mut session, &id, &requests).await?;
    if mode.detach {
        following::print_id(global, &id);
        return Ok(());
    }
    output::note(format!(
        "job {id} goes on if you leave; `zwerm job cancel {id}` stops it"
    ));
    let shares = following::follow(&mut session, &id).await?;
    print_job_result(global, &session, &id, &shares).await;
    Ok(())
}

/// Prints each node's report of a finished job, or else its last line of status.
pub async fn print_job_result(
    global: &GlobalOptions,
    session: &Session,
    id: &JobId,
    shares: &[JobStatus],
) {
    let answers = shares.iter().map(async |share| {
        let report = query::fetch_report(session, share).await;
        let report = report.unwrap_or_else(|| Report {
            text: share.text.clone(),
            ..Report::default()
        });
        (share.node.clone(), Answer::Report(report))
    });
    let answers = join_all(answers).await;
    report::print_answers(global, &answers, json!({ "job": id, "dry_run": false }));
}

#[cfg(test)]
mod tests {
    use zwerm_core::cluster::Role;
    use zwerm_proto::FailureKind;

    use super::*;
    use crate::operation::{Permission, target_names};

    #[test]
    fn a_scatter_to_all_goes_to_every_node_and_is_denied_on_a_local_socket() {
        let node = |name| json!({ "name": name, "state": "up", "incarnation": 1 });
        let nodes = [node("n0"), node("n1")];
        let cluster_state = json!({ "cluster": "lab", "via": "n0", "nodes": nodes });
        let cluster_state = serde_json::from_value(cluster_state).unwrap();
        let plan = |permission| {
            let task = Task::Scatter(data::Scatter {
                source: "corpus".into(),
                target: "{node}/shard".into(),
                existing: data::Existing::Refuse,
                from: "n0".parse().unwrap(),
                to: Vec::new(),
            });
            plan_job(&Planner::for_change(&cluster_state, permission)?, task, &[])
        };
        let (_, requests) = plan(Permission::Role(Role::Operator)).unwrap();
        assert_eq!(target_names(&requests), "n0 and n1");
        let denial = plan(Permission::OwnNode).unwrap_err();
        assert_eq!(denial.kind, FailureKind::Denied);
    }
}
