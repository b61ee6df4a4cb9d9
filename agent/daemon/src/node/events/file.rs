//! Appends events to a file of JSON lines, on a thread of its own, and rotates the file by size.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use zwerm_core::cluster::Event;
use zwerm_local::files;

use super::MAX_IN_MEMORY;
use crate::node::state::{FORMAT, Versioned};

/// At this size the file is renamed to `*.old.jsonl`, which replaces the previous old file.
const LIMIT: u64 = 2 << 20;

pub struct EventFile {
    /// The writer's queue and thread, until `close`. An event is not written if the queue is full.
    writer: Mutex<Option<(SyncSender<Event>, JoinHandle<()>)>>,
}

impl EventFile {
    /// Starts the writer. Also returns the events that are already on disk, oldest first.
    pub fn open(folder: &Path, name: &str) -> (Self, Vec<Event>) {
        let path = folder.join(name).with_extension("jsonl");
        let earlier = [predecessor(&path), path.clone()];
        let earlier = earlier.iter().flat_map(|path| read(path)).collect();
        let (sender, queue) = mpsc::sync_channel(MAX_IN_MEMORY);
        let thread = std::thread::spawn(move || write_all(&path, queue));
        let writer = Mutex::new(Some((sender, thread)));
        (Self { writer }, earlier)
    }

    pub fn append(&self, event: Event) {
        if let Some((sender, _)) = &*self.writer.lock() {
            sender.try_send(event).ok();
        }
    }

    /// Stops the writer, and waits until it has written its queue.
    pub fn close(&self) {
        let writer = self.writer.lock().take();
        if let Some((sender, thread)) = writer {
            drop(sender);
            thread.join().ok();
        }
    }
}

fn predecessor(path: &Path) -> PathBuf {
    path.with_extension("old.jsonl")
}

/// Reads a file's events. A line that a crash cut short is skipped.
fn read(path: &Path) -> Vec<Event> {
    let bytes = fs::read(path).unwrap_or_default();
    let lines = bytes.split(|&byte| byte == b'\n');
    let parse = |line| serde_json::from_slice::<Versioned<Event>>(line).ok();
    lines.filter_map(parse).map(|line| line.contents).collect()
}

/// Appends each queued event to the file. A line is *torn* if a crash or a failed write left it
/// without its newline.
fn write_all(path: &Path, queue: Receiver<Event>) {
    let mut torn = fs::read(path).is_ok_and(|bytes| bytes.last().is_some_and(|&end| end != b'\n'));
    for event in queue {
        let written = append(path, event, torn);
        if let (Err(error), false) = (&written, torn) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        torn = written.is_err();
    }
}

fn append(path: &Path, contents: Event, after_torn_line: bool) -> io::Result<()> {
    let mut line = Vec::from_iter(after_torn_line.then_some(b'\n'));
    let version = FORMAT;
    serde_json::to_writer(&mut line, &Versioned { version, contents })?;
    line.push(b'\n');
    let mut file = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(files::SECRET)
        .open(path)?;
    file.write_all(&line)?;
    if file.metadata()?.len() >= LIMIT {
        fs::rename(path, predecessor(path))?;
    }
    Ok(())
}
