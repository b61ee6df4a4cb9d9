//! The checksums of a data file, whose blocks and records the parent module describes.
//!
//! Each block has a CRC-32 and a record count, to detect damage. The whole file has a digest, to
//! detect another file with the same records. Start at [`Checksums::add_record`].

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{RECORD_HEADER, RECORD_MARKER};

/// The checksum of one block's records, with their headers and without the padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub struct BlockChecksum {
    pub records: u32,
    pub bytes: u32,
    pub crc: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checksums {
    pub blocks: Vec<BlockChecksum>,
    /// The sum of the payloads' hashes, so a shuffled copy of a file has the same digest.
    pub digest: u64,
}

impl From<[u32; 3]> for BlockChecksum {
    fn from([records, bytes, crc]: [u32; 3]) -> Self {
        Self {
            records,
            bytes,
            crc,
        }
    }
}

impl From<BlockChecksum> for [u32; 3] {
    fn from(sum: BlockChecksum) -> Self {
        [sum.records, sum.bytes, sum.crc]
    }
}

impl BlockChecksum {
    /// Adds a record as it is stored: its header, followed by its payload.
    pub fn add_record(&mut self, record: &[u8]) {
        self.records += 1;
        self.update(record);
    }

    fn update(&mut self, bytes: &[u8]) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        self.crc = hasher.finalize();
        self.bytes += bytes.len() as u32;
    }

    /// Appends the checksum of the records that follow in the same block.
    fn append(&mut self, next: Self) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.combine(&Hasher::new_with_initial_len(next.crc, next.bytes.into()));
        self.crc = hasher.finalize();
        self.records += next.records;
        self.bytes += next.bytes;
    }
}

impl Checksums {
    /// Adds the record with that payload to `block`. Block numbers must not decrease between calls.
    pub fn add_record(&mut self, block: usize, payload: &[u8]) {
        self.blocks.resize(block + 1, BlockChecksum::default());
        let mut header = [RECORD_MARKER; RECORD_HEADER];
        header[1..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        let checksum = &mut self.blocks[block];
        checksum.records += 1;
        checksum.update(&header);
        checksum.update(payload);
        self.digest = self.digest.wrapping_add(xxh3_64(payload));
    }

    /// Appends the checksums of a later part of the file, which were computed on another thread.
    /// That part starts in `first_block`, which may also hold the last records of this part.
    pub fn append(&mut self, first_block: usize, next: &Self) {
        let length = self.blocks.len().max(first_block + next.blocks.len());
        self.blocks.resize(length, BlockChecksum::default());
        for (own, next) in self.blocks[first_block..].iter_mut().zip(&next.blocks) {
            own.append(*next);
        }
        self.digest = self.digest.wrapping_add(next.digest);
    }
}
