//! Reads records from a data file, and checks every marker, length, padding byte, count and
//! checksum.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use zwerm_core::cluster::shell_word;
use zwerm_proto::Failure;
use zwerm_proto::units::show_size;

use super::{
    BLOCK_OVERHEAD, Batch, BlockChecksum, CHECKSUMS, Checksums, FileEntry, Index, LENGTH_BYTES,
    RECORD_HEADER, RECORD_MARKER,
};
use crate::Control;
use crate::error::{Cannot, Result, failed};

/// Opens a data file, and checks that it has the size that the index gives.
pub fn open_file(index: &Index, entry: &FileEntry, control: &Control) -> Result<File> {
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
    let actual = file.metadata().cannot("read", &path)?.len();
    let expected = entry.file_bytes();
    let path = path.display();
    let offset = actual.min(expected);
    match actual.cmp(&expected) {
        std::cmp::Ordering::Equal => Ok(file),
        std::cmp::Ordering::Less => Err(failed(format!(
            "{path} is truncated at offset {offset}: its blocks take {expected} bytes"
        ))),
        std::cmp::Ordering::Greater => Err(failed(format!(
            "{path} is damaged at offset {offset}: it goes on beyond its last block"
        ))),
    }
}

/// A number of records, and their size as [`FileEntry::nbytes`] counts it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Counts {
    records: u64,
    nbytes: u64,
}

/// Reads a range of blocks from one file, a batch of records at a time.
pub struct Scanner {
    file: File,
    pub path: PathBuf,
    block_size: u64,
    /// The range of the file that is still to be read.
    pub remaining: Range<u64>,
    /// The file offset at which the latest batch starts.
    batch_offset: u64,
    /// Whether the latest batch ended inside a block's padding.
    is_in_padding: bool,
    /// A longer record is refused.
    pub limit: usize,
    /// The records read so far.
    counts: Counts,
    /// If present, each block is checked once its last record has been read.
    checksums: Option<Arc<Checksums>>,
    /// The checksum of the current block's records so far.
    block_sum: BlockChecksum,
}

impl Scanner {
    pub fn new(file: File, path: PathBuf, block_size: u64, blocks: Range<u64>) -> Self {
        Self {
            file,
            path,
            block_size,
            remaining: blocks.start * block_size..blocks.end * block_size,
            batch_offset: 0,
            is_in_padding: false,
            limit: usize::MAX,
            counts: Counts::default(),
            checksums: None,
            block_sum: BlockChecksum::default(),
        }
    }

    /// Like [`Self::new`], but also verifies the entry's checksums. `blocks` count from the start
    /// of the entry's file.
    pub fn of(file: File, index: &Index, entry: &FileEntry, blocks: Range<u64>) -> Self {
        Self {
            checksums: entry.checksums.clone(),
            ..Self::new(file, index.path(entry), entry.block_size, blocks)
        }
    }

    /// The offset up to which checksums have been verified, or `u64::MAX` if the file has none.
    pub fn checked_until(&self) -> u64 {
        match self.checksums {
            Some(_) => self.remaining.start - u64::from(self.block_sum.bytes),
            None => u64::MAX,
        }
    }

    /// Verifies the checksum of a block whose last record has been read.
    fn end_block(&mut self, block: u64) -> Result<()> {
        let found = std::mem::take(&mut self.block_sum);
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

    /// Reads the records in the next `size` bytes, or one record if that is longer. The batch is
    /// empty if those bytes are all padding. Returns `false` at the end of the range.
    pub fn fill(&mut self, batch: &mut Batch, size: usize) -> Result<bool> {
        batch.spans.clear();
        self.batch_offset = self.remaining.start;
        let size = size.max(2 * RECORD_HEADER) as u64;
        self.read(
            batch,
            size.min(self.remaining.end - self.batch_offset) as usize,
        )?;
        let mut at = 0;
        while let Some(&first) = batch.bytes.get(at) {
            let offset = self.batch_offset + at as u64;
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
                at += zeros.len();
                self.is_in_padding = (zeros.len() as u64) < room;
                continue;
            } else if first != RECORD_MARKER || room < BLOCK_OVERHEAD {
                return Err(self.damaged(offset, "no record starts there"));
            }
            let Some(length) = batch.bytes[at + 1..].first_chunk() else {
                break;
            };
            let length = u32::from_le_bytes(*length) as usize;
            let end = at + RECORD_HEADER + length;
            if length as u64 + BLOCK_OVERHEAD > room {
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
                self.block_sum.add_record(&batch.bytes[at..end]);
            }
            batch.spans.push((at + RECORD_HEADER) as u32..end as u32);
            self.counts.records += 1;
            self.counts.nbytes += LENGTH_BYTES + length as u64;
            at = end;
        }
        self.remaining.start += at as u64;
        Ok(at > 0)
    }

    /// The file offset of a record in the latest batch.
    pub fn offset_of(&self, batch: &Batch, index: usize) -> u64 {
        self.batch_offset + u64::from(batch.spans[index].start) - RECORD_HEADER as u64
    }

    pub fn damaged(&self, offset: u64, cause: &str) -> Failure {
        let path = self.path.display();
        failed(format!("{path} is damaged at offset {offset}: {cause}"))
    }

    fn too_long(&self, offset: u64, length: usize) -> Failure {
        let path = self.path.display();
        let limit = show_size(self.limit as u64);
        failed(format!(
            "{path}, offset {offset}: a record has {length} bytes, and the limit is {limit}"
        ))
        .hint("a record must fit in a block, and in a sixteenth of --memory")
    }

    fn read(&self, batch: &mut Batch, length: usize) -> Result<()> {
        batch.bytes.resize(length, 0);
        match self.file.read_exact_at(&mut batch.bytes, self.batch_offset) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(self.damaged(self.batch_offset, "it has shrunk since it was opened"))
            }
            result => result.cannot(&format!("read offset {} of", self.batch_offset), &self.path),
        }
    }
}

/// Reads a whole data file, and checks at its end that it held what the index says.
pub struct FileReader {
    pub scanner: Scanner,
    expected: Counts,
}

impl FileReader {
    pub fn open(index: &Index, entry: &FileEntry, control: &Control) -> Result<Self> {
        let file = open_file(index, entry, control)?;
        Ok(Self {
            scanner: Scanner::of(file, index, entry, 0..entry.blocks()),
            expected: Counts {
                records: entry.nlines,
                nbytes: entry.nbytes,
            },
        })
    }

    /// Like [`Scanner::fill`], and also reports progress to `control`.
    pub fn fill(&mut self, batch: &mut Batch, size: usize, control: &Control) -> Result<bool> {
        let scanner = &mut self.scanner;
        let before = scanner.counts.nbytes;
        let has_more = scanner.fill(batch, size)?;
        control.advance(scanner.counts.nbytes - before)?;
        if !has_more && scanner.counts != self.expected {
            let Counts {
                records,
                nbytes: bytes,
            } = scanner.counts;
            let Counts {
                records: listed,
                nbytes: listed_bytes,
            } = self.expected;
            let cause = format!(
                "it ends after {records} records of {bytes} bytes, and the index lists \
                 {listed} of {listed_bytes}"
            );
            return Err(scanner.damaged(scanner.remaining.end, &cause));
        }
        Ok(has_more)
    }

    /// Reads on until the checksums of all records before `offset` have been verified.
    pub fn check_until(&mut self, offset: u64, size: usize) -> Result<()> {
        let mut batch = Batch::default();
        while self.scanner.checked_until() < offset {
            if !self.scanner.fill(&mut batch, size)? {
                break;
            }
        }
        Ok(())
    }
}
