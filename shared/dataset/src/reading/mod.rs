//! Reading for training: a rank's records in a seeded order, from any point that was saved.

mod deal;
mod files;
mod prefetch;
mod state;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use self::files::Files;
pub use self::prefetch::Prefetcher;
pub use self::state::State;
use self::state::{Cursor, Place};
use crate::format::Batch;
use crate::order::Keys;
use crate::value::{Json, Undecodable, decode};
use crate::{Cannot, Result, failed, wrong};

#[derive(Clone, Copy)]
pub struct Options {
    pub rank: u64,
    pub world_size: u64,
    /// With none, records come as they were written.
    pub seed: Option<u64>,
    pub epoch: u64,
    pub repeat: bool,
}

/// An iterator of payloads. It ends after its first error.
pub struct Dataset {
    /// After the records that have been handed over.
    consumed: Cursor,
    reader: Box<dyn Iterator<Item = Result<Vec<u8>>> + Send>,
    files: Arc<Files>,
    repeat: bool,
    depth: usize,
}

struct Reader {
    files: Arc<Files>,
    cursor: Cursor,
    repeat: bool,
    /// The block that each stream is in. Streams in the same block share it.
    open: HashMap<usize, Arc<Block>>,
    has_failed: bool,
}

/// A block's records, in their order for one epoch.
struct Block {
    epoch: u64,
    number: u64,
    records: Batch,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            rank: 0,
            world_size: 1,
            seed: Some(0),
            epoch: 0,
            repeat: false,
        }
    }
}

impl Dataset {
    pub fn open(folder: &Path, options: Options) -> Result<Self> {
        let Options {
            rank, world_size, ..
        } = options;
        if rank >= world_size {
            return Err(wrong(format!("a world of {world_size} has no rank {rank}")));
        }
        let files = Arc::new(Files::open(folder)?);
        let mut dataset = Self {
            consumed: Cursor::new(&files, &options),
            reader: Box::new(std::iter::empty()),
            files,
            repeat: options.repeat,
            depth: 0,
        };
        dataset.restart();
        Ok(dataset)
    }

    /// A thread reads that many records ahead. They count as consumed only once they are taken.
    pub fn prefetch(mut self, depth: usize) -> Self {
        self.depth = depth;
        self.restart();
        self
    }

    pub fn state(&self) -> State {
        self.consumed.save(&self.files)
    }

    /// This rank's own state, or those of all ranks of any world size.
    pub fn load_state(&mut self, states: &[State]) -> Result<()> {
        self.consumed = self.consumed.load(&self.files, states)?;
        self.restart();
        Ok(())
    }

    /// A payload's value. Nothing that a pickle names is run.
    pub fn to_json(&self, payload: &[u8]) -> Result<String> {
        let mut line = Vec::new();
        decode(self.files.serializer, payload, &mut Json::new(&mut line))
            .map_err(|(Undecodable::Damaged(cause) | Undecodable::Foreign(cause))| cause)
            .cannot("decode a record of", &self.files.index.folder)?;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    fn restart(&mut self) {
        let reader = Reader {
            files: self.files.clone(),
            cursor: self.consumed.clone(),
            repeat: self.repeat,
            open: HashMap::new(),
            has_failed: false,
        };
        self.reader = match self.depth {
            0 => Box::new(reader),
            depth => Box::new(Prefetcher::new(reader, depth)),
        };
    }
}

impl Iterator for Dataset {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let read = self.reader.next()?;
        if read.is_ok() {
            self.consumed.advance(&self.files, self.repeat);
        }
        Some(read)
    }
}

impl Reader {
    fn read(&mut self, place: &Place) -> Result<Vec<u8>> {
        let holds = |block: &&Arc<Block>| (block.epoch, block.number) == (place.epoch, place.block);
        if self.open.get(&place.stream).filter(holds).is_none() {
            self.open.remove(&place.stream);
            self.open.retain(|_, block| block.epoch == place.epoch);
            let block = match self.open.values().find(holds) {
                Some(shared) => shared.clone(),
                None => Arc::new(self.load(place.epoch, place.block)?),
            };
            self.open.insert(place.stream, block);
        }
        let records = &self.open[&place.stream].records;
        Ok(records.get(place.position as usize).to_vec())
    }

    fn load(&self, epoch: u64, number: u64) -> Result<Block> {
        let mut records = self.files.read(number)?;
        if let Some(seed) = self.cursor.seed {
            let keys = Keys::new(&[seed, epoch, number]);
            let mut keyed: Vec<_> = (0..).map(|k| keys.of(k)).zip(records.spans).collect();
            keyed.sort_unstable_by_key(|(key, _)| *key);
            records.spans = keyed.into_iter().map(|(_, span)| span).collect();
        }
        Ok(Block {
            epoch,
            number,
            records,
        })
    }
}

impl Iterator for Reader {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let read = match self.cursor.advance(&self.files, self.repeat) {
            Some(place) => self.read(&place),
            None if self.repeat => {
                let folder = self.files.index.folder.display();
                Err(failed(format!("{folder} has no records to repeat")))
            }
            None => return None,
        };
        self.has_failed = read.is_err();
        Some(read)
    }
}
