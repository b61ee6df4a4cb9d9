//! Error feedback's memory: what a codec left out of each value in one round, to add in the next.

use std::collections::BTreeMap;

use crate::tensor::Chunk;

/// The error of each value that was sent, as a bf16. Errors are kept by their range in the flat
/// buffer, since the next round may cut the buffer into other chunks, or cover other parts of it.
#[derive(Debug, Default)]
pub struct Residuals {
    /// By the chunk's first byte. No two overlap.
    pieces: BTreeMap<usize, (Chunk, Vec<u16>)>,
}

impl Residuals {
    /// An entry for each value of `chunk`: zero where nothing is remembered.
    pub fn recall(&self, chunk: &Chunk) -> Vec<u16> {
        let (wanted, size) = (&chunk.range, chunk.dtype.size());
        let mut errors = vec![0; wanted.len() / size];
        let before = self
            .pieces
            .range(..wanted.end)
            .rev()
            .map(|(_, piece)| piece);
        let touching = before.take_while(|(kept, _)| kept.range.end > wanted.start);
        for (kept, known) in touching.filter(|(kept, _)| kept.dtype == chunk.dtype) {
            let (start, end) = (
                kept.range.start.max(wanted.start),
                kept.range.end.min(wanted.end),
            );
            let within = |from: usize| (start - from) / size..(end - from) / size;
            errors[within(wanted.start)].copy_from_slice(&known[within(kept.range.start)]);
        }
        errors
    }

    /// Stores the errors of a chunk, which must overlap no other that is stored.
    pub fn keep(&mut self, chunk: &Chunk, errors: Vec<u16>) {
        self.pieces
            .insert(chunk.range.start, (chunk.clone(), errors));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Dtype;

    #[test]
    fn errors_follow_their_values_when_the_cuts_move() {
        let chunk = |range| Chunk {
            dtype: Dtype::F32,
            range,
        };
        let mut residuals = Residuals::default();
        residuals.keep(&chunk(8..16), vec![1, 2]);
        residuals.keep(&chunk(16..28), vec![3, 4, 5]);
        assert_eq!(residuals.recall(&chunk(12..24)), [2, 3, 4]);
        assert_eq!(residuals.recall(&chunk(4..32)), [0, 1, 2, 3, 4, 5, 0]);
        assert_eq!(residuals.recall(&chunk(28..36)), [0, 0]);
    }
}
