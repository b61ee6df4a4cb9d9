//! Reading records. Every marker, length, zero of padding, count and checksum is checked.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use zwerm_core::cluster::shell_word;
use zwerm_proto::Failure;
use zwerm_proto::units::show_size;

use super::{Batch, BlockSum, CHECKSUMS, Checksums, Entry, HEADER, Index, MARKER, OVERHEAD};
use crate::{Cannot, Control, Result, failed};

/// A listed file, if it has the size that the index gives.
pub fn open_file(index: &Index, entry: &Entry, control: &Control) -> Result<File> {
    let path = index.path(entry);
    if path
        .metadata()
        .is_err_and(|e| e.kind() == ErrorKind::NotFound)
    {
        let folder = shell_word(&index.folder.to_string_lossy());
        return Err(
            failed(format!("{} is listed, and missing", path.display())).hint(format!(
                "put it back, or drop it with `zwerm data compact {folder}`"
            )),
        );
    }
    let file = control.open(&path)?;
    let (has, needs) = (
        file.metadata().cannot("read", &path)?.len(),
        entry.file_bytes(),
    );
    let (path, offset) = (path.display(), has.min(needs));
    match has.cmp(&needs) {
        std::cmp::Ordering::Equal => Ok(file),
        std::cmp::Ordering::Less => Err(failed(format!(
            "{path} is truncated at offset {offset}: its blocks take {needs} bytes"
        ))),
        std::cmp::Ordering::Greater => Err(failed(format!(
            "{path} is damaged at offset {offset}: it goes on beyond its last block"
        ))),
    }
}

/// Of some blocks of one file.
pub struct Scanner {
    file: File,
    pub path: PathBuf,
    block_size: u64,
    /// What is still to be read, and where the last batch began.
    pub left: Range<u64>,
    began: u64,
    is_in_padding: bool,
    /// A longer record is refused.
    pub limit: usize,
    /// The records so far, and their `nbytes`.
    pub counts: (u64, u64),
    /// With these, a block is checked when its last record has been read.
    checksums: Option<Arc<Checksums>>,
    /// Of the present block so far.
    sum: BlockSum,
}

impl Scanner {
    pub fn new(file: File, path: PathBuf, block_size: u64, blocks: Range<u64>) -> Self {
        Self {
            file,
            path,
            block_size,
            left: blocks.start * block_size..blocks.end * block_size,
            began: 0,
            is_in_padding: false,
            limit: usize::MAX,
            counts: (0, 0),
            checksums: None,
            sum: BlockSum::default(),
        }
    }

    /// `blocks` count from the start of the entry's file.
    pub fn of(file: File, index: &Index, entry: &Entry, blocks: Range<u64>) -> Self {
        Self {
            checksums: entry.checksums.clone(),
            ..Self::new(file, index.path(entry), entry.block_size, blocks)
        }
    }

    /// Where the records end that have been held against their checksums, if there are any.
    pub fn checked_until(&self) -> u64 {
        match self.checksums {
            Some(_) => self.left.start - u64::from(self.sum.bytes),
            None => u64::MAX,
        }
    }

    fn end_block(&mut self, block: u64) -> Result<()> {
        let found = std::mem::take(&mut self.sum);
        let expected = self
            .checksums
            .as_ref()
            .map(|all| all.blocks[block as usize]);
        let Some(expected) = expected.filter(|expected| *expected != found) else {
            return Ok(());
        };
        let cause = match found.records == expected.records {
            true => format!("the block does not match its checksum in {CHECKSUMS}"),
            false => format!(
                "the block has {} records, and {CHECKSUMS} lists {}",
                found.records, expected.records
            ),
        };
        Err(self.damaged(block * self.block_size, &cause))
    }

