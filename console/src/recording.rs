//! Recordings: what a console was sent, as JSON Lines. `docs/monitoring.md` has the format.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Event};
use zwerm_core::diagnosis::{ClusterState, Patch};
use zwerm_proto::{Failure, FailureKind};

use crate::link::News;

const FORMAT: u32 = 1;
/// A whole cluster state is written this often, so that a seek has little to replay.
const WHOLE_EVERY: Duration = Duration::from_secs(60);
const MAX_LINE: u64 = 256 << 20;
/// A seek brings back about this many of the events before it.
const PAST_EVENTS: usize = 5_000;

#[derive(Serialize, Deserialize)]
struct Header {
    zwerm_recording: u32,
    unix_ms: i64,
}

/// One with none of the four says only that time has passed.
#[derive(Serialize, Deserialize)]
struct Entry<Whole = ClusterState, Change = Patch, Each = Event> {
    at: Duration,
    #[serde(rename = "picture", skip_serializing_if = "Option::is_none")]
    cluster_state: Option<Whole>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<Change>,
    #[serde(skip_serializing_if = "Option::is_none")]
    events: Option<Vec<Each>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<String>,
}

impl Entry {
    fn into_news(self) -> Option<News> {
        let lost = |text| News::Lost(FailureKind::Unreachable.because(text));
        (self.cluster_state.map(News::ClusterState))
            .or(self.patch.map(News::Patch))
            .or(self.events.map(News::Events))
            .or(self.lost.map(lost))
    }
}

pub struct Recorder {
    file: File,
    /// With when one was last written whole.
    cluster_state: Option<(ClusterState, Duration)>,
}

impl Recorder {
    pub fn create(path: &Path) -> std::io::Result<Self> {
        let mut options = File::options();
        let options = options.write(true).create(true).truncate(true);
        let file = options.mode(zwerm_local::files::SECRET).open(path)?;
        let mut recorder = Self {
            file,
            cluster_state: None,
        };
        recorder.write(&Header {
            zwerm_recording: FORMAT,
            unix_ms: jiff::Timestamp::now().as_millisecond(),
        })?;
        Ok(recorder)
    }

