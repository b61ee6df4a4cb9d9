//! A map of a model's servers (rows) by its transformer blocks (columns). The denser a cell, the
//! more tokens a second can pass that block.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use unicode_width::UnicodeWidthStr;
use zwerm_core::cluster::ServerId;
use zwerm_core::diagnosis::ServedModel;
use zwerm_core::serving::{Blocks, Server, ServerState};

use crate::show;
use crate::theme::{Theme, Tone, fit};
use crate::ui::widgets::{Text, lower_edge, plain};

const MAX_LABEL_WIDTH: usize = 16;
/// The width of the columns on the right: the throughput, the present rate, the cache and the
/// state.
const FIGURES_WIDTH: usize = 30;
/// The lines besides the servers' rows: the axis, two lines of totals, and two of text.
const OTHER_LINES: usize = 5;

/// Draws the axis, a row for each server that fits, the totals, and a line about the `selected`
/// server.
pub fn draw(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    model: &ServedModel,
    selected: Option<&ServerId>,
) {
    let servers = &model.servers;
    let map = BlockMap::new(model, area.width.into(), theme);
    let selected = servers
        .iter()
        .position(|server| Some(&server.id) == selected);
    let room = usize::from(area.height).saturating_sub(OTHER_LINES).max(1);
    let first = (selected.unwrap_or(0) + 1).saturating_sub(room);
    let shown = first..servers.len().min(first + room);
    let mut lines = vec![map.axis()];
    for index in shown.clone() {
        lines.push(map.server_line(&servers[index], Some(index) == selected));
    }
    lines.extend(map.total_lines());
    let tone = match model.is_complete() {
        true => Tone::Good,
        false => Tone::Bad,
    };
    let about_selected = selected.map_or(String::new(), |index| describe(&servers[index]));
    for (text, tone) in [(show::model_state(model), tone), plain(about_selected)] {
        let text = fit(&text, area.width.into(), theme);
        lines.push(Line::styled(text, theme.style(tone)));
    }
    frame.render_widget(Paragraph::new(lines), area);
    let edge = lower_edge(frame, area);
    let shades = theme.shades().concat();
    let legend = format!(" {shades} faster  + loads  ~ leaves  ^ bottleneck  X hole ");
    frame.render_widget(Line::raw(legend), edge);
    if servers.len() > room {
        let note = format!(" {} to {} of {} ", first + 1, shown.end, servers.len());
        frame.render_widget(Line::raw(note).right_aligned(), edge);
    }
}

fn describe(server: &Server) -> String {
    match server.state {
        ServerState::Online => format!(
            "{} has {} in {}, cache {}: {}",
            server.label(),
            show::or_dash(server.target),
            server.dtype(),
            show::cache_use(server),
            server.reason
        ),
        _ => format!("{} is {}", server.label(), server.describe()),
    }
}

/// The map's layout. Widths are in characters, and a cell is one character.
struct BlockMap {
    theme: Theme,
    label_width: usize,
    /// The room for the cells. They may leave some of it empty.
    cells_width: usize,
    /// The blocks that each cell stands for. A small model has several cells for each block.
    cells: Vec<Blocks>,
    /// For each block, the tokens a second that all its servers together can pass.
    capacities: Vec<f64>,
    highest_capacity: f64,
}

impl BlockMap {
    fn new(model: &ServedModel, width: usize, theme: Theme) -> Self {
        let label_width = model
            .servers
            .iter()
            .map(|server| server.label().width())
            .fold("total".len(), usize::max)
            .min(MAX_LABEL_WIDTH);
        let cells_width = width.saturating_sub(label_width + FIGURES_WIDTH + 2);
        let capacities = model.capacities();
        let blocks = capacities.len();
        let cell_count = match blocks {
            0 => 0,
            _ if blocks <= cells_width => cells_width - cells_width % blocks,
            _ => cells_width,
        };
        let cell = |index: usize| {
            let start = index * blocks / cell_count;
            let end = ((index + 1) * blocks / cell_count).max(start + 1);
            Blocks { start, end }
        };
        Self {
            theme,
            label_width,
            cells_width,
            cells: (0..cell_count).map(cell).collect(),
            highest_capacity: capacities.iter().copied().fold(0.0, f64::max),
            capacities,
        }
    }

