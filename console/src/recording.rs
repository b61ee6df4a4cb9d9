//! Writing and playing recordings: all that a console received, as JSON Lines. `docs/monitoring.md`
//! has the format.
//!
//! `Recorder::add` writes one. `Player::seek` and `advance` read one.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Event};
use zwerm_core::diagnosis::{ClusterState, Patch};
use zwerm_local::files;
use zwerm_proto::text::decode_text;
use zwerm_proto::{Failure, FailureKind};

use crate::client::Incoming;

const FORMAT: u32 = 1;
/// The whole cluster state is written this often, so that a seek has few patches to apply.
const KEYFRAME_INTERVAL: Duration = Duration::from_secs(60);
/// A longer line counts as damage.
const MAX_LINE: u64 = 256 << 20;
/// A seek loads about this many of the events before its target time.
const PAST_EVENTS: usize = 5_000;

/// The first line.
#[derive(Serialize, Deserialize)]
struct Header {
    zwerm_recording: u32,
    unix_ms: i64,
}

/// A line after the header: a time, and at most one of the other fields. Indexing a file sets the
/// type parameters to `IgnoredAny`, which skips the contents.
#[derive(Serialize, Deserialize)]
struct RecordedLine<State = ClusterState, Change = Patch, Logged = Event> {
    /// Since the recording began.
    at: Duration,
    #[serde(rename = "picture", skip_serializing_if = "Option::is_none")]
    cluster_state: Option<State>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<Change>,
    #[serde(skip_serializing_if = "Option::is_none")]
    events: Option<Vec<Logged>>,
    /// Why no agent answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<String>,
}

impl RecordedLine {
    fn into_incoming(self) -> Option<Incoming> {
        let lost = |text| Incoming::Lost(FailureKind::Unreachable.because(text));
        (self.cluster_state.map(Incoming::ClusterState))
            .or(self.patch.map(Incoming::Patch))
            .or(self.events.map(Incoming::Events))
            .or(self.lost.map(lost))
    }
}

/// Writes a recording, line by line.
pub struct Recorder {
    file: File,
    /// The present state, and when it was last written whole.
    latest: Option<(ClusterState, Duration)>,
}

impl Recorder {
    pub fn create(path: &Path) -> std::io::Result<Self> {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(files::SECRET)
            .open(path)?;
        let mut recorder = Self { file, latest: None };
        recorder.write(&Header {
            zwerm_recording: FORMAT,
            unix_ms: jiff::Timestamp::now().as_millisecond(),
        })?;
        Ok(recorder)
    }

    /// Appends what arrived at the time `at`. The results of commands are not recorded.
    pub fn add(&mut self, at: Duration, incoming: Incoming) -> std::io::Result<()> {
        let mut entry: RecordedLine = RecordedLine {
            at,
            cluster_state: None,
            patch: None,
            events: None,
            lost: None,
        };
        match (incoming, &mut self.latest) {
            (Incoming::ClusterState(cluster_state), latest) => {
                *latest = Some((cluster_state.clone(), at));
                entry.cluster_state = Some(cluster_state);
            }
            (Incoming::Patch(patch), Some((cluster_state, written_at))) => {
                cluster_state.apply(patch.clone());
                if at - *written_at >= KEYFRAME_INTERVAL {
                    entry.cluster_state = Some(cluster_state.clone());
                    *written_at = at;
                } else {
                    entry.patch = Some(patch);
                }
            }
            (Incoming::Events(events), _) => entry.events = Some(events),
            (Incoming::Lost(failure), _) => entry.lost = Some(failure.message),
            _ => return Ok(()),
        }
        self.write(&entry)
    }

    fn write(&mut self, line: &impl Serialize) -> std::io::Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        self.file.write_all(&bytes)
    }
}

/// Where a line starts in the file, and how many lines come before it.
#[derive(Clone, Copy, Default)]
struct Position {
    offset: u64,
    line: u64,
}

/// An indexed line that holds a whole cluster state.
#[derive(Clone, Copy)]
struct Keyframe {
    at: Duration,
    position: Position,
}

/// An indexed line that holds events.
struct EventBatch {
    at: Duration,
    position: Position,
    count: usize,
}

/// Reads a recording from any point in time. Only an index of it is held in memory.
pub struct Player {
    path: PathBuf,
    file: BufReader<File>,
    /// The position of the next line to read.
    position: Position,
    began_unix_ms: i64,
    pub length: Duration,
    keyframes: Vec<Keyframe>,
    event_batches: Vec<EventBatch>,
    /// An entry that has been read, and whose time has not come yet.
    next: Option<RecordedLine>,
}

