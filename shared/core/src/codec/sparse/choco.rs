//! The `choco` codec, CHOCO-SGD's compressed gossip: it sends the largest changes to a public copy
//! of the tensors, and members mix those copies.

use super::select::entries;
use super::{Contribution, PublicCopy, Sparsifier};
use crate::codec::frame;
use crate::tensor::{Chunk, flow};

/// The default gamma, as a multiple of the fraction. A value is sent once in 1 / fraction rounds,
/// and pulls on its neighbours all that time. So from a multiple of about 3 on, members overshoot
/// one another.
const GAMMA_PER_FRACTION: f64 = 2.5;

pub struct Choco;

impl Sparsifier for Choco {
    fn usage(&self) -> &'static str {
        "choco:FRACTION:GAMMA"
    }

    /// The step size for that fraction, at most 1. It is rounded to three digits, since it is
    /// shown.
    fn default_gamma(&self, fraction: f64) -> Option<f64> {
        let rounded = format!("{:.2e}", GAMMA_PER_FRACTION * fraction).parse();
        Some(rounded.map_or(1.0, |gamma: f64| gamma.min(1.0)))
    }

    fn public_copy(&self) -> PublicCopy {
        PublicCopy::Mixed
    }

    /// Adds the flow between the two ends' changes to their public copies. That is enough, since
    /// the sum carries over from the last round.
    fn add_flow(
        &self,
        _: f64,
        (index, chunk): (usize, &Chunk),
        own: Contribution,
        payload: &[u8],
        weight: f64,
        sum: &mut [u8],
    ) -> bool {
        let Some(Ok(own_payload)) = own.packet.get(index).map(|own| frame::payload(own)) else {
            return false;
        };
        let changes = |payload| entries(payload, chunk.dtype.widened().size());
        flow::add_changes(chunk.dtype, changes(payload), weight, sum)
            && flow::add_changes(chunk.dtype, changes(own_payload), -weight, sum)
    }
}
