//! Follows one agent's log for the Log view, and opens the stream again if it fails.

use std::collections::VecDeque;

use zwerm_core::cluster::{Duration, NodeName, count};
use zwerm_proto::console::{LogLevel, LogLine, Request};

use crate::client::StreamRequest;
use crate::operation::live_node_id;
use crate::ui::shared::Shared;
use crate::ui::view::StreamChange;

/// Beyond this many lines, `trim` drops the oldest.
const MAX_LINES: usize = 2_000;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// The recent lines of one agent's log, and the state of the stream that brings them.
pub struct AgentLog {
    /// The agent whose log is wanted, if any.
    pub node: Option<NodeName>,
    /// The least severe level that is wanted.
    pub level: LogLevel,
    pub lines: VecDeque<LogLine>,
    /// Why the stream has ended, and when.
    pub failure: Option<(String, Duration)>,
    /// What the present stream was opened for.
    following: Option<(NodeName, LogLevel)>,
    /// A new stream starts with the recent lines again, so its first lines must replace `lines`.
    is_reopened: bool,
}

impl Default for AgentLog {
    fn default() -> Self {
        Self {
            node: None,
            level: LogLevel::Info,
            lines: VecDeque::new(),
            failure: None,
            following: None,
            is_reopened: false,
        }
    }
}

impl AgentLog {
    /// Goes to the next more verbose level, and after the last to errors only.
    pub fn next_level(&mut self) {
        let more_verbose = LogLevel::ALL.into_iter().find(|level| *level > self.level);
        self.level = more_verbose.unwrap_or(LogLevel::Error);
    }

    /// Says whether to open or close the stream: when the node or the level has changed, or a retry
    /// is due. The log is followed only while the view is shown.
    pub fn poll_stream(&mut self, is_shown: bool, shared: &Shared) -> Option<StreamChange> {
        let wanted = self
            .node
            .clone()
            .filter(|_| is_shown)
            .map(|node| (node, self.level));
        let is_retry_due = self
            .failure
            .as_ref()
            .is_some_and(|(_, at)| shared.now - *at >= RETRY_PAUSE);
        if wanted != self.following {
            self.following = wanted.clone();
            self.failure = None;
            self.lines.clear();
        } else if !is_retry_due {
            return None;
        }
        let (Some((node, level)), Some(cluster_state)) = (wanted, &shared.cluster_state) else {
            return Some(StreamChange::Close);
        };
        if let Err(failure) = live_node_id(cluster_state, &node) {
            self.failure = Some((failure.message, shared.now));
            return Some(StreamChange::Close);
        }
        self.is_reopened = true;
        self.failure = None;
        let logs = Request::Logs {
            node: node.clone(),
            level,
            follow: true,
        };
        let request = StreamRequest::unsigned(cluster_state, &node, logs);
        Some(StreamChange::Open(request.into()))
    }

    /// Drops the held lines if a new stream is about to repeat them. Call it when lines arrive,
    /// before `add`.
    pub fn clear_if_reopened(&mut self) {
        if self.is_reopened {
            self.lines.clear();
            self.is_reopened = false;
        }
    }

    /// Appends lines, after a note if the agent has `skipped` some that came too fast.
    pub fn add(&mut self, lines: Vec<LogLine>, skipped: u64) {
        if skipped > 0
            && let Some(first) = lines.first()
        {
            self.lines.push_back(LogLine {
                unix_ms: first.unix_ms,
                level: LogLevel::Warning,
                text: format!("({} came too fast)", count(skipped as usize, "line")),
            });
        }
        self.lines.extend(lines);
    }

    pub fn trim(&mut self) {
        self.lines
            .drain(..self.lines.len().saturating_sub(MAX_LINES));
    }
}
