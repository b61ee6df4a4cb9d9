//! The Log view: the timeline of all nodes above this console's own log, or one agent's log.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use tui_logger::TuiLoggerWidget;
use zwerm_core::cluster::Level;
use zwerm_proto::console::{LogLevel, LogLine};

use super::widgets::{Text, lines, panel, wrap_toned};
use crate::show;
use crate::ui::model::{Model, Tab};
use crate::ui::theme::Tone;
use crate::ui::timeline::Entry;

/// What is shown, the newest first, and each with its time. That is put into words only for the
/// few that are on screen.
fn entries(model: &Model) -> impl Iterator<Item = (i64, Text)> {
    let (is_timeline, own) = (model.tail.node.is_none(), model.arrangement_of(Tab::Log));
    let events = model
        .timeline
        .newest_first()
        .take_while(move |_| is_timeline);
    // A filter finds each observer, also those that the line has no room to name.
    let events = events.filter(|entry| {
        let observers = entry
            .observers
            .iter()
            .map(|node| (format!("{node}:"), Tone::Plain));
        !own.hides_rows() || own.admits(&Vec::from_iter(observers.chain([event(entry).1])))
    });
    let logged = model
        .tail
        .lines
        .iter()
        .rev()
        .take_while(move |_| !is_timeline);
    let logged = (logged.map(log_line))
        .filter(|(_, text)| !own.hides_rows() || own.admits(std::slice::from_ref(text)));
    events.map(event).chain(logged)
}

pub fn log_length(model: &Model) -> usize {
    entries(model).count()
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model) {
    let tail = &model.tail;
    let below = if area.height >= 14 && tail.node.is_none() {
        5
    } else {
        0
    };
    let [top, bottom] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(below)]).areas(area);
    let mut title = match &tail.node {
        None => "Events".to_owned(),
        Some(node) => format!("Log of {node}, down to {}", tail.level.as_str()),
    };
    if model.log_back > 0 {
        title += &format!(" ({} newer; End follows them)", model.log_back);
    }
    let inside = panel(frame, top, model.theme, &title);
    let last_line_first = |text| {
        wrap_toned([text], inside.width.into(), "           ")
            .into_iter()
            .rev()
    };
    let trouble = match &tail.trouble {
        _ if tail.node.is_none() => None,
        _ if model.playback.is_some() => Some("A recording has no agent's log.".to_owned()),
        trouble => trouble
            .as_ref()
            .map(|(cause, _)| format!("No more lines: {cause}.")),
    };
    let shown = entries(model)
        .skip(model.log_back)
        .map(|entry| timed(model, entry));
    let all = trouble
        .map(|text| (text, Tone::Bad))
        .into_iter()
        .chain(shown);
    newest_last(frame, inside, model, all.flat_map(last_line_first));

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
    let all = model
        .timeline
        .newest_first()
        .map(|own| timed(model, event(own)));
    newest_last(frame, area, model, all);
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

fn timed(model: &Model, (unix_ms, (text, tone)): (i64, Text)) -> Text {
    (
        format!("{} {text}", show::time(unix_ms, &model.zone, "%T")),
        tone,
    )
}

fn event(Entry { event, observers }: &Entry) -> (i64, Text) {
    let by = match observers.len() - 1 {
        0 => event.node.to_string(),
        others => format!("{}+{others}", event.node),
    };
    let (sign, tone) = match event.level {
        Level::Info if event.by.is_some() => ('>', Tone::Busy),
        Level::Info => (' ', Tone::Plain),
        Level::Warning => ('~', Tone::Warning),
        Level::Error => ('!', Tone::Bad),
    };
    (
        event.unix_ms,
        (format!("{sign} {by}: {}", event.text), tone),
    )
}

fn log_line(line: &LogLine) -> (i64, Text) {
    let (sign, tone) = match line.level {
        LogLevel::Debug => ('.', Tone::Faint),
        LogLevel::Info => (' ', Tone::Plain),
        LogLevel::Warning => ('~', Tone::Warning),
        LogLevel::Error => ('!', Tone::Bad),
    };
    (line.unix_ms, (format!("{sign} {}", line.text), tone))
}
