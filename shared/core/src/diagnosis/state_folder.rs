//! Findings about an agent's state folder: files that cannot be written, or were damaged. That
//! folder is on the node's disk, and is not the [`ClusterState`], which only reports its faults.

use super::{ClusterState, Finding, FindingKind, Remedy, Severity};
use crate::cluster::{NodeName, StateFault, StateFaultKind};

/// The findings about the state folders of all live nodes.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let summaries = cluster
        .live()
        .filter_map(|node| Some((&node.name, node.summary.as_ref()?)));
    summaries
        .flat_map(|(node, summary)| of_faults(node, &summary.state_faults))
        .collect()
}

/// A finding for each fault of one node's state folder.
pub fn of_faults(node: &NodeName, faults: &[StateFault]) -> Vec<Finding> {
    let finding = |StateFault { kind, path, text }: &StateFault| {
        let (kind, severity, text, remedy) = match kind {
            StateFaultKind::Unsaved => (
                FindingKind::StateUnsaved,
                Severity::Grave,
                format!("{node} cannot write {path}: {text}"),
                "make room on that disk, or mend it: the agent tries again every second",
            ),
            StateFaultKind::Rebuilding => (
                FindingKind::StateDamaged,
                Severity::Grave,
                format!(
                    "{node} admits no console until a peer has replaced its damaged {path}: {text}"
                ),
                "start another node, or restore that file; deleting it and records.expected begins anew, and undoes every revocation",
            ),
            StateFaultKind::Damaged => (
                FindingKind::StateDamaged,
                Severity::Warning,
                format!("{node} started without {text}; the damaged file is kept as {path}"),
                "check that disk, and delete the damaged file to clear this",
            ),
        };
        Finding::new(format!("state:{node}:{path}"), kind, text, remedy)
            .with_severity(severity)
            .on([node.clone()])
            .with_remedies([Remedy::ShowNode(node.clone())])
    };
    faults.iter().map(finding).collect()
}
