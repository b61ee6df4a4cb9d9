//! Which member reduces which slice of the flat buffer.

use std::ops::Range;

/// Up to this size one member reduces everything: the cost is in messages, not bytes.
pub(super) const SMALL: usize = 64 << 10;
/// Slices start on cache lines, and so never inside an element.
const ALIGN: usize = 64;

/// Equal slices for `members`, or all of a small buffer for the member `favoured`.
pub(super) fn slices(bytes: usize, members: usize, favoured: usize) -> Vec<Range<usize>> {
    let cut = |rank: usize| match rank {
        _ if rank == members => bytes,
        _ if bytes <= SMALL => bytes * usize::from(rank > favoured),
        _ => bytes / members * rank / ALIGN * ALIGN,
    };
    (0..members).map(|rank| cut(rank)..cut(rank + 1)).collect()
}

/// Whether slices that a peer sent cover the buffer exactly, in order and aligned.
pub(super) fn tile<'a>(slices: impl Iterator<Item = &'a Range<usize>>, bytes: usize) -> bool {
    let mut end = 0;
    for slice in slices {
        if slice.start != end || slice.end < end || (!slice.is_empty() && end % ALIGN != 0) {
            return false;
        }
        end = slice.end;
    }
    end == bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn slices_tile_the_buffer_evenly(bytes in 1..400_000usize, members in 1..257usize) {
            let slices = slices(bytes, members, members / 2);
            prop_assert!(tile(slices.iter(), bytes));
            if bytes <= SMALL {
                prop_assert_eq!(&slices[members / 2], &(0..bytes));
            } else {
                prop_assert!(slices.iter().all(|s| s.len() <= bytes / members + members + ALIGN));
            }
        }
    }

    #[test]
    fn gaps_overlaps_and_odd_cuts_are_refused() {
        for bad in [
            [0..64, 128..200],
            [0..128, 64..200],
            [0..3, 3..200],
            [0..64, 64..999],
        ] {
            assert!(!tile(bad.iter(), 200), "{bad:?}");
        }
    }
}
