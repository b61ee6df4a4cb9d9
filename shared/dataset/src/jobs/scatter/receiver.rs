//! The receiving side of a scatter, which turns a share into a dataset.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::ops::Range;
use std::path::Path;

use zwerm_core::cluster::{JobId, NodeName};
use zwerm_proto::data::{Existing, Offer, Report, Tally};
use zwerm_proto::units::show_size;

use super::{
    RecordHasher, connection_lost, folder_identity, read_length, receive_message, send_message,
    visit_records,
};
use crate::Control;
use crate::disk::{SpaceCheck, StagingDir, check_target, publish};
use crate::error::{Cannot, Result, failed, usage_error};
use crate::format::{BLOCK_OVERHEAD, Batch, Framing, Index, MAX_BLOCK_SIZE, RecordWriter, Scanner};
use crate::jobs::{READ_BYTES, check_same_serializer, records};

/// The phase in which records arrive.
pub const RECEIVING: &str = "receiving";
/// With `--replace`, this file records the job and the node that wrote the target. Nodes that share
/// a disk could otherwise replace each other's shares.
const RECEIPT: &str = ".scattered";
const SHARED_DISK_HINT: &str = "where nodes share a disk, put {node} in the target";

/// Receives a share into `target`. If the stream breaks, the error is `Unreachable`, and the
/// records so far are kept for the next attempt.
pub fn receive(
    target: &Path,
    existing: Existing,
    job: &JobId,
    node: &NodeName,
    stream: &mut (impl Read + Write),
    sender: &str,
    control: &Control,
) -> Result<Report> {
    control.gauge.begin("looking", sender, None);
    let offer = receive_message::<Offer>(stream)?;
    let mut report = Report::default();
    let shown = target.display();
    let count_shown = records(offer.records);
    if !(BLOCK_OVERHEAD..=MAX_BLOCK_SIZE).contains(&offer.block_size) {
        return Err(failed(format!(
            "{sender} offers blocks of {} bytes",
            offer.block_size
        )));
    }
    report.records = offer.records;
    check_not_shared(target, &offer, job, node)?;
    // An existing target is accepted only if it holds exactly this share already.
    if let Err(refusal) = check_target(target, existing, None, control) {
        let index = Index::read(target, control).map_err(|_| refusal.clone())?;
        control.gauge.begin("comparing", &shown, None);
        let present = hash_records(&index, 0..offer.records + 1, control)?.tally();
        send_message(stream, &present)?;
        report.bytes = index.payload_bytes();
        report.text = format!("{shown} has its share of {count_shown} already");
        let is_whole = receive_message::<u64>(stream)? == offer.records;
        return is_whole.then_some(report).ok_or(refusal);
    }
    let mut staging =
        StagingDir::resume(target).map_err(|failure| failure.hint(SHARED_DISK_HINT))?;
    let framing = Framing::Blocks(offer.block_size);
    let (mut writer, present) = reopen(&staging, &offer, target, control)?;
    send_message(stream, &present.tally())?;
    control.gauge.begin("comparing", sender, None);
    let kept: u64 = receive_message(stream)?;
    if kept != present.records {
        writer = RecordWriter::new(staging.create(0)?, target.to_owned(), framing);
    } else if kept > 0 {
        report.note(format!(
            "it went on after {} that had come before",
            records(kept)
        ));
    }
    let remaining = offer.records.saturating_sub(kept);
    let bytes = (offer.bytes as f64 * remaining as f64 / offer.records as f64) as u64;
    let mut space_check = SpaceCheck::default();
    space_check.add(target, bytes)?;
    report.space = space_check.check()?;
    control.gauge.begin(RECEIVING, sender, Some(bytes));
    let mut reader = BufReader::with_capacity(READ_BYTES / 4, stream);
    receive_records(&mut reader, remaining, &offer, &writer, control)?;
    let sent = receive_message::<Tally>(&mut reader)?;
    let mut entry = writer.finish()?;
    control.gauge.begin("verifying", &shown, Some(entry.nbytes));
    entry.name = staging
        .path(0)
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string();
    let folder = staging.files();
    let entries = vec![entry.clone()];
    if hash_records(&Index { folder, entries }, 0..u64::MAX, control)?.tally() != sent {
        staging.is_kept = false;
        return Err(failed(format!(
            "what {shown} was given is not what {sender} sent"
        )));
    }
    report.bytes = entry.payload_bytes();
    let check = |index: &_| {
        check_not_shared(target, &offer, job, node)?;
        check_same_serializer(offer.serializer, index, control).map(|()| None)
    };
    report.file = Some(publish(
        &staging, entry, target, existing, None, check, control,
    )?);
    staging.is_kept = false;
    if existing == Existing::Replace {
        let receipt = target.join(RECEIPT);
        std::fs::remove_file(&receipt).ok();
        File::create_new(&receipt)
            .and_then(|mut file| write!(file, "{job} {node}"))
            .cannot("write", &receipt)?;
    }
    report.text = format!(
        "received {count_shown} ({}) in {shown}",
        show_size(report.bytes)
    );
    Ok(report)
}

