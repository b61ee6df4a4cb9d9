//! The arithmetic of a round, a piece at a time.
//!
//! A member's step is the sum of a *flow* over each edge: `weight · (theirs − ours)`. The two ends
//! of an edge compute opposite flows, which is what keeps the mean. Flows are summed in f32, or in
//! f64 for f64, and the trainer adds the sum to its tensors.

mod element;
mod flow;
mod select;
mod sketch;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use self::select::Threshold;
pub use self::sketch::Sketch;
use super::Method;
use crate::cluster::Dice;
use crate::tensor::{Codec, Dtype, FRAME_HEADER, Layout};

/// No piece then has more values than a u16 can index.
const PIECE: usize = 128 << 10;
/// A frame whose size varies starts with that of its rest, as a little-endian u32.
pub const PREFIX: usize = 4;
/// The most that an entry of top-k or CHOCO takes beside its value.
const INDEX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// As the members' method has it.
    Message,
    /// Every value as it lies in the slot.
    Whole,
}

/// A run of values of one type, and where their flows are summed.
pub struct Piece {
    dtype: Dtype,
    range: Range<usize>,
    pub sum: Range<usize>,
}

impl Piece {
    fn elements(&self) -> usize {
        self.range.len() / self.dtype.size()
    }

    fn wide(&self) -> usize {
        self.dtype.size().max(4)
    }
}

/// The frames of top-k or CHOCO, one for each piece.
pub type Packet = Vec<Vec<u8>>;

/// What a member offered in one turn.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub values: &'a [u8],
    pub round: u64,
    pub packet: &'a [Vec<u8>],
}

#[derive(Default)]
pub struct Scratch {
    frame: Vec<u8>,
    coded: Vec<u8>,
    errors: Vec<u16>,
    decoded: [Vec<u8>; 2],
}

pub struct Mixer {
    method: Method,
    pub pieces: Vec<Piece>,
}

impl Mixer {
    pub fn new(layout: &Layout, method: Method) -> Self {
        let by_tensor = matches!(method, Method::Dense(codec) if codec != Codec::None);
        let mut end = 0;
        let piece = |chunk: crate::tensor::Chunk| {
            let start = end;
            end += chunk.range.len() / chunk.dtype.size() * chunk.dtype.size().max(4);
            Piece {
                dtype: chunk.dtype,
                range: chunk.range,
                sum: start..end,
            }
        };
        Self {
            method,
            pieces: (layout.cut(0..layout.bytes(), PIECE, by_tensor).map(piece)).collect(),
        }
    }

    pub fn sum_bytes(&self) -> usize {
        self.pieces.last().map_or(0, |last| last.sum.end)
    }

    /// Where the flows of the value at that offset are summed.
    pub fn sum_offset(&self, offset: usize) -> usize {
        let index = (self.pieces).partition_point(|piece| piece.range.end <= offset);
        self.pieces.get(index).map_or(0, |piece| {
            piece.sum.start + (offset - piece.range.start) / piece.dtype.size() * piece.wide()
        })
    }

    /// The error is the offset of the first value that is not finite.
    pub fn sketch(&self, values: &[u8]) -> Result<Sketch, usize> {
        sketch::sketch(&self.pieces, values)
    }

    /// For a method with a public copy: chooses what to send, and brings the copy up to date. With
    /// CHOCO, the copy then takes the place of `values`.
    pub fn pack(&self, turn: u64, values: &mut [u8], public: &mut [u8]) -> Packet {
        let (Method::TopK { fraction } | Method::Choco { fraction, .. }) = self.method else {
            return Packet::new();
        };
        let elements: usize = self.pieces.iter().map(Piece::elements).sum();
        let wanted = share(elements, fraction) as u64;
        let mut threshold = Threshold::find(&self.pieces, values, public, wanted, turn);
        let mut entries = Vec::new();
        let frame = |piece| {
            let mut frame = Vec::new();
            entries.clear();
            threshold.take(
                piece,
                (values, public),
                self.method.is_choco(),
                &mut entries,
            );
            prefixed(&entries, &mut frame);
            frame
        };
        let packet = self.pieces.iter().map(frame).collect();
        if self.method.is_choco() {
            values.copy_from_slice(public);
        }
        packet
    }

    /// `None` if the frame starts with a [`PREFIX`].
    pub fn fixed_size(&self, index: usize, form: Form) -> Option<usize> {
        let piece = &self.pieces[index];
        match self.manner(piece, form) {
            Method::Dense(Codec::None) => Some(piece.range.len()),
            Method::Random { fraction } => {
                Some(share(piece.elements(), fraction) * piece.dtype.size())
            }
            _ => None,
        }
    }

    /// The most that may follow a prefix.
    pub fn size_limit(&self, index: usize) -> usize {
        let piece = &self.pieces[index];
        piece.elements() * (INDEX + piece.wide()) + 2 * FRAME_HEADER + PREFIX
    }

