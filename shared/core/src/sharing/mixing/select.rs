//! Finding the values that differ most from a public copy, over all pieces, with no copy of them.

use super::Piece;
use super::element::{Element, Wide, for_dtype};

/// A size has 31 bits. Its upper and its lower ones are counted in a pass each.
const LOWER: u32 = 15;

/// Every size above `size` is chosen, and `ties` of those that equal it. These take turns, so that
/// even a value that never changes is sent again, for a neighbour that missed it.
pub struct Threshold {
    size: u32,
    ties: u64,
    /// How many equal it, and the place in their circle of the next one.
    tied: u64,
    place: u64,
}

impl Threshold {
    pub fn find(pieces: &[Piece], values: &[u8], public: &[u8], wanted: u64, turn: u64) -> Self {
        let count = |bins: usize, shift: u32, prefix: Option<u32>| {
            let mut counts = vec![0u64; bins];
            for Piece { dtype, range, .. } in pieces {
                let (values, public) = (&values[range.clone()], &public[range.clone()]);
                for_dtype!(dtype, tally(values, public, shift, prefix, &mut counts));
            }
            counts
        };
        let (upper, wanted) = descend(&count(1 << (31 - LOWER), LOWER, None), wanted);
        let counts = count(1 << LOWER, 0, Some(upper));
        let (lower, ties) = descend(&counts, wanted);
        let tied = counts[lower as usize].max(1);
        Self {
            size: upper << LOWER | lower,
            ties,
            tied,
            place: turn.wrapping_mul(ties) % tied,
        }
    }

    /// Appends an entry for each chosen value of a piece, and brings the public copy up to date.
    /// An entry is how many values were passed over, and then the value or, with `as_change`, how it
    /// has changed. That count is a byte, or 255 and then a little-endian u16.
    pub fn take(
        &mut self,
        piece: &Piece,
        (values, public): (&[u8], &mut [u8]),
        as_change: bool,
        entries: &mut Vec<u8>,
    ) {
        let range = piece.range.clone();
        let (values, public) = (&values[range.clone()], &mut public[range]);
        for_dtype!(piece.dtype, take(self, values, public, as_change, entries));
    }
}

/// The index and the bytes of each entry, whose values have that size. One that is cut short has an
/// index beyond any piece.
pub fn entries(mut rest: &[u8], size: usize) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (passed, after) = match std::mem::take(&mut rest) {
            [] => return None,
            [255, low, high, after @ ..] => (u16::from_le_bytes([*low, *high]), after),
            [passed, after @ ..] => (u16::from(*passed), after),
        };
        let Some((value, after)) = after.split_at_checked(size) else {
            return Some((usize::MAX, after));
        };
        (rest, next) = (after, next + usize::from(passed) + 1);
        Some((next - 1, value))
    })
}

/// The bin that holds the last of the `wanted` largest, and how many of them are in it.
fn descend(counts: &[u64], mut wanted: u64) -> (u32, u64) {
    for (bin, &count) in counts.iter().enumerate().rev() {
        if wanted <= count {
            return (bin as u32, wanted);
        }
        wanted -= count;
    }
    (0, wanted)
}

/// Magnitudes are ordered as their bits are.
#[inline(always)]
fn size<W: Wide>(change: W) -> u32 {
    (change.into() as f32).abs().to_bits()
}

fn tally<T: Element>(
    values: &[u8],
    public: &[u8],
    shift: u32,
    prefix: Option<u32>,
    counts: &mut [u64],
) {
    let last = counts.len() - 1;
    for (value, public) in values
        .chunks_exact(T::SIZE)
        .zip(public.chunks_exact(T::SIZE))
    {
        let size = size(T::get(value) - T::get(public));
        if prefix.is_none_or(|prefix| size >> LOWER == prefix) {
            counts[(size >> shift) as usize & last] += 1;
        }
    }
}

fn take<T: Element>(
    threshold: &mut Threshold,
    values: &[u8],
    public: &mut [u8],
    as_change: bool,
    entries: &mut Vec<u8>,
) {
    let pairs = values
        .chunks_exact(T::SIZE)
        .zip(public.chunks_exact_mut(T::SIZE));
    let mut next = 0;
    for (index, (value, public)) in pairs.enumerate() {
        let change = T::get(value) - T::get(public);
        let mut is_chosen = size(change) > threshold.size;
        if size(change) == threshold.size {
            is_chosen = threshold.place < threshold.ties;
            threshold.place += 1;
            if threshold.place == threshold.tied {
                threshold.place = 0;
            }
        }
        if is_chosen {
            public.copy_from_slice(value);
            match index - std::mem::replace(&mut next, index + 1) {
                passed @ ..255 => entries.push(passed as u8),
                passed => entries.extend([255, passed as u8, (passed >> 8) as u8]),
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
}
