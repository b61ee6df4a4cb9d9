//! Servers by blocks. The denser a cell, the more tokens a second it can pass.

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
use crate::ui::theme::{Theme, Tone};
use crate::ui::views::widgets::fit;

const WIDEST_LABEL: usize = 16;
/// The columns on the right: the throughput, the present rate, the cache, and the state.
const FIGURES: usize = 30;

struct Map {
    theme: Theme,
    label: usize,
    width: usize,
    /// The blocks of each cell.
    cells: Vec<Blocks>,
    highest: f64,
}

pub fn draw(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    model: &ServedModel,
    selected: Option<&ServerId>,
) {
    let (servers, capacities) = (&model.servers, model.capacities());
    let label = servers
        .iter()
        .map(|s| s.label().width())
        .fold(5, usize::max)
        .min(WIDEST_LABEL);
    let (blocks, width) = (
        capacities.len(),
        usize::from(area.width).saturating_sub(label + FIGURES + 2),
    );
    let count = if blocks <= width {
        width - width % blocks.max(1)
    } else {
        width
    };
    let cell = |at: usize| Blocks {
        start: at * blocks / count,
        end: ((at + 1) * blocks / count).max(at * blocks / count + 1),
    };
    let map = Map {
        theme,
        label,
        width,
        cells: (0..count).filter(|_| blocks > 0).map(cell).collect(),
        highest: capacities.iter().copied().fold(0.0, f64::max),
    };
    let chosen = servers
        .iter()
        .position(|server| Some(&server.id) == selected);
    let height = usize::from(area.height).saturating_sub(5).max(1);
    let first = (chosen.unwrap_or(0) + 1).saturating_sub(height);
    let mut lines = vec![map.axis()];
    let shown = servers.iter().enumerate().skip(first).take(height);
    lines.extend(shown.map(|(index, server)| map.server(server, Some(index) == chosen)));
    lines.extend(map.totals(&capacities));
    let tone = if model.is_complete() {
        Tone::Good
    } else {
        Tone::Bad
    };
    let about = chosen.map_or(String::new(), |index| about(&servers[index]));
    for (text, tone) in [(show::model_state(model), tone), (about, Tone::Plain)] {
        lines.push(Line::styled(
            fit(&text, area.width.into(), theme),
            theme.style(tone),
        ));
    }
    frame.render_widget(Paragraph::new(lines), area);
    let part = format!(
        " {} to {} of {} ",
        first + 1,
        servers.len().min(first + height),
        servers.len()
    );
    let legend = format!(
        " {} faster  + loads  ~ leaves  ^ bottleneck  X hole ",
        theme.shades().concat()
    );
    // On the frame's lower edge.
    let edge = Rect {
        y: area.bottom(),
        height: 1,
        ..area
    }
    .intersection(frame.area());
    frame.render_widget(Line::raw(legend), edge);
    if servers.len() > height {
        frame.render_widget(Line::raw(part).right_aligned(), edge);
    }
}

fn about(server: &Server) -> String {
    let (label, place) = (server.label(), show::or_dash(server.target));
    match server.state {
        ServerState::Online => {
            let cache = [server.cache_used, server.cache_total]
                .map(show::size)
                .join(" of ");
            format!(
                "{label} has {place} in {}, cache {cache}: {}",
                server.dtype(),
                server.reason
            )
        }
        _ => format!("{label} is {}", server.describe()),
    }
}

impl Map {
    fn line(
        &self,
        label: &str,
        cells: impl Iterator<Item = (&'static str, Tone)>,
        right: (String, Tone),
    ) -> Line<'static> {
        let label = fit(label, self.label, self.theme);
        let padding = " ".repeat(self.label + 1 - label.width());
        let mut spans = vec![Span::raw(label), Span::raw(padding)];
        spans.extend(cells.map(|(sign, tone)| Span::styled(sign, self.theme.style(tone))));
        spans.push(Span::raw(" ".repeat(self.width + 1 - self.cells.len())));
        spans.push(Span::styled(right.0, self.theme.style(right.1)));
        Line::from(spans)
    }

    /// The numbers of some blocks, each above its first cell.
    fn axis(&self) -> Line<'static> {
        let per_block =
            self.cells.len() as f64 / self.cells.last().map_or(1, |cell| cell.end) as f64;
        let step = [1, 2, 5, 10, 20, 50, 100]
            .into_iter()
            .find(|&step| step as f64 * per_block >= 5.0);
        let (mut axis, mut next) = (String::new(), 0);
        for (at, cell) in self.cells.iter().enumerate() {
            if cell.has(next) && axis.len() <= at && at + next.to_string().len() <= self.width {
                axis = format!("{axis:at$}{next}");
                next += step.unwrap_or(200);
            }
        }
        let (label, width) = (self.label, self.width);
        let text = format!(
            "{:label$} {axis:width$} {:>6} {:>5} CACHE STATE",
            "BLOCK", "TOK/S", "NOW"
        );
        Line::styled(text, self.theme.style(Tone::Faint))
    }

    fn shade(&self, capacity: f64) -> &'static str {
        let shades = self.theme.shades();
        let level = (capacity / self.highest * shades.len() as f64).ceil() as usize;
        shades[level.clamp(1, shades.len()) - 1]
    }

    fn server(&self, server: &Server, is_chosen: bool) -> Line<'static> {
        let cell = |cell: &Blocks| {
            let has = |span: Option<Blocks>| span.is_some_and(|span| span.overlap(*cell).is_some());
            match (has(server.span) || has(server.former), has(server.target)) {
                (false, false) => (if self.theme.unicode { "·" } else { "." }, Tone::Faint),
                _ if server.state == ServerState::Draining => ("~", Tone::Warning),
                _ if !server.state.counts() => ("-", Tone::Bad),
                (false, true) => ("+", Tone::Warning),
                (true, false) => ("~", Tone::Warning),
                (true, true) => (self.shade(server.throughput()), Tone::Busy),
            }
        };
        let known = |text: String| {
            if server.state.serves() {
                text
            } else {
                "-".to_owned()
            }
        };
        let share = (100.0 * server.cache_used as f64 / server.cache_total.max(1) as f64)
            .ceil()
            .min(100.0);
        let [most, now, cache] = [
            show::figure(server.throughput()),
            show::figure(server.rate),
            format!("{share}%"),
        ]
        .map(known);
        let tone = match server.state {
            ServerState::Online => Tone::Plain,
            state if state.counts() || state == ServerState::Draining => Tone::Warning,
            _ => Tone::Bad,
        };
        let figures = format!("{most:>6} {now:>5.5} {cache:>5} {}", server.state.as_str());
        let mut line = self.line(
            &server.label(),
            self.cells.iter().map(cell),
            (figures, tone),
        );
        if is_chosen {
            line.spans[0] = line.spans[0].clone().reversed();
        }
        line
    }

    /// A cell of several blocks shows the weakest.
    fn totals(&self, capacities: &[f64]) -> [Line<'static>; 2] {
        let least = |blocks: &[f64]| blocks.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let (weakest, cells) = (least(capacities), || {
            self.cells.iter().map(|c| least(&capacities[c.range()]))
        });
        let total = |capacity: f64| match capacity > 0.0 {
            true => (self.shade(capacity), Tone::Good),
            false => ("X", Tone::Bad),
        };
        let mark = |capacity: f64| (if capacity <= weakest { "^" } else { " " }, Tone::Warning);
        [
            self.line(
                "total",
                cells().map(total),
                (format!("{:>6}", show::figure(weakest)), Tone::Plain),
            ),
            self.line("", cells().map(mark), (String::new(), Tone::Plain)),
        ]
    }
}
