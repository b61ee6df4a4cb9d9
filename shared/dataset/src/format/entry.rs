//! One line of the index, which describes one data file.

use std::sync::Arc;

use serde::Deserialize;

use super::{Checksums, LENGTH_BYTES};

/// The field names are those of CPM's format.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct FileEntry {
    #[serde(rename = "file_name")]
    pub name: String,
    /// The file's range of blocks. Blocks are numbered across all files of the dataset.
    pub block_begin: u64,
    pub block_end: u64,
    /// The payloads' total length, plus [`LENGTH_BYTES`] for each record.
    pub nbytes: u64,
    /// The number of records.
    pub nlines: u64,
    /// Readers skip a masked file.
    pub mask: bool,
    pub block_size: u64,
    /// Keys that other programs added, as JSON text that is written back unchanged.
    #[serde(skip)]
    pub unknown_keys: String,
    /// Loaded from `meta.crc`. Files that other programs wrote have none.
    #[serde(skip)]
    pub checksums: Option<Arc<Checksums>>,
}

impl FileEntry {
    pub fn blocks(&self) -> u64 {
        self.block_end - self.block_begin
    }

    pub fn file_bytes(&self) -> u64 {
        self.blocks() * self.block_size
    }

    pub fn payload_bytes(&self) -> u64 {
        self.nbytes
            .saturating_sub(self.nlines.saturating_mul(LENGTH_BYTES))
    }
}
