//! `zwerm heat`: prints heatmaps, after probing the links if asked to.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};
use zwerm_core::averaging::MEASUREMENT_TIMEOUT;
use zwerm_core::cluster::{Duration, NodeName, RunName, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::{Action, MAX_PROBED};
use zwerm_proto::{Failure, FailureKind};

use crate::client::Session;
use crate::heatmap::{Canvas, Cell, Detail, Heatmap, MapKind, RoundPart};
use crate::operation::{AgentRequest, Operation, Planner, find_node};
use crate::options::GlobalOptions;
use crate::output;
use crate::theme::Theme;

/// More rows than this are binned.
const MAX_ROWS: usize = 64;
/// For output that does not go to a terminal.
const DEFAULT_WIDTH: u16 = 100;

/// Print heatmaps of links, traffic and rounds
#[derive(Args, Debug, Default, PartialEq, Serialize)]
#[command(
    after_help = "Examples:\n  zwerm heat links --probe\n  zwerm heat rounds --run gpt --part wait"
)]
pub struct Heat {
    /// [default: all of them]
    map: Option<MapKind>,
    /// First measure the links between all pairs, each for under two seconds
    #[arg(long)]
    probe: bool,
    /// Only these
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// For rounds [default: every run]
    #[arg(long, value_name = "R")]
    run: Option<RunName>,
    /// For rounds
    #[arg(long, value_enum, default_value_t)]
    part: RoundPart,
}

impl Operation for Heat {
    const COMMAND: &str = "heat";

    /// The requests for `--probe`. To probe each pair once, the nodes are put in a ring, and each
    /// node probes the half of the ring that lies ahead of it. In a large cluster, it probes an
    /// evenly spaced sample of that half.
    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let nodes = planner.targets(&self.nodes)?;
        let size = nodes.len();
        if size < 2 {
            return Err(FailureKind::Failed
                .because("a probe of pairs needs two nodes that are up")
                .hint("name two or more; an agent's socket commands only its own"));
        }
        let half = size / 2;
        let mut requests = Vec::new();
        for (index, target) in nodes.iter().enumerate() {
            // Of two nodes that are exactly opposite, the first probes.
            let peers: Vec<_> = (1..=half)
                .step_by(half.div_ceil(MAX_PROBED))
                .filter(|offset| 2 * offset < size || index < half)
                .map(|offset| nodes[(index + offset) % size].name.clone())
                .collect();
            if !peers.is_empty() {
                requests.push(AgentRequest {
                    target: target.clone(),
                    action: Action::ProbeLinks { peers },
                });
            }
        }
        Ok(requests)
    }
}

impl Heat {
    /// The command `heat links --probe`, for all nodes.
    pub fn probe_links() -> Self {
        Self {
            map: Some(MapKind::Links),
            probe: true,
            ..Self::default()
        }
    }

    /// Probes the links if asked to, and then prints each chosen map.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let mut session = global.session().await?;
        for name in &self.nodes {
            find_node(&session.cluster_state, name)?;
        }
        if self.probe {
            let requests = self.requests(&session.planner()?)?;
            probe(&mut session, &requests).await?;
        }
        let maps = self.maps(&session.cluster_state)?;
        if global.json {
            let maps: Value = maps.iter().map(document).collect();
            output::print_json(json!({ "maps": maps }));
            return Ok(());
        }
        for (index, map) in maps.iter().enumerate() {
            if index > 0 {
                output::line("");
            }
            print(map, global.theme().without_colour());
        }
        Ok(())
    }

    /// The maps that the arguments choose. The rounds have one map for each run.
    fn maps(&self, cluster_state: &ClusterState) -> Result<Vec<Heatmap>, Failure> {
        let mut nodes: Vec<_> = cluster_state.nodes.iter().collect();
        nodes.retain(|node| self.nodes.is_empty() || self.nodes.contains(&node.name));
        let mut runs = cluster_state.runs();
        if let Some(name) = &self.run {
            runs.retain(|run| run.name == name);
            if runs.is_empty() {
                let failure = FailureKind::Failed.because(format!("run \"{name}\" has no member"));
                return Err(failure.hint("`zwerm status` lists the runs"));
            }
        }
        let of_kind = |kind: &MapKind| match kind {
            MapKind::Links => vec![Heatmap::links(cluster_state, &nodes)],
            MapKind::Traffic => vec![Heatmap::traffic(&nodes)],
            MapKind::Time => vec![Heatmap::time(&nodes)],
            MapKind::Rounds if runs.is_empty() => vec![Heatmap::rounds(None, &nodes, self.part)],
            MapKind::Rounds => runs
                .iter()
                .map(|run| Heatmap::rounds(Some(run), &nodes, self.part))
                .collect(),
        };
        let kinds = <MapKind as ValueEnum>::value_variants().iter();
        let wanted = kinds.filter(|kind| self.map.is_none_or(|only| only == **kind));
        Ok(wanted.flat_map(of_kind).collect())
    }
}

