//! The sending side of a scatter, which has the dataset.

use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use zwerm_proto::data::{Offer, Tally};

use super::{
    KEEPALIVE, RecordHasher, connection_lost, folder_identity, receive_message, send_message,
    visit_records,
};
use crate::Control;
use crate::error::{Result, usage_error};
use crate::format::{BLOCK_OVERHEAD, Index, open_file};
use crate::jobs::{READ_BYTES, records, serializer};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// A dataset, divided into consecutive ranges of records in proportion to the nodes' weights.
pub struct Shares {
    index: Index,
    ranges: Vec<Range<u64>>,
    /// The description of the whole dataset.
    pub whole: Offer,
}

impl Shares {
    pub fn new(folder: &Path, weights: &[f64], control: &Control) -> Result<Self> {
        control.gauge.begin("looking", folder.display(), None);
        let index = Index::read(folder, control)?;
        for entry in index.unmasked() {
            open_file(&index, entry, control)?;
        }
        let whole = Offer {
            records: index.records(),
            bytes: index.payload_bytes(),
            block_size: index
                .unmasked()
                .map(|e| e.block_size)
                .max()
                .unwrap_or(BLOCK_OVERHEAD),
            serializer: serializer(&index, control),
            source: folder_identity(folder),
        };
        let sum = |count: usize| weights[..count].iter().sum::<f64>();
        let boundary =
            |count| (whole.records as f64 * (sum(count) / sum(weights.len()))).round() as u64;
        let ranges: Vec<_> = (0..weights.len())
            .map(|k| boundary(k)..boundary(k + 1))
            .collect();
        if ranges.iter().any(Range::is_empty) {
            let folder = folder.display();
            let count = records(whole.records);
            return Err(usage_error(format!(
                "{folder} has {count}, too few for every node to get one"
            )));
        }
        Ok(Self {
            index,
            ranges,
            whole,
        })
    }

    /// Describes one share. Its size in bytes is an estimate.
    pub fn offer(&self, share: usize) -> Offer {
        let records = self.ranges[share].end - self.ranges[share].start;
        Offer {
            records,
            bytes: (self.whole.bytes as f64 * records as f64 / self.whole.records as f64) as u64,
            ..self.whole
        }
    }

    /// Sends one share, and skips the records that the receiver already has.
    pub fn send(
        &self,
        share: usize,
        stream: &mut (impl Read + Write),
        control: &Control,
    ) -> Result<()> {
        let range = &self.ranges[share];
        send_message(stream, &self.offer(share))?;
        let received: Tally = receive_message(stream)?;
        let maybe_received =
            range.start..range.start.saturating_add(received.records).min(range.end);
        let mut hasher = RecordHasher::default();
        let mut last_sent = Instant::now();
        let mut writer = BufWriter::with_capacity(READ_BYTES / 4, stream);
        let mut keep_alive = |writer: &mut BufWriter<_>| {
            if last_sent.elapsed() < KEEPALIVE_INTERVAL {
                return Ok(());
            }
            last_sent = Instant::now();
            (writer
                .write_all(&KEEPALIVE.to_be_bytes())
                .and_then(|()| writer.flush()))
            .map_err(connection_lost)
        };
        visit_records(&self.index, maybe_received, control, |payload| {
            let Some(payload) = payload else {
                return keep_alive(&mut writer);
            };
            hasher.add(payload);
            Ok(())
        })?;
        if hasher.tally() != received {
            hasher = RecordHasher::default();
        }
        send_message(&mut writer, &hasher.records)?;
        visit_records(
            &self.index,
            range.start + hasher.records..range.end,
            control,
            |payload| {
                let Some(payload) = payload else {
                    return keep_alive(&mut writer);
                };
                hasher.add(payload);
                let header = writer.write_all(&(payload.len() as u32).to_be_bytes());
                header
                    .and_then(|()| writer.write_all(payload))
                    .map_err(connection_lost)
            },
        )?;
        send_message(&mut writer, &hasher.tally())
    }
}
