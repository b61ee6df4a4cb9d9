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
use zwerm_core::cluster::{Event, Level, NodeName, push_bounded, sanitize};

use self::file::EventFile;
use self::replicas::Replicas;

const MAX_IN_MEMORY: usize = 1_000;

pub struct EventLog {
    node: NodeName,
    recent: Mutex<VecDeque<Event>>,
    file: EventFile,
    new_event_signal: watch::Sender<()>,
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
        let recent = earlier.split_off(earlier.len().saturating_sub(MAX_IN_MEMORY));
        Self {
            node,
            recent: Mutex::new(recent.into()),
            file,
            new_event_signal: watch::Sender::new(()),
            replicas: Replicas::open(folder),
        }
    }

    pub fn log(&self, level: Level, kind: &str, text: impl AsRef<str>) {
        self.add(level, kind, text.as_ref(), None);
    }

    /// Logs an event about a command that `user` gave.
    pub fn log_by(&self, user: &str, level: Level, kind: &str, text: impl AsRef<str>) {
        self.add(level, kind, text.as_ref(), Some(user.to_owned()));
    }

    /// Gives an event the next sequence number, prints it, stores it, and wakes the subscribers.
    fn add(&self, level: Level, kind: &str, text: &str, by: Option<String>) {
        let text = sanitize(text);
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
        push_bounded(&mut recent, event, MAX_IN_MEMORY);
        self.new_event_signal.send_replace(());
    }

    /// Returns a receiver that is notified of each new event.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.new_event_signal.subscribe()
    }

    /// The sequence number of the newest event.
    pub fn last_seq(&self) -> u64 {
        self.recent.lock().back().map_or(0, |event| event.seq)
    }

    /// This node's events after that sequence number, as far as they are still in memory.
    pub fn own_events_after(&self, seq: u64) -> Vec<Event> {
        later_than(&self.recent.lock(), seq)
    }

    /// The newest `limit` of a node's events after that number, from this node's own log or its
    /// replicas.
    pub fn events_of_node(&self, node: &NodeName, after: u64, limit: usize) -> Vec<Event> {
        let mut events = match *node == self.node {
            true => self.own_events_after(after),
            false => self.replicas.after(node, after),
        };
        events.split_off(events.len().saturating_sub(limit))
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
        let log_and_close = |text: &str| {
            let log = open(folder.path(), "n0");
            log.log(Level::Info, "test", text);
            log.close();
        };
        log_and_close("first");
        let path = folder.path().join("events.jsonl");
        let mut file = std::fs::File::options().append(true).open(path).unwrap();
        file.write_all(b"{\"version\":1,\"no").unwrap();
        log_and_close("second");
        assert_eq!(
            texts(open(folder.path(), "n0").own_events_after(0)),
            [(1, "first".into()), (2, "second".into())]
        );
    }

    #[test]
    fn replicas_are_deduplicated_and_survive_a_restart() {
        let [own, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (source, holder) = (open(own.path(), "n0"), open(other.path(), "n1"));
        for text in ["first", "second"] {
            source.log(Level::Info, "test", text);
            holder
                .replicas
                .store(&source.node, source.own_events_after(0));
        }
        holder.close();
        let kept = open(other.path(), "n1").events_of_node(&source.node, 0, 9);
        assert_eq!(texts(kept), texts(source.own_events_after(0)));
    }
}
