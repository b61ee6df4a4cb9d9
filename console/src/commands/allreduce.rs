//! `zwerm allreduce`: asks a run's trainers to average, or starts a job that averages files or
//! generated data.

use anyhow::Result;
use clap::{ArgGroup, Args};
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{Duration, JobId, NodeName, RunName, count};
use zwerm_core::jobs::JobStatus;
use zwerm_proto::command::{Action, AllreduceJob, Source};
use zwerm_proto::units::{parse_duration, parse_size};
use zwerm_proto::{Failure, FailureKind};

use super::following;
use super::sending::{print_dry_run, send_and_print};
use super::step::run_lacks;
use crate::client::Session;
use crate::operation::{AgentRequest, Operation, Planner, new_job_id, to_each};
use crate::operation::{serialize_duration, serialize_size};
use crate::options::GlobalOptions;
use crate::{output, show};

/// The size of the network test that the UI or the demo starts.
const DEFAULT_PROBE_BYTES: u64 = 16_000_000;

/// Start an all-reduce: of a run, of files, or as a network test
#[derive(Args, Debug, Default, PartialEq, Serialize)]
#[command(group(ArgGroup::new("what").required(true)), after_help = "\
Paths are on each node, under its data.roots; a relative one starts at the first root.

Examples:
  zwerm allreduce --probe 100MB
  zwerm allreduce --file '{node}/model.safetensors' --out '{node}/mean.safetensors'")]
pub struct Allreduce {
    /// Ask this run's trainers to average at their next safe point; it returns at once
    #[arg(long, value_name = "R", group = "what", conflicts_with_all = ["nodes", "timeout", "detach"])]
    run: Option<RunName>,
    /// Average each node's safetensors file; {node} stands for its name
    #[arg(long, value_name = "F", group = "what", requires = "out")]
    file: Option<String>,
    /// Where each node writes the mean
    #[arg(long, value_name = "O", conflicts_with_all = ["run", "probe"])]
    out: Option<String>,
    /// Average this much generated data, and check every value
    #[arg(long, value_name = "SIZE", group = "what", value_parser = parse_probe)]
    #[serde(serialize_with = "serialize_size")]
    probe: Option<u64>,
    /// The nodes that take part [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',', num_args = 1..)]
    nodes: Vec<NodeName>,
    /// Give up after this long [default: after 10m without progress]
    #[arg(long, value_name = "T", value_parser = parse_duration)]
    #[serde(serialize_with = "serialize_duration")]
    timeout: Option<Duration>,
    /// Print the job's id and return; `zwerm wait --for job=ID` follows it
    #[arg(long)]
    detach: bool,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

fn parse_probe(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text)?;
    (bytes > 0)
        .then_some(bytes)
        .ok_or_else(|| "a probe needs at least one byte".to_owned())
}

/// Which existing files a job may overwrite. The agents refuse the rest.
#[derive(Clone, Copy, Default)]
pub struct Overwrite {
    inputs: bool,
    output: bool,
}

impl Operation for Allreduce {
    const COMMAND: &str = "allreduce";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        match &self.run {
            Some(run) => request_average(planner, run),
            None => Ok(self.plan_job(planner, Overwrite::default())?.1),
        }
    }
}

impl Allreduce {
    pub fn of_run(run: RunName) -> Self {
        Self {
            run: Some(run),
            ..Self::default()
        }
    }

    /// A network test on all nodes.
    pub fn default_probe() -> Self {
        Self {
            probe: Some(DEFAULT_PROBE_BYTES),
            ..Self::default()
        }
    }

