//! Where a rank stands: the records that it has still to read. Python's states have the same form.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Options;
use super::deal::{Stream, deal, length};
use super::files::Files;
use crate::order::Keys;
use crate::{Result, wrong};

const VERSION: u32 = 2;

/// A saved position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// The number of files, and their fingerprint.
    dataset: (usize, u32),
    seed: Option<u64>,
    rank: u64,
    world_size: u64,
    /// The first epoch that is not yet dealt into `todo`.
    next_epoch: u64,
    todo: Vec<Todo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Todo {
    /// An epoch, and what is left of one of its streams.
    Stream(u64, Stream),
    /// In version 1: an epoch, a block, and how many of its records are consumed.
    Block(u64, u64, u64),
}

/// A record: its epoch and block, and its position in that block's order.
pub struct Place {
    pub epoch: u64,
    pub block: u64,
    pub position: u64,
    /// The number of its stream in the epoch.
    pub stream: usize,
}

/// A position that moves.
#[derive(Clone)]
pub struct Cursor {
    pub seed: Option<u64>,
    rank: u64,
    world_size: u64,
    next_epoch: u64,
    /// Each epoch's streams, with their lengths.
    epochs: VecDeque<(u64, Vec<(u64, Stream)>)>,
}

impl Cursor {
    pub fn new(files: &Files, options: &Options) -> Self {
        let mut cursor = Self {
            seed: options.seed,
            rank: options.rank,
            world_size: options.world_size,
            next_epoch: options.epoch,
            epochs: VecDeque::new(),
        };
        cursor.deal_next(files, usize::MAX);
        cursor
    }

    /// Moves past the next record. With `repeat`, it ends only if the dataset is empty.
    pub fn advance(&mut self, files: &Files, repeat: bool) -> Option<Place> {
        loop {
            let Some((epoch, streams)) = self.epochs.front_mut() else {
                if !repeat || files.index.records() == 0 {
                    return None;
                }
                self.deal_next(files, usize::MAX);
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
            return Some(Place {
                epoch: *epoch,
                block,
                position,
                stream,
            });
        }
    }

    pub fn save(&self, files: &Files) -> State {
        let count = files.index.entries.len();
        let streams = self
            .streams()
            .map(|(epoch, stream)| Todo::Stream(epoch, stream.clone()));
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

    /// This rank's own state, or those of all ranks of any world size.
    pub fn load(&self, files: &Files, states: &[State]) -> Result<Self> {
        let first = states.first().ok_or_else(|| wrong("no state is given"))?;
        for state in states {
            state.check(files, first)?;
        }
        let until = states.iter().map(|s| s.next_epoch).max().unwrap_or(0);
        let is_own = |s: &&State| (s.rank, s.world_size) == (self.rank, self.world_size);
        if let Some(own) = states.iter().find(is_own) {
            return Ok(own.restore(files, until));
        }
        let mut ranks: Vec<_> = states.iter().map(|state| state.rank).collect();
        ranks.sort_unstable();
        if !ranks.into_iter().eq(0..first.world_size) {
            let count = first.world_size;
            return Err(wrong(format!(
                "another rank or world size needs the states of all {count} ranks"
            )));
        }
        let mut lines = BTreeMap::<u64, Stream>::new();
        for state in states {
            for (epoch, stream) in state.restore(files, until).streams() {
                lines.entry(epoch).or_default().extend(stream);
            }
        }
        let mut cursor = Self {
            seed: first.seed,
            next_epoch: until,
            epochs: VecDeque::new(),
            ..*self
        };
        for (epoch, line) in lines {
            cursor.deal(files, usize::MAX, epoch, line);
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
    fn sort(&self, epoch: u64, line: &mut Stream) {
        let keys = self.seed.map(|seed| Keys::new(&[seed, epoch]));
        (line.make_contiguous())
            .sort_by_cached_key(|&(block, start, _)| (keys.map_or(block, |k| k.of(block)), start));
    }

    /// Adds this rank's share of the `line`, which is of the first `file_count` files.
    fn deal(&mut self, files: &Files, file_count: usize, epoch: u64, mut line: Stream) {
        self.sort(epoch, &mut line);
        let count = self.seed.map_or(1, |_| files.stream_count(file_count));
        for stream in deal(&line, count, epoch, self.rank, self.world_size) {
            self.push(epoch, stream);
        }
    }

    fn deal_next(&mut self, files: &Files, file_count: usize) {
        let line = files
            .blocks(file_count)
            .map(|(block, records)| (block, 0, records));
        self.deal(files, file_count, self.next_epoch, line.collect());
        self.next_epoch += 1;
    }
}

impl State {
    fn check(&self, files: &Files, first: &Self) -> Result<()> {
        let (version, folder) = (self.version, files.index.folder.display());
        Err(wrong(if !(1..=VERSION).contains(&version) {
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

    /// Without the blocks that have been masked since. The epochs before `until`, which other ranks
    /// have begun, are dealt as they were to those ranks.
    fn restore(&self, files: &Files, until: u64) -> Cursor {
        let mut cursor = Cursor {
            seed: self.seed,
            rank: self.rank,
            world_size: self.world_size,
            next_epoch: self.next_epoch,
            epochs: VecDeque::new(),
        };
        let unread = |stream: &Stream| -> Stream {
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
                Todo::Stream(epoch, stream) => cursor.push(*epoch, unread(stream)),
                Todo::Block(epoch, block, taken) => {
                    let stream = whole_blocks.entry(*epoch).or_default();
                    stream.push_back((*block, *taken, u64::MAX));
                }
            }
        }
        while cursor.next_epoch < until {
            if self.version > 1 {
                cursor.deal_next(files, self.dataset.0);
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
            cursor.push(epoch, unread(&stream));
        }
        cursor
    }
}
