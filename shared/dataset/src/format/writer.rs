//! Writes records to a file from many threads. Space is reserved in record order, and any thread
//! may then fill its own range.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::{BlockChecksum, Checksums, FileEntry, LENGTH_BYTES, RECORD_HEADER, RECORD_MARKER};
use crate::error::{Cannot, Result};
use crate::page_cache;

/// Records are gathered into writes of up to this size. A longer payload is written directly.
const MAX_WRITE_BYTES: usize = 256 << 10;

/// How records are laid out in the file.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// CPM blocks of the given size. Long padding stays a hole in the file, and takes no disk
    /// space.
    Blocks(u64),
    /// JSON Lines: each payload is followed by a newline.
    Lines,
}

pub struct RecordWriter {
    file: File,
    /// The path that errors name, which is the job's target and not the staged file.
    display_path: PathBuf,
    framing: Framing,
    reserved: Mutex<Reserved>,
    /// The kernel allows one write to a file at a time, and would make the other threads spin.
    write_lock: Mutex<()>,
    sums: Mutex<ChecksumQueue>,
}

/// Combines the checksums of writes in file order, although the writes finish in any order.
#[derive(Default)]
struct ChecksumQueue {
    /// The checksums of the file up to `end`.
    joined: Checksums,
    end: u64,
    /// The writes that finished early: each one's end offset and checksums, keyed by its start.
    waiting: BTreeMap<u64, (u64, Checksums)>,
}

/// The end of the space reserved so far, and what it will hold.
#[derive(Clone, Copy, Default)]
struct Reserved {
    end: u64,
    records: u64,
    payload_bytes: u64,
}

impl Framing {
    /// Returns the start and end offsets of a record that follows one ending at `end`. A record
    /// that does not fit in the current block starts the next. It must fit in an empty block.
    fn place(self, end: u64, length: usize) -> (u64, u64) {
        let Self::Blocks(size) = self else {
            return (end, end + length as u64 + 1);
        };
        let record_bytes = (RECORD_HEADER + length) as u64;
        let used = end % size;
        let start = end
            + if used + record_bytes < size {
                0
            } else {
                size - used
            };
        (start, start + record_bytes)
    }
}

impl RecordWriter {
    pub fn new(file: File, display_path: PathBuf, framing: Framing) -> Self {
        Self {
            file,
            display_path,
            framing,
            reserved: Mutex::default(),
            write_lock: Mutex::default(),
            sums: Mutex::default(),
        }
    }

    /// Reserves space for the next records, given their lengths. Returns the offset to pass to
    /// [`Self::write`].
    pub fn reserve(&self, lengths: impl Iterator<Item = usize>) -> u64 {
        let reserved = &mut *self.reserved.lock();
        let from = reserved.end;
        for length in lengths {
            reserved.end = self.framing.place(reserved.end, length).1;
            reserved.records += 1;
            reserved.payload_bytes += length as u64;
        }
        from
    }

    /// Accounts for the next records without writing them, since a resumed file holds them already.
    pub fn add_existing<'a>(&self, payloads: impl Iterator<Item = &'a [u8]> + Clone) {
        self.add_checksums(self.reserve(payloads.clone().map(<[u8]>::len)), payloads);
    }

    fn add_checksums<'a>(&self, from: u64, payloads: impl Iterator<Item = &'a [u8]>) {
        let Framing::Blocks(size) = self.framing else {
            return;
        };
        let mut checksums = Checksums::default();
        let mut end = from;
        for payload in payloads {
            end = self.framing.place(end, payload.len()).1;
            checksums.add_record((end / size - from / size) as usize, payload);
        }
        let sums = &mut *self.sums.lock();
        if end > from {
            sums.waiting.insert(from, (end, checksums));
        }
        while let Some((end, next)) = sums.waiting.remove(&sums.end) {
            sums.joined.append((sums.end / size) as usize, &next);
            sums.end = end;
        }
    }

    /// Writes records into the space that was reserved for them at `from`. `buffer` is scratch
    /// space.
    pub fn write<'a>(
        &self,
        from: u64,
        payloads: impl Iterator<Item = &'a [u8]> + Clone,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        self.add_checksums(from, payloads.clone());
        // Blocks are not allocated, since their padding is to stay a hole.
        if self.framing == Framing::Lines {
            let place = |end, payload: &[u8]| self.framing.place(end, payload.len()).1;
            let reserved = from..payloads.clone().fold(from, place);
            let _guard = self.write_lock.lock();
            page_cache::allocate(&self.file, reserved);
        }
        let mut first = from;
        let mut end = from;
        buffer.clear();
        for payload in payloads {
            let (start, next) = self.framing.place(end, payload.len());
            if next - first > MAX_WRITE_BYTES as u64 {
                self.write_at(first, buffer)?;
                buffer.clear();
                first = start;
            }
            buffer.resize((start - first) as usize, 0);
            if self.framing != Framing::Lines {
                buffer.push(RECORD_MARKER);
                buffer.extend_from_slice(&(payload.len() as u32).to_le_bytes());
            }
            if payload.len() > MAX_WRITE_BYTES {
                self.write_at(first, buffer)?;
                self.write_at(first + buffer.len() as u64, payload)?;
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
        self.write_at(first, buffer)?;
        // Start the writeback now, so that the final sync has little left to do.
        page_cache::write_behind(&self.file, from..end, 0);
        Ok(())
    }

    /// Removes whatever the file holds beyond the reserved space.
    pub fn truncate_to_reserved(&self) -> Result<()> {
        (self.file.set_len(self.reserved.lock().end)).cannot("write", &self.display_path)
    }

    /// Pads the last block and syncs the file. Returns its index entry, which has no name yet.
    pub fn finish(self) -> Result<FileEntry> {
        let reserved = self.reserved.into_inner();
        let mut entry = FileEntry {
            nbytes: reserved.payload_bytes + LENGTH_BYTES * reserved.records,
            nlines: reserved.records,
            ..FileEntry::default()
        };
        if let Framing::Blocks(size) = self.framing {
            entry.block_size = size;
            entry.block_end = reserved.end / size + 1;
            let mut checksums = self.sums.into_inner().joined;
            (checksums.blocks).resize(entry.blocks() as usize, BlockChecksum::default());
            entry.checksums = Some(checksums.into());
            (self.file.set_len(entry.file_bytes())).cannot("write", &self.display_path)?;
        }
        self.file.sync_all().cannot("write", &self.display_path)?;
        Ok(entry)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _guard = self.write_lock.lock();
        (self.file.write_all_at(bytes, offset)).cannot("write", &self.display_path)
    }
}
