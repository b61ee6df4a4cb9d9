//! Draws a graph with its vertices round an ellipse, and its hub, if it has one, in the middle.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Span;
use ratatui::widgets::canvas::{Canvas, Points};
use zwerm_core::sharing::{Graph, Vertex};

use super::scene::Scene;
use crate::show;
use crate::theme::{Palette, Tone};

/// The columns that a label takes, with the gap beside it.
const LABEL_WIDTH: u16 = 5;
/// A cell is about this much higher than it is wide.
const CELL_ASPECT: f64 = 2.0;
/// The ellipse is sampled at this many points, from which the vertices' positions are picked.
const SAMPLES: usize = 720;

type Point = (f64, f64);

/// Whether the graph's labels would stay apart in that room, and its edges could be followed.
pub fn fits(graph: &Graph, room: Rect) -> bool {
    let width = usize::from(room.width);
    let height = usize::from(room.height);
    let room_for_labels = (width / usize::from(LABEL_WIDTH) + height).saturating_sub(2);
    graph.size() <= room_for_labels && graph.edges().count() * 12 <= width * height
}

/// The panel's title, which says what the strokes mean.
pub fn title(scene: &Scene) -> String {
    match scene.rates.values().max() {
        Some(&highest) => format!("Solid: {}; dashed: under half", show::rate(highest)),
        None => "No traffic".to_owned(),
    }
}

/// Draws the edges, and over them each vertex's label.
pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene) {
    if area.width <= LABEL_WIDTH || area.height < 2 {
        return;
    }
    let positions = vertex_positions(scene, area);
    draw_edges(frame, area, scene, &positions);
    for (&vertex, &(x, y)) in &positions {
        let label = label(scene, vertex);
        let width = label.width() as u16;
        let x = (x as u16)
            .saturating_sub(width.saturating_sub(1) / 2)
            .min(area.width.saturating_sub(width));
        let label_area = Rect::new(area.x + x, area.y + y as u16, width, 1);
        frame.render_widget(label, label_area.intersection(area));
    }
}

/// How an edge is drawn, by its traffic.
#[derive(Clone, Copy)]
enum Stroke {
    Dotted,
    Dashed,
    Solid,
}

impl Stroke {
    /// In Braille: whether the edge's dot with that number is drawn.
    fn has_dot(self, index: usize) -> bool {
        match self {
            Self::Dotted => index.is_multiple_of(3),
            Self::Dashed => index % 6 < 4,
            Self::Solid => true,
        }
    }

    /// In ASCII: the character that the whole edge is drawn with.
    fn character(self, from: Point, to: Point) -> char {
        match self {
            Self::Dotted => '.',
            Self::Dashed => ':',
            Self::Solid => match CELL_ASPECT * (to.1 - from.1) / (to.0 - from.0) {
                -0.45..0.45 => '-',
                0.45..2.5 => '/',
                -2.5..-0.45 => '\\',
                _ => '|',
            },
        }
    }
}

/// Draws each edge as a line, whose stroke shows its traffic.
fn draw_edges(frame: &mut Frame, area: Rect, scene: &Scene, positions: &BTreeMap<Vertex, Point>) {
    let theme = scene.theme;
    // A Braille character has 2 by 4 dots. The canvas counts dots from the bottom left.
    let (dots_across, dots_down) = if theme.unicode {
        (2.0, 4.0)
    } else {
        (1.0, 1.0)
    };
    let width = f64::from(area.width) * dots_across;
    let height = f64::from(area.height) * dots_down;
    let to_dot = |(x, y): Point| {
        (
            (x + 0.5) * dots_across - 0.5,
            height - 0.5 - (y + 0.5) * dots_down,
        )
    };
    // The selected vertex's edges are drawn last, on top.
    let is_selected = |&(a, b): &(Vertex, Vertex)| [Some(a), Some(b)].contains(&scene.selected);
    let mut edges: Vec<_> = scene.graph.edges().collect();
    edges.sort_by_key(is_selected);
    let is_crowded = edges.len() > 8 + positions.len();
    let highest_rate = scene.rates.values().max().copied().unwrap_or(0);
    let canvas = Canvas::default()
        .x_bounds([0.0, width - 1.0])
        .y_bounds([0.0, height - 1.0])
        .marker(Marker::Braille)
        .paint(|painter| {
            for edge @ &(a, b) in &edges {
                let [from, to] = [a, b].map(|vertex| to_dot(positions[&vertex]));
                let stroke = match scene.rate(a, b) {
                    0 => Stroke::Dotted,
                    rate if rate < highest_rate / 2 => Stroke::Dashed,
                    _ => Stroke::Solid,
                };
                let color = match is_selected(edge) {
                    _ if theme.palette == Palette::None => Color::Reset,
                    true => theme.style(Tone::Busy).fg.unwrap_or_default(),
                    false if is_crowded => Color::DarkGray,
                    false => Color::Reset,
                };
                let coords = match theme.unicode {
                    true => dots_between(from, to, stroke),
                    false => {
                        painter.marker(Marker::Custom(stroke.character(from, to)));
                        dots_between(from, to, Stroke::Solid)
                    }
                };
                painter.draw(&Points::new(&coords, color));
            }
        });
    frame.render_widget(canvas, area);
}

