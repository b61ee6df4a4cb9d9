//! The Graph view: a run's neighbour graph, how far apart its models are, and one member's edges.
//!
//! Start at `GraphView::draw`, which builds a `Scene`, and gives it to `drawing` or `matrix`, and
//! to `member`.

mod drawing;
mod matrix;
mod member;
mod scene;
#[cfg(test)]
mod tests;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::widgets::Sparkline;
use zwerm_core::cluster::{RunName, count};
use zwerm_core::diagnosis::{ClusterState, FindingKind, RunGraph};
use zwerm_core::sharing::{Graph, SpreadPoint, Vertex};

use self::scene::Scene;
use crate::graph_metrics::GraphMetrics;
use crate::show;
use crate::theme::{Theme, Tone, fit};
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{lines, lower_edge, panel, paragraph, plain};

const HOW_TO_START: &str = "No run has a graph. Use zwerm.Sharing or \
    zwerm.Optimizer(mode=\"gossip\") in a script, and choose a graph with: \
    zwerm graph set --run R --kind ring";
const METRICS_WIDTH: u16 = 38;
const MEMBER_WIDTH: u16 = 31;
/// A graph that changes each round and has more vertices than this is not measured anew each round.
/// Its metrics stay much the same, and take long to compute.
const MAX_REMEASURED: usize = 128;

#[derive(Default)]
pub struct GraphView {
    run: Option<RunName>,
    vertex: Option<Vertex>,
    measured: Option<MeasuredGraph>,
    /// A graph is shown as a drawing if it fits, and otherwise as a matrix. The key `m` inverts
    /// that choice.
    is_form_swapped: bool,
}

/// The graph on screen, with its metrics, which take too long to compute for every frame.
struct MeasuredGraph {
    graph: Graph,
    /// The subgraph whose vertices have members. `metrics` describes this subgraph.
    working: Graph,
    metrics: GraphMetrics,
}

impl MeasuredGraph {
    /// Measures the run's graph, or reuses the metrics of `earlier` if they still hold.
    fn new(run: &RunGraph, earlier: Option<Self>) -> Self {
        let graph = run.graph();
        let working = run.working(&graph);
        let is_slow_to_measure =
            run.topology().changes_each_round() && graph.size() > MAX_REMEASURED;
        let still_holds = |earlier: &Self| match is_slow_to_measure {
            true => earlier.working.vertices().eq(working.vertices()),
            false => earlier.graph == graph && earlier.working == working,
        };
        let metrics = match earlier.filter(still_holds) {
            Some(earlier) => earlier.metrics,
            None => GraphMetrics::of(&working, &graph),
        };
        Self {
            graph,
            working,
            metrics,
        }
    }
}

impl GraphView {
    fn next_run(&mut self, shared: &Shared) {
        let runs: Vec<_> = shared
            .cluster_state
            .iter()
            .flat_map(ClusterState::run_graphs)
            .collect();
        let index = runs
            .iter()
            .position(|run| Some(run.name) == self.run.as_ref());
        let next = index.and_then(|index| runs.get(index + 1)).or(runs.first());
        self.run = next.map(|run| run.name.clone());
        self.vertex = None;
    }
}

