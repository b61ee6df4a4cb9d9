//! A store on disk: a snapshot, and the inputs since then.
//!
//! Both are records: a length and an XXH3 hash, each a little-endian u64, and then CBOR. The inputs
//! lie in files named for the number of their first, so that one can begin while a snapshot is written.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::Span;
use zwerm_core::store::{Input, Spec, Store};
use zwerm_local::files;
use zwerm_proto::frame::Encoding::Cbor;

const VERSION: u32 = 1;
const SNAPSHOT: &str = "snapshot";
const INPUTS: &str = "journal-";
/// Keeps what could not be read at the last start.
const TORN: &str = "torn";
const HEADER: usize = 16;
/// A new snapshot is due when the inputs are larger than this, and twice the store.
const LEAST_TO_COMPACT: u64 = 4 << 20;
/// A buffer that has grown beyond this is given back.
const KEPT_BUFFER: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Entry<I> {
    at: Span,
    input: I,
}

#[derive(Serialize, Deserialize)]
struct Snapshot<S> {
    version: u32,
    /// How many inputs it has taken in.
    inputs: u64,
    store: S,
}

pub struct Journal {
    folder: PathBuf,
    file: Arc<File>,
    length: u64,
    pending: Vec<u8>,
    inputs: u64,
    /// The size of the inputs since the last snapshot.
    backlog: u64,
    is_synced: bool,
}

fn append(message: &impl Serialize, to: &mut Vec<u8>) {
    let start = to.len();
    to.extend([0; HEADER]);
    Cbor.append(message, to);
    let (header, body) = to[start..].split_at_mut(HEADER);
    header[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    header[8..].copy_from_slice(&xxh3_64(body).to_le_bytes());
}

/// `None` unless the `left` bytes begin with a whole record.
fn read_record(from: &mut impl Read, left: u64) -> io::Result<Option<Vec<u8>>> {
    let Some(room) = left.checked_sub(HEADER as u64) else {
        return Ok(None);
    };
    let mut word = || {
        let mut bytes = [0; 8];
        from.read_exact(&mut bytes)
            .map(|()| u64::from_le_bytes(bytes))
    };
    let (length, hash) = (word()?, word()?);
    if length > room {
        return Ok(None);
    }
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body)?;
    Ok((xxh3_64(&body) == hash).then_some(body))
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
    let body = read_record(&mut file, length)?.context("it is damaged")?;
    let version = Cbor
        .decode::<Snapshot<serde::de::IgnoredAny>>(&body)?
        .version;
    if version > VERSION {
        bail!("it is of format {version}, and this zwermd reads only {VERSION}");
    }
    Ok(Cbor.decode(&body)?)
}

