//! Heatmaps of the cluster state, for the Heat view and for `zwerm heat`.

mod grid;
mod paint;

use std::collections::{BTreeSet, HashMap};

use clap::ValueEnum;
use serde::Serialize;
use zwerm_core::cluster::{Duration, HISTORY, Lap, NodeName, NodeState};
use zwerm_core::diagnosis::{ClusterState, NodeInfo, Pacing, Probed, Run};

pub use self::grid::Grid;
pub use self::paint::Canvas;
use crate::show;

/// The time axis grows by these steps as the history does.
const STEPS: [u64; 3] = [2, 4, 5];
const TIME_COLUMNS: u64 = 60;
const MAX_ROUNDS: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    /// How much longer than the median member it computed and transferred
    #[default]
    Lateness,
    Compute,
    Wait,
    Transfer,
}

#[derive(Clone, Copy)]
pub enum Detail {
    None,
    Age(Duration),
    /// A probe of that age that moved no bytes. Its value is 0, and no measurement.
    Failed(Duration),
    Lap(Lap),
}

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

/// A cell that is unknown is left out.
pub struct Map {
    pub kind: Kind,
    pub title: String,
    /// Each with its node.
    pub rows: Vec<(String, NodeName)>,
    pub columns: Vec<String>,
    pub cells: Vec<Cell>,
    /// The scale reaches at least this, so that noise does not look hot.
    pub least_top: f64,
}

impl Map {
    fn of_nodes(kind: Kind, title: &str, nodes: &[&NodeInfo]) -> Self {
        let rows = nodes.iter().map(|n| (n.name.to_string(), n.name.clone()));
        Self {
            kind,
            title: title.to_owned(),
            rows: rows.collect(),
            columns: nodes.iter().map(|node| node.name.to_string()).collect(),
            cells: Vec::new(),
            least_top: 10_000.0,
        }
    }

    fn places(&self) -> HashMap<&NodeName, usize> {
        self.rows.iter().map(|(_, node)| node).zip(0..).collect()
    }

    pub fn links(cluster_state: &ClusterState, nodes: &[&NodeInfo]) -> Self {
        let map = Self::of_nodes(
            Kind::Links,
            "Link rates as probed, from row to column",
            nodes,
        );
        let places = map.places();
        let places = Vec::from_iter(
            cluster_state
                .nodes
                .iter()
                .map(|n| places.get(&n.name).copied()),
        );
        let cell = |link: Probed| {
            Some(Cell {
                row: places[link.from]?,
                column: places[link.to]?,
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

    pub fn traffic(nodes: &[&NodeInfo]) -> Self {
        let map = Self::of_nodes(Kind::Traffic, "Traffic now, from row to column", nodes);
        let (places, mut cells) = (map.places(), Vec::new());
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
                let (column, value) = (*places.get(to)?, *rate as f64);
                Some(Cell {
                    row,
                    column,
                    value,
                    detail,
                })
            }));
        }
        Self { cells, ..map }
    }

    pub fn time(nodes: &[&NodeInfo]) -> Self {
        let mut map = Self::of_nodes(Kind::Time, "Traffic by time, sent and received", nodes);
        let longest = nodes.iter().map(|node| node.throughput.length()).max();
        let longest = longest.unwrap_or_default().min(HISTORY).as_secs_f64() as u64;
        let fitting = STEPS
            .into_iter()
            .find(|step| step * TIME_COLUMNS >= longest);
        let step = fitting.unwrap_or(STEPS[2]);
        let count = longest.div_ceil(step).clamp(TIME_COLUMNS / 4, TIME_COLUMNS);
        let label = |back| format!("{} ago", Duration::from_secs(step * (back + 1)));
        map.columns = (0..count).rev().map(label).collect();
        for (row, node) in nodes.iter().enumerate() {
            let Some(traffic) = node.summary.as_ref().and_then(|s| s.traffic.as_ref()) else {
                continue;
            };
            let age = node.uptime() - traffic.at;
            let rates = (node.throughput).resample(age, Duration::from_secs(step), count as usize);
            let known = rates.into_iter().enumerate().filter_map(|(column, rate)| {
                let (value, detail) = (rate?, Detail::None);
                Some(Cell {
                    row,
                    column,
                    value,
                    detail,
                })
            });
            map.cells.extend(known);
        }
        map
    }

    pub fn rounds(run: Option<&Run>, nodes: &[&NodeInfo], share: Share) -> Self {
        let mut map = Self::of_nodes(Kind::Rounds, "Lateness by round", &[]);
        let Some(run) = run else { return map };
        let pacing = Pacing::of(run);
        let mut rounds: Vec<_> = pacing.rounds().rev().take(MAX_ROUNDS).collect();
        rounds.reverse();
        map.title = format!("{share:?} by round, in run {}", run.name);
        map.columns = rounds.iter().map(u64::to_string).collect();
        let shown: BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
        let mut wholes = 0.0;
        for member in run.members.iter().filter(|m| shown.contains(&m.node.name)) {
            for lap in member.laps() {
                let value = match share {
                    Share::Lateness => pacing.lateness(lap),
                    Share::Compute => lap.compute,
                    Share::Wait => lap.wait,
                    Share::Transfer => lap.transfer,
                };
                if let Ok(column) = rounds.binary_search(&lap.round) {
                    let (row, value, detail) =
                        (map.rows.len(), value.as_secs_f64(), Detail::Lap(*lap));
                    map.cells.push(Cell {
                        row,
                        column,
                        value,
                        detail,
                    });
                    wholes += lap.whole().as_secs_f64();
                }
            }
            (map.rows).push((member.status.name.to_string(), member.node.name.clone()));
        }
        map.least_top = 0.25 * wholes / map.cells.len().max(1) as f64;
        map
    }

    pub fn unit(&self) -> &'static str {
        match self.kind {
            Kind::Rounds => "seconds",
            _ => "bytes_per_second",
        }
    }

    pub fn show(&self, value: f64) -> String {
        match self.kind {
            Kind::Rounds => Duration::from(value).to_string(),
            _ => show::rate(value as u64),
        }
    }

    /// What there is to say of a map with no cells. `probe` is how one is started.
    pub fn excuse(&self, probe: &str) -> String {
        match self.kind {
            Kind::Links => format!("No link has been probed yet: {probe} measures every pair."),
            Kind::Traffic => "No node is sending to another.".to_owned(),
            Kind::Time => "Nothing has been counted yet.".to_owned(),
            Kind::Rounds => {
                "None of these nodes has a member with two rounds behind it.".to_owned()
            }
        }
    }

    pub fn describe(&self, cell: &Cell) -> String {
        let (row, column) = (&self.rows[cell.row].0, &self.columns[cell.column]);
        let value = self.show(cell.value);
        match cell.detail {
            Detail::Failed(age) => {
                format!("{row} to {column}: the probe failed, {age} ago")
            }
            Detail::Age(age) => format!("{row} to {column}: {value}, {age} ago"),
            Detail::None => format!("{row}, {column}: {value}"),
            Detail::Lap(lap) => format!(
                "{row} in round {column}: {value}; compute {}, wait {}, transfer {}",
                lap.compute, lap.wait, lap.transfer
            ),
        }
    }
}
