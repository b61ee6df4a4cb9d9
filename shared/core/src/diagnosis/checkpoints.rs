//! The checkpoints that the agents keep, and findings about failed checkpoints and states that were
//! set aside.
//!
//! [`ClusterState::checkpoints`] lists the checkpoints, and [`findings`] diagnoses them.

use std::collections::BTreeMap;

use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy};
use crate::cluster::{NodeName, RunName, shell_word};
use crate::training::Checkpoint;

/// One checkpoint, and the nodes that hold it and are not down.
pub struct Copies<'a> {
    pub checkpoint: &'a Checkpoint,
    pub nodes: Vec<&'a NodeName>,
}

impl ClusterState {
    /// Every checkpoint on a live node, by run and then by round.
    pub fn checkpoints(&self) -> Vec<Copies<'_>> {
        let mut all = BTreeMap::new();
        for node in self.live() {
            for checkpoint in &node.checkpoints.held {
                let round = checkpoint.position.round;
                let key = (
                    &checkpoint.run,
                    round,
                    checkpoint.id(),
                    checkpoint.set_aside,
                );
                let nodes = Vec::new();
                let copies = all.entry(key).or_insert(Copies { checkpoint, nodes });
                copies.nodes.push(&node.name);
            }
        }
        all.into_values().collect()
    }
}

/// A finding for each failed checkpoint, and one for each run that has a state set aside.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let aside = cluster
        .checkpoints()
        .into_iter()
        // Starting anew under the name of a run that has ended is not a fault.
        .filter(|own| own.checkpoint.set_aside && !own.checkpoint.ended);
    let newest: BTreeMap<_, _> = aside.map(|own| (&own.checkpoint.run, own)).collect();
    let failures = cluster.live().flat_map(|node| {
        let troubles = node.checkpoints.troubles.iter();
        troubles.map(move |(run, trouble)| failed(node, run, trouble))
    });
    failures.chain(newest.values().map(set_aside)).collect()
}

fn failed(node: &NodeInfo, run: &RunName, trouble: &str) -> Finding {
    let name = &node.name;
    let finding = Finding::new(
        format!("checkpoint:{run}:{name}"),
        FindingKind::CheckpointFailed,
        format!("{name}, in run {run}: {trouble}"),
        "check that node's disk, or set its checkpoints.dir; the run's next checkpoint there clears this",
    );
    (finding.in_run(run).on([name.clone()])).with_remedies([Remedy::ShowCheckpoints(run.clone())])
}

fn set_aside(copies: &Copies) -> Finding {
    let run = &copies.checkpoint.run;
    let round = copies.checkpoint.position.round;
    let word = shell_word(run.as_str());
    let finding = Finding::new(
        format!("set_aside:{run}"),
        FindingKind::StateSetAside,
        format!(
            "a state of round {round} turned up after run {run} had gone on without it, and is set aside"
        ),
        format!(
            "`zwerm train save {word} DIR --set-aside` gives its model, and `zwerm train forget {word} --set-aside` deletes it"
        ),
    );
    let remedies = [Remedy::ShowCheckpoints, Remedy::ForgetSetAside];
    finding
        .in_run(run)
        .with_remedies(remedies.map(|remedy| remedy(run.clone())))
}
