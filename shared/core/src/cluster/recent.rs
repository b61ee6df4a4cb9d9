//! Appends to a queue of bounded length.

use std::collections::VecDeque;

/// Adds an entry at the back. The oldest go if there would be more than `most`.
pub fn push_bounded<T>(entries: &mut VecDeque<T>, entry: T, most: usize) {
    entries.drain(..(entries.len() + 1).saturating_sub(most));
    entries.push_back(entry);
}
