//! The Nodes view: each node's health and readings, with their age.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{NodeState, count};
use zwerm_core::diagnosis::{NodePicture, Picture};

use super::widgets::{Table, Text, panel, prose};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::Tone;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, picture: &Picture) {
    let selected = picture
        .nodes
        .iter()
        .position(|node| Some(&node.name) == model.node.as_ref());
    let below = if area.height >= 14 { 6 } else { 0 };
    let [top, bottom] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(below)]).areas(area);
    let inside = panel(frame, top, model.theme, &count(picture.nodes.len(), "node"));
    let columns = show::NODE_COLUMNS.map(|heading| (heading, 0));
    Table {
        columns,
        items: &picture.nodes,
        selected,
    }
    .draw(frame, inside, model.theme, row);
    if let Some(node) = selected.map(|index| &picture.nodes[index]) {
        let inside = panel(frame, bottom, model.theme, node.name.as_str());
        prose(frame, inside, model.theme, &details(node));
    }
}

fn row(node: &NodePicture) -> [Text; 8] {
    let mut cells = show::node_row(node).map(|text| (text, Tone::Plain));
    cells[1].1 = match node.state {
        NodeState::Up => Tone::Good,
        NodeState::Suspect => Tone::Warning,
        NodeState::Down => Tone::Bad,
    };
    cells
}

fn details(node: &NodePicture) -> Vec<Text> {
    let mut texts: Vec<_> = node
        .reason
        .iter()
        .map(|reason| (format!("Down: {reason}."), Tone::Bad))
        .collect();
    let Some((summary, age)) = node.summary.as_ref().zip(node.summary_age) else {
        texts.push(("Nothing recent is known of it.".to_owned(), Tone::Faint));
        return texts;
    };
    let (version, pid, host, addresses) = (
        &summary.version,
        summary.pid,
        &summary.host,
        summary.addresses.join(", "),
    );
    texts.push((
        format!("zwermd {version}, pid {pid} on {host}, at {addresses}."),
        Tone::Plain,
    ));
    let mut said = format!("As of {age} ago: running for {}", summary.uptime);
    if let Some(readings) = show::readings(node) {
        let (received, sent) = (
            show::rate(readings.receive_rate),
            show::rate(readings.send_rate),
        );
        said += &format!(
            ", {}, receiving {received}, sending {sent}",
            count(readings.cores, "core")
        );
    }
    texts.push((said + ".", Tone::Plain));
    texts
}
