//! The agent's own log: on standard error, and its latest lines in memory for consoles.

use std::collections::VecDeque;
use std::fmt::{Debug, Write};
use std::io::IsTerminal;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use zwerm_core::cluster::{push_bounded, sanitize};
use zwerm_proto::console::{LogLevel, LogLine};

/// The lines kept in memory for each level, so that debug lines never push out an error.
const MAX_LINES: usize = 500;

/// How many lines a level has had, and the latest of them, each with its sequence number among all
/// levels.
type LevelLines = (u64, VecDeque<(u64, LogLine)>);

static LINES: Mutex<[LevelLines; 4]> = Mutex::new([const { (0, VecDeque::new()) }; 4]);

/// Sets up logging. Standard error gets the lines up to `level`, and memory always those up to
/// debug.
pub fn start(level: Level) {
    // libp2p warns of ordinary things, such as a first node having no peers.
    let others = match level {
        Level::TRACE => Level::DEBUG,
        _ => Level::ERROR,
    };
    let filter = |ours| {
        Targets::new()
            .with_target("zwerm", ours)
            .with_default(others)
    };
    let printed = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    tracing_subscriber::registry()
        .with(printed.with_filter(filter(level)))
        .with(MemoryLayer.with_filter(filter(Level::DEBUG)))
        .init();
}

/// A tracing layer that keeps the latest lines in `LINES`.
struct MemoryLayer;

impl<S: Subscriber> tracing_subscriber::Layer<S> for MemoryLayer {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => _ = write!(text, "{value:?}"),
            name => _ = write!(text, " {name}={value:?}"),
        });
        let level = match *event.metadata().level() {
            Level::ERROR => LogLevel::Error,
            Level::WARN => LogLevel::Warning,
            Level::INFO => LogLevel::Info,
            _ => LogLevel::Debug,
        };
        let line = LogLine {
            unix_ms: jiff::Timestamp::now().as_millisecond(),
            level,
            text: sanitize(&text),
        };
        let levels = &mut *LINES.lock();
        let sequence = levels.iter().map(|(count, _)| count).sum();
        let (count, lines) = &mut levels[level as usize];
        push_bounded(lines, (sequence, line), MAX_LINES);
        *count += 1;
    }
}

/// Reads the lines up to one level, each of them once.
pub struct LogReader {
    level: LogLevel,
    /// How many lines of each level had been logged at the last read.
    seen: [u64; 4],
}

impl LogReader {
    pub fn new(level: LogLevel) -> Self {
        let seen = [0; 4];
        Self { level, seen }
    }

    /// The lines since the last read, and how many more have already been dropped from memory.
    pub fn read_new(&mut self) -> (Vec<LogLine>, u64) {
        let mut new = Vec::new();
        let mut skipped = 0;
        let levels = LINES.lock();
        for ((count, lines), seen) in levels
            .iter()
            .zip(&mut self.seen)
            .take(self.level as usize + 1)
        {
            let unseen = count - *seen;
            *seen = *count;
            new.extend(lines.iter().rev().take(unseen as usize).cloned());
            skipped += unseen.saturating_sub(lines.len() as u64);
        }
        new.sort_by_key(|(sequence, _)| *sequence);
        (new.into_iter().map(|(_, line)| line).collect(), skipped)
    }
}
