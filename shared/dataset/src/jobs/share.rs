//! Scatter: a run of a dataset's records, sent over any stream to a dataset of its own.
//!
//! The receiver says what it has from an earlier try. The sender goes on from there if the digests
//! agree. At the end the receiver reads its file again, and compares digests once more.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3;
use zwerm_core::cluster::{JobId, NodeName};
use zwerm_proto::data::{Existing, Offer, Report, Scatter, Tally};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

use super::{PIECE, check_joining, records, serializer};
use crate::disk::{Needs, Stage, check_target, publish};
use crate::format::{
    Batch, Entry, Framing, INDEX, Index, MAX_BLOCK_SIZE, OVERHEAD, Packer, Records, Scanner,
    open_file,
};
use crate::{Cannot, Control, Result, failed, wrong};

/// The phase in which records arrive.
pub const RECEIVING: &str = "receiving";
const MAX_MESSAGE: u32 = 1 << 16;
/// In place of a length, it says that the sender is still reading.
const STILL_HERE: u32 = u32::MAX;
const PULSE: Duration = Duration::from_secs(1);
/// A share that replaces a dataset leaves its job and its node in this file. Nodes that share a disk
/// could otherwise replace one another's shares.
const RECEIPT: &str = ".scattered";
const SHARED_DISK: &str = "where nodes share a disk, put {node} in the target";

/// A dataset, divided by weights into runs of its records.
pub struct Shares {
    index: Index,
    runs: Vec<Range<u64>>,
    pub whole: Offer,
}

#[derive(Default)]
struct Counter(u64, Xxh3);

impl Counter {
    fn add(&mut self, payload: &[u8]) {
        self.0 += 1;
        self.1.update(&(payload.len() as u32).to_le_bytes());
        self.1.update(payload);
    }

    fn tally(&self) -> Tally {
        let (records, digest) = (self.0, format!("{:032x}", self.1.digest128()));
        Tally { records, digest }
    }
}

