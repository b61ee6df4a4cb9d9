//! The Heat view: one heatmap, with its legend and the value under a cursor.
//!
//! Start at `HeatView::draw`. The maps themselves are made and drawn in `crate::heatmap`.

mod cursor;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use clap::ValueEnum;
use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use zwerm_core::cluster::{NodeName, RunName};
use zwerm_core::diagnosis::{ClusterState, FindingKind, Run};

use self::cursor::Cursor;
use crate::commands::heat::Heat;
use crate::heatmap::{Canvas, Heatmap, MapKind, RoundPart};
use crate::theme::Tone;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{lines, panel, paragraph};

/// The width and height that are assumed for the map until the first frame is drawn.
const INITIAL_MAP_SIZE: (usize, usize) = (76, 15);

pub struct HeatView {
    choice: MapChoice,
    cursor: Cursor,
    /// The map's width and height in the last frame, in terminal cells. A map that does not fit is
    /// binned: several of its cells are shown as one.
    map_size: (usize, usize),
    /// A large cluster's map takes long to make, so it is kept while only the cursor moves.
    cached: Option<(CacheKey, Rc<Heatmap>)>,
}

/// Which map is shown.
#[derive(Clone, PartialEq)]
struct MapChoice {
    kind: MapKind,
    /// The run that the rounds map shows. `None` stands for the first run.
    run: Option<RunName>,
    /// The part of a round's time that the rounds map shows.
    part: RoundPart,
}

/// Every input of a map. The cached map is stale when any of them changes.
#[derive(PartialEq)]
struct CacheKey {
    choice: MapChoice,
    revision: u64,
    filter_words: String,
    only_faults: bool,
}

impl Default for HeatView {
    fn default() -> Self {
        Self {
            choice: MapChoice {
                // The time map is the only map that always has something to show.
                kind: MapKind::Time,
                run: None,
                part: RoundPart::default(),
            },
            cursor: Cursor::default(),
            map_size: INITIAL_MAP_SIZE,
            cached: None,
        }
    }
}

impl HeatView {
    /// The chosen map: from the cache, unless anything that it is made from has changed.
    fn map(&mut self, context: &ViewContext, cluster_state: &ClusterState) -> Rc<Heatmap> {
        let key = CacheKey {
            choice: self.choice.clone(),
            revision: context.revision,
            filter_words: context.filter.words.value().to_owned(),
            only_faults: context.filter.only_faults,
        };
        if let Some((cached_key, map)) = &self.cached
            && *cached_key == key
        {
            return map.clone();
        }
        let map = Rc::new(self.choice.make_map(context, cluster_state));
        self.cached = Some((key, map.clone()));
        map
    }

    /// Moves the cursor by `down` rows and `right` columns, which may be negative or zero. Returns
    /// the node that it is then on, if any.
    fn move_cursor(
        &mut self,
        down: isize,
        right: isize,
        context: &ViewContext,
    ) -> Option<NodeName> {
        let map = self.map(context, context.cluster_state.as_ref()?);
        let canvas = Canvas::new(&map, context.theme, self.map_size);
        let grid = &canvas.grid;
        self.cursor.shift(down, right, map.kind, grid);
        let (row, column) = self.cursor.position(map.kind, grid);
        // A bin may cover several nodes. Take the node of its worst cell, or else its first node.
        let first_in_bin = grid.rows.get(row)?.start;
        let map_row = grid
            .get((row, column))
            .map_or(first_in_bin, |cell| cell.row);
        let (_, node) = &map.rows[map_row];
        Some(node.clone())
    }
}

impl MapChoice {
    fn show_rounds(&mut self, run: Option<RunName>) {
        self.kind = MapKind::Rounds;
        self.run = run;
    }

    fn next_run(&mut self, cluster_state: &ClusterState) {
        let runs = runs_with_rounds(cluster_state);
        let index = runs.iter().position(|run| self.is_chosen(run)).unwrap_or(0);
        self.run = runs.get(index + 1).map(|run| run.name.clone());
    }

    fn is_chosen(&self, run: &Run) -> bool {
        Some(run.name) == self.run.as_ref()
    }

    /// Makes the chosen map, of the nodes that the filter lets through.
    fn make_map(&self, context: &ViewContext, cluster_state: &ClusterState) -> Heatmap {
        let mut nodes: Vec<_> = cluster_state.nodes.iter().collect();
        if context.filter.hides_rows() {
            let at_fault = context.nodes_at_fault();
            nodes.retain(|node| {
                let tone = match at_fault.contains(&node.name) {
                    true => Tone::Bad,
                    false => Tone::Plain,
                };
                context.filter.admits(&[(node.name.to_string(), tone)])
            });
        }
        match self.kind {
            MapKind::Links => Heatmap::links(cluster_state, &nodes),
            MapKind::Traffic => Heatmap::traffic(&nodes),
            MapKind::Time => Heatmap::time(&nodes),
            MapKind::Rounds => {
                let runs = runs_with_rounds(cluster_state);
                let run = runs.iter().find(|run| self.is_chosen(run));
                Heatmap::rounds(run.or(runs.first()), &nodes, self.part)
            }
        }
    }
}

