//! The Log view: the timeline of all nodes above this console's own log, or one agent's log.
//!
//! Start at `LogView::draw_log`.

mod agent_log;
#[cfg(test)]
mod tests;

use crossterm::event::KeyCode;
use jiff::tz::TimeZone;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use tui_logger::TuiLoggerWidget;
use zwerm_core::cluster::{Level, NodeName};
use zwerm_core::diagnosis::{ClusterState, FindingKind};
use zwerm_proto::console::{LogLevel, LogLine, ReplyPart};

use self::agent_log::AgentLog;
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::shared::Shared;
use crate::ui::timeline::TimelineEntry;
use crate::ui::view::{
    KeyHint, KeyResult, Outcome, Reply, StreamChange, Subject, View, ViewContext,
};
use crate::ui::widgets::{Text, lines, panel, plain, wrap_toned};

/// Lines after an entry's first start under its text, past the time and the sign.
const INDENT: &str = "           ";

#[derive(Default)]
pub struct LogView {
    agent_log: AgentLog,
    /// How many entries lie below the bottom of the screen. At 0, the view follows new entries.
    scrolled_back: usize,
    /// The number of entries before some are added, if the log is scrolled back.
    length_before: Option<usize>,
}

/// One event or one line of a log. Its time is formatted only if it is on screen.
struct LogRow {
    unix_ms: i64,
    text: Text,
}

impl LogView {
    /// Shows that node's log, or with no node the timeline.
    fn show(&mut self, node: Option<NodeName>) {
        self.agent_log.node = node;
        self.scrolled_back = 0;
    }

    /// The entries that the filter lets through, the newest first.
    fn entries<'a>(&'a self, context: &ViewContext<'a>) -> Box<dyn Iterator<Item = LogRow> + 'a> {
        let filter = context.filter;
        if self.agent_log.node.is_some() {
            let entries = self.agent_log.lines.iter().rev().map(log_entry);
            return Box::new(
                entries.filter(|entry| filter.admits(std::slice::from_ref(&entry.text))),
            );
        }
        // A filter matches any node that logged the event, even a node that the line has no room to
        // name.
        let is_shown = |entry: &&TimelineEntry| {
            let observers = entry.observers.iter().map(|node| plain(format!("{node}:")));
            !filter.hides_rows()
                || filter.admits(&Vec::from_iter(observers.chain([event_entry(entry).text])))
        };
        let events = context.shared.timeline.newest_first();
        Box::new(events.filter(is_shown).map(event_entry))
    }

    /// Counts the entries before some are added, for `keep_position`.
    fn note_length(&mut self, context: &ViewContext) {
        self.length_before = (self.scrolled_back > 0).then(|| self.entries(context).count());
    }

    /// Scrolls back by as many entries as were added since `note_length`, so that a log that is
    /// scrolled back stays on the same ones.
    fn keep_position(&mut self, context: &ViewContext) {
        if let Some(before) = self.length_before.take() {
            let after = self.entries(context).count();
            self.scrolled_back = (self.scrolled_back + after).saturating_sub(before);
        }
    }

    /// Draws the entries from the bottom up. Under the timeline goes this console's own log, if
    /// there is room.
    fn draw_log(&self, frame: &mut Frame, area: Rect, context: &ViewContext) {
        let log = &self.agent_log;
        let has_own_log = area.height >= 14 && log.node.is_none();
        let own_log_height = Constraint::Length(if has_own_log { 5 } else { 0 });
        let [top, bottom] = Layout::vertical([Constraint::Fill(1), own_log_height]).areas(area);
        let mut title = match &log.node {
            None => "Events".to_owned(),
            Some(node) => format!("Log of {node}, down to {}", log.level.as_str()),
        };
        if self.scrolled_back > 0 {
            title += &format!(" ({} newer; End follows them)", self.scrolled_back);
        }
        let inside = panel(frame, top, context.theme, &title);
        let problem = match &log.failure {
            _ if log.node.is_none() => None,
            _ if context.playback.is_some() => Some("A recording has no agent's log.".to_owned()),
            Some((cause, _)) => Some(format!("No more lines: {cause}.")),
            None => None,
        };
        let entries = self
            .entries(context)
            .skip(self.scrolled_back)
            .map(|entry| entry.with_time(&context.zone));
        let texts = problem
            .map(|text| (text, Tone::Bad))
            .into_iter()
            .chain(entries);
        let last_line_first = |text| {
            wrap_toned([text], inside.width.into(), INDENT)
                .into_iter()
                .rev()
        };
        draw_upwards(
            frame,
            inside,
            context.theme,
            texts.flat_map(last_line_first),
        );
        draw_own_log(frame, bottom, context.theme);
    }
}

