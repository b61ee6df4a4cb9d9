//! The environment variables that a task's processes are given.

use std::collections::BTreeMap;
use std::io;

use zwerm_core::cluster::{NodeName, NodeSummary};
use zwerm_proto::peer::topic;

use super::TaskService;
use super::table::Record;

/// zwerm's own variables, and then the task's. It blocks, since it may unpack the Python package.
pub fn for_task(service: &TaskService, record: &Record) -> io::Result<Vec<(String, String)>> {
    let Record {
        spec, lifecycle, ..
    } = record;
    let this_node = &service.cluster.node.name;
    let rank = spec
        .nodes
        .iter()
        .position(|node| node == this_node)
        .unwrap_or(0);
    let mut variables = BTreeMap::new();
    let mut set =
        |name: &str, value: &dyn ToString| variables.insert(name.to_owned(), value.to_string());
    set("ZWERM_RUN", &spec.name);
    set("ZWERM_AGENT", &service.folders.socket().display());
    set("ZWERM_NODE", this_node);
    set("ZWERM_NODE_RANK", &rank);
    set("ZWERM_NUM_NODES", &spec.nodes.len());
    set("ZWERM_RESTARTS", &lifecycle.restarts);
    if let Some(host) = spec.nodes.first().and_then(|first| host_of(service, first)) {
        set("ZWERM_MASTER_ADDR", &host);
    }
    // Python holds its output back when that is no terminal.
    set("PYTHONUNBUFFERED", &1);
    if !record.gpus.is_empty() || spec.gpus == Some(0) {
        let uuids: Vec<_> = record
            .gpus
            .iter()
            .map(|lease| lease.uuid.as_str())
            .collect();
        set("CUDA_VISIBLE_DEVICES", &uuids.join(","));
    }
    variables.extend(record.environment.0.clone());

    // The agent's own package comes first, since it is sure to speak the agent's protocol.
    let search_path = |name: &str| {
        let given = variables.get(name).cloned();
        given
            .or_else(|| std::env::var(name).ok())
            .filter(|path| !path.is_empty())
    };
    let package = service.package.unpack()?.display().to_string();
    let python_path: Vec<_> = [Some(package), search_path("PYTHONPATH")]
        .into_iter()
        .flatten()
        .collect();
    let programs = Some(service.folders.programs()?.display().to_string());
    let path: Vec<_> = [search_path("PATH"), programs]
        .into_iter()
        .flatten()
        .collect();
    variables.insert("PYTHONPATH".to_owned(), python_path.join(":"));
    variables.insert("PATH".to_owned(), path.join(":"));
    Ok(variables.into_iter().collect())
}

/// The host of a node's first address. A node that is alone has none, and gets loopback.
fn host_of(service: &TaskService, node: &NodeName) -> Option<String> {
    let cluster = &service.cluster;
    let summary = cluster
        .announcements
        .read::<NodeSummary>(node, topic::SUMMARY);
    let own = || (*node == cluster.node.name).then(|| "127.0.0.1:0".to_owned());
    let address = summary
        .and_then(|(summary, _)| summary.addresses.into_iter().next())
        .or_else(own)?;
    Some(
        address
            .rsplit_once(':')?
            .0
            .trim_matches(['[', ']'])
            .to_owned(),
    )
}
