//! The graph as a drawing: its vertices round an ellipse, and a hub in the middle.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Span;
use ratatui::widgets::canvas::{Canvas, Points};
use zwerm_core::sharing::{Graph, Vertex};

use super::marks::Scene;
use crate::show;
use crate::ui::theme::{Palette, Tone};

/// The columns that a label takes, with the gap beside it.
const LABEL: u16 = 5;
/// A cell is about this much higher than it is wide.
const ASPECT: f64 = 2.0;
/// Points along the ellipse, from which those of the vertices are picked.
const SAMPLES: usize = 720;

/// In cells, from the top left.
type Place = (f64, f64);

/// Whether its labels stay apart, and its edges can still be followed.
pub fn fits(graph: &Graph, room: Rect) -> bool {
    let (width, height) = (usize::from(room.width), usize::from(room.height));
    let places = (width / usize::from(LABEL) + height).saturating_sub(2);
    graph.size() <= places && graph.edges().count() * 12 <= width * height
}

pub fn title(scene: &Scene) -> String {
    match scene.rates.values().max() {
        Some(&top) => format!("Solid: {}; dashed: under half", show::rate(top)),
        None => "No traffic".to_owned(),
    }
}

pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene) {
    if area.width <= LABEL || area.height < 2 {
        return;
    }
    let (theme, places) = (scene.theme, places(scene, area));
    let top = scene.rates.values().max().copied().unwrap_or(0);
    let (across, down) = if theme.unicode {
        (2.0, 4.0)
    } else {
        (1.0, 1.0)
    };
    let (width, height) = (
        f64::from(area.width) * across,
        f64::from(area.height) * down,
    );
    let dot = |(x, y): Place| ((x + 0.5) * across - 0.5, height - 0.5 - (y + 0.5) * down);
    let mut edges: Vec<_> = scene.graph.edges().collect();
    let is_selected = |&(a, b): &(Vertex, Vertex)| scene.selected.is_some_and(|v| v == a || v == b);
    edges.sort_by_key(is_selected);
    let (mut layers, is_crowded) = (Vec::new(), edges.len() > 8 + places.len());
    for edge in &edges {
        // How many dots of every six are drawn, and the letter for a terminal without dots.
        let (from, to) = (dot(places[&edge.0]), dot(places[&edge.1]));
        let (shown, letter) = match scene.rate(edge.0, edge.1) {
            0 => (0, '.'),
            rate if rate < top / 2 => (4, ':'),
            _ => (6, slope(from, to)),
        };
        let steps = (to.0 - from.0).abs().max((to.1 - from.1).abs()).max(1.0);
        let along = |step: usize| {
            let share = step as f64 / steps;
            (
                from.0 + (to.0 - from.0) * share,
                from.1 + (to.1 - from.1) * share,
            )
        };
        let is_drawn = |step: &usize| {
            !theme.unicode || step % 6 < shown || shown == 0 && step.is_multiple_of(3)
        };
        let coords: Vec<_> = (0..=steps as usize).filter(is_drawn).map(along).collect();
        let color = match is_selected(edge) {
            _ if theme.palette == Palette::None => Color::Reset,
            true => theme.style(Tone::Busy).fg.unwrap_or_default(),
            false if is_crowded => Color::DarkGray,
            false => Color::Reset,
        };
        layers.push((letter, color, coords));
    }
    let canvas = Canvas::default()
        .x_bounds([0.0, width - 1.0])
        .y_bounds([0.0, height - 1.0]);
    let canvas = canvas.marker(Marker::Braille).paint(|context| {
        for (letter, color, coords) in &layers {
            if !theme.unicode {
                context.marker(Marker::Custom(*letter));
            }
            context.draw(&Points {
                coords,
                color: *color,
            });
        }
    });
    frame.render_widget(canvas, area);
    for (&vertex, &(x, y)) in &places {
        let label = label(scene, vertex);
        let width = label.width() as u16;
        let x = (x as u16)
            .saturating_sub(width.saturating_sub(1) / 2)
            .min(area.width.saturating_sub(width));
        let place = Rect::new(area.x + x, area.y + y as u16, width, 1);
        frame.render_widget(label, place.intersection(area));
    }
}

fn slope(from: Place, to: Place) -> char {
    match ASPECT * (to.1 - from.1) / (to.0 - from.0) {
        -0.45..0.45 => '-',
        0.45..2.5 => '/',
        -2.5..-0.45 => '\\',
        _ => '|',
    }
}

fn label(scene: &Scene, vertex: Vertex) -> Span<'static> {
    let (mark, lag) = scene.marks[&vertex];
    let down = scene.lag_sign();
    let lag = match lag {
        0 => String::new(),
        1..100 => format!("{down}{lag}"),
        _ => format!("{down}99+"),
    };
    let text = format!("{}{vertex}{lag}", mark.sign(scene.theme));
    let label = Span::styled(text, scene.theme.style(mark.tone())).bold();
    if scene.selected == Some(vertex) {
        label.reversed()
    } else {
        label
    }
}

fn places(scene: &Scene, area: Rect) -> BTreeMap<Vertex, Place> {
    let graph = scene.graph;
    // A walk puts neighbours side by side. A graph that keeps changing is left in order, so that
    // its vertices stay where they are.
    let mut order = match scene.run.wiring().changes_each_round() {
        true => graph.vertices().collect(),
        false => graph.parts().concat(),
    };
    let degree = |vertex: Vertex| graph.neighbours(vertex).len();
    let outdoes = |&hub: &Vertex| {
        let others = graph.vertices().filter(|&other| other != hub);
        degree(hub) > 2 * others.map(degree).max().unwrap_or(0)
    };
    let hub = order
        .iter()
        .position(outdoes)
        .map(|index| order.remove(index));
    let centre = (
        f64::from(area.width - 1) / 2.0,
        f64::from(area.height - 1) / 2.0,
    );
    let reach = (centre.0 - 1.0).min(1.6 * ASPECT * centre.1);
    let at = |sample: usize| {
        let angle = TAU * sample as f64 / SAMPLES as f64;
        (
            centre.0 + reach * angle.sin(),
            centre.1 - centre.1 * angle.cos(),
        )
    };
    // Evenly by the way along the ellipse, on which a label is wider than it is high.
    let mut way = vec![0.0];
    for sample in 1..=SAMPLES {
        let (a, b) = (at(sample - 1), at(sample));
        way.push(way[sample - 1] + ((b.0 - a.0) / 3.0).hypot(b.1 - a.1));
    }
    let place = |(index, &vertex): (usize, &Vertex)| {
        let goal = way[SAMPLES] * index as f64 / order.len() as f64;
        (vertex, at(way.partition_point(|&gone| gone < goal)))
    };
    let all = order
        .iter()
        .enumerate()
        .map(place)
        .chain(hub.map(|hub| (hub, centre)));
    all.map(|(vertex, (x, y))| (vertex, (x.round(), y.round())))
        .collect()
}