impl View for LogView {
    fn title(&self) -> &'static str {
        "Log"
    }

    fn help(&self) -> &'static [&'static str] {
        &["n the next agent's log, l its level"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("n", "next log"),
            ("l", "level"),
            ("/", "filter"),
            ("f", "faults"),
            ("j/k", "scroll"),
        ]
    }

    fn can_filter(&self) -> bool {
        true
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, _: &ClusterState) {
        if by != 0 || self.scrolled_back > 0 {
            let oldest = self.entries(context).count().saturating_sub(1);
            self.scrolled_back = self.scrolled_back.saturating_add_signed(-by).min(oldest);
        }
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        match subject {
            Subject::Log(node) => {
                self.show(node.clone());
                true
            }
            Subject::Finding(finding) => matches!(
                finding.kind,
                FindingKind::RunVanished | FindingKind::TrainerGone
            ),
            _ => false,
        }
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Char('n') => {
                // After the last node's log comes the timeline again.
                let nodes = context.cluster_state.iter().flat_map(ClusterState::live);
                let next = nodes
                    .map(|node| &node.name)
                    .find(|name| Some(*name) > self.agent_log.node.as_ref());
                self.show(next.cloned());
            }
            KeyCode::Char('l') => {
                self.agent_log.next_level();
                self.scrolled_back = 0;
            }
            KeyCode::Esc if !context.filter.hides_rows() => {
                self.agent_log.node = None;
                return Ok(Outcome::Back);
            }
            _ => return Ok(Outcome::Ignored),
        }
        Ok(Outcome::Handled)
    }

    fn poll_stream(&mut self, is_shown: bool, context: &ViewContext) -> Option<StreamChange> {
        self.agent_log.poll_stream(is_shown, context)
    }

    fn on_reply(&mut self, reply: Reply, context: &ViewContext) {
        match reply {
            Ok(Some(ReplyPart::Log { lines, skipped })) => {
                self.agent_log.clear_if_reopened();
                self.note_length(context);
                self.agent_log.add(lines, skipped);
                self.keep_position(context);
                self.agent_log.trim();
            }
            Ok(_) => {}
            Err(failure) => self.agent_log.failure = Some((failure.message, context.now)),
        }
    }

    fn before_events(&mut self, context: &ViewContext) {
        self.note_length(context);
    }

    fn after_events(&mut self, context: &ViewContext) {
        self.keep_position(context);
    }

    fn draw(&mut self, frame: &mut Frame, area: Rect, context: &ViewContext, _: &ClusterState) {
        self.draw_log(frame, area, context);
    }

    /// This console's own log may say why there is no connection.
    fn draw_unconnected(&mut self, frame: &mut Frame, area: Rect, context: &ViewContext) {
        self.draw_log(frame, area, context);
    }
}

/// For the Overview: the newest events, one line each.
pub fn draw_latest_events(frame: &mut Frame, area: Rect, shared: &Shared) {
    let entries = shared.timeline.newest_first().map(event_entry);
    let texts = entries.map(|entry| entry.with_time(&shared.zone));
    draw_upwards(frame, area, shared.theme, texts);
}

/// Draws as many lines as fit, with the first of `texts` at the bottom.
fn draw_upwards(frame: &mut Frame, area: Rect, theme: Theme, texts: impl Iterator<Item = Text>) {
    let mut texts: Vec<_> = texts.take(area.height.into()).collect();
    texts.reverse();
    lines(frame, area, theme, &texts);
}

fn draw_own_log(frame: &mut Frame, area: Rect, theme: Theme) {
    let inside = panel(frame, area, theme, "This console");
    let widget = TuiLoggerWidget::default()
        .output_timestamp(Some("%H:%M:%S".to_owned()))
        .output_separator(' ')
        .output_level(None)
        .output_target(false)
        .output_file(false)
        .output_line(false)
        .style_error(theme.style(Tone::Bad));
    if inside.width >= 20 {
        frame.render_widget(widget, inside);
    }
}

impl LogRow {
    fn with_time(self, zone: &TimeZone) -> Text {
        let (text, tone) = self.text;
        let time = show::time(self.unix_ms, zone, "%T");
        (format!("{time} {text}"), tone)
    }
}

fn event_entry(TimelineEntry { event, observers }: &TimelineEntry) -> LogRow {
    let nodes = match observers.len() - 1 {
        0 => event.node.to_string(),
        others => format!("{}+{others}", event.node),
    };
    let (sign, tone) = match event.level {
        Level::Info if event.by.is_some() => ('>', Tone::Busy),
        Level::Info => (' ', Tone::Plain),
        Level::Warning => ('~', Tone::Warning),
        Level::Error => ('!', Tone::Bad),
    };
    LogRow {
        unix_ms: event.unix_ms,
        text: (format!("{sign} {nodes}: {}", event.text), tone),
    }
}

fn log_entry(line: &LogLine) -> LogRow {
    let (sign, tone) = match line.level {
        LogLevel::Debug => ('.', Tone::Faint),
        LogLevel::Info => (' ', Tone::Plain),
        LogLevel::Warning => ('~', Tone::Warning),
        LogLevel::Error => ('!', Tone::Bad),
    };
    LogRow {
        unix_ms: line.unix_ms,
        text: (format!("{sign} {}", line.text), tone),
    }
}
