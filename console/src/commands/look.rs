//! The commands that only look: `status`, `why`, `nodes`, `members` and `wait`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{Duration, RunName};
use zwerm_core::diagnosis::{ClusterState, Finding, Run, RunMember, diagnose, is_healthy};
use zwerm_proto::{Failure, FailureKind};

use super::session::Session;
use super::{job, node};
use crate::cli::{Condition, Global};
use crate::link::{Link, News, Wish};
use crate::show::Clause;
use crate::{output, show};

pub const UNHEALTHY: u8 = 3;
/// A wait is given at least this long, so that a condition that already holds is seen to.
const ONE_LOOK: Duration = Duration::from_secs(1);

pub async fn status(global: &Global) -> Result<ExitCode> {
    let cluster_state = Session::open(global).await?.cluster_state;
    let (findings, runs) = (diagnose(&cluster_state), cluster_state.runs());
    let (healthy, up, total) = (
        is_healthy(&findings),
        cluster_state.up().count(),
        cluster_state.nodes.len(),
    );
    if global.json {
        let run = |run: &Run| {
            json!({
                "name": run.name,
                "members": run.live().map(|member| &member.status.name).collect::<Vec<_>>(),
                "round": run.round(),
                "stage": run.stage().0,
            })
        };
        output::document(json!({
            "healthy": healthy,
            "cluster": cluster_state.cluster,
            "via": cluster_state.via,
            "nodes_up": up,
            "nodes_total": total,
            "runs": runs.iter().map(run).collect::<Vec<_>>(),
            "findings": findings,
        }));
    } else {
        let verdict = if healthy { "healthy" } else { "unhealthy" };
        output::line(format!(
            "cluster {} is {verdict}: {up} of {total} nodes up",
            cluster_state.cluster
        ));
        runs.iter()
            .for_each(|run| output::line(show::run_line(run)));
        for model in cluster_state.models() {
            output::line(format!(
                "model {}: {}",
                model.name,
                show::model_state(&model)
            ));
        }
        findings.iter().for_each(print_finding);
    }
    Ok(ExitCode::from(if healthy { 0 } else { UNHEALTHY }))
}

pub async fn why(global: &Global) -> Result<()> {
    let findings = diagnose(&Session::open(global).await?.cluster_state);
    match findings.is_empty() {
        _ if global.json => output::document(json!({ "findings": findings })),
        true => output::line("Nothing needs attention."),
        false => findings.iter().for_each(print_finding),
    }
    Ok(())
}

fn print_finding(finding: &Finding) {
    output::line(format!("{}: {}", finding.severity.as_str(), finding.text));
    for (clause, text) in show::clauses(finding) {
        output::line(match clause {
            Clause::Effect => format!("  {text}"),
            Clause::Evidence => format!("  seen: {text}"),
            Clause::Remedy => format!("  try: {text}"),
            Clause::Action => format!("  run: {text}"),
        });
    }
}

pub async fn nodes(global: &Global) -> Result<()> {
    let cluster_state = Session::open(global).await?.cluster_state;
    let nodes = cluster_state.nodes.iter();
    match global.json {
        true => {
            let nodes: Vec<_> = nodes
                .map(|own| node::document(&cluster_state, own))
                .collect();
            output::document(json!({ "nodes": nodes }));
        }
        false => output::table(
            show::NODE_COLUMNS,
            nodes.map(|own| show::node_row(&cluster_state, own)),
        ),
    }
    Ok(())
}

pub async fn members(global: &Global, only: Option<RunName>) -> Result<()> {
    let cluster_state = Session::open(global).await?.cluster_state;
    let mut runs = cluster_state.runs();
    runs.retain(|run| only.as_ref().is_none_or(|only| run.name == only));
    let members: Vec<_> = runs.iter().flat_map(Run::live).collect();
    let document = |member @ RunMember { node, status }: &&RunMember| {
        json!({
            "run": status.run,
            "name": status.name,
            "node": node.name,
            "role": status.role,
            "codec": show::codec(status),
            "shares": status.shares.is_some(),
            "bytes": status.bytes,
            "round": status.round,
            "bandwidth": status.bandwidth,
            "bandwidth_declared": status.bandwidth_declared,
            "share": status.share,
            "behind": status.behind,
            "catching_up": status.lineage.as_ref().is_some_and(|lineage| lineage.follows),
            "frozen": status.frozen && !member.is_evicted(),
            "evicted": member.is_evicted(),
            "cuts": status.cuts,
        })
    };
    match global.json {
        true => {
            output::document(json!({ "members": members.iter().map(document).collect::<Vec<_>>() }))
        }
        false if members.is_empty() => output::line("no member is attached".to_owned()),
        false => output::table(
            show::MEMBER_COLUMNS,
            members.iter().map(|member| show::member_row(member.status)),
        ),
    }
    Ok(())
}

pub async fn wait(global: &Global, condition: Condition, timeout: Duration) -> Result<()> {
    let link = Link::of(global, Wish::ClusterStates)?;
    let mut unmet = "no agent has answered".to_owned();
    let waiting = async {
        match &condition {
            Condition::Job(id) => {
                let mut session = Session::begin(link).await?;
                unmet = format!("job {id} is still running");
                job::await_known(global, &mut session, id).await
            }
            Condition::Nodes(number) => {
                let enough = |cluster_state: &ClusterState| match cluster_state.up().count() {
                    up if up >= *number => Ok(()),
                    up => Err(format!("{up} of the {number} nodes are up")),
                };
                until(global, link, enough, &mut unmet).await
            }
            Condition::Serving(name) => {
                let complete = |cluster_state: &ClusterState| match cluster_state.model(name) {
                    model if model.is_complete() => Ok(()),
                    model => Err(format!("{name}: {}", show::model_state(&model))),
                };
                until(global, link, complete, &mut unmet).await
            }
            Condition::Healthy => {
                let healthy = |cluster_state: &ClusterState| match diagnose(cluster_state) {
                    findings if is_healthy(&findings) => Ok(()),
                    findings => Err(findings[0].text.clone()),
                };
                until(global, link, healthy, &mut unmet).await
            }
        }
    };
    match tokio::time::timeout(timeout.max(ONE_LOOK).into(), waiting).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(FailureKind::TimedOut
            .because(format!("timed out after {timeout}: {unmet}"))
            .into()),
    }
}

/// Outlasts agents that have yet to start. `unmet` is kept up to date with what is in the way.
async fn until(
    global: &Global,
    mut link: Link,
    holds: impl Fn(&ClusterState) -> Result<(), String>,
    unmet: &mut String,
) -> Result<(), Failure> {
    loop {
        *unmet = match link.next().await {
            News::ClusterState(cluster_state) => match holds(&cluster_state) {
                Ok(()) => break,
                Err(obstacle) => obstacle,
            },
            News::Lost(failure) if failure.kind == FailureKind::Unreachable => failure.message,
            News::Lost(failure) => return Err(failure),
            _ => continue,
        };
    }
    if global.json {
        output::document(json!({ "met": true }));
    }
    Ok(())
}