fn dots_between(from: Point, to: Point, stroke: Stroke) -> Vec<Point> {
    let (dx, dy) = (to.0 - from.0, to.1 - from.1);
    let steps = dx.abs().max(dy.abs()).max(1.0);
    let dot = |index: usize| {
        let fraction = index as f64 / steps;
        (from.0 + dx * fraction, from.1 + dy * fraction)
    };
    (0..=steps as usize)
        .filter(|&index| stroke.has_dot(index))
        .map(dot)
        .collect()
}

/// A vertex's mark, its number, and its lag if it has any.
fn label(scene: &Scene, vertex: Vertex) -> Span<'static> {
    let (mark, lag) = scene.marks[&vertex];
    let lag_sign = scene.lag_sign();
    let lag = match lag {
        0 => String::new(),
        1..100 => format!("{lag_sign}{lag}"),
        _ => format!("{lag_sign}99+"),
    };
    let text = format!("{}{vertex}{lag}", mark.sign(scene.theme));
    let label = Span::styled(text, scene.theme.style(mark.tone())).bold();
    if scene.selected == Some(vertex) {
        label.reversed()
    } else {
        label
    }
}

/// Each vertex's column and row, from the area's top left.
fn vertex_positions(scene: &Scene, area: Rect) -> BTreeMap<Vertex, Point> {
    let graph = scene.graph;
    // Ordering the vertices by a walk of the graph puts neighbours side by side. A graph that
    // changes each round is ordered by vertex number, so that its vertices stay where they are.
    let mut ring = match scene.run.topology().changes_each_round() {
        true => graph.vertices().collect(),
        false => graph.parts().concat(),
    };
    let degree = |vertex: Vertex| graph.neighbours(vertex).len();
    let is_hub = |&vertex: &Vertex| {
        let others = graph.vertices().filter(|&other| other != vertex);
        degree(vertex) > 2 * others.map(degree).max().unwrap_or(0)
    };
    let hub = ring.iter().position(is_hub).map(|index| ring.remove(index));
    let centre = (
        f64::from(area.width - 1) / 2.0,
        f64::from(area.height - 1) / 2.0,
    );
    let radius_y = centre.1;
    let radius_x = (centre.0 - 1.0).min(1.6 * CELL_ASPECT * radius_y);
    let on_ellipse = |sample: usize| {
        let angle = TAU * sample as f64 / SAMPLES as f64;
        (
            centre.0 + radius_x * angle.sin(),
            centre.1 - radius_y * angle.cos(),
        )
    };
    // The vertices are spaced evenly by arc length. Horizontal distance counts a third, since a
    // label is wider than it is high.
    let mut arc_lengths = vec![0.0];
    for sample in 1..=SAMPLES {
        let [a, b] = [sample - 1, sample].map(on_ellipse);
        arc_lengths.push(arc_lengths[sample - 1] + ((b.0 - a.0) / 3.0).hypot(b.1 - a.1));
    }
    let on_ring = ring.iter().enumerate().map(|(index, &vertex)| {
        let wanted = arc_lengths[SAMPLES] * index as f64 / ring.len() as f64;
        let sample = arc_lengths.partition_point(|&length| length < wanted);
        (vertex, on_ellipse(sample))
    });
    on_ring
        .chain(hub.map(|hub| (hub, centre)))
        .map(|(vertex, (x, y))| (vertex, (x.round(), y.round())))
        .collect()
}
