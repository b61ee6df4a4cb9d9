//! A store's keys and queues, the memory that they take, and which job wrote them.
//!
//! Start at [`Table`]. A *leftover* is a key or a queue that an earlier job wrote.

use std::collections::{BTreeMap, VecDeque};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::messages::weight;
use super::{Blob, MAX_MESSAGE};

/// Numbers the jobs that have used a store, one after another.
pub(super) type Era = u64;

/// The value of one key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct KeyEntry {
    pub value: Blob,
    /// CuPy set the value as an integer, and gets it back as one.
    #[serde(default)]
    pub is_integer: bool,
    /// The job that wrote the value, or `None` if the operator set it between jobs.
    pub era: Option<Era>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Queue {
    pub values: VecDeque<Blob>,
    pub era: Era,
}

/// All keys and queues of a store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Table {
    pub entries: BTreeMap<Blob, KeyEntry>,
    /// The queues. An empty one is removed.
    pub queues: BTreeMap<Blob, Queue>,
    /// The number of the present job.
    pub era: Era,
    /// How many entries and queues are of earlier eras.
    pub leftovers: usize,
    /// The memory that the entries and queues are charged for. It may not exceed `limit`.
    pub bytes: u64,
    pub limit: u64,
    /// What earlier jobs left, which only the operator sees. No key here is also in use.
    #[serde(default)]
    pub archive: BTreeMap<Blob, Archived>,
}

/// A value or a queue that an earlier job left.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Archived {
    Value(Blob),
    Queue(VecDeque<Blob>),
}

impl Archived {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Value(value) => value.len(),
            Self::Queue(values) => values.iter().map(|value| value.len()).sum(),
        }
    }
}

impl Table {
    pub fn new(limit: u64) -> Self {
        Self {
            entries: BTreeMap::new(),
            queues: BTreeMap::new(),
            era: 0,
            leftovers: 0,
            bytes: 0,
            limit,
            archive: BTreeMap::new(),
        }
    }

    pub fn is_old(&self, era: Option<Era>) -> bool {
        era.is_some_and(|era| era < self.era)
    }

    pub fn is_leftover(&self, key: &Blob) -> bool {
        if self.leftovers == 0 {
            return false;
        }
        let entry_era = self.entries.get(key).and_then(|entry| entry.era);
        let queue_era = self.queues.get(key).map(|queue| queue.era);
        self.is_old(entry_era) || self.is_old(queue_era)
    }

    /// Ends the present job's era, so that all that clients have written becomes leftovers.
    pub fn end_era(&mut self) {
        self.era += 1;
        let by_clients = self.entries.values().filter(|entry| entry.era.is_some());
        self.leftovers = by_clients.count() + self.queues.len();
    }

    /// Hides the leftovers from clients. The archive's limit is as large as the table's. Beyond it,
    /// only the last job's leftovers are kept.
    pub fn archive_leftovers(&mut self) {
        let era = self.era;
        let entries =
            (self.entries).extract_if(.., |_, entry| entry.era.is_some_and(|own| own < era));
        let mut left = BTreeMap::new();
        for (key, entry) in entries {
            self.bytes -= weight([&key, &entry.value]) as u64;
            left.insert(key, Archived::Value(entry.value));
        }
        for (key, queue) in self.queues.extract_if(.., |_, queue| queue.era < era) {
            self.bytes -= weight(queue.values.iter().chain([&key])) as u64;
            left.entry(key).or_insert(Archived::Queue(queue.values));
        }
        self.leftovers = 0;
        self.archive.retain(|key, _| !left.contains_key(key));
        let sizes =
            (self.archive.iter().chain(&left)).map(|(key, old)| weight([key]) + old.bytes());
        if sizes.sum::<usize>() as u64 > self.limit {
            self.archive.clear();
        }
        self.archive.append(&mut left);
    }

    pub fn has(&self, key: &Blob) -> bool {
        self.entries.contains_key(key) || self.queues.contains_key(key)
    }

    pub fn value(&self, key: &Blob) -> Option<&Blob> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn check_room(&self, more: usize) -> Result<(), String> {
        match more > 0 && self.bytes + more as u64 > self.limit {
            true => Err(format!(
                "the store is full: its limit is {}",
                ByteSize(self.limit)
            )),
            false => Ok(()),
        }
    }

