//! `zwerm serve start`, and its dry run.

use anyhow::Result;
use futures::future::join_all;
use serde_json::json;
use zwerm_core::cluster::{ModelName, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::serving::ServerState;
use zwerm_proto::command::{Action, ServeDeed};
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::{Failure, FailureKind};

use super::{follow, report, servers_of};
use crate::cli::{Global, ServeStart};
use crate::commands::session::{Session, combine};
use crate::orders::{Operation, Order};
use crate::{output, show};

pub async fn run(global: &Global, arguments: ServeStart) -> Result<()> {
    let job = arguments.job();
    job.check()
        .map_err(|cause| FailureKind::Usage.because(cause))?;
    let mut session = Session::open(global).await?;
    let start = Operation::Serve(ServeDeed::Start(job.clone()), arguments.nodes.clone());
    let orders = session.plan(&start)?;
    if arguments.dry_run {
        return Ok(check_fit(global, &session, &job, &orders).await?);
    } else if arguments.detach {
        return Ok(session.perform(global, &orders).await?);
    }
    let answers = serve(&mut session, &job.model, &orders).await?;
    answers
        .iter()
        .filter(|text| text.contains(" already"))
        .for_each(output::note);
    let model = session.cluster_state.model(&job.model);
    let (holes, name) = (list(model.holes()), model.name);
    let has_taken_all = arguments.nodes.is_empty() && job.blocks.is_none() && job.span.is_none();
    let held: usize = model
        .servers
        .iter()
        .filter(|s| s.state.counts())
        .map(|s| s.length)
        .sum();
    let blocks = model.shape().map_or(0, |shape| shape.blocks);
    if has_taken_all && held < blocks {
        let text = format!(
            "{name} does not fit: all nodes together have room for {held} of its {blocks} blocks, and {holes} have no server"
        );
        return Err(FailureKind::Failed
            .because(text)
            .hint("they go on serving: add nodes, or stop them and try --dtype int8")
            .into());
    } else if !model.is_complete() {
        output::note(format!("warning: blocks {holes} have no server yet"));
    }
    report::print(global, &session.cluster_state, Some(&job.model));
    Ok(())
}

/// Returns each node's answer when all its servers serve. Those that have failed are stopped.
pub async fn serve(
    session: &mut Session,
    model: &ModelName,
    orders: &[Order],
) -> Result<Vec<String>, Failure> {
    let answers = session.demand(orders).await?;
    session.refresh().await?;
    let pending = |cluster_state: &ClusterState| {
        let has_hole = !cluster_state.model(model).is_complete();
        let is_busy = |state: ServerState| {
            state.counts() && !state.serves() || has_hole && state == ServerState::Moving
        };
        let busy = servers_of(cluster_state, model, orders)
            .into_iter()
            .filter(|s| is_busy(s.state));
        let server = busy.min_by_key(|server| server.progress.is_none())?;
        Some((
            format!("{}: {}", server.label(), server.text),
            server.progress,
        ))
    };
    follow(session, pending).await?;
    let servers = servers_of(&session.cluster_state, model, orders);
    let (mut failures, mut undo) = (Vec::new(), Vec::new());
    for Order { target, .. } in orders {
        let own: Vec<_> = servers.iter().filter(|s| s.id.node == *target).collect();
        if own.is_empty() {
            failures.push(
                FailureKind::Failed
                    .because(format!("{} went down, or was told to stop", target.name)),
            );
        }
        for server in own
            .iter()
            .filter(|server| server.state == ServerState::Failed)
        {
            let alike = servers
                .iter()
                .filter(|s| s.state == server.state && s.text == server.text);
            let text = format!(
                "{} cannot serve {model}: {}",
                list(alike.map(|s| s.label())),
                server.text
            );
            failures.push(Failure {
                hint: server.hint.clone(),
                ..FailureKind::Failed.because(text)
            });
            let deed = ServeDeed::Stop {
                model: model.clone(),
                only_failed: true,
            };
            undo.push(Order {
                target: target.clone(),
                action: Action::Serve { deed },
            });
        }
    }
    session.execute(&undo).await?;
    combine(failures).map_or(Ok(answers), Err)
}

async fn check_fit(
    global: &Global,
    session: &Session,
    job: &ServeJob,
    orders: &[Order],
) -> Result<(), Failure> {
    let ask = async |Order { target, .. }: &Order| {
        let order = Order {
            target: target.clone(),
            action: Action::CheckFit(job.clone()),
        };
        let (mut stream, mut fits) = (session.stream(&order).await?, Vec::new());
        let blame = |failure: Failure| Failure {
            message: format!("{} cannot serve {}: {failure}", target.name, job.model),
            ..failure
        };
        while let Some(said) = stream.next().await.map_err(blame)? {
            if let Said::Fit(fit) = said {
                fits.push((target.name.clone(), fit));
            }
        }
        Ok::<_, Failure>(fits)
    };
    let results = join_all(orders.iter().map(ask)).await;
    combine(results.iter().filter_map(|r| r.clone().err()).collect()).map_or(Ok(()), Err)?;
    let fits: Vec<_> = results.into_iter().flatten().flatten().collect();
    let others = session.cluster_state.model(&job.model).servers.into_iter();
    let others =
        others.filter(|s| s.state.counts() && orders.iter().all(|o| o.target != s.id.node));
    let mut lengths: Vec<_> = fits.iter().map(|(_, fit)| fit.length).collect();
    lengths.truncate(if job.span.is_some() { 1 } else { usize::MAX });
    let held: usize = lengths
        .into_iter()
        .chain(others.map(|server| server.length))
        .sum();
    let blocks = fits.first().map_or(0, |(_, fit)| fit.shape.blocks);
    if global.json {
        let server = |(node, fit): &(_, Fit)| json!({ "node": node, "device": fit.device, "blocks": fit.length, "room": fit.room, "memory": fit.memory, "block_bytes": fit.block_bytes });
        let servers: Vec<_> = fits.iter().map(server).collect();
        output::document(
            json!({ "dry_run": true, "fits": held >= blocks, "blocks": blocks, "servers": servers }),
        );
        return Ok(());
    }
    let row = |(node, fit): &(zwerm_core::cluster::NodeName, Fit)| {
        let sizes = [
            fit.block_bytes.saturating_mul(fit.length as u64),
            fit.memory,
        ]
        .map(show::size);
        let [weights, memory] = sizes;
        [
            node.to_string(),
            fit.device.clone(),
            fit.length.to_string(),
            weights,
            memory,
            fit.room.to_string(),
        ]
    };
    output::table(
        ["NODE", "DEVICE", "BLOCKS", "WEIGHTS", "MEMORY", "ROOM"],
        fits.iter().map(row),
    );
    let verdict = if held >= blocks {
        "fits"
    } else {
        "does not fit"
    };
    output::line(format!(
        "{} {verdict}: it has {}, and its servers would hold {held}",
        job.model,
        count(blocks, "block")
    ));
    Ok(())
}
