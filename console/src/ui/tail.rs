//! The agent's log that the Log view follows.

use std::collections::VecDeque;

use zwerm_core::cluster::{Duration, NodeName, count};
use zwerm_proto::console::{LogLevel, LogLine, Said};

use super::model::{Model, Tab};
use super::selection::hold_log;
use super::update::Part;
use crate::orders::known_node;
use crate::stream::Question;

const MAX_LINES: usize = 2_000;
const RETRY: Duration = Duration::from_secs(2);

pub struct Tail {
    /// With none, the view shows the timeline.
    pub node: Option<NodeName>,
    pub level: LogLevel,
    pub lines: VecDeque<LogLine>,
    /// Why no more lines come, and since when.
    pub trouble: Option<(String, Duration)>,
    asked: Option<(NodeName, LogLevel)>,
    /// The next lines take the place of those that are held.
    starts_over: bool,
}

impl Default for Tail {
    fn default() -> Self {
        Self {
            node: None,
            level: LogLevel::Info,
            lines: VecDeque::new(),
            trouble: None,
            asked: None,
            starts_over: false,
        }
    }
}

/// `Some` if the stream must change, with the new one if there is to be any.
pub fn next_question(model: &mut Model) -> Option<Option<Question>> {
    let (tail, is_shown) = (&mut model.tail, model.tab == Tab::Log);
    let wanted = tail
        .node
        .clone()
        .filter(|_| is_shown)
        .map(|node| (node, tail.level));
    let is_due = (tail.trouble.as_ref()).is_some_and(|(_, since)| model.now - *since >= RETRY);
    if wanted != tail.asked {
        (tail.asked, tail.trouble) = (wanted.clone(), None);
        tail.lines.clear();
    } else if !is_due {
        return None;
    }
    let Some(((node, level), cluster_state)) = wanted.zip(model.cluster_state.as_ref()) else {
        return Some(None);
    };
    if let Err(failure) = known_node(cluster_state, &node) {
        tail.trouble = Some((failure.message, model.now));
        return Some(None);
    }
    (tail.starts_over, tail.trouble) = (true, None);
    Some(Some(Question::logs(cluster_state, &node, level, true)))
}

pub fn hear(model: &mut Model, part: Part) {
    let tail = &mut model.tail;
    match part {
        Ok(Some(Said::Log { lines, skipped })) => {
            if std::mem::take(&mut tail.starts_over) {
                tail.lines.clear();
            }
            let gap = lines.first().filter(|_| skipped > 0).map(|first| LogLine {
                unix_ms: first.unix_ms,
                level: LogLevel::Warning,
                text: format!("({} came too fast)", count(skipped as usize, "line")),
            });
            let new = gap.into_iter().chain(lines);
            hold_log(model, |model| model.tail.lines.extend(new));
            let held = &mut model.tail.lines;
            held.drain(..held.len().saturating_sub(MAX_LINES));
        }
        Ok(_) => {}
        Err(failure) => tail.trouble = Some((failure.message, model.now)),
    }
}
