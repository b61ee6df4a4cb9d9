//! A dataset as a reader found it: how many records each block has, and the blocks themselves.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use zwerm_proto::data::Serializer;

use super::deal::stream_count;
use crate::format::{Batch, Checksums, Entry, Index, Scanner, open_file};
use crate::{Cannot, Control, Result, jobs};

/// This much of the first file tells one shuffle of a dataset from another.
const HEAD: u64 = 4_096;

pub struct Files {
    /// Every unmasked entry has checksums: stored ones, or else those taken when it was opened.
    pub index: Index,
    /// Of each unmasked file, so that one that is replaced is noticed.
    inodes: Vec<Option<u64>>,
    head: Vec<u8>,
    pub serializer: Serializer,
}

impl Files {
    pub fn open(folder: &Path) -> Result<Self> {
        let control = Control::default();
        let mut index = Index::read(folder, &control)?;
        let (mut inodes, mut serializer) = (Vec::new(), None);
        for number in 0..index.entries.len() {
            let entry = &index.entries[number];
            if entry.mask {
                inodes.push(None);
                continue;
            }
            let about = open_file(&index, entry, &control)?.metadata();
            inodes.push(Some(about.cannot("read", &index.path(entry))?.ino()));
            if serializer.is_none() {
                serializer = jobs::serializer_of(&index, entry, &control)?;
            }
            if entry.checksums.is_none() {
                let found = jobs::scan(&index, entry, &control, |_, _| Ok(()))?;
                index.entries[number].checksums = Some(found);
            }
        }
        let mut head = Vec::new();
        if let Ok(file) = control.open(&index.path(&index.entries[0])) {
            file.take(HEAD).read_to_end(&mut head).ok();
        }
        Ok(Self {
            index,
            inodes,
            head,
            serializer: serializer.unwrap_or(Serializer::Raw),
        })
    }

    /// Of the first `count` files, so that a state outlasts an append.
    pub fn fingerprint(&self, count: usize) -> u32 {
        let mut bytes = self.head.clone();
        for e in self.index.entries.iter().take(count) {
            bytes.extend(format!("{} {} {} {}\n", e.name, e.block_end, e.nbytes, e.nlines).bytes());
        }
        crc32fast::hash(&bytes)
    }

    fn unmasked(&self, count: usize) -> impl Iterator<Item = (&Entry, &Arc<Checksums>)> {
        let entries = self.index.entries.iter().take(count).filter(|e| !e.mask);
        entries.filter_map(|entry| Some((entry, entry.checksums.as_ref()?)))
    }

    /// Each unmasked block of the first `count` files, with the number of its records.
    pub fn blocks(&self, count: usize) -> impl Iterator<Item = (u64, u64)> {
        self.unmasked(count).flat_map(|(entry, checksums)| {
            (entry.block_begin..).zip(checksums.blocks.iter().map(|sum| u64::from(sum.records)))
        })
    }

    /// For a shuffled epoch of the first `count` files.
    pub fn stream_count(&self, count: usize) -> u64 {
        let blocks = self.unmasked(count).flat_map(|(_, all)| &all.blocks);
        stream_count(blocks.map(|sum| sum.bytes).max().unwrap_or(0).into())
    }

    /// The number of a block's file.
    fn locate(&self, block: u64) -> usize {
        (self.index.entries).partition_point(|entry| entry.block_end <= block)
    }

    /// `None` for a block that is masked, or not there.
    pub fn records_in(&self, block: u64) -> Option<u64> {
        let entry = self
            .index
            .entries
            .get(self.locate(block))
            .filter(|e| !e.mask)?;
        let sum = entry.checksums.as_ref()?.blocks[(block - entry.block_begin) as usize];
        Some(sum.records.into())
    }

    /// An unmasked block's records, if they match its checksum.
    pub fn read(&self, block: u64) -> Result<Batch> {
        let number = self.locate(block);
        let (entry, index) = (&self.index.entries[number], &self.index);
        let (file, path) = (
            open_file(index, entry, &Control::default())?,
            index.path(entry),
        );
        if Some(file.metadata().cannot("read", &path)?.ino()) != self.inodes[number] {
            return Err("it was replaced after the dataset was opened").cannot("read", &path);
        }
        let block = block - entry.block_begin;
        let sums = entry.checksums.as_ref();
        let used = sums.map_or(0, |all| all.blocks[block as usize].bytes as usize);
        let mut scanner = Scanner::of(file, index, entry, block..block + 1);
        // With the first byte of the padding, at which the scanner checks the block.
        let mut batch = Batch::default();
        scanner.fill(&mut batch, used + 1)?;
        let start = block * entry.block_size;
        if scanner.checked_until() <= start + used as u64 {
            return Err(scanner.damaged(start, "the block does not match its checksum"));
        }
        Ok(batch)
    }
}
