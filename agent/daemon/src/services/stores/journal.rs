//! A store on disk: a snapshot, and a write-ahead log of the inputs since then.
//!
//! `Journal::open` replays the log. After that, inputs go through `push`, `write` and
//! `prepare_sync`. The store's folder holds:
//!
//! - `snapshot`: the store after some number of inputs.
//! - `journal-N`: the inputs from number N on. A new file can begin while a snapshot is written.
//! - `synced`: how many inputs have been synced, by which lost inputs are detected.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::Duration;
use zwerm_core::store::{Input, Spec, Store};
use zwerm_local::files;
use zwerm_proto::frame::Encoding::Cbor;

use super::records::{self, HEADER, append};

const VERSION: u32 = 1;
const SNAPSHOT: &str = "snapshot";
const INPUTS: &str = "journal-";
/// The file that keeps the bytes of a write that the last crash cut short.
const TORN: &str = "torn";
const SYNCED: &str = "synced";
/// A new snapshot is due when the inputs are larger than this, and twice the store.
const MIN_BYTES_TO_COMPACT: u64 = 4 << 20;
/// After a write, the buffer is shrunk to this size.
const KEPT_BUFFER: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct TimedInput<I> {
    at: Duration,
    input: I,
}

#[derive(Serialize, Deserialize)]
struct Snapshot<S> {
    version: u32,
    /// How many inputs the store has had in all.
    inputs: u64,
    store: S,
}

/// What a replay could not use.
struct Leftovers {
    /// The bytes after the last whole input.
    torn: Vec<u8>,
    /// The files that the snapshot covers, or that lie beyond a gap.
    unneeded: Vec<PathBuf>,
}

pub struct Journal {
    folder: PathBuf,
    /// The file that inputs are appended to.
    file: Arc<File>,
    /// The file `synced`.
    synced_count: Arc<File>,
    /// The bytes of whole records in `file`.
    length: u64,
    /// Records that have been pushed and not written yet.
    pending: Vec<u8>,
    /// How many inputs the store has had in all, including pending inputs.
    input_count: u64,
    /// How many of the inputs have been written.
    written_count: u64,
    bytes_since_snapshot: u64,
    is_synced: bool,
}

fn write_snapshot(folder: &Path, inputs: u64, store: &Store) -> io::Result<()> {
    let mut bytes = Vec::new();
    append(
        &Snapshot {
            version: VERSION,
            inputs,
            store,
        },
        &mut bytes,
    );
    files::replace(&folder.join(SNAPSHOT), files::SECRET, &bytes)
}

fn read_snapshot(path: &Path) -> Result<Snapshot<Store>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    let body = records::read(&mut file, length)?.context("it is damaged")?;
    let version = Cbor
        .decode::<Snapshot<serde::de::IgnoredAny>>(&body)?
        .version;
    if version > VERSION {
        bail!("it is of format {version}, and this zwermd reads only {VERSION}");
    }
    Ok(Cbor.decode(&body)?)
}

/// The files of inputs in order, each with the number of its first input.
fn input_files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let numbered = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let first = name.strip_prefix(INPUTS)?.parse().ok()?;
        Some((first, path))
    };
    let paths = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    let mut files: Vec<_> = paths.into_iter().filter_map(numbered).collect();
    files.sort();
    Ok(files)
}

fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(files::SECRET)
        .open(path)
}

fn open_inputs(folder: &Path, first: u64) -> io::Result<File> {
    open_private(&folder.join(format!("{INPUTS}{first}")))
}

/// Reads how many inputs have been synced. `None` if that file is damaged, or has never been
/// written.
fn synced_count(mut file: &File) -> io::Result<Option<u64>> {
    let length = file.metadata()?.len();
    let record = records::read(&mut file, length)?;
    Ok(record.and_then(|body| Cbor.decode(&body).ok()))
}

fn has_no_inputs(folder: &Path) -> io::Result<bool> {
    let is_empty = |(_, path): &(u64, PathBuf)| path.metadata().is_ok_and(|file| file.len() == 0);
    Ok(input_files(folder)?.iter().all(is_empty))
}

