//! Starting a job on its nodes, and following it to its end.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use zwerm_core::cluster::{JobId, NodeName, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::jobs::JobStatus;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use crate::commands::session::{Session, combine};
use crate::orders::{Order, unknown_job};
use crate::{output, show};

/// How long a node that is up may say nothing of a job that has ended everywhere else.
const NEWS_LAG: Duration = Duration::from_secs(5);

/// Starts the job on every node or on none.
pub async fn start(session: &mut Session, id: &JobId, orders: &[Order]) -> Result<(), Failure> {
    let failures = session
        .execute(orders)
        .await?
        .into_iter()
        .filter_map(Result::err)
        .collect();
    let Some(failure) = combine(failures) else {
        return Ok(());
    };
    let undo = |order: &Order| Order {
        target: order.target.clone(),
        action: Action::CancelJob { job: id.clone() },
    };
    session
        .execute(&orders.iter().map(undo).collect::<Vec<_>>())
        .await?;
    Err(failure)
}

/// Waits for the job to end, and returns every node's share if all went well.
pub async fn follow(session: &mut Session, id: &JobId) -> Result<Vec<JobStatus>, Failure> {
    let shares = await_end(session, id).await?;
    judge(&session.cluster_state, id, &shares).map(|()| shares)
}

/// The shares of the nodes that are up, once all of them have ended.
pub async fn await_end(session: &mut Session, id: &JobId) -> Result<Vec<JobStatus>, Failure> {
    let bar = output::progress_bar();
    let mut running_at = Instant::now();
    let shares = loop {
        let shares: Vec<_> = session.cluster_state.job(id).cloned().collect();
        let going = shares.iter().filter(|share| !share.state.has_ended());
        if let Some(share) = going.min_by_key(|share| share.progress.is_none()) {
            running_at = Instant::now();
            show_progress(&bar, &session.cluster_state, share);
        } else if !absent(&shares).any(|node| is_up(&session.cluster_state, node))
            && !shares.is_empty()
            || running_at.elapsed() > NEWS_LAG
        {
            break shares;
        }
        session.next_cluster_state().await?;
    };
    bar.finish_and_clear();
    Ok(shares)
}

fn is_up(cluster_state: &ClusterState, node: &NodeName) -> bool {
    cluster_state.live().any(|live| live.name == *node)
}

fn absent(shares: &[JobStatus]) -> impl Iterator<Item = &NodeName> {
    let nodes = shares.first().into_iter().flat_map(|share| &share.nodes);
    nodes.filter(|node| shares.iter().all(|share| share.node != **node))
}

fn show_progress(bar: &ProgressBar, cluster_state: &ClusterState, share: &JobStatus) {
    let text = format!("{}: {}", share.node, show::job_text(share));
    output::show_progress(bar, show::job_fraction(cluster_state, share), &text);
}

fn judge(cluster_state: &ClusterState, id: &JobId, shares: &[JobStatus]) -> Result<(), Failure> {
    let failed =
        |text: String| Err(FailureKind::Failed.because(format!("job {id} failed: {text}")));
    let mut causes: Vec<_> = shares.iter().filter(|share| share.has_failed()).collect();
    if causes.iter().any(|share| share.blames.is_none()) {
        causes.retain(|share| share.blames.is_none());
    }
    if let Some(first) = causes.first() {
        let alike = causes
            .iter()
            .filter(|share| share.text == first.text)
            .map(|share| &share.node);
        let mut text = format!("on {}: {}", list(alike), first.text);
        for other in causes
            .iter()
            .filter(|share| share.text != first.text)
            .take(3)
        {
            text += &format!("; on {}: {}", other.node, other.text);
        }
        let kind = match (first.timed_out, first.denied) {
            (true, _) => FailureKind::TimedOut,
            (_, true) => FailureKind::Denied,
            _ => FailureKind::Failed,
        };
        let hint = first.hint.clone();
        return failed(text).map_err(|failure| Failure {
            kind,
            hint,
            ..failure
        });
    }
    let digest = |share: &JobStatus| share.result.as_ref().map(|result| result.digest.clone());
    match shares.first() {
        None => Err(unknown_job(cluster_state, id)),
        Some(_) if absent(shares).next().is_some() => {
            failed(format!("{} did not finish it", list(absent(shares))))
        }
        Some(first) if shares.iter().any(|share| digest(share) != digest(first)) => {
            failed("the nodes hold different means".to_owned())
        }
        Some(_) => Ok(()),
    }
}
