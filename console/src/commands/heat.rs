//! `zwerm heat`: the heatmaps as text, and the probe of all pairs.

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Value, json};
use zwerm_core::averaging::SURVEY_LIMIT;
use zwerm_core::cluster::{Duration, NodeName, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use super::session::Session;
use crate::cli::{Global, Heat};
use crate::heat::{Canvas, Cell, Detail, Kind, Map};
use crate::orders::{Operation, find_node};
use crate::output;
use crate::ui::Theme;

/// More rows than this are binned.
const MOST_ROWS: usize = 64;
const USUAL_WIDTH: u16 = 100;

pub async fn run(global: &Global, heat: Heat) -> Result<()> {
    let mut session = Session::open(global).await?;
    (heat.nodes.iter()).try_for_each(|name| find_node(&session.cluster_state, name).map(drop))?;
    if heat.probe {
        probe(&mut session, &heat.nodes).await?;
    }
    let maps = maps(&session.cluster_state, &heat)?;
    if global.json {
        let maps: Vec<_> = maps.iter().map(document).collect();
        output::document(json!({ "maps": maps }));
        return Ok(());
    }
    let width = output::width().unwrap_or(USUAL_WIDTH).into();
    let theme = Theme::chosen(global).without_colour();
    for (index, map) in maps.iter().enumerate() {
        (index > 0).then(|| output::line(""));
        output::line(&map.title);
        if map.cells.is_empty() {
            output::line(map.excuse("`zwerm heat --probe`"));
            continue;
        }
        let canvas = Canvas::new(map, theme, (width, MOST_ROWS)).flat();
        let lines = canvas.lines(None).into_iter().chain([canvas.legend()]);
        lines.for_each(|line| output::line(line.to_string().trim_end()));
        let by_value = |a: &&Cell, b: &&Cell| a.value.total_cmp(&b.value);
        let (word, extreme) = match map.kind {
            Kind::Links => ("Lowest", map.cells.iter().min_by(by_value)),
            _ => ("Highest", map.cells.iter().max_by(by_value)),
        };
        extreme.inspect(|cell| output::line(format!("{word}: {}", map.describe(cell))));
    }
    Ok(())
}

fn maps(cluster_state: &ClusterState, heat: &Heat) -> Result<Vec<Map>, Failure> {
    let mut nodes: Vec<_> = cluster_state.nodes.iter().collect();
    nodes.retain(|node| heat.nodes.is_empty() || heat.nodes.contains(&node.name));
    let mut runs = cluster_state.runs();
    if let Some(name) = &heat.run {
        runs.retain(|run| run.name == name);
        if runs.is_empty() {
            let failure = FailureKind::Failed.because(format!("run \"{name}\" has no member"));
            return Err(failure.hint("`zwerm status` lists the runs"));
        }
    }
    let of_kind = |kind: &Kind| match kind {
        Kind::Links => vec![Map::links(cluster_state, &nodes)],
        Kind::Traffic => vec![Map::traffic(&nodes)],
        Kind::Time => vec![Map::time(&nodes)],
        Kind::Rounds if runs.is_empty() => vec![Map::rounds(None, &nodes, heat.part)],
        Kind::Rounds => (runs
            .iter()
            .map(|run| Map::rounds(Some(run), &nodes, heat.part)))
        .collect(),
    };
    let kinds = Kind::value_variants().iter();
    let wanted = kinds.filter(|kind| heat.map.is_none_or(|only| only == **kind));
    Ok(wanted.flat_map(of_kind).collect())
}

fn document(map: &Map) -> Value {
    let cell = |cell: &Cell| {
        let (row, column) = (&map.rows[cell.row].0, &map.columns[cell.column]);
        let mut object = json!({ "row": row, "column": column, "value": cell.value });
        match cell.detail {
            Detail::None => {}
            Detail::Age(age) => object["age"] = json!(age),
            Detail::Failed(age) => {
                (object["value"], object["failed"]) = (Value::Null, json!(true));
                object["age"] = json!(age);
            }
            Detail::Lap(lap) => {
                (object["compute"], object["wait"]) = (json!(lap.compute), json!(lap.wait));
                object["transfer"] = json!(lap.transfer);
            }
        }
        object
    };
    json!({
        "map": map.kind,
        "title": map.title,
        "unit": map.unit(),
        "rows": map.rows.iter().map(|(label, _)| label).collect::<Vec<_>>(),
        "columns": map.columns,
        "cells": map.cells.iter().map(cell).collect::<Vec<_>>(),
    })
}

async fn probe(session: &mut Session, nodes: &[NodeName]) -> Result<(), Failure> {
    let orders = session.plan(&Operation::ProbeLinks(nodes.to_vec()))?;
    let result = |cluster_state: &ClusterState, (from, to): &(&NodeName, &NodeName)| {
        Some(cluster_state.node(from)?.links.0.get(*to)?.at)
    };
    let pairs = orders.iter().flat_map(|order| match &order.action {
        Action::ProbeLinks { peers } => peers.iter().map(|to| (&order.target.name, to)).collect(),
        _ => Vec::new(),
    });
    let mut open: Vec<_> = pairs
        .map(|pair| (pair, result(&session.cluster_state, &pair)))
        .collect();
    session.demand(&orders).await?;
    let (bar, total, mut moved) = (
        output::progress_bar(),
        open.len(),
        std::time::Instant::now(),
    );
    loop {
        let (cluster_state, before) = (&session.cluster_state, open.len());
        open.retain(|(pair, earlier)| result(cluster_state, pair) <= *earlier);
        if open.is_empty() {
            bar.finish_and_clear();
            return Ok(());
        } else if open.len() < before {
            moved = std::time::Instant::now();
        } else if Duration::from(moved.elapsed()) > SURVEY_LIMIT * 3.0 {
            let awaited =
                std::collections::BTreeSet::from_iter(open.iter().map(|(pair, _)| pair.0));
            let text = format!("the probe has stopped, waiting for {}", list(awaited));
            return Err(FailureKind::TimedOut.because(text).hint("see `zwerm why`"));
        }
        let done = 1.0 - open.len() as f64 / total as f64;
        output::show_progress(
            &bar,
            Some(done),
            &format!("probing {}", count(total, "pair")),
        );
        session.next_cluster_state().await?;
    }
}