/// Fails if both the inputs and their count are gone. Call this for a store that is known to have
/// had a journal here.
pub fn check_not_emptied(folder: &Path) -> Result<()> {
    let count = File::open(folder.join(SYNCED)).and_then(|file| synced_count(&file));
    ensure!(
        matches!(count, Ok(Some(_))) || !has_no_inputs(folder)?,
        "{} has neither inputs nor a count of them",
        folder.display()
    );
    Ok(())
}

/// Creates an empty store, unless the folder holds a store already. The snapshot is written last,
/// so its presence shows that the creation was completed.
pub fn create_if_missing(folder: &Path, spec: &Spec) -> io::Result<()> {
    if !folder.join(SNAPSHOT).try_exists()? && has_no_inputs(folder)? {
        open_inputs(folder, 0)?;
        let mut count = Vec::new();
        append(&0u64, &mut count);
        files::replace(&folder.join(SYNCED), files::SECRET, &count)?;
        write_snapshot(folder, 0, &Store::new(spec.clone()))?;
    }
    Ok(())
}

/// Moves the files to a folder of their own, which it returns, and begins an empty store.
pub fn start_anew(folder: &Path, spec: &Spec) -> io::Result<PathBuf> {
    let kept = folder.join(format!(
        "damaged-{}",
        jiff::Timestamp::now().as_millisecond()
    ));
    fs::create_dir(&kept)?;
    let inputs = input_files(folder)?.into_iter().map(|(_, path)| path);
    for path in inputs.chain([SNAPSHOT, SYNCED].map(|name| folder.join(name))) {
        if let Some(name) = path.file_name()
            && path.exists()
        {
            fs::rename(&path, kept.join(name))?;
        }
    }
    create_if_missing(folder, spec)?;
    Ok(kept)
}

impl Journal {
    /// Replays the journal. Returns it, the store, and how many bytes at its end a crash had cut
    /// short. If anything that was synced is missing or damaged, that is an error, and no file is
    /// changed.
    pub fn open(folder: &Path) -> Result<(Self, Store, u64)> {
        let path = folder.join(SNAPSHOT);
        let files = input_files(folder)?;
        let Snapshot {
            inputs, mut store, ..
        } = read_snapshot(&path).with_context(|| path.display().to_string())?;
        ensure!(
            files.iter().any(|(first, _)| *first == inputs),
            "{} is missing",
            folder.join(format!("{INPUTS}{inputs}")).display()
        );
        let mut journal = Self {
            folder: folder.to_owned(),
            file: Arc::new(open_inputs(folder, inputs)?),
            synced_count: Arc::new(open_private(&folder.join(SYNCED))?),
            length: 0,
            pending: Vec::new(),
            input_count: inputs,
            written_count: 0,
            bytes_since_snapshot: 0,
            is_synced: true,
        };
        let Leftovers { torn, unneeded } = journal.replay_files(files, &mut store)?;
        let synced = synced_count(&journal.synced_count)?.unwrap_or(0);
        ensure!(
            journal.input_count >= synced,
            "{} holds {} of the {synced} changes that were written there",
            folder.display(),
            journal.input_count
        );
        if !torn.is_empty() {
            // A full disk is the usual cause of a torn end, and must not keep the store closed.
            files::replace(&folder.join(TORN), files::SECRET, &torn).ok();
            journal.file.set_len(journal.length)?;
        }
        unneeded.iter().try_for_each(fs::remove_file)?;
        files::remove_temp_files(folder)?;
        File::open(folder)?.sync_all()?;
        journal.written_count = journal.input_count;
        Ok((journal, store, torn.len() as u64))
    }

