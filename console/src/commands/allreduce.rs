//! `zwerm allreduce`, and following the job that it starts.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use serde_json::json;
use zwerm_core::cluster::{JobId, NodeName, NodeState, clean, count, list};
use zwerm_core::diagnosis::Picture;
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::command::{Action, Source};
use zwerm_proto::{Failure, FailureKind};

use super::session::{Session, combine, print_dry_run};
use crate::cli::{Allreduce, Global};
use crate::orders::{Operation, Order};
use crate::{output, show};

/// How long a node that is up may say nothing of a job that has ended everywhere else.
const NEWS_LAG: Duration = Duration::from_secs(5);

pub async fn run(global: &Global, arguments: Allreduce) -> Result<()> {
    let Allreduce {
        run,
        file,
        out,
        probe,
        nodes,
        timeout,
        detach,
        dry_run,
    } = arguments;
    let in_place = file.clone().filter(|file| Some(file) == out.as_ref());
    let source = match file.zip(out) {
        Some((input, output)) => Source::File {
            input,
            output,
            replace_inputs: global.yes || in_place.is_some(),
        },
        None => Source::Probe {
            bytes: probe.unwrap_or_default(),
        },
    };
    let everyone = nodes.is_empty();
    let operation = run.map_or_else(
        || Operation::allreduce(source, nodes, timeout, rand::random()),
        Operation::Request,
    );
    let mut session = Session::open(global).await?;
    let orders = session.plan(&operation)?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    let Operation::Allreduce { id, .. } = operation else {
        return Ok(session.perform(global, &orders).await?);
    };
    if let Some(file) = in_place {
        output::confirm(
            global.yes,
            &format!("overwrite {file} on {}", count(orders.len(), "node")),
        )?;
    }
    for node in session
        .picture
        .nodes
        .iter()
        .filter(|node| everyone && node.state != NodeState::Up)
    {
        output::note(format!(
            "warning: {} is {}, and is left out",
            node.name,
            node.state.as_str()
        ));
    }
    start(&mut session, &id, &orders).await?;
    match (detach, global.json) {
        (true, true) => output::document(json!({ "job": id })),
        (true, false) => output::line(&id),
        (false, _) => print(global, &id, &follow(&mut session, &id).await?),
    }
    Ok(())
}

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
    let bar = output::progress_bar();
    let mut running_at = Instant::now();
    let shares = loop {
        let shares: Vec<_> = session.picture.job(id).cloned().collect();
        if let Some(share) = shares.iter().find(|share| share.state == JobState::Running) {
            running_at = Instant::now();
            show_progress(&bar, &session.picture, share);
        } else if !absent(&shares).any(|node| is_up(&session.picture, node)) && !shares.is_empty()
            || running_at.elapsed() > NEWS_LAG
        {
            break shares;
        }
        session.next_picture().await?;
    };
    bar.finish_and_clear();
    judge(id, &shares).map(|()| shares)
}

pub fn unknown(id: &JobId) -> Failure {
    FailureKind::Failed.because(format!("no node that is up knows of a job {id}"))
}

fn is_up(picture: &Picture, node: &NodeName) -> bool {
    picture.live().any(|live| live.name == *node)
}

fn absent(shares: &[JobStatus]) -> impl Iterator<Item = &NodeName> {
    let nodes = shares.first().into_iter().flat_map(|share| &share.nodes);
    nodes.filter(|node| shares.iter().all(|share| share.node != **node))
}

fn show_progress(bar: &ProgressBar, picture: &Picture, share: &JobStatus) {
    let steps = picture
        .steps()
        .filter(|step| step.run.as_str() == share.id.as_str());
    let (moved, expected) = steps.fold((0, 0), |sum, step| {
        (sum.0 + step.bytes_moved, sum.1 + step.bytes_expected)
    });
    if expected > 0 {
        bar.set_length(expected);
        bar.set_position(moved);
    }
    bar.set_message(clean(&format!("{}: {}", share.node, share.text)));
}

fn judge(id: &JobId, shares: &[JobStatus]) -> Result<(), Failure> {
    let failed =
        |text: String| Err(FailureKind::Failed.because(format!("job {id} failed: {text}")));
    let mut causes: Vec<_> = shares
        .iter()
        .filter(|share| share.state == JobState::Failed)
        .collect();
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
        let kind = if first.timed_out {
            FailureKind::TimedOut
        } else {
            FailureKind::Failed
        };
        return failed(text).map_err(|failure| Failure { kind, ..failure });
    }
    let digest = |share: &JobStatus| share.result.as_ref().map(|result| result.digest.clone());
    match shares.first() {
        None => Err(unknown(id)),
        Some(_) if absent(shares).next().is_some() => {
            failed(format!("{} did not finish it", list(absent(shares))))
        }
        Some(first) if shares.iter().any(|share| digest(share) != digest(first)) => {
            failed("the nodes hold different means".to_owned())
        }
        Some(_) => Ok(()),
    }
}

pub fn print(global: &Global, id: &JobId, shares: &[JobStatus]) {
    let results = || shares.iter().filter_map(|share| share.result.as_ref());
    let Some(slowest) = results().max_by_key(|result| result.seconds) else {
        return;
    };
    if global.json {
        return output::document(json!({
            "job": id,
            "nodes": shares.iter().map(|share| &share.node).collect::<Vec<_>>(),
            "bytes": slowest.bytes,
            "seconds": slowest.seconds,
            "digest": slowest.digest,
            "results": shares,
        }));
    }
    shares
        .iter()
        .for_each(|share| output::line(format!("{}: {}", share.node, share.text)));
    let rate = show::rate((slowest.bytes as f64 / slowest.seconds.as_secs().max(1e-6)) as u64);
    output::line(format!(
        "job {id}: the same mean on {}, at {rate}",
        count(shares.len(), "node")
    ));
}
