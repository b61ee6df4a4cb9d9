//! A rank's position in a dataset, as the records that it has yet to read, and how that is saved
//! and restored. Python's `zwerm.data` uses the same saved form.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Options;
use super::files::DataFiles;
use super::sharding::{Stream, assign, length};
use crate::error::{Result, usage_error};
use crate::order::ShuffleKeys;

const VERSION: u32 = 2;

/// A rank's saved position, which is what a checkpoint stores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// The number of files, and their fingerprint.
    dataset: (usize, u32),
    seed: Option<u64>,
    rank: u64,
    world_size: u64,
    /// The first epoch whose records are not in `todo` yet.
    next_epoch: u64,
    todo: Vec<Remaining>,
}

/// Some records that a saved state has yet to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Remaining {
    /// An epoch, and what is left of one of its streams.
    Stream(u64, Stream),
    /// In version 1: an epoch, a block, and how many of its records are consumed.
    Block(u64, u64, u64),
}

/// Identifies a record by its epoch, its block, and its position in that block's shuffled order.
pub struct RecordId {
    pub epoch: u64,
    pub block: u64,
    pub position: u64,
    /// The index of its stream within the epoch.
    pub stream: usize,
}

/// A rank's live position.
#[derive(Clone)]
pub struct Cursor {
    pub seed: Option<u64>,
    rank: u64,
    world_size: u64,
    next_epoch: u64,
    /// The remaining streams of each epoch that has begun, with their lengths.
    epochs: VecDeque<(u64, Vec<(u64, Stream)>)>,
}

impl Cursor {
    pub fn new(files: &DataFiles, options: &Options) -> Self {
        let mut cursor = Self {
            seed: options.seed,
            rank: options.rank,
            world_size: options.world_size,
            next_epoch: options.epoch,
            epochs: VecDeque::new(),
        };
        cursor.assign_next_epoch(files, usize::MAX);
        cursor
    }

    /// Returns the next record, and moves past it. With `repeat`, returns `None` only if the
    /// dataset is empty.
    pub fn advance(&mut self, files: &DataFiles, repeat: bool) -> Option<RecordId> {
        loop {
            let Some((epoch, streams)) = self.epochs.front_mut() else {
                if !repeat || files.index.records() == 0 {
                    return None;
                }
                self.assign_next_epoch(files, usize::MAX);
                continue;
            };
            let longest = (streams.iter_mut().enumerate().rev()).max_by_key(|(_, (left, _))| *left);
            let Some((stream, (left @ 1.., slices))) = longest else {
                self.epochs.pop_front();
                continue;
            };
            let (block, position, end) = slices.pop_front()?;
            if position + 1 < end {
                slices.push_front((block, position + 1, end));
            }
            *left -= 1;
            return Some(RecordId {
                epoch: *epoch,
                block,
                position,
                stream,
            });
        }
    }

    pub fn save(&self, files: &DataFiles) -> State {
        let count = files.index.entries.len();
        let streams = self
            .streams()
            .map(|(epoch, stream)| Remaining::Stream(epoch, stream.clone()));
        State {
            version: VERSION,
            dataset: (count, files.fingerprint(count)),
            seed: self.seed,
            rank: self.rank,
            world_size: self.world_size,
            next_epoch: self.next_epoch,
            todo: streams.collect(),
        }
    }

    /// Builds this rank's cursor from saved states. If none is this rank's own, the remaining
    /// records of all the old ranks are pooled and divided again.
    pub fn load(&self, files: &DataFiles, states: &[State]) -> Result<Self> {
        let first = states
            .first()
            .ok_or_else(|| usage_error("no state is given"))?;
        for state in states {
            state.check(files, first)?;
        }
        let next_epoch_of_all = states.iter().map(|s| s.next_epoch).max().unwrap_or(0);
        let is_own = |s: &&State| (s.rank, s.world_size) == (self.rank, self.world_size);
        if let Some(own) = states.iter().find(is_own) {
            return Ok(own.restore(files, next_epoch_of_all));
        }
        let mut ranks: Vec<_> = states.iter().map(|state| state.rank).collect();
        ranks.sort_unstable();
        if !ranks.into_iter().eq(0..first.world_size) {
            let count = first.world_size;
            return Err(usage_error(format!(
                "another rank or world size needs the states of all {count} ranks"
            )));
        }
        let mut sequences = BTreeMap::<u64, Stream>::new();
        for state in states {
            for (epoch, stream) in state.restore(files, next_epoch_of_all).streams() {
                sequences.entry(epoch).or_default().extend(stream);
            }
        }
        let mut cursor = Self {
            seed: first.seed,
            next_epoch: next_epoch_of_all,
            epochs: VecDeque::new(),
            ..*self
        };
        for (epoch, sequence) in sequences {
            cursor.assign(files, usize::MAX, epoch, sequence);
        }
        Ok(cursor)
    }

