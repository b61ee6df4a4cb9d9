//! Where a rank stands: the blocks that it has still to read. Python's states have the same form.

use std::collections::VecDeque;
use std::io::Read;

use serde::{Deserialize, Serialize};

use super::Options;
use crate::format::Index;
use crate::order::Keys;
use crate::{Control, Result, wrong};

const VERSION: u32 = 1;
/// This much of the first file tells one shuffle of a dataset from another.
const HEAD: u64 = 4_096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// The number of files, and a checksum of their entries.
    dataset: (usize, u32),
    pub(super) seed: Option<u64>,
    pub(super) rank: u64,
    world_size: u64,
    /// The first epoch whose blocks are not yet in `todo`.
    next_epoch: u64,
    /// Each block's epoch, its number, and how many of its records are consumed.
    pub(super) todo: VecDeque<(u64, u64, u64)>,
}

/// Of a record.
#[derive(Clone, Copy)]
pub struct Mark {
    pub epoch: u64,
    pub block: u64,
    pub is_last: bool,
}

/// Of the first `count` files, so that a state outlasts an append.
fn checksum(index: &Index, count: usize) -> u32 {
    let (mut bytes, first) = (Vec::new(), index.path(&index.entries[0]));
    if let Ok(file) = Control::default().open(&first) {
        file.take(HEAD).read_to_end(&mut bytes).ok();
    }
    for e in index.entries.iter().take(count) {
        bytes.extend(format!("{} {} {} {}\n", e.name, e.block_end, e.nbytes, e.nlines).bytes());
    }
    crc32fast::hash(&bytes)
}

impl State {
    fn key(&self, epoch: u64, block: u64) -> (u64, u64) {
        let key = |seed| Keys::new(&[seed, epoch]).of(block);
        (epoch, self.seed.map_or(block, key))
    }

    pub(super) fn deal(&mut self, index: &Index) {
        let blocks = index.unmasked().flat_map(|e| e.block_begin..e.block_end);
        let mut own: Vec<_> = blocks
            .filter(|b| b % self.world_size == self.rank)
            .collect();
        let epoch = self.next_epoch;
        own.sort_by_cached_key(|&block| self.key(epoch, block));
        self.todo
            .extend(own.into_iter().map(|block| (epoch, block, 0)));
        self.next_epoch += 1;
    }

    pub(super) fn new(index: &Index, options: &Options) -> Self {
        let mut state = Self {
            version: VERSION,
            dataset: (index.entries.len(), checksum(index, index.entries.len())),
            seed: options.seed,
            rank: options.rank,
            world_size: options.world_size,
            next_epoch: options.epoch,
            todo: VecDeque::new(),
        };
        state.deal(index);
        state
    }

    /// That record is consumed. The blocks before its own had none left.
    pub(super) fn pass(&mut self, index: &Index, mark: Mark) {
        loop {
            match self.todo.front_mut() {
                None => self.deal(index),
                Some((epoch, block, taken)) if (*epoch, *block) == (mark.epoch, mark.block) => {
                    *taken += 1;
                    return self.todo.drain(..usize::from(mark.is_last)).for_each(drop);
                }
                Some(_) => _ = self.todo.pop_front(),
            }
        }
    }

    pub(super) fn load(&mut self, index: &Index, states: &[State]) -> Result<()> {
        let (own, first) = (
            &*self,
            states.first().ok_or_else(|| wrong("no state is given"))?,
        );
        for state in states {
            if state.version != VERSION {
                return Err(wrong(format!(
                    "a state has version {}, which is unknown",
                    state.version
                )));
            } else if state.dataset.1 != checksum(index, state.dataset.0) {
                let folder = index.folder.display();
                return Err(wrong(format!("a state is not of {folder} as it is now")));
            } else if (state.seed, state.world_size) != (first.seed, first.world_size) {
                return Err(wrong("the states are of different seeds or world sizes"));
            }
        }
        let is_own = |s: &&State| (s.rank, s.world_size) == (own.rank, own.world_size);
        let mut next = match states.iter().find(is_own) {
            Some(state) => state.clone(),
            None => redeal(index, states, own)?,
        };
        next.todo.retain(|&(_, block, _)| is_read(index, block));
        next.dataset = own.dataset;
        *self = next;
        Ok(())
    }
}

fn is_read(index: &Index, block: u64) -> bool {
    (index.unmasked()).any(|entry| (entry.block_begin..entry.block_end).contains(&block))
}

/// All that the old ranks had left goes round the new ones.
fn redeal(index: &Index, states: &[State], own: &State) -> Result<State> {
    let mut ranks: Vec<_> = states.iter().map(|state| state.rank).collect();
    ranks.sort_unstable();
    if !ranks.into_iter().eq(0..states[0].world_size) {
        let count = states[0].world_size;
        return Err(wrong(format!(
            "another rank or world size needs the states of all {count} ranks"
        )));
    }
    let next_epoch = states.iter().map(|s| s.next_epoch).max().unwrap_or(0);
    let mut pool = Vec::new();
    for mut state in states.iter().cloned() {
        (state.next_epoch..next_epoch).for_each(|_| state.deal(index));
        pool.extend(state.todo);
    }
    pool.retain(|&(_, block, _)| is_read(index, block));
    pool.sort_by_cached_key(|&(epoch, block, _)| states[0].key(epoch, block));
    let todo = pool.into_iter().skip(own.rank as usize);
    Ok(State {
        seed: states[0].seed,
        next_epoch,
        todo: todo.step_by(own.world_size as usize).collect(),
        ..own.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Entry;

    #[test]
    fn blocks_masked_since_a_state_was_saved_take_no_turn_at_another_world_size() {
        let file = |block_begin, block_end| Entry {
            name: format!("from {block_begin}"),
            block_begin,
            block_end,
            ..Entry::default()
        };
        let folder = tempfile::tempdir().unwrap();
        let mut index = Index {
            folder: folder.path().to_owned(),
            entries: vec![file(0, 1), file(1, 2), file(2, 3)],
        };
        let options = |rank, world_size| Options {
            rank,
            world_size,
            seed: None,
            ..Options::default()
        };
        let saved = [State::new(&index, &options(0, 1))];
        index.entries[1].mask = true;
        for (rank, block) in [(0, 0), (1, 2)] {
            let mut state = State::new(&index, &options(rank, 2));
            state.load(&index, &saved).unwrap();
            assert_eq!(state.todo, [(0, block, 0)]);
        }
    }
}
