//! The `info` job, which describes a dataset without reading all of it.

use std::path::Path;

use zwerm_core::cluster::list;
use zwerm_proto::data::{FileInfo, Info, Listed, Sizes};

use super::{READ_BYTES, serializer_of};
use crate::Control;
use crate::error::{Result, usage_error};
use crate::format::{Batch, FileEntry, Index, Scanner, open_file};

/// Record sizes come from the starts of this many blocks.
const SAMPLED_BLOCKS: u64 = 32;
const MAX_WORLD_SIZE: usize = 1 << 16;

/// Describes the dataset. With a `world_size`, it also shows what each rank would read.
pub fn info(folder: &Path, world_size: Option<usize>, control: &Control) -> Result<Info> {
    if world_size.is_some_and(|size| !(1..=MAX_WORLD_SIZE).contains(&size)) {
        return Err(usage_error(format!(
            "a world size is from 1 to {MAX_WORLD_SIZE}"
        )));
    }
    let index = Index::read(folder, control)?;
    let file = |entry: &FileEntry| {
        let found = serializer_of(&index, entry, control);
        FileInfo {
            name: entry.name.clone(),
            masked: entry.mask,
            missing: !index.path(entry).exists(),
            has_checksums: entry.checksums.is_some(),
            blocks: entry.blocks(),
            block_size: entry.block_size,
            records: entry.nlines,
            payload_bytes: entry.payload_bytes(),
            serializer: found.clone().ok().flatten(),
            trouble: found.err().map(|failure| failure.message),
        }
    };
    let files: Vec<_> = index.entries.iter().map(file).collect();
    let is_readable = |file: &&FileInfo| !file.masked && !file.missing;
    let readable = || files.iter().filter(is_readable);
    let entries = index.entries.iter().zip(&files);
    let entries: Vec<_> = entries
        .filter(|(_, f)| is_readable(f))
        .map(|(e, _)| e)
        .collect();
    let mut kinds = readable().filter_map(|file| file.serializer);
    let serializer = kinds.next();
    let mut warnings = Vec::new();
    warnings.extend(files.iter().filter_map(|file| file.trouble.clone()));
    if kinds.any(|kind| Some(kind) != serializer) {
        warnings.push("its files have different serializers".to_owned());
    }
    let rank_blocks = world_size.map(|size| blocks_by_rank(&entries, size as u64));
    let idle: Vec<_> = (0..)
        .zip(rank_blocks.iter().flatten())
        .filter(|(_, n)| **n == 0)
        .collect();
    if !idle.is_empty() {
        warnings.push(format!(
            "with CPM's own readers, {} {} would get no block; zwerm's readers share evenly",
            if idle.len() == 1 { "rank" } else { "ranks" },
            list(idle.iter().map(|(rank, _)| rank))
        ));
    }
    let records: u64 = readable().map(|file| file.records).sum();
    let records_by_rank = |size: u64| {
        (0..size)
            .map(|rank| (records + size - 1 - rank) / size)
            .collect()
    };
    Ok(Info {
        folder: folder.display().to_string(),
        records,
        rank_records: world_size.map(|size| records_by_rank(size as u64)),
        payload_bytes: readable().map(|file| file.payload_bytes).sum(),
        blocks: readable().map(|file| file.blocks).sum(),
        serializer,
        sizes: sample_sizes(&index, &entries, control),
        rank_blocks,
        warnings,
        files,
    })
}

/// Counts each rank's blocks under CPM's own readers, where block `b` goes to rank `b % size`.
fn blocks_by_rank(entries: &[&FileEntry], size: u64) -> Vec<u64> {
    let blocks_below = |end: u64, rank: u64| (end + size - 1 - rank) / size;
    let blocks_of_rank = |rank| {
        entries
            .iter()
            .map(move |e| blocks_below(e.block_end, rank) - blocks_below(e.block_begin, rank))
    };
    (0..size).map(|rank| blocks_of_rank(rank).sum()).collect()
}

/// Estimates the records' sizes from evenly spaced blocks.
fn sample_sizes(index: &Index, entries: &[&FileEntry], control: &Control) -> Option<Sizes> {
    let all: u64 = entries.iter().map(|entry| entry.blocks()).sum();
    let mut sizes = Vec::new();
    let mut batch = Batch::default();
    let mut blocks_before = 0;
    let step = all.div_ceil(SAMPLED_BLOCKS).max(1);
    for entry in entries {
        let first = u64::next_multiple_of(blocks_before, step) - blocks_before;
        for block in (first..entry.blocks()).step_by(step as usize) {
            let file = open_file(index, entry, control).ok()?;
            let mut scanner =
                Scanner::new(file, index.path(entry), entry.block_size, block..block + 1);
            scanner.fill(&mut batch, READ_BYTES / 4).ok()?;
            sizes.extend(batch.iter().map(|payload| payload.len() as u64));
        }
        blocks_before += entry.blocks();
    }
    sizes.sort_unstable();
    Some(Sizes {
        sampled: sizes.len() as u64,
        least: *sizes.first()?,
        median: sizes[sizes.len() / 2],
        most: *sizes.last()?,
    })
}

/// Summarizes a dataset from its index alone, for `zwerm data list`.
pub fn listed(folder: &Path, control: &Control) -> Listed {
    match Index::read(folder, control) {
        Ok(index) => Listed {
            files: index.entries.len(),
            records: index.records(),
            payload_bytes: index.payload_bytes(),
            ..Listed::default()
        },
        Err(failure) => Listed {
            trouble: Some(failure.message),
            ..Listed::default()
        },
    }
}
