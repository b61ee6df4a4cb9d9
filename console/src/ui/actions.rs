//! The keys that command the cluster from more than one view.

use std::collections::BTreeSet;

use zwerm_core::cluster::{NodeName, RunName, count};
use zwerm_core::diagnosis::{ClusterState, Finding};
use zwerm_proto::{Failure, FailureKind};

use super::shared::Shared;
use super::view::{KeyResult, Outcome};
use crate::commands::allreduce::Allreduce;
use crate::commands::step;
use crate::operation::target_names;

/// The failure of a key that has nothing to act on.
pub fn cannot(text: &str) -> Failure {
    FailureKind::Failed.because(text)
}

/// The run that `t` would trigger: the selected run if it waits for a trigger, or else the only run
/// that does.
pub fn run_to_trigger(shared: &Shared, selected: Option<RunName>) -> Option<RunName> {
    let waiting: BTreeSet<_> = shared
        .cluster_state
        .iter()
        .flat_map(ClusterState::steps)
        .filter(|step| !step.triggered && !step.is_ahead_of_time())
        .map(|step| &step.run)
        .collect();
    let only = waiting.first().filter(|_| waiting.len() == 1);
    selected
        .filter(|run| waiting.contains(run))
        .or(only.map(|&run| run.clone()))
}

/// The key `t`. `selected` is the run that the view has selected.
pub fn trigger(shared: &Shared, selected: Option<RunName>) -> KeyResult {
    let run = run_to_trigger(shared, selected)
        .ok_or_else(|| cannot("select a run that is waiting for its trigger"))?;
    Ok(Outcome::Send(shared.plan(&step::Trigger::of_run(run))?))
}

/// The key `c`: asks before it cancels every step of the selected run.
pub fn cancel_run(shared: &Shared, selected: Option<RunName>) -> KeyResult {
    let run = selected.ok_or_else(|| cannot("select a run in Overview, or a step in Steps"))?;
    confirm_cancel(shared, &run, &step::Cancel::of_run(run.clone()))
}

/// Asks for confirmation of `cancel`, which names some steps of `run`.
pub fn confirm_cancel(shared: &Shared, run: &RunName, cancel: &step::Cancel) -> KeyResult {
    let plan = shared.plan(cancel)?;
    let steps = count(plan.requests.len(), "step");
    let nodes = target_names(&plan.requests);
    let question = format!("Cancel {steps} of run {run}, on {nodes}?");
    Ok(Outcome::Confirm(vec![question], plan))
}

/// Asks the run to average. With no run, it tests the network with generated data.
pub fn allreduce(shared: &Shared, run: Option<RunName>) -> KeyResult {
    let operation = run.map_or_else(Allreduce::default_probe, Allreduce::of_run);
    Ok(Outcome::Send(shared.plan(&operation)?))
}

/// The key `K`, in the demo only: kills the last node that is up and passes the filter `is_meant`.
pub fn kill_node(shared: &Shared, is_meant: impl Fn(&NodeName) -> bool) -> KeyResult {
    if shared.demo.is_none() {
        return Err(cannot("K kills a node only in `zwerm demo`"));
    }
    let up = shared.live_cluster_state()?.up().map(|node| &node.name);
    let node = up.filter(|name| is_meant(name)).last();
    let node = node.ok_or_else(|| cannot("select a node that is up"))?;
    Ok(Outcome::KillNode(node.clone()))
}

/// Puts a finding's least harmful action at the prompt, if it has one.
pub fn suggest_remedy(finding: &Finding) -> Outcome {
    match finding.actions.first() {
        Some(action) => Outcome::Suggest(action.line()),
        None => Outcome::Handled,
    }
}
