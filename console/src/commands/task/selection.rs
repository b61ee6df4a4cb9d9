//! Finds the nodes of a task that a command is about.

use zwerm_core::cluster::{NodeName, TaskName, list};
use zwerm_core::diagnosis::{ClusterState, TaskPart};
use zwerm_proto::{Failure, FailureKind};

/// The task's parts on those nodes, or with none named on all. Fails if a named node has none.
pub fn parts_on<'a>(
    cluster_state: &'a ClusterState,
    name: &TaskName,
    nodes: &[NodeName],
) -> Result<Vec<TaskPart<'a>>, Failure> {
    let mut parts = cluster_state.tasks();
    parts.retain(|part| part.status.name == *name);
    if parts.is_empty() {
        let text = format!("no node that is up has a task \"{name}\"");
        return Err(FailureKind::Failed
            .because(text)
            .hint("`zwerm task list` shows the tasks"));
    }
    let has_part = |node: &NodeName| parts.iter().any(|part| part.node.name == *node);
    if let Some(node) = nodes.iter().find(|node| !has_part(node)) {
        let hint = format!(
            "it is on {}",
            list(parts.iter().map(|part| &part.node.name))
        );
        return Err(FailureKind::Failed
            .because(format!("{node} has no task \"{name}\""))
            .hint(hint));
    }
    parts.retain(|part| nodes.is_empty() || nodes.contains(&part.node.name));
    Ok(parts)
}

/// As [`parts_on`], with the rest of each gang, since a gang runs whole or not at all.
pub fn with_gangs<'a>(
    cluster_state: &'a ClusterState,
    name: &TaskName,
    nodes: &[NodeName],
) -> Result<Vec<TaskPart<'a>>, Failure> {
    let named = parts_on(cluster_state, name, nodes)?;
    let mut all = parts_on(cluster_state, name, &[])?;
    all.retain(|part| {
        let goes_with = |chosen: &TaskPart| {
            let is_its_gang =
                !chosen.status.gang.is_empty() && chosen.status.launch == part.status.launch;
            is_its_gang || chosen.node.name == part.node.name
        };
        named.iter().any(goes_with)
    });
    Ok(all)
}
