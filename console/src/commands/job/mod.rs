//! `zwerm job`: list, show, wait and cancel.

mod following;

use anyhow::Result;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, JobId, NodeState, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::data::{Answer, Query, Report};
use zwerm_proto::{Failure, FailureKind};

pub use self::following::{follow, start};
use super::session::{Session, print_dry_run};
use super::{allreduce, data};
use crate::cli::{Global, JobCommand};
use crate::orders::{Operation, find_node, unknown_job};
use crate::{output, show};

pub async fn run(global: &Global, command: JobCommand) -> Result<()> {
    let mut session = Session::open(global).await?;
    match command {
        JobCommand::List { node } => {
            let mut shares = session.cluster_state.shares();
            if let Some(node) = &node {
                find_node(&session.cluster_state, node)?;
                shares.retain(|(share, _)| share.node == *node);
            }
            print_list(global, &session.cluster_state, &shares);
        }
        JobCommand::Show { id } => print_one(global, &session, &id).await?,
        JobCommand::Wait { id, timeout } => {
            let (limit, waiting) = (
                timeout.unwrap_or(Duration::MAX),
                await_known(global, &mut session, &id),
            );
            let late =
                |_| FailureKind::TimedOut.because(format!("job {id} has not ended after {limit}"));
            tokio::time::timeout(limit.max(Duration::from_secs(1)).into(), waiting)
                .await
                .map_err(late)??;
        }
        JobCommand::Cancel { id, dry_run } => {
            let orders = session.plan(&Operation::CancelJob(id.clone()))?;
            if dry_run {
                print_dry_run(global, &orders);
                return Ok(());
            }
            let nodes = list(orders.iter().map(|order| &order.target.name));
            output::confirm(global.yes, &format!("cancel job {id} on {nodes}"))?;
            let results = session.execute(&orders).await?;
            // A share that has ended meanwhile refuses, which matters only if all do.
            if results.iter().all(Result::is_err) {
                results.into_iter().collect::<Result<Vec<_>, _>>()?;
            }
            let shares = following::await_end(&mut session, &id).await?;
            if shares.iter().all(|share| share.state == JobState::Done) {
                let text = format!("it was too late to cancel job {id}: it is done");
                return Err(FailureKind::Failed.because(text).into());
            }
            print_one(global, &session, &id).await?;
        }
    }
    Ok(())
}

/// For a command on all nodes that only looks.
pub fn warn_of_absent(cluster_state: &ClusterState) {
    for node in absent(cluster_state) {
        let (name, state) = (&node.name, node.state.as_str());
        output::note(format!("warning: {name} is {state}, and is left out"));
    }
}

/// For a command on all nodes whose result would pass for that of all. A drained node is left out
/// by an operator's choice.
pub fn confirm_absent(global: &Global, cluster_state: &ClusterState) -> Result<(), Failure> {
    warn_of_absent(cluster_state);
    let unplanned =
        absent(cluster_state).filter(|node| !cluster_state.drains.contains_key(&node.name));
    let names: Vec<_> = unplanned.map(|node| &node.name).collect();
    match names.is_empty() {
        true => Ok(()),
        false => output::confirm(global.yes, &format!("go on without {}", list(names))),
    }
}

fn absent(cluster_state: &ClusterState) -> impl Iterator<Item = &NodeInfo> {
    (cluster_state.nodes.iter()).filter(|node| node.state != NodeState::Up)
}

pub fn print_id(global: &Global, id: &JobId) {
    match global.json {
        true => output::document(json!({ "job": id })),
        false => output::line(id),
    }
}

/// For a job that somebody started earlier.
pub async fn await_known(
    global: &Global,
    session: &mut Session,
    id: &JobId,
) -> Result<(), Failure> {
    session
        .cluster_state
        .job(id)
        .next()
        .ok_or_else(|| unknown_job(&session.cluster_state, id))?;
    await_and_print(global, session, id).await
}

pub async fn await_and_print(
    global: &Global,
    session: &mut Session,
    id: &JobId,
) -> Result<(), Failure> {
    let shares = follow(session, id).await?;
    if shares.iter().all(JobStatus::is_allreduce) {
        allreduce::print(global, id, &shares);
        return Ok(());
    }
    let answer = async |share: &JobStatus| {
        let text = share.text.clone();
        let report = report(session, share).await.unwrap_or(Report {
            text,
            ..Report::default()
        });
        (share.node.clone(), Answer::Report(report))
    };
    let answers = futures::future::join_all(shares.iter().map(answer)).await;
    data::report::answers(global, &answers, json!({ "job": id, "dry_run": false }));
    Ok(())
}

/// Only a dataset job that is done has one, and only an operator is given it.
async fn report(session: &Session, share: &JobStatus) -> Option<Report> {
    (share.state == JobState::Done && !share.is_allreduce()).then_some(())?;
    let question = Operation::Ask(
        Query::Report {
            job: share.id.clone(),
        },
        vec![share.node.clone()],
    );
    match data::ask(session, &session.plan(&question).ok()?)
        .await
        .ok()?
        .pop()?
    {
        (_, Answer::Report(report)) => Some(report),
        _ => None,
    }
}

fn document(&(share, is_down): &(&JobStatus, bool)) -> Value {
    let mut document = json!(share);
    document["node_down"] = is_down.into();
    document
}

fn print_list(global: &Global, cluster_state: &ClusterState, shares: &[(&JobStatus, bool)]) {
    if global.json {
        return output::document(
            json!({ "jobs": shares.iter().map(document).collect::<Vec<_>>() }),
        );
    } else if shares.is_empty() {
        return output::note("There are no jobs.");
    }
    let row = |&(share, is_down): &(&JobStatus, bool)| {
        [
            share.id.to_string(),
            share.node.to_string(),
            show::job_state(share, is_down).to_owned(),
            show::or_dash(
                show::job_fraction(cluster_state, share)
                    .map(|done| format!("{:.0}%", 100.0 * done)),
            ),
            show::job_text(share),
        ]
    };
    output::table(
        ["JOB", "NODE", "STATE", "PHASE DONE", "LATEST"],
        shares.iter().map(row),
    );
}

async fn print_one(global: &Global, session: &Session, id: &JobId) -> Result<(), Failure> {
    let mut shares = session.cluster_state.shares();
    shares.retain(|(share, _)| share.id == *id);
    shares.sort_by_key(|(share, _)| &share.node);
    let (first, _) = shares
        .first()
        .ok_or_else(|| unknown_job(&session.cluster_state, id))?;
    let reports =
        futures::future::join_all(shares.iter().map(|(share, _)| report(session, share))).await;
    if global.json {
        let result = |(share, report)| {
            let mut document = document(share);
            document["report"] = json!(report);
            document
        };
        let results: Vec<_> = shares.iter().zip(reports).map(result).collect();
        let state = show::telling(shares.iter().map(|(share, _)| *share)).map(|share| share.state);
        output::document(
            json!({ "job": id, "kind": first.kind, "title": first.title, "state": state, "results": results }),
        );
        return Ok(());
    }
    output::line(format!("job {id}: {}", first.title));
    for (&(share, is_down), report) in shares.iter().zip(reports) {
        let prefix = format!("{}, {}: ", share.node, show::job_state(share, is_down));
        let text = show::job_text(share);
        data::report::print_report(
            &prefix,
            &report.unwrap_or(Report {
                text,
                ..Report::default()
            }),
            false,
        );
        share
            .hint
            .iter()
            .for_each(|hint| output::line(format!("  hint: {hint}")));
    }
    Ok(())
}
