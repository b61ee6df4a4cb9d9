//! The Graph view's panel for the selected vertex: its member's state and round, and its edges.

use ratatui::Frame;
use ratatui::layout::Rect;
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::GraphMember;
use zwerm_core::sharing::{EdgeState, Vertex};

use super::scene::{Mark, Scene};
use crate::show;
use crate::theme::{Tone, fit};
use crate::ui::widgets::{Text, lines, panel, plain, wrap_toned};

/// The width of the columns for an edge's weight and rate.
const FIGURES_WIDTH: usize = 17;

/// Draws the selected member's state, and under it a row for each edge. `cut_vertices` are those
/// whose loss would split the graph.
pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene, cut_vertices: &[Vertex]) {
    let theme = scene.theme;
    let Some(vertex) = scene.selected else {
        panel(frame, area, theme, "Member");
        return;
    };
    let member = scene.run.at(vertex);
    let name = member.map_or("vacant", |member| member.status.name.as_str());
    let inside = panel(frame, area, theme, &format!("Vertex {vertex}: {name}"));
    let width = usize::from(inside.width);
    let height = usize::from(inside.height);
    let mut about = member.map_or(Vec::new(), |member| describe(scene, vertex, member));
    if cut_vertices.contains(&vertex) {
        about.push(plain("its loss splits the graph"));
    }
    let mut texts = wrap_toned(about, width, "  ");
    texts.truncate(height / 2);
    let name_width = width.saturating_sub(FIGURES_WIDTH);
    let row = |name: &str, weight: &str, rate: &str| {
        let name = fit(name, name_width, theme);
        format!("{name:name_width$}{weight:>6}{rate:>11}")
    };
    let mut edge_rows = Vec::new();
    // A member's own model has whatever weight its neighbours do not.
    let mut own_weight = 1.0;
    for &neighbour in scene.graph.neighbours(vertex) {
        let occupant = scene.run.at(neighbour);
        let name = occupant.map_or("", |other| other.status.name.as_str());
        let label = format!("{}{neighbour} {name}", scene.mark(neighbour).sign(theme));
        let edge = member
            .filter(|member| !member.is_lost())
            .and_then(|member| member.edge_to(neighbour));
        edge_rows.push(match edge.map(|edge| edge.state) {
            Some(state) if state.is_fault() => (row(&label, "0", state.as_str()), Tone::Bad),
            Some(state @ EdgeState::Declined) => (row(&label, "0", state.as_str()), Tone::Faint),
            _ => {
                let used = edge.map(|edge| edge.weight).filter(|&weight| weight > 0.0);
                let weight = used.unwrap_or(scene.graph.weight(vertex, neighbour));
                own_weight -= weight;
                let rate = show::or_dash(edge.map(|edge| show::rate(edge.rate)));
                plain(row(&label, &format!("{weight:.3}"), &rate))
            }
        });
    }
    texts.push((row("NEIGHBOUR", "WEIGHT", "SENDS"), Tone::Faint));
    let room = height.saturating_sub(texts.len() + 1);
    if edge_rows.len() > room {
        // The faulty edges are the last to be hidden.
        edge_rows.sort_by_key(|(_, tone)| *tone != Tone::Bad);
        let hidden = edge_rows.split_off(room.saturating_sub(1)).len();
        edge_rows.push((format!("and {hidden} more"), Tone::Faint));
    }
    texts.extend(edge_rows);
    let own_weight = format!("{:.3}", f64::max(own_weight, 0.0));
    texts.push((row("itself", &own_weight, ""), Tone::Faint));
    lines(frame, inside, theme, &texts);
}

/// The lines about the member itself: its state, its round, and what it has sent.
fn describe(scene: &Scene, vertex: Vertex, member: &GraphMember) -> Vec<Text> {
    let status = member.status;
    let (mark, lag) = scene.marks[&vertex];
    let state = match (mark, member.wait()) {
        (Mark::Waits, Some(wait)) => format!("waits for {}", wait.text),
        (Mark::Late, _) => "late: it has not stepped".to_owned(),
        (Mark::Fine, _) => "in step".to_owned(),
        _ => member.state().to_owned(),
    };
    let round = match (lag, status.round_seconds) {
        (0, Some(took)) => format!("round {}, took {took}", status.round),
        (0, None) => format!("round {}", status.round),
        _ => format!("round {}, {lag} behind", status.round),
    };
    let codec = match status.method.as_str() {
        "none" => String::new(),
        method => format!(", {method}"),
    };
    let sent = format!("sent {}{codec}", show::size(status.sent));
    let mut texts = vec![(state, mark.tone()), plain(round), plain(sent)];
    if !status.unsettled.is_empty() {
        let edges = count(status.unsettled.len(), "edge");
        texts.push((format!("{edges} to even out"), Tone::Warning));
    }
    texts
}
