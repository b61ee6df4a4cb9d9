//! Printing the runs that train, their checkpoints, and the built-in trainers.

use serde_json::{Value, json};
use zwerm_core::cluster::{RunName, list, show_size};
use zwerm_core::diagnosis::{ClusterState, Copies, NodeInfo, Run, RunMember, describe_loading};
use zwerm_core::training::Builtin;

use super::builtins;
use super::past::{Past, PastRuns};
use crate::cli::Global;
use crate::{output, show};

/// The points of a run's history in JSON.
pub const HISTORY: usize = 64;

/// With `past`, the runs that have no members are listed too, and the checkpoints.
pub fn print_runs(
    global: &Global,
    cluster_state: &ClusterState,
    only: Option<&RunName>,
    past: Option<&PastRuns>,
) {
    let mut runs = cluster_state.runs();
    runs.retain(|run| run.trains() && only.is_none_or(|only| run.name == only));
    let trainers: Vec<_> = builtins(cluster_state, only).collect();
    let is_wanted = |name: &RunName| only.is_none_or(|only| name == only);
    let mut over: Vec<_> = past.into_iter().flatten().collect();
    over.retain(|(name, _)| is_wanted(name) && runs.iter().all(|run| run.name != *name));
    let mut checkpoints = cluster_state.checkpoints();
    checkpoints.retain(|own| is_wanted(&own.checkpoint.run));
    if global.json {
        let member = |member: &RunMember| {
            json!({
                "name": member.status.name,
                "round": member.status.round,
                "catching_up": member.is_catching_up(),
                "loading": member.loading(),
            })
        };
        let ended = |(name, past): &(&RunName, &Past)| {
            json!({
                "name": name,
                "state": past.state(),
                "round": past.round,
                "loss": past.loss(),
                "samples_per_second": null,
                "members": [],
                "history": past.history,
                "checkpoints": checkpoints_of(&checkpoints, name),
            })
        };
        let run = |run: &Run| {
            let whole = past.and_then(|past| Some(past.get(run.name)?.history.clone()));
            json!({
                "name": run.name,
                "state": "running",
                "round": run.round(),
                "loss": run.pace().0,
                "samples_per_second": run.pace().1,
                "members": run.live().map(member).collect::<Vec<_>>(),
                "history": whole.unwrap_or_else(|| cluster_state.history(run.name, HISTORY)),
                "checkpoints": checkpoints_of(&checkpoints, run.name),
            })
        };
        let trainer = |(node, trainer): &(&NodeInfo, &Builtin)| {
            let mut document = json!(trainer);
            document["node"] = json!(node.name);
            document
        };
        return output::document(json!({
            "runs": runs.iter().map(run).chain(over.iter().map(ended)).collect::<Vec<_>>(),
            "trainers": trainers.iter().map(trainer).collect::<Vec<_>>(),
        }));
    }
    checkpoints.retain(|_| past.is_some());
    if runs.is_empty() && trainers.is_empty() && over.is_empty() {
        return output::note("No run is training.");
    }
    let run_row = |run: &Run| {
        let joiners = run.live().filter(|member| member.is_catching_up());
        let joiners =
            joiners.map(|m| format!("{}: {}", m.status.name, describe_loading(m.loading())));
        [
            run.name.to_string(),
            run.live().count().to_string(),
            run.round().to_string(),
            show::or_dash(run.pace().0.map(show::figure)),
            show::or_dash(run.pace().1.map(show::figure)),
            show::or_dash(joiners.reduce(|all, next| all + "; " + &next)),
        ]
    };
    if !runs.is_empty() {
        let header = [
            "RUN",
            "MEMBERS",
            "ROUND",
            "LOSS",
            "SAMPLES/S",
            "CATCHING UP",
        ];
        output::table(header, runs.iter().map(run_row));
    }
    let trainer_row = |(node, trainer): &(&NodeInfo, &Builtin)| {
        [
            trainer.run.to_string(),
            node.name.to_string(),
            trainer.device.clone(),
            trainer.state.as_str().to_owned(),
            trainer.restarts.to_string(),
            trainer.text.clone(),
        ]
    };
    if !trainers.is_empty() {
        (!runs.is_empty()).then(|| output::line(""));
        let header = ["RUN", "NODE", "DEVICE", "TRAINER", "RESTARTS", "LATEST"];
        output::table(header, trainers.iter().map(trainer_row));
    }
    print_past(&over, &checkpoints, runs.is_empty() && trainers.is_empty());
}

fn checkpoint_kind(copies: &Copies) -> &'static str {
    match (copies.checkpoint.set_aside, copies.checkpoint.ended) {
        (true, _) => "set_aside",
        (false, true) => "final",
        (false, false) => "periodic",
    }
}

fn checkpoints_of(all: &[Copies], run: &RunName) -> Vec<Value> {
    let document = |copies: &Copies| {
        json!({
            "round": copies.checkpoint.position.round,
            "kind": checkpoint_kind(copies),
            "bytes": copies.checkpoint.bytes,
            "nodes": copies.nodes,
        })
    };
    all.iter()
        .filter(|own| own.checkpoint.run == *run)
        .map(document)
        .collect()
}

fn print_past(over: &[(&RunName, &Past)], checkpoints: &[Copies], mut is_first: bool) {
    let mut separate = || {
        if !std::mem::take(&mut is_first) {
            output::line("");
        }
    };
    if !over.is_empty() {
        separate();
        let row = |(name, past): &(&RunName, &Past)| {
            let last = past.history.last();
            [
                name.to_string(),
                past.state().to_owned(),
                past.round.to_string(),
                show::or_dash(past.loss().map(show::figure)),
                show::or_dash(last.map(|sample| format!("{} ago", sample.ago))),
            ]
        };
        output::table(
            ["RUN", "STATE", "ROUND", "LOSS", "LAST STEP"],
            over.iter().map(row),
        );
    }
    if !checkpoints.is_empty() {
        separate();
        let row = |copies: &Copies| {
            [
                copies.checkpoint.run.to_string(),
                checkpoint_kind(copies).replace('_', " "),
                copies.checkpoint.position.round.to_string(),
                show_size(copies.checkpoint.bytes),
                list(&copies.nodes),
            ]
        };
        output::table(
            ["RUN", "CHECKPOINT", "ROUND", "SIZE", "KEPT ON"],
            checkpoints.iter().map(row),
        );
    }
}
