//! The Nodes view: each node's health and hardware, with their age.

use std::collections::BTreeSet;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{NodeName, NodeState, count};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};

use super::attention::mark;
use super::widgets::{Table, Text, lines, panel, wrap_toned};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::Tone;

pub fn nodes<'a>(model: &Model, cluster_state: &'a ClusterState) -> Vec<&'a NodeInfo> {
    let blamed = model.blamed();
    let all = cluster_state.nodes.iter().collect();
    model
        .arrangement()
        .apply(all, |node| row(cluster_state, node, &blamed))
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (items, blamed) = (&nodes(model, cluster_state)[..], model.blamed());
    let selected = items
        .iter()
        .position(|n| Some(&n.name) == model.node.as_ref());
    let width = usize::from(area.width.saturating_sub(4));
    let texts = selected.map_or(Vec::new(), |index| {
        details(model, cluster_state, items[index], width)
    });
    // The table keeps half of the view, and the details have whatever else it does not need.
    let rows = (items.len().min(1_000) as u16 + 3).min(area.height / 2);
    let below = match area.height {
        ..14 => 0,
        all => (texts.len().clamp(7, 1_000) as u16 + 2).min(all - rows),
    };
    let [top, bottom] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(below)]).areas(area);
    let mut title = count(cluster_state.nodes.len(), "node");
    if model.arrangement().hides_rows() {
        title = format!("{} of {title}", items.len());
    }
    let inside = panel(frame, top, model.theme, &title);
    let columns = show::NODE_COLUMNS.map(|heading| (heading, 0));
    let table = Table {
        columns,
        items,
        selected,
    };
    table.draw(frame, inside, model.theme, |node| {
        row(cluster_state, node, &blamed)
    });
    let none = match model.arrangement().only_faults {
        true => "No node is at fault",
        false => "No node matches",
    };
    let name = selected.map_or(none, |index| items[index].name.as_str());
    let inside = panel(frame, bottom, model.theme, name);
    lines(frame, inside, model.theme, &texts);
}

fn row(cluster_state: &ClusterState, node: &NodeInfo, blamed: &BTreeSet<&NodeName>) -> [Text; 9] {
    let mut cells = show::node_row(cluster_state, node).map(|text| (text, Tone::Plain));
    cells[1].1 = match node.state {
        _ if cluster_state.drains.contains_key(&node.name) => Tone::Busy,
        NodeState::Up if blamed.contains(&node.name) => {
            cells[1].0 += " ~";
            Tone::Warning
        }
        NodeState::Up => Tone::Good,
        NodeState::Suspect => Tone::Warning,
        NodeState::Down => Tone::Bad,
    };
    cells
}

fn details(
    model: &Model,
    cluster_state: &ClusterState,
    node: &NodeInfo,
    width: usize,
) -> Vec<Text> {
    let findings = model
        .findings
        .iter()
        .filter(|f| f.nodes.contains(&node.name));
    let findings = findings.take(3).map(|finding| {
        let (sign, tone) = mark(finding.severity);
        (format!("{sign} {}", finding.text), tone)
    });
    let facts = show::node_details(cluster_state, node).into_iter();
    let all = findings.chain(facts.map(|text| (text, Tone::Plain)));
    wrap_toned(all, width, "  ")
}
