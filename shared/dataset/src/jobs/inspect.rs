//! Info, verify and cat, which change nothing.

use std::path::Path;

use zwerm_core::cluster::{count, list, shell_word};
use zwerm_proto::data::{FileInfo, Info, Listed, Printing, Report, Serializer, Sizes};
use zwerm_proto::units::show_size;

use super::{PIECE, records, serializer_of};
use crate::format::{Batch, Entry, Index, Records, Scanner, open_file};
use crate::value::{Json, Nowhere, Undecodable, decode};
use crate::{Control, Result, failed, wrong};

/// Record sizes come from the starts of this many blocks.
const SAMPLED_BLOCKS: u64 = 32;
const PART: usize = 128 << 10;
const MAX_WORLD: usize = 1 << 16;

pub fn info(folder: &Path, world_size: Option<usize>, control: &Control) -> Result<Info> {
    if world_size.is_some_and(|size| !(1..=MAX_WORLD).contains(&size)) {
        return Err(wrong(format!("a world size is from 1 to {MAX_WORLD}")));
    }
    let index = Index::read(folder, control)?;
    let file = |entry: &Entry| {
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
    let is_read = |file: &&FileInfo| !file.masked && !file.missing;
    let read = || files.iter().filter(is_read);
    let entries = index.entries.iter().zip(&files);
    let entries: Vec<_> = entries
        .filter(|(_, f)| is_read(f))
        .map(|(e, _)| e)
        .collect();
    let mut kinds = read().filter_map(|file| file.serializer);
    let (serializer, mut warnings) = (kinds.next(), Vec::new());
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
    let records: u64 = read().map(|file| file.records).sum();
    let shares = |size: u64| {
        (0..size)
            .map(|rank| (records + size - 1 - rank) / size)
            .collect()
    };
    Ok(Info {
        folder: folder.display().to_string(),
        records,
        rank_records: world_size.map(|size| shares(size as u64)),
        payload_bytes: read().map(|file| file.payload_bytes).sum(),
        blocks: read().map(|file| file.blocks).sum(),
        serializer,
        sizes: sample_sizes(&index, &entries, control),
        rank_blocks,
        warnings,
        files,
    })
}

fn blocks_by_rank(entries: &[&Entry], size: u64) -> Vec<u64> {
    let below = |end: u64, rank: u64| (end + size - 1 - rank) / size;
    let own = |rank| {
        entries
            .iter()
            .map(move |e| below(e.block_end, rank) - below(e.block_begin, rank))
    };
    (0..size).map(|rank| own(rank).sum()).collect()
}

fn sample_sizes(index: &Index, entries: &[&Entry], control: &Control) -> Option<Sizes> {
    let all: u64 = entries.iter().map(|entry| entry.blocks()).sum();
    let (mut sizes, mut batch, mut passed) = (Vec::new(), Batch::default(), 0);
    let step = all.div_ceil(SAMPLED_BLOCKS).max(1);
    for entry in entries {
        let first = u64::next_multiple_of(passed, step) - passed;
        for block in (first..entry.blocks()).step_by(step as usize) {
            let file = open_file(index, entry, control).ok()?;
            let mut scanner =
                Scanner::new(file, index.path(entry), entry.block_size, block..block + 1);
            scanner.fill(&mut batch, PIECE / 4).ok()?;
            sizes.extend(batch.iter().map(|payload| payload.len() as u64));
        }
        passed += entry.blocks();
    }
    sizes.sort_unstable();
    Some(Sizes {
        sampled: sizes.len() as u64,
        least: *sizes.first()?,
        median: sizes[sizes.len() / 2],
        most: *sizes.last()?,
    })
}

/// Every file, masked ones too. It goes on after a damaged one, and names them all.
pub fn verify(folder: &Path, control: &Control) -> Result<Report> {
    control.gauge.begin("looking", folder.display(), None);
    let (index, mut report) = (Index::read(folder, control)?, Report::default());
    let total = index.entries.iter().map(|entry| entry.nbytes).sum();
    control
        .gauge
        .begin("verifying", folder.display(), Some(total));
    let (mut failures, mut unchecked, mut kinds) = (Vec::new(), 0, Vec::new());
    for entry in &index.entries {
        control.gauge.turn_to(&index.path(entry));
        let check = |kind, payload: &[u8]| {
            kinds.extend((!entry.mask && !kinds.contains(&kind)).then_some(kind));
            match decode(kind, payload, &mut Nowhere) {
                Err(Undecodable::Foreign(_)) => unchecked += 1,
                result => result?,
            }
            Ok(true)
        };
        failures.extend(each_record(&index, entry, (None, false), control, check).err());
        control.check()?;
    }
    if kinds.len() > 1 {
        failures.push(failed(format!(
            "{} mixes {} records",
            folder.display(),
            list(kinds)
        )));
    }
    if let Some(mut first) = failures.first().cloned() {
        first.message = list(failures.iter().map(|failure| &failure.message));
        return Err(first);
    } else if unchecked > 0 {
        report.note(format!(
            "more than plain data, and not decoded: {}",
            records(unchecked)
        ));
    }
    let unsummed: Vec<_> = (index.entries.iter())
        .filter(|entry| entry.checksums.is_none())
        .map(|entry| &entry.name)
        .collect();
    let verdict = if unsummed.is_empty() {
        "is sound"
    } else {
        "is well-formed"
    };
    if !unsummed.is_empty() {
        report.note(format!(
            "{} no checksums, so a changed byte may have gone unnoticed; `zwerm data checksum {}` \
             adds them",
            match &unsummed[..] {
                [name] => format!("{name} has"),
                names => format!("{} have", list(names)),
            },
            shell_word(&folder.to_string_lossy())
        ));
    }
    report.records = index.records();
    report.bytes = index.payload_bytes();
    let (files, size) = (count(index.entries.len(), "file"), show_size(report.bytes));
    let (shown, count) = (folder.display(), records(report.records));
    report.text = format!("{shown} {verdict}: {files}, with {count} ({size}) to read");
    Ok(report)
}

/// From its index alone.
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

/// Gives the records as JSON Lines, in the written order, for as long as `take` says true. The
/// text comes in parts of about [`PART`] bytes, which may end inside a line.
pub fn print(job: &Printing, control: &Control, mut take: impl FnMut(&str) -> bool) -> Result<()> {
    control.gauge.begin("reading", job.folder.display(), None);
    let index = Index::read(&job.folder, control)?;
    for entry in index.unmasked() {
        open_file(&index, entry, control)?;
    }
    let (mut line, mut text, mut left) = (Vec::new(), String::new(), job.limit.unwrap_or(u64::MAX));
    let mut show = |kind, payload: &[u8]| {
        line.clear();
        let mut json = Json::new(&mut line);
        json.is_for_terminal = job.for_terminal;
        decode(kind, payload, &mut json)?;
        let line = String::from_utf8_lossy(&line);
        text.extend([
            &line[..line.floor_char_boundary(job.width.unwrap_or(usize::MAX))],
            "\n",
        ]);
        let mut sent = 0;
        while text.len() - sent >= PART {
            let end = text.floor_char_boundary(sent + PART);
            if !take(&text[std::mem::replace(&mut sent, end)..end]) {
                text.clear();
                return Ok(false);
            }
        }
        text.drain(..sent);
        left -= 1;
        Ok(left > 0)
    };
    let mut going = Ok(job.limit != Some(0));
    for entry in index.unmasked() {
        if going == Ok(true) {
            going = each_record(&index, entry, (job.serializer, true), control, &mut show);
        }
    }
    if !text.is_empty() {
        take(&text);
    }
    going.map(drop)
}

/// It is false if `visit` was. With `checks_ahead`, `visit` sees no record of a block that fails
/// its checksum: a second reader runs up to a block ahead.
fn each_record(
    index: &Index,
    entry: &Entry,
    (kind, checks_ahead): (Option<Serializer>, bool),
    control: &Control,
    mut visit: impl FnMut(Serializer, &[u8]) -> std::result::Result<bool, Undecodable>,
) -> Result<bool> {
    let kind = kind
        .or(serializer_of(index, entry, control)?)
        .unwrap_or(Serializer::Raw);
    let (mut source, mut batch) = (Records::open(index, entry, control)?, Batch::default());
    let mut ahead = Records::open(index, entry, control)?;
    while source.fill(&mut batch, PIECE, control)? {
        if checks_ahead {
            ahead.check_until(source.scanner.left.start, PIECE)?;
        }
        for (number, payload) in batch.iter().enumerate() {
            let (scanner, offset) = (&source.scanner, source.scanner.offset_of(&batch, number));
            match visit(kind, payload) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(Undecodable::Damaged(cause)) => {
                    return Err(scanner.damaged(offset, &format!("a {kind} record: {cause}")));
                }
                Err(Undecodable::Foreign(cause)) => {
                    let text = format!("{}, offset {offset}: {cause}", scanner.path.display());
                    return Err(failed(text).hint("--serializer raw shows the bytes"));
                }
            }
        }
    }
    Ok(true)
}
