//! The scratch files that a shuffle spills to. They are unlinked, so nothing is left of them
//! however the job ends.
//!
//! Each spilled *extent* ends with a link to an earlier one of its pile, so memory needs to hold only
//! the ends of these [`Chains`].

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::ops::Range;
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
/// A chain reveals its extents one at a time. With this many, the disk has as many reads queued.
const CHAINS: usize = 8;

/// A spilled range: its offset, its length including the link, and its file's index. A link of
/// length 0 ends the chain.
#[derive(Clone, Copy)]
struct Extent(u128);

/// One pile's extents, which are dealt in turn to several linked lists.
#[derive(Clone, Copy, Default)]
pub struct Chains {
    /// The latest extent of each list. The first list gets the next extent.
    heads: [Option<Extent>; CHAINS],
}

/// Reads the extents of one [`Chains`], in no particular order, and prefetches those that it knows.
pub struct ExtentReader<'a> {
    scratch: &'a Scratch,
    known: VecDeque<Extent>,
}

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

    fn length(self) -> usize {
        (self.0 >> 64) as u32 as usize
    }

    fn file(self) -> usize {
        (self.0 >> 96) as usize
    }
}

impl ExtentReader<'_> {
    /// The length of the next extent, including its link, or `None` when all have been read.
    pub fn next_length(&self) -> Option<usize> {
        self.known.front().map(|extent| extent.length())
    }

    /// Reads the next extent into `into`, which must have its length.
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        let scratch = self.scratch;
        let extent = self.known.pop_front().ok_or_else(|| scratch.damaged())?;
        let file = scratch.file_of(extent)?;
        (file.read_exact_at(into, extent.offset()))
            .cannot("read scratch files in", &scratch.display_path)?;
        page_cache::release(file, scratch.uncached_range(extent));
        let link = into.last_chunk().ok_or_else(|| scratch.damaged())?;
        let earlier = Extent(u128::from_le_bytes(*link));
        if earlier.length() >= LINK_BYTES {
            self.enqueue(earlier)?;
        }
        Ok(())
    }

    fn enqueue(&mut self, extent: Extent) -> Result<()> {
        let file = self.scratch.file_of(extent)?;
        page_cache::prefetch(file, self.scratch.uncached_range(extent));
        self.known.push_back(extent);
        Ok(())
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

    /// Adds `parts` to `chains` as one extent, in any file that is not busy.
    pub fn write(&self, parts: [&[u8]; 2], chains: &mut Chains) -> Result<()> {
        let mut free = self.files.iter().enumerate();
        let free = free.find_map(|(index, (_, length))| Some((index, length.try_lock()?)));
        let (index, mut end) = free.unwrap_or_else(|| {
            let index = rand::random_range(..self.files.len());
            (index, self.files[index].1.lock())
        });
        let link = chains.heads[0].map_or(0, |extent| extent.0).to_le_bytes();
        let mut slices = [parts[0], parts[1], &link].map(IoSlice::new);
        let mut left = &mut slices[..];
        let length = parts[0].len() + parts[1].len() + LINK_BYTES;
        page_cache::allocate_ahead(&self.files[index].0, *end..*end + length as u64);
        while !left.is_empty() {
            let written = (&self.files[index].0).write_vectored(left);
            let written = written.cannot("write scratch files in", &self.display_path)?;
            IoSlice::advance_slices(&mut left, written);
        }
        chains.heads[0] = Some(Extent::new(*end, length, index));
        chains.heads.rotate_left(1);
        page_cache::write_behind(
            &self.files[index].0,
            *end..*end + length as u64,
            self.cached_bytes_per_file(),
        );
        *end += length as u64;
        Ok(())
    }

    pub fn reader(&self, chains: &Chains) -> Result<ExtentReader<'_>> {
        let mut reader = ExtentReader {
            scratch: self,
            known: VecDeque::new(),
        };
        for &head in chains.heads.iter().flatten() {
            reader.enqueue(head)?;
        }
        Ok(reader)
    }

    fn file_of(&self, extent: Extent) -> Result<&File> {
        let (file, _) = self
            .files
            .get(extent.file())
            .ok_or_else(|| self.damaged())?;
        Ok(file)
    }

    /// The part of an extent that is not kept in the page cache.
    fn uncached_range(&self, extent: Extent) -> Range<u64> {
        let start = extent.offset();
        start.max(self.cached_bytes_per_file())..start + extent.length() as u64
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
