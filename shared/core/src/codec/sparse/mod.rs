//! Sparse codecs, which send only a fraction of the values. A receiver does not decode them into
//! tensors: it adds the *flow* of each value that came, `weight · (theirs − ours)`, to a sum.
//!
//! Callers use [`SparseCodec`]. Each codec implements [`Sparsifier`].

mod choco;
mod random;
mod select;
mod topk;

use std::fmt;

use self::select::Threshold;
use super::CodecError;
use super::frame::{self, Malformed};
use crate::tensor::Chunk;

const SPARSIFIERS: &[&dyn Sparsifier] = &[&topk::TopK, &random::RandomSubset, &choco::Choco];

/// The fraction of the values that is sent, unless the codec's name gives one. With f32, that is
/// just under a fifth of the bytes.
const DEFAULT_FRACTION: f64 = 0.15;

/// One way to choose the values that are sent.
trait Sparsifier: Sync {
    /// Its name and its numbers, as an error message shows them: `topk:FRACTION`.
    fn usage(&self) -> &'static str;

    /// The default step size for that fraction, or `None` if the codec has no step size.
    fn default_gamma(&self, _fraction: f64) -> Option<f64> {
        None
    }

    fn public_copy(&self) -> PublicCopy;

    /// The frame of the chunk `index`. By default it is the one in the packet, if there is any.
    fn frame<'a>(
        &self,
        _fraction: f64,
        (index, _): (usize, &Chunk),
        own: Contribution<'a>,
        _scratch: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        own.packet.get(index).map(Vec::as_slice)
    }

    /// Adds the flow from a neighbour's payload to the chunk's `sum`. Returns `false` if that is
    /// malformed or not finite.
    fn add_flow(
        &self,
        fraction: f64,
        chunk: (usize, &Chunk),
        own: Contribution,
        payload: &[u8],
        weight: f64,
        sum: &mut [u8],
    ) -> bool;
}

/// Whether a member keeps a copy of its tensors as its neighbours last saw them, and what for.
#[derive(Clone, Copy, PartialEq)]
pub enum PublicCopy {
    None,
    /// The values that differ most from the copy are sent.
    Compared,
    /// The largest changes to the copy are sent, and it is the copies that are mixed.
    Mixed,
}

/// The frames of a codec with a public copy, one for each chunk.
pub type Packet = Vec<Vec<u8>>;

/// What a member offers its neighbours in one step.
#[derive(Clone, Copy)]
pub struct Contribution<'a> {
    /// The member's whole flat buffer, as it lies in the slot.
    pub values: &'a [u8],
    pub round: u64,
    /// The frames that [`SparseCodec::select`] made. It is empty for a codec without a public copy.
    pub packet: &'a [Vec<u8>],
}

/// A choice of sparse codec, with its parameters.
#[derive(Clone, Copy)]
pub struct SparseCodec {
    sparsifier: &'static dyn Sparsifier,
    /// The share of the values that is sent.
    fraction: f64,
    /// The step size, for a codec that has one.
    pub(super) gamma: Option<f64>,
}

impl SparseCodec {
    pub(super) fn usages() -> impl Iterator<Item = &'static str> {
        SPARSIFIERS.iter().map(|sparsifier| sparsifier.usage())
    }

    /// The codec of that name, or `None` if there is none. `next_number` gives the numbers that
    /// follow the name.
    pub(super) fn parse(
        name: &str,
        mut next_number: impl FnMut() -> Result<Option<f64>, CodecError>,
    ) -> Result<Option<Self>, CodecError> {
        let name = if name == "top-k" { "topk" } else { name };
        let Some(&sparsifier) = SPARSIFIERS.iter().find(|each| name_of(**each) == name) else {
            return Ok(None);
        };
        let fraction = next_number()?.unwrap_or(DEFAULT_FRACTION);
        let gamma = match sparsifier.default_gamma(fraction) {
            Some(default) => Some(next_number()?.unwrap_or(default)),
            None => None,
        };
        Ok(Some(Self {
            sparsifier,
            fraction,
            gamma,
        }))
    }

    pub(super) fn public_copy(self) -> PublicCopy {
        self.sparsifier.public_copy()
    }

    /// For a codec with a public copy: chooses the values that differ most from it, over all
    /// chunks, and brings it up to date. If the copies are mixed, it then replaces `values`.
    /// `sequence` numbers the member's steps.
    pub fn select(
        self,
        chunks: &[Chunk],
        sequence: u64,
        values: &mut [u8],
        public: &mut [u8],
    ) -> Packet {
        let sends_changes = match self.public_copy() {
            PublicCopy::None => return Packet::new(),
            PublicCopy::Compared => false,
            PublicCopy::Mixed => true,
        };
        let wanted = count_to_send(chunks.iter().map(Chunk::elements).sum(), self.fraction);
        let mut threshold = Threshold::find(chunks, values, public, wanted as u64, sequence);
        let mut scratch = Vec::new();
        let mut packet = Packet::new();
        for chunk in chunks {
            frame::write(&mut scratch, |entries| {
                threshold.take(chunk, (values, public), sends_changes, entries)
            });
            packet.push(scratch.clone());
        }
        if sends_changes {
            values.copy_from_slice(public);
        }
        packet
    }

    /// The frame of the chunk `index`. `None` if that needs a packet, and `own` has none.
    pub fn frame<'a>(
        self,
        chunk: (usize, &Chunk),
        own: Contribution<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        self.sparsifier.frame(self.fraction, chunk, own, scratch)
    }

    /// Adds the flow from a neighbour's frame to the chunk's `sum`.
    pub fn add_flow(
        self,
        chunk: (usize, &Chunk),
        own: Contribution,
        frame: &[u8],
        weight: f64,
        sum: &mut [u8],
    ) -> Result<(), Malformed> {
        let payload = frame::payload(frame)?;
        let is_valid = self
            .sparsifier
            .add_flow(self.fraction, chunk, own, payload, weight, sum);
        is_valid.then_some(()).ok_or(Malformed)
    }
}

fn name_of(sparsifier: &dyn Sparsifier) -> &'static str {
    sparsifier.usage().split(':').next().unwrap_or_default()
}

/// That fraction of `elements`, and at least one.
fn count_to_send(elements: usize, fraction: f64) -> usize {
    ((elements as f64 * fraction).round() as usize).clamp(1, elements)
}

impl fmt::Display for SparseCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", name_of(self.sparsifier), self.fraction)?;
        self.gamma.map_or(Ok(()), |gamma| write!(f, ":{gamma}"))
    }
}

impl fmt::Debug for SparseCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for SparseCodec {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Dtype;

    #[test]
    fn what_top_k_has_sent_makes_way_for_the_rest() {
        let codec = SparseCodec::parse("topk", || Ok(Some(0.5)))
            .unwrap()
            .unwrap();
        let chunks = [Chunk {
            dtype: Dtype::F32,
            range: 0..16,
        }];
        let mut values = Dtype::F32.bytes_of([1.0, -4.0, 2.0, 3.0]);
        let mut public = [0; 16];
        for sent in [[1, 3], [0, 2]] {
            let packet = codec.select(&chunks, 1, &mut values, &mut public);
            let entries = select::entries(frame::payload(&packet[0]).unwrap(), 4);
            assert!(entries.map(|(index, _)| index).eq(sent));
        }
    }
}
