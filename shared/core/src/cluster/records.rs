//! Records: signed facts that every agent keeps on disk, as a last-writer-wins map. A signer's
//! right to write is checked before a record gets here.
//!
//! Start at [`RecordSet::merge`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most records that a set holds. Beyond that, a record under a new key is refused.
const CAPACITY: usize = 65_536;

/// A path such as `roster/node/n0`. Its first part is the record's kind.
pub type RecordKey = String;

/// Orders the writes to one key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordVersion {
    pub counter: u64,
    /// Breaks ties between two writers of one counter, the same way on every agent.
    pub signer: String,
}

/// The latest write to one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: RecordKey,
    pub version: RecordVersion,
    /// The value. `None` is a tombstone, kept so that a peer that was away cannot bring the value
    /// back.
    pub value: Option<Vec<u8>>,
    /// The record as its signer wrote it, which is what peers are sent and what is stored.
    pub signed: Vec<u8>,
}

/// All the records that one agent holds.
#[derive(Default)]
pub struct RecordSet {
    records: BTreeMap<RecordKey, Record>,
}

impl RecordSet {
    /// Keeps the record if it is newer than the one held, and returns whether it was.
    pub fn merge(&mut self, record: Record) -> bool {
        let newer = match self.records.get(&record.key) {
            Some(held) => held.version < record.version,
            None => self.records.len() < CAPACITY,
        };
        if newer {
            self.records.insert(record.key.clone(), record);
        }
        newer
    }

    pub fn has_room_for(&self, key: &str) -> bool {
        self.records.len() < CAPACITY || self.records.contains_key(key)
    }

    pub fn get(&self, key: &str) -> Option<&Record> {
        self.records.get(key)
    }

    /// The counter with which to write under `key`.
    pub fn next_counter(&self, key: &str) -> u64 {
        self.get(key)
            .map_or(1, |held| held.version.counter.saturating_add(1))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn versions(&self) -> BTreeMap<RecordKey, RecordVersion> {
        self.iter()
            .map(|record| (record.key.clone(), record.version.clone()))
            .collect()
    }

    /// The records that a peer holding `known` lacks.
    pub fn news<'a>(
        &'a self,
        known: &'a BTreeMap<RecordKey, RecordVersion>,
    ) -> impl Iterator<Item = &'a Record> {
        self.iter()
            .filter(|record| known.get(&record.key) < Some(&record.version))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn record((key, counter, signer): (u8, u64, u8)) -> Record {
        Record {
            key: key.to_string(),
            version: RecordVersion {
                counter,
                signer: signer.to_string(),
            },
            value: (counter != 2).then(|| vec![signer]),
            signed: Vec::new(),
        }
    }

    fn set_of(writes: impl Iterator<Item = (u8, u64, u8)>) -> RecordSet {
        let mut set = RecordSet::default();
        for write in writes {
            set.merge(record(write));
        }
        set
    }

    proptest! {
        #[test]
        fn two_agents_agree_after_one_exchange_whatever_each_heard(
            writes in prop::collection::vec((0..4u8, 0..4u64, 0..3u8), 0..24),
            split in 0..24usize,
        ) {
            let mut a = set_of(writes.iter().copied().take(split));
            let mut b = set_of(writes.iter().copied().skip(split).rev());
            let for_b: Vec<_> = a.news(&b.versions()).cloned().collect();
            let for_a: Vec<_> = b.news(&a.versions()).cloned().collect();
            prop_assert!(for_a.into_iter().all(|record| a.merge(record)));
            prop_assert!(for_b.into_iter().all(|record| b.merge(record)));
            let whole = set_of(writes.into_iter());
            prop_assert!(a.iter().eq(whole.iter()) && b.iter().eq(whole.iter()));
        }
    }

    #[test]
    fn a_tombstone_keeps_an_older_value_out() {
        let set = set_of([(0, 2, 0), (0, 1, 9)].into_iter());
        assert_eq!(set.get("0").unwrap().value, None);
        assert_eq!(set.next_counter("0"), 3);
    }
}
