//! The agent's own log: on standard error, and its latest lines in memory for consoles.

use std::collections::VecDeque;
use std::fmt::{Debug, Write};
use std::io::IsTerminal;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tracing::field::Field;
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use zwerm_core::cluster::{Duration, clean, push_within};
use zwerm_proto::console::{LogLevel, LogLine, Said};

use crate::clock;
use crate::stream::Stream;

/// Of each level, so that chatter never pushes out an error.
const KEPT: usize = 500;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// How many lines a level has had, and the latest of them.
type OfLevel = (u64, VecDeque<(u64, LogLine)>);

static LINES: Mutex<[OfLevel; 4]> = Mutex::new([const { (0, VecDeque::new()) }; 4]);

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
        .with(Memory.with_filter(filter(Level::DEBUG)))
        .init();
}

struct Memory;

impl<S: Subscriber> tracing_subscriber::Layer<S> for Memory {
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
            text: clean(&text),
        };
        let levels = &mut *LINES.lock();
        let place = levels.iter().map(|(count, _)| count).sum();
        let (count, lines) = &mut levels[level as usize];
        push_within(lines, (place, line), KEPT);
        *count += 1;
    }
}

/// The lines up to that level which have come since `seen`, and how many more are gone already.
fn news(level: LogLevel, seen: &mut [u64; 4]) -> (Vec<LogLine>, u64) {
    let (mut new, mut skipped) = (Vec::new(), 0);
    for ((count, lines), seen) in LINES.lock().iter().zip(seen).take(level as usize + 1) {
        let unseen = count - std::mem::replace(seen, *count);
        new.extend(lines.iter().rev().take(unseen as usize).cloned());
        skipped += unseen.saturating_sub(lines.len() as u64);
    }
    new.sort_by_key(|(place, _)| *place);
    (new.into_iter().map(|(_, line)| line).collect(), skipped)
}

/// The first part is sent even if it is empty. A reader who falls behind is told what it missed.
pub fn stream(level: LogLevel, follow: bool) -> Stream {
    let wait = || "its next line".to_owned();
    Stream::spawn(&Handle::current(), 1, wait, async move |said| {
        let mut seen = [0; 4];
        let mut part = (news(level, &mut seen).0, 0);
        loop {
            let (lines, skipped) = std::mem::take(&mut part);
            if said.send(Said::Log { lines, skipped }).await.is_err() || !follow {
                return Ok(());
            }
            while part.0.is_empty() {
                clock::sleep(LOOK_EVERY).await;
                part = news(level, &mut seen);
            }
        }
    })
}