/// In order, each with the number of its first input.
fn input_files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let numbered = |path: PathBuf| {
        Some((
            path.file_name()?
                .to_str()?
                .strip_prefix(INPUTS)?
                .parse()
                .ok()?,
            path,
        ))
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

impl Journal {
    /// Also returns how many bytes at the end could not be read.
    pub fn open(folder: &Path, spec: &Spec) -> Result<(Self, Store, u64)> {
        let (path, files) = (folder.join(SNAPSHOT), input_files(folder)?);
        let place = || path.display().to_string();
        if files.is_empty() && !path.try_exists()? {
            write_snapshot(folder, 0, &Store::new(spec.clone())).with_context(place)?;
        }
        let Snapshot {
            inputs, mut store, ..
        } = read_snapshot(&path).with_context(place)?;
        let file = Arc::new(open_inputs(folder, inputs)?);
        let mut journal = Self {
            folder: folder.to_owned(),
            file,
            length: 0,
            pending: Vec::new(),
            inputs,
            backlog: 0,
            is_synced: true,
        };
        let (mut torn, mut lost) = (None, 0);
        for (first, path) in files {
            let mut file = open_private(&path)?;
            let (size, follows) = (file.metadata()?.len(), first == journal.inputs && lost == 0);
            let sound = match follows {
                true => journal
                    .replay(&file, size, &mut store)
                    .with_context(|| path.display().to_string())?,
                false if first < inputs => size,
                false => 0,
            };
            if sound < size {
                let torn = match &mut torn {
                    Some(torn) => torn,
                    None => torn.insert(
                        open_private(&folder.join(TORN))
                            .and_then(|torn| torn.set_len(0).map(|()| torn))?,
                    ),
                };
                file.seek(SeekFrom::Start(sound))?;
                lost += io::copy(&mut file, torn)?;
                file.set_len(sound)?;
            }
            match follows {
                true => (journal.file, journal.length) = (Arc::new(file), sound),
                false => fs::remove_file(path)?,
            }
        }
        files::remove_drafts(folder)?;
        File::open(folder)?.sync_all()?;
        Ok((journal, store, lost))
    }

    /// Returns the length of the file's whole records.
    fn replay(&mut self, file: &File, size: u64, store: &mut Store) -> io::Result<u64> {
        let (mut reader, mut sound) = (BufReader::new(file), 0);
        while let Some(body) = read_record(&mut reader, size - sound)? {
            let Entry { at, input } = Cbor.decode(&body)?;
            store.apply(at, &input);
            while store.poll_local().is_some() {}
            sound += (HEADER + body.len()) as u64;
            self.inputs += 1;
        }
        self.backlog += sound;
        Ok(sound)
    }

    pub fn push(&mut self, at: Span, input: &Input) {
        append(&Entry { at, input }, &mut self.pending);
        self.inputs += 1;
    }

    pub fn is_behind(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Hands what was pushed to the kernel, where it outlives this process. It can be tried again.
    pub fn write(&mut self) -> io::Result<()> {
        if !self.is_behind() {
            return Ok(());
        }
        self.file.write_all_at(&self.pending, self.length)?;
        self.length += self.pending.len() as u64;
        self.backlog += self.pending.len() as u64;
        self.pending.clear();
        self.pending.shrink_to(KEPT_BUFFER);
        self.is_synced = false;
        Ok(())
    }

    /// The slow work that makes all that was written outlive a power cut.
    pub fn sync(&mut self) -> Option<impl FnOnce() -> io::Result<()> + use<>> {
        let file = self.file.clone();
        (!std::mem::replace(&mut self.is_synced, true)).then_some(move || file.sync_data())
    }

    pub fn is_long(&self, store: &Store) -> bool {
        !self.is_behind() && self.backlog > LEAST_TO_COMPACT.max(2 * store.bytes())
    }

    /// Begins a new file, and returns the slow work that puts a snapshot in place of the old ones.
    pub fn compact(&mut self, store: Store) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let (folder, inputs) = (self.folder.clone(), self.inputs);
        self.backlog = 0;
        let old = std::mem::replace(&mut self.file, Arc::new(open_inputs(&folder, inputs)?));
        self.length = 0;
        Ok(move || {
            old.sync_data()?;
            File::open(&folder)?.sync_all()?;
            write_snapshot(&folder, inputs, &store)?;
            let mut spent = input_files(&folder)?
                .into_iter()
                .filter(|(first, _)| *first < inputs);
            spent.try_for_each(|(_, path)| fs::remove_file(path))
        })
    }
}

#[cfg(test)]
mod tests {
    use zwerm_core::store::Blob;

    use super::*;

    fn open(folder: &Path) -> (Journal, Store, u64) {
        Journal::open(
            folder,
            &Spec::new("s".parse().unwrap(), "n0".parse().unwrap()),
        )
        .unwrap()
    }

    fn set(journal: &mut Journal, store: &mut Store, number: u8) {
        let input = Input::Set {
            key: "k".into(),
            value: [number].into(),
        };
        store.apply(Span::ZERO, &input);
        journal.push(Span::ZERO, &input);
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
