//! Reading for training: a rank's records in a seeded order, from any point that was saved.

mod prefetch;
mod state;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use zwerm_proto::data::Serializer;

pub use self::prefetch::Prefetcher;
use self::state::Mark;
pub use self::state::State;
use crate::format::{Batch, Index, Records, Scanner, open_file};
use crate::order::Keys;
use crate::value::{Json, Undecodable, decode};
use crate::{Cannot, Control, Result, failed, jobs, wrong};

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
    state: State,
    reader: Box<dyn Iterator<Item = Result<(Vec<u8>, Mark)>> + Send>,
    files: Arc<Files>,
    repeat: bool,
    depth: usize,
}

struct Files {
    /// For each file, whether its records have been held against the index.
    counted: Vec<OnceLock<()>>,
    index: Index,
    /// Of each unmasked file, so that one that is replaced is noticed.
    inodes: Vec<Option<u64>>,
    serializer: Serializer,
}

struct Reader {
    files: Arc<Files>,
    state: State,
    repeat: bool,
    batch: Batch,
    /// The block's records that are still to come, the next one last.
    order: Vec<u32>,
    has_failed: bool,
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
        let control = Control::default();
        let (index, mut inodes, mut serializer) =
            (Index::read(folder, &control)?, Vec::new(), None);
        for entry in &index.entries {
            let file = (!entry.mask).then(|| open_file(&index, entry, &control));
            inodes.push(
                file.transpose()?
                    .and_then(|file| Some(file.metadata().ok()?.ino())),
            );
            if serializer.is_none() && !entry.mask {
                serializer = jobs::serializer_of(&index, entry, &control)?;
            }
        }
        let files = Arc::new(Files {
            counted: vec![OnceLock::new(); index.entries.len()],
            index,
            inodes,
            serializer: serializer.unwrap_or(Serializer::Raw),
        });
        let mut dataset = Self {
            state: State::new(&files.index, &options),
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
        self.state.clone()
    }

    /// This rank's own state, or those of all ranks of any world size.
    pub fn load_state(&mut self, states: &[State]) -> Result<()> {
        self.state.load(&self.files.index, states)?;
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
            state: self.state.clone(),
            repeat: self.repeat,
            batch: Batch::default(),
            order: Vec::new(),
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
        Some(read.map(|(payload, mark)| {
            self.state.pass(&self.files.index, mark);
            payload
        }))
    }
}

impl Reader {
    /// Loads the first block that has records left. It is false at the end.
    fn load(&mut self) -> Result<bool> {
        let (index, mut deals) = (&self.files.index, 0);
        loop {
            let Some(&(epoch, block, taken)) = self.state.todo.front() else {
                if !self.repeat {
                    return Ok(false);
                } else if deals > 0 {
                    let (folder, rank) = (index.folder.display(), self.state.rank);
                    return Err(failed(format!("{folder} has no record for rank {rank}"))
                        .hint("shuffle it with a smaller --block-size"));
                }
                self.state.deal(index);
                deals += 1;
                continue;
            };
            self.files.read(block, &mut self.batch)?;
            self.order = (0..self.batch.spans.len() as u32).collect();
            if let Some(seed) = self.state.seed {
                let keys = Keys::new(&[seed, epoch, block]);
                self.order
                    .sort_by_cached_key(|&record| keys.of(record.into()));
            }
            self.order.reverse();
            self.order
                .truncate(self.order.len().saturating_sub(taken as usize));
            if !self.order.is_empty() {
                return Ok(true);
            }
            self.state.todo.pop_front();
        }
    }
}

impl Iterator for Reader {
    type Item = Result<(Vec<u8>, Mark)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.order.is_empty()
            && !self.has_failed
            && let Err(failure) = self.load()
        {
            self.has_failed = true;
            return Some(Err(failure));
        }
        let payload = self.batch.get(self.order.pop()? as usize).to_vec();
        let &(epoch, block, _) = self.state.todo.front()?;
        let mark = Mark {
            epoch,
            block,
            is_last: self.order.is_empty(),
        };
        self.state.pass(&self.files.index, mark);
        Some(Ok((payload, mark)))
    }
}

impl Files {
    fn read(&self, block: u64, batch: &mut Batch) -> Result<()> {
        let number = (self.index.entries).partition_point(|entry| entry.block_end <= block);
        let (entry, index) = (&self.index.entries[number], &self.index);
        let (file, path) = (
            open_file(index, entry, &Control::default())?,
            index.path(entry),
        );
        if Some(file.metadata().cannot("read", &path)?.ino()) != self.inodes[number] {
            return Err("it was replaced after the dataset was opened").cannot("read", &path);
        }
        let block = block - entry.block_begin;
        let mut scanner = Scanner::new(file, path, entry.block_size, block..block + 1);
        scanner.fill(batch, entry.block_size as usize)?;
        // A writer may leave a block empty, and so may a crash. Only the file's totals tell which.
        if batch.spans.is_empty() && self.counted[number].get().is_none() {
            let (control, mut passing) = (Control::default(), Batch::default());
            let mut records = Records::open(index, entry, &control)?;
            while records.fill(&mut passing, entry.block_size as usize, &control)? {}
            self.counted[number].set(()).ok();
        }
        Ok(())
    }
}