    /// With `--run`, asks that run's trainers to average. Otherwise runs a job.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        if self.run.is_none() {
            return self.run_job(global, session).await;
        }
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        send_and_print(global, session, &requests).await
    }

    /// Starts the job for `--file` or `--probe`, and unless detached follows it to its end. It asks
    /// before it overwrites a file.
    async fn run_job(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let in_place = self.file.as_ref().filter(|_| self.file == self.out);
        let is_allowed = global.yes || in_place.is_some();
        let mut overwrite = Overwrite {
            inputs: is_allowed,
            output: is_allowed,
        };
        let (mut id, mut requests) = self.plan_job(&session.planner()?, overwrite)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        if let Some(file) = in_place {
            let nodes = count(requests.len(), "node");
            global.confirm(&format!("overwrite {file} on {nodes}"))?;
        }
        if self.nodes.is_empty() {
            match self.file {
                Some(_) => following::confirm_absent_nodes(global, &session.cluster_state)?,
                None => following::warn_of_absent_nodes(&session.cluster_state),
            }
        }
        match following::start(session, &id, &requests).await {
            // Only the agents can see that an output exists.
            Err(failure) if failure.kind == FailureKind::Unconfirmed => {
                global.confirm(&format!("replace its output: {failure}"))?;
                overwrite.output = true;
                (id, requests) = self.plan_job(&session.planner()?, overwrite)?;
                following::start(session, &id, &requests).await?;
            }
            started => started?,
        }
        if self.detach {
            following::print_id(global, &id);
        } else {
            print_result(global, &id, &following::follow(session, &id).await?);
        }
        Ok(())
    }

    /// A new job for `--file` or `--probe`: its id, and the request for each node.
    pub fn plan_job(
        &self,
        planner: &Planner,
        overwrite: Overwrite,
    ) -> Result<(JobId, Vec<AgentRequest>), Failure> {
        let (kind, source) = match self.file.clone().zip(self.out.clone()) {
            Some((input, output)) => (
                "file",
                Source::File {
                    input,
                    output,
                    replace_inputs: overwrite.inputs,
                    replace_output: overwrite.output,
                },
            ),
            None => (
                "probe",
                Source::Probe {
                    bytes: self.probe.unwrap_or_default(),
                },
            ),
        };
        let id = new_job_id(kind);
        let targets = planner.targets_for_new_work(&self.nodes)?;
        let job = AllreduceJob {
            id: id.clone(),
            nodes: targets.iter().map(|node| node.name.clone()).collect(),
            source,
            timeout: self.timeout,
        };
        Ok((id, to_each(targets, &Action::Allreduce(job))))
    }
}

/// For `--run`: one request for each of the run's members.
fn request_average(planner: &Planner, run: &RunName) -> Result<Vec<AgentRequest>, Failure> {
    let requests: Vec<_> = planner
        .cluster_state
        .live()
        .filter(|node| planner.may_command(&node.name))
        .flat_map(|node| &node.averaging.members)
        .filter(|member| member.run == *run)
        .map(|member| AgentRequest {
            target: member.id.node.clone(),
            action: Action::RequestAverage {
                member: member.id.clone(),
            },
        })
        .collect();
    if requests.is_empty() {
        return Err(run_lacks(planner.cluster_state, run, "no trainer attached"));
    }
    Ok(requests)
}

/// Prints a finished job, with the rate of its slowest node.
pub fn print_result(global: &GlobalOptions, id: &JobId, shares: &[JobStatus]) {
    let results = shares.iter().filter_map(|share| share.result.as_ref());
    let Some(slowest) = results.max_by_key(|result| result.seconds) else {
        return;
    };
    if global.json {
        return output::print_json(json!({
            "job": id,
            "nodes": shares.iter().map(|share| &share.node).collect::<Vec<_>>(),
            "bytes": slowest.bytes,
            "seconds": slowest.seconds,
            "digest": slowest.digest,
            "results": shares,
        }));
    }
    for share in shares {
        output::line(format!("{}: {}", share.node, share.text));
    }
    let rate = show::rate((slowest.bytes as f64 / slowest.seconds.as_secs_f64().max(1e-6)) as u64);
    let nodes = count(shares.len(), "node");
    output::line(format!("job {id}: the same mean on {nodes}, at {rate}"));
}
