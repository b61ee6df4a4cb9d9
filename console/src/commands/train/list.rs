//! `zwerm train list`: the runs that train, the built-in trainers, and with `--all` the runs that
//! have ended and the checkpoints.
//!
//! Start at `print_runs`.

use clap::Args;
use serde_json::{Value, json};
use zwerm_core::cluster::{RunName, list};
use zwerm_core::diagnosis::{ClusterState, Copies, NodeInfo, Run, RunMember, describe_loading};
use zwerm_core::training::Builtin;

use super::past::{self, HISTORY_POINTS, PastRuns, RunHistory};
use crate::client::Session;
use crate::options::GlobalOptions;
use crate::{output, show};

/// List the runs that train, with their loss, pace and joiners, and the built-in trainers
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm train list --run sums")]
pub struct List {
    /// Only this run
    #[arg(long, value_name = "R")]
    run: Option<RunName>,
    /// Also the runs that have ended or stopped, and the checkpoints that the agents keep
    #[arg(long)]
    all: bool,
}

impl List {
    pub async fn run(self, global: &GlobalOptions, session: &Session) {
        let past = match self.all {
            true => Some(past::fetch(session).await),
            false => None,
        };
        print_runs(
            global,
            &session.cluster_state,
            self.run.as_ref(),
            past.as_ref(),
        );
    }
}

/// Prints all runs, or `only` one. With `past`, it adds those that have ended, and the checkpoints.
pub fn print_runs(
    global: &GlobalOptions,
    cluster_state: &ClusterState,
    only: Option<&RunName>,
    past: Option<&PastRuns>,
) {
    let is_wanted = |name: &RunName| only.is_none_or(|only| name == only);
    let mut running = cluster_state.runs();
    running.retain(|run| run.trains() && is_wanted(run.name));
    let mut ended: Vec<_> = past.into_iter().flatten().collect();
    ended.retain(|(name, _)| is_wanted(name) && running.iter().all(|run| run.name != *name));
    let mut checkpoints = cluster_state.checkpoints();
    checkpoints.retain(|copies| is_wanted(&copies.checkpoint.run));
    let listing = Listing {
        running,
        ended,
        trainers: builtin_trainers(cluster_state, only).collect(),
        checkpoints,
    };
    match global.json {
        true => output::print_json(listing.document(cluster_state, past)),
        false => listing.print_tables(past.is_some()),
    }
}

/// The built-in trainers on live nodes: of all runs, or `only` of one.
pub fn builtin_trainers<'a>(
    cluster_state: &'a ClusterState,
    only: Option<&'a RunName>,
) -> impl Iterator<Item = (&'a NodeInfo, &'a Builtin)> {
    cluster_state
        .live()
        .flat_map(|node| std::iter::repeat(node).zip(&node.training.builtin))
        .filter(move |(_, trainer)| only.is_none_or(|only| trainer.run == *only))
}

/// All that is listed, gathered once for either JSON or tables.
struct Listing<'a> {
    running: Vec<Run<'a>>,
    ended: Vec<(&'a RunName, &'a RunHistory)>,
    trainers: Vec<(&'a NodeInfo, &'a Builtin)>,
    checkpoints: Vec<Copies<'a>>,
}