    /// Replays the files that follow on from the snapshot without a gap, and continues the last.
    fn replay_files(&mut self, files: Vec<(u64, PathBuf)>, store: &mut Store) -> Result<Leftovers> {
        let snapshot_inputs = self.input_count;
        let mut torn = Vec::new();
        let mut unneeded = Vec::new();
        for (first, path) in files {
            let is_in_snapshot = first < snapshot_inputs;
            // A power cut may leave a later file without the end of the one before.
            let is_after_gap = first != self.input_count || !torn.is_empty();
            if is_in_snapshot {
                unneeded.push(path);
            } else if is_after_gap {
                open_private(&path)?.read_to_end(&mut torn)?;
                unneeded.push(path);
            } else {
                torn = self.replay_and_continue(&path, store)?;
            }
        }
        Ok(Leftovers { torn, unneeded })
    }

    /// Replays one file, and makes it the one that inputs are appended to. Returns the bytes after
    /// its last whole input, and fails if a crash cannot explain them.
    fn replay_and_continue(&mut self, path: &Path, store: &mut Store) -> Result<Vec<u8>> {
        let mut file = open_private(path)?;
        let place = path.display();
        let valid_bytes = self
            .replay(&file, store)
            .with_context(|| place.to_string())?;
        self.length = valid_bytes;
        self.file = Arc::new(file.try_clone()?);
        let mut torn = Vec::new();
        file.seek(SeekFrom::Start(valid_bytes))?;
        file.read_to_end(&mut torn)?;
        ensure!(
            records::is_cut_short(&torn),
            "{place} is damaged at byte {valid_bytes}"
        );
        Ok(torn)
    }

    /// Applies the file's records to the store. Returns the length of the complete records.
    fn replay(&mut self, file: &File, store: &mut Store) -> io::Result<u64> {
        let size = file.metadata()?.len();
        let mut reader = BufReader::new(file);
        let mut valid_bytes = 0;
        while let Some(body) = records::read(&mut reader, size - valid_bytes)? {
            let TimedInput { at, input } = Cbor.decode(&body)?;
            store.apply(at, &input);
            // The clients that these replies were for are gone.
            while store.poll_local().is_some() {}
            valid_bytes += (HEADER + body.len()) as u64;
            self.input_count += 1;
        }
        self.bytes_since_snapshot += valid_bytes;
        Ok(valid_bytes)
    }

    pub fn push(&mut self, at: Duration, input: &Input) {
        append(&TimedInput { at, input }, &mut self.pending);
        self.input_count += 1;
    }

    /// Whether there are inputs to write.
    pub fn has_unwritten(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Writes the pending inputs, which then survive a crash of the agent but not a power cut.
    /// After an error it can be called again.
    pub fn write(&mut self) -> io::Result<()> {
        if !self.has_unwritten() {
            return Ok(());
        }
        self.file.write_all_at(&self.pending, self.length)?;
        self.length += self.pending.len() as u64;
        self.bytes_since_snapshot += self.pending.len() as u64;
        self.pending.clear();
        self.pending.shrink_to(KEPT_BUFFER);
        self.written_count = self.input_count;
        self.is_synced = false;
        Ok(())
    }

    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// Returns a blocking function that makes all written inputs survive a power cut.
    pub fn prepare_sync(&mut self) -> impl FnOnce() -> io::Result<()> + use<> {
        let file = self.file.clone();
        let synced_count = self.synced_count.clone();
        let mut count = Vec::new();
        append(&self.written_count, &mut count);
        self.is_synced = true;
        move || {
            file.sync_data()?;
            synced_count.write_all_at(&count, 0)
        }
    }

    /// Whether it is time to compact.
    pub fn needs_compaction(&self, store: &Store) -> bool {
        !self.has_unwritten()
            && self.bytes_since_snapshot > MIN_BYTES_TO_COMPACT.max(2 * store.bytes())
    }

    /// Begins a new file of inputs. Returns a blocking function that writes a snapshot of `store`,
    /// and deletes the older files.
    pub fn compact(&mut self, store: Store) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let folder = self.folder.clone();
        let inputs = self.input_count;
        self.bytes_since_snapshot = 0;
        // Sync the old file and the new one's directory entry first, so that `synced` never counts
        // inputs that a power cut could lose.
        self.file.sync_data()?;
        let new = open_inputs(&folder, inputs)?;
        File::open(&folder)?.sync_all()?;
        self.file = Arc::new(new);
        self.length = 0;
        Ok(move || {
            write_snapshot(&folder, inputs, &store)?;
            let mut superseded = input_files(&folder)?
                .into_iter()
                .filter(|(first, _)| *first < inputs);
            superseded.try_for_each(|(_, path)| fs::remove_file(path))
        })
    }
}