    pub fn add(&mut self, at: Duration, news: News) -> std::io::Result<()> {
        let mut entry: Entry = Entry {
            at,
            cluster_state: None,
            patch: None,
            events: None,
            lost: None,
        };
        match (news, &mut self.cluster_state) {
            (News::ClusterState(cluster_state), kept) => {
                (*kept, entry.cluster_state) =
                    (Some((cluster_state.clone(), at)), Some(cluster_state))
            }
            (News::Patch(patch), Some((cluster_state, written))) => {
                cluster_state.apply(patch.clone());
                match at - *written >= WHOLE_EVERY {
                    true => (entry.cluster_state, *written) = (Some(cluster_state.clone()), at),
                    false => entry.patch = Some(patch),
                }
            }
            (News::Events(events), _) => entry.events = Some(events),
            (News::Lost(failure), _) => entry.lost = Some(failure.message),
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

/// Where a line starts, and its number.
#[derive(Clone, Copy, Default)]
struct Place {
    offset: u64,
    line: u64,
}

pub struct Player {
    path: PathBuf,
    file: BufReader<File>,
    place: Place,
    began_unix_ms: i64,
    pub length: Duration,
    wholes: Vec<(Duration, Place)>,
    /// With how many events each has.
    batches: Vec<(Duration, Place, usize)>,
    /// Read, and not yet due.
    next: Option<Entry>,
}

impl Player {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| FailureKind::Usage.because(error));
        let mut player = Self {
            path: path.to_owned(),
            file: BufReader::new(file.with_context(|| format!("cannot read {}", path.display()))?),
            place: Place::default(),
            began_unix_ms: 0,
            length: Duration::ZERO,
            wholes: Vec::new(),
            batches: Vec::new(),
            next: None,
        };
        let wrong = |cause: &str| FailureKind::Usage.because(format!("{} {cause}", path.display()));
        let Ok(Some((_, header))) = player.read::<Header>() else {
            let hint = "`zwerm record FILE` makes one, of JSON Lines in UTF-8";
            return Err(wrong("is not a recording").hint(hint).into());
        };
        if header.zwerm_recording > FORMAT {
            let format = header.zwerm_recording;
            return Err(wrong(&format!("is of format {format}, from a later zwerm")).into());
        }
        player.began_unix_ms = header.unix_ms;
        while let Some((place, entry)) =
            player.read::<Entry<IgnoredAny, IgnoredAny, IgnoredAny>>()?
        {
            let at = player.length.max(entry.at);
            player.length = at;
            player
                .wholes
                .extend(entry.cluster_state.map(|_| (at, place)));
            (player.batches).extend(entry.events.map(|events| (at, place, events.len())));
        }
        match player.wholes.is_empty() {
            true => Err(wrong("holds no cluster state").into()),
            false => Ok(player),
        }
    }

    /// A warning, if the recording is over by then.
    pub fn ends_before(&self, at: Duration) -> Option<String> {
        let length = self.length;
        (at > length)
            .then(|| format!("the recording ends at {length}, before --at {at}: this is its end"))
    }

    pub fn unix_ms(&self, at: Duration) -> i64 {
        (self.began_unix_ms).saturating_add((1e3 * at.as_secs_f64()) as i64)
    }

    /// What a console that had watched until then would hold: the cluster state, and the events.
    pub fn seek(&mut self, to: Duration) -> Result<Vec<News>, Failure> {
        let (mut events, mut count) = (Vec::new(), 0);
        // The events from before the recording come just after its first cluster state.
        let due = self.batches.partition_point(|(at, ..)| *at <= to).max(1);
        let earlier = self
            .batches
            .iter()
            .take(due)
            .rev()
            .take_while(|(.., more)| {
                count += more;
                count - more < PAST_EVENTS
            });
        let places: Vec<_> = earlier.map(|(_, place, _)| *place).collect();
        for place in places.into_iter().rev() {
            self.go(place)?;
            let entry = self.read::<Entry>()?;
            events.extend(
                entry
                    .and_then(|(_, entry)| entry.events)
                    .unwrap_or_default(),
            );
        }
        let whole = self
            .wholes
            .partition_point(|(at, _)| *at <= to)
            .saturating_sub(1);
        let (first, place) = self.wholes[whole];
        self.go(place)?;
        let past = self.batches.first().map_or(first, |(at, ..)| *at);
        let mut news = self.advance(to.max(first).max(past.min(first + Duration::from_secs(2))))?;
        news.retain(|news| !matches!(news, News::Events(_)));
        news.push(News::Events(events));
        Ok(news)
    }

    /// What came from where it stands until then.
    pub fn advance(&mut self, to: Duration) -> Result<Vec<News>, Failure> {
        let mut news = Vec::new();
        loop {
            if self.next.is_none() {
                self.next = self.read()?.map(|(_, entry)| entry);
            }
            match self.next.take_if(|entry| entry.at <= to) {
                Some(entry) => news.extend(entry.into_news()),
                None => return Ok(news),
            }
        }
    }

    /// When the next entry came, if there is one.
    pub fn upcoming(&self) -> Option<Duration> {
        self.next.as_ref().map(|entry| entry.at)
    }

    fn go(&mut self, place: Place) -> Result<(), Failure> {
        (self.place, self.next) = (place, None);
        let moved = self.file.seek(SeekFrom::Start(place.offset));
        moved.map(drop).map_err(|error| self.damage(&error))
    }

    /// A last line that was cut short, as by a kill, ends the recording.
    fn read<T: DeserializeOwned>(&mut self) -> Result<Option<(Place, T)>, Failure> {
        loop {
            let (place, mut bytes) = (self.place, Vec::new());
            self.place.line += 1;
            let read = (&mut self.file)
                .take(MAX_LINE)
                .read_until(b'\n', &mut bytes);
            self.place.offset += read.map_err(|error| self.damage(&error))? as u64;
            let is_last = bytes.last() != Some(&b'\n') && (bytes.len() as u64) < MAX_LINE;
            let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
            match serde_json::from_slice(text) {
                Ok(value) => return Ok(Some((place, value))),
                Err(_) if is_last => return Ok(None),
                Err(_) if text.trim_ascii().is_empty() => {}
                Err(error) => return Err(self.damage(&error)),
            }
        }
    }

    fn damage(&self, cause: &dyn std::fmt::Display) -> Failure {
        let (path, line) = (self.path.display(), self.place.line);
        FailureKind::Failed.because(format!("{path}: line {line} cannot be read: {cause}"))
    }
}
