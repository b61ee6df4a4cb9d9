//! Top-k selection: finds the values that differ most from a public copy, over all chunks.
//!
//! It is a radix select, so it needs no copy of the values. A change's magnitude is an f32 without
//! its sign, whose 31 bits order as the number does. One pass makes a histogram of the upper 16
//! bits, and a second one of the lower 15, within the bin that holds the threshold.
//!
//! [`Threshold::find`] makes those passes, and [`Threshold::take`] then writes each chunk's
//! entries.

use crate::tensor::Chunk;
use crate::tensor::element::{Element, Wide, for_dtype};

const LOWER_BITS: u32 = 15;
const UPPER_BITS: u32 = 31 - LOWER_BITS;
/// An entry's first byte, if its gap is too large for one byte.
const LONG_GAP: u8 = 255;

/// The cut-off that chooses the largest changes: every one above `magnitude`, and some of those
/// that equal it. These ties take turns from step to step, so even a value that never changes is
/// sent again, for a neighbour that missed it.
pub struct Threshold {
    magnitude: u32,
    /// How many changes equal `magnitude`.
    ties: u64,
    ties_to_choose: u64,
    /// Counts ties, modulo `ties`. One is chosen while this is below `ties_to_choose`.
    tie_counter: u64,
}

impl Threshold {
    /// The threshold that chooses `wanted` values. `sequence` decides which ties have their turn.
    pub fn find(
        chunks: &[Chunk],
        values: &[u8],
        public: &[u8],
        wanted: u64,
        sequence: u64,
    ) -> Self {
        let histogram = |bits: u32, shift: u32, upper: Option<u32>| {
            let mut counts = vec![0u64; 1 << bits];
            for Chunk { dtype, range } in chunks {
                let (values, public) = (&values[range.clone()], &public[range.clone()]);
                for_dtype!(
                    dtype,
                    count_magnitudes(values, public, shift, upper, &mut counts)
                );
            }
            counts
        };
        let (upper, wanted) = bin_of_last(&histogram(UPPER_BITS, LOWER_BITS, None), wanted);
        let counts = histogram(LOWER_BITS, 0, Some(upper));
        let (lower, ties_to_choose) = bin_of_last(&counts, wanted);
        let ties = counts[lower as usize].max(1);
        Self {
            magnitude: upper << LOWER_BITS | lower,
            ties,
            ties_to_choose,
            tie_counter: sequence.wrapping_mul(ties_to_choose) % ties,
        }
    }

    /// Appends an entry for each chosen value of a chunk, and brings the public copy up to date.
    ///
    /// An entry is the *gap*, which is how many values were skipped, and then the value or, with
    /// `as_change`, its change. The gap is a byte, or [`LONG_GAP`] and a little-endian u16.
    pub fn take(
        &mut self,
        chunk: &Chunk,
        (values, public): (&[u8], &mut [u8]),
        as_change: bool,
        entries: &mut Vec<u8>,
    ) {
        let (values, public) = (
            &values[chunk.range.clone()],
            &mut public[chunk.range.clone()],
        );
        for_dtype!(
            chunk.dtype,
            write_entries(self, values, public, as_change, entries)
        );
    }

    #[inline(always)]
    fn chooses(&mut self, magnitude: u32) -> bool {
        if magnitude != self.magnitude {
            return magnitude > self.magnitude;
        }
        let is_chosen = self.tie_counter < self.ties_to_choose;
        self.tie_counter += 1;
        if self.tie_counter == self.ties {
            self.tie_counter = 0;
        }
        is_chosen
    }
}

/// The index and the bytes of each entry, whose values have `size` bytes. An entry that is cut
/// short has an index beyond any chunk.
pub fn entries(mut rest: &[u8], size: usize) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next_index = 0;
    std::iter::from_fn(move || {
        let (gap, after_gap) = match std::mem::take(&mut rest) {
            [] => return None,
            [LONG_GAP, low, high, after @ ..] => (u16::from_le_bytes([*low, *high]), after),
            [gap, after @ ..] => (u16::from(*gap), after),
        };
        let Some((value, after_value)) = after_gap.split_at_checked(size) else {
            return Some((usize::MAX, after_gap));
        };
        let index = next_index + usize::from(gap);
        next_index = index + 1;
        rest = after_value;
        Some((index, value))
    })
}

/// The bin that holds the smallest of the `wanted` largest, and how many of those are in it.
fn bin_of_last(counts: &[u64], mut wanted: u64) -> (u32, u64) {
    for (bin, &count) in counts.iter().enumerate().rev() {
        if wanted <= count {
            return (bin as u32, wanted);
        }
        wanted -= count;
    }
    (0, wanted)
}

#[inline(always)]
fn magnitude<W: Wide>(change: W) -> u32 {
    (change.into() as f32).abs().to_bits()
}

/// Adds to a histogram of the magnitudes' bits from `shift` up. With `upper`, it counts only the
/// magnitudes that have those upper bits.
fn count_magnitudes<T: Element>(
    values: &[u8],
    public: &[u8],
    shift: u32,
    upper: Option<u32>,
    counts: &mut [u64],
) {
    let mask = counts.len() - 1;
    for (value, public) in values
        .chunks_exact(T::SIZE)
        .zip(public.chunks_exact(T::SIZE))
    {
        let magnitude = magnitude(T::get(value) - T::get(public));
        if upper.is_none_or(|upper| magnitude >> LOWER_BITS == upper) {
            counts[(magnitude >> shift) as usize & mask] += 1;
        }
    }
}

fn write_entries<T: Element>(
    threshold: &mut Threshold,
    values: &[u8],
    public: &mut [u8],
    as_change: bool,
    entries: &mut Vec<u8>,
) {
    let pairs = values
        .chunks_exact(T::SIZE)
        .zip(public.chunks_exact_mut(T::SIZE));
    let mut next_index = 0;
    for (index, (value, public)) in pairs.enumerate() {
        let change = T::get(value) - T::get(public);
        if !threshold.chooses(magnitude(change)) {
            continue;
        }
        public.copy_from_slice(value);
        let gap = index - next_index;
        next_index = index + 1;
        match gap < usize::from(LONG_GAP) {
            true => entries.push(gap as u8),
            false => entries.extend([LONG_GAP, gap as u8, (gap >> 8) as u8]),
        }
        if as_change {
            let mut bytes = [0; 8];
            change.put(&mut bytes[..T::Wide::SIZE]);
            entries.extend_from_slice(&bytes[..T::Wide::SIZE]);
        } else {
            entries.extend_from_slice(value);
        }
    }
}
