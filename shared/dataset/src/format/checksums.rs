//! `meta.crc`: each block's checksum and record count, as a line of JSON for each data file.
//!
//! CPM's tools ignore the file, and may change the index without it. So a line repeats its entry's
//! figures, and counts only while they match.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::shell_word;
use zwerm_proto::units::show_size;

use super::{Entry, HEADER, MARKER};
use crate::{Cannot, Control, Result, failed};

pub const CHECKSUMS: &str = "meta.crc";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 256 << 20;

/// Of a block's records with their headers, without the padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub struct BlockSum {
    pub records: u32,
    pub bytes: u32,
    pub crc: u32,
}

/// Of one data file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checksums {
    pub blocks: Vec<BlockSum>,
    /// The same for the same payloads in any order.
    pub digest: u64,
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    file_name: String,
    nbytes: u64,
    nlines: u64,
    block_size: u64,
    digest: u64,
    blocks: Vec<BlockSum>,
}

impl From<[u32; 3]> for BlockSum {
    fn from([records, bytes, crc]: [u32; 3]) -> Self {
        Self {
            records,
            bytes,
            crc,
        }
    }
}

impl From<BlockSum> for [u32; 3] {
    fn from(sum: BlockSum) -> Self {
        [sum.records, sum.bytes, sum.crc]
    }
}

impl BlockSum {
    /// One more record, given with its header.
    pub fn add(&mut self, record: &[u8]) {
        self.records += 1;
        self.extend(record);
    }

    fn extend(&mut self, bytes: &[u8]) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        self.crc = hasher.finalize();
        self.bytes += bytes.len() as u32;
    }

    /// `next` is of the records that follow in the same block.
    fn join(&mut self, next: Self) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.combine(&Hasher::new_with_initial_len(next.crc, next.bytes.into()));
        self.crc = hasher.finalize();
        self.records += next.records;
        self.bytes += next.bytes;
    }
}

impl Checksums {
    /// Adds a payload to a block, which is the last one or a later one.
    pub fn add(&mut self, block: usize, payload: &[u8]) {
        self.blocks.resize(block + 1, BlockSum::default());
        let [a, b, c, d] = (payload.len() as u32).to_le_bytes();
        let header: [u8; HEADER] = [MARKER, a, b, c, d];
        self.blocks[block].add(&header);
        self.blocks[block].extend(payload);
        self.digest = self.digest.wrapping_add(xxh3_64(payload));
    }

    /// Adds the sums of the records that follow, whose block 0 is the block `first` here.
    pub fn join(&mut self, first: usize, next: &Self) {
        let length = self.blocks.len().max(first + next.blocks.len());
        self.blocks.resize(length, BlockSum::default());
        for (own, next) in self.blocks[first..].iter_mut().zip(&next.blocks) {
            own.join(*next);
        }
        self.digest = self.digest.wrapping_add(next.digest);
    }
}

impl Line {
    fn parse(text: &[u8]) -> std::result::Result<Self, String> {
        let line: Self = serde_json::from_slice(text).map_err(|_| "it is damaged".to_owned())?;
        if line.version != VERSION {
            return Err(format!("it has version {}, which is unknown", line.version));
        }
        let total = |part: fn(&BlockSum) -> u32| -> u64 {
            line.blocks.iter().map(|sum| u64::from(part(sum))).sum()
        };
        let fits = |sum: &BlockSum| u64::from(sum.bytes) < line.block_size;
        let adds_up = total(|sum| sum.records) == line.nlines
            && Some(total(|sum| sum.bytes)) == line.nbytes.checked_add(line.nlines);
        match adds_up && line.blocks.iter().all(fits) {
            true => Ok(line),
            false => Err("its figures do not add up".to_owned()),
        }
    }

    fn is_of(&self, entry: &Entry) -> bool {
        (self.nbytes, self.nlines, self.block_size)
            == (entry.nbytes, entry.nlines, entry.block_size)
            && self.blocks.len() as u64 == entry.blocks()
    }
}

/// Gives each entry its checksums, if the folder has them.
pub fn attach(folder: &Path, entries: &mut [Entry], control: &Control) -> Result<()> {
    let path = folder.join(CHECKSUMS);
    if (path.symlink_metadata()).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(());
    }
    let mut bytes = Vec::new();
    let mut file = control.open(&path)?.take(MAX_BYTES + 1);
    file.read_to_end(&mut bytes).cannot("read", &path)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("it is over {}", show_size(MAX_BYTES))).cannot("read", &path);
    }
    let mut lines = BTreeMap::new();
    let numbered = (1..).zip(bytes.split(|byte| *byte == b'\n'));
    for (number, text) in numbered.filter(|(_, text)| !text.trim_ascii().is_empty()) {
        let line = Line::parse(text).map_err(|cause| {
            let folder = shell_word(&folder.to_string_lossy());
            failed(format!("{}, line {number}: {cause}", path.display())).hint(format!(
                "restore it, or delete it and run `zwerm data checksum {folder}`"
            ))
        })?;
        lines.insert(line.file_name.clone(), line);
    }
    for entry in entries {
        let line = lines.remove(&entry.name).filter(|line| line.is_of(entry));
        entry.checksums =
            line.map(|Line { blocks, digest, .. }| Arc::new(Checksums { blocks, digest }));
    }
    Ok(())
}

/// The file's text, for those of the entries that have checksums.
pub fn to_text<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    let line = |entry: &Entry| {
        let checksums = entry.checksums.as_ref()?;
        let line = Line {
            version: VERSION,
            file_name: entry.name.clone(),
            nbytes: entry.nbytes,
            nlines: entry.nlines,
            block_size: entry.block_size,
            digest: checksums.digest,
            blocks: checksums.blocks.clone(),
        };
        Some(serde_json::to_string(&line).ok()? + "\n")
    };
    entries.into_iter().filter_map(line).collect()
}
