//! Writes and reads a checkpoint's file. It holds the trainer's snapshot, a JSON manifest, and then
//! the manifest's length and XXH3 hash, each a little-endian u64.
//!
//! The manifest has a hash of each *block* of the snapshot, which is a fixed-size range of its
//! bytes. The file appears under its name only once it is complete and on disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use zwerm_core::training::{BLOCK, Blocks};
use zwerm_local::files;
use zwerm_proto::training::Manifest;

pub const VERSION: u32 = 1;
const FOOTER: u64 = 16;
const MAX_MANIFEST: u64 = 32 << 20;

pub fn damage(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.into())
}

/// Writes a checkpoint's file. `fill` is given each block's offset, and the buffer to put it in. If
/// the manifest has hashes, they must match.
pub fn write(
    path: &Path,
    mut manifest: Manifest,
    mut fill: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let expected = std::mem::take(&mut manifest.hashes);
    files::replace_with(path, files::SECRET, |file| {
        let mut buffer = vec![0; BLOCK];
        for (index, range) in Blocks::of(manifest.checkpoint.bytes).enumerate() {
            let block = &mut buffer[..(range.end - range.start) as usize];
            fill(range.start, block)?;
            let hash = Blocks::hash(block);
            if !expected.is_empty() && expected.get(index) != Some(&hash) {
                return Err(damage(format!("block {index} arrived damaged")));
            }
            manifest.hashes.push(hash);
            file.write_all(block)?;
        }
        let json = serde_json::to_vec(&manifest)?;
        let footer = [json.len() as u64, Blocks::hash(&json)].map(u64::to_le_bytes);
        file.write_all(&[json, footer.concat()].concat())
    })
}

/// Reads a checkpoint's snapshot. A block that does not match its hash is an error of the kind
/// `InvalidData`.
pub struct Reader {
    pub manifest: Manifest,
    file: File,
    /// The block that was last read.
    block: Vec<u8>,
    /// Its index, if it was read whole and matched its hash.
    block_index: Option<usize>,
}

impl Reader {
    /// Opens a file, and checks its manifest. A later format is an error of the kind `Unsupported`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let cut_short = || damage("it is cut short");
        let end = (file.metadata()?.len().checked_sub(FOOTER)).ok_or_else(cut_short)?;
        let mut footer = [[0; 8]; 2];
        file.read_exact_at(footer.as_flattened_mut(), end)?;
        let [length, hash] = footer.map(u64::from_le_bytes);
        if length > MAX_MANIFEST {
            return Err(cut_short());
        }
        let start = end.checked_sub(length).ok_or_else(cut_short)?;
        let mut json = vec![0; length as usize];
        file.read_exact_at(&mut json, start)?;
        if Blocks::hash(&json) != hash {
            return Err(damage("its manifest does not match its hash"));
        }
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if serde_json::from_slice::<Versioned>(&json)?.version > VERSION {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                "it is of a later zwerm",
            ));
        }
        let manifest: Manifest = serde_json::from_slice(&json)?;
        if manifest.checkpoint.bytes != start {
            return Err(cut_short());
        }
        Ok(Self {
            manifest,
            file,
            block: Vec::new(),
            block_index: None,
        })
    }

    /// Passes `range` of the snapshot to `take`, in pieces that never cross a block's end.
    pub fn read(
        &mut self,
        mut range: Range<u64>,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if range.end > self.manifest.checkpoint.bytes {
            return Err(io::Error::other("a tensor lies beyond the snapshot's end"));
        }
        while !range.is_empty() {
            let block = self.block((range.start / BLOCK as u64) as usize)?;
            let rest = &block[(range.start % BLOCK as u64) as usize..];
            let piece = &rest[..(rest.len() as u64).min(range.end - range.start) as usize];
            take(piece)?;
            range.start += piece.len() as u64;
        }
        Ok(())
    }

    /// Reads one block and checks its hash, unless it is the one that was last read.
    fn block(&mut self, index: usize) -> io::Result<&[u8]> {
        let bytes = &mut self.block;
        if self.block_index.take() != Some(index) {
            let start = index as u64 * BLOCK as u64;
            bytes.resize(
                (self.manifest.checkpoint.bytes - start).min(BLOCK as u64) as usize,
                0,
            );
            self.file.read_exact_at(bytes, start)?;
            if self.manifest.hashes.get(index) != Some(&Blocks::hash(bytes)) {
                return Err(damage(format!("block {index} does not match its hash")));
            }
        }
        self.block_index = Some(index);
        Ok(bytes)
    }
}
