//! The arithmetic of a round of sharing, one chunk at a time.
//!
//! A member's step is the sum of a *flow* over each edge: `weight · (theirs − ours)`. The two ends
//! of an edge compute opposite flows, which is what keeps the mean. Flows are summed in f32, or in
//! f64 for f64, and the trainer adds the sum to its tensors.
//!
//! Start at [`Mixer::encode`] for the sender, and [`Mixer::add_flow`] for the receiver.

mod sketch;
#[cfg(test)]
mod tests;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::sketch::Sketch;
use crate::codec::frame::Malformed;
use crate::codec::{Codec, Contribution, DenseCodec, Packet};
use crate::tensor::{Chunk, Layout, flow};

/// The size of a chunk in bytes, chosen so that a u16 can index its values.
const CHUNK_BYTES: usize = 128 << 10;

/// How a neighbour asks for the tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// Compressed by the run's codec.
    Message,
    /// Every value, as it lies in the slot.
    Whole,
}

/// Buffers that are reused from chunk to chunk.
#[derive(Default)]
pub struct Scratch {
    frame: Vec<u8>,
    errors: Vec<u16>,
    ours: Vec<u8>,
    theirs: Vec<u8>,
}

/// One chunk's part of the sum.
pub struct ChunkSum<'a> {
    pub bytes: &'a mut [u8],
    /// The sum counts as zeros, whatever its bytes are.
    pub is_blank: bool,
}

/// Encodes a member's chunks, and adds up the flows from its neighbours'.
pub struct Mixer {
    codec: Codec,
    pub chunks: Vec<Chunk>,
    /// Where in the sum each chunk's flows go.
    pub sum_ranges: Vec<Range<usize>>,
}

impl Mixer {
    pub fn new(layout: &Layout, codec: Codec) -> Self {
        // A quantizer's scale must not span two tensors.
        let by_tensor = matches!(codec, Codec::Dense(DenseCodec::Quantized(_)));
        let chunks: Vec<_> = layout
            .cut(0..layout.bytes(), CHUNK_BYTES, by_tensor)
            .collect();
        let mut sum_ranges = Vec::new();
        let mut start = 0;
        for chunk in &chunks {
            let end = start + chunk.elements() * chunk.dtype.widened().size();
            sum_ranges.push(start..end);
            start = end;
        }
        Self {
            codec,
            chunks,
            sum_ranges,
        }
    }

    pub fn sum_bytes(&self) -> usize {
        self.sum_ranges.last().map_or(0, |last| last.end)
    }

    /// Where the flows of the value at that offset are summed.
    pub fn sum_offset(&self, offset: usize) -> usize {
        let index = self
            .chunks
            .partition_point(|chunk| chunk.range.end <= offset);
        self.chunks.get(index).map_or(0, |Chunk { dtype, range }| {
            let element = (offset - range.start) / dtype.size();
            self.sum_ranges[index].start + element * dtype.widened().size()
        })
    }

    /// Sketches `values`. The error is the offset of the first value that is not finite.
    pub fn sketch(&self, values: &[u8]) -> Result<Sketch, usize> {
        sketch::sketch(&self.chunks, values)
    }

    /// Chooses what a sparse codec sends in this step: see [`crate::codec::SparseCodec::select`].
    /// For a dense codec the packet is empty.
    pub fn pack(&self, sequence: u64, values: &mut [u8], public: &mut [u8]) -> Packet {
        match self.codec {
            Codec::Dense(_) => Packet::new(),
            Codec::Sparse(codec) => codec.select(&self.chunks, sequence, values, public),
        }
    }

    /// Whether that chunk travels as its bare values. Otherwise it travels in a frame.
    pub fn is_bare(&self, index: usize, form: Form) -> bool {
        matches!(self.codec_for(index, form), Codec::Dense(DenseCodec::None))
    }

    /// Encodes one chunk for sending. Returns `None` if that needs a packet, and `own` has none.
    pub fn encode<'a>(
        &self,
        index: usize,
        form: Form,
        own: Contribution<'a>,
        scratch: &'a mut Scratch,
    ) -> Option<&'a [u8]> {
        let chunk = &self.chunks[index];
        let values = &own.values[chunk.range.clone()];
        match self.codec_for(index, form) {
            Codec::Dense(DenseCodec::None) => Some(values),
            Codec::Dense(codec @ DenseCodec::Quantized(_)) => {
                scratch.quantize(codec, chunk, values);
                Some(&scratch.frame)
            }
            Codec::Sparse(codec) => codec.frame((index, chunk), own, &mut scratch.frame),
        }
    }

    /// Adds the flow from a neighbour's chunk, as it arrived, to the sum. If the chunk is malformed
    /// or not finite, that is an error, and the sum is invalid.
    pub fn add_flow(
        &self,
        (index, form): (usize, Form),
        own: Contribution,
        theirs: &[u8],
        weight: f64,
        sum: ChunkSum,
        scratch: &mut Scratch,
    ) -> Result<(), Malformed> {
        let chunk = &self.chunks[index];
        let values = &own.values[chunk.range.clone()];
        let (ours, theirs) = match self.codec_for(index, form) {
            Codec::Dense(DenseCodec::None) => (values, theirs),
            // This member's values go through the codec too, or the two ends' flows would not be
            // opposite.
            Codec::Dense(codec @ DenseCodec::Quantized(_)) => {
                scratch.theirs.resize(values.len(), 0);
                codec.decode(chunk.dtype, theirs, &mut scratch.theirs)?;
                scratch.quantize(codec, chunk, values);
                scratch.ours.resize(values.len(), 0);
                codec.decode_own(chunk.dtype, &scratch.frame, &mut scratch.ours);
                (&scratch.ours[..], &scratch.theirs[..])
            }
            Codec::Sparse(codec) => {
                if sum.is_blank {
                    sum.bytes.fill(0);
                }
                return codec.add_flow((index, chunk), own, theirs, weight, sum.bytes);
            }
        };
        let is_valid = ours.len() == theirs.len()
            && flow::add_dense(chunk.dtype, ours, theirs, weight, sum.bytes, sum.is_blank);
        is_valid.then_some(()).ok_or(Malformed)
    }

    fn codec_for(&self, index: usize, form: Form) -> Codec {
        match (form, self.codec) {
            (Form::Whole, _) => Codec::NONE,
            (Form::Message, Codec::Dense(codec)) if !codec.applies_to(self.chunks[index].dtype) => {
                Codec::NONE
            }
            (Form::Message, codec) => codec,
        }
    }
}

impl Scratch {
    /// Puts the chunk's frame in `self.frame`. Sharing uses no error feedback.
    fn quantize(&mut self, codec: DenseCodec, chunk: &Chunk, values: &[u8]) {
        self.errors.clear();
        self.errors.resize(chunk.elements(), 0);
        codec.encode(chunk.dtype, values, &mut self.errors, &mut self.frame);
    }
}
