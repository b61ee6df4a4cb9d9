//! Heatmaps of the cluster's links, traffic and rounds, for the Heat view and for `zwerm heat`.
//!
//! A [`Heatmap`] holds the values, a [`Grid`] bins them to fit the screen, and a [`Canvas`] turns
//! that into lines of text.

mod canvas;
mod grid;

use std::collections::{BTreeSet, HashMap};

use clap::ValueEnum;
use serde::Serialize;
use zwerm_core::cluster::{Duration, HISTORY, NodeName, NodeState, RoundTiming};
use zwerm_core::diagnosis::{ClusterState, NodeInfo, Pacing, Probed, Run};

pub use self::canvas::Canvas;
pub use self::grid::Grid;
use crate::show;

/// The seconds that a column of the time map may cover. The smallest value that shows the whole
/// history is used.
const SECONDS_A_COLUMN: [u64; 3] = [2, 4, 5];
const MAX_TIME_COLUMNS: u64 = 60;
const MAX_ROUNDS: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum MapKind {
    /// Node by node: what each link can carry, as last probed
    #[default]
    Links,
    /// Node by node: what each link carries now
    Traffic,
    /// Node by time: what each node has moved
    Time,
    /// Member by round: who was late, and why
    Rounds,
}

// Which part of a round's time the rounds map shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum RoundPart {
    /// How much longer than the median member it computed and transferred
    #[default]
    Lateness,
    Compute,
    Wait,
    Transfer,
}

/// What is known of a cell besides its value.
#[derive(Clone, Copy)]
pub enum Detail {
    None,
    /// How long ago it was measured.
    Age(Duration),
    /// A probe failed that long ago. The cell's value is 0, which is no measurement.
    Failed(Duration),
    /// How a member's time in that round was spent.
    Round(RoundTiming),
}

/// One value of a heatmap. `row` and `column` index the map's labels.
#[derive(Clone, Copy)]
pub struct Cell {
    pub row: usize,
    pub column: usize,
    /// In the map's unit.
    pub value: f64,
    pub detail: Detail,
}

impl Cell {
    pub fn has_failed(&self) -> bool {
        matches!(self.detail, Detail::Failed(_))
    }
}

/// A labelled table of values. `links`, `traffic`, `time` and `rounds` each make one kind.
pub struct Heatmap {
    pub kind: MapKind,
    pub title: String,
    /// Each row's label, and the node that it is about.
    pub rows: Vec<(String, NodeName)>,
    pub columns: Vec<String>,
    /// The cells whose value is known.
    pub cells: Vec<Cell>,
    /// The scale reaches at least this high, so that noise does not look hot.
    pub min_scale: f64,
}

impl Heatmap {
    /// An empty map with a row and a column for each node.
    fn of_nodes(kind: MapKind, title: &str, nodes: &[&NodeInfo]) -> Self {
        let rows = nodes
            .iter()
            .map(|node| (node.name.to_string(), node.name.clone()));
        Self {
            kind,
            title: title.to_owned(),
            rows: rows.collect(),
            columns: nodes.iter().map(|node| node.name.to_string()).collect(),
            cells: Vec::new(),
            min_scale: 10_000.0,
        }
    }

    fn rows_by_node(&self) -> HashMap<&NodeName, usize> {
        self.rows.iter().map(|(_, node)| node).zip(0..).collect()
    }

    /// Node by node: each link's rate, as last probed.
    pub fn links(cluster_state: &ClusterState, nodes: &[&NodeInfo]) -> Self {
        let title = "Link rates as probed, from row to column";
        let map = Self::of_nodes(MapKind::Links, title, nodes);
        let rows_by_node = map.rows_by_node();
        // A link names its ends by their indices among all nodes.
        let rows: Vec<_> = cluster_state
            .nodes
            .iter()
            .map(|node| rows_by_node.get(&node.name).copied())
            .collect();
        let cell = |link: Probed| {
            Some(Cell {
                row: rows[link.from]?,
                column: rows[link.to]?,
                value: link.rate.unwrap_or(0) as f64,
                detail: match link.rate {
                    Some(_) => Detail::Age(link.age),
                    None => Detail::Failed(link.age),
                },
            })
        };
        let cells = cluster_state
            .link_rates()
            .into_iter()
            .filter_map(cell)
            .collect();
        Self { cells, ..map }
    }

    /// Node by node: the rate at which each sends to each other now.
    pub fn traffic(nodes: &[&NodeInfo]) -> Self {
        let map = Self::of_nodes(MapKind::Traffic, "Traffic now, from row to column", nodes);
        let rows_by_node = map.rows_by_node();
        let mut cells = Vec::new();
        for (row, node) in nodes.iter().enumerate() {
            let summary = node
                .summary
                .as_ref()
                .filter(|_| node.state != NodeState::Down);
            let Some(traffic) = summary.and_then(|summary| summary.traffic.as_ref()) else {
                continue;
            };
            let detail = Detail::Age(node.uptime() - traffic.at);
            cells.extend(traffic.to.iter().filter_map(|(to, rate)| {
                Some(Cell {
                    row,
                    column: *rows_by_node.get(to)?,
                    value: *rate as f64,
                    detail,
                })
            }));
        }
        Self { cells, ..map }
    }

