//! The scratch files that a shuffle spills to. They are unlinked, so nothing is left of them
//! however the job ends.
//!
//! Each spilled *extent* ends with a link to its pile's previous one, so memory needs to hold only
//! each pile's last.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use zwerm_proto::Failure;

use crate::error::{Cannot, Result, failed};
use crate::page_cache;

/// The size of the link at the end of an extent.
pub const LINK_BYTES: usize = 16;
/// The kernel allows one write to a file at a time, so each thread gets a file, up to this many.
const MAX_FILES: usize = 8;
/// This much scratch data may stay in the page cache, and need never reach the disk.
const PAGE_CACHE_BYTES: u64 = 1536 << 20;

/// A spilled range: its offset, its length including the link, and its file's index. A link of
/// length 0 ends the chain.
#[derive(Clone, Copy)]
pub struct Extent(u128);

pub struct Scratch {
    display_path: PathBuf,
    /// Each file, and its length. The length's lock is held during a write.
    files: Vec<(File, Mutex<u64>)>,
}

impl Extent {
    fn new(offset: u64, length: usize, file: usize) -> Self {
        Self(u128::from(offset) | ((length as u128) << 64) | ((file as u128) << 96))
    }

    fn offset(self) -> u64 {
        self.0 as u64
    }

    pub fn length(self) -> usize {
        (self.0 >> 64) as u32 as usize
    }

    fn file(self) -> usize {
        (self.0 >> 96) as usize
    }
}

impl Scratch {
    pub fn new(folder: &Path, display_path: &Path, threads: usize) -> Result<Self> {
        let file = |_| tempfile::tempfile_in(folder).map(|file| (file, Mutex::new(0)));
        let files: io::Result<_> = (0..threads.min(MAX_FILES)).map(file).collect();
        Ok(Self {
            display_path: display_path.to_owned(),
            files: files.cannot("write scratch files in", display_path)?,
        })
    }

    pub fn is_unused(&self) -> bool {
        self.files.iter().all(|(_, length)| *length.lock() == 0)
    }

    /// Appends `parts` and a link to `previous` to any file that is not busy.
    pub fn write(&self, parts: [&[u8]; 2], previous: Option<Extent>) -> Result<Extent> {
        let mut free = self.files.iter().enumerate();
        let free = free.find_map(|(index, (_, length))| Some((index, length.try_lock()?)));
        let (index, mut end) = free.unwrap_or_else(|| {
            let index = rand::random_range(..self.files.len());
            (index, self.files[index].1.lock())
        });
        let link = previous.map_or(0, |extent| extent.0).to_le_bytes();
        let mut slices = [parts[0], parts[1], &link].map(IoSlice::new);
        let mut left = &mut slices[..];
        let length = parts[0].len() + parts[1].len() + LINK_BYTES;
        page_cache::allocate_ahead(&self.files[index].0, *end..*end + length as u64);
        while !left.is_empty() {
            let written = (&self.files[index].0).write_vectored(left);
            let written = written.cannot("write scratch files in", &self.display_path)?;
            IoSlice::advance_slices(&mut left, written);
        }
        let extent = Extent::new(*end, length, index);
        page_cache::write_behind(
            &self.files[index].0,
            *end..*end + length as u64,
            self.cached_bytes_per_file(),
        );
        *end += length as u64;
        Ok(extent)
    }

    /// Reads an extent into `into`, which must have its length. Returns the previous extent.
    pub fn read(&self, extent: Extent, into: &mut [u8]) -> Result<Option<Extent>> {
        let file = self.files.get(extent.file());
        let (file, _) = file.ok_or_else(|| self.damaged())?;
        (file.read_exact_at(into, extent.offset()))
            .cannot("read scratch files in", &self.display_path)?;
        let start = extent.offset();
        page_cache::release(
            file,
            start.max(self.cached_bytes_per_file())..start + into.len() as u64,
        );
        let link = Extent(u128::from_le_bytes(
            *into.last_chunk().ok_or_else(|| self.damaged())?,
        ));
        Ok((link.length() >= LINK_BYTES).then_some(link))
    }

    fn cached_bytes_per_file(&self) -> u64 {
        PAGE_CACHE_BYTES / self.files.len() as u64
    }

    pub fn damaged(&self) -> Failure {
        let folder = self.display_path.display();
        failed(format!(
            "a scratch file in {folder} does not hold what was written to it"
        ))
    }
}

impl Drop for Scratch {
    /// Closes the files side by side, since freeing their pages takes a while.
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            for file in self.files.drain(..) {
                // If no thread can be started, the file is closed here.
                let closing = std::thread::Builder::new().spawn_scoped(scope, || drop(file));
                closing.ok();
            }
        });
    }
}
