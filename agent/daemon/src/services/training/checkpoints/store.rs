//! The folder of this node's checkpoints, and an index of it in memory. Methods that touch the disk
//! block. This `Store` is unrelated to the rendezvous stores.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::{Level, RunName, push_bounded, show_size};
use zwerm_core::training::{Checkpoint, surplus};
use zwerm_local::files;
use zwerm_proto::training::{CheckpointId, Manifest};

use super::file::{self, Reader};
use crate::node::events::EventLog;

/// The most runs whose checkpoints are kept. Runs that have ended are deleted first, and then the
/// least recently written.
pub const MAX_RUNS: usize = 16;
/// A checkpoint must leave this many bytes free, or a twentieth of the disk if that is less.
const MIN_FREE: u64 = 2 << 30;
const SMALL_DISK_DIVISOR: u64 = 20;
const EXTENSION: &str = "checkpoint";
const SET_ASIDE_EXTENSION: &str = "set-aside";
const MAX_DROPPED: usize = 256;

#[derive(Default)]
struct Contents {
    /// The checkpoints on disk, in the order of writing.
    held: Vec<Checkpoint>,
    /// Why the last checkpoint of each run could not be written, or was found damaged.
    troubles: BTreeMap<RunName, String>,
    /// Checkpoints that were deleted on purpose, which replication must not fetch again.
    dropped: VecDeque<CheckpointId>,
}

pub struct Store {
    folder: PathBuf,
    /// How many checkpoints of each run `prune` keeps.
    keep: usize,
    events: Arc<EventLog>,
    contents: Mutex<Contents>,
}

impl Store {
    pub fn open(folder: PathBuf, keep: usize, events: Arc<EventLog>) -> Result<Self> {
        let store = Self {
            folder,
            keep,
            events,
            contents: Mutex::default(),
        };
        let place = || {
            format!(
                "cannot use the folder of checkpoints, {}",
                store.folder.display()
            )
        };
        store.scan().with_context(place)?;
        Ok(store)
    }

    pub fn held(&self) -> Vec<Checkpoint> {
        self.contents.lock().held.clone()
    }

    pub fn troubles(&self) -> BTreeMap<RunName, String> {
        self.contents.lock().troubles.clone()
    }

    pub fn find(&self, id: &CheckpointId) -> Option<Checkpoint> {
        let held = &self.contents.lock().held;
        held.iter()
            .find(|checkpoint| CheckpointId::from(*checkpoint) == *id)
            .cloned()
    }

    /// Whether that checkpoint was deleted on purpose.
    pub fn has_dropped(&self, id: &CheckpointId) -> bool {
        self.contents.lock().dropped.contains(id)
    }

    pub fn note_dropped(&self, checkpoint: &Checkpoint) {
        push_bounded(
            &mut self.contents.lock().dropped,
            checkpoint.into(),
            MAX_DROPPED,
        );
    }

    /// Writes a checkpoint: see [`file::write`]. Older checkpoints go only once this one is whole.
    pub fn write(
        &self,
        manifest: Manifest,
        fill: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let new = manifest.checkpoint.clone();
        self.check_room(new.bytes)?;
        file::write(&self.path(&new), manifest, fill)?;
        let contents = &mut *self.contents.lock();
        contents.troubles.remove(&new.run);
        contents
            .held
            .retain(|checkpoint| self.path(checkpoint) != self.path(&new));
        contents.held.push(new);
        Ok(())
    }

