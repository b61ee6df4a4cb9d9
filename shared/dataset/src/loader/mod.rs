//! The data loader for training: yields one rank's records in a seeded order, and resumes from any
//! saved state.

mod files;
mod prefetch;
mod sharding;
mod state;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use self::files::DataFiles;
pub use self::prefetch::Prefetcher;
pub use self::state::State;
use self::state::{Cursor, RecordId};
use crate::error::{Cannot, Result, failed, usage_error};
use crate::format::Batch;
use crate::order::ShuffleKeys;
use crate::value::{DecodeError, JsonWriter, decode};

#[derive(Clone, Copy)]
pub struct Options {
    pub rank: u64,
    pub world_size: u64,
    /// Without a seed, records come in their stored order.
    pub seed: Option<u64>,
    pub epoch: u64,
    /// Whether to go on with the next epoch at the end of each.
    pub repeat: bool,
}

/// An iterator over payloads. It ends after its first error.
pub struct Dataset {
    /// The position after the records that the caller has taken. With prefetching, `reader` is
    /// further ahead.
    consumed: Cursor,
    reader: Box<dyn Iterator<Item = Result<Vec<u8>>> + Send>,
    files: Arc<DataFiles>,
    repeat: bool,
    prefetch_depth: usize,
}

/// Reads the records that a cursor points to, and caches their blocks.
struct Reader {
    files: Arc<DataFiles>,
    cursor: Cursor,
    repeat: bool,
    /// Each stream's current block. Streams that are in the same block share it.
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
            return Err(usage_error(format!(
                "a world of {world_size} has no rank {rank}"
            )));
        }
        let files = Arc::new(DataFiles::open(folder)?);
        let mut dataset = Self {
            consumed: Cursor::new(&files, &options),
            reader: Box::new(std::iter::empty()),
            files,
            repeat: options.repeat,
            prefetch_depth: 0,
        };
        dataset.restart();
        Ok(dataset)
    }

    /// Reads up to `prefetch_depth` records ahead on a thread. They count as consumed only once
    /// they are taken.
    pub fn prefetch(mut self, prefetch_depth: usize) -> Self {
        self.prefetch_depth = prefetch_depth;
        self.restart();
        self
    }

    pub fn state(&self) -> State {
        self.consumed.save(&self.files)
    }

    /// Resumes from this rank's own state, or from the states of all ranks of any world size.
    pub fn load_state(&mut self, states: &[State]) -> Result<()> {
        self.consumed = self.consumed.load(&self.files, states)?;
        self.restart();
        Ok(())
    }

    /// Decodes a payload as JSON text. No code that a pickle names is ever run.
    pub fn to_json(&self, payload: &[u8]) -> Result<String> {
        let mut line = Vec::new();
        decode(
            self.files.serializer,
            payload,
            &mut JsonWriter::new(&mut line),
        )
        .map_err(|(DecodeError::Damaged(cause) | DecodeError::Unsupported(cause))| cause)
        .cannot("decode a record of", &self.files.index.folder)?;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    /// Replaces the reader with one that starts at `consumed`.
    fn restart(&mut self) {
        let reader = Reader {
            files: self.files.clone(),
            cursor: self.consumed.clone(),
            repeat: self.repeat,
            open: HashMap::new(),
            has_failed: false,
        };
        self.reader = match self.prefetch_depth {
            0 => Box::new(reader),
            prefetch_depth => Box::new(Prefetcher::new(reader, prefetch_depth)),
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
    fn read(&mut self, record: &RecordId) -> Result<Vec<u8>> {
        let has_record =
            |block: &&Arc<Block>| (block.epoch, block.number) == (record.epoch, record.block);
        if self.open.get(&record.stream).filter(has_record).is_none() {
            self.open.remove(&record.stream);
            self.open.retain(|_, block| block.epoch == record.epoch);
            let block = match self.open.values().find(has_record) {
                Some(shared) => shared.clone(),
                None => Arc::new(self.load(record.epoch, record.block)?),
            };
            self.open.insert(record.stream, block);
        }
        let records = &self.open[&record.stream].records;
        Ok(records.get(record.position as usize).to_vec())
    }

    /// Reads a block, and shuffles its records for `epoch`.
    fn load(&self, epoch: u64, number: u64) -> Result<Block> {
        let mut records = self.files.read(number)?;
        if let Some(seed) = self.cursor.seed {
            let keys = ShuffleKeys::new(&[seed, epoch, number]);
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
            Some(record) => self.read(&record),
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