/// Opens the staged file of an earlier attempt, truncates it to its last whole record, and hashes
/// what it holds.
fn reopen(
    staging: &StagingDir,
    offer: &Offer,
    target: &Path,
    control: &Control,
) -> Result<(RecordWriter, RecordHasher)> {
    let path = staging.path(0);
    let mut hasher = RecordHasher::default();
    let mut batch = Batch::default();
    let file = match path
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.is_file())
    {
        true => File::options()
            .write(true)
            .open(&path)
            .cannot("write", target)?,
        false => staging.create(0)?,
    };
    let length = file.metadata().cannot("read", &path)?.len();
    let mut scanner = Scanner::new(control.open(&path)?, path, offer.block_size, 0..0);
    scanner.remaining.end = length;
    let writer = RecordWriter::new(file, target.to_owned(), Framing::Blocks(offer.block_size));
    control
        .gauge
        .begin("resuming", target.display(), Some(length));
    while scanner.fill(&mut batch, READ_BYTES) == Ok(true) {
        for payload in batch.iter() {
            hasher.add(payload);
        }
        writer.add_existing(batch.iter());
        control.advance(batch.bytes.len() as u64)?;
    }
    writer.truncate_to_reserved()?;
    Ok((writer, hasher))
}

/// Reads `count` length-prefixed records, and writes them in batches.
fn receive_records(
    reader: &mut impl Read,
    count: u64,
    offer: &Offer,
    writer: &RecordWriter,
    control: &Control,
) -> Result<()> {
    let mut batch = Batch::default();
    let mut buffer = Vec::new();
    for remaining in (0..count).rev() {
        let start = batch.bytes.len();
        let length = read_length(reader)?;
        if u64::from(length) + BLOCK_OVERHEAD > offer.block_size {
            return Err(failed("a record has come that does not fit in a block"));
        }
        batch.bytes.resize(start + length as usize, 0);
        reader
            .read_exact(&mut batch.bytes[start..])
            .map_err(connection_lost)?;
        batch.close(start);
        if remaining == 0 || batch.bytes.len() + 8 * batch.spans.len() >= READ_BYTES / 4 {
            writer.write(
                writer.reserve(batch.iter().map(<[u8]>::len)),
                batch.iter(),
                &mut buffer,
            )?;
            control.advance(batch.bytes.len() as u64)?;
            batch.clear();
        }
    }
    Ok(())
}

/// Refuses a target that is the source, or holds another node's share of this job.
fn check_not_shared(target: &Path, offer: &Offer, job: &JobId, node: &NodeName) -> Result<()> {
    let receipt = std::fs::read_to_string(target.join(RECEIPT)).unwrap_or_default();
    let text = match receipt.split_once(' ') {
        _ if offer.source.is_some() && folder_identity(target) == offer.source => {
            "is both the source and the target".to_owned()
        }
        Some((theirs, other)) if theirs == job.as_str() && other != node.as_str() => {
            format!("has the share of {other}")
        }
        _ => return Ok(()),
    };
    Err(usage_error(format!("{} {text}", target.display())).hint(SHARED_DISK_HINT))
}

fn hash_records(index: &Index, range: Range<u64>, control: &Control) -> Result<RecordHasher> {
    let mut hasher = RecordHasher::default();
    visit_records(index, range, control, |payload| {
        if let Some(payload) = payload {
            hasher.add(payload);
        }
        Ok(())
    })?;
    Ok(hasher)
}