impl View for HeatView {
    fn title(&self) -> &'static str {
        "Heat"
    }

    fn help(&self) -> &'static [&'static str] {
        &[
            "m the next map, p probe all pairs, h j k l move the cursor;",
            "for rounds, n the next run and v the next part of the time",
        ]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        match self.choice.kind {
            MapKind::Rounds => &[
                ("m", "map"),
                ("v", "part"),
                ("n", "next run"),
                ("hjkl", "cursor"),
                ("Enter", "node"),
                ("/", "filter"),
            ],
            _ => &[
                ("m", "map"),
                ("p", "probe"),
                ("hjkl", "cursor"),
                ("Enter", "node"),
                ("/", "filter"),
            ],
        }
    }

    fn can_filter(&self) -> bool {
        true
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, _: &ClusterState) {
        if by != 0 {
            self.move_cursor(by, 0, context);
        }
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        match subject {
            Subject::Heatmap(kind) => self.choice.kind = *kind,
            Subject::Rounds(run) => self.choice.show_rounds(run.clone()),
            Subject::Finding(finding) => match finding.kind {
                FindingKind::SlowCompute | FindingKind::RunSlowed | FindingKind::RunStalled => {
                    self.choice.show_rounds(finding.run.clone())
                }
                FindingKind::SlowLink => self.choice.kind = MapKind::Links,
                _ => return false,
            },
            _ => return false,
        }
        true
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Char('m') => self.choice.kind = next_variant(self.choice.kind),
            KeyCode::Char('v') => self.choice.part = next_variant(self.choice.part),
            KeyCode::Char('n') => {
                if let Some(cluster_state) = &context.cluster_state {
                    self.choice.next_run(cluster_state);
                }
            }
            KeyCode::Char('p') => {
                self.choice.kind = MapKind::Links;
                return Ok(Outcome::Send(context.plan(&Heat::probe_links())?));
            }
            KeyCode::Left | KeyCode::Char('h') => {
                self.move_cursor(0, -1, context);
            }
            KeyCode::Right | KeyCode::Char('l') => {
                self.move_cursor(0, 1, context);
            }
            KeyCode::Enter => {
                if let Some(node) = self.move_cursor(0, 0, context) {
                    return Ok(Outcome::Open(Subject::Node(Some(node))));
                }
            }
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
        let map = self.map(context, cluster_state);
        let inside = panel(frame, area, theme, &map.title);
        let one_line = Constraint::Length(1);
        let [kinds_area, body, legend_area, value_area] =
            Layout::vertical([one_line, Constraint::Fill(1), one_line, one_line]).areas(inside);
        let label = |kind: &MapKind| match *kind == map.kind {
            true => Span::raw(format!("[{kind:?}] ")).bold(),
            false => Span::styled(format!(" {kind:?}  "), theme.style(Tone::Faint)),
        };
        let kinds: Line = MapKind::value_variants().iter().map(label).collect();
        frame.render_widget(kinds, kinds_area);
        if map.cells.is_empty() {
            return paragraph(frame, body, theme, &map.why_empty("the key p"), Tone::Plain);
        }
        // One line is for the columns' names.
        self.map_size = (body.width.into(), body.height.saturating_sub(1).into());
        let canvas = Canvas::new(&map, theme, self.map_size);
        let (row, column) = self.cursor.position(map.kind, &canvas.grid);
        frame.render_widget(Paragraph::new(canvas.lines(Some((row, column)))), body);
        frame.render_widget(canvas.legend(), legend_area);
        let value = match canvas.grid.get((row, column)) {
            Some(cell) => map.describe(cell),
            None => {
                let (row_label, _) = &map.rows[canvas.grid.rows[row].start];
                let column_label = &map.columns[canvas.grid.columns[column].start];
                format!("{row_label}, {column_label}: nothing was measured")
            }
        };
        lines(frame, value_area, theme, &[(value, Tone::Busy)]);
    }
}

/// The runs in which some member has reported a round's timings.
fn runs_with_rounds(cluster_state: &ClusterState) -> Vec<Run<'_>> {
    let mut runs = cluster_state.runs();
    runs.retain(|run| {
        run.members
            .iter()
            .any(|member| member.timings().next().is_some())
    });
    runs
}

/// The next variant of an enum, wrapping round after the last.
fn next_variant<T: ValueEnum + PartialEq + Copy>(current: T) -> T {
    let all = T::value_variants();
    let index = all.iter().position(|variant| *variant == current);
    all[index.map_or(0, |index| (index + 1) % all.len())]
}