#[cfg(test)]
mod tests {
    use zwerm_core::store::Blob;

    use super::*;

    fn open(folder: &Path) -> (Journal, Store, u64) {
        create_if_missing(folder, &spec()).unwrap();
        Journal::open(folder).unwrap()
    }

    fn spec() -> Spec {
        Spec::new("s".parse().unwrap(), "n0".parse().unwrap())
    }

    fn set(journal: &mut Journal, store: &mut Store, number: u8) {
        let input = Input::Set {
            key: "k".into(),
            value: [number].into(),
        };
        store.apply(Duration::ZERO, &input);
        journal.push(Duration::ZERO, &input);
        journal.write().unwrap();
    }

    fn last_set(store: &Store) -> u8 {
        store.value(&Blob::from("k")).map_or(0, |value| value[0])
    }

    #[test]
    fn cut_at_any_byte_it_opens_with_every_whole_input_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, mut store, _) = open(folder.path());
        (1..=3).for_each(|number| set(&mut journal, &mut store, number));
        let path = folder.path().join("journal-0");
        let whole = fs::read(&path).unwrap();
        let each = whole.len() / 3;
        for cut in 0..=whole.len() {
            fs::write(&path, &whole[..cut]).unwrap();
            let (mut journal, mut store, lost) = open(folder.path());
            assert_eq!(
                (last_set(&store), lost),
                ((cut / each) as u8, (cut % each) as u64)
            );
            set(&mut journal, &mut store, 9);
            assert_eq!(last_set(&open(folder.path()).1), 9);
        }
    }

    #[test]
    fn once_synced_no_cut_and_no_flipped_bit_goes_unnoticed_or_is_written_over() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, mut store, _) = open(folder.path());
        (1..=3).for_each(|number| set(&mut journal, &mut store, number));
        journal.prepare_sync()().unwrap();
        let path = folder.path().join("journal-0");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert!(Journal::open(folder.path()).is_err(), "byte {at}");
                assert_eq!(fs::read(&path).unwrap(), damaged);
            }
        }
        let kept = start_anew(folder.path(), &spec()).unwrap();
        assert_eq!(fs::read(kept.join("journal-0")).unwrap().len(), whole.len());
        assert_eq!(last_set(&open(folder.path()).1), 0);
    }

    #[test]
    fn before_any_sync_a_flipped_bit_that_whole_inputs_follow_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, mut store, _) = open(folder.path());
        (1..=2).for_each(|number| set(&mut journal, &mut store, number));
        let path = folder.path().join("journal-0");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() / 2 {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            fs::write(&path, flipped).unwrap();
            assert!(Journal::open(folder.path()).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_compaction_may_stop_halfway_and_no_input_is_taken_after_a_gap() {
        for (is_finished, is_cut, expected) in
            [(true, false, 3), (false, false, 3), (false, true, 1)]
        {
            let folder = tempfile::tempdir().unwrap();
            let (mut journal, mut store, _) = open(folder.path());
            (1..=2).for_each(|number| set(&mut journal, &mut store, number));
            let (old, length) = (journal.file.clone(), journal.length);
            let finish = journal.compact(store.clone()).unwrap();
            set(&mut journal, &mut store, 3);
            if is_finished {
                finish().unwrap();
                assert_eq!(input_files(folder.path()).unwrap().len(), 1);
            } else if is_cut {
                old.set_len(length / 2).unwrap();
            }
            let (mut journal, mut store, _) = open(folder.path());
            assert_eq!(last_set(&store), expected);
            set(&mut journal, &mut store, 9);
            assert_eq!(last_set(&open(folder.path()).1), 9);
        }
    }
}