    /// Node by time: the rate at which each has sent and received.
    pub fn time(nodes: &[&NodeInfo]) -> Self {
        let mut map = Self::of_nodes(MapKind::Time, "Traffic by time, sent and received", nodes);
        let longest = nodes.iter().map(|node| node.throughput.length()).max();
        let history_seconds = longest.unwrap_or_default().min(HISTORY).as_secs_f64() as u64;
        let step = SECONDS_A_COLUMN
            .into_iter()
            .find(|step| step * MAX_TIME_COLUMNS >= history_seconds)
            .unwrap_or(SECONDS_A_COLUMN[2]);
        let columns = history_seconds
            .div_ceil(step)
            .clamp(MAX_TIME_COLUMNS / 4, MAX_TIME_COLUMNS);
        let label = |steps_back| format!("{} ago", Duration::from_secs(step * steps_back));
        map.columns = (1..=columns).rev().map(label).collect();
        for (row, node) in nodes.iter().enumerate() {
            let summary = node.summary.as_ref();
            let Some(traffic) = summary.and_then(|summary| summary.traffic.as_ref()) else {
                continue;
            };
            let age = node.uptime() - traffic.at;
            let rates = node
                .throughput
                .resample(age, Duration::from_secs(step), columns as usize);
            for (column, rate) in rates.into_iter().enumerate() {
                map.cells.extend(rate.map(|value| Cell {
                    row,
                    column,
                    value,
                    detail: Detail::None,
                }));
            }
        }
        map
    }

    /// A row for each of the run's members on those nodes, and a column for each recent round.
    pub fn rounds(run: Option<&Run>, nodes: &[&NodeInfo], part: RoundPart) -> Self {
        let mut map = Self::of_nodes(MapKind::Rounds, "Lateness by round", &[]);
        let Some(run) = run else { return map };
        let pacing = Pacing::of(run);
        let mut rounds: Vec<_> = pacing.rounds().rev().take(MAX_ROUNDS).collect();
        rounds.reverse();
        map.title = format!("{part:?} by round, in run {}", run.name);
        map.columns = rounds.iter().map(u64::to_string).collect();
        let shown: BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
        let members = run
            .members
            .iter()
            .filter(|member| shown.contains(&member.node.name));
        let mut total_seconds = 0.0;
        for (row, member) in members.enumerate() {
            map.rows
                .push((member.status.name.to_string(), member.node.name.clone()));
            for times in member.timings() {
                let Ok(column) = rounds.binary_search(&times.round) else {
                    continue;
                };
                let value = match part {
                    RoundPart::Lateness => pacing.lateness(times),
                    RoundPart::Compute => times.compute,
                    RoundPart::Wait => times.wait,
                    RoundPart::Transfer => times.transfer,
                };
                map.cells.push(Cell {
                    row,
                    column,
                    value: value.as_secs_f64(),
                    detail: Detail::Round(*times),
                });
                total_seconds += times.whole().as_secs_f64();
            }
        }
        let mean_round = total_seconds / map.cells.len().max(1) as f64;
        map.min_scale = mean_round / 4.0;
        map
    }

    /// The unit of the cells' values, as `--json` names it.
    pub fn unit(&self) -> &'static str {
        match self.kind {
            MapKind::Rounds => "seconds",
            _ => "bytes_per_second",
        }
    }

    pub fn format_value(&self, value: f64) -> String {
        match self.kind {
            MapKind::Rounds => Duration::from(value).to_string(),
            _ => show::rate(value as u64),
        }
    }

    /// What to say in place of a map with no cells. `how_to_probe` names a key or a command.
    pub fn why_empty(&self, how_to_probe: &str) -> String {
        match self.kind {
            MapKind::Links => {
                format!("No link has been probed yet: {how_to_probe} measures every pair.")
            }
            MapKind::Traffic => "No node is sending to another.".to_owned(),
            MapKind::Time => "Nothing has been counted yet.".to_owned(),
            MapKind::Rounds => {
                "None of these nodes has a member with two rounds behind it.".to_owned()
            }
        }
    }

    /// One cell in a sentence.
    pub fn describe(&self, cell: &Cell) -> String {
        let (row, _) = &self.rows[cell.row];
        let column = &self.columns[cell.column];
        let value = self.format_value(cell.value);
        match cell.detail {
            Detail::Failed(age) => format!("{row} to {column}: the probe failed, {age} ago"),
            Detail::Age(age) => format!("{row} to {column}: {value}, {age} ago"),
            Detail::None => format!("{row}, {column}: {value}"),
            Detail::Round(times) => format!(
                "{row} in round {column}: {value}; compute {}, wait {}, transfer {}",
                times.compute, times.wait, times.transfer
            ),
        }
    }
}