    /// One piece as it is sent. `None` if the side has no packet, and the form needs one.
    pub fn frame<'a>(
        &self,
        index: usize,
        form: Form,
        side: Side<'a>,
        scratch: &'a mut Scratch,
    ) -> Option<&'a [u8]> {
        let piece = &self.pieces[index];
        let values = &side.values[piece.range.clone()];
        match self.manner(piece, form) {
            Method::Dense(Codec::None) => return Some(values),
            Method::TopK { .. } | Method::Choco { .. } => return Some(side.packet.get(index)?),
            Method::Dense(codec) => {
                scratch.encode(codec, piece, values);
                prefixed(&scratch.coded, &mut scratch.frame);
            }
            Method::Random { fraction } => {
                let size = piece.dtype.size();
                scratch.frame.clear();
                for place in subset(piece, fraction, side.round) {
                    (scratch.frame).extend_from_slice(&values[place * size..][..size]);
                }
            }
        }
        Some(&scratch.frame)
    }

    /// Adds the flow from their frame to a piece's sum, which is taken to hold zeros if it is
    /// `blank`. It is `false` for a frame that is malformed or not finite, which spoils the sum.
    pub fn add(
        &self,
        (index, form): (usize, Form),
        (ours, theirs): (Side, &[u8]),
        weight: f64,
        (sum, blank): (&mut [u8], bool),
        scratch: &mut Scratch,
    ) -> bool {
        let piece = &self.pieces[index];
        let (dtype, values) = (piece.dtype, &ours.values[piece.range.clone()]);
        let manner = self.manner(piece, form);
        if blank && !matches!(manner, Method::Dense(_)) {
            sum.fill(0);
        }
        if (self.fixed_size(index, form)).is_some_and(|size| size != theirs.len()) {
            return false;
        }
        match manner {
            Method::Dense(Codec::None) => flow::add_all(dtype, values, theirs, weight, sum, blank),
            // Ours goes through the codec too, or the two ends' flows would not be opposite.
            Method::Dense(codec) => {
                let theirs = theirs.get(PREFIX..).unwrap_or_default();
                let size = |&header| codec.frame_size(header, dtype, values.len());
                if theirs.first_chunk().map(size) != Some(theirs.len()) {
                    return false;
                }
                scratch.encode(codec, piece, values);
                for (frame, decoded) in [&scratch.coded, theirs].iter().zip(&mut scratch.decoded) {
                    decoded.resize(values.len(), 0);
                    codec.decode(dtype, frame, decoded);
                }
                let [ours, theirs] = &scratch.decoded;
                flow::add_all(dtype, ours, theirs, weight, sum, blank)
            }
            Method::Random { fraction } => {
                let theirs = theirs.chunks_exact(dtype.size());
                let placed = subset(piece, fraction, ours.round).zip(theirs);
                flow::add_some(dtype, values, placed, weight, sum)
            }
            Method::TopK { .. } => entries(theirs, dtype.size())
                .is_some_and(|theirs| flow::add_some(dtype, values, theirs, weight, sum)),
            Method::Choco { .. } => {
                let own = ours.packet.get(index).map_or(&[][..], Vec::as_slice);
                [(theirs, weight), (own, -weight)]
                    .iter()
                    .all(|&(frame, weight)| {
                        entries(frame, piece.wide())
                            .is_some_and(|changes| flow::add_changes(dtype, changes, weight, sum))
                    })
            }
        }
    }

    fn manner(&self, piece: &Piece, form: Form) -> Method {
        match self.method {
            _ if form == Form::Whole => Method::Dense(Codec::None),
            Method::Dense(codec) if !codec.packs(piece.dtype) => Method::Dense(Codec::None),
            method => method,
        }
    }
}

impl Scratch {
    fn encode(&mut self, codec: Codec, piece: &Piece, values: &[u8]) {
        self.errors.clear();
        self.errors.resize(piece.elements(), 0);
        codec.encode(piece.dtype, values, &mut self.errors, &mut self.coded);
    }
}

fn share(elements: usize, fraction: f64) -> usize {
    ((elements as f64 * fraction).round() as usize).clamp(1, elements)
}

/// One place at random from each of so many equal stretches.
fn subset(piece: &Piece, fraction: f64, round: u64) -> impl Iterator<Item = usize> {
    let (elements, mut dice) = (piece.elements(), Dice::new(round, piece.range.start as u64));
    let stretches = share(elements, fraction);
    (0..stretches).map(move |stretch| {
        let [start, end] = [stretch, stretch + 1].map(|edge| edge * elements / stretches);
        start + dice.below(end - start)
    })
}

fn prefixed(rest: &[u8], frame: &mut Vec<u8>) {
    frame.clear();
    frame.reserve_exact(PREFIX + rest.len());
    frame.extend((rest.len() as u32).to_le_bytes());
    frame.extend_from_slice(rest);
}

fn entries(frame: &[u8], size: usize) -> Option<impl Iterator<Item = (usize, &[u8])>> {
    Some(select::entries(frame.get(PREFIX..)?, size))
}

#[cfg(test)]
mod tests;