impl Player {
    /// Reads the whole file once, to index it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Failure::usage);
        let file = file.with_context(|| format!("cannot read {}", path.display()))?;
        let mut player = Self {
            path: path.to_owned(),
            file: BufReader::new(file),
            position: Position::default(),
            began_unix_ms: 0,
            length: Duration::ZERO,
            keyframes: Vec::new(),
            event_batches: Vec::new(),
            next: None,
        };
        let invalid = |cause: &str| Failure::usage(format!("{} {cause}", path.display()));
        let Ok(Some((_, header))) = player.read::<Header>() else {
            let hint = "`zwerm record FILE` makes one, of JSON Lines in UTF-8";
            return Err(invalid("is not a recording").hint(hint).into());
        };
        if header.zwerm_recording > FORMAT {
            let format = header.zwerm_recording;
            return Err(invalid(&format!("is of format {format}, from a later zwerm")).into());
        }
        player.began_unix_ms = header.unix_ms;
        while let Some((position, entry)) =
            player.read::<RecordedLine<IgnoredAny, IgnoredAny, IgnoredAny>>()?
        {
            let at = player.length.max(entry.at);
            player.length = at;
            if entry.cluster_state.is_some() {
                player.keyframes.push(Keyframe { at, position });
            }
            if let Some(events) = entry.events {
                player.event_batches.push(EventBatch {
                    at,
                    position,
                    count: events.len(),
                });
            }
        }
        if player.keyframes.is_empty() {
            return Err(invalid("holds no cluster state").into());
        }
        Ok(player)
    }

    /// A warning for the user, if the recording ends before `at`.
    pub fn ends_before(&self, at: Duration) -> Option<String> {
        let length = self.length;
        (at > length)
            .then(|| format!("the recording ends at {length}, before --at {at}: this is its end"))
    }

    /// The wall-clock time of a point in the recording.
    pub fn unix_ms(&self, at: Duration) -> i64 {
        self.began_unix_ms
            .saturating_add((1e3 * at.as_secs_f64()) as i64)
    }

    /// Jumps to a time. Returns what brings a fresh console up to it: a whole state, the patches
    /// since, and the recent events.
    pub fn seek(&mut self, to: Duration) -> Result<Vec<Incoming>, Failure> {
        let events = self.events_until(to)?;
        let passed = self.keyframes.partition_point(|frame| frame.at <= to);
        let keyframe = self.keyframes[passed.saturating_sub(1)];
        self.jump(keyframe.position)?;
        // The first batch of events is always in `events`, even if it is not due yet. Playing must
        // resume after that batch, or its events would be shown twice.
        let first_batch = self
            .event_batches
            .first()
            .map_or(keyframe.at, |batch| batch.at);
        let earliest = first_batch
            .min(keyframe.at + Duration::from_secs(2))
            .max(keyframe.at);
        let mut incoming = self.advance(to.max(earliest))?;
        incoming.retain(|item| !matches!(item, Incoming::Events(_)));
        incoming.push(Incoming::Events(events));
        Ok(incoming)
    }

    /// Plays on, and returns what arrived up to the time `to`.
    pub fn advance(&mut self, to: Duration) -> Result<Vec<Incoming>, Failure> {
        let mut incoming = Vec::new();
        loop {
            if self.next.is_none() {
                self.next = self.read()?.map(|(_, entry)| entry);
            }
            match self.next.take_if(|entry| entry.at <= to) {
                Some(entry) => incoming.extend(entry.into_incoming()),
                None => return Ok(incoming),
            }
        }
    }

    /// The time of the next entry, or `None` at the end.
    pub fn upcoming(&self) -> Option<Duration> {
        self.next.as_ref().map(|entry| entry.at)
    }

    /// The last events up to that time. The first batch always counts, since it holds the events
    /// from before the recording began.
    fn events_until(&mut self, to: Duration) -> Result<Vec<Event>, Failure> {
        let due = self.event_batches.partition_point(|batch| batch.at <= to);
        let mut positions = Vec::new();
        let mut total = 0;
        for batch in self.event_batches.iter().take(due.max(1)).rev() {
            if total >= PAST_EVENTS {
                break;
            }
            total += batch.count;
            positions.push(batch.position);
        }
        let mut events = Vec::new();
        for position in positions.into_iter().rev() {
            self.jump(position)?;
            if let Some((_, entry)) = self.read::<RecordedLine>()? {
                events.extend(entry.events.unwrap_or_default());
            }
        }
        Ok(events)
    }

    fn jump(&mut self, position: Position) -> Result<(), Failure> {
        self.position = position;
        self.next = None;
        let sought = self.file.seek(SeekFrom::Start(position.offset));
        sought.map(drop).map_err(|error| self.damaged(&error))
    }

    /// The next line that is not blank. A last line that was cut short, as by a kill, counts as the
    /// end.
    fn read<T: DeserializeOwned>(&mut self) -> Result<Option<(Position, T)>, Failure> {
        loop {
            let start = self.position;
            self.position.line += 1;
            let mut bytes = Vec::new();
            let read = (&mut self.file)
                .take(MAX_LINE)
                .read_until(b'\n', &mut bytes);
            self.position.offset += read.map_err(|error| self.damaged(&error))? as u64;
            let is_last = bytes.last() != Some(&b'\n') && (bytes.len() as u64) < MAX_LINE;
            if start.offset == 0 {
                // An editor may have put a byte-order mark before the first line.
                bytes = decode_text(&bytes).map_or(bytes, String::into_bytes);
            }
            match serde_json::from_slice(&bytes) {
                Ok(value) => return Ok(Some((start, value))),
                Err(_) if is_last => return Ok(None),
                Err(_) if bytes.trim_ascii().is_empty() => {}
                Err(error) => return Err(self.damaged(&error)),
            }
        }
    }

    fn damaged(&self, cause: &dyn std::fmt::Display) -> Failure {
        let text = format!(
            "{}: line {} cannot be read: {cause}",
            self.path.display(),
            self.position.line
        );
        FailureKind::Failed.because(text)
    }
}
