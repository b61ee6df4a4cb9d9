//! `zwerm node`: show, drain, resume and forget.

use anyhow::Result;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, NodeName, NodeState, list};
use zwerm_core::diagnosis::{ClusterState, Impact, NodeInfo};
use zwerm_proto::command::NodeDeed;
use zwerm_proto::{Failure, FailureKind};

use super::session::{Session, print_dry_run};
use crate::cli::{Global, Named, NodeCommand};
use crate::orders::{Operation, find_node};
use crate::{output, show};

/// For a node to hear that it is wanted again.
const RESUME_LIMIT: Duration = Duration::from_secs(20);

pub async fn run(global: &Global, command: NodeCommand) -> Result<()> {
    let session = &mut Session::open(global).await?;
    let (deed, Named { node, dry_run }) = match command {
        NodeCommand::Show { node } => return Ok(print(global, &session.cluster_state, &node)?),
        NodeCommand::Drain {
            node,
            dry_run: true,
            ..
        } => {
            return Ok(print_costs(global, &session.cluster_state, &node)?);
        }
        NodeCommand::Drain {
            node,
            detach,
            timeout,
            ..
        } => {
            return drain(global, session, &node, (!detach).then_some(timeout)).await;
        }
        NodeCommand::Resume(named) => (NodeDeed::Resume, named),
        NodeCommand::Forget(named) => (NodeDeed::Forget, named),
    };
    let orders = session.plan(&Operation::Node(deed, node.clone()))?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    if deed == NodeDeed::Forget {
        output::confirm(global.yes, &format!("remove {node} from the cluster"))?;
    }
    session.perform(global, &orders).await?;
    if deed == NodeDeed::Resume {
        let unmet = |own: &NodeInfo| knows_of_drain(own).then(|| "has not heard".to_owned());
        until(session, &node, RESUME_LIMIT, unmet).await?;
    }
    Ok(())
}

pub fn document(cluster_state: &ClusterState, node: &NodeInfo) -> Value {
    let summary = node.summary.as_ref();
    json!({
        "name": node.name,
        "state": node.state,
        "reason": node.reason,
        "silent_for": node.silent_for,
        "incarnation": node.incarnation,
        "addresses": summary.map(|summary| &summary.addresses),
        "relays": summary.map(|summary| &summary.relays),
        "host": summary.map(|summary| &summary.host),
        "pid": summary.map(|summary| summary.pid),
        "version": summary.map(|summary| &summary.version),
        "uptime": summary.map(|summary| summary.uptime),
        "readings": node.readings(),
        "readings_age": node.summary_age,
        "drained": cluster_state.drains.contains_key(&node.name),
        "work": node.work(),
        "clock_offset": cluster_state.clock_offset(node),
        "settings": summary.map(|summary| &summary.settings),
    })
}

fn print(global: &Global, cluster_state: &ClusterState, name: &NodeName) -> Result<(), Failure> {
    let node = find_node(cluster_state, name)?;
    if global.json {
        output::document(json!({ "node": document(cluster_state, node) }));
        return Ok(());
    }
    let reason = node
        .reason
        .as_ref()
        .map_or(String::new(), |r| format!(": {r}"));
    output::line(format!("{name} is {}{reason}.", node.state.as_str()));
    show::node_details(cluster_state, node)
        .iter()
        .for_each(output::line);
    Ok(())
}

fn print_costs(
    global: &Global,
    cluster_state: &ClusterState,
    name: &NodeName,
) -> Result<(), Failure> {
    let costs = cluster_state.cost_of_draining(find_node(cluster_state, name)?);
    let safe = costs.iter().all(|cost| cost.impact != Impact::Breaks);
    if global.json {
        output::document(json!({ "dry_run": true, "node": name, "safe": safe, "costs": costs }));
        return Ok(());
    }
    output::line(match safe {
        _ if costs.is_empty() => format!("{name} has no work, and can be taken out."),
        true => format!("{name} can be taken out:"),
        false => format!("Taking {name} out would break something:"),
    });
    (costs.iter()).for_each(|cost| output::line(format!("  {}", show::cost(cost))));
    Ok(())
}

async fn drain(
    global: &Global,
    session: &mut Session,
    name: &NodeName,
    patience: Option<Duration>,
) -> Result<()> {
    let orders = session.plan(&Operation::Node(NodeDeed::Drain, name.clone()))?;
    let cluster_state = &session.cluster_state;
    let costs = cluster_state.cost_of_draining(find_node(cluster_state, name)?);
    let harms = costs.iter().filter(|cost| cost.impact == Impact::Breaks);
    let harms: Vec<_> = harms.map(|cost| cost.text.as_str()).collect();
    if !harms.is_empty() {
        output::confirm(
            global.yes,
            &format!("drain {name}, though {}", harms.join("; ")),
        )?;
    }
    session.demand(&orders).await?;
    if let Some(limit) = patience {
        let unmet = |node: &NodeInfo| match node.work() {
            _ if !knows_of_drain(node) => Some("has not heard of its drain".to_owned()),
            work => (!work.is_empty()).then(|| format!("still has {}", list(work))),
        };
        until(session, name, limit, unmet).await?;
    }
    if global.json {
        output::document(json!({ "node": name, "drained": patience.is_some(), "costs": costs }));
        return Ok(());
    }
    let state = if patience.is_some() {
        "is drained"
    } else {
        "is being drained"
    };
    output::line(format!(
        "{name} {state}; `zwerm node resume {name}` takes it back"
    ));
    let broken = costs.iter().filter(|cost| cost.impact == Impact::Breaks);
    broken.for_each(|cost| output::line(format!("  {}", show::cost(cost))));
    Ok(())
}

fn knows_of_drain(node: &NodeInfo) -> bool {
    node.summary.as_ref().is_some_and(|summary| summary.drained)
}

/// A node that is down is not waited for: it reads its orders when it is back.
async fn until(
    session: &mut Session,
    name: &NodeName,
    limit: Duration,
    unmet: impl Fn(&NodeInfo) -> Option<String>,
) -> Result<(), Failure> {
    let (bar, began) = (output::progress_bar(), std::time::Instant::now());
    session.refresh().await?;
    loop {
        let node = find_node(&session.cluster_state, name)?;
        let Some(obstacle) = unmet(node).filter(|_| node.state != NodeState::Down) else {
            bar.finish_and_clear();
            if node.state == NodeState::Down {
                output::note(format!(
                    "{name} is down, and will hear of it when it is back"
                ));
            }
            return Ok(());
        };
        if Duration::from(began.elapsed()) >= limit {
            return Err(FailureKind::TimedOut.because(format!("after {limit}, {name} {obstacle}")));
        }
        output::show_progress(&bar, None, &format!("{name} {obstacle}"));
        session.next_cluster_state().await?;
    }
}
