//! Writing records. Their places are handed out in order, and any thread may then fill them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::{BlockSum, Checksums, Entry, HEADER, MARKER};
use crate::disk::cache;
use crate::{Cannot, Result};

/// The bytes of one write.
const WRITE: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// Of that size. Long padding is a hole in the file, which takes no space.
    Blocks(u64),
    Lines,
}

pub struct Packer {
    file: File,
    /// The place that errors name.
    shown: PathBuf,
    framing: Framing,
    claimed: Mutex<Claimed>,
    /// A file takes one write at a time, and the kernel would make the others spin.
    writing: Mutex<()>,
    sums: Mutex<Sums>,
}

/// Writes end in any order, and their checksums are joined in the file's order.
#[derive(Default)]
struct Sums {
    /// Of the file up to `end`.
    joined: Checksums,
    end: u64,
    /// By where a write starts: where it ends, and its sums.
    waiting: BTreeMap<u64, (u64, Checksums)>,
}

#[derive(Clone, Copy, Default)]
struct Claimed {
    end: u64,
    records: u64,
    payload_bytes: u64,
}

impl Framing {
    /// Where a record starts and ends, if the one before ended at `end`. It must fit in a block.
    fn place(self, end: u64, length: usize) -> (u64, u64) {
        let Self::Blocks(size) = self else {
            return (end, end + length as u64 + 1);
        };
        let (whole, used) = ((HEADER + length) as u64, end % size);
        let start = end + if used + whole < size { 0 } else { size - used };
        (start, start + whole)
    }
}

impl Packer {
    pub fn new(file: File, shown: PathBuf, framing: Framing) -> Self {
        Self {
            file,
            shown,
            framing,
            claimed: Mutex::default(),
            writing: Mutex::default(),
            sums: Mutex::default(),
        }
    }

    /// Returns what `write` needs for records of those lengths.
    pub fn claim(&self, lengths: impl Iterator<Item = usize>) -> u64 {
        let claimed = &mut *self.claimed.lock();
        let from = claimed.end;
        for length in lengths {
            claimed.end = self.framing.place(claimed.end, length).1;
            claimed.records += 1;
            claimed.payload_bytes += length as u64;
        }
        from
    }

    /// Accounts for the next records, which the file holds already.
    pub fn adopt<'a>(&self, payloads: impl Iterator<Item = &'a [u8]> + Clone) {
        self.sum(self.claim(payloads.clone().map(<[u8]>::len)), payloads);
    }

    fn sum<'a>(&self, from: u64, payloads: impl Iterator<Item = &'a [u8]>) {
        let Framing::Blocks(size) = self.framing else {
            return;
        };
        let (mut own, mut end) = (Checksums::default(), from);
        for payload in payloads {
            end = self.framing.place(end, payload.len()).1;
            own.add((end / size - from / size) as usize, payload);
        }
        let sums = &mut *self.sums.lock();
        if end > from {
            sums.waiting.insert(from, (end, own));
        }
        while let Some((end, next)) = sums.waiting.remove(&sums.end) {
            sums.joined.join((sums.end / size) as usize, &next);
            sums.end = end;
        }
    }

    pub fn write<'a>(
        &self,
        from: u64,
        payloads: impl Iterator<Item = &'a [u8]> + Clone,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        self.sum(from, payloads.clone());
        let (mut first, mut end) = (from, from);
        buffer.clear();
        for payload in payloads {
            let (start, next) = self.framing.place(end, payload.len());
            if next - first > WRITE as u64 {
                self.put(first, buffer)?;
                buffer.clear();
                first = start;
            }
            buffer.resize((start - first) as usize, 0);
            if self.framing != Framing::Lines {
                buffer.push(MARKER);
                buffer.extend_from_slice(&(payload.len() as u32).to_le_bytes());
            }
            if payload.len() > WRITE {
                self.put(first, buffer)?;
                self.put(first + buffer.len() as u64, payload)?;
                first += (buffer.len() + payload.len()) as u64;
                buffer.clear();
            } else {
                buffer.extend_from_slice(payload);
            }
            if self.framing == Framing::Lines {
                buffer.push(b'\n');
            }
            end = next;
        }
        self.put(first, buffer)?;
        // This starts the disk on it now, so that the sync at the end has little left to do.
        cache::write_behind(&self.file, from..end, 0);
        Ok(())
    }

    /// Drops what the file has beyond the places that are claimed.
    pub fn cut_back(&self) -> Result<()> {
        (self.file.set_len(self.claimed.lock().end)).cannot("write", &self.shown)
    }

    /// Pads the last block, and syncs. The entry has no name yet.
    pub fn finish(self) -> Result<Entry> {
        let claimed = self.claimed.into_inner();
        let mut entry = Entry {
            nbytes: claimed.payload_bytes + 4 * claimed.records,
            nlines: claimed.records,
            ..Entry::default()
        };
        if let Framing::Blocks(size) = self.framing {
            (entry.block_size, entry.block_end) = (size, claimed.end / size + 1);
            let mut checksums = self.sums.into_inner().joined;
            (checksums.blocks).resize(entry.blocks() as usize, BlockSum::default());
            entry.checksums = Some(checksums.into());
            (self.file.set_len(entry.file_bytes())).cannot("write", &self.shown)?;
        }
        self.file.sync_all().cannot("write", &self.shown)?;
        Ok(entry)
    }

    fn put(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _turn = self.writing.lock();
        (self.file.write_all_at(bytes, offset)).cannot("write", &self.shown)
    }
}
