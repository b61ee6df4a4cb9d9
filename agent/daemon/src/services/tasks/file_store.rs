//! The files that consoles have sent, by hash. All tasks share them, so a launch sends only what no
//! earlier launch on this node has. The methods block.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use zwerm_core::cluster::{TaskName, push_bounded};
use zwerm_local::files;
use zwerm_proto::manifest::{FileHash, Manifest};
use zwerm_proto::task::Chunk;

use super::folders::Folders;

/// The most launches that may be sending files at once. Beyond that, the oldest fails.
const MAX_SENDERS: usize = 64;

type Sizes = BTreeMap<FileHash, u64>;

pub struct FileStore {
    folder: PathBuf,
    /// The files of each launch that has been prepared, and has not started yet.
    expected: Mutex<VecDeque<(TaskName, Sizes)>>,
}

impl FileStore {
    pub fn new(folders: &Folders) -> Self {
        Self {
            folder: folders.sent_files(),
            expected: Mutex::default(),
        }
    }

    /// Returns the files that must be sent for that launch, and keeps the others until it starts.
    pub fn expect(&self, task: &TaskName, manifest: &Manifest) -> Vec<FileHash> {
        let sizes = manifest.files();
        let expected = &mut *self.expected.lock();
        expected.retain(|(other, _)| other != task);
        push_bounded(expected, (task.clone(), sizes.clone()), MAX_SENDERS);
        let is_held = |hash: FileHash, size| {
            fs::metadata(self.path(hash)).is_ok_and(|file| file.len() == size)
        };
        let missing = sizes
            .into_iter()
            .filter(|(hash, size)| *size > 0 && !is_held(*hash, *size));
        missing.map(|(hash, _)| hash).collect()
    }

    /// Stores one chunk. A file gets its name once it is whole.
    pub fn add(&self, task: &TaskName, chunk: &Chunk) -> io::Result<()> {
        let expected = self.expected.lock();
        let sizes = expected.iter().find(|(other, _)| other == task);
        let size = sizes.and_then(|(_, sizes)| sizes.get(&chunk.file).copied());
        drop(expected);
        let end = chunk.offset.saturating_add(chunk.bytes.len() as u64);
        let size = size.filter(|size| end <= *size);
        let size = size
            .ok_or_else(|| io::Error::other("another launch of that name has begun meanwhile"))?;

        Folders::create(&self.folder)?;
        let path = self.path(chunk.file);
        let partial = path.with_extension(format!(
            "{:x}",
            xxhash_rust::xxh3::xxh3_64(task.as_str().as_bytes())
        ));
        let file = File::options()
            .create(true)
            .write(true)
            .truncate(chunk.offset == 0)
            .open(&partial)?;
        file.write_all_at(&chunk.bytes, chunk.offset)?;
        if end == size {
            fs::rename(partial, path)?;
        }
        Ok(())
    }

    /// Copies a file out, and checks the copy. A file that fails is deleted, so that the next launch
    /// sends it again.
    pub fn copy_to(&self, hash: FileHash, size: u64, target: &Path) -> io::Result<()> {
        if size == 0 {
            return File::create_new(target).map(drop);
        }
        let copied = fs::copy(self.path(hash), target).and_then(|_| files::hash(target));
        if copied.as_ref().is_ok_and(|found| *found == (hash, size)) {
            return Ok(());
        }
        fs::remove_file(target).ok();
        copied?;
        fs::remove_file(self.path(hash))?;
        Err(io::Error::other(
            "it changed while it was sent, or was damaged since",
        ))
    }

    /// Ends that task's sending, and deletes the files that neither `in_use` nor another sender needs.
    pub fn finish(&self, task: &TaskName, mut in_use: BTreeSet<FileHash>) {
        let expected = &mut *self.expected.lock();
        expected.retain(|(other, _)| other != task);
        in_use.extend(expected.iter().flat_map(|(_, sizes)| sizes.keys()));
        for path in fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
        {
            let hash = path
                .file_stem()
                .and_then(|stem| FileHash::try_from(stem.to_str()?.to_owned()).ok());
            let is_abandoned = path.extension().is_some() && expected.is_empty();
            if is_abandoned || hash.is_none_or(|hash| !in_use.contains(&hash)) {
                fs::remove_file(path).ok();
            }
        }
    }

    fn path(&self, hash: FileHash) -> PathBuf {
        self.folder.join(hash.to_string())
    }
}
