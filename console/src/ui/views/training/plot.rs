//! Plots a run's loss or its samples a second over time.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::widgets::Sparkline;
use zwerm_core::diagnosis::{ClusterState, Run};
use zwerm_core::training::ChartPoint;

use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::widgets::{lines, panel, paragraph};

const AXIS_WIDTH: u16 = 7;

#[derive(Clone, Copy)]
pub enum Metric {
    Loss,
    /// Samples a second.
    Rate,
}

impl Metric {
    /// Such as `loss 2.55`.
    pub fn latest(self, run: &Run) -> String {
        let (loss, rate) = run.pace();
        let (name, value) = match self {
            Self::Loss => ("loss", loss),
            Self::Rate => ("samples/s", rate),
        };
        format!("{name} {}", show::or_dash(value.map(show::figure)))
    }

    fn of(self, sample: &ChartPoint) -> Option<f64> {
        match self {
            Self::Loss => sample.loss,
            Self::Rate => Some(sample.rate),
        }
    }
}

/// A panel with the plot and its axis.
pub fn draw_chart(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    cluster_state: &ClusterState,
    run: &Run,
    metric: Metric,
) {
    let history = cluster_state.history(run.name, area.width.saturating_sub(4 + AXIS_WIDTH).into());
    let mut title = format!("Run {}: {}", run.name, metric.latest(run));
    if let Some(oldest) = history.first() {
        title += &format!(", over the last {}", oldest.ago);
    }
    let inside = panel(frame, area, theme, &title);
    let [axis, room] =
        Layout::horizontal([Constraint::Length(AXIS_WIDTH), Constraint::Fill(1)]).areas(inside);
    let Some((low, high)) = draw_columns(frame, room, theme, &history, metric) else {
        let text = match metric {
            Metric::Loss => "No loss has been reported. Pass one to step(loss=...).",
            Metric::Rate => "No step has been reported yet.",
        };
        return paragraph(frame, inside, theme, text, Tone::Faint);
    };
    for (value, row) in [(low, axis.rows().next_back()), (high, axis.rows().next())] {
        let label = (format!("{:6}", show::figure(value)), Tone::Faint);
        lines(frame, row.unwrap_or_default(), theme, &[label]);
    }
}

/// Draws a column for each sample. Returns the values at the bottom and the top, if there are any.
/// A rate is drawn from 0, and a loss from its lowest value, so that a small fall can be seen.
pub fn draw_columns(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    history: &[ChartPoint],
    metric: Metric,
) -> Option<(f64, f64)> {
    let values = || history.iter().map(|sample| metric.of(sample));
    let high = values().flatten().reduce(f64::max)?;
    let (low, tone) = match metric {
        Metric::Loss => (values().flatten().fold(high, f64::min), Tone::Busy),
        Metric::Rate => (0.0, Tone::Good),
    };
    let eighths = 8 * u64::from(area.height);
    let height = |value: f64| {
        let fraction = (value - low) / (high - low).max(f64::MIN_POSITIVE);
        let min_height = u64::from(value != 0.0 || matches!(metric, Metric::Loss));
        ((fraction * eighths as f64).round() as u64).max(min_height)
    };
    let columns: Vec<_> = values().map(|value| value.map_or(0, height)).collect();
    let sparkline = Sparkline::default().data(columns).max(eighths);
    frame.render_widget(
        sparkline.bar_set(theme.levels()).style(theme.style(tone)),
        area,
    );
    Some((low, high))
}
