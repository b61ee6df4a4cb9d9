//! The `scatter` job: sends a range of a dataset's records (a *share*) over any stream, to become a
//! dataset on another node.
//!
//! The receiver first sends the count and digest of the records that it has from an earlier
//! attempt. The sender resumes after those if the digest matches. At the end, the receiver reads
//! its file back and compares digests once more.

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
use super::{READ_BYTES, records};
use crate::Control;
use crate::disk::check_target;
use crate::error::Result;
use crate::format::{Batch, FileReader, INDEX, Index};

const MAX_MESSAGE: u32 = 1 << 16;
/// Sent in place of a length, to say that the sender is still reading.
const KEEPALIVE: u32 = u32::MAX;

/// Counts a sequence of records, and hashes them in order.
#[derive(Default)]
struct RecordHasher {
    records: u64,
    hasher: Xxh3,
}

impl RecordHasher {
    fn add(&mut self, payload: &[u8]) {
        self.records += 1;
        self.hasher.update(&(payload.len() as u32).to_le_bytes());
        self.hasher.update(payload);
    }

    fn tally(&self) -> Tally {
        let records = self.records;
        let digest = format!("{:032x}", self.hasher.digest128());
        Tally { records, digest }
    }
}

/// Identifies a dataset's index file, to detect a source and a target that are one folder on a
/// shared disk.
fn folder_identity(folder: &Path) -> Option<(u64, i64, i64)> {
    let metadata = folder.join(INDEX).metadata().ok()?;
    Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
}

fn connection_lost(error: io::Error) -> Failure {
    FailureKind::Unreachable.because(format!("the channel broke: {error}"))
}

fn send_message(stream: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let mut frame = Vec::new();
    Cbor.frame(message, &mut frame).map_err(connection_lost)?;
    (stream.write_all(&frame).and_then(|()| stream.flush())).map_err(connection_lost)
}

/// Reads the length of the next message or record, and skips keepalives.
fn read_length(stream: &mut impl Read) -> Result<u32> {
    let mut bytes = KEEPALIVE.to_be_bytes();
    while u32::from_be_bytes(bytes) == KEEPALIVE {
        stream.read_exact(&mut bytes).map_err(connection_lost)?;
    }
    Ok(u32::from_be_bytes(bytes))
}

fn receive_message<T: DeserializeOwned>(stream: &mut impl Read) -> Result<T> {
    let mut frame = vec![0; read_length(stream)?.min(MAX_MESSAGE) as usize];
    stream.read_exact(&mut frame).map_err(connection_lost)?;
    Cbor.decode(&frame).map_err(connection_lost)
}

/// Calls `visit` with each unmasked record in `range`. It is also called with `None` after each
/// read from disk, so that the caller can send keepalives.
fn visit_records(
    index: &Index,
    range: Range<u64>,
    control: &Control,
    mut visit: impl FnMut(Option<&[u8]>) -> Result<()>,
) -> Result<()> {
    let mut number = 0;
    let mut batch = Batch::default();
    for entry in index.unmasked() {
        if number + entry.nlines <= range.start || range.is_empty() {
            number += entry.nlines;
            continue;
        }
        let mut source = FileReader::open(index, entry, control)?;
        while number < range.end && source.fill(&mut batch, READ_BYTES, control)? {
            for payload in batch.iter() {
                if range.contains(&number) {
                    visit(Some(payload))?;
                }
                number += 1;
            }
            visit(None)?;
        }
        if number >= range.end {
            source.check_until(source.scanner.remaining.start, READ_BYTES)?;
            break;
        }
    }
    Ok(())
}

/// Makes the checks that this node can make without contacting another.
pub fn dry_run(job: &Scatter, node: &NodeName, control: &Control) -> Result<Report> {
    let mut report = Report::default();
    let mut actions = Vec::new();
    if job.from == *node {
        let weights: Vec<_> = job.to.iter().map(|(_, weight)| *weight).collect();
        let shares = Shares::new(&job.source, &weights, control)?;
        report.records = shares.whole.records;
        report.bytes = shares.whole.bytes;
        actions.extend(job.to.iter().enumerate().map(|(share, (to, _))| {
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
        actions.push(format!("receive its share in {}", job.target.display()));
    }
    report.text = format!("would {}", actions.join(", "));
    Ok(report)
}
