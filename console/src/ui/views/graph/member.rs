//! The selected vertex: its member's state and round, and each of its edges.

use ratatui::Frame;
use ratatui::layout::Rect;
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::GraphMember;
use zwerm_core::sharing::{EdgeState, Vertex};

use super::marks::{Mark, Scene};
use crate::show;
use crate::ui::theme::Tone;
use crate::ui::views::widgets::{Text, fit, lines, panel, wrap_toned};

/// What the weight and the rate of an edge take.
const FIGURES: usize = 17;

pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene, cut_vertices: &[Vertex]) {
    let Some(vertex) = scene.selected else {
        panel(frame, area, scene.theme, "Member");
        return;
    };
    let member = scene.run.at(vertex);
    let name = member.map_or("vacant", |member| member.status.name.as_str());
    let inside = panel(
        frame,
        area,
        scene.theme,
        &format!("Vertex {vertex}: {name}"),
    );
    let (width, height) = (usize::from(inside.width), usize::from(inside.height));
    let mut said = member
        .map(|member| describe(scene, vertex, member))
        .unwrap_or_default();
    if cut_vertices.contains(&vertex) {
        said.push(("its loss splits the graph".to_owned(), Tone::Plain));
    }
    let mut texts = wrap_toned(said, width, "  ");
    texts.truncate(height / 2);

    let room = width.saturating_sub(FIGURES);
    let row = |who: &str, weight: &str, rate: &str| {
        format!("{:room$}{weight:>6}{rate:>11}", fit(who, room, scene.theme))
    };
    let (mut rows, mut kept) = (Vec::new(), 1.0);
    for &to in scene.graph.neighbours(vertex) {
        let edge = member.filter(|m| !m.is_lost()).and_then(|m| m.edge_to(to));
        let name = scene
            .run
            .at(to)
            .map_or("", |other| other.status.name.as_str());
        let who = format!("{}{to} {name}", scene.mark(to).sign(scene.theme));
        let is_idle = |state: &EdgeState| state.is_fault() || *state == EdgeState::Declined;
        rows.push(match edge.map(|edge| edge.state).filter(is_idle) {
            Some(state) if state.is_fault() => (row(&who, "0", state.as_str()), Tone::Bad),
            Some(state) => (row(&who, "0", state.as_str()), Tone::Faint),
            None => {
                let used = edge.map(|edge| edge.weight).filter(|&weight| weight > 0.0);
                let weight = used.unwrap_or(scene.graph.weight(vertex, to));
                kept -= weight;
                let rate = show::or_dash(edge.map(|edge| show::rate(edge.rate)));
                (row(&who, &format!("{weight:.3}"), &rate), Tone::Plain)
            }
        });
    }
    texts.push((row("NEIGHBOUR", "WEIGHT", "SENDS"), Tone::Faint));
    let fitting = height.saturating_sub(texts.len() + 1);
    if rows.len() > fitting {
        rows.sort_by_key(|(_, tone)| *tone != Tone::Bad);
        let hidden = rows.split_off(fitting.saturating_sub(1)).len();
        rows.push((format!("and {hidden} more"), Tone::Faint));
    }
    texts.extend(rows);
    texts.push((
        row("itself", &format!("{:.3}", f64::max(kept, 0.0)), ""),
        Tone::Faint,
    ));
    lines(frame, inside, scene.theme, &texts);
}

fn describe(scene: &Scene, vertex: Vertex, member: &GraphMember) -> Vec<Text> {
    let (status, (mark, lag)) = (member.status, scene.marks[&vertex]);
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
    let mut texts = vec![
        (state, mark.tone()),
        (round, Tone::Plain),
        (sent, Tone::Plain),
    ];
    if !status.unsettled.is_empty() {
        let edges = count(status.unsettled.len(), "edge");
        texts.push((format!("{edges} to even out"), Tone::Warning));
    }
    texts
}
