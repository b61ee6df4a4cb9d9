//! The `random` codec: it sends a subset of the values that the round's number picks. The subset is
//! the same on all members, so no indices are sent, and the mean is kept.

use super::{Contribution, PublicCopy, Sparsifier, count_to_send};
use crate::cluster::StableRng;
use crate::codec::frame;
use crate::tensor::{Chunk, flow};

pub struct RandomSubset;

impl Sparsifier for RandomSubset {
    fn usage(&self) -> &'static str {
        "random:FRACTION"
    }

    fn public_copy(&self) -> PublicCopy {
        PublicCopy::None
    }

    fn frame<'a>(
        &self,
        fraction: f64,
        (_, chunk): (usize, &Chunk),
        own: Contribution<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let values = &own.values[chunk.range.clone()];
        let size = chunk.dtype.size();
        frame::write(scratch, |payload| {
            for index in subset(chunk, fraction, own.round) {
                payload.extend_from_slice(&values[index * size..][..size]);
            }
        });
        Some(scratch)
    }

    fn add_flow(
        &self,
        fraction: f64,
        (_, chunk): (usize, &Chunk),
        own: Contribution,
        payload: &[u8],
        weight: f64,
        sum: &mut [u8],
    ) -> bool {
        let size = chunk.dtype.size();
        if payload.len() != count_to_send(chunk.elements(), fraction) * size {
            return false;
        }
        let theirs = subset(chunk, fraction, own.round).zip(payload.chunks_exact(size));
        flow::add_sparse(
            chunk.dtype,
            &own.values[chunk.range.clone()],
            theirs,
            weight,
            sum,
        )
    }
}

/// A stratified sample of the chunk's indices: one at random from each of a number of equal ranges.
fn subset(chunk: &Chunk, fraction: f64, round: u64) -> impl Iterator<Item = usize> {
    let elements = chunk.elements();
    let strata = count_to_send(elements, fraction);
    let mut rng = StableRng::new(round, chunk.range.start as u64);
    (0..strata).map(move |stratum| {
        let start = stratum * elements / strata;
        let end = (stratum + 1) * elements / strata;
        start + rng.below(end - start)
    })
}
