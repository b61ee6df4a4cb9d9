//! Scratch files. They have no names, so nothing is left of them however the job ends.
//!
//! Each extent ends with a link to its pile's extent before, so that memory holds only the last.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use zwerm_proto::Failure;

use crate::disk::cache;
use crate::{Cannot, Result, failed};

pub const LINK: usize = 16;
/// A file takes one write at a time, so several threads need several.
const MAX_FILES: usize = 8;
/// So much may stay in the page cache, and need never reach the disk.
const CACHED: u64 = 1536 << 20;

/// Its offset, its length with the link, and its file. With no length it is none.
#[derive(Clone, Copy)]
pub struct Extent(u128);

pub struct Scratch {
    shown: PathBuf,
    /// With their lengths.
    files: Vec<(File, Mutex<u64>)>,
}

impl Extent {
    pub fn length(self) -> usize {
        (self.0 >> 64) as u32 as usize
    }
}

impl Scratch {
    pub fn new(folder: &Path, shown: &Path, threads: usize) -> Result<Self> {
        let file = |_| tempfile::tempfile_in(folder).map(|file| (file, Mutex::new(0)));
        let files: io::Result<_> = (0..threads.min(MAX_FILES)).map(file).collect();
        Ok(Self {
            shown: shown.to_owned(),
            files: files.cannot("write scratch files in", shown)?,
        })
    }

    pub fn is_unused(&self) -> bool {
        self.files.iter().all(|(_, length)| *length.lock() == 0)
    }

    pub fn write(&self, parts: [&[u8]; 2], before: Option<Extent>) -> Result<Extent> {
        let mut free = self.files.iter().enumerate();
        let free = free.find_map(|(index, (_, length))| Some((index, length.try_lock()?)));
        let (index, mut end) = free.unwrap_or_else(|| {
            let index = rand::random_range(..self.files.len());
            (index, self.files[index].1.lock())
        });
        let link = before.map_or(0, |extent| extent.0).to_le_bytes();
        let mut slices = [parts[0], parts[1], &link].map(IoSlice::new);
        let (mut left, length) = (&mut slices[..], parts[0].len() + parts[1].len() + LINK);
        while !left.is_empty() {
            let written = (&self.files[index].0).write_vectored(left);
            let written = written.cannot("write scratch files in", &self.shown)?;
            IoSlice::advance_slices(&mut left, written);
        }
        let extent = u128::from(*end) | ((length as u128) << 64) | ((index as u128) << 96);
        cache::write_behind(
            &self.files[index].0,
            *end..*end + length as u64,
            self.cached(),
        );
        *end += length as u64;
        Ok(Extent(extent))
    }

    /// `into` has the extent's length. Returns the one before.
    pub fn read(&self, extent: Extent, into: &mut [u8]) -> Result<Option<Extent>> {
        let file = self.files.get((extent.0 >> 96) as usize);
        let (file, _) = file.ok_or_else(|| self.damaged())?;
        (file.read_exact_at(into, extent.0 as u64)).cannot("read scratch files in", &self.shown)?;
        let start = extent.0 as u64;
        cache::release(file, start.max(self.cached())..start + into.len() as u64);
        let link = Extent(u128::from_le_bytes(
            *into.last_chunk().ok_or_else(|| self.damaged())?,
        ));
        Ok((link.length() >= LINK).then_some(link))
    }

    fn cached(&self) -> u64 {
        CACHED / self.files.len() as u64
    }

    pub fn damaged(&self) -> Failure {
        let folder = self.shown.display();
        failed(format!(
            "a scratch file in {folder} does not hold what was written to it"
        ))
    }
}
