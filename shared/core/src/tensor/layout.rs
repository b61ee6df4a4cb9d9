//! Where each of a member's tensors lies in the flat buffer that is exchanged.
//!
//! Tensors of one type lie together, widest type first, with no padding. Every element is then
//! aligned, and a cut at any multiple of 8 bytes splits none.
//!
//! Start at [`Layout`], and [`Layout::chunks`] for how it is cut up for sending.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64_with_seed};

use super::Dtype;
use crate::cluster::sanitize;

const MAX_TENSORS: usize = 50_000;
const MAX_BYTES: u64 = 1 << 40;

/// The name, type and shape of one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorSpec {
    /// The tensor's key, or its position in a list.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
}

impl TensorSpec {
    fn bytes(&self) -> Option<u64> {
        self.shape
            .iter()
            .try_fold(self.dtype.size() as u64, |size, &side| {
                size.checked_mul(side)
            })
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Why some tensors cannot be averaged.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LayoutError {
    #[error("there are no floating-point values to average (integer tensors stay local)")]
    Empty,
    #[error("there are {0} tensors, and at most {MAX_TENSORS} can be averaged")]
    TooMany(usize),
    #[error("the tensors are larger than 1 TiB, the most that can be averaged")]
    TooLarge,
}

/// A hash that is equal for two layouts when they can be averaged together. It covers names, types
/// and shapes, and no values. Serving's fingerprint of a model is another thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// Mixes in one more thing that must be equal, such as a codec's name.
    pub fn with(self, word: &str) -> Self {
        Self(xxh3_64_with_seed(word.as_bytes(), self.0))
    }
}

/// A run of elements of one type, as a range of bytes in the flat buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub dtype: Dtype,
    pub range: Range<usize>,
}

impl Chunk {
    pub fn elements(&self) -> usize {
        self.range.len() / self.dtype.size()
    }
}

/// The first way in which two layouts differ, worded to be read from either side.
#[derive(Debug, PartialEq)]
pub struct Difference {
    /// What this layout has, such as `its tensor 14 is bf16[768, 3072]`.
    pub ours: String,
    /// What the other has instead, such as `f32[768, 3072]`.
    pub theirs: String,
}

/// A member's tensors, and their places in the flat buffer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<TensorSpec>", into = "Vec<TensorSpec>")]
pub struct Layout {
    tensors: Vec<TensorSpec>,
    /// Each tensor's bytes in the flat buffer, in the order of `tensors`.
    ranges: Vec<Range<usize>>,
    /// One range for all the tensors of each type, in flat order.
    segments: Vec<Chunk>,
    /// One range for each tensor, in flat order.
    pieces: Vec<Chunk>,
    fingerprint: Fingerprint,
}

impl TryFrom<Vec<TensorSpec>> for Layout {
    type Error = LayoutError;

    fn try_from(tensors: Vec<TensorSpec>) -> Result<Self, LayoutError> {
        if tensors.len() > MAX_TENSORS {
            return Err(LayoutError::TooMany(tensors.len()));
        }
        let mut ranges = vec![0..0; tensors.len()];
        let (mut segments, mut pieces) = (Vec::new(), Vec::new());
        let mut end = 0;
        for dtype in Dtype::ALL {
            let start = end;
            for (tensor, range) in tensors.iter().zip(&mut ranges) {
                if tensor.dtype == dtype {
                    let bytes = tensor
                        .bytes()
                        .filter(|&bytes| bytes <= MAX_BYTES - end as u64);
                    *range = end..end + bytes.ok_or(LayoutError::TooLarge)? as usize;
                    end = range.end;
                    pieces.push(Chunk {
                        dtype,
                        range: range.clone(),
                    });
                }
            }
            if end > start {
                segments.push(Chunk {
                    dtype,
                    range: start..end,
                });
            }
        }
        if end == 0 {
            return Err(LayoutError::Empty);
        }
        Ok(Self {
            fingerprint: fingerprint(&tensors),
            tensors,
            ranges,
            segments,
            pieces,
        })
    }
}

impl From<Layout> for Vec<TensorSpec> {
    fn from(layout: Layout) -> Self {
        layout.tensors
    }
}

/// Hashes the tensors' names, types and shapes. Peers compare this, so the bytes that are hashed
/// are part of the wire format.
fn fingerprint(tensors: &[TensorSpec]) -> Fingerprint {
    let mut hasher = Xxh3Default::new();
    for tensor in tensors {
        let line = format!("{}:{}{tensor}", tensor.name.len(), tensor.name);
        hasher.update(line.as_bytes());
    }
    Fingerprint(hasher.digest())
}

impl Layout {
    /// One flat tensor of `elements` values.
    pub fn vector(dtype: Dtype, elements: u64) -> Result<Self, LayoutError> {
        vec![TensorSpec {
            name: "0".to_owned(),
            dtype,
            shape: vec![elements],
        }]
        .try_into()
    }

    /// Nameless tensors with that many values of that type each.
    pub fn unnamed(values: &[(Dtype, u64)]) -> Result<Self, LayoutError> {
        let tensor = |&(dtype, elements): &(Dtype, u64)| TensorSpec {
            name: String::new(),
            dtype,
            shape: vec![elements],
        };
        values.iter().map(tensor).collect::<Vec<_>>().try_into()
    }

    /// Each tensor's type and number of values, from which [`Self::unnamed`] gives the same chunks.
    pub fn sizes(&self) -> Vec<(Dtype, u64)> {
        let count = |chunk: &Chunk| (chunk.dtype, (chunk.range.len() / chunk.dtype.size()) as u64);
        self.pieces.iter().map(count).collect()
    }

