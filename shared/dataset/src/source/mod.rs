//! Describes one input file of a convert or shuffle job.

mod partitions;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zwerm_core::cluster::list;
use zwerm_proto::data::TextFormat;

pub use self::partitions::Partition;
use crate::error::{Result, failed, usage_error};
use crate::format::{FileEntry, Index};

/// The path that stands for standard input.
pub const STDIN: &str = "-";

pub enum SourceKind {
    /// One data file of an existing dataset.
    Dataset(Arc<Index>, FileEntry),
    Text(TextFormat),
    Parquet,
    Arrow,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct SourceSizes {
    /// The bytes to be read, which progress is counted in.
    pub on_disk: u64,
    /// An estimate of the records' size once they are decompressed.
    pub decoded: u64,
}

pub struct Source {
    pub path: PathBuf,
    pub kind: SourceKind,
    /// `None` for a stream.
    pub sizes: Option<SourceSizes>,
    /// The memory that its decoder holds at once.
    pub decoder_memory: u64,
    /// The `--columns` that come from the file and not from its folders. If empty, all columns are
    /// kept.
    pub columns: Vec<String>,
    /// The columns that its folders' names add to every record.
    pub partitions: Vec<Partition>,
}

impl Source {
    pub fn new(path: PathBuf, kind: SourceKind) -> Self {
        Self {
            path,
            kind,
            sizes: None,
            decoder_memory: 0,
            columns: Vec::new(),
            partitions: Vec::new(),
        }
    }

    /// The name that errors use.
    pub fn name(&self) -> &Path {
        match self.path == Path::new(STDIN) {
            true => Path::new("standard input"),
            false => &self.path,
        }
    }

    /// Returns the indices of the columns to keep, given the names of all the file's columns.
    pub fn choose_columns(&self, names: &[&str]) -> Result<Vec<usize>> {
        if let Some(column) = self.columns.iter().find(|c| !names.contains(&c.as_str())) {
            let text = format!("{} has no column \"{column}\"", self.name().display());
            return Err(usage_error(text).hint(format!("it has {}", list(names))));
        }
        let is_kept = |&number: &usize| {
            self.columns.is_empty() || self.columns.iter().any(|name| name == names[number])
        };
        let kept = Vec::from_iter((0..names.len()).filter(is_kept));
        let mut seen = BTreeSet::new();
        if let Some(&twice) = kept.iter().find(|&&number| !seen.insert(names[number])) {
            let file = self.name().display();
            let name = names[twice];
            return Err(failed(format!("{file} has two columns \"{name}\"")));
        }
        Ok(kept)
    }
}
