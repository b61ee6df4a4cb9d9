//! The `topk` codec: it sends the values that have changed most since they were last sent. The two
//! ends of an edge send different values, so the mean is not kept exactly.

use super::select::entries;
use super::{Contribution, PublicCopy, Sparsifier};
use crate::tensor::{Chunk, flow};

pub struct TopK;

impl Sparsifier for TopK {
    fn usage(&self) -> &'static str {
        "topk:FRACTION"
    }

    fn public_copy(&self) -> PublicCopy {
        PublicCopy::Compared
    }

    fn add_flow(
        &self,
        _: f64,
        (_, chunk): (usize, &Chunk),
        own: Contribution,
        payload: &[u8],
        weight: f64,
        sum: &mut [u8],
    ) -> bool {
        let theirs = entries(payload, chunk.dtype.size());
        flow::add_sparse(
            chunk.dtype,
            &own.values[chunk.range.clone()],
            theirs,
            weight,
            sum,
        )
    }
}