    /// The memory that setting `key` to `value` would add.
    pub fn growth(&self, key: &Blob, value: &Blob) -> usize {
        self.value(key).map_or_else(
            || weight([key, value]),
            |old| value.len().saturating_sub(old.len()),
        )
    }

    /// Sets a key for a client of the present job.
    pub fn set(&mut self, key: &Blob, value: Blob, is_integer: bool) -> Result<(), String> {
        self.insert(
            key,
            KeyEntry {
                value,
                is_integer,
                era: Some(self.era),
            },
        )
    }

    pub fn insert(&mut self, key: &Blob, entry: KeyEntry) -> Result<(), String> {
        self.check_room(self.growth(key, &entry.value))?;
        self.bytes += weight([key, &entry.value]) as u64;
        self.archive.remove(key);
        let old = self.entries.insert(key.clone(), entry);
        self.write_off(key, old);
        Ok(())
    }

    pub fn remove(&mut self, key: &Blob) -> Option<Blob> {
        let old = self.entries.remove(key);
        self.write_off(key, old)
    }

    /// Takes a replaced or removed entry out of the counts, and returns its value.
    fn write_off(&mut self, key: &Blob, old: Option<KeyEntry>) -> Option<Blob> {
        let old = old?;
        self.bytes -= weight([key, &old.value]) as u64;
        self.leftovers -= usize::from(self.is_old(old.era));
        Some(old.value)
    }

    pub fn append(&mut self, key: &Blob, more: &Blob) -> Result<(), String> {
        let Some(old) = self.value(key) else {
            return self.set(key, more.clone(), false);
        };
        if old.len() + more.len() > MAX_MESSAGE {
            return Err(format!(
                "an append would make key \"{key}\" longer than {}",
                ByteSize(MAX_MESSAGE as u64)
            ));
        }
        self.check_room(more.len())?;
        let mut value = self.remove(key).unwrap_or_default();
        value.extend(more);
        self.set(key, value, false)
    }

    /// Adds to the counter under `key`, which is stored as decimal text, and returns the total.
    pub fn add(&mut self, key: &Blob, amount: i64) -> Result<i64, String> {
        let old = self.value(key).map_or(Some(0), |text| leading_number(text));
        let total = old
            .ok_or_else(|| format!("key \"{key}\" holds no number to add to"))?
            .wrapping_add(amount);
        self.set(key, total.to_string().into(), false)?;
        Ok(total)
    }

    pub fn push(&mut self, key: &Blob, value: Blob) -> Result<(), String> {
        let is_new = !self.queues.contains_key(key);
        let cost = weight([&value].into_iter().chain(is_new.then_some(key)));
        self.check_room(cost)?;
        self.bytes += cost as u64;
        self.archive.remove(key);
        let era = self.era;
        let queue = self.queues.entry(key.clone()).or_insert_with(|| Queue {
            values: VecDeque::new(),
            era,
        });
        queue.values.push_back(value);
        Ok(())
    }

    pub fn queue_length(&self, key: &Blob) -> usize {
        self.queues.get(key).map_or(0, |queue| queue.values.len())
    }

    pub fn pop(&mut self, key: &Blob) -> Option<Blob> {
        let queue = self.queues.get_mut(key)?;
        let value = queue.values.pop_front()?;
        let era = queue.era;
        self.bytes -= weight([&value]) as u64;
        if queue.values.is_empty() {
            self.queues.remove(key);
            self.bytes -= weight([key]) as u64;
            self.leftovers -= usize::from(self.is_old(Some(era)));
        }
        Some(value)
    }
}

/// Parses a number as C's `strtoll` does, with which PyTorch's server reads counters.
fn leading_number(text: &[u8]) -> Option<i64> {
    let start = text
        .iter()
        .position(|byte| !b" \t\n\x0b\x0c\r".contains(byte))?;
    let text = &text[start..];
    let sign = usize::from(b"+-".contains(&text[0]));
    let digits = text[sign..]
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    std::str::from_utf8(&text[..sign + digits])
        .ok()?
        .parse()
        .ok()
}
