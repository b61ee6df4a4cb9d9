//! The Graph view: a run's neighbour graph, how far apart its models are, and one member's edges.

mod canvas;
mod marks;
mod matrix;
mod member;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::widgets::Sparkline;
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::{ClusterState, RunGraph};
use zwerm_core::sharing::SpreadPoint;

use self::marks::Scene;
use super::widgets::{fit, lines, panel, prose};
use crate::show;
use crate::ui::model::{Drawn, Model};
use crate::ui::theme::{Theme, Tone};

const HOW_TO: &str = "No run has a graph. Use zwerm.Sharing or zwerm.Optimizer(mode=\"gossip\") in \
                      a script, and choose a graph with: zwerm graph set --run R --kind ring";
const FACTS_WIDTH: u16 = 38;
const MEMBER_WIDTH: u16 = 31;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let theme = model.theme;
    let Some((run, drawn)) = model.selected_graph().zip(model.drawn.as_ref()) else {
        let inside = panel(frame, area, theme, "Graph");
        return prose(frame, inside, theme, &[(HOW_TO.to_owned(), Tone::Faint)]);
    };
    let top = Constraint::Length((area.height / 5).max(4));
    let [top, bottom] = Layout::vertical([top, Constraint::Fill(1)]).areas(area);
    let right = Constraint::Length(MEMBER_WIDTH.max(area.width / 3).min(area.width / 2));
    let [left, right] = Layout::horizontal([Constraint::Fill(1), right]).areas(bottom);
    let inside = panel(frame, top, theme, &title(cluster_state, &run, theme));
    summary(frame, inside, theme, &run, drawn);

    let scene = Scene::new(&run, &drawn.graph, model.vertex, theme);
    let room = left.inner(ratatui::layout::Margin::new(2, 1));
    if canvas::fits(&drawn.graph, room) != model.is_graph_flipped {
        let inside = panel(frame, left, theme, &canvas::title(&scene));
        canvas::draw(frame, inside, &scene);
    } else {
        let inside = panel(frame, left, theme, &matrix::title(&scene, room));
        matrix::draw(frame, inside, &scene);
    }
    // On the frame's lower edge.
    let edge = Rect {
        y: room.bottom(),
        height: 1,
        ..room
    };
    frame.render_widget(scene.legend(), edge.intersection(left));
    member::draw(frame, right, &scene, &drawn.facts.cut_vertices);
}

fn title(cluster_state: &ClusterState, run: &RunGraph, theme: Theme) -> String {
    let runs = cluster_state.run_graphs();
    let others = match runs.iter().position(|other| other.name == run.name) {
        Some(index) if runs.len() > 1 => format!(" (run {} of {})", index + 1, runs.len()),
        _ => String::new(),
    };
    let [name, graph] =
        [run.name.to_string(), run.wiring().to_string()].map(|t| fit(&t, 20, theme));
    let members = count(run.seats().len(), "member");
    format!(
        "Run {name}: {graph}, {members}, round {}{others}",
        run.round()
    )
}

fn summary(frame: &mut Frame, area: Rect, theme: Theme, run: &RunGraph, drawn: &Drawn) {
    let [words, room] =
        Layout::horizontal([Constraint::Length(FACTS_WIDTH), Constraint::Fill(1)]).areas(area);
    let facts = &drawn.facts;
    let tone = if facts.connected {
        Tone::Plain
    } else {
        Tone::Bad
    };
    let spread = match (run.spread.first(), run.spread.last()) {
        (Some(first), Some(last)) if first != last => {
            let [then, now] = [first, last].map(|point| show::figure(point.spread));
            format!("spread {now}, from {then}")
        }
        (_, last) => format!(
            "spread {}",
            show::or_dash(last.map(|p| show::figure(p.spread)))
        ),
    };
    let texts = [
        (facts.gap_and_diameter(), tone),
        (spread, Tone::Busy),
        (facts.cuts(), Tone::Plain),
    ];
    lines(frame, words, theme, &texts);
    let eighths = 8 * u64::from(room.height);
    let columns = plot(run.spread, room.width.into(), eighths);
    let sparkline = Sparkline::default().data(columns).max(eighths);
    frame.render_widget(
        sparkline
            .bar_set(theme.levels())
            .style(theme.style(Tone::Busy)),
        room,
    );
}

/// Heights from 1 to `top`, on a logarithmic scale of at least one power of ten.
fn plot(points: &[SpreadPoint], width: usize, top: u64) -> Vec<u64> {
    let sizes = || points.iter().map(|point| point.spread.log10());
    let finite = || sizes().filter(|size| size.is_finite());
    let high = finite().fold(f64::MIN, f64::max);
    let range = (high - finite().fold(high, f64::min)).max(1.0);
    let height = |size: f64| (((1.0 - (high - size) / range) * top as f64).round() as u64).max(1);
    let (heights, columns): (Vec<_>, _) = (sizes().map(height).collect(), width.min(points.len()));
    let at = |column: usize| heights[column * (points.len() - 1) / (columns - 1).max(1)];
    (0..columns).map(at).collect()
}
