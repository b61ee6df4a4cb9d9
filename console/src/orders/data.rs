//! Which nodes a dataset job, a question about data or a cancel goes to.

use zwerm_core::cluster::{JobId, NodeName};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::data::{DataJob, Task};
use zwerm_proto::{Failure, FailureKind};

use super::{Order, each, participants, workers};

/// A job that names no nodes, or a scatter no receivers, takes all that are up.
pub fn start(
    cluster_state: &ClusterState,
    job: &DataJob,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let mut job = job.clone();
    if let Task::Scatter(scatter) = &mut job.task {
        if scatter.to.is_empty() {
            let all = workers(cluster_state, &[], |_| true)?.into_iter();
            scatter.to = all.map(|node| (node.name, 1.0)).collect();
        }
        let receivers = scatter.to.iter().map(|(node, _)| node);
        job.nodes = receivers.chain([&scatter.from]).cloned().collect();
    }
    let targets = workers(cluster_state, &job.nodes, within)?;
    job.nodes = targets.iter().map(|node| node.name.clone()).collect();
    Ok(each(targets, &Action::Data(job.into())))
}

pub fn cancel(
    cluster_state: &ClusterState,
    id: &JobId,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let shares = cluster_state
        .job(id)
        .filter(|share| !share.state.has_ended());
    let mut nodes: Vec<_> = shares.map(|share| share.node.clone()).collect();
    if nodes.is_empty() {
        let ended = |_| FailureKind::Failed.because(format!("job {id} has ended already"));
        return Err(cluster_state
            .job(id)
            .next()
            .map_or_else(|| unknown_job(cluster_state, id), ended));
    } else if nodes.iter().any(&within) {
        nodes.retain(&within);
    }
    Ok(each(
        participants(cluster_state, &nodes, within)?,
        &Action::CancelJob { job: id.clone() },
    ))
}

pub fn unknown_job(cluster_state: &ClusterState, id: &JobId) -> Failure {
    FailureKind::Failed.because(
        match cluster_state.shares().iter().find(|(job, _)| job.id == *id) {
            Some((job, _)) => format!("{}, which had job {id}, is down", job.node),
            None => format!("no node that is up knows of a job {id}"),
        },
    )
}