    /// The numbers of some blocks, each above its first cell, and the headings of the figures.
    fn axis(&self) -> Line<'static> {
        let Self {
            label_width,
            cells_width,
            ..
        } = *self;
        let blocks = self.cells.last().map_or(1, |cell| cell.end);
        let cells_a_block = self.cells.len() as f64 / blocks as f64;
        let step = [1, 2, 5, 10, 20, 50, 100]
            .into_iter()
            .find(|&step| step as f64 * cells_a_block >= 5.0)
            .unwrap_or(200);
        let mut axis = String::new();
        let mut next_block = 0;
        for (column, cell) in self.cells.iter().enumerate() {
            let has_room =
                axis.len() <= column && column + next_block.to_string().len() <= cells_width;
            if cell.has(next_block) && has_room {
                axis = format!("{axis:column$}{next_block}");
                next_block += step;
            }
        }
        let text = format!(
            "{:label_width$} {axis:cells_width$} {:>6} {:>5} CACHE STATE",
            "BLOCK", "TOK/S", "NOW"
        );
        Line::styled(text, self.theme.style(Tone::Faint))
    }

    /// One server's row: which blocks it holds, is loading or is leaving, and then its figures.
    fn server_line(&self, server: &Server, is_selected: bool) -> Line<'static> {
        let cell = |cell: &Blocks| {
            let overlaps =
                |span: Option<Blocks>| span.is_some_and(|span| span.overlap(*cell).is_some());
            let holds = overlaps(server.span) || overlaps(server.former);
            let will_hold = overlaps(server.target);
            match (holds, will_hold) {
                (false, false) => (self.theme.dot(), Tone::Faint),
                _ if server.state == ServerState::Draining => ("~", Tone::Warning),
                _ if !server.state.serves_now_or_soon() => ("-", Tone::Bad),
                (false, true) => ("+", Tone::Warning),
                (true, false) => ("~", Tone::Warning),
                (true, true) => (self.shade(server.throughput()), Tone::Busy),
            }
        };
        let cache_percent = (100.0 * server.cache_used as f64 / server.cache_total.max(1) as f64)
            .ceil()
            .min(100.0);
        let [throughput, rate, cache] = [
            show::figure(server.throughput()),
            show::figure(server.rate),
            format!("{cache_percent}%"),
        ]
        .map(|text| show::or_dash(server.state.serves().then_some(text)));
        let state = server.state.as_str();
        let figures = format!("{throughput:>6} {rate:>5.5} {cache:>5} {state}");
        let tone = match server.state {
            ServerState::Online => Tone::Plain,
            state if state.serves_now_or_soon() || state == ServerState::Draining => Tone::Warning,
            _ => Tone::Bad,
        };
        let mut line = self.line(
            &server.label(),
            self.cells.iter().map(cell),
            (figures, tone),
        );
        if is_selected {
            line.spans[0] = line.spans[0].clone().reversed();
        }
        line
    }

    /// The capacity of all servers together, and a line that marks the bottleneck. A cell of
    /// several blocks shows the weakest.
    fn total_lines(&self) -> [Line<'static>; 2] {
        let weakest =
            |capacities: &[f64]| capacities.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let bottleneck = weakest(&self.capacities);
        let by_cell = self
            .cells
            .iter()
            .map(|cell| weakest(&self.capacities[cell.range()]));
        let totals = by_cell.clone().map(|capacity| match capacity > 0.0 {
            true => (self.shade(capacity), Tone::Good),
            false => ("X", Tone::Bad),
        });
        let marks = by_cell.map(|capacity| match capacity <= bottleneck {
            true => ("^", Tone::Warning),
            false => (" ", Tone::Warning),
        });
        let figure = plain(format!("{:>6}", show::figure(bottleneck)));
        [
            self.line("total", totals, figure),
            self.line("", marks, plain("")),
        ]
    }

    fn line(
        &self,
        label: &str,
        cells: impl Iterator<Item = (&'static str, Tone)>,
        (figures, figures_tone): Text,
    ) -> Line<'static> {
        let label = fit(label, self.label_width, self.theme);
        let padding = " ".repeat(self.label_width + 1 - label.width());
        let mut spans = vec![Span::raw(label), Span::raw(padding)];
        spans.extend(cells.map(|(sign, tone)| Span::styled(sign, self.theme.style(tone))));
        let unused = self.cells_width - self.cells.len();
        spans.push(Span::raw(" ".repeat(unused + 1)));
        spans.push(Span::styled(figures, self.theme.style(figures_tone)));
        Line::from(spans)
    }

    fn shade(&self, capacity: f64) -> &'static str {
        let shades = self.theme.shades();
        let level = (capacity / self.highest_capacity * shades.len() as f64).ceil() as usize;
        shades[level.clamp(1, shades.len()) - 1]
    }
}