    /// The size of the whole flat buffer.
    pub fn bytes(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.range.end)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// Each tensor's bytes in the flat buffer, in the order in which the tensors were given.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Cuts `slice` into pieces of one type and at most `size` bytes. `size` and the start of
    /// `slice` must be multiples of 8.
    pub fn chunks(&self, slice: Range<usize>, size: usize) -> impl Iterator<Item = Chunk> + Send {
        self.cut(slice, size, false)
    }

    /// As `chunks`. With `by_tensor`, no chunk has values of two tensors, whose scales may be far
    /// apart.
    pub fn cut(
        &self,
        slice: Range<usize>,
        size: usize,
        by_tensor: bool,
    ) -> impl Iterator<Item = Chunk> + Send {
        let runs = if by_tensor {
            &self.pieces
        } else {
            &self.segments
        };
        let first = runs.partition_point(|run| run.range.end <= slice.start);
        let touched = runs[first..]
            .iter()
            .take_while(move |run| run.range.start < slice.end);
        touched.flat_map(move |segment| {
            let (dtype, end) = (segment.dtype, slice.end.min(segment.range.end));
            (slice.start.max(segment.range.start)..end)
                .step_by(size)
                .map(move |start| Chunk {
                    dtype,
                    range: start..end.min(start + size),
                })
        })
    }

    /// The name of the tensor that holds a byte of the flat buffer, and the element's flat index.
    pub fn locate(&self, offset: usize) -> Option<(&str, usize)> {
        let index = self
            .ranges
            .iter()
            .position(|range| range.contains(&offset))?;
        let tensor = &self.tensors[index];
        Some((
            &tensor.name,
            (offset - self.ranges[index].start) / tensor.dtype.size(),
        ))
    }

    /// Describes the first tensor in which the two layouts differ, if any does.
    pub fn first_difference(&self, other: &Self) -> Option<Difference> {
        let longest = self.tensors.len().max(other.tensors.len());
        let pairs = (0..longest).map(|index| (self.tensors.get(index), other.tensors.get(index)));
        let (ours, theirs) = match pairs.into_iter().find(|(ours, theirs)| ours != theirs)? {
            (Some(ours), Some(theirs)) if ours.name == theirs.name => (
                format!("its tensor {} is {ours}", ours.name),
                theirs.to_string(),
            ),
            (Some(ours), Some(theirs)) => (
                format!("it has tensor {} ({ours})", ours.name),
                format!("tensor {} ({theirs}) in that place", theirs.name),
            ),
            (Some(ours), None) => (
                format!("it has an extra tensor {} ({ours})", ours.name),
                format!(
                    "only {} of its {} tensors",
                    other.tensors.len(),
                    self.tensors.len()
                ),
            ),
            (None, theirs) => {
                let theirs = theirs?;
                (
                    format!("it lacks tensor {}", theirs.name),
                    theirs.to_string(),
                )
            }
        };
        Some(Difference {
            ours: sanitize(&ours),
            theirs: sanitize(&theirs),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn layout(tensors: &[(Dtype, &[u64])]) -> Result<Layout, LayoutError> {
        let spec = |(index, &(dtype, shape)): (usize, &(Dtype, &[u64]))| TensorSpec {
            name: index.to_string(),
            dtype,
            shape: shape.to_vec(),
        };
        tensors
            .iter()
            .enumerate()
            .map(spec)
            .collect::<Vec<_>>()
            .try_into()
    }

    #[test]
    fn wide_types_come_first() {
        let mixed =
            layout(&[(Dtype::F16, &[3]), (Dtype::F64, &[]), (Dtype::F32, &[1, 3])]).unwrap();
        assert_eq!(mixed.ranges(), [20..26, 0..8, 8..20]);
        assert_eq!(mixed.locate(24), Some(("0", 2)));
    }

    #[test]
    fn absurd_shapes_are_refused() {
        assert_eq!(
            layout(&[(Dtype::F32, &[u64::MAX, 2])]),
            Err(LayoutError::TooLarge)
        );
        assert_eq!(
            layout(&[(Dtype::F32, &[1 << 37][..]); 3]),
            Err(LayoutError::TooLarge)
        );
        assert_eq!(layout(&[(Dtype::F32, &[0])]), Err(LayoutError::Empty));
    }

    #[test]
    fn a_transposed_tensor_is_a_difference() {
        let ours = layout(&[(Dtype::F32, &[4]), (Dtype::F32, &[2, 3])]).unwrap();
        let theirs = layout(&[(Dtype::F32, &[4]), (Dtype::F32, &[3, 2])]).unwrap();
        assert_ne!(ours.fingerprint(), theirs.fingerprint());
        let difference = ours.first_difference(&theirs).unwrap();
        assert_eq!(difference.ours, "its tensor 1 is f32[2, 3]");
        assert_eq!(difference.theirs, "f32[3, 2]");
        assert_eq!(ours.first_difference(&ours), None);
    }

    proptest! {
        #[test]
        fn chunks_tile_a_slice_and_split_no_element(
            sizes in prop::array::uniform4(1..40u64),
            start in 0..30usize,
            words in 1..9usize,
        ) {
            let shapes = sizes.map(|size| [size]);
            let tensors: Vec<_> = Dtype::ALL.into_iter().zip(shapes.iter().map(|s| &s[..])).collect();
            let layout = layout(&tensors).unwrap();
            let mut next = (start * 8).min(layout.bytes() / 8 * 8);
            for chunk in layout.chunks(next..layout.bytes(), words * 8) {
                prop_assert_eq!(chunk.range.start, next);
                prop_assert_eq!(chunk.range.start % chunk.dtype.size(), 0);
                prop_assert_eq!(chunk.range.len() % chunk.dtype.size(), 0);
                next = chunk.range.end;
            }
            prop_assert_eq!(next, layout.bytes());
        }
    }
}
