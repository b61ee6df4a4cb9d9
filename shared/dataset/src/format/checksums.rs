//! The checksums of a data file: a CRC-32 and a record count for each block, and a digest of all
//! payloads.

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{RECORD_HEADER, RECORD_MARKER};

/// The checksum of one block's records, with their headers and without the padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub struct BlockSum {
    pub records: u32,
    pub bytes: u32,
    pub crc: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checksums {
    pub blocks: Vec<BlockSum>,
    /// The sum of the payloads' hashes, which does not depend on their order.
    pub digest: u64,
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
    /// Adds a record, given with its header.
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

    /// Appends the checksum of the records that follow in the same block.
    fn join(&mut self, next: Self) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.combine(&Hasher::new_with_initial_len(next.crc, next.bytes.into()));
        self.crc = hasher.finalize();
        self.records += next.records;
        self.bytes += next.bytes;
    }
}

impl Checksums {
    /// Adds a payload to `block`, which must not lie before the last block added to.
    pub fn add(&mut self, block: usize, payload: &[u8]) {
        self.blocks.resize(block + 1, BlockSum::default());
        let [a, b, c, d] = (payload.len() as u32).to_le_bytes();
        let header: [u8; RECORD_HEADER] = [RECORD_MARKER, a, b, c, d];
        self.blocks[block].add(&header);
        self.blocks[block].extend(payload);
        self.digest = self.digest.wrapping_add(xxh3_64(payload));
    }

    /// Appends the checksums of the records that follow. Block 0 of `next` is block `first` here.
    pub fn join(&mut self, first: usize, next: &Self) {
        let length = self.blocks.len().max(first + next.blocks.len());
        self.blocks.resize(length, BlockSum::default());
        for (own, next) in self.blocks[first..].iter_mut().zip(&next.blocks) {
            own.join(*next);
        }
        self.digest = self.digest.wrapping_add(next.digest);
    }
}
