//! The event log: the latest events in memory for consoles, and more of them on disk.
//!
//! An event is something that an operator should see, such as a node going down. Start at
//! `EventLog::log`.

mod file;
mod replicas;

use std::collections::VecDeque;
use std::path::Path;

use parking_lot::Mutex;
use tokio::sync::watch;
use zwerm_core::cluster::{Event, Level, NodeName, clean, push_within};

use self::file::EventFile;
use self::replicas::Replicas;

const IN_MEMORY: usize = 1_000;

pub struct EventLog {
    node: NodeName,
    recent: Mutex<VecDeque<Event>>,
    file: EventFile,
    logged: watch::Sender<()>,
    /// This agent's copies of other nodes' events.
    pub replicas: Replicas,
}

fn later_than(events: &VecDeque<Event>, seq: u64) -> Vec<Event> {
    let later = events.iter().filter(|event| event.seq > seq);
    later.cloned().collect()
}

impl EventLog {
    pub fn open(folder: &Path, node: NodeName) -> Self {
        let (file, mut earlier) = EventFile::open(folder, "events");
        let recent = earlier.split_off(earlier.len().saturating_sub(IN_MEMORY));
        Self {
            node,
            recent: Mutex::new(recent.into()),
            file,
            logged: watch::Sender::new(()),
            replicas: Replicas::open(folder),
        }
    }

    pub fn log(&self, level: Level, kind: &str, text: impl AsRef<str>) {
        self.add(level, kind, text.as_ref(), None);
    }

    /// Logs an event about a command that the person `by` gave.
    pub fn log_by(&self, by: &str, level: Level, kind: &str, text: impl AsRef<str>) {
        self.add(level, kind, text.as_ref(), Some(by.to_owned()));
    }

    /// Gives an event the next sequence number, prints it, stores it, and wakes the subscribers.
    fn add(&self, level: Level, kind: &str, text: &str, by: Option<String>) {
        let text = clean(text);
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
            by,
        };
        self.file.append(event.clone());
        push_within(&mut recent, event, IN_MEMORY);
        self.logged.send_replace(());
    }

    /// Returns a receiver that is notified of each new event.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.logged.subscribe()
    }

    /// The sequence number of the newest event.
    pub fn last(&self) -> u64 {
        self.recent.lock().back().map_or(0, |event| event.seq)
    }

    /// This node's events after that sequence number.
    pub fn after(&self, seq: u64) -> Vec<Event> {
        later_than(&self.recent.lock(), seq)
    }

    /// The newest `most` of a node's events after that number, from this node's own log or its
    /// replicas.
    pub fn of(&self, node: &NodeName, after: u64, most: usize) -> Vec<Event> {
        let mut events = match *node == self.node {
            true => self.after(after),
            false => self.replicas.after(node, after),
        };
        events.split_off(events.len().saturating_sub(most))
    }

    /// Returns when all that was logged is written.
    pub fn close(&self) {
        self.file.close();
        self.replicas.file.close();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn open(folder: &Path, node: &str) -> EventLog {
        EventLog::open(folder, node.parse().unwrap())
    }

    fn texts(events: Vec<Event>) -> Vec<(u64, String)> {
        events.into_iter().map(|e| (e.seq, e.text)).collect()
    }

    #[test]
    fn numbering_goes_on_after_a_crash_in_mid_line() {
        let folder = tempfile::tempdir().unwrap();
        let live = |text: &str| {
            let log = open(folder.path(), "n0");
            log.log(Level::Info, "test", text);
            log.close();
        };
        live("first");
        let path = folder.path().join("events.jsonl");
        let mut file = std::fs::File::options().append(true).open(path).unwrap();
        file.write_all(b"{\"version\":1,\"no").unwrap();
        live("second");
        assert_eq!(
            texts(open(folder.path(), "n0").after(0)),
            [(1, "first".into()), (2, "second".into())]
        );
    }

    #[test]
    fn copies_are_kept_once_and_outlast_their_holder() {
        let [own, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (source, holder) = (open(own.path(), "n0"), open(other.path(), "n1"));
        for text in ["first", "second"] {
            source.log(Level::Info, "test", text);
            holder.replicas.store(&source.node, source.after(0));
        }
        holder.close();
        let kept = open(other.path(), "n1").of(&source.node, 0, 9);
        assert_eq!(texts(kept), texts(source.after(0)));
    }
}
