//! Scatter: a run of a dataset's records, sent over any stream to a dataset of its own.
//!
//! The receiver says what it has from an earlier try. The sender goes on from there if the digests
//! agree. At the end the receiver reads its file again, and compares digests once more.

mod receiver;
mod sender;

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3;
use zwerm_core::cluster::NodeName;
use zwerm_proto::data::{Report, Scatter, Tally};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

pub use self::receiver::{RECEIVING, receive};
pub use self::sender::Shares;
use super::{PIECE, records};
use crate::disk::check_target;
use crate::format::{Batch, INDEX, Index, Records};
use crate::{Control, Result};

const MAX_MESSAGE: u32 = 1 << 16;
/// In place of a length, it says that the sender is still reading.
const STILL_HERE: u32 = u32::MAX;

#[derive(Default)]
struct Counter {
    records: u64,
    hasher: Xxh3,
}

impl Counter {
    fn add(&mut self, payload: &[u8]) {
        self.records += 1;
        self.hasher.update(&(payload.len() as u32).to_le_bytes());
        self.hasher.update(payload);
    }

    fn tally(&self) -> Tally {
        let (records, digest) = (self.records, format!("{:032x}", self.hasher.digest128()));
        Tally { records, digest }
    }
}

/// Tells whether a source and a target on two nodes are one folder on a shared disk.
fn identity(folder: &Path) -> Option<(u64, i64, i64)> {
    let about = folder.join(INDEX).metadata().ok()?;
    Some((about.ino(), about.ctime(), about.ctime_nsec()))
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
            source.check_until(source.scanner.left.start, PIECE)?;
            break;
        }
    }
    Ok(())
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