    /// Reads `size` bytes, or one record if that is longer. A stretch of padding leaves the batch
    /// empty. It is false at the end.
    pub fn fill(&mut self, batch: &mut Batch, size: usize) -> Result<bool> {
        batch.spans.clear();
        self.began = self.left.start;
        let size = size.max(2 * HEADER) as u64;
        self.read(batch, size.min(self.left.end - self.began) as usize)?;
        let mut at = 0;
        while let Some(&first) = batch.bytes.get(at) {
            let offset = self.began + at as u64;
            let room = self.block_size - offset % self.block_size;
            if self.is_in_padding || first == 0 {
                let zeros = &batch.bytes[at..batch.bytes.len().min(at + room as usize)];
                if zeros.iter().fold(0, |all, byte| all | byte) != 0 {
                    let stray = zeros.iter().take_while(|byte| **byte == 0).count() as u64;
                    return Err(self.damaged(offset + stray, "data follows the end of a block"));
                }
                if !self.is_in_padding {
                    self.end_block(offset / self.block_size)?;
                }
                (at, self.is_in_padding) = (at + zeros.len(), (zeros.len() as u64) < room);
                continue;
            } else if first != MARKER || room < OVERHEAD {
                return Err(self.damaged(offset, "no record starts there"));
            }
            let Some(length) = batch.bytes[at + 1..].first_chunk() else {
                break;
            };
            let length = u32::from_le_bytes(*length) as usize;
            let end = at + HEADER + length;
            if length as u64 + OVERHEAD > room {
                return Err(self.damaged(offset, "a record runs beyond its block"));
            } else if length > self.limit {
                return Err(self.too_long(offset, length));
            } else if end > batch.bytes.len() {
                if at > 0 {
                    break;
                }
                self.read(batch, end)?;
            }
            if self.checksums.is_some() {
                self.sum.add(&batch.bytes[at..end]);
            }
            batch.spans.push((at + HEADER) as u32..end as u32);
            self.counts = (self.counts.0 + 1, self.counts.1 + 4 + length as u64);
            at = end;
        }
        self.left.start += at as u64;
        Ok(at > 0)
    }

    /// Of a record of the last batch.
    pub fn offset_of(&self, batch: &Batch, index: usize) -> u64 {
        self.began + u64::from(batch.spans[index].start) - HEADER as u64
    }

    pub fn damaged(&self, offset: u64, cause: &str) -> Failure {
        let path = self.path.display();
        failed(format!("{path} is damaged at offset {offset}: {cause}"))
    }

    fn too_long(&self, offset: u64, length: usize) -> Failure {
        let (path, limit) = (self.path.display(), show_size(self.limit as u64));
        failed(format!(
            "{path}, offset {offset}: a record has {length} bytes, and the limit is {limit}"
        ))
        .hint("a record must fit in a block, and in a sixteenth of --memory")
    }

    fn read(&self, batch: &mut Batch, length: usize) -> Result<()> {
        batch.bytes.resize(length, 0);
        match self.file.read_exact_at(&mut batch.bytes, self.began) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(self.damaged(self.began, "it has shrunk since it was opened"))
            }
            result => result.cannot(&format!("read offset {} of", self.began), &self.path),
        }
    }
}

/// All records of one file, which must be those that its entry counts.
pub struct Records {
    pub scanner: Scanner,
    expected: (u64, u64),
}

impl Records {
    pub fn open(index: &Index, entry: &Entry, control: &Control) -> Result<Self> {
        let file = open_file(index, entry, control)?;
        Ok(Self {
            scanner: Scanner::of(file, index, entry, 0..entry.blocks()),
            expected: (entry.nlines, entry.nbytes),
        })
    }

    /// As [`Scanner::fill`], and the control hears of the progress.
    pub fn fill(&mut self, batch: &mut Batch, size: usize, control: &Control) -> Result<bool> {
        let scanner = &mut self.scanner;
        let (before, has_more) = (scanner.counts.1, scanner.fill(batch, size)?);
        control.advance(scanner.counts.1 - before)?;
        if !has_more && scanner.counts != self.expected {
            let ((records, bytes), (listed, listed_bytes)) = (scanner.counts, self.expected);
            let cause = format!(
                "it ends after {records} records of {bytes} bytes, and the index lists \
                 {listed} of {listed_bytes}"
            );
            return Err(scanner.damaged(scanner.left.end, &cause));
        }
        Ok(has_more)
    }

    /// Reads on until every record before that offset has been held against its checksum.
    pub fn check_until(&mut self, offset: u64, size: usize) -> Result<()> {
        let mut batch = Batch::default();
        while self.scanner.checked_until() < offset && self.scanner.fill(&mut batch, size)? {}
        Ok(())
    }
}
