//! A retransmission buffer: numbered messages, kept until the other side has acknowledged them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// A batch is closed once its messages weigh this many bytes.
const BATCH: usize = 256 << 10;

/// The unacknowledged messages, of which the first has the number `confirmed`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outbox<T> {
    confirmed: u64,
    messages: VecDeque<T>,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self {
            confirmed: 0,
            messages: VecDeque::new(),
        }
    }
}

impl<T: Clone> Outbox<T> {
    pub fn push(&mut self, message: T) {
        self.messages.push_back(message);
    }

    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// The number that the next message will have.
    pub fn end(&self) -> u64 {
        self.confirmed + self.messages.len() as u64
    }

    /// Whether the other side can resume, having received `had` messages.
    pub fn can_resume(&self, had: u64) -> bool {
        (self.confirmed..=self.end()).contains(&had)
    }

    /// Removes and returns the messages before number `count`.
    pub fn confirm(&mut self, count: u64) -> impl ExactSizeIterator<Item = T> {
        let new_items = count.clamp(self.confirmed, self.end()) - self.confirmed;
        self.confirmed += new_items;
        self.messages.drain(..new_items as usize)
    }

    /// A batch of messages from number `first` on. A message that weighs more than a batch goes
    /// alone.
    pub fn batch(&self, first: u64, weight: impl Fn(&T) -> usize) -> Vec<T> {
        let skipped = first.clamp(self.confirmed, self.end()) - self.confirmed;
        let mut total = 0;
        let fits = |message: &&T| {
            let is_first = total == 0;
            total += weight(message);
            is_first || total <= BATCH
        };
        self.messages
            .range(skipped as usize..)
            .take_while(fits)
            .cloned()
            .collect()
    }
}
