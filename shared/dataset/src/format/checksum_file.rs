//! Reads and writes `meta.crc`, which holds each data file's checksums as one line of JSON.
//!
//! CPM's own tools ignore this file, and may change the index without updating it. So each line
//! repeats its index entry's sizes, and is used only while they match.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::shell_word;
use zwerm_proto::units::show_size;

use super::FileEntry;
use super::checksums::{BlockChecksum, Checksums};
use crate::Control;
use crate::error::{Cannot, Result, failed};

pub const CHECKSUMS: &str = "meta.crc";

const VERSION: u32 = 1;

/// A larger checksum file is refused.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    file_name: String,
    nbytes: u64,
    nlines: u64,
    block_size: u64,
    digest: u64,
    blocks: Vec<BlockChecksum>,
}

impl Line {
    fn parse(text: &[u8]) -> std::result::Result<Self, String> {
        let line: Self = serde_json::from_slice(text).map_err(|_| "it is damaged".to_owned())?;
        if line.version != VERSION {
            return Err(format!("it has version {}, which is unknown", line.version));
        }
        let total = |part: fn(&BlockChecksum) -> u32| -> u64 {
            line.blocks.iter().map(|sum| u64::from(part(sum))).sum()
        };
        let fits = |sum: &BlockChecksum| u64::from(sum.bytes) < line.block_size;
        let adds_up = total(|sum| sum.records) == line.nlines
            && Some(total(|sum| sum.bytes)) == line.nbytes.checked_add(line.nlines);
        match adds_up && line.blocks.iter().all(fits) {
            true => Ok(line),
            false => Err("its figures do not add up".to_owned()),
        }
    }

    fn describes(&self, entry: &FileEntry) -> bool {
        (self.nbytes, self.nlines, self.block_size)
            == (entry.nbytes, entry.nlines, entry.block_size)
            && self.blocks.len() as u64 == entry.blocks()
    }
}

/// Gives each entry its checksums, if the folder has them.
pub fn attach(folder: &Path, entries: &mut [FileEntry], control: &Control) -> Result<()> {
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
        let line = lines
            .remove(&entry.name)
            .filter(|line| line.describes(entry));
        entry.checksums =
            line.map(|Line { blocks, digest, .. }| Arc::new(Checksums { blocks, digest }));
    }
    Ok(())
}

/// Returns the file's text, with a line for each entry that has checksums.
pub fn to_text<'a>(entries: impl IntoIterator<Item = &'a FileEntry>) -> String {
    let line = |entry: &FileEntry| {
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
