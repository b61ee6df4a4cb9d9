//! Starting a job on its nodes, and following it to its end. Each node reports its own *share* of
//! the job as a `JobStatus`.
//!
//! A command calls `start`, and then `follow`.

use std::time::{Duration, Instant};

use serde_json::json;
use zwerm_core::cluster::{JobId, NodeName, NodeState, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_core::jobs::JobStatus;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use crate::client::{Session, combine_failures};
use crate::operation::{AgentRequest, to_each};
use crate::options::GlobalOptions;
use crate::{output, show};

/// How long to wait for a node that is up to report a job that has ended everywhere else.
const REPORT_LAG: Duration = Duration::from_secs(5);

/// Starts the job on every node. If any node refuses, the job is cancelled on all.
pub async fn start(
    session: &mut Session,
    id: &JobId,
    requests: &[AgentRequest],
) -> Result<(), Failure> {
    let results = session.send_each(requests).await?;
    let started = combine_failures(results.into_iter().filter_map(Result::err));
    if started.is_err() {
        let targets = requests.iter().map(|request| request.target.clone());
        let cancels = to_each(targets.collect(), &Action::CancelJob { job: id.clone() });
        session.send_each(&cancels).await?;
    }
    started
}

/// Waits for the job to end, and returns every node's share. Fails unless all succeeded.
pub async fn follow(session: &mut Session, id: &JobId) -> Result<Vec<JobStatus>, Failure> {
    let shares = await_end(session, id).await?;
    check_none_failed(id, &shares)?;
    check_complete(&session.cluster_state, id, &shares)?;
    Ok(shares)
}

/// Shows progress until the job has ended on all nodes that are up, and returns their shares.
pub async fn await_end(session: &mut Session, id: &JobId) -> Result<Vec<JobStatus>, Failure> {
    let bar = output::progress_bar();
    let mut last_seen_running = Instant::now();
    loop {
        let cluster_state = &session.cluster_state;
        let shares: Vec<_> = cluster_state.job(id).cloned().collect();
        let running = shares.iter().filter(|share| !share.state.has_ended());
        let is_live = |name: &NodeName| cluster_state.live().any(|node| node.name == *name);
        let has_all_reports = !shares.is_empty() && !unreported(&shares).any(is_live);
        if let Some(share) = running.min_by_key(|share| share.progress.is_none()) {
            last_seen_running = Instant::now();
            let text = format!("{}: {}", share.node, show::job_text(share));
            output::show_progress(&bar, show::job_fraction(cluster_state, share), &text);
        } else if has_all_reports || last_seen_running.elapsed() > REPORT_LAG {
            bar.finish_and_clear();
            return Ok(shares);
        }
        session.next_cluster_state().await?;
    }
}

/// The job's nodes that have reported no share.
fn unreported(shares: &[JobStatus]) -> impl Iterator<Item = &NodeName> {
    let nodes = shares.first().into_iter().flat_map(|share| &share.nodes);
    nodes.filter(|node| shares.iter().all(|share| share.node != **node))
}

/// Fails if any share has failed. The message leaves out the shares that failed only because
/// another node did.
fn check_none_failed(id: &JobId, shares: &[JobStatus]) -> Result<(), Failure> {
    let mut causes: Vec<_> = shares.iter().filter(|share| share.has_failed()).collect();
    if causes.iter().any(|share| share.blames.is_none()) {
        causes.retain(|share| share.blames.is_none());
    }
    let Some(&first) = causes.first() else {
        return Ok(());
    };
    let (alike, others): (Vec<&JobStatus>, Vec<_>) =
        causes.iter().partition(|share| share.text == first.text);
    let nodes = list(alike.iter().map(|share| &share.node));
    let mut text = format!("job {id} failed: on {nodes}: {}", first.text);
    for other in others.iter().take(3) {
        text += &format!("; on {}: {}", other.node, other.text);
    }
    let kind = match (first.timed_out, first.denied) {
        (true, _) => FailureKind::TimedOut,
        (_, true) => FailureKind::Denied,
        _ => FailureKind::Failed,
    };
    Err(Failure {
        hint: first.hint.clone(),
        ..kind.because(text)
    })
}

/// Fails unless every node has finished, and all have the same result.
fn check_complete(
    cluster_state: &ClusterState,
    id: &JobId,
    shares: &[JobStatus],
) -> Result<(), Failure> {
    let first = shares
        .first()
        .ok_or_else(|| unknown_job(cluster_state, id))?;
    let digest = |share: &JobStatus| share.result.as_ref().map(|result| result.digest.clone());
    let cause = if unreported(shares).next().is_some() {
        format!("{} did not finish it", list(unreported(shares)))
    } else if shares.iter().any(|share| digest(share) != digest(first)) {
        "the nodes hold different means".to_owned()
    } else {
        return Ok(());
    };
    Err(FailureKind::Failed.because(format!("job {id} failed: {cause}")))
}

/// The failure for a job that no live node has.
pub fn unknown_job(cluster_state: &ClusterState, id: &JobId) -> Failure {
    let text = match cluster_state
        .shares()
        .iter()
        .find(|(share, _)| share.id == *id)
    {
        Some((share, _)) => format!("{}, which had job {id}, is down", share.node),
        None => format!("no node that is up knows of a job {id}"),
    };
    FailureKind::Failed.because(text)
}

/// Prints a job's id, which is all that `--detach` prints.
pub fn print_id(global: &GlobalOptions, id: &JobId) {
    match global.json {
        true => output::print_json(json!({ "job": id })),
        false => output::line(id),
    }
}

/// Warns of each node that is not up. Call it before work that is meant for all nodes.
pub fn warn_of_absent_nodes(cluster_state: &ClusterState) {
    for node in absent_nodes(cluster_state) {
        output::note(format!(
            "warning: {} is {}, and is left out",
            node.name,
            node.state.as_str()
        ));
    }
}

/// As [`warn_of_absent_nodes`], but also asks for confirmation, since a partial result could be
/// mistaken for the result of all nodes. Drained nodes need no confirmation, since an operator has
/// left them out on purpose.
pub fn confirm_absent_nodes(
    global: &GlobalOptions,
    cluster_state: &ClusterState,
) -> Result<(), Failure> {
    warn_of_absent_nodes(cluster_state);
    let unplanned: Vec<_> = absent_nodes(cluster_state)
        .map(|node| &node.name)
        .filter(|name| !cluster_state.drains.contains_key(name))
        .collect();
    if unplanned.is_empty() {
        return Ok(());
    }
    global.confirm(&format!("go on without {}", list(unplanned)))
}

fn absent_nodes(cluster_state: &ClusterState) -> impl Iterator<Item = &NodeInfo> {
    (cluster_state.nodes.iter()).filter(|node| node.state != NodeState::Up)
}
