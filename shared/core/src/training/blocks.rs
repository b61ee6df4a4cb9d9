//! The hashed blocks in which a training state is sent. A joiner that changes donors keeps the
//! blocks that the new donor's state has too.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// The size of a block, in bytes.
pub const BLOCK: usize = 1 << 20;

/// The blocks of a state that a joiner has received so far, as their hashes. A block here is
/// [`BLOCK`] bytes of a snapshot, and not a layer of a model.
#[derive(Debug, Default)]
pub struct Blocks {
    /// The hashes of the first blocks, each as it was last written.
    hashes: Vec<u64>,
}

impl Blocks {
    pub fn hash(block: &[u8]) -> u64 {
        xxh3_64(block)
    }

    /// The byte range of each block of a state of that size.
    pub fn of(bytes: u64) -> impl Iterator<Item = Range<u64>> {
        (0..bytes)
            .step_by(BLOCK)
            .map(move |start| start..bytes.min(start.saturating_add(BLOCK as u64)))
    }

    /// Drops the blocks that do not fit whole in a state of the new size.
    pub fn resize(&mut self, bytes: u64) {
        self.hashes.truncate((bytes / BLOCK as u64) as usize);
    }

    pub fn hashes(&self) -> &[u64] {
        &self.hashes
    }

    /// Records a block's hash. Blocks must be written in order.
    pub fn written(&mut self, index: usize, hash: u64) {
        match self.hashes.get_mut(index) {
            Some(held) => *held = hash,
            None => self.hashes.push(hash),
        }
    }
}
