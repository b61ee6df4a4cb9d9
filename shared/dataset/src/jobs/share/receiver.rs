//! The side of a scatter that is given a share, and makes a dataset of it.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::ops::Range;
use std::path::Path;

use zwerm_core::cluster::{JobId, NodeName};
use zwerm_proto::data::{Existing, Offer, Report, Tally};
use zwerm_proto::units::show_size;

use super::{Counter, hear, identity, length, lost, say, walk};
use crate::disk::{Needs, Stage, check_target, publish};
use crate::format::{Batch, Framing, Index, MAX_BLOCK_SIZE, OVERHEAD, Packer, Scanner};
use crate::jobs::{PIECE, check_joining, records};
use crate::{Cannot, Control, Result, failed, wrong};

/// The phase in which records arrive.
pub const RECEIVING: &str = "receiving";
/// A share that replaces a dataset leaves its job and its node in this file. Nodes that share a disk
/// could otherwise replace one another's shares.
const RECEIPT: &str = ".scattered";
const SHARED_DISK: &str = "where nodes share a disk, put {node} in the target";

/// If the stream breaks, the error is `Unreachable`, and what has come is kept for another try.
pub fn receive(
    (target, existing): (&Path, Existing),
    (job, node): (&JobId, &NodeName),
    stream: &mut (impl Read + Write),
    sender: &str,
    control: &Control,
) -> Result<Report> {
    control.gauge.begin("looking", sender, None);
    let (offer, mut report) = (hear::<Offer>(stream)?, Report::default());
    let (shown, count_shown) = (target.display(), records(offer.records));
    if !(OVERHEAD..=MAX_BLOCK_SIZE).contains(&offer.block_size) {
        return Err(failed(format!(
            "{sender} offers blocks of {} bytes",
            offer.block_size
        )));
    }
    report.records = offer.records;
    check_own(target, &offer, (job, node))?;
    if let Err(refusal) = check_target(target, existing, None, control) {
        let index = Index::read(target, control).map_err(|_| refusal.clone())?;
        control.gauge.begin("comparing", &shown, None);
        let has = count(&index, 0..offer.records + 1, control)?.tally();
        say(stream, &has)?;
        report.bytes = index.payload_bytes();
        report.text = format!("{shown} has its share of {count_shown} already");
        let is_whole = hear::<u64>(stream)? == offer.records;
        return is_whole.then_some(report).ok_or(refusal);
    }
    let mut stage = Stage::resume(target).map_err(|failure| failure.hint(SHARED_DISK))?;
    let framing = Framing::Blocks(offer.block_size);
    let (mut packer, has) = reopen(&stage, &offer, target, control)?;
    say(stream, &has.tally())?;
    control.gauge.begin("comparing", sender, None);
    let kept: u64 = hear(stream)?;
    if kept != has.records {
        packer = Packer::new(stage.create(0)?, target.to_owned(), framing);
    } else if kept > 0 {
        report.note(format!(
            "it went on after {} that had come before",
            records(kept)
        ));
    }
    let left = offer.records.saturating_sub(kept);
    let bytes = (offer.bytes as f64 * left as f64 / offer.records as f64) as u64;
    let mut needs = Needs::default();
    needs.add(target, bytes)?;
    report.space = needs.check()?;
    control.gauge.begin(RECEIVING, sender, Some(bytes));
    let mut reader = BufReader::with_capacity(PIECE / 4, stream);
    take(&mut reader, left, &offer, &packer, control)?;
    let (sent, mut entry) = (hear::<Tally>(&mut reader)?, packer.finish()?);
    control.gauge.begin("verifying", &shown, Some(entry.nbytes));
    entry.name = stage
        .path(0)
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string();
    let (folder, entries) = (stage.files(), vec![entry.clone()]);
    if count(&Index { folder, entries }, 0..u64::MAX, control)?.tally() != sent {
        stage.is_kept = false;
        return Err(failed(format!(
            "what {shown} was given is not what {sender} sent"
        )));
    }
    report.bytes = entry.payload_bytes();
    let check = |index: &_| {
        check_own(target, &offer, (job, node))?;
        check_joining(offer.serializer, index, control).map(|()| None)
    };
    report.file = Some(publish(
        &stage,
        entry,
        (target, existing, None),
        check,
        control,
    )?);
    stage.is_kept = false;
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

/// The stage's file, cut back to its last whole record.
fn reopen(
    stage: &Stage,
    offer: &Offer,
    target: &Path,
    control: &Control,
) -> Result<(Packer, Counter)> {
    let (path, mut counter, mut batch) = (stage.path(0), Counter::default(), Batch::default());
    let file = match path.symlink_metadata().is_ok_and(|about| about.is_file()) {
        true => File::options()
            .write(true)
            .open(&path)
            .cannot("write", target)?,
        false => stage.create(0)?,
    };
    let length = file.metadata().cannot("read", &path)?.len();
    let mut scanner = Scanner::new(control.open(&path)?, path, offer.block_size, 0..0);
    scanner.left.end = length;
    let packer = Packer::new(file, target.to_owned(), Framing::Blocks(offer.block_size));
    control
        .gauge
        .begin("resuming", target.display(), Some(length));
    while scanner.fill(&mut batch, PIECE) == Ok(true) {
        batch.iter().for_each(|payload| counter.add(payload));
        packer.adopt(batch.iter());
        control.advance(batch.bytes.len() as u64)?;
    }
    packer.cut_back()?;
    Ok((packer, counter))
}

fn take(
    reader: &mut impl Read,
    count: u64,
    offer: &Offer,
    packer: &Packer,
    control: &Control,
) -> Result<()> {
    let (mut batch, mut buffer) = (Batch::default(), Vec::new());
    for left in (0..count).rev() {
        let (start, length) = (batch.bytes.len(), length(reader)?);
        if u64::from(length) + OVERHEAD > offer.block_size {
            return Err(failed("a record has come that does not fit in a block"));
        }
        batch.bytes.resize(start + length as usize, 0);
        reader.read_exact(&mut batch.bytes[start..]).map_err(lost)?;
        batch.close(start);
        if left == 0 || batch.bytes.len() + 8 * batch.spans.len() >= PIECE / 4 {
            packer.write(
                packer.claim(batch.iter().map(<[u8]>::len)),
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
fn check_own(target: &Path, offer: &Offer, (job, node): (&JobId, &NodeName)) -> Result<()> {
    let receipt = std::fs::read_to_string(target.join(RECEIPT)).unwrap_or_default();
    let text = match receipt.split_once(' ') {
        _ if offer.source.is_some() && identity(target) == offer.source => {
            "is both the source and the target".to_owned()
        }
        Some((theirs, other)) if theirs == job.as_str() && other != node.as_str() => {
            format!("has the share of {other}")
        }
        _ => return Ok(()),
    };
    Err(wrong(format!("{} {text}", target.display())).hint(SHARED_DISK))
}

fn count(index: &Index, run: Range<u64>, control: &Control) -> Result<Counter> {
    let mut counter = Counter::default();
    walk(index, run, control, |payload| {
        payload.inspect(|payload| counter.add(payload));
        Ok(())
    })?;
    Ok(counter)
}
