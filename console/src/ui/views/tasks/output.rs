//! The output of the selected task: follows it, and draws its last lines.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::Rect;
use zwerm_core::cluster::{Duration, sanitize, show_size};
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::task::{LogLines, LogStart, TaskAction};

use super::Key;
use crate::client::StreamRequest;
use crate::operation::{AgentRequest, Planner};
use crate::theme::{Theme, Tone};
use crate::ui::shared::Shared;
use crate::ui::view::StreamChange;
use crate::ui::widgets::{Text, edge_note, lines, paragraph, wrap_toned};

/// Beyond this many lines, the oldest are dropped.
const MAX_LINES: usize = 2_000;
/// A stream that has ended is opened again after this long, since the task may be restarted.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Output {
    following: Option<Key>,
    lines: VecDeque<Text>,
    /// Where the next stream starts, once there has been one.
    next: Option<u64>,
    /// How many lines lie below those that are shown.
    hidden_below: usize,
    ended_at: Option<Duration>,
    failure: Option<String>,
}

impl Output {
    /// Opens the stream when the selection has changed, or a retry is due.
    pub fn poll_stream(&mut self, wanted: Option<&Key>, shared: &Shared) -> Option<StreamChange> {
        if wanted != self.following.as_ref() {
            *self = Self {
                following: wanted.cloned(),
                ..Self::default()
            };
        } else if shared.is_snapshot || self.ended_at.is_none_or(|at| shared.now - at < RETRY_PAUSE)
        {
            return None;
        }
        self.ended_at = None;
        match wanted.map(|key| self.request(key, shared)) {
            Some(Ok(request)) => return Some(StreamChange::Open(request.into())),
            Some(Err(failure)) => self.end(Some(failure.message), shared.now),
            None => {}
        }
        Some(StreamChange::Close)
    }

    pub fn add(&mut self, read: LogLines) {
        let before = self.lines.len();
        if read.skipped > 0 {
            self.lines.push_back((
                format!("({} came too fast)", show_size(read.skipped)),
                Tone::Warning,
            ));
        }
        for line in &read.lines[read.lines.len().saturating_sub(MAX_LINES)..] {
            let tone = if line.starts_with("zwerm: ") {
                Tone::Warning
            } else {
                Tone::Plain
            };
            self.lines.push_back((sanitize(line), tone));
        }
        // A reader who has scrolled up keeps their place.
        if self.hidden_below > 0 {
            self.hidden_below += self.lines.len() - before;
        }
        self.lines
            .drain(..self.lines.len().saturating_sub(MAX_LINES));
        self.next = Some(read.next);
        self.failure = None;
    }

    pub fn end(&mut self, failure: Option<String>, now: Duration) {
        self.ended_at = Some(now);
        self.failure = failure;
    }

    /// Scrolls towards the newest line, or if negative towards the oldest.
    pub fn scroll(&mut self, by: isize) {
        self.hidden_below = self.hidden_below.saturating_add_signed(-by);
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, theme: Theme) {
        let failure = self
            .failure
            .as_ref()
            .map(|text| (format!("Its output cannot be read: {text}."), Tone::Warning));
        if self.lines.is_empty() {
            let (text, tone) =
                failure.unwrap_or(("It has printed nothing.".to_owned(), Tone::Faint));
            return paragraph(frame, area, theme, &text, tone);
        }
        let room = usize::from(area.height);
        self.hidden_below = self
            .hidden_below
            .min(self.lines.len().saturating_sub(room / 2 + 1));
        let end = self.lines.len() - self.hidden_below;
        let start = end.saturating_sub(room);
        let texts = self.lines.range(start..end).cloned().chain(failure);
        let wrapped = wrap_toned(texts, area.width.into(), "  ");
        lines(
            frame,
            area,
            theme,
            &wrapped[wrapped.len().saturating_sub(room)..],
        );
        if self.hidden_below > 0 {
            edge_note(frame, area, start..end, self.lines.len());
        }
    }

    fn request(&self, (name, node): &Key, shared: &Shared) -> Result<StreamRequest, Failure> {
        let cluster_state = shared.live_cluster_state()?;
        let action = TaskAction::Logs {
            name: name.clone(),
            start: self
                .next
                .map_or(LogStart::LastLines(MAX_LINES / 4), LogStart::Offset),
            follow: !shared.is_snapshot,
        };
        let request = AgentRequest {
            target: Planner::for_query(cluster_state, shared.permission)?.target(node)?,
            action: Action::Task { action },
        };
        Ok(StreamRequest::command(cluster_state, request))
    }
}