/// Sends the probes, and waits until every pair has a newer measurement than before.
async fn probe(session: &mut Session, requests: &[AgentRequest]) -> Result<(), Failure> {
    let measured_at = |cluster_state: &ClusterState, from: &NodeName, to: &NodeName| {
        Some(cluster_state.node(from)?.links.0.get(to)?.at)
    };
    let mut pending = Vec::new();
    for AgentRequest { target, action } in requests {
        if let Action::ProbeLinks { peers } = action {
            for peer in peers {
                pending.push((
                    &target.name,
                    peer,
                    measured_at(&session.cluster_state, &target.name, peer),
                ));
            }
        }
    }
    session.send_all(requests).await?;
    let bar = output::progress_bar();
    let total = pending.len();
    let mut last_progress = Instant::now();
    loop {
        let before = pending.len();
        pending.retain(|(from, to, earlier)| {
            measured_at(&session.cluster_state, from, to) <= *earlier
        });
        if pending.is_empty() {
            bar.finish_and_clear();
            return Ok(());
        }
        if pending.len() < before {
            last_progress = Instant::now();
        } else if Duration::from(last_progress.elapsed()) > MEASUREMENT_TIMEOUT * 3.0 {
            let awaited: BTreeSet<_> = pending.iter().map(|(from, ..)| from).collect();
            let text = format!("the probe has stopped, waiting for {}", list(awaited));
            return Err(FailureKind::TimedOut.because(text).hint("see `zwerm why`"));
        }
        let done = 1.0 - pending.len() as f64 / total as f64;
        output::show_progress(
            &bar,
            Some(done),
            &format!("probing {}", count(total, "pair")),
        );
        session.next_cluster_state().await?;
    }
}

/// Prints a map with its legend, and its worst cell.
fn print(map: &Heatmap, theme: Theme) {
    output::line(&map.title);
    if map.cells.is_empty() {
        return output::line(map.why_empty("`zwerm heat --probe`"));
    }
    let width = output::terminal_width().unwrap_or(DEFAULT_WIDTH).into();
    let canvas = Canvas::new(map, theme, (width, MAX_ROWS)).with_one_line_a_row();
    for line in canvas.lines(None).into_iter().chain([canvas.legend()]) {
        output::line(line.to_string().trim_end());
    }
    let by_value = |a: &&Cell, b: &&Cell| a.value.total_cmp(&b.value);
    let (label, worst) = match map.kind {
        MapKind::Links => ("Lowest", map.cells.iter().min_by(by_value)),
        _ => ("Highest", map.cells.iter().max_by(by_value)),
    };
    if let Some(cell) = worst {
        output::line(format!("{label}: {}", map.describe(cell)));
    }
}

fn document(map: &Heatmap) -> Value {
    json!({
        "map": map.kind,
        "title": map.title,
        "unit": map.unit(),
        "rows": map.rows.iter().map(|(label, _)| label).collect::<Vec<_>>(),
        "columns": map.columns,
        "cells": map.cells.iter().map(|cell| cell_document(map, cell)).collect::<Value>(),
    })
}

fn cell_document(map: &Heatmap, cell: &Cell) -> Value {
    let (row, _) = &map.rows[cell.row];
    let mut object = json!({ "row": row, "column": map.columns[cell.column], "value": cell.value });
    match cell.detail {
        Detail::None => {}
        Detail::Age(age) => object["age"] = json!(age),
        Detail::Failed(age) => {
            object["value"] = Value::Null;
            object["failed"] = json!(true);
            object["age"] = json!(age);
        }
        Detail::Round(times) => {
            object["compute"] = json!(times.compute);
            object["wait"] = json!(times.wait);
            object["transfer"] = json!(times.transfer);
        }
    }
    object
}