fn identity(folder: &Path) -> Option<(u64, i64, i64)> {
    let about = folder.join(INDEX).metadata().ok()?;
    Some((about.ino(), about.ctime(), about.ctime_nsec()))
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

fn lost(error: io::Error) -> Failure {
    FailureKind::Unreachable.because(format!("the channel broke: {error}"))
}

fn say(stream: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let mut frame = Vec::new();
    Cbor.frame(message, &mut frame).map_err(lost)?;
    (stream.write_all(&frame).and_then(|()| stream.flush())).map_err(lost)
}

fn length(stream: &mut impl Read) -> Result<u32> {
    let mut bytes = STILL_HERE.to_be_bytes();
    while u32::from_be_bytes(bytes) == STILL_HERE {
        stream.read_exact(&mut bytes).map_err(lost)?;
    }
    Ok(u32::from_be_bytes(bytes))
}

fn hear<T: DeserializeOwned>(stream: &mut impl Read) -> Result<T> {
    let mut frame = vec![0; length(stream)?.min(MAX_MESSAGE) as usize];
    stream.read_exact(&mut frame).map_err(lost)?;
    Cbor.decode(&frame).map_err(lost)
}

/// Visits those of the unmasked records, and `None` after each read.
fn walk(
    index: &Index,
    run: Range<u64>,
    control: &Control,
    mut visit: impl FnMut(Option<&[u8]>) -> Result<()>,
) -> Result<()> {
    let (mut number, mut batch) = (0, Batch::default());
    for entry in index.unmasked() {
        if number + entry.nlines <= run.start || run.is_empty() {
            number += entry.nlines;
            continue;
        }
        let mut source = Records::open(index, entry, control)?;
        while number < run.end && source.fill(&mut batch, PIECE, control)? {
            for payload in batch.iter() {
                run.contains(&number)
                    .then(|| visit(Some(payload)))
                    .transpose()?;
                number += 1;
            }
            visit(None)?;
        }
        if number >= run.end {
            break;
        }
    }
    Ok(())
}

fn count(index: &Index, run: Range<u64>, control: &Control) -> Result<Counter> {
    let mut counter = Counter::default();
    walk(index, run, control, |payload| {
        payload.inspect(|payload| counter.add(payload));
        Ok(())
    })?;
    Ok(counter)
}

impl Shares {
    pub fn new(folder: &Path, weights: &[f64], control: &Control) -> Result<Self> {
        control.gauge.begin("looking", folder.display(), None);
        let index = Index::read(folder, control)?;
        for entry in index.unmasked() {
            open_file(&index, entry, control)?;
        }
        let whole = Offer {
            records: index.unmasked().map(|entry| entry.nlines).sum(),
            bytes: index.unmasked().map(Entry::payload_bytes).sum(),
            block_size: index
                .unmasked()
                .map(|e| e.block_size)
                .max()
                .unwrap_or(OVERHEAD),
            serializer: serializer(&index, control),
            source: identity(folder),
        };
        let sum = |count: usize| weights[..count].iter().sum::<f64>();
        let edge =
            |count| (whole.records as f64 * (sum(count) / sum(weights.len()))).round() as u64;
        let runs: Vec<_> = (0..weights.len()).map(|k| edge(k)..edge(k + 1)).collect();
        if runs.iter().any(Range::is_empty) {
            let (folder, count) = (folder.display(), records(whole.records));
            return Err(wrong(format!(
                "{folder} has {count}, too few for every node to get one"
            )));
        }
        Ok(Self { index, runs, whole })
    }

    /// Its bytes are an estimate.
    pub fn offer(&self, share: usize) -> Offer {
        let records = self.runs[share].end - self.runs[share].start;
        Offer {
            records,
            bytes: (self.whole.bytes as f64 * records as f64 / self.whole.records as f64) as u64,
            ..self.whole
        }
    }

    pub fn send(
        &self,
        share: usize,
        stream: &mut (impl Read + Write),
        control: &Control,
    ) -> Result<()> {
        let run = &self.runs[share];
        say(stream, &self.offer(share))?;
        let has: Tally = hear(stream)?;
        let known = run.start..run.start.saturating_add(has.records).min(run.end);
        let (mut counter, mut spoke) = (Counter::default(), Instant::now());
        let mut writer = BufWriter::with_capacity(PIECE / 4, stream);
        let mut pulse = |writer: &mut BufWriter<_>| {
            if spoke.elapsed() < PULSE {
                return Ok(());
            }
            spoke = Instant::now();
            (writer
                .write_all(&STILL_HERE.to_be_bytes())
                .and_then(|()| writer.flush()))
            .map_err(lost)
        };
        walk(&self.index, known, control, |payload| {
            payload.inspect(|payload| counter.add(payload));
            payload.map_or_else(|| pulse(&mut writer), |_| Ok(()))
        })?;
        if counter.tally() != has {
            counter = Counter::default();
        }
        say(&mut writer, &counter.0)?;
        walk(
            &self.index,
            run.start + counter.0..run.end,
            control,
            |payload| {
                let Some(payload) = payload else {
                    return pulse(&mut writer);
                };
                counter.add(payload);
                let header = writer.write_all(&(payload.len() as u32).to_be_bytes());
                header
                    .and_then(|()| writer.write_all(payload))
                    .map_err(lost)
            },
        )?;
        say(&mut writer, &counter.tally())
    }
}

/// The checks that one node can make by itself.
pub fn dry_run(job: &Scatter, node: &NodeName, control: &Control) -> Result<Report> {
    let (mut report, mut deeds) = (Report::default(), Vec::new());
    if job.from == *node {
        let weights: Vec<_> = job.to.iter().map(|(_, weight)| *weight).collect();
        let shares = Shares::new(&job.source, &weights, control)?;
        (report.records, report.bytes) = (shares.whole.records, shares.whole.bytes);
        deeds.extend(job.to.iter().enumerate().map(|(share, (to, _))| {
            let offer = shares.offer(share);
            format!(
                "send {} (about {}) to {to}",
                records(offer.records),
                show_size(offer.bytes)
            )
        }));
    }
    if job.to.iter().any(|(to, _)| to == node) {
        if let Err(refusal) = check_target(&job.target, job.existing, None, control) {
            report.note(format!(
                "unless it holds that share already, this fails: {}",
                refusal.message
            ));
        }
        deeds.push(format!("receive its share in {}", job.target.display()));
    }
    report.text = format!("would {}", deeds.join(", "));
    Ok(report)
}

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
        report.bytes = index.unmasked().map(Entry::payload_bytes).sum();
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
    if kept != has.0 {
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
        check_joining(offer.serializer, index, control)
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
        packer.claim(batch.iter().map(<[u8]>::len));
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