impl Listing<'_> {
    fn document(&self, cluster_state: &ClusterState, past: Option<&PastRuns>) -> Value {
        let running = self.running.iter().map(|run| {
            let history = match past.and_then(|past| past.get(run.name)) {
                Some(whole) => whole.samples.clone(),
                None => cluster_state.history(run.name, HISTORY_POINTS),
            };
            let (loss, samples_per_second) = run.pace();
            json!({
                "name": run.name,
                "state": "running",
                "round": run.round(),
                "loss": loss,
                "samples_per_second": samples_per_second,
                "members": run.live().map(member_document).collect::<Value>(),
                "history": history,
                "checkpoints": self.checkpoint_documents(run.name),
            })
        });
        let ended = self.ended.iter().map(|(name, history)| {
            json!({
                "name": name,
                "state": history.state(),
                "round": history.round,
                "loss": history.loss(),
                "samples_per_second": null,
                "members": [],
                "history": history.samples,
                "checkpoints": self.checkpoint_documents(name),
            })
        });
        let trainers = self.trainers.iter().map(|(node, trainer)| {
            let mut document = json!(trainer);
            document["node"] = json!(node.name);
            document
        });
        json!({
            "runs": running.chain(ended).collect::<Value>(),
            "trainers": trainers.collect::<Value>(),
        })
    }

    fn checkpoint_documents(&self, run: &RunName) -> Value {
        let document = |copies: &Copies| {
            json!({
                "round": copies.checkpoint.position.round,
                "kind": checkpoint_kind(copies),
                "bytes": copies.checkpoint.bytes,
                "nodes": copies.nodes,
            })
        };
        self.checkpoints
            .iter()
            .filter(|copies| copies.checkpoint.run == *run)
            .map(document)
            .collect()
    }

    /// Prints each table that has rows, with a blank line between two.
    fn print_tables(&self, with_checkpoints: bool) {
        if self.running.is_empty() && self.trainers.is_empty() && self.ended.is_empty() {
            return output::note("No run is training.");
        }
        let mut is_first = true;
        let mut separate = || {
            if !is_first {
                output::line("");
            }
            is_first = false;
        };
        if !self.running.is_empty() {
            separate();
            let header = [
                "RUN",
                "MEMBERS",
                "ROUND",
                "LOSS",
                "SAMPLES/S",
                "CATCHING UP",
            ];
            output::table(header, self.running.iter().map(running_row));
        }
        if !self.trainers.is_empty() {
            separate();
            let header = ["RUN", "NODE", "DEVICE", "TRAINER", "RESTARTS", "LATEST"];
            output::table(header, self.trainers.iter().map(trainer_row));
        }
        if !self.ended.is_empty() {
            separate();
            let header = ["RUN", "STATE", "ROUND", "LOSS", "LAST STEP"];
            output::table(header, self.ended.iter().map(ended_row));
        }
        if with_checkpoints && !self.checkpoints.is_empty() {
            separate();
            let header = ["RUN", "CHECKPOINT", "ROUND", "SIZE", "KEPT ON"];
            output::table(header, self.checkpoints.iter().map(checkpoint_row));
        }
    }
}

fn member_document(member: &RunMember) -> Value {
    json!({
        "name": member.status.name,
        "round": member.status.round,
        "catching_up": member.is_catching_up(),
        "loading": member.loading(),
    })
}

fn running_row(run: &Run) -> [String; 6] {
    let joiners: Vec<_> = run
        .live()
        .filter(|member| member.is_catching_up())
        .map(|member| {
            let loading = describe_loading(member.loading());
            format!("{}: {loading}", member.status.name)
        })
        .collect();
    let (loss, samples_per_second) = run.pace();
    [
        run.name.to_string(),
        run.live().count().to_string(),
        run.round().to_string(),
        show::or_dash(loss.map(show::figure)),
        show::or_dash(samples_per_second.map(show::figure)),
        show::or_dash((!joiners.is_empty()).then(|| joiners.join("; "))),
    ]
}

fn trainer_row((node, trainer): &(&NodeInfo, &Builtin)) -> [String; 6] {
    [
        trainer.run.to_string(),
        node.name.to_string(),
        trainer.device.clone(),
        trainer.state.as_str().to_owned(),
        trainer.restarts.to_string(),
        trainer.text.clone(),
    ]
}

fn ended_row((name, history): &(&RunName, &RunHistory)) -> [String; 5] {
    let last = history.samples.last();
    [
        name.to_string(),
        history.state().to_owned(),
        history.round.to_string(),
        show::or_dash(history.loss().map(show::figure)),
        show::or_dash(last.map(|sample| format!("{} ago", sample.ago))),
    ]
}

fn checkpoint_row(copies: &Copies) -> [String; 5] {
    [
        copies.checkpoint.run.to_string(),
        checkpoint_kind(copies).replace('_', " "),
        copies.checkpoint.position.round.to_string(),
        show::size(copies.checkpoint.bytes),
        list(&copies.nodes),
    ]
}

fn checkpoint_kind(copies: &Copies) -> &'static str {
    match (copies.checkpoint.set_aside, copies.checkpoint.ended) {
        (true, _) => "set_aside",
        (false, true) => "final",
        (false, false) => "periodic",
    }
}
