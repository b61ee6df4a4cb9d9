//! The Log view: the events of every node, and below them this console's own log.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use tui_logger::TuiLoggerWidget;
use zwerm_core::cluster::{Event, Level};

use super::widgets::{Text, lines, panel, wrap};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::Tone;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model) {
    let below = if area.height >= 14 { 6 } else { 0 };
    let [top, bottom] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(below)]).areas(area);
    let title = match model.log_back {
        0 => "Events".to_owned(),
        back => format!("Events ({back} newer; End follows them)"),
    };
    let inside = panel(frame, top, model.theme, &title);
    let width = usize::from(inside.width);
    let wrapped = |event| {
        let (text, tone) = line(model, event);
        wrap(&text, width, "           ")
            .into_iter()
            .rev()
            .map(move |line| (line, tone))
    };
    newest_last(
        frame,
        inside,
        model,
        model
            .events
            .iter()
            .rev()
            .skip(model.log_back)
            .flat_map(wrapped),
    );

    let inside = panel(frame, bottom, model.theme, "This console");
    let own = TuiLoggerWidget::default()
        .output_timestamp(Some("%H:%M:%S".to_owned()))
        .output_separator(' ')
        .output_level(None)
        .output_target(false)
        .output_file(false)
        .output_line(false)
        .style_error(model.theme.style(Tone::Bad));
    if inside.width >= 20 {
        frame.render_widget(own, inside);
    }
}

/// The newest events, one line each.
pub fn latest(frame: &mut Frame, area: Rect, model: &Model) {
    newest_last(
        frame,
        area,
        model,
        model.events.iter().rev().map(|event| line(model, event)),
    );
}

fn newest_last(
    frame: &mut Frame,
    area: Rect,
    model: &Model,
    newest_first: impl Iterator<Item = Text>,
) {
    let mut texts: Vec<_> = newest_first.take(area.height.into()).collect();
    texts.reverse();
    lines(frame, area, model.theme, &texts);
}

fn line(model: &Model, event: &Event) -> Text {
    let (sign, tone) = match event.level {
        Level::Info => (' ', Tone::Plain),
        Level::Warning => ('~', Tone::Warning),
        Level::Error => ('!', Tone::Bad),
    };
    (
        format!(
            "{} {sign} {}: {}",
            show::event_time(event, &model.zone, "%T"),
            event.node,
            event.text
        ),
        tone,
    )
}
