//! The event log: the latest events in memory for consoles, and more of them on disk.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::sync::Notify;
use zwerm_core::cluster::{Event, Level, NodeName, clean};
use zwerm_local::files;

use crate::state::{FORMAT, Versioned};

const IN_MEMORY: usize = 1_000;
/// At this size the file replaces its one predecessor.
const FILE_LIMIT: u64 = 2 << 20;
const FILE: &str = "events.jsonl";
const OLD_FILE: &str = "events.old.jsonl";

pub struct EventLog {
    node: NodeName,
    recent: Mutex<VecDeque<Event>>,
    /// If the disk falls this far behind, an event is kept in memory only.
    writer: Mutex<Option<(SyncSender<Event>, JoinHandle<()>)>>,
    /// For the one task that announces news.
    pub logged: Notify,
}

impl EventLog {
    pub fn open(folder: &Path, node: NodeName) -> Self {
        let mut recent: VecDeque<_> = [OLD_FILE, FILE]
            .iter()
            .flat_map(|name| read(&folder.join(name)))
            .collect();
        recent.drain(..recent.len().saturating_sub(IN_MEMORY));
        recent.shrink_to_fit();
        let (sender, queue) = mpsc::sync_channel(IN_MEMORY);
        let folder = folder.to_owned();
        let thread = std::thread::spawn(move || write_all(folder, queue));
        let writer = Mutex::new(Some((sender, thread)));
        Self {
            node,
            recent: Mutex::new(recent),
            writer,
            logged: Notify::new(),
        }
    }

    pub fn log(&self, level: Level, kind: &str, text: impl AsRef<str>) {
        let text = clean(text.as_ref());
        match level {
            Level::Info => tracing::info!("{text}"),
            Level::Warning => tracing::warn!("{text}"),
            Level::Error => tracing::error!("{text}"),
        }
        let mut recent = self.recent.lock();
        let event = Event {
            node: self.node.clone(),
            seq: recent.back().map_or(1, |last| last.seq + 1),
            unix_ms: jiff::Timestamp::now().as_millisecond(),
            level,
            kind: kind.to_owned(),
            text,
        };
        if let Some((sender, _)) = &*self.writer.lock() {
            sender.try_send(event.clone()).ok();
        }
        if recent.len() == IN_MEMORY {
            recent.pop_front();
        }
        recent.push_back(event);
        self.logged.notify_one();
    }

    pub fn last(&self) -> u64 {
        self.recent.lock().back().map_or(0, |event| event.seq)
    }

    pub fn after(&self, seq: u64) -> Vec<Event> {
        self.recent
            .lock()
            .iter()
            .filter(|event| event.seq > seq)
            .cloned()
            .collect()
    }

    /// Returns when all that was logged is written.
    pub fn close(&self) {
        let writer = self.writer.lock().take();
        if let Some((sender, thread)) = writer {
            drop(sender);
            thread.join().ok();
        }
    }
}

/// A line that a crash cut short is passed over.
fn read(path: &Path) -> Vec<Event> {
    let bytes = fs::read(path).unwrap_or_default();
    let lines = bytes.split(|&byte| byte == b'\n');
    let parse = |line| serde_json::from_slice::<Versioned<Event>>(line).ok();
    lines.filter_map(parse).map(|line| line.contents).collect()
}

fn write_all(folder: PathBuf, queue: Receiver<Event>) {
    let path = folder.join(FILE);
    let mut torn = fs::read(&path).is_ok_and(|bytes| bytes.last().is_some_and(|&end| end != b'\n'));
    for event in queue {
        let written = append(&folder, event, torn);
        if let (Err(error), false) = (&written, torn) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        torn = written.is_err();
    }
}

fn append(folder: &Path, event: Event, after_torn_line: bool) -> io::Result<()> {
    let path = folder.join(FILE);
    let mut line = if after_torn_line {
        vec![b'\n']
    } else {
        Vec::new()
    };
    serde_json::to_writer(
        &mut line,
        &Versioned {
            version: FORMAT,
            contents: event,
        },
    )?;
    line.push(b'\n');
    let mut file = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(files::SECRET)
        .open(&path)?;
    file.write_all(&line)?;
    if file.metadata()?.len() >= FILE_LIMIT {
        fs::rename(path, folder.join(OLD_FILE))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbering_goes_on_after_a_crash_in_mid_line() {
        let folder = tempfile::tempdir().unwrap();
        let live = |text: &str| {
            let log = EventLog::open(folder.path(), "n0".parse().unwrap());
            log.log(Level::Info, "test", text);
            log.close();
        };
        live("first");
        let mut file = OpenOptions::new()
            .append(true)
            .open(folder.path().join(FILE))
            .unwrap();
        file.write_all(b"{\"version\":1,\"no").unwrap();
        live("second");
        let events = read(&folder.path().join(FILE));
        let seen: Vec<_> = events
            .iter()
            .map(|event| (event.seq, &event.text[..]))
            .collect();
        assert_eq!(seen, [(1, "first"), (2, "second")]);
    }
}