    /// Calls `read` with a reader of that checkpoint. A checkpoint that turns out to be damaged is
    /// deleted, so that replication replaces it.
    pub fn read<T>(
        &self,
        id: &CheckpointId,
        read: impl FnOnce(&mut Reader) -> io::Result<T>,
    ) -> io::Result<T> {
        let checkpoint = self
            .find(id)
            .ok_or_else(|| io::Error::other("it has no such checkpoint"))?;
        let result = Reader::open(&self.path(&checkpoint)).and_then(|mut reader| {
            reader.manifest.checkpoint.set_aside = checkpoint.set_aside;
            read(&mut reader)
        });
        if let Err(error) = &result
            && matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound)
        {
            let text = format!(
                "its checkpoint of round {} was damaged: {error}",
                checkpoint.position.round
            );
            self.record_trouble(&checkpoint.run, text);
            self.delete(&checkpoint);
        }
        result
    }

    /// Records and logs why a checkpoint of that run could not be written or read.
    pub fn record_trouble(&self, run: &RunName, trouble: String) {
        let troubles = &mut self.contents.lock().troubles;
        if troubles.get(run) != Some(&trouble) {
            (self.events).log(
                Level::Error,
                "checkpoint_failed",
                format!("run {run}: {trouble}"),
            );
        }
        if troubles.len() >= MAX_RUNS && !troubles.contains_key(run) {
            troubles.pop_first();
        }
        troubles.insert(run.clone(), trouble);
    }

    /// Marks a checkpoint as left behind by its run. It is kept until an operator deletes it.
    pub fn set_aside(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let aside = Checkpoint {
            set_aside: true,
            ..checkpoint.clone()
        };
        fs::rename(self.path(checkpoint), self.path(&aside))?;
        let held = &mut self.contents.lock().held;
        held.retain(|other| other != checkpoint && *other != aside);
        held.push(aside);
        Ok(())
    }

    /// Deletes the run's checkpoints for which `chosen` holds, and returns how many.
    pub fn forget(&self, run: &RunName, chosen: impl Fn(&Checkpoint) -> bool) -> usize {
        let mut to_delete = self.held();
        to_delete.retain(|checkpoint| checkpoint.run == *run && chosen(checkpoint));
        for checkpoint in &to_delete {
            self.note_dropped(checkpoint);
            self.delete(checkpoint);
        }
        self.contents.lock().troubles.remove(run);
        to_delete.len()
    }

    /// Deletes the checkpoints beyond `keep` of each run, and the runs beyond [`MAX_RUNS`].
    pub fn prune(&self) {
        let held = self.held();
        let mut runs = BTreeMap::<_, (usize, Vec<_>)>::new();
        for (index, checkpoint) in held.iter().enumerate() {
            let (newest, of_run) = runs.entry(&checkpoint.run).or_default();
            *newest = index;
            of_run.push(checkpoint);
        }
        for checkpoint in runs
            .values()
            .flat_map(|(_, of_run)| surplus(of_run, self.keep))
        {
            self.note_dropped(checkpoint);
            self.delete(checkpoint);
        }
        let mut by_priority: Vec<_> = runs.iter().collect();
        // The run that was written last stays, whether it has ended or not.
        by_priority
            .sort_by_key(|(_, (index, _))| (*index + 1 == held.len(), !held[*index].ended, *index));
        for (run, _) in &by_priority[..runs.len().saturating_sub(MAX_RUNS)] {
            self.forget(run, |_| true);
            let text = format!(
                "run {run}: its checkpoints were deleted, as a node keeps those of {MAX_RUNS} runs"
            );
            self.events.log(Level::Warning, "checkpoints_deleted", text);
        }
    }

    fn delete(&self, checkpoint: &Checkpoint) {
        self.contents
            .lock()
            .held
            .retain(|other| other != checkpoint);
        if let Err(error) = fs::remove_file(self.path(checkpoint)) {
            tracing::warn!("cannot delete {}: {error}", self.path(checkpoint).display());
        }
    }

    /// The checkpoint's file. A run's name may hold anything, and so is hashed.
    fn path(&self, of: &Checkpoint) -> PathBuf {
        let run = xxh3_64(of.run.as_str().as_bytes());
        let kind = if of.set_aside {
            SET_ASIDE_EXTENSION
        } else {
            EXTENSION
        };
        self.folder.join(format!("{run:016x}-{}.{kind}", of.id()))
    }

    /// Creates the folder, and fails if that many bytes would leave its disk too full.
    fn check_room(&self, bytes: u64) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)?;
        let disk = rustix::fs::statvfs(&self.folder)?;
        let [free, size] = [disk.f_bavail, disk.f_blocks].map(|n| n.saturating_mul(disk.f_frsize));
        let needed = bytes.saturating_add(MIN_FREE.min(size / SMALL_DISK_DIVISOR));
        // Some mounts give no figures at all.
        if size == 0 || free >= needed {
            return Ok(());
        }
        let folder = self.folder.display();
        let needed = show_size(needed);
        Err(io::Error::other(format!(
            "{folder} has less than {needed} free"
        )))
    }

    /// Lists the checkpoints that are in the folder when the agent starts.
    fn scan(&self) -> io::Result<()> {
        if !self.folder.exists() {
            return Ok(());
        }
        files::remove_temp_files(&self.folder)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            match self.identify(&path) {
                Ok(checkpoint) => found.extend(checkpoint),
                Err(error) => {
                    let text = format!("{} cannot be resumed from: {error}", path.display());
                    self.events.log(Level::Error, "checkpoint_failed", text);
                }
            }
        }
        found.sort_by_key(|(written, _)| *written);
        self.contents.lock().held = found
            .into_iter()
            .map(|(_, checkpoint)| checkpoint)
            .collect();
        Ok(())
    }

    /// Reads which checkpoint a file holds, and when it was written. `None` for a file that is no
    /// checkpoint.
    fn identify(&self, path: &Path) -> io::Result<Option<(SystemTime, Checkpoint)>> {
        let Some(kind) = path
            .extension()
            .filter(|kind| *kind == EXTENSION || *kind == SET_ASIDE_EXTENSION)
        else {
            return Ok(None);
        };
        let checkpoint = Checkpoint {
            set_aside: kind == SET_ASIDE_EXTENSION,
            ..Reader::open(path)?.manifest.checkpoint
        };
        if self.path(&checkpoint) != path {
            return Err(file::damage("it has been renamed"));
        }
        Ok(Some((path.metadata()?.modified()?, checkpoint)))
    }
}