    fn streams(&self) -> impl Iterator<Item = (u64, &Stream)> {
        let all = (self.epochs.iter())
            .flat_map(|(epoch, streams)| streams.iter().map(|(_, stream)| (*epoch, stream)));
        all.filter(|(_, stream)| !stream.is_empty())
    }

    fn push(&mut self, epoch: u64, stream: Stream) {
        let counted = (length(&stream), stream);
        match self.epochs.back_mut() {
            Some((last, streams)) if *last == epoch => streams.push(counted),
            _ => self.epochs.push_back((epoch, vec![counted])),
        }
    }

    /// Puts the slices in the epoch's order of blocks.
    fn sort(&self, epoch: u64, sequence: &mut Stream) {
        let keys = self.seed.map(|seed| ShuffleKeys::new(&[seed, epoch]));
        (sequence.make_contiguous())
            .sort_by_cached_key(|&(block, start, _)| (keys.map_or(block, |k| k.of(block)), start));
    }

    /// Adds this rank's share of `sequence`, whose blocks are in the first `file_count` files.
    fn assign(&mut self, files: &DataFiles, file_count: usize, epoch: u64, mut sequence: Stream) {
        self.sort(epoch, &mut sequence);
        let count = self.seed.map_or(1, |_| files.stream_count(file_count));
        for stream in assign(&sequence, count, epoch, self.rank, self.world_size) {
            self.push(epoch, stream);
        }
    }

    /// Adds this rank's share of the next epoch of the first `file_count` files.
    fn assign_next_epoch(&mut self, files: &DataFiles, file_count: usize) {
        let sequence = files
            .blocks(file_count)
            .map(|(block, records)| (block, 0, records));
        self.assign(files, file_count, self.next_epoch, sequence.collect());
        self.next_epoch += 1;
    }
}

impl State {
    /// Fails unless this state is of these files, and from the same run as `first`.
    fn check(&self, files: &DataFiles, first: &Self) -> Result<()> {
        let version = self.version;
        let folder = files.index.folder.display();
        Err(usage_error(if !(1..=VERSION).contains(&version) {
            format!("a state has version {version}, which is unknown")
        } else if self.dataset.1 != files.fingerprint(self.dataset.0) {
            format!("a state is not of {folder} as it is now")
        } else if (self.seed, self.world_size) != (first.seed, first.world_size) {
            "the states are of different seeds or world sizes".to_owned()
        } else if self.rank >= self.world_size {
            format!(
                "a state's world of {} has no rank {}",
                self.world_size, self.rank
            )
        } else {
            return Ok(());
        }))
    }

    /// Turns the state into a cursor, without the blocks that have been masked since. Other ranks
    /// may have begun later epochs, so this rank's share of those before `next_epoch_of_all` is
    /// added too.
    fn restore(&self, files: &DataFiles, next_epoch_of_all: u64) -> Cursor {
        let mut cursor = Cursor {
            seed: self.seed,
            rank: self.rank,
            world_size: self.world_size,
            next_epoch: self.next_epoch,
            epochs: VecDeque::new(),
        };
        let still_readable = |stream: &Stream| -> Stream {
            let clip = |&(block, start, end): &(u64, u64, u64)| {
                let end = end.min(files.records_in(block)?);
                (start < end).then_some((block, start, end))
            };
            stream.iter().filter_map(clip).collect()
        };
        // Version 1 read whole blocks, one after another: that is one stream an epoch.
        let mut whole_blocks = BTreeMap::<u64, Stream>::new();
        for todo in &self.todo {
            match todo {
                Remaining::Stream(epoch, stream) => cursor.push(*epoch, still_readable(stream)),
                Remaining::Block(epoch, block, taken) => {
                    let stream = whole_blocks.entry(*epoch).or_default();
                    stream.push_back((*block, *taken, u64::MAX));
                }
            }
        }
        while cursor.next_epoch < next_epoch_of_all {
            if self.version > 1 {
                cursor.assign_next_epoch(files, self.dataset.0);
                continue;
            }
            let blocks = files.blocks(self.dataset.0);
            let own = blocks.filter(|(block, _)| block % self.world_size == self.rank);
            let mut stream = own.map(|(block, records)| (block, 0, records)).collect();
            cursor.sort(cursor.next_epoch, &mut stream);
            whole_blocks.insert(cursor.next_epoch, stream);
            cursor.next_epoch += 1;
        }
        for (epoch, stream) in whole_blocks {
            cursor.push(epoch, still_readable(&stream));
        }
        cursor
    }
}
