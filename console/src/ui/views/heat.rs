//! The Heat view: one heatmap, with its legend and what its cursor is on.

use clap::ValueEnum;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use zwerm_core::diagnosis::ClusterState;

use super::widgets::{lines, panel, prose};
use crate::heat::{Canvas, Kind};
use crate::ui::lens;
use crate::ui::model::Model;
use crate::ui::theme::Tone;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (map, theme) = (lens::map(model, cluster_state), model.theme);
    let inside = panel(frame, area, theme, &map.title);
    let line = Constraint::Length(1);
    let [choice, body, legend, reading] =
        Layout::vertical([line, Constraint::Fill(1), line, line]).areas(inside);
    let label = |kind: &Kind| match *kind == map.kind {
        true => Span::raw(format!("[{kind:?}] ")).bold(),
        false => Span::styled(format!(" {kind:?}  "), theme.style(Tone::Faint)),
    };
    frame.render_widget(
        Kind::value_variants().iter().map(label).collect::<Line>(),
        choice,
    );
    if map.cells.is_empty() {
        return prose(
            frame,
            body,
            theme,
            &[(map.excuse("the key p"), Tone::Plain)],
        );
    }
    let room = (
        body.width.into(),
        usize::from(body.height).saturating_sub(1),
    );
    model.lens.room.set(room);
    let canvas = Canvas::new(&map, theme, room);
    let place = model.lens.place(&canvas);
    frame.render_widget(Paragraph::new(canvas.lines(Some(place))), body);
    frame.render_widget(canvas.legend(), legend);
    let text = match canvas.grid.get(place) {
        Some(cell) => map.describe(cell),
        None => {
            let (row, column) = (&canvas.grid.rows[place.0], &canvas.grid.columns[place.1]);
            let (row, column) = (&map.rows[row.start].0, &map.columns[column.start]);
            format!("{row}, {column}: nothing was measured")
        }
    };
    lines(frame, reading, theme, &[(text, Tone::Busy)]);
}
