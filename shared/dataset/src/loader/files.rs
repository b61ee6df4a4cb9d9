//! A dataset's files as they were when a reader opened them: each block's record count, and reading
//! a block.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use zwerm_proto::data::Serializer;

use super::sharding::stream_count;
use crate::error::{Cannot, Result};
use crate::format::{Batch, Checksums, FileEntry, Index, Scanner, open_file};
use crate::{Control, jobs};

/// This much of the first file goes into the fingerprint, which tells two shuffles of one dataset
/// apart.
const PREFIX_BYTES: u64 = 4_096;

pub struct DataFiles {
    /// Every unmasked entry has checksums. Those that were not stored are computed on opening.
    pub index: Index,
    /// Each unmasked file's inode, to notice a file that is replaced.
    inodes: Vec<Option<u64>>,
    prefix: Vec<u8>,
    pub serializer: Serializer,
}

impl DataFiles {
    pub fn open(folder: &Path) -> Result<Self> {
        let control = Control::default();
        let mut index = Index::read(folder, &control)?;
        let mut inodes = Vec::new();
        let mut serializer = None;
        for number in 0..index.entries.len() {
            let entry = &index.entries[number];
            if entry.mask {
                inodes.push(None);
                continue;
            }
            let metadata = open_file(&index, entry, &control)?.metadata();
            inodes.push(Some(metadata.cannot("read", &index.path(entry))?.ino()));
            if serializer.is_none() {
                serializer = jobs::serializer_of(&index, entry, &control)?;
            }
            if entry.checksums.is_none() {
                let found = jobs::scan(&index, entry, &control, |_, _| Ok(()))?;
                index.entries[number].checksums = Some(found);
            }
        }
        let mut prefix = Vec::new();
        if let Ok(file) = control.open(&index.path(&index.entries[0])) {
            file.take(PREFIX_BYTES).read_to_end(&mut prefix).ok();
        }
        Ok(Self {
            index,
            inodes,
            prefix,
            serializer: serializer.unwrap_or(Serializer::Raw),
        })
    }

    /// Identifies the first `file_count` files, so that a saved state stays valid after an append.
    pub fn fingerprint(&self, file_count: usize) -> u32 {
        let mut bytes = self.prefix.clone();
        for e in self.index.entries.iter().take(file_count) {
            bytes.extend(format!("{} {} {} {}\n", e.name, e.block_end, e.nbytes, e.nlines).bytes());
        }
        crc32fast::hash(&bytes)
    }

    fn unmasked(&self, file_count: usize) -> impl Iterator<Item = (&FileEntry, &Arc<Checksums>)> {
        let entries = self
            .index
            .entries
            .iter()
            .take(file_count)
            .filter(|e| !e.mask);
        entries.filter_map(|entry| Some((entry, entry.checksums.as_ref()?)))
    }

    /// Yields the number and the record count of each unmasked block in the first `file_count`
    /// files.
    pub fn blocks(&self, file_count: usize) -> impl Iterator<Item = (u64, u64)> {
        self.unmasked(file_count).flat_map(|(entry, checksums)| {
            (entry.block_begin..).zip(checksums.blocks.iter().map(|sum| u64::from(sum.records)))
        })
    }

    /// The number of streams for a shuffled epoch of the first `file_count` files.
    pub fn stream_count(&self, file_count: usize) -> u64 {
        let blocks = self.unmasked(file_count).flat_map(|(_, all)| &all.blocks);
        stream_count(blocks.map(|sum| sum.bytes).max().unwrap_or(0).into())
    }

    /// Returns the index of the file that holds `block`.
    fn locate(&self, block: u64) -> usize {
        (self.index.entries).partition_point(|entry| entry.block_end <= block)
    }

    /// Returns a block's record count, or `None` if the block is masked or does not exist.
    pub fn records_in(&self, block: u64) -> Option<u64> {
        let entry = self
            .index
            .entries
            .get(self.locate(block))
            .filter(|e| !e.mask)?;
        let sum = entry.checksums.as_ref()?.blocks[(block - entry.block_begin) as usize];
        Some(sum.records.into())
    }

    /// Reads an unmasked block's records, and verifies its checksum.
    pub fn read(&self, block: u64) -> Result<Batch> {
        let number = self.locate(block);
        let entry = &self.index.entries[number];
        let index = &self.index;
        let file = open_file(index, entry, &Control::default())?;
        let path = index.path(entry);
        if Some(file.metadata().cannot("read", &path)?.ino()) != self.inodes[number] {
            return Err("it was replaced after the dataset was opened").cannot("read", &path);
        }
        let block = block - entry.block_begin;
        let sums = entry.checksums.as_ref();
        let used = sums.map_or(0, |all| all.blocks[block as usize].bytes as usize);
        let mut scanner = Scanner::of(file, index, entry, block..block + 1);
        // Read one byte of padding too, since that makes the scanner verify the block.
        let mut batch = Batch::default();
        scanner.fill(&mut batch, used + 1)?;
        let start = block * entry.block_size;
        if scanner.checked_until() <= start + used as u64 {
            return Err(scanner.damaged(start, "the block does not match its checksum"));
        }
        Ok(batch)
    }
}
