//! The side of a scatter that has the dataset.

use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use zwerm_proto::data::{Offer, Tally};

use super::{Counter, STILL_HERE, hear, identity, lost, say, walk};
use crate::format::{Index, OVERHEAD, open_file};
use crate::jobs::{PIECE, records, serializer};
use crate::{Control, Result, wrong};

const PULSE: Duration = Duration::from_secs(1);

/// A dataset, divided by weights into runs of its records.
pub struct Shares {
    index: Index,
    runs: Vec<Range<u64>>,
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
        say(&mut writer, &counter.records)?;
        walk(
            &self.index,
            run.start + counter.records..run.end,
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