impl View for GraphView {
    fn title(&self) -> &'static str {
        "Graph"
    }

    fn help(&self) -> &'static [&'static str] {
        &["n the next run, m the matrix or the drawing"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("n", "next run"),
            ("m", "matrix"),
            ("c", "cancel"),
            ("a", "mix now"),
            ("j/k", "select"),
        ]
    }

    fn lists_runs(&self) -> bool {
        true
    }

    fn selected_run(&self, _: &ViewContext) -> Option<RunName> {
        self.run.clone()
    }

    fn move_selection(&mut self, by: isize, _: &ViewContext, cluster_state: &ClusterState) {
        let runs = cluster_state.run_graphs();
        move_selection(&mut self.run, runs.iter().map(|run| run.name), 0);
        let earlier = self.measured.take();
        self.measured = self
            .run
            .as_ref()
            .map(|name| MeasuredGraph::new(&cluster_state.run_graph(name), earlier));
        let vertices: Vec<_> = self
            .measured
            .iter()
            .flat_map(|measured| measured.graph.vertices())
            .collect();
        move_selection(&mut self.vertex, &vertices, by);
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        use FindingKind::{EdgeOneSided, GraphSplit, NotFinite, VertexVacant};
        if let Subject::Finding(finding) = subject
            && matches!(
                finding.kind,
                GraphSplit | VertexVacant | EdgeOneSided | NotFinite
            )
        {
            self.run = finding.run.clone();
            return true;
        }
        false
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Char('n') => self.next_run(context),
            KeyCode::Char('m') => self.is_form_swapped = !self.is_form_swapped,
            _ => return Ok(Outcome::Ignored),
        }
        Ok(Outcome::Handled)
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let (Some(name), Some(measured)) = (&self.run, &self.measured) else {
            let inside = panel(frame, area, theme, "Graph");
            return paragraph(frame, inside, theme, HOW_TO_START, Tone::Faint);
        };
        let run = cluster_state.run_graph(name);
        let summary_height = Constraint::Length((area.height / 5).max(4));
        let [top, bottom] = Layout::vertical([summary_height, Constraint::Fill(1)]).areas(area);
        let member_width = MEMBER_WIDTH.max(area.width / 3).min(area.width / 2);
        let [left, right] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(member_width)])
                .areas(bottom);
        let inside = panel(frame, top, theme, &title(cluster_state, &run, theme));
        draw_summary(frame, inside, theme, &run, &measured.metrics);
        let scene = Scene::new(&run, &measured.graph, self.vertex, theme);
        let room = left.inner(Margin::new(2, 1));
        if drawing::fits(&measured.graph, room) != self.is_form_swapped {
            let inside = panel(frame, left, theme, &drawing::title(&scene));
            drawing::draw(frame, inside, &scene);
        } else {
            let inside = panel(frame, left, theme, &matrix::title(&scene, room));
            matrix::draw(frame, inside, &scene);
        }
        frame.render_widget(scene.legend(), lower_edge(frame, room).intersection(left));
        member::draw(frame, right, &scene, &measured.metrics.cut_vertices);
    }
}

fn title(cluster_state: &ClusterState, run: &RunGraph, theme: Theme) -> String {
    let runs = cluster_state.run_graphs();
    let position = match runs.iter().position(|other| other.name == run.name) {
        Some(index) if runs.len() > 1 => format!(" (run {} of {})", index + 1, runs.len()),
        _ => String::new(),
    };
    let [name, graph] =
        [run.name.to_string(), run.topology().to_string()].map(|text| fit(&text, 20, theme));
    let members = count(run.active_vertices().len(), "member");
    format!(
        "Run {name}: {graph}, {members}, round {}{position}",
        run.round()
    )
}

/// The graph's metrics, beside a plot of the spread: how far apart the members' models are.
fn draw_summary(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    run: &RunGraph,
    metrics: &GraphMetrics,
) {
    let [text_area, plot_area] =
        Layout::horizontal([Constraint::Length(METRICS_WIDTH), Constraint::Fill(1)]).areas(area);
    let tone = match metrics.connected {
        true => Tone::Plain,
        false => Tone::Bad,
    };
    let figure = |point: &SpreadPoint| show::figure(point.spread);
    let spread = match (run.spread.first(), run.spread.last()) {
        (Some(first), Some(last)) if first != last => {
            format!("spread {}, from {}", figure(last), figure(first))
        }
        (_, last) => format!("spread {}", show::or_dash(last.map(figure))),
    };
    let texts = [
        (metrics.describe_mixing(), tone),
        (spread, Tone::Busy),
        plain(metrics.describe_cut_vertices()),
    ];
    lines(frame, text_area, theme, &texts);
    let eighths = 8 * u64::from(plot_area.height);
    let sparkline = Sparkline::default()
        .data(column_heights(run.spread, plot_area.width.into(), eighths))
        .max(eighths)
        .bar_set(theme.levels())
        .style(theme.style(Tone::Busy));
    frame.render_widget(sparkline, plot_area);
}

/// At most `width` heights from 1 to `top`, on a logarithmic scale of at least one power of ten.
fn column_heights(points: &[SpreadPoint], width: usize, top: u64) -> Vec<u64> {
    let logs: Vec<_> = points.iter().map(|point| point.spread.log10()).collect();
    let finite = || logs.iter().copied().filter(|log| log.is_finite());
    let highest = finite().fold(f64::MIN, f64::max);
    let range = (highest - finite().fold(highest, f64::min)).max(1.0);
    let columns = width.min(points.len());
    let height = |column: usize| {
        let log = logs[column * (points.len() - 1) / (columns - 1).max(1)];
        let fraction = 1.0 - (highest - log) / range;
        ((fraction * top as f64).round() as u64).max(1)
    };
    (0..columns).map(height).collect()
}
